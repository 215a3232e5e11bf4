"""The target: its names, its classes or its scale, its rounding, and how its values are read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyrouq.core.storable import Storable
from pyrouq.data.columns import codes_of, kind_of, levels_of
from pyrouq.data.frames import (
    as_array,
    as_frame,
    column_names,
    counted,
    empty_cells,
    has_names,
    is_table,
    listing,
    match_columns,
    numeric_array,
    row_at,
    show,
)
from pyrouq.data.limits import MAX_CLASSES
from pyrouq.data.scaling import moments, wild_cells
from pyrouq.errors import InputError, notice

Scaling = Literal["affine", "scale", "none"]


@dataclass(frozen=True)
class Target(Storable, stored_as="data.Target"):
    """What is predicted. Values are ``(row,)`` for one column, and ``(row, output)`` for more.

    Attributes
    ----------
    names
        One for each column.
    classes
        The labels, in the order of their codes; None for numbers.
    loc, scale
        For each column, user's units = loc + scale × the model's scale.
    resolution
        For each column, the step that the values were rounded to, in the user's units, or 0.
    """

    names: tuple[str, ...] = ("y",)
    classes: tuple[Any, ...] | None = None
    loc: tuple[float, ...] = (0.0,)
    scale: tuple[float, ...] = (1.0,)
    resolution: tuple[float, ...] = (0.0,)

    @classmethod
    def of_numbers(
        cls,
        y: Any,
        scaling: Scaling = "affine",
        weights: Tensor | None = None,
        wild: np.ndarray | None = None,
    ) -> "Target":
        """Learn from training values: "affine" centres and scales, "scale" only scales.

        A row counts `weights` times, and a `wild` cell, of ``(row, column)``, not at all.
        """
        table = _columns(y)
        values = _numbers(table)
        counts = np.ones((len(values), 1)) if weights is None else weights.numpy()[:, None]
        loc, scale = moments(
            values, 0, scaling == "affine", counts if wild is None else counts * ~wild
        )
        if scaling == "none":
            scale = np.ones_like(scale)
        steps = tuple(resolution(column[~wild_cells(column)]) for column in values.T)
        names = column_names(table, "y")
        return cls(names, None, tuple(loc.tolist()), tuple(scale.tolist()), steps)

    @classmethod
    def of_classes(cls, y: Any, classes: Sequence[Any] | None = None) -> "Target":
        """Learn the labels from training values, unless `classes` fixes them and their order."""
        table = _columns(y)
        if table.shape[1] != 1:
            raise InputError(
                f"y has {table.shape[1]} columns, but class labels need one. If it is one-hot, "
                "pass y.argmax(1)."
            )
        labels = _filled(table.iloc[:, 0])
        if classes is None:
            return cls(column_names(table, "y"), _classes_in(labels))
        fixed = levels_of(pd.Series(pd.Categorical(list(classes), pd.unique(pd.Series(classes)))))
        if len(fixed) != len(classes) or len(fixed) < 2:
            raise InputError(f"classes=[{listing(classes)}] needs two or more labels, none twice.")
        return cls(column_names(table, "y"), fixed)

    def read(self, y: Any) -> Tensor:
        """Check values, and give them as float64 in the user's units, or as class codes.

        Several named columns are matched by name.
        """
        table = _columns(y)
        numbered = self.names == tuple(f"y{i}" for i in range(len(self.names)))
        same = is_table(y) and set(column_names(table, "y")) == set(self.names)
        if table.shape[1] > 1 and (same or (has_names(table) and not numbered)):
            table = table.iloc[:, match_columns(self.names, column_names(table, "y"), "y")]
        if table.shape[1] != len(self.names):
            raise InputError(
                f"y has {counted(table.shape[1], 'column')}, but needs {len(self.names)}."
            )
        if self.classes is None:
            return torch.from_numpy(_numbers(table)).squeeze(-1)
        labels = _filled(table.iloc[:, 0])
        codes = codes_of(labels, self.classes)
        if (codes < 0).any():
            at = int(np.argmax(codes < 0))
            raise InputError(
                f"y has the label {show(labels.iloc[at])} in {row_at(labels.index, at)}, which is "
                f"not among the classes {listing(self.classes, 20)}."
            )
        return torch.tensor(codes, dtype=torch.long)

    def encode(self, y: Any, dtype: torch.dtype) -> Tensor:
        """Values on the model's scale. Scaling comes before the cast, so no digits are lost."""
        values = self.read(y)
        if self.classes is not None:
            return values
        return ((values - self.column_tensor(self.loc)) / self.column_tensor(self.scale)).to(dtype)

    def decode(self, values: Tensor) -> Tensor:
        """From the model's scale back to what `read` gives."""
        if self.classes is not None:
            return values
        return self.column_tensor(self.loc) + self.column_tensor(self.scale) * values.double()

    @staticmethod
    def column_tensor(values: Sequence[float]) -> Tensor:
        """One number for each column, shaped to broadcast against target values."""
        return torch.tensor(values, dtype=torch.float64).squeeze(-1)


def holds_labels(y: Any) -> bool:
    """Whether `y` is text, category or bool. Numbers with a stray word among them are refused."""
    return any(_are_labels(column[~empty_cells(column)]) for _, column in _columns(y).items())


def holds_integers(y: Any) -> bool:
    """Whether `y` has an integer type, which may be a count, a class or a measurement."""
    return all(pd.api.types.infer_dtype(column) == "integer" for _, column in _columns(y).items())


def has_gaps(y: Any) -> bool:
    """Whether `y` is a table with an empty cell, which turns its integers into floats."""
    return is_table(y) and bool(as_frame(y, "y").isna().to_numpy().any())


def without_idle_values(y: Any, weights: np.ndarray | None) -> Any:
    """`y`, but a row of weight 0 that is wild, or outside the others' support, has one of theirs.

    Zero times a log density of −∞ is no number, so such a row could otherwise still end a fit.
    """
    if weights is None or weights.all() or holds_labels(y):
        return y
    table, counted = _columns(y), weights > 0
    values = _numbers(table)
    like = ~np.apply_along_axis(wild_cells, 0, values, weights) | counted[:, None]
    for support in (values >= 0, values > 0, values <= 1, values < 1, values % 1 == 0):
        like &= support | ~support[counted].all(0)
    if like.all():
        return y
    first = row_at(table.index, int(like.all(1).argmin()))
    notice(f"y in {first} has a weight of 0 and is unlike the rest, so another value stands in.")
    places = np.where(like.all(1), np.arange(len(table)), counted.argmax())
    return table.iloc[places].set_axis(table.index) if is_table(y) else as_array(y, "y")[places]


def _columns(y: Any) -> pd.DataFrame:
    table = as_frame(y, "y")
    if not table.size:
        raise InputError("y has no rows." if not len(table) else "y has no columns.")
    return table


def _are_labels(values: pd.Series) -> bool:
    if not len(values):
        return False
    kind = kind_of(values, "y")
    if kind in ("date", "duration"):
        raise InputError(
            f"y holds {kind}s, such as {show(values.iloc[0])}. Convert them to numbers in a unit "
            "of your choice, such as days, or to categories."
        )
    if kind == "number" and pd.api.types.infer_dtype(values) == "string":
        if not values.str.fullmatch(r"\s*[+-]?\d+\s*").all() or values.nunique() > 20:
            raise InputError(
                f"y holds numbers as text, such as {show(values.iloc[0])}. Convert it with "
                "pd.to_numeric, or with astype('category') if they are labels."
            )
        return True
    return kind == "category"


def _filled(labels: pd.Series) -> pd.Series:
    if (empty := empty_cells(labels)).any():
        raise InputError(
            f"y is empty in {row_at(labels.index, int(empty.argmax()))}: drop that row."
        )
    return labels


def _classes_in(labels: pd.Series) -> tuple[Any, ...]:
    if labels.dtype.kind == "f" and (fraction := (labels % 1 != 0).to_numpy(bool)).any():
        at = int(fraction.argmax())
        raise InputError(
            f"y is {labels.iloc[at]} in {row_at(labels.index, at)}, which is no class label. Use a "
            "head for numbers, or astype('category') if these are labels."
        )
    classes = levels_of(labels)
    if len(classes) < 2:
        raise InputError(
            f"y has only one class, {show(classes[0])}. Add rows of another, or name them all with "
            "Categorical(classes=...)."
        )
    if len(classes) > MAX_CLASSES or len(classes) > max(50, 0.8 * len(labels)):
        raise InputError(
            f"y has {len(classes):,} classes in {len(labels):,} rows. The limit is {MAX_CLASSES:,}"
            ", and most need several rows: each class is an output. Merge the rare ones, or use a "
            "head for numbers."
        )
    return classes


def _numbers(table: pd.DataFrame) -> np.ndarray:
    values = numeric_array(table.iloc[:, 0] if table.shape[1] == 1 else table, "y")
    return values.astype(np.float64).flatten().reshape(table.shape)


# The step that a target was rounded to.


def resolution(values: np.ndarray) -> float:
    """The rounding step of `values`, or 0 where they show none.

    Coarse rounding shows as ties, and the step is then the gap between the common values. With
    few ties, a gap says nothing about rounding, and only the number of decimals does. The most
    common value has no vote, so that a spike at zero cannot make the rest look rounded.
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
