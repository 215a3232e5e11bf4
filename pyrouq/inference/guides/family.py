"""What every variational family is."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import pyro
import torch
from torch import Tensor

from pyrouq.errors import InputError
from pyrouq.inference.guides.joint import JointGuide, Sample, central_vectors
from pyrouq.runtime.storable import Storable

MAX_PARAMETERS = 50_000_000
"""Of one guide. With its gradient and Adam's moments, that is about 2 GB in float32."""


class Start(NamedTuple):
    """Where a guide begins, in unconstrained space.

    Attributes
    ----------
    centres
        ``(centre, dim)``, the best first.
    unit
        The length by which parameters are measured, so that one learning rate suits all sites.
    sd
        The first spread around a centre.
    """

    centres: Tensor
    unit: Tensor
    sd: Tensor


@dataclass(frozen=True)
class Family(ABC, Storable):
    """A distribution on the vector of all latent sites, unconstrained: a map of normal noise."""

    stored_in = "guides"
    name: ClassVar[str]
    multimodal: ClassVar[bool] = False

    def __call__(self, model: Callable[..., Any], start: Start | None = None) -> JointGuide:
        """A Pyro guide for `model`. It starts narrow, near the prior's centre unless told where."""
        found = [] if start is None else [start]

        def sample(*args: Any, **kwargs: Any) -> Sample:
            if not found:
                centres = central_vectors(lambda: model(*args, **kwargs), self.n_centres)
                self.require_room(centres.shape[1])
                unit = torch.ones_like(centres[0])
                found.append(Start(centres, unit, 0.1 * unit))
            unit = found[0].unit
            return self.push(torch.randn_like(unit.new_empty(self.n_noise(found[0]))), found[0])

        return JointGuide(model, sample)

    @abstractmethod
    def push(self, noise: Tensor, start: Start) -> Sample:
        """Standard normal noise to z and log q(z). Parameters come from `pyro.param`."""

    @abstractmethod
    def n_parameters(self, dim: int) -> int:
        """How many numbers are learnt."""

    def n_noise(self, start: Start) -> int:
        """How many standard normals a draw takes."""
        return len(start.unit)

    @property
    def n_centres(self) -> int:
        """How many separate starts it can make use of."""
        return 1

    def require_room(self, dim: int) -> None:
        if (count := self.n_parameters(dim)) > MAX_PARAMETERS:
            raise InputError(
                f"A {self.name} guide on {dim:,} latent values has {count:,} parameters, and the "
                f"limit is {MAX_PARAMETERS:,}. Use guide='meanfield' or 'lowrank', or give fewer "
                "weights a posterior, as BNN(stochastic='last') does."
            )


def zeros(name: str, like: Tensor, *shape: int) -> Tensor:
    """A parameter of the guide that starts at zero."""
    return pyro.param(f"guide.{name}", lambda: like.new_zeros(shape or like.shape))


def loc_and_log_scale(centre: Tensor, unit: Tensor, sd: Tensor) -> tuple[Tensor, Tensor]:
    """A location and the log of a scale, which start at `centre` and `sd`."""
    return centre + unit * zeros("loc", centre), sd.log() + zeros("log_scale", centre)


def standard_log_prob(noise: Tensor) -> Tensor:
    """The log density of N(0, I), over the last axis."""
    return -0.5 * (noise**2).sum(-1) - 0.5 * noise.shape[-1] * math.log(2 * math.pi)
