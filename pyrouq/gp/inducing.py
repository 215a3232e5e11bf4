"""Inducing points and grids, and the residual that their values leave unknown."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import numpy as np
import pyro
import torch
from torch import Tensor

from pyrouq.core.cached import cached_property
from pyrouq.core.storable import Storable
from pyrouq.gp.kernels import Covariance

_JITTER = 1e-6
LEAST_VARIANCE = 1e-14
_MOST_ROWS_TO_CLUSTER = 10_000
_GRID_HALF_WIDTH = 3.0
_ROWS_AT_ONCE = 256


@dataclass(frozen=True, eq=False)
class Residual:
    """A zero-mean Gaussian at the rows of `x`, with covariance k(x, x) − A Aᵀ.

    Attributes
    ----------
    explained
        A = k(x, z) L⁻ᵀ, ``(row, given value)``, where L Lᵀ is the covariance of the given values:
        the observations of an exact GP, or the inducing values of a sparse one.
    """

    covariance: Covariance
    x: Tensor
    explained: Tensor

    def variance(self) -> Tensor:
        """``(row, 1)``, and positive whatever the rounding."""
        variance = self.covariance.diagonal(self.x) - self.explained.square().sum(-1)
        return variance.clamp_min(LEAST_VARIANCE)[:, None]

    def columns(self, rows: slice) -> Tensor:
        """The covariance of every row with these."""
        prior = self.covariance.between(self.x, self.x[rows])
        return prior - self.explained @ self.explained[rows].T

    def correlation(self, row: int) -> Tensor:
        """``(row,)``: the correlation of every row with this one."""
        sd = self.variance()[:, 0].sqrt()
        return (self.columns(slice(row, row + 1))[:, 0] / (sd * sd[row])).clamp(-1, 1)

    def variance_of_sum(self, weights: Tensor) -> Tensor:
        """Var Σ w z for each column of `weights`, where z is the residual over its own sd."""
        u = weights / self.variance().sqrt()
        blocks = zip(self.x.split(_ROWS_AT_ONCE), u.split(_ROWS_AT_ONCE), strict=True)
        prior = sum((own * (self.covariance.between(x, self.x) @ u)).sum(0) for x, own in blocks)
        return (prior - (self.explained.T @ u).square().sum(0)).clamp_min(0)

    def draw(self, n_outputs: int) -> Tensor:
        """``(row, output)``: a draw that is joint over the rows."""
        jitter = 1e-9 * self.covariance.diagonal(self.x) + LEAST_VARIANCE
        root = torch.linalg.cholesky(self.columns(slice(None)) + jitter.diag_embed())
        return root @ torch.randn(len(self.x), n_outputs, dtype=self.x.dtype)


Basis = Callable[[Tensor], tuple[Tensor, Residual]]
"""From inputs to A, ``(row, value)``, and a residual r: f(x) = A v + r, with v ~ Normal(0, I)."""


@dataclass(frozen=True, eq=False)
class InducingPoints(Storable, stored_as="gp.InducingPoints"):
    """Values at `locations`, ``(point, input)``, which are a point site if they are `learnt`."""

    locations: Tensor
    learnt: bool

    @classmethod
    def among(cls, x: Tensor, n: int) -> "InducingPoints":
        """The centres of `n` clusters of the rows; or the rows, if no more are distinct."""
        from sklearn.cluster import KMeans

        distinct = np.unique(x.numpy(), axis=0)
        if len(distinct) <= n:
            return cls(torch.tensor(distinct), learnt=False)
        rows = np.random.default_rng(0).permutation(distinct)[: max(_MOST_ROWS_TO_CLUSTER, n)]
        centres = KMeans(n, n_init=1, max_iter=25, random_state=0).fit(rows).cluster_centers_
        return cls(_farthest_first(torch.tensor(centres)), learnt=True)

    @property
    def size(self) -> int:
        return len(self.locations)

    def basis(self, name: str, covariance: Covariance) -> Basis:
        z = pyro.param(f"{name}_points", self.locations.clone) if self.learnt else self.locations
        root = _cholesky(covariance.between(z, z), covariance.diagonal(z).mean())
        # One small inverse and then products: a solve for every row takes twice as long.
        inverse = torch.linalg.solve_triangular(root, _eye(root), upper=False)

        def at(x: Tensor) -> tuple[Tensor, Residual]:
            explained = covariance.between(x, z) @ inverse.T
            return explained, Residual(covariance, x, explained)

        return at


@dataclass(frozen=True, eq=False)
class Grid(Storable, stored_as="gp.Grid"):
    """Values on a regular grid, with cubic interpolation between them (KISS-GP).

    The kernel is taken as a product over the inputs, so its Cholesky factor is a Kronecker product
    of small ones, and no row needs a solve. Inputs are squashed to lie inside the grid. See Wilson
    and Nickisch (2015), Kernel Interpolation for Scalable Structured Gaussian Processes.
    """

    points: int
    n_inputs: int

    @property
    def size(self) -> int:
        return int(self.points**self.n_inputs)

    @cached_property
    def _ticks(self) -> Tensor:
        """One tick lies beyond each end, because the interpolation reads four."""
        step = 2 * _GRID_HALF_WIDTH / (self.points - 3)
        return torch.linspace(
            -_GRID_HALF_WIDTH - step, _GRID_HALF_WIDTH + step, self.points, dtype=torch.float64
        )

    @cached_property
    def _axes(self) -> list[Tensor]:
        return [self._ticks[:, None] * e for e in torch.eye(self.n_inputs, dtype=torch.float64)]

    def basis(self, name: str, covariance: Covariance) -> Basis:
        ticks = self._ticks
        variance = covariance.diagonal(self._axes[0])
        roots = [_cholesky(covariance.between(z, z) / variance, 1.0) for z in self._axes]
        nothing = Covariance(
            lambda a, b: a.new_zeros(len(a), len(b)), *[lambda x: x.new_zeros(len(x))] * 2
        )

        def at(x: Tensor) -> tuple[Tensor, Residual]:
            inside = _GRID_HALF_WIDTH * torch.tanh(x / _GRID_HALF_WIDTH)
            factors = [
                _cubic((inside[:, i, None] - ticks) / (ticks[1] - ticks[0])) @ root
                for i, root in enumerate(roots)
            ]
            factors[0] = factors[0] * variance[0].sqrt()
            product = reduce(lambda a, b: (a[:, :, None] * b[:, None, :]).flatten(1), factors)
            return product, Residual(nothing, x, x.new_zeros(len(x), 1))

        return at


def _cubic(steps: Tensor) -> Tensor:
    """Keys's cubic convolution weight, at a distance in grid steps."""
    s = steps.abs().clamp_max(2)
    return torch.where(s <= 1, (1.5 * s - 2.5) * s * s + 1, ((2.5 - 0.5 * s) * s - 4) * s + 2)


def _cholesky(matrix: Tensor, variance: Tensor | float) -> Tensor:
    """A Cholesky factor that exists even where points coincide."""
    return torch.linalg.cholesky(matrix + (_JITTER * variance + 1e-14) * _eye(matrix))


def _eye(like: Tensor) -> Tensor:
    return like.new_ones(len(like)).diag_embed()


def _farthest_first(points: Tensor) -> Tensor:
    """Coarse to fine, so that the leading whitened values carry the broad shape of the function."""
    distances = torch.cdist(points, points)
    order = [int(distances.sum(0).argmin())]
    nearest = distances[order[0]].clone()
    for _ in range(len(points) - 1):
        nearest[order[-1]] = -1
        order.append(int(nearest.argmax()))
        nearest = nearest.minimum(distances[order[-1]])
    return points[order]
