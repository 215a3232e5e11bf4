"""Heads for counts. The output is a log rate, to which an `offset`, log(exposure), is added."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from pyrouq.data.target import Target
from pyrouq.errors import warn
from pyrouq.heads.head import Head


@dataclass(frozen=True, eq=False)
class _Counts(Head):
    """`base` is the log of the overall rate, so that an output of 0 is a sound first guess."""

    base: tuple[float, ...] = field(default=(0.0,), kw_only=True, repr=False)

    scaling = "none"
    takes = ("offset",)

    def centred(self, y: Tensor, offset: Tensor | None, standardize: bool) -> Self:
        log_exposure = (
            torch.zeros_like(y) if offset is None else self._columns.like_y(offset).expand_as(y)
        )
        if log_exposure.max() - log_exposure.min() > 25:
            warn(
                f"offset runs from {log_exposure.min():.3g} to {log_exposure.max():.3g}, and is "
                "added to the log rate. If these are exposures, pass offset=np.log(exposure)."
            )
        base = y.sum(0).clamp_min(0.5).log() - log_exposure.logsumexp(0)
        return replace(self, base=tuple(base.reshape(-1).tolist())) if standardize else self

    @property
    def n_outputs(self) -> int:
        return self.n_targets

    @cached_property
    def _base(self) -> Tensor:
        return Target.column_tensor(self.base)

    def log_rate(self, raw: Tensor) -> Tensor:
        # In float64, since for large counts the log mass is a small difference of large terms.
        return (raw.double() + self._base).clamp(-30, 30)


@dataclass(frozen=True, eq=False)
class Poisson(_Counts, stored_as="heads.Poisson"):
    """y ~ Poisson(exp(f(x) + offset)), whose variance is its mean. One output for each target.

    Examples
    --------
    >>> import torch
    >>> Poisson().bind([0, 3, 1]).distribution(torch.zeros(1, 1)).mean.item()
    1.0
    """

    def distribution(self, outputs: Tensor) -> Any:
        (raw,) = self._columns.split(outputs)
        return self._columns.joint(dist.Poisson(self.log_rate(raw).exp()))


@dataclass(frozen=True, eq=False)
class NegativeBinomial(_Counts, stored_as="heads.NegativeBinomial"):
    """Counts with mean μ = exp(f(x) + offset) and variance μ + (d μ)². One output for each target.

    The site ``dispersion``, d, is HalfNormal(1), which leans towards the Poisson at d = 0.

    Examples
    --------
    >>> NegativeBinomial().bind([0, 30, 1]).n_outputs
    1
    """

    def own_outputs(self) -> Tensor:
        prior = dist.HalfNormal(1.0).expand([self.n_targets]).to_event(1)
        return pyro.sample("dispersion", prior).log()

    def distribution(self, outputs: Tensor) -> Any:
        raw, log_dispersion = self._columns.split(outputs)
        log_size = -2 * log_dispersion.double().clamp(-7, 4)
        fn = dist.NegativeBinomial(log_size.exp(), logits=self.log_rate(raw) - log_size)
        return self._columns.joint(fn)
