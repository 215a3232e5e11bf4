"""A user's module inside a GP: a private float64 copy whose weights are point sites."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyro
import torch
from torch import Tensor, nn

from pyrouq.bnn.network import Network, copy_with, tensors_of

_SQUARINGS = 3


def state_of(module: nn.Module) -> dict[str, Tensor]:
    """Copies of its parameters and buffers, as they are now."""
    return {
        name: t.detach().to("cpu", torch.float64 if t.is_floating_point() else None, copy=True)
        for name, t in tensors_of(module).items()
    }


@dataclass(frozen=True, eq=False)
class PointModule:
    """Runs `module` from `state`, with a point site ``name.parameter`` for each trainable one.

    With `spectral_norm`, each trainable linear or convolutional weight is scaled down, where need
    be, to that largest singular value.
    """

    name: str
    module: nn.Module
    state: dict[str, Tensor]
    spectral_norm: float | None = None

    @cached_property
    def network(self) -> Network:
        return Network(copy_with(self.module, self.state))

    @cached_property
    def _bounded(self) -> set[int]:
        kinds = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
        layers = [m for m in self.module.modules() if isinstance(m, kinds)]
        return set() if self.spectral_norm is None else {id(layer.weight) for layer in layers}

    def sample(self) -> Any:
        """Declare the point sites, and return the module as a function of its inputs."""
        weights = {}
        for key, parameter in self.module.named_parameters():
            if parameter.requires_grad:
                weights[key] = pyro.param(f"{self.name}.{key}", self.state[key].clone)
                if self.spectral_norm is not None and id(parameter) in self._bounded:
                    excess = largest_singular_value(weights[key]) / self.spectral_norm
                    weights[key] = weights[key] / excess.clamp_min(1)
        return lambda x: self.network(weights, x)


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
