"""What all Markov chain samplers share: their refusals, their point sites and their result."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyrouq.density import Density, compile_gradient
from pyrouq.errors import FitError, UnsupportedError, warn
from pyrouq.inference.method import Method, Run
from pyrouq.inference.optimize import find_modes
from pyrouq.protocols import BoundModel, Posterior

_EM_STEPS, _EM_PARTICLES = 1500, 4


@dataclass(frozen=True)
class Samples:
    """Unconstrained draws ``(chain, draw, dim)``, and what goes into the `Posterior` with them."""

    z: Tensor
    evaluations: int
    stats: dict[str, np.ndarray] = field(default_factory=dict)
    info: dict[str, Any] = field(default_factory=dict)
    problems: tuple[str, ...] = ()
    interrupted: bool = False


@dataclass(frozen=True)
class Sampler(Method):
    """A method that gives chains. Point sites are fitted first, and held for all chains."""

    @abstractmethod
    def sample(self, density: Density, run: Run) -> Samples:
        """Draw from a density that has no free point sites."""

    def check(self, model: BoundModel) -> None:
        super().check(model)
        name = type(self).__name__
        if reason := model.not_a_likelihood:
            raise UnsupportedError(
                f"{name} samples a posterior, and this model defines none: {reason}. Use "
                "method='map', 'ensemble' or 'svi'."
            )
        if not model.sites:
            raise UnsupportedError(
                f"The model has no latent site for {name} to sample. Give its parameters priors "
                "with pyro.sample, or use method='map'."
            )

    def run(self, density: Density, run: Run) -> Posterior:
        held, evaluations = density, 0
        if density.model.points:
            points, evaluations = fit_points(density, run)
            held = density.holding(points)
        samples = self.sample(held, run)
        density.kernels.update(held.kernels)
        problems = samples.problems
        if samples.interrupted:
            if 0 in samples.z.shape[:2]:
                raise KeyboardInterrupt("Stopped during warm-up, so there are no draws to keep.")
            chains, draws = samples.z.shape[:2]
            problems += (
                f"Sampling was interrupted: {chains} × {draws} draws are kept. Fit again for all.",
            )
            warn(problems[-1])
        if not samples.z.isfinite().all():
            raise FitError(
                f"{type(self).__name__} gave draws that are not finite. Is the posterior proper?"
            )
        info = {"gradient_evaluations": evaluations + samples.evaluations, **samples.info}
        return Posterior(
            "chains",
            held.constrain(samples.z),
            points=dict(held.fixed),
            stats=samples.stats,
            info=info | {"interrupted": samples.interrupted},
            problems=problems,
        )


def fit_points(density: Density, run: Run) -> tuple[dict[str, Tensor], int]:
    """Values for the point sites, and the gradients that it took to find them.

    A net's are those of its MAP fit. Other models maximise a mean-field bound on the marginal
    likelihood, as the joint mode would shrink a point-valued prior scale to nothing.
    """
    if not density.model.identifiable:
        modes = find_modes(density, 1, run)
        return density.points(modes.z[0]), modes.evaluations
    gradient = compile_gradient(density, _EM_STEPS * _EM_PARTICLES)
    latent = torch.arange(density.dim) < density.n_latent
    loc = find_modes(density, 1, run, steps=20).z[0]
    log_sd, average = torch.full_like(loc, -2.0), torch.zeros_like(loc)
    optimizer = torch.optim.Adam([loc, log_sd], betas=(0.9, 0.99), maximize=True)
    at = gradient.bind(loc.repeat(_EM_PARTICLES, 1))
    for step in range(_EM_STEPS):
        half = torch.randn(_EM_PARTICLES // 2, density.dim) * log_sd.exp() * latent
        at.z.copy_(loc + (shift := torch.cat([half, -half])))
        at.evaluate()
        slope = at.grad.nan_to_num(0.0, 0.0, 0.0)
        loc.grad, log_sd.grad = slope.mean(0), ((slope * shift).mean(0) + 1) * latent
        optimizer.param_groups[0]["lr"] = 0.1 * (1 - step / _EM_STEPS) ** 2
        optimizer.step()
        average += (loc - average) / max(1, step - 2 * _EM_STEPS // 3)
    return density.points(average), _EM_STEPS * _EM_PARTICLES


def starting_points(density: Density, chains: int, run: Run) -> tuple[Tensor, int]:
    """Random starts, which for a net are then trained: from afar it takes a sampler too long."""
    if density.model.identifiable:
        return density.start(chains), 0
    modes = find_modes(density, chains, run)
    return modes.z, modes.evaluations
