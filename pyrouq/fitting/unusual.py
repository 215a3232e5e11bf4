"""Rows that are unlike a fit's training rows, and a target that was left among the inputs."""

from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from pyrouq.data.batch import Batch
from pyrouq.data.columns import codes_of
from pyrouq.data.familiar import Familiar, as_numbers
from pyrouq.data.frames import empty_cells, fold_name, show
from pyrouq.data.groups import columns_of
from pyrouq.fitting.inputs import Inputs

_LEAST_ROWS = 20
_MOST_PIXELS = 20_000
_MOST_ROWS_SEARCHED, _MOST_SEARCHED = 5_000, 500


def familiar_rows(inputs: Inputs) -> Familiar | None:
    """None where the model has no inputs to compare."""
    table = _compared(inputs, inputs.bound.batch)
    return Familiar.learn(table) if table.size else None


def reasons_for(known: Familiar | None, inputs: Inputs, batch: Batch, x: Any) -> np.ndarray | None:
    """Why each row is unusual, or an empty string. `batch` is `x`, encoded."""
    if known is None:
        return None
    table = _compared(inputs, batch)
    reasons = known.reasons(table)
    # The batch has an average label in place of one that training never saw.
    given = {fold_name(str(name)): cells for name, cells in columns_of(x).items()}
    for name in known.labels:
        if fold_name(name) in given:
            cells = pd.Series(np.ravel(given[fold_name(name)]))
            unseen = (codes_of(cells, tuple(table[name].cat.categories)) < 0) & ~empty_cells(cells)
            for row in np.flatnonzero(unseen & (reasons == "")):
                reasons[row] = f"{name!r} is {show(cells.iloc[row])}, which training never had"
    return reasons


def _compared(inputs: Inputs, batch: Batch) -> pd.DataFrame:
    """Without the grouping columns, since the model allows for a new group."""
    x = batch.x
    if isinstance(x, Tensor) and x.ndim > 2:
        same_size = x.is_floating_point() and x.shape[1:] == inputs.bound.batch.x.shape[1:]
        usable = same_size and x[0].numel() <= _MOST_PIXELS
        return pd.DataFrame(x.flatten(1).numpy() if usable else None)
    table = inputs.read(batch)[inputs.predictors]
    table.attrs["units"] = True
    return table


def leaks(inputs: Inputs) -> list[str]:
    """A sentence for each input that is the target, or is the target in other units or words."""
    bound = inputs.bound
    if bound.batch.y is None or not 0 < inputs.read(bound.example).shape[1] <= _MOST_SEARCHED:
        return []
    y = bound.observed
    if y is None or len(y) != bound.batch.n_rows or (bound.target.classes and y.ndim > 1):
        return []
    step = -(-len(y) // _MOST_ROWS_SEARCHED) if bound.independent_rows else 1
    table = inputs.read(bound.batch.take(slice(None, None, step)) if step > 1 else bound.batch)
    targets = y[::step].reshape(len(y[::step]), -1).numpy().T
    return [
        f"The input {name!r} gives the target {target!r} away: it is a copy, or the same in other "
        "units. The fit will look near perfect, and be of no use. Drop it from x."
        for target, values in zip(bound.target.names, targets, strict=False)
        for name, column in table.items()
        if _gives_away(column, values, bool(bound.target.classes), table.shape[1] > 1)
    ]


def _gives_away(column: pd.Series, y: np.ndarray, classes: bool, among_others: bool) -> bool:
    known = column.notna().to_numpy()
    column, y = column[known], y[known]
    if len(y) < _LEAST_ROWS or y.min() == y.max():
        return False
    if classes or column.dtype == "category":
        pairs = len(pd.DataFrame({"x": column.to_numpy(), "y": y}).drop_duplicates())
        return pairs == column.nunique() == len(np.unique(y)) < len(y) / 2
    values = pd.Series(as_numbers(column.to_frame())[:, 0])
    if np.allclose(values, y, rtol=0, atol=1e-4 * np.ptp(y)):
        return True
    # A lone input may well determine y, as in a noise-free curve.
    if not among_others or values.nunique() < 2:
        return False
    return bool(abs(values.rank().corr(pd.Series(y).rank())) > 0.9999)
