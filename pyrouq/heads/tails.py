"""Heads for noise with heavier tails than a Gaussian's."""

from dataclasses import dataclass
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from pyrouq.core.settings import require_positive
from pyrouq.heads import families
from pyrouq.heads.head import Head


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
    robust = True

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
        fn = families.StudentT(df, location, self._columns.noise_sd(raw_scale))
        return self._columns.joint(fn)


@dataclass(frozen=True, eq=False)
class Laplace(Head, stored_as="heads.Laplace"):
    """y ~ Laplace(μ(x), b), with one b for all rows: the absolute loss, so μ is the median.

    It needs one output for each target. The site ``noise_scale``, b, is HalfNormal(1) on the
    standardised scale, and the noise sd is √2 b.

    Examples
    --------
    >>> Laplace().bind([0.1, 0.3, 9.0]).n_outputs
    1
    """

    scaling = "affine"
    takes = ("offset",)
    in_units = ("noise_scale",)
    has_kinks = True

    @property
    def n_outputs(self) -> int:
        return self.n_targets

    def own_outputs(self) -> Tensor:
        prior = dist.HalfNormal(1.0).expand([self.n_targets]).to_event(1)
        return pyro.sample("noise_scale", prior).log()

    def distribution(self, outputs: Tensor) -> Any:
        location, log_scale = self._columns.split(outputs)
        floor = self._columns.noise_floor.to(outputs.dtype)
        scale = torch.sqrt((2 * log_scale.clamp(-30, 30)).exp() + floor**2 / 2)
        return self._columns.joint(dist.Laplace(location, scale))
