"""A DataFrame inside a model: its columns by name, and otherwise one matrix."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pyrouq.core.cached import cached_property
from pyrouq.core.torch_internals import tree_map
from pyrouq.data.frames import listing
from pyrouq.errors import InputError


class Table:
    """``x["dose"]`` and ``x.dose`` are a column in its own dtype, and ``x[["a", "b"]]`` a matrix.

    Parameters
    ----------
    columns, names
        The columns that hold numbers, and the names of all.
    on_read
        Called whenever a column is asked for by name.
    """

    def __init__(
        self,
        columns: dict[str, Tensor],
        names: tuple[str, ...],
        on_read: Callable[[], Any] = lambda: None,
    ) -> None:
        self._columns, self._names, self._on_read = columns, names, on_read

    def __len__(self) -> int:
        return len(next(iter(self._columns.values()), ()))

    def __contains__(self, name: str) -> bool:
        self._on_read()
        return name in self._names

    def __getitem__(self, key: Any) -> Tensor:
        several = isinstance(key, list) and key and all(isinstance(name, str) for name in key)
        if not (several or isinstance(key, str)):
            return self._matrix[key]
        self._on_read()
        return self._stacked(key) if several else self._column(key)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name == "shape":
            return torch.Size((len(self), len(self._names)))
        return getattr(self._matrix, name) if hasattr(Tensor, name) else self[name]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map(_as_matrix, (args, kwargs or {}))
        return func(*args, **kwargs)

    @cached_property
    def _matrix(self) -> Tensor:
        return self._stacked(self._names)

    def _stacked(self, names: Any) -> Tensor:
        return torch.stack([self._column(n).to(torch.get_default_dtype()) for n in names], -1)

    def _column(self, name: str) -> Tensor:
        if name not in self._names:
            raise InputError(
                f"The model reads the column {name!r}, and there are {listing(self._names, 30)}."
            )
        if name not in self._columns:
            raise InputError(
                f"The model reads the column {name!r}, which does not hold numbers. Encode it, or "
                f"pass groups={name!r} to have its labels coded."
            )
        return self._columns[name]


def _as_matrix(value: Any) -> Any:
    return value._matrix if isinstance(value, Table) else value


def _on_matrix(operation: Callable[..., Any], reflected: bool) -> Callable[..., Any]:
    return lambda *sides: operation(*map(_as_matrix, sides[:: -1 if reflected else 1]))


for _name in ("add", "sub", "mul", "truediv", "matmul", "pow", "neg", "lt", "le", "gt", "ge"):
    setattr(Table, f"__{_name}__", _on_matrix(getattr(operator, _name), False))
    setattr(Table, f"__r{_name}__", _on_matrix(getattr(operator, _name), True))
