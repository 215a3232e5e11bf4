"""The Laplace approximation: its settings, its centre, and the curvature there."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributions import biject_to

from pyrouq.compiler import Density
from pyrouq.core.settings import require_counts, require_one_of
from pyrouq.data.batch import Batch
from pyrouq.errors import InputError, UnsupportedError, notice
from pyrouq.inference.guides.family import JointGuide, Sample
from pyrouq.inference.holdout import LEAST_ROWS, can_hold_out
from pyrouq.inference.laplace.curvature import at_mode, divergence
from pyrouq.inference.laplace.evidence import ScaledPrior
from pyrouq.inference.laplace.gaussian import Gaussian
from pyrouq.inference.laplace.linearized import Linearized
from pyrouq.inference.laplace.training import Trainer, evidence_at, strengthen_prior
from pyrouq.inference.mcmc.sampler import fit_points
from pyrouq.inference.method import (
    Method,
    Pushforward,
    Run,
    draw_count,
    with_draws,
)
from pyrouq.inference.nets import given_mode
from pyrouq.inference.optimize import find_modes
from pyrouq.inference.vi import SVI
from pyrouq.protocols import BoundModel, Outputs, Posterior
from pyrouq.protocols.abilities import UserProgram, is_pretrained, layers_of, own_guide

MAX_DENSE = 10_000
"""Latent values in a dense covariance: 0.8 GB a copy in float64, and about 3 GB at the peak."""
_DENSE_BY_DEFAULT = 3_000


@dataclass(frozen=True)
class Laplace(Method, stored_as="inference.Laplace"):
    """A Gaussian at the mode in unconstrained space, with the curvature there (MacKay 1992).

    Which weights of a net it covers is the model's choice: ``BNN(stochastic="last")``, or names. A
    net with ``pretrained=True`` is not trained, and keeps its outputs as the mean of the draws'.
    The log marginal likelihood is in ``fit.info``.

    Parameters
    ----------
    curvature
        "exact" is the Hessian, and the default for all but nets. The others are Gauss-Newton, with
        the head's Fisher information: "full" (the default up to 3,000 weights), "kronecker" (one
        block for each layer, the default beyond) and "diagonal". The first two take at most 10,000.
    linearize
        Predict with the model's tangent at the mode: by default, with Gauss-Newton curvature.
        Without it, weights drawn from that curvature fit the data badly.
    tune
        How to scale the precision of a net's normal priors: by "evidence", the marginal likelihood
        (the default for a pretrained net, whose shared noise level it sets too), by "holdout" (the
        default for other nets), or False. A net that is tuned as it trains has its noise corrected
        for what the weights absorbed, so its centre is near the mode and not at it.
    steps, batch_size
        Of the search for the mode.
    draws
        How many to keep: 1,000, or fewer for very many weights.

    Examples
    --------
    >>> import pyro, pyro.distributions as dist, pyrouq as uq
    >>> def model():
    ...     pyro.sample("level", dist.Normal(3.0, 2.0))
    >>> level = uq.fit(model, method="laplace", seed=0).posterior["level"]
    >>> round(level.mean().item(), 3), round(level.std().item(), 3)
    (3.0, 2.0)
    """

    curvature: Literal["exact", "full", "kronecker", "diagonal"] | None = None
    linearize: bool | None = None
    tune: Literal["evidence", "holdout", False] | None = None
    steps: int | None = None
    batch_size: int | None = None
    draws: int | None = None

    name = "laplace"
    resumes = True

    def __post_init__(self) -> None:
        require_one_of(self, "curvature", [None, "exact", "full", "kronecker", "diagonal"])
        require_one_of(self, "linearize", [None, True, False])
        require_one_of(self, "tune", [None, "evidence", "holdout", False])
        require_counts(self, "steps", "batch_size", "draws")

    @property
    def oracle(self) -> str:
        return "meanfield" if self.curvature == "diagonal" else "posterior"

    def check(self, model: BoundModel) -> None:
        super().check(model)
        if not model.sites:
            raise UnsupportedError(
                "The model has no latent site for Laplace to cover. Give its parameters priors "
                "with pyro.sample, or use method='map'."
            )
        form, size = self._form(model), Density(model).n_latent
        if form in ("exact", "full") and size > MAX_DENSE:
            raise InputError(
                f"Laplace(curvature={form!r}) on {size:,} latent values needs a matrix of "
                f"{8e-9 * size**2:.1f} GB, and the limit is {MAX_DENSE:,} values. Use 'kronecker' "
                "or 'diagonal', or BNN(stochastic='last')."
            )
        if form == "kronecker" and not layers_of(model):
            raise UnsupportedError(
                "Kronecker factors need a uq.BNN with linear or convolutional layers. Use "
                "curvature='full' or 'diagonal'."
            )
        if (form != "exact" or self.linearize) and model.observed is None:
            raise UnsupportedError(
                "Gauss-Newton curvature and linearising need one observed site with a term for "
                "each row. Use Laplace(curvature='exact'), or name the site with target=."
            )
        if form != "exact" and isinstance(model, UserProgram) and (reason := model.beyond_outputs):
            raise UnsupportedError(
                f"Gauss-Newton curvature sees the target's distribution alone, and {reason}. Use "
                "method='nuts' or 'mclmc', or for a model with one mode Laplace(curvature='exact')."
            )
        if self.tune and (form == "exact" or model.not_a_likelihood or own_guide(model)):
            raise UnsupportedError(
                "Laplace(tune=...) needs Gauss-Newton curvature, such as curvature='full', and a "
                "net whose head is a likelihood."
            )
        if self.tune == "holdout" and not can_hold_out(model):
            raise UnsupportedError(
                f"Laplace(tune='holdout') needs at least {LEAST_ROWS} independent rows, and a net "
                "that has not already been trained on them. Use tune='evidence'."
            )

    def run(self, density: Density, run: Run) -> Posterior:
        model, form = density.model, self._form(density.model)
        search = _ModeSearch(run, self.steps, self.batch_size)
        if form == "exact":
            found = search.exact(density)
        else:
            tune, linearized = self._tuning(model), self._linearizes(model)
            found = search.gauss_newton(density, form, tune, linearized)
        gaussian = found.gaussian
        info = found.info | {"curvature": form, "linearized": self._linearizes(model)}
        if not model.not_a_likelihood:
            log_q = float(gaussian.log_prob(torch.zeros_like(gaussian.mode)))
            info["log_marginal_likelihood"] = found.log_density - log_q - _log_units(model)
        posterior = Posterior(
            "approximation",
            {},
            points=found.points,
            arrays=gaussian.arrays(),
            losses=found.losses,
            info=info,
            problems=tuple(found.problems),
        )
        count = draw_count(self.draws, len(gaussian.mode))
        return with_draws(posterior, self.pushforward(model, posterior).sample(count))

    def outputs(self, model: BoundModel, posterior: Posterior) -> Outputs | None:
        if not self._linearizes(model):
            return None
        return Linearized(Density(model).holding(posterior.points), posterior.arrays["mode"])

    def pushforward(self, model: BoundModel, posterior: Posterior) -> Pushforward:
        gaussian = Gaussian.from_arrays(posterior.arrays)
        density = Density(model).holding(posterior.points)
        exact = self._form(model) == "exact"
        constrain = density.constrain if exact else Linearized(density, gaussian.mode).constrain
        return Pushforward(len(gaussian.mode), lambda noise: constrain(gaussian.push(noise)))

    def fitted_guide(self, model: BoundModel, posterior: Posterior) -> Callable[[Batch], Any]:
        gaussian = Gaussian.from_arrays(posterior.arrays)

        def sample(_: Batch) -> Sample:
            noise = torch.randn_like(gaussian.mode)
            return Sample(gaussian.push(noise[None])[0], gaussian.log_prob(noise).to(noise))

        # On observed rows, since it would take a missing y for one more latent site.
        return JointGuide(lambda _: model.program(model.example), sample)

    def _form(self, model: BoundModel) -> str:
        usual = None if model.not_a_likelihood else model.kind.laplace_curvature
        if form := self.curvature or usual:
            return form
        size = sum(math.prod(site.shape) for site in model.sites.values())
        if any(layer.weight in model.sites for layer in layers_of(model)):
            return "full" if size <= _DENSE_BY_DEFAULT else "kronecker"
        return "full" if size <= MAX_DENSE else "diagonal"

    def _tuning(self, model: BoundModel) -> str | bool:
        if self.tune is not None:
            return self.tune
        if not model.kind.overfits or model.not_a_likelihood:
            return False
        return "holdout" if can_hold_out(model) else "evidence"

    def _linearizes(self, model: BoundModel) -> bool:
        return self._form(model) != "exact" if self.linearize is None else self.linearize


class _Approximation(NamedTuple):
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
class _ModeSearch:
    """Finds the centre, and the Gaussian there. `steps` and `batch_size` are the optimiser's."""

    run: Run
    steps: int | None
    batch_size: int | None

    def exact(self, density: Density) -> _Approximation:
        """The Hessian at the best of three modes, with point sites held."""
        held, before = density, 0
        if is_pretrained(density.model):
            z = given_mode(density)
            held, centre = density.holding(density.points(z)), _Centre(z[: density.n_latent])
        else:
            if density.model.points:
                points, before = fit_points(density, self.run)
                held = density.holding(points)
            centre = self._mode(held, 3)
        gaussian, value = at_mode(held, centre.z)
        problems = []
        if not (gap := divergence(held, gaussian)) < 1 + len(centre.z) / 20:
            problems.append(
                f"The posterior is far from Gaussian (a divergence of at least {gap:.1f} nats), so "
                "the spreads may be wrong. Use method='nuts' or 'flow'."
            )
        density.kernels.update(held.kernels)
        info = {"gradient_evaluations": before + centre.evaluations}
        return _Approximation(gaussian, value, dict(held.fixed), centre.losses, info, problems)

    def gauss_newton(
        self, plain: Density, form: str, tune: str | bool, linearized: bool
    ) -> _Approximation:
        """A net is tuned as it trains, or afterwards if it was trained already."""
        model = plain.model
        density, shift = ScaledPrior(model, plain.compile, kernels=plain.kernels), 0.0
        if is_pretrained(model):
            centre = _Centre(given_mode(density))
        elif own_guide(model) is not None:
            centre = self._guide_mean(plain)
        elif tune:
            trainer = Trainer(plain, form, self.run, self.steps, self.batch_size)
            z = trainer.by_evidence() if tune == "evidence" else trainer.by_holdout()
            density, centre = trainer.density, _Centre(z, trainer.losses, trainer.evaluations)
        else:
            centre = self._mode(density, 1)
        evidence = evidence_at(density, centre.z, form)
        if tune and is_pretrained(model):
            factor, shift = evidence.best()
            density.factor.fill_(factor)
            if model.target.classes and linearized:
                strengthen_prior(evidence)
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
        return _Approximation(
            gaussian, value, density.points(centre.z), centre.losses, info, problems
        )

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
            for name, draws in fitted.samples.items()
        }
        z = density.layout.join(means | fitted.points, density.model.dtype)
        return _Centre(z, fitted.losses, fitted.info["gradient_evaluations"])


def _log_units(model: BoundModel) -> float:
    """How much higher the rows' log density is on the model's scale than in the target's units."""
    weights = model.batch.weights
    rows = model.batch.n_rows if weights is None else float(weights.sum())
    return rows * sum(map(math.log, model.target.scale))
