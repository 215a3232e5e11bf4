"""A user's module inside a GP: a private float64 copy whose weights are sites."""

import math
from dataclasses import dataclass
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from pyrouq.bnn.network import Network, copy_with, tensors_of
from pyrouq.core.cached import cached_property
from pyrouq.gp.hyperparameters import log_normal

_SQUARINGS = 3
_SCALE = 0.5
# Fitting p weights to n rows hides about p / n of the noise variance, and adds as much error.
_ROWS_PER_WEIGHT = 10


def state_of(module: nn.Module) -> dict[str, Tensor]:
    """Copies of its parameters and buffers, as they are now."""
    return {
        name: t.detach().to("cpu", torch.float64 if t.is_floating_point() else None, copy=True)
        for name, t in tensors_of(module).items()
    }


def trainable_weights(module: nn.Module) -> int:
    return sum(p.numel() for p in module.parameters() if p.requires_grad)


def overfitting(net: nn.Module, rows: int, cure: str) -> list[str]:
    """Any problem with point estimates of its weights."""
    if (weights := trainable_weights(net)) * _ROWS_PER_WEIGHT <= rows:
        return []
    return [
        f"net has {weights:,} trainable weights for {rows:,} rows. As point estimates they can fit "
        f"the noise, and then the intervals are far too narrow. {cure}, or freeze more of the net."
    ]


@dataclass(frozen=True, eq=False)
class UserModule:
    """Runs `module` from `state`, with a site for each trainable parameter.

    Attributes
    ----------
    spectral_norm
        Each trainable linear or convolutional weight is scaled down, where need be, to this largest
        singular value.
    stochastic
        A parameter is its value in `state` plus ``name.parameter_scale`` × ``name.parameter_raw``,
        which is standard normal. Otherwise it is the point site ``name.parameter``. Were the scale
        fixed, the prior's spread in a wide net would drown its features, and SVI would give up.
    """

    name: str
    module: nn.Module
    state: dict[str, Tensor]
    spectral_norm: float | None = None
    stochastic: bool = False

    @cached_property
    def network(self) -> Network:
        return Network(copy_with(self.module, self.state))

    @cached_property
    def _bounded(self) -> set[int]:
        kinds = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
        layers = [m for m in self.module.modules() if isinstance(m, kinds)]
        return set() if self.spectral_norm is None else {id(layer.weight) for layer in layers}

    @cached_property
    def _scale_priors(self) -> dict[str, Any]:
        """Each follows the size of its parameter's given values, or for zeros their number."""
        given = {key: self.state[key] for key, _ in self.module.named_parameters()}
        sizes = {
            k: t.square().mean().sqrt() if t.any() else t.numel() ** -0.5 for k, t in given.items()
        }
        return {key: log_normal(math.log(_SCALE * size)) for key, size in sizes.items()}

    def sample(self) -> Any:
        """Declare the sites, and return the module as a function of its inputs."""
        weights = {}
        for key, parameter in self.module.named_parameters():
            if parameter.requires_grad:
                weights[key] = self._weight(key)
                if self.spectral_norm is not None and id(parameter) in self._bounded:
                    excess = largest_singular_value(weights[key]) / self.spectral_norm
                    weights[key] = weights[key] / excess.clamp_min(1)
        return lambda x: self.network(weights, x)

    def _weight(self, key: str) -> Tensor:
        given = self.state[key]
        if not self.stochastic:
            return pyro.param(f"{self.name}.{key}", given.clone)
        site, standard = f"{self.name}.{key}", dist.Normal(torch.zeros_like(given), 1.0).to_event()
        scale = pyro.sample(f"{site}_scale", self._scale_priors[key])
        return given + scale * pyro.sample(f"{site}_raw", standard)


def largest_singular_value(weight: Tensor) -> Tensor:
    """A smooth upper bound on it: the Schatten 32-norm, at most rank^(1/32) times too large.

    Power iteration would keep state between calls, and training could outwit its lower bound.
    """
    matrix = weight.flatten(1)
    size = (matrix.square().sum() + 1e-100).sqrt()
    matrix = (matrix if len(matrix) <= matrix.shape[1] else matrix.T) / size
    power = matrix @ matrix.T
    for _ in range(_SQUARINGS):
        power = power @ power
    return size * (power.square().sum() + 1e-200) ** (1 / 2 ** (_SQUARINGS + 2))
