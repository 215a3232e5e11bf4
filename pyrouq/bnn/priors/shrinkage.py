"""Priors whose scales are inferred.

All are non-centred: a weight is ``scale × raw``, with raw ~ Normal(0, 1). The centred form has a
funnel that samplers cannot enter, and no mode. For a parameter ``0.weight``, the posterior holds
``0.weight`` itself, ``0.weight_scale`` and the latent ``0.weight_raw``.
"""

from abc import abstractmethod
from dataclasses import KW_ONLY, dataclass
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from pyrouq.bnn.priors.prior import FanIn, sample_whole
from pyrouq.bnn.weights import Weight
from pyrouq.core.settings import require_one_of, require_positive


@dataclass(frozen=True)
class _NonCentred(FanIn):
    """Biases and gains are left as `FanIn` has them."""

    @abstractmethod
    def hyperpriors(self, weight: Weight) -> dict[str, tuple[Any, tuple[int, ...]]]:
        """The distribution and shape of each positive site, by the suffix of its name."""

    def combine(self, weight: Weight, **values: Tensor) -> Tensor:
        """The weights' sd, as a multiple of the fan-in width, from the sites of `hyperpriors`."""
        return values["scale"]

    def is_direct(self, weight: Weight) -> bool:
        return weight.role in ("bias", "gain")

    def sample(self, weight: Weight) -> Tensor:
        if self.is_direct(weight):
            return super().sample(weight)
        sites = self.hyperpriors(weight).items()
        values = {key: sample_whole(f"{weight.name}_{key}", *site) for key, site in sites}
        scale = self.combine(weight, **values)
        if "scale" not in values:
            pyro.deterministic(f"{weight.name}_scale", scale)
        raw = sample_whole(f"{weight.name}_raw", dist.Normal(0.0, 1.0), weight.shape)
        return pyro.deterministic(weight.name, self._sd(weight, scale) * raw)

    def start(self, weight: Weight, value: Tensor) -> dict[str, Tensor]:
        if self.is_direct(weight):
            return super().start(weight, value)
        ones = {key: value.new_ones(shape) for key, (_, shape) in self.hyperpriors(weight).items()}
        values = {**ones, "raw": value / self._sd(weight, self.combine(weight, **ones))}
        return {f"{weight.name}_{key}": v for key, v in values.items()}

    def _sd(self, weight: Weight, scale: Tensor) -> Tensor:
        if scale.ndim == 1:  # One for each input, which is a weight's second axis.
            scale = scale.reshape(-1, *(1,) * (len(weight.shape) - 2))
        return self.width(weight) * scale


@dataclass(frozen=True)
class Hierarchical(_NonCentred, stored_as="bnn.Hierarchical"):
    """Each layer has its own inferred scale: s ~ HalfNormal(1), w ~ Normal(0, s × width).

    The width is `scale` / √fan-in (Neal 1996).

    Examples
    --------
    >>> import pyrouq as uq
    >>> list(uq.BNN(prior=Hierarchical(), hidden=[]).bind([0.1, 0.5], [0.3, 0.8]).sites)
    ['0.weight_scale', '0.weight_raw', '0.bias']
    """

    def hyperpriors(self, weight: Weight) -> dict[str, tuple[Any, tuple[int, ...]]]:
        return {"scale": (dist.HalfNormal(1.0), ())}


@dataclass(frozen=True)
class ARD(_NonCentred, stored_as="bnn.ARD"):
    """Automatic relevance determination: a scale for each input of each layer (Neal 1996).

    sⱼ ~ Exponential(1), and the weights that leave input j are Normal(0, sⱼ × scale / √fan-in).
    The first layer's ``0.weight_scale`` is near 0 for inputs that do not matter.

    Examples
    --------
    >>> import pyrouq as uq
    >>> bound = uq.BNN(prior=ARD()).bind([[0.1, 2.0], [0.5, 1.0]], [0.3, 0.8])
    >>> bound.sites["0.weight_scale"].shape
    (2,)
    """

    def hyperpriors(self, weight: Weight) -> dict[str, tuple[Any, tuple[int, ...]]]:
        return {"scale": (dist.Exponential(1.0), weight.shape[1:2])}


@dataclass(frozen=True)
class Horseshoe(_NonCentred, stored_as="bnn.Horseshoe"):
    """The regularised horseshoe of Piironen and Vehtari (2017): most inputs off, a few left free.

    With τ ~ HalfCauchy(τ₀), λ ~ HalfCauchy(1) and c² ~ InverseGamma(2, 2), a weight's sd is
    τλ / √(1 + τ²λ²/c²), times `scale` / √(share × fan-in). Each layer has its own τ and c.

    Parameters
    ----------
    share
        A guess at the share of inputs that matter: τ₀ = share / (1 − share).
    per
        "input" gives all the weights that leave an input one λ, which selects inputs and units.
        "weight" gives each weight its own.

    Examples
    --------
    >>> Horseshoe(share=0.1).per
    'input'
    """

    _: KW_ONLY
    share: float = 0.2
    per: str = "input"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "share", below=1)
        require_one_of(self, "per", ("input", "weight"))

    def width(self, weight: Weight) -> float:
        return super().width(weight) / max(self.share, 1 / weight.fan_in) ** 0.5

    def hyperpriors(self, weight: Weight) -> dict[str, tuple[Any, tuple[int, ...]]]:
        local = weight.shape[1:2] if self.per == "input" else weight.shape
        return {
            "tau": (dist.HalfCauchy(1.0), ()),
            "local": (dist.HalfCauchy(1.0), local),
            "slab_precision": (dist.Gamma(2.0, 2.0), ()),
        }

    def combine(self, weight: Weight, **values: Tensor) -> Tensor:
        free = self.share / (1 - self.share) * values["tau"] * values["local"]
        return free * torch.rsqrt(1 + free**2 * values["slab_precision"])
