"""Fixed points at which to average over a Gaussian."""

import itertools

import numpy as np
import torch
from torch import Tensor
from torch.quasirandom import SobolEngine


def normal_nodes(n: int, dims: int) -> Tensor:
    """``(n, dims)`` quasi-random N(0, I) points in ± pairs, with `n` rounded up to even.

    Their covariance is exactly I, or its diagonal is where there are too few points for that.
    """
    half = (n + 1) // 2
    if dims <= SobolEngine.MAXDIM:
        uniform = SobolEngine(dims, True, seed=0).draw(half, dtype=torch.float64)
    else:
        uniform = torch.rand(half, dims, generator=torch.Generator().manual_seed(0)).double()
    nodes = torch.special.ndtri(uniform.clamp(1e-6, 1 - 1e-6))
    if half >= dims:
        left, _, right = torch.linalg.svd(nodes, full_matrices=False)
        nodes = left @ right
    nodes = nodes / nodes.square().mean(0).sqrt()
    return torch.cat([nodes, -nodes])


_HERMITE_ORDER = {1: 20, 2: 7}


def rule(dimension: int) -> tuple[Tensor, Tensor]:
    """Nodes ``(node, dimension)`` and weights that are exact for a quadratic.

    In one and two dimensions they are Gauss–Hermite's, and exact for far more than that.
    """
    if order := _HERMITE_ORDER.get(dimension):
        nodes, weights = np.polynomial.hermite_e.hermegauss(order)
        index = list(itertools.product(range(order), repeat=dimension))
        return torch.tensor(nodes[index]), torch.tensor((weights / weights.sum())[index].prod(-1))
    points = normal_nodes(max(32, 4 * dimension), dimension)
    return points, points.new_full((len(points),), 1 / len(points))


def sobol(n: int, dimension: int) -> Tensor:
    """The same `n` evenly spread points of the unit cube on every call."""
    return SobolEngine(dimension, scramble=True, seed=0).draw(n, dtype=torch.float64)


def normal_quantiles(uniform: Tensor) -> Tensor:
    return 2**0.5 * torch.erfinv(2 * uniform.clamp(1e-12, 1 - 1e-12) - 1)
