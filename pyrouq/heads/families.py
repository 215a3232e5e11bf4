"""Pyro's distributions, where a head needs more speed or range than they have.

A log gamma function and its derivative cost more than a small net's whole row, and in float32 they
lose the digits that matter. Stirling's series has neither fault.

A bounded family also has ``stretched(factor, average)``: itself with about `factor` times the
spread, both within each draw and between them, and the same support. `average` is over the draws.
"""

import math
from collections.abc import Callable
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.nn.functional import softplus

Average = Callable[[Tensor], Tensor]

_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
_EXACT_COUNTS = 1e15


def stirling_error(k: Tensor) -> Tensor:
    """log Γ(k) − ((k − ½) log k − k + ½ log 2π), to 1e-6 in float32."""
    if k.dtype == torch.float64:
        return k.lgamma() - (k - 0.5) * k.log() + k - _HALF_LOG_TWO_PI
    # The series is for k + 3, and the recurrence of Γ leads back from there.
    t = 1 / (k + 3)
    series = t * (1 / 12 - t**2 * (1 / 360 - t**2 / 1260))
    return series + (k + 0.5) * (3 / k).log1p() - 3 - ((1 - t) * (1 - 2 * t)).log()


def spread_out(values: Tensor, factor: Tensor, average: Average) -> Tensor:
    """`factor` times as far from their average."""
    return factor * values + (1 - factor) * average(values)


class LogNormal(dist.LogNormal):
    def stretched(self, factor: Tensor, average: Average) -> "LogNormal":
        return LogNormal(spread_out(self.loc, factor, average), factor * self.scale)


class Beta(dist.Beta):
    def stretched(self, factor: Tensor, average: Average) -> "Beta":
        a, b = self.concentration1, self.concentration0
        logit, total = spread_out(a.log() - b.log(), factor, average), (a + b) / factor**2
        return Beta(total * logit.sigmoid() + 1e-6, total * (-logit).sigmoid() + 1e-6)


class Gamma(dist.Gamma):
    support = dist.constraints.positive

    def log_prob(self, value: Tensor) -> Tensor:
        k = self.concentration
        ratio = value * self.rate / k
        normaliser = 0.5 * k.log() - _HALF_LOG_TWO_PI - stirling_error(k)
        return k * (ratio.log() - (ratio - 1)) - value.log() + normaliser

    def stretched(self, factor: Tensor, average: Average) -> "Gamma":
        shape = self.concentration / factor**2
        return Gamma(shape, shape / spread_out(self.mean.log(), factor, average).exp())


class StudentT(dist.StudentT):
    def log_prob(self, value: Tensor) -> Tensor:
        half, z = self.df / 2, (value - self.loc) / self.scale
        errors = stirling_error(half + 0.5) - stirling_error(half)
        normaliser = half * (0.5 / half).log1p() - 0.5 + errors - _HALF_LOG_TWO_PI
        return normaliser - self.scale.log() - (half + 0.5) * (z**2 / self.df).log1p()


class Poisson(dist.Poisson):
    def sample(self, sample_shape: Any = ()) -> Tensor:
        return _poisson(self.rate.detach().expand(self._extended_shape(sample_shape)))


class NegativeBinomial(dist.NegativeBinomial):
    def log_prob(self, value: Tensor) -> Tensor:
        r, logits = self.total_count, self.logits
        if r.dtype == torch.float64:
            return super().log_prob(value)
        grown, log_next = (value / r).log1p(), value.log1p()
        errors = stirling_error(value + r) - stirling_error(r) - stirling_error(value + 1)
        return (
            r * (grown - softplus(logits))
            + value * (grown + r.log() - log_next - softplus(-logits))
            - (grown + log_next) / 2
            + (errors + (1 - _HALF_LOG_TWO_PI))
        )

    def sample(self, sample_shape: Any = ()) -> Tensor:
        rate = dist.Gamma(self.total_count, (-self.logits).exp(), validate_args=False)
        return _poisson(rate.sample(sample_shape))


def _poisson(rate: Tensor) -> Tensor:
    """Torch's counts overflow. Long before that, the noise is negligible beside the rate."""
    return torch.poisson(rate.clamp_max(_EXACT_COUNTS)).where(rate < _EXACT_COUNTS, rate.round())
