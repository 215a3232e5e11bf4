"""A prediction whose chunks of rows are worked out on an executor."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pyrouq.core.executors import check_executor, map_jobs
from pyrouq.prediction import Prediction
from pyrouq.prediction.chunks import Chunks

_MOST_JOBS = 16  # A process pool is sent the draws again with each job.

Compute = Callable[..., Mapping[str, Tensor | None]]


def spread(prediction: Prediction, executor: Any) -> Prediction:
    """Hand the prediction's chunks to the executor from now on. They stay the same chunks."""
    if (executor := check_executor(executor)) is not None:
        own = prediction.chunks
        prediction.chunks = _Spread(
            own.source, own.index, own.target, own.weights, own.size, executor
        )
    return prediction


@dataclass(frozen=True, eq=False)
class _Spread(Chunks):
    executor: Any = None

    def collect(self, compute: Compute, *per_row: Tensor) -> dict[str, Tensor]:
        n, here = len(self.index), replace(self, executor=None)
        if self.executor is None or n <= self.size:
            return super().collect(compute, *per_row)
        random = torch.get_rng_state()
        parts = [_part(here, compute, (0, self.size, [t[: self.size] for t in per_row]))]
        if not torch.equal(random, torch.get_rng_state()):
            # Samples come from one stream for all rows, which cannot be cut into jobs.
            torch.set_rng_state(random)
            return super().collect(compute, *per_row)
        size = self.size * -(-n // (self.size * _MOST_JOBS))
        jobs = [
            (i, i + size, [t[i : i + size].clone() for t in per_row])
            for i in range(self.size, n, size)
        ]
        parts += map_jobs(partial(_part, here, compute), jobs, self.executor)
        names = [name for name in parts[0] if all(name in part for part in parts)]
        return {name: torch.cat([part[name] for part in parts]) for name in names}


def _part(
    chunks: Chunks, compute: Compute, job: tuple[int, int, Sequence[Tensor]]
) -> dict[str, Tensor]:
    first, last, per_row = job

    def source(rows: slice) -> Any:
        return chunks.source(slice(first + rows.start, first + rows.stop))

    return replace(chunks, source=source, index=chunks.index[first:last]).collect(compute, *per_row)
