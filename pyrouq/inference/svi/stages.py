"""The stages of an SVI fit: a beginning, for a net a temperature, training, and the draws."""

import math
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from pyrouq.density import Density
from pyrouq.density.elbo import Elbo
from pyrouq.errors import notice
from pyrouq.inference.guides.family import Start
from pyrouq.inference.guides.layerwise import Flipout, LocalReparameterization
from pyrouq.inference.heldout import can_hold_out, hold_out, reweighable, reweighed
from pyrouq.inference.method import Run
from pyrouq.inference.noise import balanced_normal, draw_count
from pyrouq.inference.optimize import default_batch_size
from pyrouq.inference.pretrained import is_net
from pyrouq.inference.svi import tempering
from pyrouq.inference.svi.checks import doubts
from pyrouq.inference.svi.choice import GuideChoice, start_arrays
from pyrouq.inference.svi.problem import Problem
from pyrouq.inference.svi.start import Beginning, begin, begin_at_meanfield, begin_net
from pyrouq.inference.svi.training import Schedule, Trained
from pyrouq.protocols import BoundModel, Posterior

if TYPE_CHECKING:
    from pyrouq.inference.svi.method import SVI

ESTIMATORS = {"plain": nullcontext, "local": LocalReparameterization, "flipout": Flipout}
_NET_BATCH, _REFINING_RATE = 128, 0.002


@dataclass(frozen=True)
class Stages:
    settings: "SVI"
    model: BoundModel
    run: Run

    def posterior(self, density: Density) -> Posterior:
        family = self._choice.family
        richer = family and family.n_centres == 1 and family.name != "meanfield"
        return self._refine(density) if richer and is_net(self.model) else self._fit(density)

    @property
    def _choice(self) -> GuideChoice:
        return GuideChoice(self.model, self.settings.guide)

    @property
    def _estimator(self) -> str:
        return self.settings.estimator or self._choice.estimator

    def _with(self, **settings: Any) -> "Stages":
        return replace(self, settings=replace(self.settings, **settings))

    def _fit(self, density: Density) -> Posterior:
        model, family, run = self.model, self._choice.family, self.run
        net = is_net(model)
        rows = model.batch.n_rows
        batch_size = self.settings.batch_size or (_NET_BATCH if net else default_batch_size(rows))
        schedule = self._schedule()
        # A net is judged against a MAP fit on rows that the MAP fit has not seen.
        smooth = not any(site.discrete for site in model.sites.values())
        if judged := net and smooth and can_hold_out(model):
            density = reweighable(density)
            hidden, held_out = hold_out(model := density.model)
        beginning = None
        with reweighed(model, hidden) if judged else nullcontext():
            if net and (family or judged):
                beginning = begin_net(density, family.n_centres if family else 1, run)
            elif family:
                beginning = begin(density, run, batch_size)
        problem = self._problem(density, beginning if family else None, schedule, batch_size)
        steps = 0
        if judged:
            assert beginning is not None
            rival = tempering.map_scores(density, beginning, held_out)
            if family and self.settings.temperature is None:
                found = tempering.choose_temperature(problem, schedule, hidden, held_out, rival)
                schedule, steps = replace(schedule, temperature=found[0]), found[1]
                notice(
                    f"SVI weights the KL term by {found[0]:g}, chosen on held-out rows. Pass "
                    "uq.SVI(temperature=1) for the plain ELBO."
                )
        trained = problem.train(schedule)
        problems = doubts(trained, family, beginning)
        if judged:
            problems += tempering.behind_map(problem, trained.z, held_out, rival)
        before = steps * schedule.particles + (beginning.evaluations if beginning else 0)
        info = self._info(schedule, trained, before)
        start = beginning.start if family and beginning else None
        return replace(self._posterior(problem, trained, start), info=info, problems=(*problems,))

    def _refine(self, density: Density) -> Posterior:
        """On a net, a richer guide sets out from a mean-field fit, whose gradients are quieter."""
        first = self._with(guide="meanfield", draws=2)._fit(density)
        beginning = begin_at_meanfield(first)
        rate = self.settings.learning_rate or _REFINING_RATE
        gentle = self._with(temperature=first.info["temperature"], learning_rate=rate, warmup=0)
        schedule = gentle._schedule()
        problem = self._problem(
            density, beginning, schedule, self.settings.batch_size or _NET_BATCH
        )
        trained = problem.train(schedule)
        info = self._info(schedule, trained, beginning.evaluations)
        problems = tuple(dict.fromkeys([*first.problems, *doubts(trained, None, None)]))
        return replace(
            self._posterior(problem, trained, beginning.start), info=info, problems=problems
        )

    def _info(self, schedule: Schedule, trained: Trained, evaluations: int) -> dict[str, Any]:
        return {
            "gradient_evaluations": evaluations + trained.steps * schedule.particles,
            "method": "flow" if self.settings.guide == "flow" else self.settings.name,
            "guide": self._choice.name,
            "estimator": self._estimator,
            "temperature": schedule.temperature,
            "steps": trained.steps,
            "elbo": -float(np.nanmean(trained.losses[-4:])),
        }

    def _schedule(self) -> Schedule:
        model, net = self.model, is_net(self.model)
        plain = model.identifiable and model.guide() is None
        return Schedule(
            self.settings.steps,
            limit=max(30_000, 3 * self.settings.warmup),
            rate=self.settings.learning_rate or (0.05 if plain else 0.01),
            tolerance=0.01 if plain else (0.03 if net else 0.01) * max(model.batch.n_rows, 1),
            window=50 if plain else 150,
            particles=self.settings.particles or (4 if plain else 1),
            warmup=self.settings.warmup,
            temperature=self.settings.temperature or 1.0,
        )

    def _problem(
        self,
        density: Density,
        beginning: Beginning | None,
        schedule: Schedule,
        batch_size: int | None,
    ) -> Problem:
        model = density.model
        guided = GuideChoice(model, self.settings.guide).guided(
            beginning.start if beginning else None
        )
        around: Any = ESTIMATORS[self._estimator]
        elbo = Elbo(model, density.compile, kernels=density.kernels, guided=guided, around=around)
        elbo.check()
        first = elbo.parameters.initial() | (beginning.points if beginning else {})
        gradient = elbo.compiled((schedule.steps or 3000) * schedule.particles, batch_size)
        return Problem(elbo, gradient, elbo.layout.join(first, model.dtype), self.run)

    def _posterior(self, problem: Problem, trained: Trained, start: Start | None) -> Posterior:
        model, points = problem.elbo.model, problem.points(trained.z)
        values = problem.elbo.layout.split(trained.z)
        arrays = {name: value for name, value in values.items() if name not in points}
        if start is not None:
            arrays |= start_arrays(start)
        posterior = Posterior("approximation", {}, None, points, {}, arrays, trained.losses)
        count = draw_count(
            self.settings.draws, sum(math.prod(s.shape) for s in model.sites.values())
        )
        if push := self._choice.pushforward(posterior):
            draws = push.draw(balanced_normal(count, push.size))
        else:
            draws = problem.elbo.sample(values, count)
        return replace(posterior, draws={name: value[None] for name, value in draws.items()})
