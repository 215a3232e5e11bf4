"""What ensembles, dropout and SWAG share: a setting and a noise level, chosen on held-out rows.

A net learns its noise from its own residuals, which are smaller than its errors on new rows. Heads
differ, so the outputs that set the noise are found by what they do: they move the variance of y,
and leave its mean alone. The correction is a shift of those outputs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from pyrouq.compiler import Density
from pyrouq.core.vectorize import map_draws
from pyrouq.data.batch import Batch
from pyrouq.errors import notice
from pyrouq.inference.holdout import (
    Holdout,
    Trial,
    best,
    can_hold_out,
    first_good,
    output_scores,
    overfitting,
    reweightable,
    row_scores,
)
from pyrouq.inference.method import with_draws
from pyrouq.inference.nets import noise_direction
from pyrouq.protocols import BoundModel, Draw, Outputs, Posterior
from pyrouq.protocols.abilities import is_pretrained

Setting = TypeVar("Setting")

_MORE_NOISE = tuple(tenths / 10 for tenths in range(31))  # A small sd grows by e to this power.
_SCORED_ROWS = 1000


@dataclass
class Tuner:
    """The tuning of one fit.

    Attributes
    ----------
    density
        The one to train on, so that the held-out rows can be hidden.
    active
        Whether there is anything to choose, and rows to choose it on.
    direction, shift
        Which outputs set the noise, if it is tuned, and how far `choose` moved them.
    """

    density: Density
    active: bool
    direction: Tensor | None
    shift: float = 0.0

    @classmethod
    def of(cls, density: Density, n_settings: int, tune_noise: bool) -> "Tuner":
        possible = density.model.kind.overfits and can_hold_out(density.model)
        direction = noise_direction(density.model) if possible and tune_noise else None
        active = possible and (n_settings > 1 or direction is not None)
        return cls(reweightable(density) if active else density, active, direction)

    def choose(
        self,
        settings: Sequence[Setting],
        train: Callable[[Setting], tuple[Draw, Outputs | None]],
        shifts: Sequence[float] = _MORE_NOISE,
        stop: Callable[[Sequence[Trial[Any]]], bool] | None = None,
        pick: Callable[[Sequence[Trial[Any]]], Trial[Any]] = first_good,
    ) -> Setting:
        """Score each setting at the best of `shifts`, and pick one.

        `train` gives ``(draw, ...)``, and the function of one draw where that is not the model's.
        """
        model = self.density.model
        holdout = (
            Holdout(model, _some_rows(model)) if is_pretrained(model) else Holdout.split(model)
        )
        rows = holdout.rows

        def trial(setting: Setting) -> Trial[tuple[Setting, float]]:
            draws, outputs = train(setting)
            if self.direction is None and outputs is None:  # A program may have no outputs.
                return Trial((setting, 0.0), row_scores(model, draws, rows))
            with torch.no_grad():
                values = map_draws(lambda draw: (outputs or model.outputs)(draw, rows), draws)
            if (direction := self.direction) is None:
                return Trial((setting, 0.0), output_scores(model, values, rows))
            scores = {by: output_scores(model, values + by * direction, rows) for by in shifts}
            return best([Trial((setting, by), own) for by, own in scores.items()])

        setting, self.shift = pick(holdout.search(settings, trial, stop)).result
        return setting

    def finish(self, posterior: Posterior, draws: Draw) -> Posterior:
        """With its draws as they were trained, the shift, and any doubt about an untested net."""
        posterior = with_draws(posterior, draws)
        if not can_hold_out(self.density.model):
            posterior = replace(posterior, problems=posterior.problems + overfitting(self.density))
        if self.direction is None or not (by := self.shift):
            return posterior
        notice(f"Held-out rows correct the noise that training found: it is shifted by {by:.2g}.")
        arrays, info = {"shift": by * self.direction}, {"noise_shift": by}
        return replace(posterior, arrays=posterior.arrays | arrays, info=posterior.info | info)


def with_noise_shift(
    model: BoundModel, posterior: Posterior, outputs: Outputs | None
) -> Outputs | None:
    """For `Method.outputs`: these, or the model's, with the posterior's shift if it has one."""
    if (shift := posterior.arrays.get("shift")) is None:
        return outputs
    return partial(_plus, outputs or model.outputs, shift)


def _plus(outputs: Outputs, shift: Tensor, draw: Draw, batch: Batch) -> Tensor:
    return outputs(draw, batch) + shift


def _some_rows(model: BoundModel) -> Batch:
    """For a pretrained net, which is not trained on any of them here."""
    if not model.independent_rows:
        return model.batch
    return model.batch.take(torch.randperm(model.batch.n_rows)[:_SCORED_ROWS])
