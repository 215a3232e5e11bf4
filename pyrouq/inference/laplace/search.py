"""Where Laplace's Gaussian is centred, and the curvature there."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.distributions import biject_to

from pyrouq.density import Density
from pyrouq.errors import notice
from pyrouq.inference.laplace import exact
from pyrouq.inference.laplace.gaussian import Gaussian
from pyrouq.inference.laplace.prior import Sharpened
from pyrouq.inference.laplace.training import Trainer, evidence_at, restrain
from pyrouq.inference.method import Run
from pyrouq.inference.optimize import find_modes
from pyrouq.inference.pretrained import given_mode
from pyrouq.inference.sampler import fit_points
from pyrouq.inference.svi import SVI


class Found(NamedTuple):
    """`log_density` is at the Gaussian's centre."""

    gaussian: Gaussian
    log_density: float
    points: dict[str, Tensor]
    losses: np.ndarray | None
    info: dict[str, Any]
    problems: list[str]


class _Centre(NamedTuple):
    z: Tensor
    losses: np.ndarray | None = None
    evaluations: int = 0


@dataclass(frozen=True)
class Search:
    """`steps` and `batch_size` are the optimiser's."""

    run: Run
    steps: int | None
    batch_size: int | None

    def exact(self, density: Density) -> Found:
        """The Hessian at the best of three modes, with point sites held."""
        held, before = density, 0
        if density.model.pretrained:
            z = given_mode(density)
            held, centre = density.holding(density.points(z)), _Centre(z[: density.n_latent])
        else:
            if density.model.points:
                points, before = fit_points(density, self.run)
                held = density.holding(points)
            centre = self._mode(held, 3)
        gaussian, value = exact.at_mode(held, centre.z)
        problems = []
        if not (gap := exact.divergence(held, gaussian)) < 1 + len(centre.z) / 20:
            problems.append(
                f"The posterior is far from Gaussian (a divergence of at least {gap:.1f} nats), so "
                "the spreads may be wrong. Use method='nuts' or 'flow'."
            )
        density.kernels.update(held.kernels)
        info = {"gradient_evaluations": before + centre.evaluations}
        return Found(gaussian, value, dict(held.fixed), centre.losses, info, problems)

    def gauss_newton(self, plain: Density, form: str, tune: str | bool, linearized: bool) -> Found:
        """A net is tuned as it trains, or afterwards if it was trained already."""
        model = plain.model
        density, shift = Sharpened(model, plain.compile, kernels=plain.kernels), 0.0
        if model.pretrained:
            centre = _Centre(given_mode(density))
        elif model.guide() is not None:
            centre = self._guide_mean(plain)
        elif tune:
            trainer = Trainer(plain, form, self.run, self.steps, self.batch_size)
            z = trainer.by_evidence() if tune == "evidence" else trainer.by_holdout()
            density, centre = trainer.density, _Centre(z, trainer.losses, trainer.evaluations)
        else:
            centre = self._mode(density, 1)
        evidence = evidence_at(density, centre.z, form)
        if tune and model.pretrained:
            factor, shift = evidence.best()
            density.factor.fill_(factor)
            if model.target.classes and linearized:
                restrain(evidence)
        info: dict[str, Any] = {"gradient_evaluations": centre.evaluations}
        if tune:
            info["prior_precision_factor"] = factor = float(density.factor)
            notice(
                f"Laplace multiplied the precision of the normal priors by {factor:.3g}, chosen "
                f"by {tune}. A larger factor moves uncertainty from epistemic to aleatoric. Pass "
                "uq.Laplace(tune=False) to keep the prior as given."
            )
        problems = []
        if reason := model.not_a_likelihood:
            problems.append(
                f"The model is no likelihood ({reason}), so the width of this Gaussian is a "
                "heuristic. Check it on held-out rows, or use method='ensemble'."
            )
        gaussian = evidence.gaussian(shift)
        value = evidence.log_density(gaussian.mode)
        return Found(gaussian, value, density.points(centre.z), centre.losses, info, problems)

    def _mode(self, density: Density, tries: int) -> _Centre:
        modes = find_modes(density, tries, self.run, steps=self.steps, batch_size=self.batch_size)
        best = int(modes.losses[-1].argmin())
        return _Centre(modes.z[best], modes.losses[:, best], modes.evaluations)

    def _guide_mean(self, density: Density) -> _Centre:
        notice(
            "Laplace is centred on the mean of the model's own guide, as the joint mode of "
            "whitened values overstates a kernel's variance."
        )
        fitted = SVI(steps=self.steps, batch_size=self.batch_size, draws=200).run(density, self.run)
        nodes = density.model.example_trace.nodes
        means = {
            name: biject_to(nodes[name]["fn"].support).inv(draws[0]).mean(0)
            for name, draws in fitted.draws.items()
        }
        z = density.layout.join(means | fitted.points, density.model.dtype)
        return _Centre(z, fitted.losses, fitted.info["gradient_evaluations"])
