"""A hand-written model's arguments, as a batch and back."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from pyrouq.core.storable import Storable
from pyrouq.data.batch import Batch
from pyrouq.data.frames import column_names, has_names, match_columns
from pyrouq.data.rows import with_per_row
from pyrouq.data.tensors import map_parts, parts_of, plain_tensors
from pyrouq.errors import InputError


@dataclass(frozen=True)
class Arguments(Storable, stored_as="handwritten.Arguments"):
    """How the model is called, and which of its inputs have one entry for each row.

    Attributes
    ----------
    arity
        0 for ``model()``, 1 for ``model(x)`` and 2 for ``model(x, y)``.
    per_row
        Names such as ``x['age']``.
    columns
        The column names, where x was a DataFrame.
    """

    arity: int
    per_row: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()

    @classmethod
    def learn(cls, x: Any, y: Any) -> "Arguments":
        """The rows are as many as y has; with no y, as many as most inputs have."""
        lengths = [_lengths(plain_tensors(v, torch.float64, w), w) for w, v in (("x", x), ("y", y))]
        common = Counter((lengths[1] or lengths[0]).values()).most_common(1)
        n = common[0][0] if common else 0
        if list(lengths[0]) == ["x"] and lengths[0]["x"] != n:
            raise InputError(
                f"x has {lengths[0]['x']} rows and y has {n}. Give both the same rows, or put "
                "inputs that are not per row in a dict."
            )
        per_row = tuple(name for found in lengths for name, size in found.items() if size == n)
        named = isinstance(x, pd.DataFrame) and has_names(x)
        arity = 2 if y is not None else int(x is not None)
        return cls(arity, per_row, column_names(x, "x") if named else ())

    def batch(self, x: Any, y: Any, dtype: torch.dtype, **per_row: Any) -> Batch:
        if self.columns and isinstance(x, pd.DataFrame):
            x = x.iloc[:, match_columns(self.columns, column_names(x, "x"), "x")]
        x, y = plain_tensors(x, dtype, "x"), plain_tensors(y, dtype, "y")
        found = _lengths(x, "x") | _lengths(y, "y")
        wanted = [name for name in self.per_row if name.startswith("x") or y is not None]
        if missing := [name for name in wanted if name not in found]:
            raise InputError(f"{missing[0]} is missing: give the inputs that the fit was given.")
        if len({found[name] for name in wanted}) > 1:
            sizes = ", ".join(f"{name} has {found[name]}" for name in wanted)
            raise InputError(f"These need one entry for each row, but {sizes}.")

        def only(rows: bool, value: Any, what: str) -> Any:
            return map_parts(lambda v, at: v if (at in self.per_row) == rows else None, value, what)

        lone = "y" in self.per_row
        shared = only(False, x, "x"), None if lone else only(False, y, "y")
        batch = Batch(only(True, x, "x"), y if lone else None, shared=shared)
        if y is not None and not lone:  # `batch.y` is always one tensor.
            batch = batch.with_extras(y=only(True, y, "y"))
        return with_per_row(batch, dtype, **per_row)

    def unpack(self, batch: Batch) -> tuple[Any, ...]:
        """The model's positional arguments."""
        x, y = map(_merged, (batch.x, batch.extras.get("y")), batch.shared)
        return (x, y if batch.y is None else batch.y)[: self.arity]


def _lengths(value: Any, what: str) -> dict[str, int]:
    parts = parts_of(value, what).items()
    return {name: len(part) for name, part in parts if isinstance(part, Tensor) and part.ndim}


def _merged(rows: Any, shared: Any) -> Any:
    if isinstance(rows, dict):
        return {key: _merged(part, shared[key]) for key, part in rows.items()}
    if isinstance(rows, tuple | list):
        parts = list(map(_merged, rows, shared))
        return type(rows)(*parts) if hasattr(rows, "_fields") else type(rows)(parts)
    return shared if rows is None else rows
