"""A net's ELBO often prefers to ignore the data. These choose a cure, and notice the fault."""

from dataclasses import replace

import torch
from torch import Tensor

from pyrouq.compiler import Density
from pyrouq.data.batch import Batch
from pyrouq.inference.holdout import as_draws, clearly_better, reweighed, row_scores
from pyrouq.inference.vi.guide import Beginning
from pyrouq.inference.vi.training import Problem, Schedule

_TEMPERATURES = (1.0, 0.7, 0.4, 0.15, 0.04, 0.01)
_TRIAL_STEPS, _DRAWS = 3000, 100
# In nats a row. Too cold a guide fails on rare rows, which a few held-out ones may not include,
# so a small gain does not justify it.
_MARGIN = 0.05
_FAR_BEHIND = 0.25


def choose_temperature(
    problem: Problem, schedule: Schedule, hidden: Tensor, held_out: Batch, rival: Tensor
) -> tuple[float, int]:
    """The warmest that no colder one clearly beats on held-out rows, and the steps that it took.

    `rival` has the MAP fit's scores on those rows. The search goes on while it is behind.
    """
    model, scores, steps = problem.elbo.model, {}, 0
    trial = replace(schedule, steps=min(schedule.steps or _TRIAL_STEPS, _TRIAL_STEPS))
    with reweighed(model, hidden):
        for temperature in _TEMPERATURES:
            trained = problem.train(replace(trial, temperature=temperature))
            steps += trained.steps
            scores[temperature] = row_scores(model, problem.draws(trained.z, _DRAWS), held_out)
            best = max(scores.values(), key=Tensor.mean)
            worse = best is not scores[temperature]
            if worse and not clearly_better(rival, best):
                break
    return next(t for t, own in scores.items() if not clearly_better(best - _MARGIN, own)), steps


def behind_map(problem: Problem, z: Tensor, held_out: Batch, rival: Tensor) -> list[str]:
    """A doubt, if the guide does worse on rows that it saw than a MAP fit that did not see them."""
    own = row_scores(problem.elbo.model, problem.draws(z, _DRAWS), held_out)
    if not clearly_better(rival - _FAR_BEHIND, own):
        return []
    return [
        f"The fit is well behind a MAP fit, by {float((rival - own).mean()):.1f} nats a row: the "
        "guide has fallen towards the prior, and takes signal for noise. Lower "
        "SVI(temperature=...), or use BNN(stochastic='last'), 'laplace' or 'mclmc'."
    ]


def map_scores(density: Density, beginning: Beginning, held_out: Batch) -> Tensor:
    """The held-out scores of the MAP fit that the guide begins at."""
    z = torch.cat([beginning.start.centres[0], *(v.flatten() for v in beginning.points.values())])
    return row_scores(density.model, as_draws(density, z[None]), held_out)
