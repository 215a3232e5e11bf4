"""The default guide of sparse, stacked and deep-kernel GPs."""

import math
from contextlib import ExitStack
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import biject_to

from pyrouq.gp.layer import GUIDE, Gaussian

_MOST_FULL_RANK = 1024
_START_SD = 0.02


class LayerGuide:
    """A full-rank Gaussian for each output of each layer, and a Normal for every other value.

    The Normals are in unconstrained space. A layer of over 1,024 values, as a fine grid has,
    gets a diagonal Gaussian. It is a plain Pyro guide, and ignores its arguments.

    Parameters
    ----------
    trace
        A run of the model, for its sites' supports and plates.
    centre, gaussians
        Where the sites start, and where the layers' Gaussians do.
    """

    def __init__(self, trace: Any, centre: dict[str, Tensor], gaussians: dict[str, Gaussian]):
        self.gaussians = gaussians
        self.plates = {name: trace.nodes[name]["cond_indep_stack"] for name in centre}
        self.transforms = {
            name: biject_to(trace.nodes[name]["fn"].support)
            for name in centre
            if name not in gaussians
        }
        self.locs = {name: to.inv(centre[name]) for name, to in self.transforms.items()}
        sizes = {name: gaussian.loc.shape[1] for name, gaussian in gaussians.items()}
        self.masks = {
            name: torch.ones(size, size, dtype=torch.float64).tril(-1)
            for name, size in sizes.items()
            if size <= _MOST_FULL_RANK
        }

    def __call__(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        return {
            **{name: self._normal(name) for name in self.transforms},
            **{name: self._layer(name) for name in self.gaussians},
        }

    def _normal(self, name: str) -> Tensor:
        start = self.locs[name]
        loc = pyro.param(f"guide.{name}.loc", start.clone)
        log_scale = pyro.param(
            f"guide.{name}.log_scale", lambda: torch.full_like(start, math.log(_START_SD))
        )
        to = self.transforms[name].with_cache()
        normal = dist.Normal(loc, log_scale.exp()).to_event(loc.ndim - len(self.plates[name]))
        with ExitStack() as inside:
            for plate in self.plates[name]:
                inside.enter_context(pyro.plate(plate.name, plate.size, dim=plate.dim))
            return pyro.sample(name, dist.TransformedDistribution(normal, [to]))

    def _layer(self, name: str) -> Tensor:
        start, lower = self.gaussians[name], None
        if name in self.masks:
            mask = self.masks[name]

            def first() -> Tensor:
                zeros = mask.new_zeros(len(start.loc), *mask.shape)
                return zeros if start.lower is None else zeros + start.lower

            lower = pyro.param(f"guide.{name}.lower", first) * mask
        loc = pyro.param(f"guide.{name}.loc", start.loc.clone)
        gaussian = Gaussian(
            loc, pyro.param(f"guide.{name}.log_scale", start.log_scale.clone), lower
        )
        value, log_density = gaussian.sample()
        return pyro.sample(name, dist.Delta(value, log_density, 2), infer={GUIDE: gaussian})
