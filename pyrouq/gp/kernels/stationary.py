"""Kernels that depend only on the difference of two inputs."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from pyrouq.gp.hyperparameters import Setting, Space, log_normal
from pyrouq.gp.kernels.kernel import Kernel

_FEW_INPUTS = 2


@dataclass(frozen=True, eq=False)
class Radial(Kernel):
    """A function of r² = Σᵢ ((xᵢ − x′ᵢ) / lengthscaleᵢ)²."""

    lengthscale: Setting = None

    lengths: ClassVar[tuple[str, ...]] = ("lengthscale",)

    smooth: ClassVar[bool] = True
    """False where the kernel has a corner at r = 0, which magnifies any rounding in r²."""

    def priors(self, space: Space) -> dict[str, Any]:
        # Distances between rows grow as the root of the number of inputs.
        return {"lengthscale": log_normal(space.log_spread + math.log(len(space.names) / 2) / 2)}

    @abstractmethod
    def profile(self, r2: Tensor, **values: Tensor) -> Tensor:
        """The correlation at squared distance `r2`."""

    def between(self, a: Tensor, b: Tensor, **values: Tensor) -> Tensor:
        # Centred first, so that an offset in the inputs costs no digits.
        centre, lengthscale = b.detach().mean(0), values["lengthscale"]
        a, b = (a - centre) / lengthscale, (b - centre) / lengthscale
        if a.shape[-1] <= _FEW_INPUTS or not self.smooth:
            r2 = sum((a[:, i, None] - b[:, i]).square() for i in range(a.shape[-1]))
        else:
            r2 = _squared_distances(a, b)
        return self.profile(r2, **values)  # type: ignore[arg-type]


@dataclass(frozen=True, eq=False)
class SquaredExponential(Radial):
    """k = variance · exp(−r²/2): infinitely smooth functions.

    r is the distance with each input divided by its `lengthscale`, which is in the units of x. By
    default each input has its own. One number, or a prior on one number, serves them all.

    Examples
    --------
    >>> SquaredExponential(lengthscale=[1.0, 50.0], variance=1.0).lengthscale
    [1.0, 50.0]
    """

    def profile(self, r2: Tensor, **values: Tensor) -> Tensor:
        return torch.exp(-0.5 * r2)


@dataclass(frozen=True, eq=False)
class Matern12(Radial):
    """k = variance · exp(−r): continuous but rough functions. See `SquaredExponential` for r.

    Examples
    --------
    >>> rough = Matern12(lengthscale=2.0)
    """

    smooth: ClassVar[bool] = False

    def profile(self, r2: Tensor, **values: Tensor) -> Tensor:
        return torch.exp(-_root(r2))


@dataclass(frozen=True, eq=False)
class Matern32(Radial):
    """k = variance · (1 + √3 r) exp(−√3 r): once differentiable. See `SquaredExponential` for r.

    Examples
    --------
    >>> kernel = Matern32(columns=["east", "north"])
    """

    def profile(self, r2: Tensor, **values: Tensor) -> Tensor:
        s = _root(3 * r2)
        return (1 + s) * torch.exp(-s)


@dataclass(frozen=True, eq=False)
class Matern52(Radial):
    """k = variance · (1 + √5 r + 5r²/3) exp(−√5 r): twice differentiable.

    See `SquaredExponential` for r.

    Examples
    --------
    >>> kernel = Matern52()
    """

    def profile(self, r2: Tensor, **values: Tensor) -> Tensor:
        s = _root(5 * r2)
        return (1 + s + s.square() / 3) * torch.exp(-s)


@dataclass(frozen=True, eq=False)
class RationalQuadratic(Radial):
    """k = variance · (1 + r² / 2α)^−α: a mixture of lengthscales, the wider the smaller α is.

    See `SquaredExponential` for r.

    Examples
    --------
    >>> kernel = RationalQuadratic(alpha=0.5)
    """

    alpha: Setting = None

    def priors(self, space: Space) -> dict[str, Any]:
        return {**super().priors(space), "alpha": log_normal(0.0)}

    def profile(self, r2: Tensor, **values: Tensor) -> Tensor:
        alpha = values["alpha"]
        return torch.exp(-alpha * torch.log1p(r2 / (2 * alpha)))


@dataclass(frozen=True, eq=False)
class Periodic(Kernel):
    """k = variance · exp(−2 Σᵢ sin²(π (xᵢ − x′ᵢ) / periodᵢ) / smoothnessᵢ²).

    Parameters
    ----------
    period
        In the units of x. Its posterior has many modes, so fix it, or give it a narrow prior.
    smoothness
        The lengthscale within one cycle, in radians. Large values give a plain sine wave.

    Examples
    --------
    >>> yearly = Periodic(period=1.0)
    """

    period: Setting = None
    smoothness: Setting = None

    lengths: ClassVar[tuple[str, ...]] = ("period",)

    def priors(self, space: Space) -> dict[str, Any]:
        return {
            "period": log_normal(space.log_spread),
            "smoothness": log_normal(torch.zeros_like(space.spread)),
        }

    def between(self, a: Tensor, b: Tensor, **values: Tensor) -> Tensor:
        centre = b.detach().mean(0)

        def on_circle(x: Tensor) -> Tensor:
            angle = 2 * math.pi * (x - centre) / values["period"]
            return torch.cat([f(angle) / values["smoothness"] for f in (torch.cos, torch.sin)], -1)

        # A chord is 2 sin(angle / 2) long, so this takes a sine for each row, not for each pair.
        return torch.exp(-0.5 * _squared_distances(on_circle(a), on_circle(b)))


def _squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """|a|² − 2 aᵀb + |b|² as one matrix product. It may round to just below 0."""
    a2, b2 = a.square().sum(-1, keepdim=True), b.square().sum(-1, keepdim=True)
    left = torch.cat([a, a2, torch.ones_like(a2)], -1)
    return left @ torch.cat([-2 * b, torch.ones_like(b2), b2], -1).T


def _root(r2: Tensor) -> Tensor:
    """A square root whose gradient is finite at 0."""
    return r2.clamp_min(1e-30).sqrt()
