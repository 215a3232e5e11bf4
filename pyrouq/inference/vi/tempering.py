"""A net's ELBO often prefers to ignore the data: tempering the KL term, and a check against MAP."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from pyrouq.compiler import Density
from pyrouq.data.batch import Batch
from pyrouq.inference.holdout import (
    Holdout,
    Trial,
    as_draws,
    best,
    clearly_better,
    first_good,
    row_scores,
)
from pyrouq.inference.pilot import Pilot
from pyrouq.inference.vi.guide import Initialization
from pyrouq.inference.vi.training import Problem, Schedule, Trained
from pyrouq.protocols import BoundModel, Draw

_TEMPERATURES = (1.0, 0.7, 0.4, 0.15, 0.04, 0.01)
_PILOTED_TEMPERATURES = (1.0, 0.4, 0.15, 0.05)
_TRIAL_STEPS, _DRAWS = 3000, 100
# In nats a row. Too cold a guide fails on rare rows, which a few held-out ones may not include,
# so a small gain does not justify it.
_MARGIN = 0.05
_FAR_BEHIND = 0.25
# Tempered guides put a rare row many sds out. So the untempered one stays in their mixture, for its
# tails: with this share, or less if it would add more than this much to the variance.
_DEFENSIVE_SHARE, _ADDED_VARIANCE = 0.03, 0.15
_NOISE_ROWS, _SIMULATIONS, _SPREAD_DRAWS, _THIN = 300, 3, 40, 4


def choose_temperature(
    problem: Problem, schedule: Schedule, holdout: Holdout, baseline: Tensor
) -> tuple[float, int]:
    """The warmest that no colder one clearly beats on held-out rows, and the steps that it took.

    `baseline` has the MAP fit's scores on those rows. The search goes on while it is ahead.
    """
    short = replace(schedule, steps=min(schedule.steps or _TRIAL_STEPS, _TRIAL_STEPS))

    def trial(temperature: float) -> Trial[tuple[float, int]]:
        trained = problem.train(replace(short, temperature=temperature))
        scores = row_scores(problem.elbo.model, problem.draws(trained.z, _DRAWS), holdout.rows)
        return Trial((temperature, trained.steps), scores)

    def stop(trials: Sequence[Trial[tuple[float, int]]]) -> bool:
        leader = best(trials)
        return leader is not trials[-1] and not clearly_better(baseline, leader.scores)

    trials = holdout.search(_TEMPERATURES, trial, stop)
    return first_good(trials, _MARGIN).result[0], sum(one.result[1] for one in trials)


class Matched(NamedTuple):
    """A temperature, a fit at it, and the steps that the search took in all.

    `untempered` is the fit at 1, and its share of the mixture. It is None at a temperature of 1.
    """

    temperature: float
    fit: Trained
    steps: int
    untempered: tuple[Trained, float] | None = None


def match_pilot(problem: Problem, schedule: Schedule, pilot: Pilot, wider: float) -> Matched:
    """The warmest at which the guide's noise, or its whole spread, is `wider` times the pilot's.

    Too warm a guide takes signal for noise, and too cold a one noise for signal. The fit is carried
    on from the colder side, since units that a warmer one has pruned do not grow back.
    """
    wanted = _log_spreads(pilot.model, pilot.draws(_THIN)) + math.log(wider)
    fits, excess = [], []
    for temperature in _PILOTED_TEMPERATURES:
        fits.append(problem.train(replace(schedule, temperature=temperature)))
        found = _log_spreads(problem.elbo.model, problem.draws(fits[-1].z, _SPREAD_DRAWS))
        excess.append(float((found - wanted).min()))
        if not excess[-1] > 0:
            break
    fit, steps = fits[-1], sum(one.steps for one in fits)
    if len(fits) > 1 and excess[-1] < 0:
        warmer = _PILOTED_TEMPERATURES[len(fits) - 2]
        temperature *= (warmer / temperature) ** (excess[-1] / (excess[-1] - excess[-2]))
        temperature = round(temperature, 2)
        short = replace(schedule, temperature=temperature, steps=-(-fit.steps // 4), warmup=0)
        fit = replace(problem, first=fit.z).train(short)
        steps += fit.steps
    if temperature == 1:
        return Matched(temperature, fits[0], steps)
    share = min(_DEFENSIVE_SHARE, _ADDED_VARIANCE / (wider * math.exp(excess[0])) ** 2)
    return Matched(temperature, fit, steps, (fits[0], share))


def _log_spreads(model: BoundModel, draws: Draw) -> Tensor:
    """The entropy of y on the training rows, given a draw and over them all.

    For any head, each is a log sd plus a constant.
    """
    rows = model.batch.take(slice(None, None, -(-model.batch.n_rows // _NOISE_ROWS)))
    weights = torch.ones(rows.n_rows) if rows.weights is None else rows.weights
    with torch.no_grad():
        component = model.predictive(model.outputs, draws, rows)
        y = component.sample()
        own, each = component.log_prob(y), torch.arange(rows.n_rows)
        # What knowing the draw says about y varies little, so a few values of y a row measure it.
        told = torch.stack(
            [
                own[which, each] - component.log_prob(y[which, each]).logsumexp(0)
                for which in torch.randint(len(y), (_SIMULATIONS, rows.n_rows))
            ]
        )
    terms = -own, told + math.log(len(y))
    parts = torch.stack([one.nan_to_num(0.0, 0.0, 0.0).mean(0) for one in terms])
    return ((parts * weights).sum(1) / weights.sum()).cumsum(0)


def behind_map(problem: Problem, z: Tensor, held_out: Batch, baseline: Tensor) -> list[str]:
    """A problem, if the guide does worse on rows that it saw than a MAP fit that did not."""
    own = row_scores(problem.elbo.model, problem.draws(z, _DRAWS), held_out)
    if not clearly_better(baseline - _FAR_BEHIND, own):
        return []
    gap = float((baseline - own).mean())
    return [
        f"The fit is well behind a MAP fit, by {gap:.1f} nats a row: the guide has fallen "
        "towards the prior, and takes signal for noise. Lower SVI(temperature=...), or use "
        "BNN(stochastic='last'), 'laplace' or 'mclmc'."
    ]


def map_scores(density: Density, init: Initialization, held_out: Batch) -> Tensor:
    """The held-out scores of the MAP fit that the guide begins at."""
    z = torch.cat([init.start.centres[0], *(v.flatten() for v in init.points.values())])
    return row_scores(density.model, as_draws(density, z[None]), held_out)
