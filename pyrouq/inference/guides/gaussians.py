"""Gaussian guides."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pyrouq.inference.guides.family import (
    Family,
    Start,
    loc_and_log_scale,
    standard_log_prob,
    zeros,
)
from pyrouq.inference.guides.joint import Sample
from pyrouq.runtime.settings import require_counts


@dataclass(frozen=True)
class MeanField(Family):
    """Independent normals: z = μ + σ ε. On a net, this is Bayes by backprop (Blundell et al. 2015).

    Where sites are correlated, its sds are too small.

    Examples
    --------
    >>> import pyro, pyro.distributions as dist
    >>> def model():
    ...     pyro.sample("rate", dist.Gamma(3.0, 2.0))
    >>> with pyro.get_param_store().scope():
    ...     list(MeanField()(model)())
    ['rate']
    """

    name = "meanfield"

    def push(self, noise: Tensor, start: Start) -> Sample:
        loc, log_scale = loc_and_log_scale(start.centres[0], start.unit, start.sd)
        scale = log_scale.exp()
        return Sample(loc + scale * noise, standard_log_prob(noise) - log_scale.sum(), (loc, scale))

    def n_parameters(self, dim: int) -> int:
        return 2 * dim


@dataclass(frozen=True)
class FullRank(Family):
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
        index = torch.arange(dim, device=loc.device)
        below = index[:, None] > index
        # Each entry moves by the learning rate, so a long row must count for less.
        mixed = noise + (zeros("lower", loc, dim, dim) * below) @ noise * min(1, 4 / dim**0.5)
        return Sample(loc + log_scale.exp() * mixed, standard_log_prob(noise) - log_scale.sum())

    def n_parameters(self, dim: int) -> int:
        return dim * (dim + 2)


@dataclass(frozen=True)
class LowRank(Family):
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
        factor = zeros("factor", loc, rank, dim) * min(1, 4 / rank**0.5)
        mixed = noise[:dim] + (noise[dim:, None] * factor).sum(0)
        # Woodbury's identity and the determinant lemma need only a rank × rank factor.
        root = torch.linalg.cholesky(
            torch.eye(rank, dtype=loc.dtype, device=loc.device) + factor @ factor.T
        )
        inner = torch.linalg.solve_triangular(root, (factor @ mixed)[:, None], upper=False)
        log_q = standard_log_prob(mixed) + 0.5 * (inner**2).sum() - root.diagonal().log().sum()
        return Sample(loc + log_scale.exp() * mixed, log_q - log_scale.sum())

    def n_noise(self, start: Start) -> int:
        return len(start.unit) + min(self.rank, len(start.unit))

    def n_parameters(self, dim: int) -> int:
        return dim * (2 + min(self.rank, dim))
