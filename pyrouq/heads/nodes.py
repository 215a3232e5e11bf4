"""Fixed points that stand for a Gaussian, so that an average over it is a plain function."""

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
