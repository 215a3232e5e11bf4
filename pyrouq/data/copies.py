"""Rows that are exact copies of others, and were not measured separately."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyrouq.data.batch import Batch
from pyrouq.data.target import Target
from pyrouq.runtime.torch_internals import tensors_in

_LEAST_DISTINCT = 25


def first_copies(batch: Batch, target: Target) -> Tensor | None:
    """Where each row first occurs. None with no copies, or where they can come by chance.

    They can for classes, and for coarse inputs, which show by having several values of y each.
    """
    if target.classes or not tensors_in(batch.x):
        return None
    first = _first_equal((batch.x, batch.y))
    distinct = len(first.unique())
    if not _LEAST_DISTINCT <= distinct < len(first):
        return None
    return first if 2 * len(_first_equal(batch.x).unique()) > distinct else None


def _first_equal(values: Any) -> Tensor:
    parts = [t.reshape(len(t), -1).double() for t in tensors_in(values)]
    table = np.ascontiguousarray(torch.cat(parts, 1).numpy(force=True))
    rows = table.view(f"V{table[0].nbytes}")[:, 0]
    _, first, same = np.unique(rows, return_index=True, return_inverse=True)
    return torch.from_numpy(first[same])
