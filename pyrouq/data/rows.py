"""Rows: keeping x, y and the per-row arguments together, and finding exact copies."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyrouq.core.torch_internals import tensors_in
from pyrouq.data.batch import Batch
from pyrouq.data.frames import (
    as_array,
    as_frame,
    counted,
    empty_cells,
    is_table,
    numeric_array,
    row_at,
)
from pyrouq.data.pairing import require_one_order
from pyrouq.data.target import Target
from pyrouq.data.tensors import has_parts, map_parts, parts_of, to_tensor
from pyrouq.errors import InputError, notice

PER_ROW = ("weights", "y_sd", "offset", "censored", "trials")
"""The arguments that have a number for each row, and a field of `Batch`."""

_LEAST_DISTINCT = 25


def row_index(x: Any, n_rows: int) -> pd.Index:
    """A table's own index, or 0, 1, 2, ..."""
    tables = (as_frame(part, "x") for part in parts_of(x, "x").values() if is_table(part))
    return next((table.index for table in tables if len(table) == n_rows), pd.RangeIndex(n_rows))


def training_rows(
    x: Any, y: Any, *, any_length: bool = False, **per_row: Any
) -> tuple[Any, Any, dict[str, Any]]:
    """Check that all have the same rows, and drop a table's rows that have no target.

    With `any_length`, no part of a dict or tuple need have y's rows, as with one y for each graph.
    """
    if x is None or y is None or isinstance(y, str):
        raise InputError(
            "This model needs predictors x and target values y, as in "
            "uq.fit(model, table.drop(columns='price'), table['price'])."
        )
    target = as_frame(y, "y")
    n_rows = len(target)
    if isinstance(x, list) or (isinstance(x, tuple) and not any(map(_length, x))):
        x = x if _ragged(x) else as_array(x, "x")
    lengths = {name: _length(part) for name, part in parts_of(x, "x").items()}
    # Some parts, such as a graph's edges, have a length of their own.
    if n_rows not in lengths.values() and not (any_length and len(lengths) > 1):
        found = ", ".join(f"{name} has {counted(n or 0, 'row')}" for name, n in lengths.items())
        raise InputError(f"{found or 'x is empty'} and y has {n_rows:,}: they need the same rows.")
    if not n_rows:
        raise InputError("x and y have no rows.")
    given = {name: value for name, value in per_row.items() if _length(value) is not None}
    for name, value in given.items():
        if len(value) != n_rows:
            raise InputError(f"{name} has {counted(len(value), 'row')} and y has {n_rows:,}.")
    require_one_order({**parts_of(x, "x"), "y": y, **given})
    if not is_table(y):
        return x, y, per_row
    empty = np.any([empty_cells(column) for _, column in target.items()], axis=0)
    if not empty.any():
        return x, y, per_row
    if empty.all():
        raise InputError("y is empty in every row.")
    if has_parts(x) and set(lengths.values()) - {n_rows, None}:
        raise InputError(
            f"y is empty in {row_at(target.index, int(empty.argmax()))}, and that row cannot be "
            "dropped, since parts of x are not per row. Fill it, and give it a weight of 0."
        )
    notice(f"Dropped {counted(empty.sum(), 'row')} of {n_rows:,} with no target.")
    kept = np.flatnonzero(~empty)
    x = map_parts(lambda part, _: take_rows(part, kept), x, "x")
    return x, take_rows(y, kept), {name: take_rows(value, kept) for name, value in per_row.items()}


def with_per_row(batch: Batch, dtype: torch.dtype, **per_row: Any) -> Batch:
    """Check the `PER_ROW` arguments, and add those given to the batch, unscaled.

    Each is one number, or one for each row. `y_sd` and `offset` may have a column for each target.
    """
    given = {name: value for name, value in per_row.items() if value is not None}
    if unknown := given.keys() - set(PER_ROW):
        raise InputError(f"{min(unknown)}= is not one of {'=, '.join(PER_ROW)}=.")
    tensors: dict[str, Any] = {
        name: to_tensor(_per_row(name, v, batch), dtype, name) for name, v in given.items()
    }
    return batch._replace(**tensors)


def take_rows(value: Any, rows: np.ndarray) -> Any:
    """Some rows of data in the user's form. A single value stands for every row."""
    if _length(value) is None:
        return value
    if is_table(value):
        return (value if isinstance(value, pd.Series) else as_frame(value, "x")).iloc[rows]
    return as_array(value, "x")[rows]


def first_copies(batch: Batch, target: Target) -> Tensor | None:
    """Where each row first occurs. None with no copies, or where they can come by chance.

    They can for classes, and for coarse inputs, which show by having several values of y each.
    """
    # Extras stand for the inputs only where there is no x: a GP has random numbers among them.
    inputs = (batch.extras if batch.x is None else batch.x, batch.groups)
    if target.classes or not tensors_in(inputs):
        return None
    first = _first_equal((inputs, batch.y))
    distinct = len(first.unique())
    if not _LEAST_DISTINCT <= distinct < len(first):
        return None
    return first if 2 * len(_first_equal(inputs).unique()) > distinct else None


def _per_row(name: str, value: Any, batch: Batch) -> np.ndarray:
    array = numeric_array(value, name).astype(np.float64)
    if array.ndim == 0:
        array = np.full(batch.n_rows, array)
    if array.shape[1:] == (1,):
        array = array[:, 0]
    like_y = array.ndim == 2 if batch.y is None else array.shape == batch.y.shape
    by_cell = like_y and name in ("y_sd", "offset")
    if len(array) != batch.n_rows or not (array.ndim == 1 or by_cell):
        raise InputError(
            f"{name} has shape {array.shape}, but needs a value for each of {batch.n_rows:,} rows."
        )
    bad, rule = (array < 0) & (name != "offset"), "cannot be negative"
    if name == "censored":
        bad = ~np.isin(array, (-1, 0, 1))
        rule = "must be 0 (exact), 1 (the truth is above y) or -1 (it is below)"
    elif name == "trials":
        bad, rule = bad | (array % 1 != 0), "must be a whole number, from 0 up"
    if bad.any():
        at = int(np.argwhere(bad)[0, 0])
        where = row_at(row_index(value, len(array)), at)
        raise InputError(f"{name} is {array[at]} in {where}, but {rule}.")
    if name == "weights" and not array.any():
        raise InputError("weights is zero in every row: at least one needs a positive weight.")
    return array


def _ragged(values: Any) -> bool:
    return has_parts(values) and len({getattr(part, "shape", None) for part in values}) > 1


def _length(value: Any) -> int | None:
    if is_table(value):
        return len(as_frame(value, "x"))
    if hasattr(value, "shape"):
        return value.shape[0] if len(value.shape) else None
    return len(value) if hasattr(value, "__len__") and not isinstance(value, str) else None


def _first_equal(values: Any) -> Tensor:
    parts = [t.reshape(len(t), -1).double() for t in tensors_in(values)]
    table = np.ascontiguousarray(torch.cat(parts, 1).numpy(force=True))
    rows = table.view(f"V{table[0].nbytes}")[:, 0]
    _, first, same = np.unique(rows, return_index=True, return_inverse=True)
    return torch.from_numpy(first[same])
