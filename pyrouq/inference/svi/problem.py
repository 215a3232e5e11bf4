"""One model, one guide and their compiled bound, ready to be trained more than once."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pyrouq.density import GradientKernel
from pyrouq.density.elbo import Elbo
from pyrouq.inference.method import Run
from pyrouq.inference.svi.training import Schedule, Trained, train


@dataclass(frozen=True)
class Problem:
    """`first` is where the vector of `elbo` starts."""

    elbo: Elbo
    gradient: GradientKernel
    first: Tensor
    run: Run

    def train(self, schedule: Schedule) -> Trained:
        return train(self.gradient, self.first, self.elbo.kl_weight, schedule, self.run)

    def points(self, z: Tensor) -> dict[str, Tensor]:
        names = self.elbo.model.points.initial()
        return {name: value for name, value in self.elbo.layout.split(z).items() if name in names}

    def draws(self, z: Tensor, count: int) -> dict[str, Tensor]:
        """``(draw, ...)`` for latent and point sites, with the same noise on every call."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.run.seed)
            latents = self.elbo.sample(self.elbo.layout.split(z), count)
        return latents | {k: v.expand(count, *v.shape) for k, v in self.points(z).items()}
