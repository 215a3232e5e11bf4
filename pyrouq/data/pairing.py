"""Whether things that are paired row by row are of the same rows. Every entry point asks here."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from pyrouq.data.frames import show
from pyrouq.errors import InputError, warn


def require_one_order(named: Mapping[str, Any], refuse: bool = True) -> None:
    """Rows are paired by position, which is a mistake if their labels say otherwise.

    pandas objects with the same labels in different orders are refused, if `refuse`. Any other
    disagreement is warned of.
    """
    labelled = [
        (name, labels, isinstance(value, pd.DataFrame | pd.Series))
        for name, value in named.items()
        # A Series of input noise is indexed by column.
        if not (name == "x_sd" and np.ndim(value) == 1) and (labels := _labels(value)) is not None
    ]
    doubts = []
    for at, (name, labels, pandas) in enumerate(labelled):
        for first, wanted, first_pandas in labelled[:at]:
            if len(labels) != len(wanted) or labels.equals(wanted):
                continue
            shuffled = _same_labels(labels, wanted)
            if shuffled and refuse and pandas and first_pandas:
                raise InputError(
                    f"{first} and {name} have the same row labels in different orders. Pass "
                    f"{name}.loc[{first}.index] to pair rows by label, or {name}.to_numpy() to "
                    "pair them by position."
                )
            if shuffled or not (_are_positions(labels) or _are_positions(wanted)):
                doubts.append((name, labels, first, wanted))
    for name, labels, first, wanted in doubts[:1]:
        at = next(
            (i for i, pair in enumerate(zip(labels, wanted, strict=True)) if len(set(pair)) > 1), 0
        )
        warn(
            f"{name} has the row label {show(labels[at])} where {first} has {show(wanted[at])}, so "
            f"they may be of different rows. They are paired by position: pass {name}.to_numpy() "
            "if that is meant, or else align them first."
        )


def in_order_of(index: pd.Index, values: Any, name: str) -> Any:
    """`values` for predicted rows, which are matched by label where both have labels."""
    if not isinstance(values, pd.Series | pd.DataFrame) or values.index.equals(index):
        return values
    labelled = not (_are_positions(values.index) or _are_positions(index))
    if _same_labels(index, values.index):
        if labelled and values.index.is_unique:
            return values.loc[index]
        raise InputError(
            f"{name} has the prediction's row labels in another order. Pass "
            f"{name}.loc[pred.index] to match by label, or {name}.to_numpy() by position."
        )
    if labelled:
        warn(
            f"{name}'s row labels are not the prediction's, so they may be for other rows. "
            f"They were matched by position; pass {name}.to_numpy() if that is meant."
        )
    return values


def same_targets(a: Tensor | None, b: Tensor | None) -> bool:
    """Whether two fits' targets are the same values, but for what float32 does to them."""
    if a is None or b is None or a.shape != b.shape:
        return False
    a, b = a.double(), b.double()
    # A hand-written model rounds the values themselves, and a packaged one their distances from
    # the mean, which leaves about seven digits of their spread.
    if a.equal(b.float().double()) or b.equal(a.float().double()):
        return True
    return bool(((a - b).abs() <= 1e-5 * (b.amax(0) - b.amin(0))).all())


def _labels(value: Any) -> pd.Index | None:
    if isinstance(value, pd.DataFrame | pd.Series):
        return value.index
    if type(value).__module__.startswith("xarray") and getattr(value, "dims", None):
        return getattr(value, "indexes", {}).get(next(iter(value.dims)))
    return None


def _are_positions(labels: pd.Index) -> bool:
    """0, 1, 2, ... may be labels or mere positions, so it is no evidence against other labels."""
    return labels.equals(pd.RangeIndex(len(labels)))


def _same_labels(a: pd.Index, b: pd.Index) -> bool:
    return set(a) == set(b)
