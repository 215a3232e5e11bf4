"""Setting a trained net's noise by rows that it has not seen.

A net learns its noise from its own residuals, which are smaller than its errors on new rows. Heads
differ, so the outputs that set the noise are found by what they do: they move the variance of y,
and leave its mean alone.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from pyrouq.data.batch import Batch
from pyrouq.errors import UnsupportedError, notice
from pyrouq.inference.heldout import output_scores, row_scores
from pyrouq.protocols import BoundModel, Draw, Outputs, Posterior
from pyrouq.runtime.vectorize import map_draws

_WIDER = tuple(tenths / 10 for tenths in range(31))  # A small sd grows by e to this power.


def noise_direction(model: BoundModel) -> Tensor | None:
    """``(k,)``: ±1 for each output that only adds noise, and 0 for the rest. None without any."""
    if model.target.classes:
        return None
    try:
        like = model.outputs(model.central_draw, model.example)
        outputs = torch.arange(like.numel()).to(like).cos().reshape(like.shape).requires_grad_()
        component = model.component(outputs.double(), model.example)
        mean, noise = (_slope(v, outputs) for v in (component.mean(), component.aleatoric_var()))
    except UnsupportedError:
        return None
    still = mean.abs().amax(0) <= 1e-9 * mean.abs().max()
    direction = ((noise > 0).all(0).to(like) - (noise < 0).all(0).to(like)) * still
    return direction if direction.any() else None


def best_shift(
    model: BoundModel,
    outputs: Tensor,
    rows: Batch,
    direction: Tensor | None,
    shifts: Iterable[float],
) -> tuple[float, Tensor]:
    """The step along `direction` under which ``(draw, row, k)`` score best, and those scores."""
    if direction is None:
        return 0.0, output_scores(model, outputs, rows)
    scores = {shift: output_scores(model, outputs + shift * direction, rows) for shift in shifts}
    return max(scores.items(), key=lambda item: float(item[1].mean()))


def best_noise(
    model: BoundModel,
    draws: Draw,
    rows: Batch,
    direction: Tensor | None,
    outputs: Outputs | None = None,
) -> tuple[float, Tensor]:
    """As `best_shift`, from ``(draw, ...)``, and with no less noise than training found."""
    if direction is None and outputs is None:  # Some programs have a density and no outputs.
        return 0.0, row_scores(model, draws, rows)
    with torch.no_grad():
        values = map_draws(lambda draw: (outputs or model.outputs)(draw, rows), draws)
    return best_shift(model, values, rows, direction, _WIDER)


def with_shift(posterior: Posterior, direction: Tensor | None, shift: float) -> Posterior:
    """Record a shift for `shifted` to apply. The draws stay as they were trained."""
    if direction is None or not shift:
        return posterior
    notice(f"Held-out rows correct the noise that training found: it is shifted by {shift:.2g}.")
    arrays, info = {"shift": shift * direction}, {"noise_shift": shift}
    return replace(posterior, arrays=posterior.arrays | arrays, info=posterior.info | info)


def shifted(model: BoundModel, posterior: Posterior, outputs: Outputs | None) -> Outputs | None:
    """For `Method.outputs`: these, or the model's, with the posterior's shift if it has one."""
    if (shift := posterior.arrays.get("shift")) is None:
        return outputs
    return partial(_plus, outputs or model.outputs, shift)


def _plus(outputs: Outputs, shift: Tensor, draw: Draw, batch: Batch) -> Tensor:
    return outputs(draw, batch) + shift


def _slope(values: Tensor, outputs: Tensor) -> Tensor:
    """Of a sum of squares, as a plain sum of shares would be constant."""
    total = values.square().sum() + 0 * outputs.sum()
    return torch.autograd.grad(total, outputs, retain_graph=True)[0]
