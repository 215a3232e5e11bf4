"""Work through a prediction's rows a chunk at a time, and label the results."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from pyrouq.core.executors import map_jobs
from pyrouq.core.isolation import cached_property, validation
from pyrouq.data.batch import row_chunks
from pyrouq.data.target import Target
from pyrouq.errors import InputError, warn
from pyrouq.prediction.mixture import Mixture
from pyrouq.protocols import ROW, Component

Compute = Callable[..., Mapping[str, Tensor | None]]

_MOST_JOBS = 16  # A process pool is sent the draws again with each job.


def rows_per_chunk(n_draws: int) -> int:
    """How many rows to evaluate at once, so that one ``(draw, row)`` array stays in the cache."""
    return max(1, 2**18 // max(1, n_draws))


@dataclass(frozen=True, eq=False)
class Chunks:
    """The machinery under a `Prediction`: tensors in, tensors out."""

    source: Callable[[slice], Component]
    index: pd.Index
    target: Target
    weights: Tensor
    size: int
    executor: Any = None

    def mixture(self, rows: slice) -> Mixture:
        if self.size >= len(self.index) and rows == slice(0, len(self.index)):
            return self.first
        return Mixture(self.source(rows), self.weights)

    @cached_property
    def first(self) -> Mixture:
        """The first chunk, which is kept: for most predictions it is the only one."""
        with validation(False), torch.no_grad():
            return Mixture(self.source(slice(0, min(self.size, len(self.index)))), self.weights)

    def collect(self, compute: Compute, *per_row: Tensor) -> dict[str, Tensor]:
        """Join ``compute(mixture, *per_row)`` over chunks, on the first axis.

        A name that any chunk lacks, or has None for, is left out.
        """
        n, run = len(self.index), partial(self._run, compute)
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

    def read(self, y: Any, votes: bool = False) -> Tensor:
        """One checked target for each row: float64 values, class codes or, if allowed, `votes`."""
        y = self.aligned(y, "y")
        if isinstance(y, pd.DataFrame) and set(y.columns) == set(self.target.names):
            y = y[list(self.target.names)].copy()
        if np.ndim(y) > 2:
            raise InputError(f"y has shape {np.shape(y)}: give (row,) or (row, output).")
        values = self.target.read(y)
        if self.target.classes and values.ndim > 1 and not votes:
            raise InputError(
                "y holds votes for each class, and this needs one label a row: draw one vote at "
                "random from each row."
            )
        return values

    def aligned(self, values: Any, name: str) -> Any:
        """`values`, with one entry for each row and in the rows' order."""
        if isinstance(values, xr.DataArray) and values.ndim in (1, 2):
            values = values.to_pandas()
        if isinstance(values, Tensor):
            values = values.detach().cpu().numpy()
        if values is None or np.ndim(values) == 0:
            raise InputError(f"{name} is {values!r}: give one value for each predicted row.")
        if len(values) != len(self.index):
            raise InputError(
                f"{name} has {len(values)} rows and the prediction has {len(self.index)}: give "
                "the values for the rows that were predicted."
            )
        if not isinstance(values, pd.Series | pd.DataFrame) or values.index.equals(self.index):
            return values
        # 0, 1, 2, ... may be labels or mere positions, so it is no evidence of either order.
        positions = pd.RangeIndex(len(values))
        labelled = not (positions.equals(values.index) or positions.equals(self.index))
        if self.index.isin(values.index).all() and values.index.isin(self.index).all():
            if labelled and values.index.is_unique:
                return values.loc[self.index]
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

    def labels(self, codes: Tensor) -> np.ndarray:
        """Class codes as the user's own labels."""
        return pd.Index(self.target.classes).to_numpy()[codes.numpy()]

    def labelled(self, values: Any, name: str, *dims: str) -> xr.DataArray:
        """`values` with coordinates. With no `dims`, ``(row,)`` or ``(row, output)``."""
        array = np.array(values.numpy() if isinstance(values, Tensor) else values)
        dims = dims or (ROW, "output")[: array.ndim]
        result = xr.DataArray(array, self._row_coordinates, dims, name)
        labels = {"output": self.target.names, "class": self.target.classes}
        return result.assign_coords({d: list(v) for d, v in labels.items() if v and d in dims})

    @cached_property
    def _row_coordinates(self) -> xr.Coordinates:
        if isinstance(self.index, pd.MultiIndex):
            return xr.Coordinates.from_pandas_multiindex(self.index, ROW)
        return xr.Coordinates({ROW: self.index.rename(ROW)})


def _shifted(rows: slice, by: int) -> slice:
    return slice(rows.start + by, rows.stop + by)
