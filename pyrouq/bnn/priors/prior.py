"""What every prior on weights is."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import pyro
import pyro.distributions as dist
from torch import Tensor

from pyrouq.bnn.weights import Weight
from pyrouq.core.settings import require_positive
from pyrouq.core.storable import Storable
from pyrouq.errors import InputError

_GAIN_SD = 0.5


class Prior(ABC, Storable):
    """A small Pyro program that gives each parameter of a net its value."""

    @abstractmethod
    def sample(self, weight: Weight) -> Tensor:
        """Sample the sites of one parameter, and return its value."""

    def start(self, weight: Weight, value: Tensor) -> dict[str, Tensor]:
        """Values of the latent sites at which the parameter equals `value`."""
        return {weight.name: value}

    def is_direct(self, weight: Weight) -> bool:
        """Whether the parameter is itself a latent site, and not a product of several."""
        return True


def sample_whole(name: str, fn: Any, shape: tuple[int, ...]) -> Tensor:
    """One site of this shape, all of it one event."""
    try:
        whole = fn.expand(shape[: len(shape) - fn.event_dim]).to_event()
    except (RuntimeError, ValueError):
        whole = None
    if whole is None or tuple(whole.event_shape) != shape:
        raise InputError(
            f"The prior for {name!r} has shape {tuple(fn.shape())}, which does not broadcast to "
            f"that parameter's {shape}. Give a scalar distribution, or one for each parameter."
        )
    return pyro.sample(name, whole)


@dataclass(frozen=True)
class FanIn(Prior, stored_as="bnn.FanIn"):
    """A prior on weights whose width is `scale` / √fan-in, so that a unit's variance stays put.

    Biases are Normal(0, `bias_sd`), embeddings have width 1, and the gains of normalisation
    layers are Normal around their values in the net.
    """

    scale: float = 2**0.5
    bias_sd: float = 1.0

    def __post_init__(self) -> None:
        require_positive(self, "scale", "bias_sd")

    def width(self, weight: Weight) -> float:
        return 1.0 if weight.role == "embedding" else self.scale / weight.fan_in**0.5

    def family(self, width: float) -> Any:
        """The distribution of one weight."""
        return dist.Normal(0.0, width)

    def distribution(self, weight: Weight) -> Any:
        if weight.role == "bias":
            return dist.Normal(0.0, self.bias_sd)
        if weight.role == "gain":
            return dist.Normal(weight.value, _GAIN_SD)
        return self.family(self.width(weight))

    def sample(self, weight: Weight) -> Tensor:
        return sample_whole(weight.name, self.distribution(weight), weight.shape)
