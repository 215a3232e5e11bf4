"""Exact copies of rows, which tell a flexible model that there is no noise."""

import torch
from torch import Tensor

from pyrouq.data.batch import Batch
from pyrouq.data.rows import first_copies
from pyrouq.data.target import Target
from pyrouq.errors import notice

_MOST_ROWS = 50_000  # Among more, a net cannot single out a few.
_MOST_CELLS = 20_000_000
_WHOLESALE = 1 / 3


def with_copies_counted_once(batch: Batch, target: Target) -> Batch:
    """For a net or a GP. A few copies get a notice, and wholesale ones share one row's weight.

    That is where a third of the rows are copies, and no `weights` were given. The target must be
    continuous, and equal inputs must nearly always have equal targets, which separate noisy
    measurements never do.
    """
    x, y = batch.x, batch.y
    if y is None or not isinstance(x, Tensor) or x.layout != torch.strided or len(x) != len(y):
        return batch
    if len(y) > _MOST_ROWS or x.numel() > _MOST_CELLS:
        return batch
    if (first := first_copies(batch, target)) is None:
        return batch
    originals, place, counts = first.unique(return_inverse=True, return_counts=True)
    copies = len(first) - len(originals)
    if batch.weights is None and copies >= _WHOLESALE * len(first):
        inputs, values = (len(t[originals].unique(dim=0)) / len(originals) for t in (x, y))
        if inputs > 0.9 and values > 0.5:
            notice(
                f"{copies:,} rows are exact copies of others, so each set of them counts as one "
                "row. If they were measured separately, pass weights=1."
            )
            return batch._replace(weights=(1 / counts[place]).to(y.dtype))
    notice(
        f"{copies:,} rows are exact copies of others, and count as new evidence, so the noise "
        "will be too low at their inputs. Drop them unless they were measured separately."
    )
    return batch
