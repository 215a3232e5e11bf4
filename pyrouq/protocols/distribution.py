"""The component that any Pyro distribution gives."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch import distributions as td

from pyrouq.errors import UnsupportedError
from pyrouq.protocols.component import Component
from pyrouq.runtime.handlers import unwrapped


class FromDistribution(Component):
    """Density, cdf and moments from a distribution with batch shape ``(draw, row)``.

    Its whole variance is aleatoric, but for `epistemic_var` where that is given.
    """

    def __init__(self, fn: Any, epistemic_var: Tensor | None = None) -> None:
        self.fn, self.own_var = fn, epistemic_var

    @property
    def discrete(self) -> bool:  # type: ignore[override]
        return bool(self.fn.support.is_discrete)

    @property
    def reason(self) -> str:  # type: ignore[override]
        name = type(unwrapped(self.fn)).__name__
        return f"{name} has no finite one in closed form here; try quantile() or sample()"

    def distribution(self) -> Any:
        return self.fn

    def parameters(self) -> dict[str, Tensor]:
        if isinstance(unwrapped(self.fn), td.Bernoulli | td.Categorical):
            return {"probs": self.probs()}
        found = super().parameters()
        with suppress(UnsupportedError):  # Heavy tails have a mean and no variance.
            found["aleatoric_sd"] = self.aleatoric_var().sqrt()
        return found

    def log_prob(self, y: Tensor) -> Tensor:
        if isinstance(unwrapped(self.fn), td.Bernoulli):
            y = y.to(unwrapped(self.fn).logits.dtype)
        # Formulas carry on past their support: Exponential(1).log_prob(-3) is 3.
        return self.fn.log_prob(y).where(self.fn.support.check(y), -torch.inf)

    def cdf(self, y: Tensor) -> Tensor:
        try:
            return marginal_cdf(self.fn, y)
        except NotImplementedError:
            self._missing("cdf")

    def mean(self) -> Tensor:
        return self._moment("mean")

    def aleatoric_var(self) -> Tensor:
        variance = self._moment("variance")
        return variance if self.own_var is None else (variance - self.own_var).clamp_min(0)

    def epistemic_var(self) -> Tensor:
        if self.own_var is None:
            return super().epistemic_var()
        return self.own_var.expand_as(self.mean())

    def probs(self) -> Tensor:
        fn = unwrapped(self.fn)
        if isinstance(fn, td.Bernoulli):
            return torch.stack([-fn.logits, fn.logits], -1).sigmoid()
        return fn.probs if isinstance(fn, td.Categorical) else super().probs()

    def _moment(self, name: str) -> Tensor:
        try:
            value = getattr(self.fn, name)
        except NotImplementedError:
            self._missing(name)
        # A sum is many times quicker than a test of each entry, and is finite only if they all are.
        return value if value.sum().isfinite() or value.isfinite().all() else self._missing(name)


def _standard(fn: Any, y: Tensor) -> Tensor:
    return (y - fn.loc) / fn.scale


# Families for which torch has no cdf: scipy.stats's name, and its arguments.
_SCIPY: dict[type, tuple[str, Callable[[Any, Tensor], tuple[Tensor, ...]]]] = {
    td.StudentT: ("t", lambda fn, y: (_standard(fn, y), fn.df)),
    td.Poisson: ("poisson", lambda fn, y: (y, fn.rate)),
    td.NegativeBinomial: ("nbinom", lambda fn, y: (y, fn.total_count, (-fn.logits).sigmoid())),
    td.Binomial: ("binom", lambda fn, y: (y, fn.total_count, fn.probs)),
    td.Geometric: ("geom", lambda fn, y: (y + 1, fn.probs)),
    td.Beta: ("beta", lambda fn, y: (y, fn.concentration1, fn.concentration0)),
    td.InverseGamma: ("invgamma", lambda fn, y: (y / fn.rate, fn.concentration)),
    td.MultivariateNormal: ("norm", lambda fn, y: ((y - fn.mean) / fn.stddev,)),
    td.Dirichlet: (
        "beta",
        lambda fn, y: (y, fn.concentration, fn.concentration.sum(-1, True) - fn.concentration),
    ),
}


def marginal_cdf(fn: Any, y: Tensor) -> Tensor:
    """P(Y ≤ y) for each output on its own, for y inside or outside the support."""
    fn = unwrapped(fn)
    if isinstance(fn, td.MixtureSameFamily):
        axis, weights = -1 - len(fn.event_shape), fn.mixture_distribution.probs
        parts = marginal_cdf(fn.component_distribution, y.unsqueeze(axis))
        return (weights.reshape(weights.shape + (1,) * len(fn.event_shape)) * parts).sum(axis)
    for family, (name, arguments) in _SCIPY.items():
        if isinstance(fn, family):
            from scipy import stats

            values = getattr(stats, name).cdf(*(t.detach().numpy() for t in arguments(fn, y)))
            return torch.from_numpy(np.asarray(values))
    if isinstance(fn, td.Normal):  # Torch's takes six passes, and rounds its lower tail to 0.
        return torch.special.erfc(((fn.loc - y) / fn.scale).mul_(0.5**0.5)).mul_(0.5)
    lower = getattr(fn.support, "lower_bound", -torch.inf)
    upper = getattr(fn.support, "upper_bound", torch.inf)
    return fn.cdf(y).where(y > lower, 0.0).where(y < upper, 1.0)
