"""Draws of a model's latent sites from their prior."""

from dataclasses import replace

import torch
from torch import Tensor

from pyrouq.core import handlers
from pyrouq.core.vectorize import map_draws
from pyrouq.errors import UnsupportedError
from pyrouq.fitting.draws import Draws
from pyrouq.protocols import BoundModel


def prior_draws(bound: BoundModel, n: int, seed: int) -> Draws:
    """`n` draws of every latent site from its prior. Point sites keep their initial values."""

    def one(_: Tensor) -> dict[str, Tensor]:
        nodes = bound.trace(handlers.Choose(_by_inverse_cdf), {}, bound.example).nodes
        return {name: nodes[name]["value"] for name in bound.sites}

    empty = Draws(bound, bound.outputs, {"_none": torch.zeros(n)}, {}, None, 1, seed)
    try:
        with replace(empty, seed=seed // 2 + 1).running():
            return replace(empty, values=map_draws(one, torch.zeros(n))) if bound.sites else empty
    except NotImplementedError:
        raise UnsupportedError(
            "A prior is improper or cannot be sampled, so there is no prior predictive. Give that "
            "site a proper prior, however wide."
        ) from None


def _by_inverse_cdf(site: handlers.Message) -> Tensor | None:
    """Most `sample` methods fill a tensor in place, which `vmap` cannot do for many draws."""
    try:
        return handlers.unwrapped(site["fn"]).icdf(torch.rand(site["fn"].shape()).clamp_min(1e-7))
    except NotImplementedError:
        return None
