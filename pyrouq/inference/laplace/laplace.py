"""The Laplace approximation: its settings, its centre, and the curvature there."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributions import biject_to

from pyrouq.compiler import Density, compile_gradient
from pyrouq.core.settings import require_counts, require_one_of
from pyrouq.core.vectorize import map_draws
from pyrouq.data.batch import Batch
from pyrouq.errors import InputError, UnsupportedError, notice
from pyrouq.inference.conditional import Conditional, separates
from pyrouq.inference.guides.family import JointGuide, Sample
from pyrouq.inference.holdout import LEAST_ROWS, can_hold_out
from pyrouq.inference.laplace.curvature import at_mode
from pyrouq.inference.laplace.evidence import ScaledPrior
from pyrouq.inference.laplace.gaussian import Gaussian
from pyrouq.inference.laplace.linearized import Linearized, LinearizedMixture
from pyrouq.inference.laplace.training import Trainer, evidence_at, strengthen_prior
from pyrouq.inference.mcmc.sampler import fit_points
from pyrouq.inference.method import (
    Method,
    Pushforward,
    Run,
    draw_count,
    with_draws,
)
from pyrouq.inference.nets import given_mode, has_default_prior, noise_direction
from pyrouq.inference.optimize import find_modes, minimise
from pyrouq.inference.pilot import Pilot, learns_scales, pilot_info, pilot_of, with_pilot
from pyrouq.inference.restarts import mixed, one_of, packed, unpacked
from pyrouq.inference.vi import SVI
from pyrouq.protocols import BoundModel, Outputs, Posterior
from pyrouq.protocols.abilities import (
    UserProgram,
    has_curves,
    has_kinks,
    is_pretrained,
    layers_of,
    own_guide,
)

MAX_DENSE = 10_000
"""Latent values in a dense covariance: 0.8 GB a copy in float64, and about 3 GB at the peak."""
_DENSE_BY_DEFAULT = 3_000
_MODES, _CENTRING_DRAWS = 5, 128


@dataclass(frozen=True)
class Laplace(Method, stored_as="inference.Laplace"):
    """A Gaussian at the mode in unconstrained space, with the curvature there (MacKay 1992).

    Which weights of a net it covers is the model's choice: ``BNN(stochastic="last")``, or names. A
    net with ``pretrained=True`` is not trained, and keeps its outputs as the mean of the draws'.
    The log marginal likelihood is in ``fit.info``.

    A small net has many modes, and none for its prior's scales or its noise. With a `pilot`,
    those come from short chains, and the Gaussians at five modes are mixed.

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
        How to scale the precision of a net's normal priors: by "evidence", the marginal likelihood,
        by "holdout", or False. By default a prior that you gave is left as it is. Ours is scaled by
        evidence for a pretrained net, and by hold-out for a net that has no pilot. Unless it is
        False, the noise is corrected for what the weights absorbed, so the centre is only near the
        mode.
    steps, batch_size
        Of the search for the mode.
    draws
        How many to keep: 1,000, or fewer for very many weights.
    pilot
        By default, for a small net, unless `tune`, `steps` or ``linearize=False`` is given.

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
    pilot: bool | None = None

    name = "laplace"
    resumes = True

    def __post_init__(self) -> None:
        require_one_of(self, "curvature", [None, "exact", "full", "kronecker", "diagonal"])
        require_one_of(self, "linearize", [None, True, False])
        require_one_of(self, "tune", [None, "evidence", "holdout", False])
        require_counts(self, "steps", "batch_size", "draws")
        require_one_of(self, "pilot", [None, True, False])
        if self.pilot and self.tune is not None:
            raise InputError("Laplace takes pilot=True or tune=, and not both.")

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

    def prepare(self, model: BoundModel, run: Run) -> BoundModel:
        model = super().prepare(model, run)
        untouched = self.tune is None and self.steps is None and self.linearize is not False
        net = _flexible(model) and self._form(model) != "exact"
        if not (untouched and (net or learns_scales(model)) if self.pilot is None else self.pilot):
            return model
        self.check(model)
        return with_pilot(model, run, self.pilot)

    def run(self, density: Density, run: Run) -> Posterior:
        model, form = density.model, self._form(density.model)
        linearized = form != "exact" if self.linearize is None else self.linearize
        search = _ModeSearch(run, self.steps, self.batch_size)
        if form == "exact":
            found = [search.exact(density)]
        elif (pilot := pilot_of(run)) and _flexible(model) and separates(model):
            found = search.piloted(density, form, pilot)
        else:
            found = [search.gauss_newton(density, form, self._tuning(model), linearized)]
        first = found[0]
        info = first.info | {"curvature": form, "linearized": linearized} | pilot_info(run)
        if not model.not_a_likelihood:
            evidence = float(np.mean([one.log_evidence for one in found]))
            info["log_marginal_likelihood"] = evidence - _log_units(model)
        posterior = Posterior(
            "approximation",
            {},
            points=first.points,
            arrays=packed([one.gaussian.arrays() for one in found]),
            losses=first.losses,
            info=info,
            problems=tuple(first.problems),
        )
        count = draw_count(self.draws, len(first.gaussian.mode))
        return with_draws(posterior, self.pushforward(model, posterior).sample(count))

    def outputs(self, model: BoundModel, posterior: Posterior) -> Outputs | None:
        if not posterior.info["linearized"]:
            return None
        density, gaussians = Density(model).holding(posterior.points), _gaussians(posterior)
        if len(gaussians) > 1:
            return LinearizedMixture(density, gaussians)
        return Linearized(density, gaussians[0].mode)

    def pushforward(self, model: BoundModel, posterior: Posterior) -> Pushforward:
        density, gaussians = Density(model).holding(posterior.points), _gaussians(posterior)
        exact, mode = posterior.info["curvature"] == "exact", gaussians[0].mode
        constrain = density.constrain if exact else Linearized(density, mode).constrain

        def of(gaussian: Gaussian) -> Pushforward:
            return Pushforward(len(mode), lambda noise: constrain(gaussian.push(noise)))

        return mixed([of(gaussian) for gaussian in gaussians])

    def importance_sample(
        self, model: BoundModel, posterior: Posterior, count: int
    ) -> tuple[dict[str, Tensor], Tensor] | None:
        gaussian, *others = _gaussians(posterior)
        if others:
            return None
        density = Density(model).holding(posterior.points)
        noise = torch.randn(count, len(gaussian.mode), dtype=gaussian.mode.dtype)
        z = gaussian.push(noise)
        with torch.no_grad():
            return density.constrain(z), map_draws(density.log_prob, z) - gaussian.log_prob(noise)

    def fitted_guide(self, model: BoundModel, posterior: Posterior) -> Callable[[Batch], Any]:
        gaussians = _gaussians(posterior)

        def sample(_: Batch) -> Sample:
            gaussian = one_of(gaussians)
            noise = torch.randn_like(gaussian.mode)
            return Sample(gaussian.push(noise[None])[0], gaussian.log_prob(noise).to(noise))

        # On observed rows, since it would take a missing y for one more latent site.
        return JointGuide(lambda _: model.program(model.example), sample)

    def _form(self, model: BoundModel) -> str:
        unsuited = model.not_a_likelihood or _flexible(model) or has_kinks(model)
        usual = None if unsuited else model.kind.laplace_curvature
        if form := self.curvature or usual:
            return form
        size = sum(math.prod(site.shape) for site in model.sites.values())
        if any(layer.weight in model.sites for layer in layers_of(model)):
            return "full" if size <= _DENSE_BY_DEFAULT else "kronecker"
        return "full" if size <= MAX_DENSE else "diagonal"

    def _tuning(self, model: BoundModel) -> str | bool:
        """As `tune`, or "noise" where that alone is corrected."""
        if self.tune is not None:
            return self.tune
        if not _flexible(model) or model.not_a_likelihood:
            return False
        if not (has_default_prior(model) and model.kind.overfits):
            return "noise"
        return "holdout" if can_hold_out(model) else "evidence"


def _flexible(model: BoundModel) -> bool:
    """A net, or a linear model that can pass through all its rows, and so lose all its noise."""
    if model.kind.overfits or not layers_of(model) or model.stream:
        return model.kind.overfits
    weights = sum(math.prod(site.shape) for site in model.sites.values())
    return weights >= model.batch.n_rows and noise_direction(model) is not None


def _gaussians(posterior: Posterior) -> list[Gaussian]:
    return [Gaussian.from_arrays(arrays) for arrays in unpacked(posterior.arrays)]


class _Approximation(NamedTuple):
    """`log_density` is at the Gaussian's centre."""

    gaussian: Gaussian
    log_density: float
    points: dict[str, Tensor]
    losses: np.ndarray | None
    info: dict[str, Any]
    problems: list[str]

    @property
    def log_evidence(self) -> float:
        peak = self.gaussian.log_prob(torch.zeros_like(self.gaussian.mode))
        return self.log_density - float(peak)


def _recentred(gaussian: Gaussian, density: Density) -> tuple[Gaussian, int]:
    """Moved to where its ELBO is greatest, and the gradients it took.

    Around the mode of a skewed posterior, half of the draws fall down its steep side.
    """
    half = torch.randn(_CENTRING_DRAWS // 2, len(gaussian.mode), dtype=torch.float64)
    shifts = gaussian.push(torch.cat([half, -half])) - gaussian.mode
    gradient = compile_gradient(density, 100 * _CENTRING_DRAWS)
    at = gradient.bind((gaussian.mode + shifts).to(density.model.dtype))

    def loss(centre: np.ndarray) -> tuple[float, np.ndarray]:
        at.z.copy_(torch.from_numpy(centre) + shifts)
        at.evaluate()
        return -at.value.mean().item(), -at.grad.mean(0).double().numpy()

    best = minimise(loss, gaussian.mode.double().numpy(), 200)
    centre = torch.from_numpy(best.x).to(gaussian.mode)
    return replace(gaussian, mode=centre), best.nfev * _CENTRING_DRAWS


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
        if has_curves(held.model):
            gaussian, more = _recentred(gaussian, held)
            before += more
        density.kernels.update(held.kernels)
        info = {"gradient_evaluations": before + centre.evaluations}
        return _Approximation(gaussian, value, dict(held.fixed), centre.losses, info, [])

    def piloted(self, plain: Density, form: str, pilot: Pilot) -> list[_Approximation]:
        """A Gaussian at each of several modes. Point sites are one set, and so allow one mode."""
        count = 1 if plain.model.points or not plain.model.kind.overfits else _MODES
        objective = Conditional.of(plain, pilot)
        modes = objective.modes(count, self.run, self.batch_size, self.steps)
        objective.mention_weight()
        density, found = ScaledPrior(plain.model, plain.compile), []
        evaluations = modes.evaluations + pilot.evaluations
        info = {"gradient_evaluations": evaluations, "modes": count, "prior_precision_factor": 1.0}
        info["likelihood_weight"] = float(objective.weight)
        for z in modes.z:
            evidence = evidence_at(density, z, form)
            gaussian = evidence.gaussian()
            value, losses = evidence.log_density(gaussian.mode), modes.losses.mean(1)
            found.append(_Approximation(gaussian, value, density.points(z), losses, info, []))
        return found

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
            ways = {"evidence": trainer.by_evidence, "holdout": trainer.by_holdout}
            z = ways.get(str(tune), trainer.as_given)()
            density, centre = trainer.density, _Centre(z, trainer.losses, trainer.evaluations)
        else:
            centre = self._mode(density, 1)
        evidence = evidence_at(density, centre.z, form)
        rescaled = bool(tune) and tune != "noise"
        if tune and is_pretrained(model):
            factor, shift = evidence.best(rescale=rescaled)
            density.factor.fill_(factor)
            if model.target.classes and linearized and rescaled:
                strengthen_prior(evidence)
        info: dict[str, Any] = {"gradient_evaluations": centre.evaluations}
        if tune:
            info["prior_precision_factor"] = factor = float(density.factor)
        if rescaled:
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
