"""Points at which to average over a standard normal vector."""

import itertools

import numpy as np
import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

_HERMITE_ORDER = {1: 20, 2: 7}


def rule(dimension: int) -> tuple[Tensor, Tensor]:
    """Nodes ``(node, dimension)`` and weights that are exact for a quadratic.

    In one and two dimensions they are Gauss–Hermite's, and exact for far more than that.
    """
    if order := _HERMITE_ORDER.get(dimension):
        nodes, weights = np.polynomial.hermite_e.hermegauss(order)
        index = list(itertools.product(range(order), repeat=dimension))
        return torch.tensor(nodes[index]), torch.tensor((weights / weights.sum())[index].prod(-1))
    half = normal_quantiles(sobol(max(16, 2 * dimension), dimension))
    root = torch.linalg.cholesky(half.T @ half / len(half))
    half = torch.linalg.solve_triangular(root, half.T, upper=False).T
    return torch.cat([half, -half]), half.new_full((2 * len(half),), 0.5 / len(half))


def sobol(n: int, dimension: int) -> Tensor:
    """The same `n` evenly spread points of the unit cube on every call."""
    return SobolEngine(dimension, scramble=True, seed=0).draw(n, dtype=torch.float64)


def normal_quantiles(uniform: Tensor) -> Tensor:
    return 2**0.5 * torch.erfinv(2 * uniform.clamp(1e-12, 1 - 1e-12) - 1)
