"""Where a net's masks go, and what they are made of."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyrouq.data.batch import Batch
from pyrouq.density import Density, GradientKernel, Layout, compile_noisy
from pyrouq.protocols import BoundModel, Draw
from pyrouq.protocols.layers import DropoutLayer, Layer, wrapping

# For each kind: the noise on units, and that on connections.
KINDS = {
    "bernoulli": ("bernoulli", None),
    "gaussian": ("gaussian", None),
    "dropconnect": (None, "bernoulli"),
    "spike_and_slab": ("bernoulli", "gaussian"),
}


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
        layers, places = self.model.layers()[1:] or self.model.layers(), {}
        for own in self.model.dropouts() if units else ():
            places[f"_units.{own.name}"] = Place(units, own.mask_shape, True, own.rate)  # type: ignore[arg-type]
        for layer in layers:
            if units and not self.model.dropouts():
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
