"""The guide that SVI's settings stand for on one model, and where it starts."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import pyro
import torch
from pyro import poutine
from pyro.poutine.guide import GuideMessenger
from torch import Tensor

from pyrouq.compiler import Density, GradientKernel, compile_gradient
from pyrouq.core.isolation import isolated
from pyrouq.core.points import Points
from pyrouq.core.vectorize import map_draws
from pyrouq.data.batch import Batch
from pyrouq.errors import InputError
from pyrouq.inference import guides
from pyrouq.inference.conditional import Conditional, separates
from pyrouq.inference.guides.family import Family, Start
from pyrouq.inference.guides.layerwise import Layerwise
from pyrouq.inference.method import Pushforward, Run
from pyrouq.inference.nets import given_mode
from pyrouq.inference.optimize import adam, find_modes, lbfgs
from pyrouq.inference.pilot import Pilot
from pyrouq.inference.restarts import mixed, one_of, unpacked
from pyrouq.inference.vi.elbo import Elbo, Guided
from pyrouq.protocols import BoundModel, Posterior
from pyrouq.protocols.abilities import UserProgram, is_pretrained, layers_of, own_guide

_NET_SD, _FALLBACK_SD = 0.03, 0.1
_NET_STEPS = 400  # Longer, and a heteroscedastic net has given up on its hardest rows for good.
_MOST_MEASURED, _MOST_ROWS = 2_000, 200_000
_TRIES, _THIN = 8, 5
_MINOR = 3.0  # A mode with this much less log mass than the best is passed over.
GuideSetting = str | Family | Callable[[Callable[..., Any]], Callable[..., Any]] | None


@dataclass(frozen=True)
class GuideChoice:
    """What ``SVI(guide=setting)`` means for one model."""

    model: BoundModel
    setting: GuideSetting

    @classmethod
    def of(cls, model: BoundModel, setting: GuideSetting, posterior: Posterior) -> "GuideChoice":
        """The one that gave this posterior."""
        layerwise = posterior.info.get("guide") == Layerwise.name
        return cls(model, Layerwise(model) if layerwise else setting)

    @property
    def family(self) -> Family | None:
        """None where the guide is the user's or the model's."""
        if self.setting is None:
            return guides.MeanField() if own_guide(self.model) is None else None
        if isinstance(self.setting, str):
            return guides.NAMED[self.setting]
        return self.setting if isinstance(self.setting, Family) else None

    @property
    def name(self) -> str:
        return self.family.name if self.family else "custom" if self.setting else "model"

    @property
    def estimator(self) -> str:
        """The default: local reparameterisation, for a net on which it is unbiased."""
        layers = layers_of(self.model)
        flat = layers and all(x.kind == "linear" and len(x.input_shape) == 1 for x in layers)
        exact = flat and self.family == guides.MeanField()
        return self.model.kind.svi_estimator if exact else "plain"

    def guided(self, start: Start | None) -> Guided:
        if family := self.family:
            return Guided(family(self.model.program, start))
        if not callable(self.setting):
            return Guided(own_guide(self.model))  # type: ignore[arg-type]
        if isinstance(model := self.model, UserProgram):
            return Guided(_users_guide(self.setting, model.guide_model()), model.guide_arguments)
        return Guided(_completed(_users_guide(self.setting, model.program), model))

    def fitted(self, posterior: Posterior) -> Callable[[Batch], Any]:
        elbo, restarts = self._elbo(posterior), unpacked(posterior.arrays)

        def guide(batch: Batch) -> Any:
            arrays = one_of(restarts, posterior.info.get("shares"))
            with elbo.parameters.using(arrays | posterior.points):
                return elbo.guided.draw(batch, self.model.example)

        return guide

    def importance_sample(
        self, posterior: Posterior, count: int
    ) -> tuple[dict[str, Tensor], Tensor]:
        return self._elbo(posterior).importance_sample(posterior.arrays | posterior.points, count)

    def _elbo(self, posterior: Posterior) -> Elbo:
        with isolated(0, self.model.dtype), poutine.block():
            elbo = Elbo(self.model, guided=self.guided(_start_in(posterior)))
            _ = elbo.parameters
        return elbo

    def pushforward(self, posterior: Posterior) -> Pushforward | None:
        model, family, start = self.model, self.family, _start_in(posterior)
        if family is None or start is None:
            return None
        size, held = family.n_noise(start), Density(model).holding(posterior.points)
        parameters = Points(lambda: family.push(start.unit.new_zeros(size), start))

        def draw(arrays: dict[str, Tensor], noise: Tensor) -> dict[str, Tensor]:
            with parameters.using(arrays), torch.no_grad():
                z = map_draws(
                    lambda row: family.push(row, start)[0], noise.to(start.unit.device, model.dtype)
                )
            return held.constrain(z)

        parts = [Pushforward(size, partial(draw, one)) for one in unpacked(posterior.arrays)]
        return mixed(parts, posterior.info.get("shares"))


def _users_guide(factory: Callable[..., Any], program: Callable[..., Any]) -> Callable[..., Any]:
    advice = (
        "SVI(guide=...) takes a function from the model to a guide, such as AutoNormal. For a "
        "guide that is already written, pass guide=lambda model: my_guide."
    )
    if isinstance(factory, torch.nn.Module):
        raise InputError(advice)
    try:
        with poutine.trace() as seen:
            guide = factory(program)
    except (TypeError, AttributeError) as error:
        raise InputError(f"{advice} Called with the model, it raised: {error}") from error
    if not callable(guide) or seen.trace.stochastic_nodes:
        raise InputError(advice)
    return guide


def _completed(guide: Callable[..., Any], model: BoundModel) -> Callable[..., Any]:
    """A guide may leave out the sites that no row informs, as their prior is their posterior."""
    if not model.uninformed or isinstance(guide, GuideMessenger):
        return guide
    priors = {name: model.example_trace.nodes[name]["fn"] for name in model.uninformed}

    def whole(batch: Batch) -> Any:
        with poutine.trace() as seen:
            result = guide(batch)
        for name in (name for name in priors if name not in seen.trace):
            pyro.sample(name, priors[name])
        return result

    return whole


def start_arrays(start: Start) -> dict[str, Tensor]:
    """`start`, as a posterior keeps it."""
    return {f"start.{name}": value for name, value in start._asdict().items()}


def _start_in(posterior: Posterior) -> Start | None:
    parts = [posterior.arrays.get(f"start.{name}") for name in Start._fields]
    return None if parts[0] is None else Start(*parts)  # type: ignore[arg-type]


class Initialization(NamedTuple):
    """Where a guide and the point sites start, the gradients taken, and the modes found."""

    start: Start
    points: dict[str, Tensor]
    evaluations: int
    modes: int = 1


def init_net(density: Density, centres: int, run: Run) -> Initialization:
    """Narrow, around MAP fits: from the prior, a net's guide seldom finds the data."""
    if is_pretrained(density.model):
        z, evaluations = given_mode(density).repeat(centres, 1), 0
    else:
        modes = find_modes(density, centres, run, steps=_NET_STEPS)
        z, evaluations = modes.z, modes.evaluations
    unit = z.new_ones(density.n_latent)
    sd = _NET_SD * unit
    if is_pretrained(density.model):  # Its weights may be far smaller than that.
        sd = _NET_SD * unit * z[0, : len(unit)].abs().median().clamp(1e-3, 1)
    start = Start(z[:, : density.n_latent], unit, sd)
    return Initialization(start, density.points(z[0]), evaluations)


def init_restarts(density: Density, pilot: Pilot, count: int, run: Run) -> Initialization:
    """As `init_net`, around fits that were trained under the pilot's noise."""
    if not separates(density.model):
        return init_net(density, count, run)
    modes = Conditional.of(density, pilot, every=_THIN).rough_modes(count, run)
    unit = torch.ones_like(modes.z[0])
    return Initialization(Start(modes.z, unit, _NET_SD * unit), {}, modes.evaluations)


def init_at_meanfield(fitted: Posterior) -> Initialization:
    """At the mean and the sds of a mean-field fit."""
    arrays = fitted.arrays
    loc = arrays["start.centres"][0] + arrays["start.unit"] * arrays["guide.loc"]
    start = Start(
        loc[None], arrays["start.unit"], arrays["start.sd"] * arrays["guide.log_scale"].exp()
    )
    return Initialization(start, fitted.points, fitted.info["gradient_evaluations"])


def init_at_modes(density: Density, run: Run, batch_size: int | None) -> Initialization:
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
            return Initialization(start, density.points(z), evaluations, len(found))
    z = early.z[int(early.losses[-1].argmin())]
    unit = z.new_ones(n)
    return Initialization(
        Start(z[None, :n], unit, _FALLBACK_SD * unit), density.points(z), evaluations
    )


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
    proper = uphill.all() and sd.isfinite().all() and (sd > 1e-7 * z.abs()).all()
    return sd if proper else None


def _valley_between(gradient: GradientKernel, first: Tensor, second: Tensor) -> bool:
    at = gradient.bind(first.lerp(second, torch.linspace(0, 1, 9).to(first)[:, None]))
    at.evaluate()
    return not bool(at.value.min() > at.value[[0, -1]].min() - 0.5)
