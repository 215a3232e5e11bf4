"""Stochastic variational inference: its settings, and the stages of a fit."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from torch import Tensor

from pyrouq.compiler import Density
from pyrouq.core.settings import require_counts, require_one_of, require_positive
from pyrouq.data.batch import Batch
from pyrouq.errors import InputError, UnsupportedError, notice
from pyrouq.inference import guides
from pyrouq.inference.guides.family import Family, Start
from pyrouq.inference.guides.layerwise import Layerwise
from pyrouq.inference.guides.meanfield import Flipout, LocalReparameterization
from pyrouq.inference.holdout import Holdout, can_hold_out, reweightable
from pyrouq.inference.method import Method, Pushforward, Run, draw_count, with_draws
from pyrouq.inference.nets import has_default_prior
from pyrouq.inference.optimize import default_batch_size
from pyrouq.inference.pilot import Pilot, learns_scales, pilot_info, pilot_of, with_pilot
from pyrouq.inference.restarts import packed
from pyrouq.inference.vi import tempering
from pyrouq.inference.vi.elbo import Elbo
from pyrouq.inference.vi.guide import (
    GuideChoice,
    GuideSetting,
    Initialization,
    init_at_meanfield,
    init_at_modes,
    init_net,
    init_restarts,
    start_arrays,
)
from pyrouq.inference.vi.training import Problem, Schedule, Trained
from pyrouq.protocols import BoundModel, Posterior
from pyrouq.protocols.abilities import is_continuous, layers_of

ESTIMATORS = {"plain": nullcontext, "local": LocalReparameterization, "flipout": Flipout}
_NET_BATCH, _REFINING_RATE = 128, 0.002
_RESTARTS, _RESTART_STEPS = 4, 2000
# How much more noise than the pilot's a guide may have. Tempering narrows a mean-field guide's
# weights in every direction, and a layerwise one's only where the data bear on them.
_MEANFIELD_WIDER, _LAYERWISE_WIDER = 1.15, 1.05


@dataclass(frozen=True)
class SVI(Method, stored_as="inference.SVI"):
    """Stochastic variational inference (Hoffman et al. 2013): the guide nearest the posterior.

    It maximises E log p(y | z) − temperature × KL(q ‖ prior), and trains point sites with it.

    With a `pilot`, a net takes its prior's scales from short chains, and a mean-field guide or a
    flow is fitted four times from separate starts, and mixed. The "flow" of an MLP then follows its
    layers: each one's weights are Gaussian given those below.

    Parameters
    ----------
    guide
        "meanfield", "lowrank", "fullrank", "mixture", "flow", one of `uq.guides`, or a function
        from the model to any Pyro guide, such as `AutoNormal`. By default, the model's own guide
        where it has one, and otherwise "meanfield".
    steps
        By default, until the loss stops falling.
    batch_size, learning_rate, particles
        Rows in a step, Adam's rate, and draws from the guide in a step.
    temperature
        1 is the ELBO, and the default for all but a `uq.BNN` with our prior and one of our guides.
        There the ELBO often prefers to ignore the data, so it is tuned, and is in ``fit.info``.
    warmup
        The steps over which the weight of the KL term rises from 0.
    estimator
        For a net with a mean-field guide: "local" reparameterisation or "flipout" in place of
        "plain" draws of the weights. By default "local" for a net of linear layers on flat rows.
    draws
        How many to keep from the fitted guide: 1,000, or fewer for very many weights.
    pilot
        By default, for a small net with one of our guides, unless `steps` is given.

    Examples
    --------
    >>> import pyro, pyro.distributions as dist, pyrouq as uq
    >>> def model():
    ...     pyro.sample("level", dist.Normal(3.0, 2.0))
    >>> fit = uq.fit(model, method=uq.SVI(steps=90), seed=0)
    >>> round(fit.posterior["level"].mean().item()), round(fit.posterior["level"].std().item())
    (3, 2)
    """

    guide: GuideSetting = None
    steps: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    particles: int | None = None
    temperature: float | None = None
    warmup: int = 0
    estimator: Literal["plain", "local", "flipout"] | None = None
    draws: int | None = None
    pilot: bool | None = None

    name = "svi"
    resumes = True
    least_streamed_steps = 3000

    def __post_init__(self) -> None:
        if isinstance(self.guide, type) and issubclass(self.guide, Family):
            object.__setattr__(self, "guide", self.guide())
        if not callable(self.guide):
            require_one_of(self, "guide", [None, *guides.NAMED])
        require_counts(self, "steps", "batch_size", "particles", "draws")
        require_counts(self, "warmup", least=0)
        require_positive(self, "learning_rate", "temperature")
        require_one_of(self, "pilot", [None, True, False])
        require_one_of(self, "estimator", [None, *ESTIMATORS])
        if self.steps is not None and self.warmup > self.steps // 2:
            raise InputError(f"SVI(warmup={self.warmup}) must be at most half of steps.")

    @property
    def oracle(self) -> str:
        return "meanfield" if self.guide in (None, "meanfield", guides.MeanField()) else "posterior"

    def check(self, model: BoundModel) -> None:
        family = GuideChoice(model, self.guide).family
        if family is not None:
            super().check(model)
            if not model.sites:
                raise UnsupportedError(
                    "The model has no latent site for a guide. Give its parameters priors with "
                    "pyro.sample, or use method='map'."
                )
            family.require_room(Density(model).n_latent)
        layered = family == guides.MeanField() and any(layer.weight for layer in layers_of(model))
        if self.estimator not in (None, "plain") and not layered:
            raise UnsupportedError(
                f"estimator={self.estimator!r} needs guide='meanfield' and a uq.BNN with linear or "
                "convolutional layers whose weights are latent sites. Use estimator='plain'."
            )

    def prepare(self, model: BoundModel, run: Run) -> BoundModel:
        model = super().prepare(model, run)
        net = model.kind.overfits and GuideChoice(model, self.guide).family
        usual = self.steps is None and (net or learns_scales(model))
        if not (usual if self.pilot is None else self.pilot):
            return model
        self.check(model)
        rough = self.pilot is None and GuideChoice(model, self.guide).family == guides.MeanField()
        return with_pilot(model, run, self.pilot, rough)

    def run(self, density: Density, run: Run) -> Posterior:
        defaults = density.model.kind.svi_settings.items()
        settings = replace(self, **{k: v for k, v in defaults if getattr(self, k) is None})
        return _Stages(settings, density.model, run).posterior(density)

    def fitted_guide(self, model: BoundModel, posterior: Posterior) -> Callable[[Batch], Any]:
        return GuideChoice.of(model, self.guide, posterior).fitted(posterior)

    def importance_sample(
        self, model: BoundModel, posterior: Posterior, count: int
    ) -> tuple[dict[str, Tensor], Tensor] | None:
        return GuideChoice.of(model, self.guide, posterior).importance_sample(posterior, count)

    def pushforward(self, model: BoundModel, posterior: Posterior) -> Pushforward | None:
        return GuideChoice.of(model, self.guide, posterior).pushforward(posterior)


@dataclass(frozen=True)
class _Stages:
    """One fit: initialisation, for a net a temperature, training, and the draws."""

    settings: SVI
    model: BoundModel
    run: Run

    def posterior(self, density: Density) -> Posterior:
        family, pilot = self._choice.family, pilot_of(self.run)
        net = self.model.kind.overfits
        if pilot and net and self.model.independent_rows and not self.model.points:
            if self.settings.guide == "flow" and Layerwise.suits(self.model):
                flow = self._with(guide=Layerwise(self.model))
                return flow._restarted(density, pilot, _LAYERWISE_WIDER)
            if family == guides.MeanField():
                return self._restarted(density, pilot, _MEANFIELD_WIDER)
        richer = family and family.n_centres == 1 and family.name != "meanfield"
        return self._refine(density) if richer and net else self._fit(density)

    @property
    def _choice(self) -> GuideChoice:
        return GuideChoice(self.model, self.settings.guide)

    @property
    def _estimator(self) -> str:
        return self.settings.estimator or self._choice.estimator

    @property
    def _may_temper(self) -> bool:
        return self.settings.temperature is None and has_default_prior(self.model)

    def _with(self, **settings: Any) -> "_Stages":
        return replace(self, settings=replace(self.settings, **settings))

    def _fit(self, density: Density) -> Posterior:
        model, family, run = self.model, self._choice.family, self.run
        net = model.kind.overfits
        rows = model.batch.n_rows
        batch_size = self.settings.batch_size or (_NET_BATCH if net else default_batch_size(rows))
        schedule = self._schedule()
        # A net is judged against a MAP fit on rows that the MAP fit has not seen.
        holdout = None
        if net and is_continuous(model) and can_hold_out(model):
            density = reweightable(density)
            holdout = Holdout.split(density.model)
        init = None
        with holdout.hidden() if holdout else nullcontext():
            if net and (family or holdout):
                init = init_net(density, family.n_centres if family else 1, run)
            elif family:
                init = init_at_modes(density, run, batch_size)
        problem = self._problem(density, init if family else None, schedule, batch_size)
        steps = 0
        if holdout and init:
            baseline = tempering.map_scores(density, init, holdout.rows)
            if family and self._may_temper:
                weight, steps = tempering.choose_temperature(problem, schedule, holdout, baseline)
                schedule = replace(schedule, temperature=weight)
                _mention_temperature(weight, "on held-out rows")
        trained = problem.train(schedule)
        problems = _problems(trained, family, init)
        if holdout:
            problems += tempering.behind_map(problem, trained.z, holdout.rows, baseline)
        before = steps * schedule.particles + (init.evaluations if init else 0)
        info = self._info(schedule, trained, before)
        start = init.start if family and init else None
        return self._posterior(problem, [trained], start, info, problems)

    def _restarted(self, density: Density, pilot: Pilot, wider: float) -> Posterior:
        """A small net's guide, from several starts. They share one compiled ELBO."""
        family: Any = self._choice.family
        init = init_restarts(density, pilot, _RESTARTS, self.run)
        length = self.settings.steps or max(_RESTART_STEPS, 2 * self.settings.warmup)
        schedule = replace(self._schedule(), steps=length)
        problem = self._problem(density, init, schedule, self.settings.batch_size or _NET_BATCH)
        if self._may_temper:
            matched = tempering.match_pilot(problem, schedule, pilot, wider)
        else:
            matched = tempering.Matched(schedule.temperature, problem.train(schedule), length)
        schedule = replace(schedule, temperature=matched.temperature)
        fits, layout = [], problem.elbo.layout
        for centre in init.start.centres[1:]:
            values = layout.split(problem.first) | family.centred_at(centre, init.start)
            moved = replace(problem, first=layout.join(values, self.model.dtype))
            fits.append(moved.train(schedule))
        first, steps = fits[0], matched.steps + length * (len(fits) - 1)
        fits.append(matched.fit)
        before = steps * schedule.particles + init.evaluations + pilot.evaluations
        info = self._info(schedule, first, before) | {"restarts": len(fits)}
        if matched.untempered:
            _mention_temperature(
                matched.temperature, "so that its noise is that of short pilot chains"
            )
            untempered, share = matched.untempered
            info["shares"] = [(1 - share) / len(fits)] * len(fits) + [share]
            fits.append(untempered)
        # Whether they went on for long enough shows against the pilot, in the diagnosis.
        problems = _problems(replace(first, converged=True), None, None)
        return self._posterior(problem, fits, init.start, info, problems)

    def _refine(self, density: Density) -> Posterior:
        """On a net, a richer guide sets out from a mean-field fit, whose gradients are quieter."""
        first = self._with(guide="meanfield", draws=2)._fit(density)
        init = init_at_meanfield(first)
        rate = self.settings.learning_rate or _REFINING_RATE
        gentle = self._with(temperature=first.info["temperature"], learning_rate=rate, warmup=0)
        schedule = gentle._schedule()
        problem = self._problem(density, init, schedule, self.settings.batch_size or _NET_BATCH)
        trained = problem.train(schedule)
        info = self._info(schedule, trained, init.evaluations)
        problems = list(dict.fromkeys([*first.problems, *_problems(trained, None, None)]))
        return self._posterior(problem, [trained], init.start, info, problems)

    def _info(self, schedule: Schedule, trained: Trained, evaluations: int) -> dict[str, Any]:
        flow = self.settings.guide == "flow" or isinstance(self.settings.guide, Layerwise)
        return {
            "gradient_evaluations": evaluations + trained.steps * schedule.particles,
            "method": "flow" if flow else self.settings.name,
            "guide": self._choice.name,
            "estimator": self._estimator,
            "temperature": schedule.temperature,
            "learning_rate": schedule.rate,
            "particles": schedule.particles,
            "steps": trained.steps,
            "elbo": -float(np.nanmean(trained.losses[-4:])),
        } | pilot_info(self.run)

    def _schedule(self) -> Schedule:
        kind, rows = self.model.kind, max(self.model.batch.n_rows, 1)
        return Schedule(
            self.settings.steps,
            limit=max(30_000, 3 * self.settings.warmup),
            rate=self.settings.learning_rate or kind.svi_learning_rate,
            tolerance=kind.svi_tolerance + kind.svi_tolerance_per_row * rows,
            window=kind.svi_window,
            particles=self.settings.particles or kind.svi_particles,
            warmup=self.settings.warmup,
            temperature=self.settings.temperature or 1.0,
        )

    def _problem(
        self,
        density: Density,
        init: Initialization | None,
        schedule: Schedule,
        batch_size: int | None,
    ) -> Problem:
        model = density.model
        guided = GuideChoice(model, self.settings.guide).guided(init.start if init else None)
        around: Any = ESTIMATORS[self._estimator]
        elbo = Elbo(model, density.compile, kernels=density.kernels, guided=guided, around=around)
        elbo.check()
        first = elbo.parameters.initial() | (init.points if init else {})
        gradient = elbo.compiled((schedule.steps or 3000) * schedule.particles, batch_size)
        return Problem(elbo, gradient, elbo.layout.join(first, model.dtype), self.run)

    def _posterior(
        self,
        problem: Problem,
        fits: list[Trained],
        start: Start | None,
        info: dict[str, Any],
        problems: list[str],
    ) -> Posterior:
        model, points = problem.elbo.model, problem.points(fits[0].z)
        every = [problem.elbo.layout.split(trained.z) for trained in fits]
        arrays = packed([{k: v for k, v in one.items() if k not in points} for one in every])
        if start is not None:
            arrays |= start_arrays(start)
        posterior = Posterior(
            "approximation",
            {},
            points=points,
            arrays=arrays,
            losses=fits[0].losses,
            info=info,
            problems=(*problems,),
        )
        size = sum(math.prod(site.shape) for site in model.sites.values())
        count = draw_count(self.settings.draws, size)
        push = self._choice.pushforward(posterior)
        draws = push.sample(count) if push else problem.elbo.sample(every[0], count)
        return with_draws(posterior, draws)


def _mention_temperature(weight: float, how: str) -> None:
    notice(
        f"SVI weights the KL term by {weight:g}, chosen {how}. Pass uq.SVI(temperature=1) for the "
        "plain ELBO."
    )


def _problems(trained: Trained, family: Family | None, init: Initialization | None) -> list[str]:
    found = []
    if not trained.converged:
        found.append(
            f"The ELBO was not seen to level off in {trained.steps:,} steps. Raise SVI(steps=...)."
        )
    if trained.skipped > 0.01:
        found.append(
            f"The model gives no density to {trained.skipped:.0%} of the guide's draws. State the "
            "bound as the support of a site's prior, or use method='nuts'."
        )
    if family and init and init.modes > 1 and not family.multimodal:
        found.append(
            f"The posterior has at least {init.modes} modes, and a Gaussian guide covers one. "
            "Use guide='mixture' or 'flow', or order the sites that can swap places."
        )
    return found
