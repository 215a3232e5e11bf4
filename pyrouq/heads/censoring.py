"""Censored rows, whose likelihood is a tail's probability, and those tails with their gradients."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch import distributions as td
from torch.nn.functional import softplus
from torch.special import log_ndtr

from pyrouq.core.handlers import Message, unwrapped
from pyrouq.data.batch import Batch
from pyrouq.errors import InputError, UnsupportedError
from pyrouq.heads.head import example_distribution
from pyrouq.heads.wrapper import Wrapper

Tails = tuple[Tensor, Tensor]
"""log P(Y ≤ y) and log P(Y > y)."""

# The exp-sinh rule for an integral from 0 to infinity (Takahasi and Mori 1974).
_STEPS = torch.linspace(-3, 3, 49, dtype=torch.float64)
_NODES = (math.pi / 2 * _STEPS.sinh()).exp()
_LOG_WEIGHTS = (_NODES * math.pi / 2 * _STEPS.cosh() / 8).log()


@dataclass(frozen=True, eq=False)
class Censored(Wrapper, stored_as="heads.Censored"):
    """What ``censored=`` puts round a head. It changes the training terms and no prediction."""

    def observe(self, outputs: Tensor, batch: Batch) -> None:
        with _Censor(batch.censored):
            self.head.observe(outputs, batch)

    def check_per_row(self, batch: Batch) -> None:
        super().check_per_row(batch)
        if batch.censored is None or batch.y is None:
            return
        fn = unwrapped(example_distribution(self.head))
        try:
            log_tails(fn, torch.full(fn.batch_shape, 0.5))
        except NotImplementedError:
            raise UnsupportedError(
                f"censored= needs a cdf, and the {type(self.head).__name__} head has none. Give "
                "its distribution one, or choose another head."
            ) from None
        least = getattr(fn.support, "lower_bound", -math.inf)
        least = least.min() if isinstance(least, Tensor) else least
        if (under := (batch.censored < 0) & (batch.y <= least)).any():
            raise InputError(
                f"censored is -1 at position {int(under.int().argmax())}, where y is {least:g}, "
                "and this head has no value below that. Give the limit itself as y."
            )


class _Censor(Messenger):
    def __init__(self, censored: Tensor | None) -> None:
        super().__init__()
        self.censored = censored

    def _pyro_sample(self, msg: Message) -> None:
        if msg["name"] == "y" and self.censored is not None:
            msg["fn"] = _Partly(msg["fn"], self.censored)


class _Partly(dist.TorchDistribution):
    """`fn`, with a tail's probability in place of its density in the censored rows."""

    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(self, fn: Any, censored: Tensor) -> None:
        self.fn, self.censored = fn, censored
        super().__init__(fn.batch_shape, validate_args=False)

    @property
    def support(self) -> Any:
        return self.fn.support

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.fn.sample(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        low = self.censored < 0
        limit = (value - 1).clamp_min(0).where(low, value) if self.support.is_discrete else value
        below, above = log_tails(self.fn, limit)
        exact = self.fn.log_prob(value)
        return exact.where(self.censored == 0, below.where(low, above).to(exact.dtype))


def log_tails(fn: Any, y: Tensor) -> Tails:
    """For y in the support. Torch has no cdf with gradients for most of these families."""
    fn, y = unwrapped(fn), y.double()
    if hasattr(fn, "log_tails"):
        return fn.log_tails(y)
    for family, tails in _TAILS.items():
        if isinstance(fn, family):
            return tails(fn, y)
    below = fn.cdf(y).clamp(1e-300, 1 - 1e-16)
    return below.log(), (-below).log1p()


def _normal(z: Tensor) -> Tails:
    return log_ndtr(z), log_ndtr(-z)


def _laplace(z: Tensor) -> Tails:
    return _with_complement(-z.where(z > 0, -z) - math.log(2), z > 0)


def _mixture(fn: Any, y: Tensor) -> Tails:
    log_weights = fn.mixture_distribution.logits
    below, above = log_tails(fn.component_distribution, y.unsqueeze(-1))
    return (below + log_weights).logsumexp(-1), (above + log_weights).logsumexp(-1)


def _student(df: Tensor, z: Tensor) -> Tails:
    power, df = (df.double() + 1) / 2, df.double()
    normaliser = power.lgamma() - (df / 2).lgamma() - 0.5 * (math.pi * df).log()
    curvature = (df + 1) / (df + z**2)
    return _integrated(
        lambda t: -power * (t**2 / df).log1p(), normaliser, z, -z * curvature, curvature
    )


def _gamma(shape: Tensor, x: Tensor) -> Tails:
    """Of Gamma(shape, 1), by the density of its log."""
    k, x = shape.double(), x.clamp(1e-100, 1e100)
    return _integrated(lambda u: k * u - u.clamp_max(300).exp(), -k.lgamma(), x.log(), k - x, x)


def _beta(a: Tensor, b: Tensor, logit: Tensor) -> Tails:
    """Of Beta(a, b), by the density of its logit."""
    a, b, logit = a.double(), b.double(), logit.double().clamp(-200, 200)
    p, q, normaliser = (
        logit.sigmoid(),
        (-logit).sigmoid(),
        (a + b).lgamma() - a.lgamma() - b.lgamma(),
    )
    slope, curvature = a * q - b * p, (a + b) * p * q
    return _integrated(lambda u: a * u - (a + b) * softplus(u), normaliser, logit, slope, curvature)


def _integrated(
    log_density: Callable[[Tensor], Tensor],
    normaliser: Tensor,
    at: Tensor,
    slope: Tensor,
    curvature: Tensor,
) -> Tails:
    """Integrates the tail in which a density with one mode falls, in steps that suit its fall."""
    upper, width = slope < 0, 1 / (slope.abs() + curvature.sqrt()).detach()
    nodes, log_weights = (t.reshape(-1, *(1,) * slope.ndim) for t in (_NODES, _LOG_WEIGHTS))
    terms = log_density(at + width.where(upper, -width) * nodes) + log_weights
    return _with_complement(terms.logsumexp(0) + width.log() + normaliser, upper)


def _with_complement(tail: Tensor, upper: Tensor) -> Tails:
    rest = (-tail.clamp_max(-1e-12).exp()).log1p()
    return rest.where(upper, tail), tail.where(upper, rest)


# A count is at most k when the (k + 1)th event is late, which is a tail of a Gamma or a Beta.
_TAILS: dict[type, Callable[[Any, Tensor], Tails]] = {
    td.Normal: lambda fn, y: _normal((y - fn.loc) / fn.scale),
    td.LogNormal: lambda fn, y: _normal((y.log() - fn.loc) / fn.scale),
    td.Laplace: lambda fn, y: _laplace((y - fn.loc) / fn.scale),
    td.StudentT: lambda fn, y: _student(fn.df, (y - fn.loc) / fn.scale),
    td.MixtureSameFamily: _mixture,
    td.Gamma: lambda fn, y: _gamma(fn.concentration, y * fn.rate),
    td.Beta: lambda fn, y: _beta(fn.concentration1, fn.concentration0, y.log() - (-y).log1p()),
    td.Poisson: lambda fn, y: _gamma(y + 1, fn.rate.double())[::-1],
    td.NegativeBinomial: lambda fn, y: _beta(fn.total_count, y + 1, -fn.logits),
    td.Binomial: lambda fn, y: _beta((fn.total_count - y).clamp_min(1e-9), y + 1, -fn.logits),
}
