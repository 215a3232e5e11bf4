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
_WIDER, _NOISE_ROWS, _SIMULATIONS = 1.15, 300, 20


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
    """A temperature, the ever colder fits that bracket it, and the share that the first keeps."""

    temperature: float
    trials: list[Trained]
    untempered_share: float


def match_pilot(problem: Problem, schedule: Schedule, pilot: Pilot) -> Matched:
    """The warmest at which the guide's noise, or its whole spread, is little over the pilot's.

    Too warm a guide takes signal for noise, and too cold a one noise for signal.
    """
    draws = {name: value.flatten(0, 1) for name, value in pilot.posterior.samples.items()}
    wanted = _log_spreads(pilot.model, draws) + math.log(_WIDER)
    fits, excess = [], []
    for temperature in _PILOTED_TEMPERATURES:
        fits.append(problem.train(replace(schedule, temperature=temperature)))
        found = _log_spreads(problem.elbo.model, problem.draws(fits[-1].z, _DRAWS))
        excess.append(float((found - wanted).min()))
        if not excess[-1] > 0:
            break
    if len(fits) > 1 and excess[-1] < 0:
        warmer = _PILOTED_TEMPERATURES[len(fits) - 2]
        temperature *= (warmer / temperature) ** (excess[-1] / (excess[-1] - excess[-2]))
    share = _ADDED_VARIANCE / (_WIDER * math.exp(excess[0])) ** 2
    return Matched(round(temperature, 2), fits, min(_DEFENSIVE_SHARE, share))


def _log_spreads(model: BoundModel, draws: Draw) -> Tensor:
    """The entropy of y on the training rows, given a draw and over them all.

    For any head, each is a log sd plus a constant.
    """
    rows = model.batch.take(slice(None, None, -(-model.batch.n_rows // _NOISE_ROWS)))
    weights = torch.ones(rows.n_rows) if rows.weights is None else rows.weights
    with torch.no_grad():
        component = model.predictive(model.outputs, draws, rows)
        y = component.sample()
        some = y[:: -(-len(y) // _SIMULATIONS)]
        whole = torch.stack([component.log_prob(one).logsumexp(0) for one in some])
        terms = component.log_prob(y), whole - math.log(len(y))
    entropies = torch.stack([-one.nan_to_num(0.0, 0.0, 0.0).mean(0) for one in terms])
    return (entropies * weights).sum(1) / weights.sum()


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
