"""Guides beyond the mean field: full-rank and low-rank Gaussians, and a mixture of Gaussians."""

from dataclasses import dataclass

import pyro.distributions as dist
import torch
from torch import Tensor

from pyrouq.core.settings import require_counts
from pyrouq.inference.guides.family import (
    Family,
    Sample,
    Start,
    loc_and_log_scale,
    standard_normal,
    zero_param,
)


@dataclass(frozen=True)
class FullRank(Family, stored_as="guides.FullRank"):
    """A Gaussian with any covariance: z = μ + σ L ε, with ones on the diagonal of a lower L.

    The family of full-rank ADVI (Kucukelbir et al. 2017).

    Examples
    --------
    >>> FullRank().n_parameters(10)
    120
    """

    name = "fullrank"

    def push(self, noise: Tensor, start: Start) -> Sample:
        loc, log_scale = loc_and_log_scale(start.centres[0], start.unit, start.sd)
        dim = len(loc)
        # Pyro's LowerCholeskyAffine would have to form σ L, which makes a step slower.
        lower = zero_param("lower", loc, dim, dim).tril(-1)
        # Each entry moves by the learning rate, so a long row must count for less.
        mixed = noise + lower @ noise * min(1, 4 / dim**0.5)
        log_q = standard_normal(noise).log_prob(noise) - log_scale.sum()
        return Sample(loc + log_scale.exp() * mixed, log_q)

    def n_parameters(self, dim: int) -> int:
        return dim * (dim + 2)


@dataclass(frozen=True)
class LowRank(Family, stored_as="guides.LowRank"):
    """A Gaussian with covariance σ (I + W Wᵀ) σ, where W has `rank` columns (Ong et al. 2018).

    Examples
    --------
    >>> LowRank(rank=2).n_parameters(10)
    40
    """

    rank: int = 10

    name = "lowrank"

    def __post_init__(self) -> None:
        require_counts(self, "rank")

    def push(self, noise: Tensor, start: Start) -> Sample:
        loc, log_scale = loc_and_log_scale(start.centres[0], start.unit, start.sd)
        dim, rank = len(loc), min(self.rank, len(loc))
        factor = zero_param("factor", loc, rank, dim) * min(1, 4 / rank**0.5)
        mixed = noise[:dim] + (noise[dim:, None] * factor).sum(0)
        q = dist.LowRankMultivariateNormal(
            torch.zeros_like(loc), factor.T, torch.ones_like(loc), validate_args=False
        )
        return Sample(loc + log_scale.exp() * mixed, q.log_prob(mixed) - log_scale.sum())

    def n_noise(self, start: Start) -> int:
        return len(start.unit) + min(self.rank, len(start.unit))

    def n_parameters(self, dim: int) -> int:
        return dim * (2 + min(self.rank, dim))


@dataclass(frozen=True)
class Mixture(Family, stored_as="guides.Mixture"):
    """Equally weighted diagonal Gaussians: nonparametric VI (Gershman, Hoffman and Blei 2012).

    Components start from separate modes, where several are found. The entropy is estimated from
    draws, and not bounded as in the paper. A mode's share can only be a multiple of 1/`components`.

    Examples
    --------
    >>> Mixture(components=3).n_parameters(10)
    60
    """

    components: int = 6

    name = "mixture"
    multimodal = True

    def __post_init__(self) -> None:
        require_counts(self, "components")

    def push(self, noise: Tensor, start: Start) -> Sample:
        count = self.components
        centres = torch.stack([start.centres[i % len(start.centres)] for i in range(count)])
        locs, log_scales = loc_and_log_scale(centres, start.unit, start.sd)
        return equal_mixture(noise, locs, log_scales)

    def n_noise(self, start: Start) -> int:
        return len(start.unit) + 1

    def n_parameters(self, dim: int) -> int:
        return 2 * dim * self.components

    @property
    def n_centres(self) -> int:
        return self.components


def equal_mixture(noise: Tensor, locs: Tensor, log_scales: Tensor) -> Sample:
    """A draw from diagonal Gaussians ``(component, dim)``. The last of `noise` picks among them."""
    count, scales = len(locs), log_scales.exp()
    level = count * dist.Normal(0.0, 1.0, validate_args=False).cdf(noise[-1])
    index = torch.arange(count, device=locs.device)
    chosen = (level >= index) & ((level < index + 1) | (index == count - 1))
    z = (chosen[:, None] * (locs + scales * noise[:-1])).sum(0)
    weights = dist.Categorical(logits=locs.new_zeros(count), validate_args=False)
    components = dist.Normal(locs, scales, validate_args=False).to_event(1)
    return Sample(z, dist.MixtureSameFamily(weights, components, validate_args=False).log_prob(z))
