"""Gaussian noise, constant or changing with the input."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyro
import pyro.distributions as dist
from torch import Tensor

from pyrouq.heads.head import Head
from pyrouq.heads.noise import noise_floor, noise_sd


@dataclass(frozen=True, eq=False)
class Gaussian(Head):
    """y ~ Normal(f(x), σ), with one σ for all rows."""

    @property
    def n_outputs(self) -> int:
        return self.n_targets

    def own_outputs(self) -> Tensor:
        prior = dist.HalfNormal(1.0).expand([self.n_targets]).to_event(1)
        return pyro.sample("noise_sd", prior).log()

    def distribution(self, outputs: Tensor) -> Any:
        mean, log_sd = self.per_target(outputs)
        return self.joint(dist.Normal(mean, log_sd.clamp(-30, 30).exp()))


@dataclass(frozen=True, eq=False)
class Heteroscedastic(Head):
    """y ~ Normal(μ(x), σ(x)), with σ kept above the target's rounding error."""

    @property
    def n_outputs(self) -> int:
        return 2 * self.n_targets

    @cached_property
    def floor(self) -> Tensor:
        return noise_floor(self.target)

    def distribution(self, outputs: Tensor) -> Any:
        mean, raw_sd = self.per_target(outputs)
        return self.joint(dist.Normal(mean, noise_sd(raw_sd, self.floor)))
