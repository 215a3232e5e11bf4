"""Where our own guides begin."""

from typing import NamedTuple

import torch
from torch import Tensor

from pyrouq.density import Density, GradientKernel, compile_gradient
from pyrouq.inference.guides.family import Start
from pyrouq.inference.method import Run
from pyrouq.inference.optimize import adam, lbfgs
from pyrouq.inference.pretrained import net_modes
from pyrouq.protocols import Posterior

_NET_SD, _BLIND_SD = 0.03, 0.1
_NET_STEPS = 400  # Longer, and a heteroscedastic net has given up on its hardest rows for good.
_MOST_MEASURED, _MOST_ROWS = 2_000, 200_000
_TRIES = 8
_MINOR = 3.0  # A mode with this much less log mass than the best is passed over.


class Beginning(NamedTuple):
    start: Start
    points: dict[str, Tensor]
    evaluations: int
    modes: int = 1


def begin_net(density: Density, centres: int, run: Run) -> Beginning:
    """Narrow, around MAP fits: from the prior, a net's guide seldom finds the data."""
    z, evaluations = net_modes(density, centres, run, _NET_STEPS)
    unit = z.new_ones(density.n_latent)
    sd = _NET_SD * unit
    if density.model.pretrained:  # Its weights may be far smaller than that.
        sd = _NET_SD * unit * z[0, : len(unit)].abs().median().clamp(1e-3, 1)
    start = Start(z[:, : density.n_latent], unit, sd)
    return Beginning(start, density.points(z[0]), evaluations)


def begin_at_meanfield(fitted: Posterior) -> Beginning:
    """At the mean and the sds of a mean-field fit."""
    arrays = fitted.arrays
    loc = arrays["start.centres"][0] + arrays["start.unit"] * arrays["guide.loc"]
    start = Start(
        loc[None], arrays["start.unit"], arrays["start.sd"] * arrays["guide.log_scale"].exp()
    )
    return Beginning(start, fitted.points, fitted.info["gradient_evaluations"])


def begin(density: Density, run: Run, batch_size: int | None) -> Beginning:
    """At the modes, measured by their widths, so that the units of the data do not matter.

    Where there is no proper mode, as with a centred hierarchical scale, a little way uphill.
    """
    small = density.dim <= _MOST_MEASURED and density.model.batch.n_rows <= _MOST_ROWS
    tries = _TRIES if density.dim <= 50 and density.model.batch.n_rows <= 10_000 else 1
    gradient = compile_gradient(density, 150 * tries, None if small else batch_size)
    early = adam(gradient, density.start(tries), run, 50, 0.1)
    n, evaluations = density.n_latent, early.evaluations
    if small:
        ends = lbfgs(gradient, early.z, 300)
        evaluations += ends.evaluations
        if found := _proper_modes(gradient, ends.z, ends.losses[-1].tolist()):
            z, sd = found[0]
            centres = torch.stack([mode[:n] for mode, _ in found])
            start = Start(centres, sd[:n], sd[:n])
            return Beginning(start, density.points(z), evaluations, len(found))
    z = early.z[int(early.losses[-1].argmin())]
    unit = z.new_ones(n)
    return Beginning(Start(z[None, :n], unit, _BLIND_SD * unit), density.points(z), evaluations)


def _proper_modes(
    gradient: GradientKernel, ends: Tensor, losses: list[float]
) -> list[tuple[Tensor, Tensor]]:
    """The distinct modes that hold much mass, each with its conditional sds, the heaviest first."""
    found: list[tuple[float, Tensor, Tensor]] = []
    for loss, z in sorted(zip(losses, ends, strict=True), key=lambda end: end[0]):
        if any(((z - other).abs() < 2 * sd).all() for _, other, sd in found):
            continue
        if (sd := _widths(gradient, z)) is None:
            if not found:
                return []
        elif all(_valley_between(gradient, z, other) for _, other, _ in found):
            found.append((float(sd.log().sum()) - loss, z, sd))
    found.sort(key=lambda mode: -mode[0])
    return [(z, sd) for mass, z, sd in found if mass > found[0][0] - _MINOR]


def _widths(gradient: GradientKernel, z: Tensor) -> Tensor | None:
    """1 / √curvature along each axis, by differences of the gradient. None if z is no mode."""
    at, axes = gradient.bind(z.repeat(len(z), 1)), torch.eye(len(z)).to(z)
    sd = 1e-3 * (1 + z.abs())
    for _ in range(2):  # The second time, over the width itself, which also suits a kink.
        slopes = []
        for sign in (-1, 1):
            at.z.copy_(z + sign * sd * axes)
            at.evaluate()
            slopes.append(at.grad.diagonal().clone())
        uphill = (slopes[0] > 0) & (slopes[1] < 0)
        sd = ((slopes[0] - slopes[1]) / (2 * sd)).clamp_min(1e-12).rsqrt().clamp_max(1e3 * sd)
    sound = uphill.all() and sd.isfinite().all() and (sd > 1e-7 * z.abs()).all()
    return sd if sound else None


def _valley_between(gradient: GradientKernel, first: Tensor, second: Tensor) -> bool:
    at = gradient.bind(first.lerp(second, torch.linspace(0, 1, 9).to(first)[:, None]))
    at.evaluate()
    return not bool(at.value.min() > at.value[[0, -1]].min() - 0.5)
