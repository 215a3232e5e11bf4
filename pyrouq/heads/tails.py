"""Heads for noise that is not Gaussian: heavy tails, and positive targets."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from pyrouq.core.settings import require_positive
from pyrouq.data.batch import Batch
from pyrouq.data.target import Target
from pyrouq.heads.head import Head
from pyrouq.protocols import Component, FromDistribution


@dataclass(frozen=True, eq=False)
class StudentT(Head, stored_as="heads.StudentT"):
    """y ~ StudentT(ν, μ(x), σ(x)): a mean that outliers do not drag (Lange et al. 1989).

    It needs two outputs for each target: all the locations, then all the raw scales.

    Parameters
    ----------
    df
        A fixed ν. At 2 or less there is no variance, so no `sd` and no split. By default ν is the
        site ``df``, with 1/ν uniform on (0, ½).

    Examples
    --------
    >>> StudentT(df=4).bind([0.1, 0.3, 9.0]).n_outputs
    2
    """

    df: float | None = None

    scaling = "affine"
    takes = ("offset",)

    def __post_init__(self) -> None:
        require_positive(self, "df")

    @property
    def n_outputs(self) -> int:
        return 2 * self.n_targets

    def own_outputs(self) -> Tensor | None:
        if self.df is not None:
            return None
        df = pyro.sample("df", dist.Pareto(2.0, 1.0).expand([self.n_targets]).to_event(1))
        return (df - 2).clamp_min(1e-6).log()

    def distribution(self, outputs: Tensor) -> Any:
        location, raw_scale, *own = self._columns.split(outputs)
        # Past e⁷ the tails are Gaussian, and the normaliser is lost to rounding.
        df = 2 + own[0].clamp(-7, 7).exp() if own else torch.full_like(location, self.df or 0)
        return self._columns.joint(dist.StudentT(df, location, self._columns.noise_sd(raw_scale)))


@dataclass(frozen=True, eq=False)
class LogNormal(Head, stored_as="heads.LogNormal"):
    """log y ~ Normal(μ(x), σ(x)), for positive targets whose errors are in proportion.

    It needs two outputs for each target. It is log y that is standardised, and an `offset` is
    added to it.

    Examples
    --------
    >>> LogNormal().bind([0.1, 3.0, 900.0]).n_outputs
    2
    """

    of_log: Target = field(default=Target(), kw_only=True, repr=False)

    scaling = "scale"
    takes = ("offset",)

    def centred(self, y: Tensor, offset: Tensor | None, standardize: bool) -> Self:
        columns = self._columns
        logs = (y / columns.unit).log() - (0 if offset is None else columns.like_y(offset))
        return replace(self, of_log=Target.of_numbers(logs)) if standardize else self

    @property
    def n_outputs(self) -> int:
        return 2 * self.n_targets

    @cached_property
    def _constants(self) -> tuple[Tensor, ...]:
        loc, scale, step = (
            Target.column_tensor(values)
            for values in (self.of_log.loc, self.of_log.scale, self.target.resolution)
        )
        return loc, scale, step / self._columns.unit / 12**0.5

    def component(self, outputs: Tensor, batch: Batch) -> Component:
        outputs = self._columns.add_offset(outputs, batch, unit=self._constants[1])
        return FromDistribution(self.distribution(outputs))

    def distribution(self, outputs: Tensor) -> Any:
        raw_mean, raw_sd = self._columns.split(outputs)
        loc, scale, rounding = (t.to(outputs.dtype) for t in self._constants)
        mean = (loc + scale * raw_mean).clamp(-70, 70)
        # The rounding error is relative on the log scale.
        floor = (rounding * (-mean).exp()).clamp(1e-5, 0.3)
        sd = scale * self._columns.noise_sd(raw_sd, floor / scale)
        return self._columns.joint(dist.LogNormal(mean, sd.clamp_max(10)))
