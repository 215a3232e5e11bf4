"""Laplace's approximation with the exact Hessian, for models with one proper mode."""

import math

import torch
from torch import Tensor

from pyrouq.density import Density, compile_gradient
from pyrouq.errors import FitError
from pyrouq.inference.laplace.gaussian import Gaussian, factor_precision
from pyrouq.runtime.vectorize import map_draws

_CHECKED_DRAWS = 100


def hessian_of(slope: Tensor, z: Tensor) -> Tensor:
    """From a gradient that was made with ``create_graph``, in float64."""
    every = torch.arange(len(z), device=z.device)

    def row(which: Tensor) -> Tensor:
        return torch.autograd.grad(slope, z, (every == which).to(z), retain_graph=True)[0]

    matrix = map_draws(row, every).double()
    return (matrix + matrix.T) / 2


def at_mode(density: Density, mode: Tensor) -> tuple[Gaussian, float]:
    """N(mode, H⁻¹), and the log density at the mode. Refuses a place that is no mode."""
    with torch.enable_grad():
        z = mode.clone().requires_grad_()
        value = density.log_prob(z)
        (slope,) = torch.autograd.grad(-value + 0 * (z**2).sum(), z, create_graph=True)
        precision = hessian_of(slope, z)
    try:
        gaussian = Gaussian.of(
            mode, [factor_precision(torch.arange(len(z), device=z.device), precision)]
        )
    except torch.linalg.LinAlgError:
        raise _no_mode("its Hessian is not positive definite") from None
    whitened = gaussian.blocks[0].right @ slope.detach()  # type: ignore[operator]
    if not whitened.square().mean() < 0.25:
        raise _no_mode("the density is still rising")
    return gaussian, float(value.detach())


def divergence(density: Density, gaussian: Gaussian) -> float:
    """About KL(q ‖ posterior), from importance weights. It errs low."""
    noise = torch.randn_like(gaussian.mode.new_empty(_CHECKED_DRAWS, len(gaussian.mode)))
    at = compile_gradient(density, _CHECKED_DRAWS).bind(gaussian.push(noise))
    at.evaluate()
    weights = (at.value - gaussian.log_prob(noise)).nan_to_num(-torch.inf, neginf=-torch.inf)
    # The median, since a thin tail would let a few draws decide the mean.
    return float(weights.logsumexp(0) - math.log(len(weights)) - weights.median())


def _no_mode(reason: str) -> FitError:
    return FitError(
        f"Laplace needs a proper mode, and where the optimiser stopped, {reason}. A centred "
        "hierarchical scale has no mode, and nor has a site that the data and prior leave free. "
        "Use a non-centred form, raise Laplace(steps=...), or use method='nuts'."
    )
