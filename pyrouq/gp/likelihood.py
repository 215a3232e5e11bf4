"""A head behind a latent function that is known only up to a Gaussian.

Training takes the expected log-likelihood, E log p(y | f), and prediction takes E p(y | f). To
train on log E p(y | f) instead would let the GP's own variance pass for noise.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor

from pyrouq import heads
from pyrouq.data.batch import Batch
from pyrouq.gp.integrated import Integrated
from pyrouq.gp.quadrature import rule
from pyrouq.gp.remainder import spread
from pyrouq.protocols import Component, FromDistribution
from pyrouq.runtime import handlers
from pyrouq.runtime.torch_internals import map_tensors

Noise = Callable[[Batch], tuple[Tensor, Tensor]]
"""The offset and the noise variance of some rows, each ``(row, target)``."""


def is_conjugate(head: heads.Head) -> bool:
    """Whether y is f plus Gaussian noise that does not depend on f."""
    return type(head) is heads.Gaussian and not head.multiplicative


def likelihood_for(head: heads.Head) -> "Conjugate | Quadrature":
    return Conjugate(head) if is_conjugate(head) else Quadrature(head, *rule(head.n_outputs))


@dataclass(frozen=True, eq=False)
class Conjugate:
    """Closed forms. Outputs are the mean, the sd of f, and the log noise variance."""

    head: heads.Head

    def sample_noise(self) -> Noise:
        """Sample the head's own sites."""
        raw = self.head.extend(torch.zeros(1, self.head.n_outputs, dtype=torch.float64))

        def noise(batch: Batch) -> tuple[Tensor, Tensor]:
            n = batch.n_rows
            fn = self.head.component(raw.expand(n, -1), batch).distribution()
            return fn.mean.reshape(n, -1), fn.variance.reshape(n, -1)

        return noise

    def outputs(self, mean: Tensor, var: Tensor, nugget: Tensor, batch: Batch) -> Tensor:
        """From the mean and variance of f, ``(..., row, target)``, and its white part."""
        offset, noise = self.sample_noise()(batch)
        return self.pack(mean + offset, var, noise + nugget)

    @staticmethod
    def pack(mean: Tensor, var: Tensor, noise: Tensor) -> Tensor:
        return torch.cat([mean, spread(var).expand_as(mean), noise.log().expand_as(mean)], -1)

    def expected_log_prob(self, outputs: Tensor, batch: Batch) -> Tensor:
        """``(..., row)``: log Normal(y | mean, noise) − var / (2 noise)."""
        assert batch.y is not None
        mean, sd, log_noise = outputs.chunk(3, -1)
        error = (batch.y.reshape(batch.n_rows, -1) - mean).square() + sd.square()
        return -0.5 * (math.log(2 * math.pi) + log_noise + error / _exp(log_noise)).sum(-1)

    def component(self, outputs: Tensor, batch: Batch) -> Component:
        mean, sd, log_noise = self.head.per_target(outputs)
        var = sd.square()
        fn = dist.Normal(mean, (var + _exp(log_noise)).sqrt())
        return FromDistribution(self.head.joint(fn), epistemic_var=var)


@dataclass(frozen=True, eq=False)
class Quadrature:
    """Any head. Outputs are the head's own, at the mean of f, and then the sd of f."""

    head: heads.Head
    nodes: Tensor
    weights: Tensor

    def outputs(self, mean: Tensor, var: Tensor, nugget: Tensor, batch: Batch) -> Tensor:
        return torch.cat([self.head.extend(mean), spread(var + nugget).expand_as(mean)], -1)

    def _split(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        k = self.head.n_outputs
        return outputs[..., :-k], outputs[..., -k:].abs()

    def expected_log_prob(self, outputs: Tensor, batch: Batch) -> Tensor:
        """``(..., row)``: the head's training terms, averaged over the nodes."""
        raw, sd = self._split(outputs)
        nodes = self.nodes.reshape(len(self.nodes), *(1,) * (raw.ndim - 1), -1)
        points = Integrated.moved(raw, sd * nodes)
        copies = points.shape[:-2].numel()
        repeated = map_tensors(
            lambda t: t.expand(copies, *t.shape).flatten(0, 1), batch._replace(x=None, shared=None)
        )
        with poutine.block(), poutine.trace() as seen:
            self.head.observe(points.flatten(0, -2), repeated)
        sites = [site for site in seen.trace.nodes.values() if handlers.is_observed(site)]
        terms = torch.stack([handlers.site_log_prob(site) for site in sites]).sum(0)
        return (self.weights @ terms.reshape(len(nodes), -1)).reshape(raw.shape[:-1])

    def component(self, outputs: Tensor, batch: Batch) -> Component:
        return Integrated(lambda raw: self.head.component(raw, batch), *self._split(outputs))


def _exp(log_variance: Tensor) -> Tensor:
    return log_variance.clamp(-100, 100).exp()
