"""The target: its names, its classes or its scale, and how values of it are read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyrouq.errors import InputError
from pyrouq.runtime.storable import Storable

Scaling = Literal["affine", "scale", "none"]


@dataclass(frozen=True)
class Target(Storable):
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
    def of_numbers(cls, y: Any, scaling: Scaling = "affine") -> "Target":
        """Learn from training values: "affine" centres and scales, "scale" only scales."""
        table = _columns(y)
        values = _numbers(table)
        loc = values.mean(0) if scaling == "affine" else np.zeros(values.shape[1])
        spread = np.sqrt(((values - loc) ** 2).mean(0))
        scale = np.where((spread > 1e-14 * np.abs(loc)) & (scaling != "none"), spread, 1.0)
        steps = tuple(_resolution(column) for column in values.T)
        return cls(_names(table), None, tuple(loc.tolist()), tuple(scale.tolist()), steps)

    @classmethod
    def of_classes(cls, y: Any, classes: Sequence[Any] | None = None) -> "Target":
        """Learn the labels from training values, unless `classes` fixes them and their order."""
        table = _columns(y)
        if classes is None:
            found = pd.Categorical(table.iloc[:, 0]).remove_unused_categories().categories
            classes = found.tolist()
        return cls(_names(table), tuple(classes))

    def read(self, y: Any) -> Tensor:
        """Check values, and give them as float64 in the user's units, or as class codes."""
        table = _columns(y)
        if table.shape[1] != len(self.names):
            raise InputError(f"y has {table.shape[1]} columns, but needs {len(self.names)}.")
        if self.classes is None:
            return torch.tensor(_numbers(table)).squeeze(-1)
        codes = pd.Index(self.classes).get_indexer(table.iloc[:, 0])
        if (codes < 0).any():
            row = int(np.argmax(codes < 0))
            raise InputError(
                f"y has the label {table.iloc[row, 0]!r} in row {table.index[row]!r}, which is "
                f"not among the classes {list(self.classes)}."
            )
        return torch.tensor(codes, dtype=torch.long)

    def encode(self, y: Any, dtype: torch.dtype) -> Tensor:
        """Values on the model's scale. Scaling comes before the cast, so no digits are lost."""
        values = self.read(y)
        if self.classes is not None:
            return values
        return ((values - self.column_tensor(self.loc)) / self.column_tensor(self.scale)).to(dtype)

    @staticmethod
    def column_tensor(values: Sequence[float]) -> Tensor:
        """One number for each column, shaped to broadcast against target values."""
        return torch.tensor(values, dtype=torch.float64).squeeze(-1)


def holds_labels(y: Any) -> bool:
    """Whether `y` is text, category or bool."""
    dtype = _columns(y).infer_objects().dtypes.iloc[0]
    return pd.api.types.is_bool_dtype(dtype) or not pd.api.types.is_numeric_dtype(dtype)


def holds_integers(y: Any) -> bool:
    return pd.api.types.is_integer_dtype(_columns(y).infer_objects().dtypes.iloc[0])


def _columns(y: Any) -> pd.DataFrame:
    return pd.DataFrame(y.detach().cpu().numpy() if isinstance(y, Tensor) else y)


def _names(table: pd.DataFrame) -> tuple[str, ...]:
    if isinstance(table.columns, pd.RangeIndex):
        return ("y",) if table.shape[1] == 1 else tuple(f"y{i}" for i in table.columns)
    return tuple(map(str, table.columns))


def _numbers(table: pd.DataFrame) -> np.ndarray:
    values = table.to_numpy(dtype=np.float64)
    if not np.isfinite(values).all():
        row, column = np.argwhere(~np.isfinite(values))[0]
        raise InputError(f"y is {values[row, column]} in row {table.index[row]!r}: drop that row.")
    return values


def _resolution(values: np.ndarray) -> float:
    """The smallest gap between distinct values: the rounding step, or next to nothing."""
    gaps = np.diff(np.unique(values))
    return float(gaps.min()) if len(gaps) else 0.0
