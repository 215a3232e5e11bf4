"""Heads for positive amounts, whose errors are in proportion to their size."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import softplus

from pyrouq.core.cached import cached_property
from pyrouq.data.batch import Batch
from pyrouq.data.target import Target
from pyrouq.heads import families
from pyrouq.heads.link import LogLink, bent, greatest_log

_GREATEST_RELATIVE_SD = 10


@dataclass(frozen=True, eq=False)
class _Amounts(LogLink):
    """Two outputs for each target: all the log locations, then all the raw relative sds."""

    of_log: Target = field(default=Target(), kw_only=True, repr=False)

    scaling = "scale"

    @property
    def n_outputs(self) -> int:
        return 2 * self.n_targets

    @cached_property
    def _link(self) -> tuple[Tensor, Tensor]:
        return Target.column_tensor(self.of_log.loc), Target.column_tensor(self.of_log.scale)

    @cached_property
    def _rounding(self) -> Tensor:
        return Target.column_tensor(self.target.resolution) / self._columns.unit / 12**0.5

    def log_and_relative_sd(self, outputs: Tensor, least: float) -> tuple[Tensor, Tensor]:
        raw, raw_sd = self._columns.split(outputs)
        loc, scale, rounding = (t.to(outputs.dtype) for t in (*self._link, self._rounding))
        log = (loc + scale * raw).clamp(-greatest_log(raw), greatest_log(raw))
        floor = (rounding * (-log).exp()).clamp(least, 0.3)
        sd = scale * self._columns.noise_sd(raw_sd, floor / scale)
        return log, sd.clamp_max(_GREATEST_RELATIVE_SD)


@dataclass(frozen=True, eq=False)
class Gamma(_Amounts, stored_as="heads.Gamma"):
    """y ~ Gamma with mean μ(x) and sd c(x) μ(x), for positive amounts.

    It needs two outputs for each target: all the log means, then all the raw c. An `offset` is
    added to log μ. Its shape is 1 / c², and its upper tail is lighter than `LogNormal`'s.

    Examples
    --------
    >>> Gamma().bind([0.1, 3.0, 900.0]).n_outputs
    2
    """

    def centred(self, rows: Batch, standardize: bool) -> Self:
        if not standardize:
            return self
        head = super().centred(rows, standardize)
        left = Target.of_numbers(head.log_less_offset(rows).exp(), weights=rows.weights)
        mean, sd = (torch.tensor(v, dtype=torch.float64) for v in (left.loc, left.scale))
        # The sd of log y itself would be set by the amounts nearest 0, which the mean ignores.
        loc, scale = tuple(mean.log().tolist()), tuple(((sd / mean) ** 2).log1p().sqrt().tolist())
        return replace(head, of_log=replace(left, loc=loc, scale=scale))

    def distribution(self, outputs: Tensor) -> Any:
        log_mean, relative_sd = self.log_and_relative_sd(outputs, least=1e-4)
        shape = relative_sd**-2
        return self._columns.joint(families.Gamma(shape, shape * (-log_mean).exp()))


@dataclass(frozen=True, eq=False)
class LogNormal(_Amounts, stored_as="heads.LogNormal"):
    """log y ~ Normal(μ(x), σ(x)), for positive targets whose errors are in proportion.

    It needs two outputs for each target. It is log y that is standardised, and an `offset` is
    added to it.

    Examples
    --------
    >>> LogNormal().bind([0.1, 3.0, 900.0]).n_outputs
    2
    """

    def centred(self, rows: Batch, standardize: bool) -> Self:
        if not standardize:
            return self
        head = super().centred(rows, standardize)
        of_log = Target.of_numbers(head.log_less_offset(rows), weights=rows.weights)
        return replace(head, of_log=of_log)

    def past_knee(self, outputs: Tensor) -> Tensor:
        """The sd of y is about exp(μ + σ²), so σ² is bent too, where that passes the largest y."""
        raw, raw_sd = super().past_knee(outputs).chunk(2, -1)
        scale, knee = self._link[1].to(outputs.dtype), self._knee.to(outputs.dtype)
        room = (scale * (knee - raw)).clamp_min(0) + 0.5
        variance = (scale * softplus(raw_sd)) ** 2
        sd = bent(variance.maximum(room), room).sqrt() / scale
        inverse_softplus = sd + (-(-sd).expm1()).log()
        return torch.cat([raw, inverse_softplus.where(variance > room, raw_sd)], -1)

    def distribution(self, outputs: Tensor) -> Any:
        return self._columns.joint(
            families.LogNormal(*self.log_and_relative_sd(outputs, least=1e-5))
        )
