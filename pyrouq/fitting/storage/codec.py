"""Trees of `Storable` objects as JSON values and arrays.

A list, a number, text, a bool and None are themselves. Anything else is a JSON object whose "is"
says what it is. Reading builds only registered classes and the `FORMS`, so a file can run no code.
"""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import Field, dataclass, field, fields, is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyrouq.core.storable import Storable
from pyrouq.fitting.storage.migration import migrated
from pyrouq.fitting.storage.supplied import Supplied, Unavailable, registered, walk
from pyrouq.fitting.storage.values import FORMS


@dataclass
class Packer:
    """Collects arrays, and describes where each one is.

    One netCDF variable for all of them is much faster to write and read than hundreds.
    """

    chunks: list[np.ndarray] = field(default_factory=list)
    size: int = 0

    def add(self, array: np.ndarray, variable: str | None = None) -> dict[str, Any]:
        """Pack `array`, unless a `variable` of the posterior group holds it already."""
        raw = _bytes(array)
        note = {"dtype": array.dtype.newbyteorder("<").str, "shape": array.shape}
        if variable is not None:
            return note | {"crc": zlib.crc32(raw.data), "variable": variable}
        self.chunks.append(raw)
        self.size += len(raw)
        return note | {"crc": zlib.crc32(raw.data), "at": [self.size - len(raw), self.size]}

    def packed(self) -> np.ndarray:
        # netCDF takes a dimension of length 0 to be unlimited, hence the last byte.
        return np.concatenate([*self.chunks, np.zeros(1, np.uint8)])


def unpack(note: dict[str, Any], packed: np.ndarray, posterior: Mapping[str, Any]) -> np.ndarray:
    """The array that `Packer.add` described."""
    dtype = np.dtype(note["dtype"])
    if dtype.kind not in "biufcmMU":
        raise ValueError(f"an array has the type {dtype}")
    if "variable" in note:
        raw = _bytes(np.asarray(posterior[note["variable"]], dtype))
    else:
        raw = packed[slice(*note["at"])].copy()
    if zlib.crc32(raw.data) != note["crc"]:
        raise ValueError("an array does not match its checksum")
    return raw.view(dtype).reshape(note["shape"]).astype(dtype.newbyteorder("="), copy=False)


def _bytes(array: np.ndarray) -> np.ndarray:
    flat = np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1)
    return flat.view(np.uint8)


class UnknownName(ValueError):
    """The file names a class or a setting that this version does not have."""


@dataclass
class Writer:
    """Takes values apart.

    Attributes
    ----------
    source
        The user's model. Code within it is written as its place there.
    variables
        By `id`, the tensors that the posterior group holds already, with their names.
    apart
        By `id`, the numbers of the values that are written on their own, such as a stack's fits.
    needs_code
        Set once something has been written that only ``model=`` can supply.
    """

    source: Any = None
    variables: Mapping[int, str] = field(default_factory=dict)
    packer: Packer = field(default_factory=Packer)
    apart: Mapping[int, int] = field(default_factory=dict)
    needs_code: bool = False

    def __post_init__(self) -> None:
        self._routes = {id(part): route for route, part in walk(self.source)}

    def write(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if id(value) in self.apart:
            return {"is": "apart", "number": self.apart[id(value)]}
        if isinstance(value, list):
            return [self.write(part) for part in value]
        if isinstance(value, Mapping):
            return {"is": "dict", "items": self.write([list(item) for item in value.items()])}
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufcmMU":
            return {"is": "array", **self.packer.add(value)}
        dense = isinstance(value, Tensor) and value.layout == torch.strided
        if dense and value.dtype != torch.bfloat16:
            array = value.detach().cpu().numpy()
            return {"is": "tensor", **self.packer.add(array, self.variables.get(id(value)))}
        if isinstance(value, Storable) and is_dataclass(value):
            return self._object(value)
        for name, form in FORMS.items():
            if isinstance(value, form.takes) and (parts := form.split(value)) is not None:
                return {"is": name, "parts": self.write(parts)}
        return self._code(value)

    def _object(self, value: Any) -> Any:
        name = next((n for n, kind in Storable.registry.items() if kind is type(value)), None)
        if name is None and id(value) in self._routes:
            return self._code(value)
        values = {_key(f): self.write(getattr(value, f.name)) for f in fields(value) if f.init}
        self.needs_code |= name is None
        kind = "own" if name is None else "object"
        return {"is": kind, "class": name or type(value).__qualname__, "fields": values}

    def _code(self, value: Any) -> Any:
        route = self._routes.get(id(value))
        self.needs_code |= route is not None
        what = getattr(value, "__name__", type(value).__name__)
        return {"is": "code", "what": what, "route": self.write(route)}


@dataclass(frozen=True)
class Reader:
    """Puts together what a `Writer` took apart."""

    packed: np.ndarray
    posterior: Mapping[str, Any] = field(default_factory=dict)
    supplied: Supplied = field(default_factory=lambda: Supplied(None))
    apart: Sequence[Any] = ()

    def read(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self.read(part) for part in node]
        if not isinstance(node, dict):
            return node
        match node["is"]:
            case "dict":
                return dict(self.read(node["items"]))
            case "apart":
                return self.apart[node["number"]]
            case "array":
                return unpack(node, self.packed, self.posterior)
            case "tensor":
                return torch.from_numpy(unpack(node, self.packed, self.posterior))
            case "object" | "own":
                return self._object(node)
            case "code" if node["route"] is None:
                return Unavailable(node["what"])
            case "code":
                return self.supplied.at(self.read(node["route"]), node["what"])
            case name if name in FORMS:
                return FORMS[name].join(*self.read(node["parts"]))
        raise UnknownName(node["is"])

    def _object(self, node: dict[str, Any]) -> Any:
        values = {name: self.read(value) for name, value in node["fields"].items()}
        values = migrated(node["class"], values)
        if node["is"] == "own":
            return self.supplied.instance(node["class"], values)
        if (kind := registered(node["class"])) is None:
            raise UnknownName(node["class"])
        names = {_key(f): f.name for f in fields(kind)}
        if unknown := values.keys() - names.keys():
            raise UnknownName(f"{node['class']}.{min(unknown)}")
        return kind(**{names[key]: value for key, value in values.items()})


def _key(attribute: Field[Any]) -> str:
    return attribute.metadata.get("stored_as", attribute.name)
