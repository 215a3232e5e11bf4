"""Monte Carlo dropout: its settings, its masks, and training under them."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyrouq.compiler import Density, GradientKernel, Layout, compile_noisy
from pyrouq.core.cached import cached_property
from pyrouq.core.settings import require_counts, require_one_of, require_positive
from pyrouq.data.batch import Batch
from pyrouq.errors import FitError, InputError, UnsupportedError, notice
from pyrouq.inference.ensembles.tuning import Tuner, with_noise_shift
from pyrouq.inference.holdout import best, can_hold_out, reweightable
from pyrouq.inference.method import Method, Pushforward, Run, draw_count
from pyrouq.inference.nets import entries, given_mode, noise_direction, noise_sites
from pyrouq.inference.optimize import adam
from pyrouq.protocols import BoundModel, Draw, Outputs, Posterior
from pyrouq.protocols.abilities import dropouts_of, is_pretrained, layers_of, own_guide
from pyrouq.protocols.layers import DropoutLayer, Layer, wrapping

# For each kind: the noise on units, and that on connections.
KINDS = {
    "bernoulli": ("bernoulli", None),
    "gaussian": ("gaussian", None),
    "dropconnect": (None, "bernoulli"),
    "spike_and_slab": ("bernoulli", "gaussian"),
}
_RATES = (0.005, 0.02, 0.06, 0.15, 0.35)
_UNTUNED_RATE = 0.05
_TRIAL_DRAWS = 200
# Training counts the masks' spread as noise, so the best noise can be less than it found.
_SHIFTS = np.arange(-2, 2.5, 0.15).round(2).tolist()


@dataclass(frozen=True)
class Dropout(Method, stored_as="inference.Dropout"):
    """Monte Carlo dropout (Gal and Ghahramani 2016): a draw is one net under random masks.

    The prior is the weight decay. The model precision τ is the `Gaussian` head's: give it
    ``noise_sd`` = 1/√τ, or let held-out rows choose it. A net with ``pretrained=True`` is not
    trained and stays in eval mode, BatchNorm included; the rows given should then be new to it.

    Parameters
    ----------
    rate
        The probability of dropping, or several to choose among by held-out NLL. By default that of
        the net's own dropout layers, or else a choice from 0.005 to 0.35.
    kind
        "bernoulli" or "gaussian" noise on units, "dropconnect" on connections, or "spike_and_slab":
        Bernoulli on units and Gaussian on connections (McClure and Kriegeskorte 2016).
    steps, learning_rate, batch_size
        Of Adam. By default 4,000 steps, or 30 passes over the rows if that is more.
    draws
        How many sets of masks to keep: 1,000, or fewer for very many weights.
    tune_noise
        Let held-out rows set τ, or shift any other head's noise. False keeps what training found.

    Examples
    --------
    >>> import pyrouq as uq, torch
    >>> x = torch.linspace(-1, 1, 20)
    >>> uq.fit(uq.BNN(), x, x**2, method=uq.Dropout(0.1, steps=50), seed=0).info["rate"]
    0.1
    """

    rate: float | Sequence[float] | None = None
    kind: str = "bernoulli"
    steps: int | None = None
    learning_rate: float = 0.01
    batch_size: int | None = None
    draws: int | None = None
    tune_noise: bool = True

    name = "dropout"
    resumes = True
    least_streamed_steps = 4000

    def __post_init__(self) -> None:
        if np.ndim(self.rate) == 1:  # type: ignore[arg-type]
            object.__setattr__(self, "rate", tuple(np.asarray(self.rate).tolist()))
        rates = self.rate if isinstance(self.rate, tuple) else (self.rate,)
        valid = rates and all(isinstance(r, Real) and 0 < float(r) < 1 for r in rates)
        if self.rate is not None and not valid:
            raise InputError(
                f"Dropout(rate={self.rate!r}): give a probability above 0 and below 1, or several."
            )
        require_one_of(self, "kind", KINDS)
        require_one_of(self, "tune_noise", [True, False])
        require_counts(self, "steps", "batch_size", "draws")
        require_positive(self, "learning_rate")

    @property
    def oracle(self) -> str:
        return "dropout"

    def check(self, model: BoundModel) -> None:
        super().check(model)
        if not Masks(model, self.kind).places or own_guide(model) is not None:
            raise UnsupportedError(
                "Dropout needs a uq.BNN with linear, convolutional or dropout layers. For other "
                "models use method='svi', 'laplace' or 'ensemble'."
            )

    def run(self, density: Density, run: Run) -> Posterior:
        split = can_hold_out(density.model)
        density = reweightable(density) if split else density
        model, masks = density.model, Masks(density.model, self.kind)
        trainer, noise = (
            _Trainer(self, density, masks, run),
            entries(density, noise_sites(density.model)),
        )
        rates, size = self._rates(masks), masks.layout.size
        direction = _noise_direction(density, trainer.first) if self.tune_noise else None
        active = (split or is_pretrained(model)) and (len(rates) > 1 or direction is not None)
        tuner, log_noise = Tuner(density, active, direction), {}

        def trial(rate: float | None) -> tuple[Draw, Outputs]:
            z, each = trainer(rate), masks.rates(rate)
            log_noise[rate], weights, masked = z[noise], density.draw(z), masks.outputs(each)
            with torch.random.fork_rng(devices=[]):  # The same numbers for each rate.
                drawn = masks.from_normal(torch.randn(_TRIAL_DRAWS, size), each)
            return drawn, lambda own, rows: masked({**weights, **own}, rows)

        rate = min(rates, key=lambda r: abs((r or 0) - _UNTUNED_RATE))
        rate = tuner.choose(rates, trial, _SHIFTS, pick=best) if active else rate
        if len(rates) > 1:
            why = "by held-out NLL" if active else "untuned, as no rows can be held out"
            notice(f"Dropout takes a rate of {rate:g}, {why}.")
        z = trainer(rate)
        if active and direction is not None and len(noise):  # The site itself takes the shift.
            z, tuner.shift = z.index_put((noise,), log_noise[rate] + tuner.shift), 0.0
        info: dict[str, Any] = {"gradient_evaluations": trainer.evaluations, "rate": rate}
        if len(noise) == 1:
            info["model_precision"] = (math.exp(z[noise]) * model.target.scale[0]) ** -2
        points, arrays = density.points(z), {"z": z, "rates": masks.rates(rate)}
        posterior = Posterior(
            "approximation", {}, points=points, arrays=arrays, losses=trainer.losses, info=info
        )
        normal = torch.randn(draw_count(self.draws, density.n_latent + size), size).to(z)
        return tuner.finish(posterior, self.pushforward(model, posterior).draw(normal))

    def outputs(self, model: BoundModel, posterior: Posterior) -> Outputs | None:
        masked = Masks(model, self.kind).outputs(posterior.arrays["rates"])
        return with_noise_shift(model, posterior, masked)

    def pushforward(self, model: BoundModel, posterior: Posterior) -> Pushforward:
        masks, values = Masks(model, self.kind), Density(model).constrain(posterior.arrays["z"])

        def draw(noise: Tensor) -> dict[str, Tensor]:
            same = {name: value.expand(len(noise), *value.shape) for name, value in values.items()}
            return same | masks.from_normal(noise, posterior.arrays["rates"])

        return Pushforward(masks.layout.size, draw)

    def _rates(self, masks: "Masks") -> Sequence[float | None]:
        if self.rate is None:
            return (None,) if masks.own_rates else _RATES
        return self.rate if isinstance(self.rate, Sequence) else (self.rate,)


class Place(NamedTuple):
    """One mask. `rate` is the net's own, where it has one."""

    noise: str
    shape: tuple[int, ...]
    on_units: bool
    rate: float | None = None


@dataclass(frozen=True)
class Masks:
    """Multiplicative noise of mean 1 and variance rate / (1 − rate).

    Units are masked at the net's own dropout layers, or else at the inputs of every layer but the
    first. Connections are masked in those same layers.
    """

    model: BoundModel
    kind: str

    @cached_property
    def places(self) -> dict[str, Place]:
        units, connections = KINDS[self.kind]
        layers, places = layers_of(self.model)[1:] or layers_of(self.model), {}
        for own in dropouts_of(self.model) if units else ():
            places[f"_units.{own.name}"] = Place(units, own.mask_shape, True, own.rate)  # type: ignore[arg-type]
        for layer in layers:
            if units and not dropouts_of(self.model):
                places[f"_units.{layer.name}"] = Place(units, _unit_shape(layer), True)
            if connections:
                places[f"_connections.{layer.name}"] = Place(connections, layer.shape, False)
        return places

    @property
    def own_rates(self) -> bool:
        return all(place.rate is not None for place in self.places.values())

    def rates(self, rate: float | None) -> Tensor:
        """One for each place: this one, or with None the net's own."""
        rates = [place.rate if rate is None else rate for place in self.places.values()]
        return torch.tensor(rates, dtype=self.model.dtype)

    @cached_property
    def layout(self) -> Layout:
        shapes = {name: place.shape for name, place in self.places.items()}
        return Layout(shapes, dict.fromkeys(shapes, self.model.dtype))

    def from_normal(self, noise: Tensor, rates: Tensor) -> dict[str, Tensor]:
        """Masks that all rows share, from ``(..., size)`` standard normals."""
        masks = {}
        for (name, part), rate in zip(self.layout.split(noise).items(), rates, strict=True):
            bernoulli = self.places[name].noise == "bernoulli"
            masks[name] = _kept(torch.special.ndtr(part), rate) if bernoulli else _slab(part, rate)
        return masks

    def applied(self, masks: Mapping[str, Tensor]) -> AbstractContextManager[Any]:
        return self._wrapping(lambda name, x: x * masks[name].to(x.device))

    def training(self, rates: Tensor) -> AbstractContextManager[Any]:
        """Fresh masks: for each row on units, and for each minibatch on connections."""

        def mask(name: str, x: Tensor) -> Tensor:
            place, rate = self.places[name], rates[list(self.places).index(name)]
            shape = (len(x), *place.shape) if place.on_units else place.shape
            # Drawn with the rows last, which is the axis that compiled code runs along.
            draw = torch.rand if place.noise == "bernoulli" else torch.randn
            noise = draw((*shape[1:], shape[0]), dtype=x.dtype).movedim(-1, 0).to(x.device)
            return x * (_kept if place.noise == "bernoulli" else _slab)(noise, rate)

        return self._wrapping(mask)

    def _wrapping(self, mask: Callable[[str, Tensor], Tensor]) -> AbstractContextManager[Any]:
        def masked(name: str, x: Tensor) -> Tensor:
            return mask(name, x) if name in self.places else x

        def in_layer(layer: Layer, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            weight = masked(f"_connections.{layer.name}", weight)
            return layer.apply(masked(f"_units.{layer.name}", x), weight, bias)

        def in_dropout(layer: DropoutLayer, x: Tensor) -> Tensor:
            return masked(f"_units.{layer.name}", x)

        return wrapping(in_layer, in_dropout)

    def outputs(self, rates: Tensor) -> Callable[[Draw, Batch], Tensor]:
        """The function of one draw. A draw with no masks, as from `Predictive`, gets fresh ones."""

        def outputs(draw: Draw, batch: Batch) -> Tensor:
            masks = draw
            if not self.places.keys() <= draw.keys():
                masks = self.from_normal(torch.randn(self.layout.size), rates)
            with self.applied(masks):
                return self.model.outputs(draw, batch)

        return outputs


@dataclass(frozen=True, eq=False, kw_only=True)
class Masked(Density):
    """The density under fresh masks. `rates` is changed in place, with no need to compile again."""

    masks: Masks
    rates: Tensor = field(repr=False)

    def terms(self, z: Tensor, batch: Batch | None = None) -> tuple[Tensor, Tensor, Tensor]:
        with self.masks.training(self.rates):
            return super().terms(z, batch)

    def compiled(self, calls: int, batch_size: int | None) -> GradientKernel:
        with torch.random.fork_rng(devices=[]):
            return compile_noisy(self, self.start(1)[0], calls, batch_size, self.compile)


class _Trainer:
    """Gives the weights for a rate: a pretrained net's own, or trained from one random start."""

    def __init__(self, settings: Dropout, density: Density, masks: Masks, run: Run) -> None:
        model, self.settings, self.masks, self.run = density.model, settings, masks, run
        self.evaluations, self.gradient = 0, None
        self.losses: np.ndarray | None = None
        self.first = given_mode(density) if is_pretrained(model) else density.start(1)[0]
        if not is_pretrained(model):
            size = settings.batch_size or 128
            self.steps = settings.steps or max(4000, min(30 * model.batch.n_rows // size, 30_000))
            self.rates = masks.rates(_UNTUNED_RATE)
            masked = Masked(
                model, density.compile, kernels=density.kernels, masks=masks, rates=self.rates
            )
            self.gradient = masked.compiled(self.steps, size)

    def __call__(self, rate: float | None) -> Tensor:
        if self.gradient is None:
            return self.first
        self.rates.copy_(self.masks.rates(rate))
        speed = self.settings.learning_rate
        modes = adam(self.gradient, self.first[None], self.run, self.steps, speed, jacobian=False)
        if not np.isfinite(modes.losses[-1]).all():
            raise FitError("The loss is not finite. Lower Dropout(learning_rate=...).")
        self.losses, self.evaluations = modes.losses[:, 0], self.evaluations + modes.evaluations
        return modes.z[0]


def _noise_direction(density: Density, z: Tensor) -> Tensor | None:
    """How the outputs move with the log of the model precision's sd, or else with any noise."""
    model, noise = density.model, entries(density, noise_sites(density.model))
    if not len(noise):
        return noise_direction(model)
    noisier, rows = z.index_put((noise,), z[noise] + 1), model.example
    with torch.no_grad():
        return (model.outputs(density.draw(noisier), rows) - model.outputs(density.draw(z), rows))[
            0
        ]


def _kept(uniform: Tensor, rate: Tensor) -> Tensor:
    return (uniform >= rate).to(uniform.dtype) / (1 - rate)


def _slab(normal: Tensor, rate: Tensor) -> Tensor:
    return 1 + normal * (rate / (1 - rate)).sqrt()


def _unit_shape(layer: Layer) -> tuple[int, ...]:
    """A convolution loses whole channels, and a sequence the same units at every position."""
    ones = (1,) * (len(layer.input_shape) - 1)
    if layer.kind == "conv":
        return (layer.input_shape[0], *ones)
    return (*ones, *layer.input_shape[-1:])
