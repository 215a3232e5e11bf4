"""The step that a target was rounded to."""

import numpy as np


def resolution(values: np.ndarray) -> float:
    """The rounding step of `values`, or 0 where they show none.

    Coarse rounding shows as ties, and the step is then the gap between the common values. With
    few ties, a gap says nothing about rounding, and only the number of decimals does. The most
    common value has no vote, so that a spike at zero does not speak for a continuous remainder.
    """
    distinct, counts = _distinct(values)
    if len(distinct) < 2:
        return 0.0
    votes = np.where(np.arange(len(counts)) == counts.argmax(), 0, counts)
    if (counts > 1).sum() >= 3 and votes[counts > 1].sum() >= 0.7 * votes.sum():
        return _common_gap(distinct, counts)
    # A few round numbers, or two values, may be exact. The cap keeps that from costing much.
    cap = min(np.median(np.diff(distinct)), (distinct[-1] - distinct[0]) / 20)
    return float(min(_decimal_step(distinct, votes), cap))


def _distinct(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Distinct values and their counts, where 0.1 + 0.2 is the same as 0.3."""
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) < 2:
        return distinct, counts
    gaps = np.diff(distinct)
    noise = np.minimum(3e-7 * np.abs(distinct[1:]), 1e-5 * np.quantile(gaps, 0.9))
    starts = np.flatnonzero(np.r_[True, gaps > noise])
    return distinct[starts], np.add.reduceat(counts, starts)


def _common_gap(distinct: np.ndarray, counts: np.ndarray) -> float:
    """The lower quartile of the gaps between the values that hold nine tenths of the rows."""
    order = np.argsort(-counts, kind="stable")[: (counts > 1).sum()]
    held = np.cumsum(counts[order[1:]])
    common = order[: max(3, 2 + int(np.searchsorted(held, 0.9 * held[-1])))]
    return float(np.quantile(np.diff(np.sort(distinct[common])), 0.25, method="lower"))


def _decimal_step(distinct: np.ndarray, votes: np.ndarray) -> float:
    """The largest power of ten that nine tenths of the rows are multiples of."""
    top = int(np.floor(np.log10(distinct[-1] - distinct[0])))
    for power in range(top, max(top - 7, -300), -1):
        steps = distinct / 10.0**power
        # The tolerance allows for values that have been through float32.
        on_grid = np.abs(steps - np.rint(steps)) <= np.minimum(1.2e-7 * np.abs(steps), 0.01)
        if votes[on_grid].sum() >= 0.9 * votes.sum():
            return 10.0**power
    return 0.0
