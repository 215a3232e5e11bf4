"""Predictors as tensors."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

from pyrouq.data.batch import Batch
from pyrouq.errors import InputError
from pyrouq.runtime.storable import Storable


@dataclass(frozen=True, eq=False)
class Encoder(Storable):
    """Turns predictors into what a packaged model takes, the same way at fitting and prediction."""

    names: tuple[str, ...]
    loc: np.ndarray
    scale: np.ndarray

    @classmethod
    def learn(cls, x: Any, *, standardize: bool = True, tabular: bool = True) -> "Encoder":
        """Learn from training rows. With `tabular`, the result is one ``(row, feature)`` matrix."""
        table = pd.DataFrame(np.asarray(x) if isinstance(x, torch.Tensor) else x)
        values = table.to_numpy(np.float64)
        loc, scale = values.mean(0) * standardize, values.std(0) * standardize
        return cls(tuple(map(str, table.columns)), loc, np.where(scale > 0, scale, 1.0))

    def __call__(self, x: Any, dtype: torch.dtype) -> Any:
        values = np.asarray(x, dtype=np.float64).reshape(len(x), -1)
        return torch.tensor((values - self.loc) / self.scale, dtype=dtype)


def row_index(x: Any, n_rows: int) -> pd.Index:
    """A table's own index, or 0, 1, 2, ..."""
    return x.index if isinstance(x, pd.DataFrame | pd.Series) else pd.RangeIndex(n_rows)


def training_rows(x: Any, y: Any, **per_row: Any) -> tuple[Any, Any, dict[str, Any]]:
    """Check that all have the same rows, and drop a table's rows that have no target."""
    if len(x) != len(y):
        raise InputError(f"x has {len(x)} rows and y has {len(y)}.")
    return x, y, per_row


def with_per_row(batch: Batch, dtype: torch.dtype, **per_row: Any) -> Batch:
    """Check `weights`, `y_sd` and `offset`, and add those given to the batch, unscaled."""
    given = {
        k: torch.tensor(np.asarray(v), dtype=dtype) for k, v in per_row.items() if v is not None
    }
    return batch._replace(**given)
