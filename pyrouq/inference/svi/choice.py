"""The guide that SVI's settings stand for on one model, and that guide rebuilt from a fit."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from pyro import poutine
from torch import Tensor

from pyrouq.data.batch import Batch
from pyrouq.density import Density
from pyrouq.density.elbo import Elbo, Guided
from pyrouq.inference import guides
from pyrouq.inference.guides.family import Family, Start
from pyrouq.inference.noise import Pushforward
from pyrouq.inference.svi.checks import users_guide
from pyrouq.protocols import BoundModel, Posterior
from pyrouq.runtime.isolation import isolated
from pyrouq.runtime.points import Points
from pyrouq.runtime.vectorize import map_draws

GuideSetting = str | Family | Callable[[Callable[..., Any]], Callable[..., Any]] | None


@dataclass(frozen=True)
class GuideChoice:
    model: BoundModel
    setting: GuideSetting

    @property
    def family(self) -> Family | None:
        """None where the guide is the user's or the model's."""
        if self.setting is None:
            return guides.MeanField() if self.model.guide() is None else None
        if isinstance(self.setting, str):
            return guides.NAMED[self.setting]
        return self.setting if isinstance(self.setting, Family) else None

    @property
    def name(self) -> str:
        return self.family.name if self.family else "custom" if self.setting else "model"

    @property
    def estimator(self) -> str:
        """The default: local reparameterisation, for a net on which it is unbiased."""
        layers = self.model.layers()
        flat = layers and all(x.kind == "linear" and len(x.input_shape) == 1 for x in layers)
        exact = flat and self.family == guides.MeanField()
        return "local" if exact and not self.model.identifiable else "plain"

    def guided(self, start: Start | None) -> Guided:
        if family := self.family:
            return Guided(family(self.model.program, start))
        if not callable(self.setting):
            return Guided(self.model.guide())  # type: ignore[arg-type]
        return Guided(users_guide(self.setting, self.model), self.model.guide_arguments)

    def fitted(self, posterior: Posterior) -> Callable[[Batch], Any]:
        model = self.model
        with isolated(0, model.dtype), poutine.block():
            elbo = Elbo(model, guided=self.guided(_start_in(posterior)))
            parameters = elbo.parameters

        def guide(batch: Batch) -> Any:
            with parameters.using(posterior.arrays | posterior.points):
                return elbo.guided.draw(batch, model.example)

        return guide

    def pushforward(self, posterior: Posterior) -> Pushforward | None:
        model, family, start = self.model, self.family, _start_in(posterior)
        if family is None or start is None:
            return None
        size, held = family.n_noise(start), Density(model).holding(posterior.points)
        parameters = Points(lambda: family.push(start.unit.new_zeros(size), start))

        def draw(noise: Tensor) -> dict[str, Tensor]:
            with parameters.using(posterior.arrays), torch.no_grad():
                z = map_draws(
                    lambda row: family.push(row, start).z, noise.to(start.unit.device, model.dtype)
                )
            return held.constrain(z)

        return Pushforward(size, draw)


def start_arrays(start: Start) -> dict[str, Tensor]:
    """`start`, as a posterior keeps it."""
    return {f"start.{name}": value for name, value in start._asdict().items()}


def _start_in(posterior: Posterior) -> Start | None:
    parts = [posterior.arrays.get(f"start.{name}") for name in Start._fields]
    return None if parts[0] is None else Start(*parts)  # type: ignore[arg-type]
