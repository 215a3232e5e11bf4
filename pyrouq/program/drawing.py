"""One draw from a site's distribution, which follows that distribution's density."""

from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from pyrouq.core import handlers
from pyrouq.program.running import sample_site


def drawn(fn: Any) -> Tensor:
    """In a way that `vmap` allows."""
    base = handlers.unwrapped(fn)
    if isinstance(base, torch.distributions.LKJCholesky):
        return _lkj_root(base.concentration, fn.shape())
    if isinstance(base, dist.LKJ):
        root = _lkj_root(base.base_dist.concentration, fn.shape())
        return root @ root.mT
    try:
        return base.icdf(torch.rand(fn.shape()).clamp_min(1e-7))
    except NotImplementedError:
        return sample_site({"fn": fn, "value": None})


def _lkj_root(concentration: Tensor, shape: torch.Size) -> Tensor:
    """Torch's own sampler has other marginals than its density.

    The density is Π L_ii^(2η − 2 + d − i), so rows are independent. Row i is a unit vector of i − 1
    standard normals and, on the diagonal, the root of a χ² with 2η + d − i degrees of freedom.
    """
    d = shape[-1]
    freedom = 2 * concentration.unsqueeze(-1) + d - torch.arange(1, d + 1)
    squares = dist.Chi2(freedom.expand(shape[:-1])).sample()
    root = torch.randn(shape).tril(-1) + torch.diag_embed(squares.sqrt())
    return root / root.norm(dim=-1, keepdim=True)
