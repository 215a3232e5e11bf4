"""A density in which offsets are added to each row's outputs before the likelihood.

Boosting adds the earlier stages this way, and Laplace averages over its uncertainty in the outputs.
"""

import copy
from dataclasses import dataclass

import pyro
import torch
from pyro import poutine
from torch import Tensor

from pyrouq.compiler.density import Density, row_log_prob
from pyrouq.core import handlers
from pyrouq.data.batch import Batch
from pyrouq.protocols import ROW, BoundModel


def with_offsets(model: BoundModel, offsets: Tensor) -> BoundModel:
    """The model for a `Shifted` density. `offsets` is ``(row, point × k)``, and is not copied."""
    _ = model.example, model.sites  # Cache these now, from rows with no offsets.
    model = copy.copy(model)
    object.__setattr__(model, "batch", model.batch.with_extras(output_offsets=offsets))
    return model


@dataclass(frozen=True, eq=False)
class Shifted(Density):
    """Each row's log-likelihood is the mean of those at its outputs plus each of its offsets."""

    def terms(self, z: Tensor, batch: Batch | None = None) -> tuple[Tensor, Tensor, Tensor]:
        batch = self.model.batch if batch is None else batch
        if (offsets := batch.extras.get("output_offsets")) is None:
            return super().terms(z, batch)
        few = batch.take(slice(1))
        prior, log_jacobian, _ = super().terms(z, few)
        nodes = self._run(z, few)[0].nodes
        draw = {name: nodes[name]["value"] for name in self.model.sites} | self.points(z)
        outputs = self.model.outputs(draw, batch)
        parts = offsets.split(outputs.shape[-1], -1)
        terms = sum(terms_at(self.model, outputs + part, batch) for part in parts)
        terms = terms if batch.weights is None else terms * batch.weights
        return prior, log_jacobian, terms.sum().double() / len(parts)  # type: ignore[union-attr]


def terms_at(model: BoundModel, outputs: Tensor, batch: Batch) -> Tensor:
    """``(row,)``: each row's term in the training objective, given outputs ``(row, k)``."""
    with poutine.block(), poutine.trace() as seen, pyro.plate(ROW, len(outputs)):
        model.observe(outputs, batch)
    sites = filter(handlers.is_observed, seen.trace.nodes.values())
    return sum((row_log_prob(site) for site in sites), torch.zeros((), dtype=outputs.dtype))
