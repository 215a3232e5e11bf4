"""Running a model on its posterior's draws."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pandas as pd
import torch
from pyro import poutine
from torch import Tensor

from pyrouq.compiler.outputs import BLOCK, CompiledOutputs, worth_compiling
from pyrouq.core import handlers
from pyrouq.core.isolation import isolated, validation
from pyrouq.core.settings import check_count
from pyrouq.core.vectorize import map_draws
from pyrouq.data.batch import Batch
from pyrouq.fitting.witness import Witness
from pyrouq.prediction import Prediction, rows_per_chunk
from pyrouq.program.account import ROW_EFFECT
from pyrouq.program.model import BoundProgram
from pyrouq.program.predictive import CHUNK, Predictive, for_new_rows
from pyrouq.protocols import BoundModel, Component, Draw, Outputs, Posterior
from pyrouq.protocols.abilities import HasProcess
from pyrouq.supervised import noisy_inputs_of

_MOST_ROWS_TRIED = 10_000
# Where each draw is itself a mixture, chunks are sized for so many members a draw, and in all.
_MEMBERS, _LEAST_MEMBERS = 8, 1024


@dataclass(frozen=True)
class Draws:
    """Draws on one axis, with all that is needed to run the model on them.

    Attributes
    ----------
    values
        ``(draw, ...)`` for each site.
    chains
        How many equally long chains they are, one after another.
    compiled
        Whether the fit ran on generated code, as a large prediction then may.
    witness
        Refuses to run a user's model that has changed since the fit.
    """

    bound: BoundModel
    outputs: Outputs
    values: dict[str, Tensor]
    points: Draw
    log_weights: Tensor | None
    chains: int
    seed: int
    compiled: bool = False
    witness: Witness | None = None

    @classmethod
    def of(
        cls, bound: BoundModel, outputs: Outputs | None, posterior: Posterior, seed: int
    ) -> "Draws":
        values = {name: value.flatten(0, 1) for name, value in posterior.samples.items()}
        weights = None if posterior.log_weights is None else posterior.log_weights.flatten()
        values = values or {"_none": torch.zeros(1)}  # A model with point sites only.
        outputs = outputs or bound.outputs
        return cls(bound, outputs, values, posterior.points, weights, posterior.shape[0], seed)

    def __len__(self) -> int:
        return len(next(iter(self.values.values())))

    def thinned(self, n: int) -> "Draws":
        """At most `n` draws, evenly spread: by their weights, where they have any."""
        if check_count(n, "draws") >= len(self):
            return self
        logits = torch.zeros(len(self)) if self.log_weights is None else self.log_weights
        return self._at(resample(n, logits))

    def resampled(self, n: int) -> "Draws":
        """Equally weighted draws: `n` of them, if these are weighted."""
        return self if self.log_weights is None else self._at(resample(n, self.log_weights))

    def _at(self, which: Tensor) -> "Draws":
        values = {name: value[which] for name, value in self.values.items()}
        return replace(self, values=values, log_weights=None, chains=1)

    def by_chain(self, values: Tensor) -> Tensor:
        """``(draw, ...)`` as ``(chain, draw, ...)``."""
        return values.unflatten(0, (self.chains, -1))

    @contextmanager
    def running(self) -> Iterator[None]:
        """The same random numbers every time, and no trace left in global state."""
        if self.witness:
            self.witness.require_same()
        with (
            isolated(self.seed, self.bound.dtype),
            poutine.block(),
            validation(False),
            torch.no_grad(),
            self.bound.points.using(self.points),
        ):
            yield

    @property
    def keeps_rows_together(self) -> bool:
        """Whether rows are coupled, or the draws hold values for the training rows."""
        fitted = any(name in self.values for name in self._row_sites)
        return fitted or not self.bound.predicts_rows_apart

    @property
    def _row_sites(self) -> list[str]:
        return [name for name, site in self.bound.sites.items() if site.per_row]

    def for_new_rows(self) -> "Draws":
        """Without the values that belong to training rows, so that new rows draw their own."""
        if isinstance(self.bound, BoundProgram):
            return self._with(for_new_rows(self.bound.account, self.values))
        return self._with({k: v for k, v in self.values.items() if k not in self._row_sites})

    def without_row_effects(self) -> "Draws":
        """For the training rows, with those effects to be integrated out."""
        own = self.bound.account.having(ROW_EFFECT) if isinstance(self.bound, BoundProgram) else ()
        return self._with({k: v for k, v in self.values.items() if k not in own})

    def _with(self, values: dict[str, Tensor]) -> "Draws":
        return replace(self, values=values or {"_none": torch.zeros(len(self))})

    def _plan(self, batch: Batch) -> Predictive | None:
        return (
            Predictive(self.bound, self.values, batch)
            if isinstance(self.bound, BoundProgram)
            else None
        )

    def prediction(self, batch: Batch, index: pd.Index, executor: Any = None) -> Prediction:
        if plan := self._plan(batch):
            plan.check()
            index = index[-plan.kept :]
        outputs, size = self.outputs, self._chunk_size(batch, self.keeps_rows_together)
        if size and self._compiles(batch):
            outputs, size = CompiledOutputs(self.bound), max(1, size // BLOCK) * BLOCK

        def source(rows: slice) -> Component:
            with self.running():
                part = self._chunk(batch.take(rows), rows.start) if size else batch
                return self.bound.predictive(outputs, self.values, part, size or 0)

        layout = size is None, size, None, executor
        pred = Prediction(source, index, self.bound.target, len(self), self.log_weights, *layout)
        pred.censoring = partial(self._censoring, batch)
        return pred

    def _censoring(self, batch: Batch, y: Tensor) -> Tensor | None:
        """A model may tell which rows are censored from y itself, which new rows come without."""
        if batch.y is None and y.is_floating_point():
            batch = batch._replace(y=self.bound.target.encode(y, self.bound.dtype))
        with self.running():
            return self.bound.censoring(batch)

    def _compiles(self, batch: Batch) -> bool:
        """Not where a method wraps the outputs, or where each call has a large cost of its own."""
        plain = self.outputs == self.bound.outputs and not isinstance(self.bound, HasProcess)
        plain = plain and not self._draws_afresh(batch) and not noisy_inputs_of(self.bound)
        return self.compiled and plain and worth_compiling(self.values, batch.n_rows)

    def per_row(self, batch: Batch, fn: Callable[[Component], Tensor]) -> Tensor:
        """``(chain, draw, row, ...)``: `fn` of each chunk's component."""
        with self.running():
            parts, size = [], self._chunk_size(batch, self.keeps_rows_together)
            for i, part in enumerate(batch.chunks(size)):
                torch.default_generator.manual_seed(self.seed)  # A draw's noise is shared by rows.
                component = self.bound.predictive(
                    self.outputs, self.values, self._chunk(part, i), size or 0
                )
                torch.default_generator.manual_seed(self.seed + 1 + i)  # That of y is not.
                parts.append(fn(component))
        return self.by_chain(torch.cat(parts, 1))

    def log_likelihood(self) -> Tensor:
        """``(chain, draw, row)`` on the training rows."""
        batch, parts = self.bound.batch, []
        for part in batch.chunks(self._chunk_size(batch, not self.bound.independent_rows)):
            with self.running():
                parts.append(self.bound.log_likelihood(self.outputs, self.values, part))
        return self.by_chain(torch.cat(parts, 1))

    def _chunk_size(self, batch: Batch, coupled: bool) -> int | None:
        """None for all the rows at once."""
        if coupled or not batch.n_rows:
            return None
        if "x_sd" in batch.extras and (noisy := noisy_inputs_of(self.bound)):
            return rows_per_chunk(len(self) * -(-noisy.copies // _MEMBERS))
        if isinstance(self.bound, HasProcess):
            return self.bound.rows_at_once(len(self))
        if self._draws_afresh(batch):
            return rows_per_chunk(max(len(self) * _MEMBERS, _LEAST_MEMBERS))
        return rows_per_chunk(len(self))

    def _chunk(self, part: Batch, number: int) -> Batch:
        marked = number and isinstance(self.bound, BoundProgram)
        return part.with_extras(**{CHUNK: number}) if marked else part

    def _draws_afresh(self, batch: Batch) -> bool:
        plan = self._plan(batch) if self.bound.observed is not None else None
        return plan is not None and plan.draws_afresh

    def at_new_rows(self, batch: Batch) -> dict[str, Tensor]:
        """``(chain, draw, row, ...)``: a program's outcomes and derived sites, drawn jointly."""
        if not isinstance(self.bound, BoundProgram):
            return {}
        parts: list[dict[str, Tensor]] = []
        with self.running():
            for part in batch.chunks(self._chunk_size(batch, self.keeps_rows_together)):
                parts.append(
                    Predictive(self.bound, self.values, self._chunk(part, len(parts))).sites()
                )
        return {k: self.by_chain(torch.cat([part[k] for part in parts], 1)) for k in parts[0]}

    def traced(self, read: Callable[[Any], dict[str, Tensor]]) -> dict[str, Tensor]:
        """``(chain, draw, ...)`` for each value that `read` takes from the program's trace."""
        bound = self.bound

        def one(draw: Draw, batch: Batch) -> dict[str, Tensor]:
            return read(bound.trace(bound.pinned(draw), draw, batch))

        with self.running():
            first = {name: value[0] for name, value in self.values.items()}
            few = one(first, bound.example)
            if not few:
                return {}
            # Most such values do not depend on the rows, and then a few rows will do.
            large = bound.independent_rows and bound.batch.n_rows > _MOST_ROWS_TRIED
            other = one(first, bound.example.take(slice(2)) if large else bound.batch)
            same = all(torch.equal(few[name], other[name]) for name in few)
            batch = bound.example if same else bound.batch
            values = map_draws(lambda draw: one(draw, batch), self.values)
        return {name: self.by_chain(value) for name, value in values.items()}

    def deterministic(self) -> dict[str, Tensor]:
        if not any(map(handlers.is_deterministic, self.bound.example_trace.nodes.values())):
            return {}
        return self.traced(
            lambda trace: {
                n: s["value"] for n, s in trace.nodes.items() if handlers.is_deterministic(s)
            }
        )

    def log_prior(self) -> dict[str, Tensor]:
        sites = (*self.bound.sites, *self.bound.prior_terms)
        return self.traced(
            lambda trace: {n: handlers.site_log_prob(trace.nodes[n]).sum() for n in sites}
        )


def resample(n: int, log_weights: Tensor) -> Tensor:
    """Systematic resampling, with no randomness."""
    weights = (log_weights.double() - log_weights.max()).exp()
    places = (torch.arange(n, dtype=torch.float64) + 0.5) / n
    return torch.searchsorted((weights / weights.sum()).cumsum(0), places).clamp_max(
        len(weights) - 1
    )
