"""The guide of `StackedGP`, and of sparse and deep-kernel GPs."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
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
        self.log_scales = {k: torch.full_like(v, math.log(_START_SD)) for k, v in self.locs.items()}
        sizes = {name: gaussian.loc.shape[1] for name, gaussian in gaussians.items()}
        self.masks = {
            name: torch.ones(size, size, dtype=torch.float64).tril(-1)
            for name, size in sizes.items()
            if size <= _MOST_FULL_RANK
        }

    def __call__(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """q(θ, v) = Π q(θⱼ) × Π q(v), over the hyperparameters and over the layers' outputs.

        θⱼ = T(u), with u ~ Normal(loc, scale) and T the map onto the support of θⱼ
        v ~ Normal(loc, R Rᵀ), with R = diag(scale) (I + lower)
        """
        values = {}
        for name, to_support in self.transforms.items():
            loc = pyro.param(f"guide.{name}.loc", self.locs[name].clone)
            log_scale = pyro.param(f"guide.{name}.log_scale", self.log_scales[name].clone)
            u = dist.Normal(loc, log_scale.exp()).to_event(loc.ndim - len(self.plates[name]))
            with self._in_plates(name):
                theta = dist.TransformedDistribution(u, [to_support.with_cache()])
                values[name] = pyro.sample(name, theta)
        for name, start in self.gaussians.items():
            lower = self._lower(name) if name in self.masks else None
            loc = pyro.param(f"guide.{name}.loc", start.loc.clone)
            log_scale = pyro.param(f"guide.{name}.log_scale", start.log_scale.clone)
            q = Gaussian(loc, log_scale, lower)
            v, log_density = q.sample()
            # The model finds q in `infer`, and so can integrate v out of the ELBO.
            values[name] = pyro.sample(name, dist.Delta(v, log_density, 2), infer={GUIDE: q})
        return values

    def _lower(self, name: str) -> Tensor:
        """The strictly lower triangle of a layer's Cholesky factor."""
        start, mask = self.gaussians[name], self.masks[name]

        def first() -> Tensor:
            zeros = mask.new_zeros(len(start.loc), *mask.shape)
            return zeros if start.lower is None else zeros + start.lower

        return pyro.param(f"guide.{name}.lower", first) * mask

    @contextmanager
    def _in_plates(self, name: str) -> Iterator[None]:
        with ExitStack() as inside:
            for plate in self.plates[name]:
                inside.enter_context(pyro.plate(plate.name, plate.size, dim=plate.dim))
            yield
