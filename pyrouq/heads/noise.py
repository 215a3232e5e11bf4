"""How a raw output becomes a noise level."""

import math

import torch
from torch import Tensor
from torch.nn.functional import softplus

from pyrouq.data.target import Target

_LEAST_SD = 1e-4


def noise_floor(target: Target) -> Tensor:
    """The sd of the rounding error, resolution / √12, on the model's scale.

    No model can predict a rounded value more closely than that, and without the floor the
    likelihood grows without bound as the noise collapses onto repeated values.
    """
    pairs = zip(target.resolution, target.scale, strict=True)
    floors = [max(step / scale / math.sqrt(12), _LEAST_SD) for step, scale in pairs]
    return Target.column_tensor(floors)


def noise_sd(raw: Tensor, floor: Tensor) -> Tensor:
    """√(softplus(raw)² + floor²)."""
    return torch.sqrt(softplus(raw) ** 2 + floor.to(raw.dtype) ** 2)
