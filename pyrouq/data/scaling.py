"""Centres and spreads that lose no digits, and that no wild cell can move."""

import numpy as np
import pandas as pd

from pyrouq.data.frames import row_at
from pyrouq.errors import notice

_WILD_GAP = 8
_LEAST_ROWS = 12


def moments(
    values: np.ndarray,
    axis: int | tuple[int, ...] = 0,
    centre: bool = True,
    weights: np.ndarray | None = None,
    robust: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """Mean and sd along `axis` in float64. A constant gets an sd of 1, and so does no harm.

    `weights` say how many times each row, or each cell, counts. `robust` leaves out the
    `wild_cells` of each column, where `axis` is the rows alone.
    """
    values = np.asarray(values, np.float64)
    counts = np.ones(len(values)) if weights is None else weights / weights.max()
    counts = counts.reshape(counts.shape + (1,) * (values.ndim - counts.ndim))
    if robust and axis in (0, (0,)):
        counts = counts * ~np.apply_along_axis(wild_cells, 0, values, weights)
    counts = np.broadcast_to(counts, values.shape)
    used = counts > 0
    values = values if used.all() else np.where(used, values, 0.0)
    size = np.abs(values).max(axis, keepdims=True)
    # Dividing by a power of two is exact, and keeps squares of 1e200 or 1e-200 in range.
    unit = np.ldexp(1.0, np.frexp(size)[1] - 1)
    values, total = values / unit, counts.sum(axis, keepdims=True)
    loc = (counts * values).sum(axis, keepdims=True) / total * centre
    sd = np.sqrt((counts * np.square(values - loc)).sum(axis, keepdims=True) / total)
    span = values.max(axis, keepdims=True, where=used, initial=-2.0)
    span -= values.min(axis, keepdims=True, where=used, initial=2.0)
    # Arithmetic leaves noise in the last digits, which scaling would blow up into a signal. Clock
    # times also differ in their last digits alone, but by more than a millionth.
    rounding = (span <= 1e-15) | ((span < 1e-10) & (np.minimum(span, 1) * unit < 1e-6))
    varies = ~rounding if centre else sd > 0
    return (loc * unit).squeeze(axis), np.where(varies, sd * unit, 1.0).squeeze(axis)


def median(values: np.ndarray, counts: np.ndarray) -> float:
    """Of the values, each repeated `counts` times."""
    order = values.argsort()
    below = counts[order].cumsum()
    lower, upper = (below.searchsorted(below[-1] / 2, side) for side in ("left", "right"))
    return float(values[order[lower]] / 2 + values[order[upper]] / 2)


def wild_cells(values: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Which of a column's values lie 8 times as far from its median as all of the rest do.

    It is the gap that marks a slip or a code such as -9999. A long tail has none, and is kept.
    Rows of weight 0 have no say in where the rest end.
    """
    counted = values if weights is None else values[weights > 0]
    wild = np.zeros(len(values), bool)
    if len(counted) < _LEAST_ROWS:
        return wild
    middle = np.quantile(counted, 0.5, method="lower")
    away = np.sort(np.abs(counted[counted != middle] / 2 - middle / 2))
    first = max(len(away) * 3 // 4, 3)
    for at in first + np.flatnonzero(away[first:] / _WILD_GAP > away[first - 1 : -1]):
        # Among a few distinct values, such as doses of 0, 1 and 10, a gap is no surprise.
        if len(np.unique(away[:at])) >= 4 or away[at] / 100 > away[at - 1]:
            return np.abs(values / 2 - middle / 2) >= away[at]
    return wild


def mention_wild(
    values: np.ndarray,
    wild: np.ndarray,
    what: str,
    index: pd.Index,
    outcome: str,
    weights: np.ndarray | None = None,
) -> None:
    """Name a column's first `wild` cell in a notice, which ends with `outcome`."""
    counted = np.ones(len(values), bool) if weights is None else weights > 0
    wild = wild & counted
    if wild.any():
        at, others, rest = int(wild.argmax()), int(wild.sum()) - 1, values[counted & ~wild]
        notice(
            f"{what} is {values[at]:g} in {row_at(index, at)}"
            f"{f' (and {others:,} more are as wild)' * (others > 0)}, and the rest run from "
            f"{rest.min():.4g} to {rest.max():.4g}. If that outlier is a slip or a code for "
            f"missing, correct it or leave the cell empty. {outcome}"
        )
