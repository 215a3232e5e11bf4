"""A head behind a latent function that is known only up to a Gaussian.

Training takes the expected log-likelihood, E log p(y | f), and prediction takes E p(y | f). To
train on log E p(y | f) instead would let the GP's own variance pass for noise.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.distributions import TorchDistribution
from torch import Tensor

from pyrouq import heads
from pyrouq.beliefs import mean_of
from pyrouq.core import handlers
from pyrouq.core.torch_internals import map_tensors
from pyrouq.data.batch import Batch
from pyrouq.gp.inducing import LEAST_VARIANCE
from pyrouq.heads.columns import Columns
from pyrouq.heads.quadrature import normal_quantiles, rule, sobol
from pyrouq.prediction.composite import Average
from pyrouq.protocols import Component, FromDistribution

Noise = Callable[[Batch], tuple[Tensor, Tensor]]
"""The offset and the noise variance of some rows, each ``(row, target)``."""

_LEAST_PAIRS = 2
_PAIRS_OVER_ALL_DRAWS = 256


def is_conjugate(head: heads.Head) -> bool:
    """Whether y is f plus Gaussian noise that does not depend on f."""
    return type(head) is heads.Gaussian and not head.multiplicative


def likelihood_for(head: heads.Head) -> "Conjugate | Quadrature":
    return Conjugate(head) if is_conjugate(head) else Quadrature(head, *rule(head.n_outputs))


@dataclass(frozen=True, eq=False)
class Conjugate:
    """Closed forms. Outputs are the mean, the sd of f, and the log noise variance."""

    head: heads.Head

    def sample_noise(self, log_factor: Tensor | None = None) -> Noise:
        """Sample the head's own sites. `log_factor`, ``(row, target)``, scales an inferred sd."""
        raw = self.head.extend(torch.zeros(1, self.head.n_outputs, dtype=torch.float64))
        if log_factor is not None:
            raw = raw + torch.cat([torch.zeros_like(log_factor), log_factor], -1)

        def noise(batch: Batch) -> tuple[Tensor, Tensor]:
            n = batch.n_rows
            fn = self.head.component(raw.expand(n, -1), batch).distribution()
            return fn.mean.reshape(n, -1), fn.variance.reshape(n, -1)

        return noise

    def outputs(
        self,
        mean: Tensor,
        var: Tensor,
        nugget: Tensor,
        batch: Batch,
        log_factor: Tensor | None = None,
    ) -> Tensor:
        """From the mean and variance of f, ``(..., row, target)``, and its white part."""
        offset, noise = self.sample_noise(log_factor)(batch)
        return self.pack(mean + offset, var, noise + nugget)

    @staticmethod
    def pack(mean: Tensor, var: Tensor, noise: Tensor) -> Tensor:
        return torch.cat([mean, _as_sd(var).expand_as(mean), noise.log().expand_as(mean)], -1)

    def expected_log_prob(self, outputs: Tensor, batch: Batch) -> Tensor:
        """``(..., row)``: log Normal(y | mean, noise) − var / (2 noise)."""
        assert batch.y is not None
        mean, sd, log_noise = outputs.chunk(3, -1)
        error = (batch.y.reshape(batch.n_rows, -1) - mean).square() + sd.square()
        return -0.5 * (math.log(2 * math.pi) + log_noise + error / _exp(log_noise)).sum(-1)

    def mean_of_y(self, outputs: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """``(row,)``: the mean and the variance, over f, of one target's mean."""
        return outputs[:, 0], outputs[:, 1].square()

    def component(self, outputs: Tensor, batch: Batch) -> Component:
        columns = Columns(self.head.target)
        mean, sd, log_noise = columns.split(outputs)
        var = sd.square()
        fn = dist.Normal(mean, (var + _exp(log_noise)).sqrt())
        return FromDistribution(columns.joint(fn), epistemic_var=var)


@dataclass(frozen=True, eq=False)
class Quadrature:
    """Any head. Outputs are the head's own, at the mean of f, and then the sd of f."""

    head: heads.Head
    nodes: Tensor
    weights: Tensor

    def outputs(self, mean: Tensor, var: Tensor, nugget: Tensor, batch: Batch) -> Tensor:
        return torch.cat([self.head.extend(mean), _as_sd(var + nugget).expand_as(mean)], -1)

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
            lambda t: t.expand(copies, *t.shape).flatten(0, 1), batch._replace(x=None, extras={})
        )
        with poutine.block(), poutine.trace() as seen:
            self.head.observe(points.flatten(0, -2), repeated)
        sites = [site for site in seen.trace.nodes.values() if handlers.is_observed(site)]
        terms = torch.stack([handlers.site_log_prob(site) for site in sites]).sum(0)
        return (self.weights @ terms.reshape(len(nodes), -1)).reshape(raw.shape[:-1])

    def mean_of_y(self, outputs: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """``(row,)``: the mean and the variance, over f, of one target's mean."""
        raw, sd = self._split(outputs)
        points = Integrated.moved(raw, sd * self.nodes[:, None])
        means = mean_of(self.head.component(points, batch).distribution())
        mean = self.weights @ means
        return mean, self.weights @ (means - mean).square()

    def component(self, outputs: Tensor, batch: Batch) -> Component:
        return Integrated(lambda raw: self.head.component(raw, batch), *self._split(outputs))


class Integrated(Average):
    """A head's component averaged over f ~ Normal(raw, sd), whose spread counts as epistemic.

    Each draw has its own nodes, so the mixture over all draws is far finer than any one's. They
    come in opposite pairs, and are the same for every row.

    Parameters
    ----------
    component
        The head's component, from raw outputs ``(draw, row, k)``.
    raw, sd
        ``(..., row, k)``. `sd` covers the leading outputs: a head's own have none.
    """

    axis = 0

    def __init__(self, component: Callable[[Tensor], Component], raw: Tensor, sd: Tensor) -> None:
        self.component, self.raw, self.sd = component, raw, sd
        draws, k = raw.shape[:-2], sd.shape[-1]
        pairs = max(_LEAST_PAIRS, _PAIRS_OVER_ALL_DRAWS // draws.numel())
        half = normal_quantiles(sobol(draws.numel() * pairs, k)).reshape(*draws, 1, pairs, k)
        nodes = torch.cat([half, -half], -2).movedim(-2, 0)
        self.shape = (2 * pairs, *draws)
        self.inner = component(self.moved(raw, sd * nodes).flatten(0, -3))
        self.copy_attributes(self.inner)

    @staticmethod
    def moved(raw: Tensor, shift: Tensor) -> Tensor:
        """`raw` with `shift` added to its leading outputs."""
        k = shift.shape[-1]
        if k == raw.shape[-1]:
            return raw + shift
        return torch.cat([raw[..., :k] + shift, raw[..., k:].expand(*shift.shape[:-1], -1)], -1)

    def members(self, method: str, *y: Tensor) -> Tensor:
        return self._by_node(getattr(self.inner, method)(*y))

    def _by_node(self, values: Tensor) -> Tensor:
        return values.reshape(*self.shape, *values.shape[1:])

    def at_random(self, shape: tuple[int, ...] = ()) -> Component:
        """The head's component at new draws of f."""
        noise = torch.randn(*shape, *self.sd.shape, dtype=self.sd.dtype)
        return self.component(self.moved(self.raw, self.sd * noise))

    def distribution(self) -> Any:
        return _Distribution(self)

    def parameters(self) -> dict[str, Tensor]:
        return {name: self._by_node(v).mean(0) for name, v in self.inner.parameters().items()}

    def sample(self) -> Tensor:
        return self.at_random().sample()

    def epistemic_var(self) -> Tensor:
        return self.var_of_means() + super().epistemic_var()


class _Distribution(TorchDistribution):
    """`Integrated` as a Pyro distribution."""

    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(self, integrated: Integrated) -> None:
        self.integrated, self.like = integrated, integrated.component(integrated.raw).distribution()
        super().__init__(self.like.batch_shape, self.like.event_shape, validate_args=False)

    @property
    def support(self) -> Any:
        return self.like.support

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        return self.integrated.at_random(tuple(sample_shape)).distribution().sample()

    def log_prob(self, value: Tensor) -> Tensor:
        return self.integrated.log_prob(value)


def _as_sd(variance: Tensor) -> Tensor:
    """A variance as an output, which is squared where it is used, so any real value is valid.

    A log would serve too, but its tangent, which Laplace predicts with, turns a tiny variance that
    changes fast into a huge one.
    """
    return variance.clamp_min(LEAST_VARIANCE).sqrt()


def _exp(log_variance: Tensor) -> Tensor:
    return log_variance.clamp(-100, 100).exp()
