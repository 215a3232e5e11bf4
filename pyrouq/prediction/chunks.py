"""Work through a prediction's rows a chunk at a time, here or on an executor."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pyrouq.core.executors import map_jobs
from pyrouq.core.isolation import cached_property, validation
from pyrouq.data.batch import row_chunks
from pyrouq.prediction.mixture import Mixture
from pyrouq.protocols import Component

Compute = Callable[..., Mapping[str, Tensor | None]]

_MOST_JOBS = 16  # A process pool is sent the draws again with each job.


def rows_per_chunk(n_draws: int) -> int:
    """How many rows to evaluate at once, so that one ``(draw, row)`` array stays in the cache."""
    return max(1, 2**18 // max(1, n_draws))


@dataclass(frozen=True, eq=False)
class Chunks:
    """`source` gives the component of any slice of the rows, and is asked for `size` at a time."""

    source: Callable[[slice], Component]
    n_rows: int
    weights: Tensor
    size: int
    executor: Any = None

    def mixture(self, rows: slice) -> Mixture:
        if self.size >= self.n_rows and rows == slice(0, self.n_rows):
            return self.first
        return Mixture(self.source(rows), self.weights)

    @cached_property
    def first(self) -> Mixture:
        """The first chunk, which is kept: for most predictions it is the only one."""
        with validation(False), torch.no_grad():
            return Mixture(self.source(slice(0, min(self.size, self.n_rows))), self.weights)

    def collect(self, compute: Compute, *per_row: Tensor) -> dict[str, Tensor]:
        """Join ``compute(mixture, *per_row)`` over chunks, on the first axis.

        A name that any chunk lacks, or has None for, is left out.
        """
        n, run = self.n_rows, partial(self._run, compute)
        if self.executor is None or n <= self.size:
            return run((slice(0, n), per_row))
        random = torch.get_rng_state()
        parts = [run((slice(0, self.size), per_row))]
        if not torch.equal(random, torch.get_rng_state()):
            # Samples come from one stream for all rows, which cannot be cut into jobs.
            torch.set_rng_state(random)
            return run((slice(0, n), per_row))
        size = self.size * math.ceil(n / (self.size * _MOST_JOBS))
        rest = [_shifted(rows, self.size) for rows in row_chunks(n - self.size, size)]
        jobs = [(rows, [t[rows].clone() for t in per_row]) for rows in rest]
        parts += map_jobs(run, jobs, self.executor)
        names = [name for name in parts[0] if all(name in part for part in parts)]
        return {name: torch.cat([part[name] for part in parts]) for name in names}

    def _run(self, compute: Compute, job: tuple[slice, Sequence[Tensor]]) -> dict[str, Tensor]:
        """`collect` in this process, for some of the rows and tensors that start with theirs."""
        span, per_row = job
        n = span.stop - span.start
        results: dict[str, Tensor] = {}
        with validation(False), torch.no_grad():
            for rows in row_chunks(n, self.size):
                place = _shifted(rows, span.start)
                mixture = self.mixture(place) if place.start else self.first
                computed = compute(mixture, *(t[rows] for t in per_row))
                found = {name: value for name, value in computed.items() if value is not None}
                if not rows.start:
                    results = {k: v.new_empty((n, *v.shape[1:])) for k, v in found.items()}
                results = {name: whole for name, whole in results.items() if name in found}
                # Filled in place: small results left between large temporaries pin the heap.
                for name, whole in results.items():
                    whole[rows] = found[name]
        return results

    def map(self, compute: Callable[..., Tensor], *per_row: Tensor) -> Tensor:
        """As `collect`, for one result."""
        return self.collect(lambda *chunk: {"": compute(*chunk)}, *per_row)[""]


def _shifted(rows: slice, by: int) -> slice:
    return slice(rows.start + by, rows.stop + by)
