"""The arrays of a saved object, packed into one run of bytes."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np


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
