"""Tuning on held-out rows, with no need to compile again.

A net learns its noise from its own residuals, which are smaller than its errors on new rows. Heads
differ, so the outputs that set the noise are found by what they do: they move the variance of y,
and leave its mean alone.
"""

import copy
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from pyrouq.compiler import Density
from pyrouq.compiler.density import row_log_prob
from pyrouq.compiler.shifted import terms_at
from pyrouq.core import handlers
from pyrouq.core.torch_internals import tensors_in
from pyrouq.core.vectorize import map_draws
from pyrouq.data.batch import Batch
from pyrouq.data.rows import first_copies
from pyrouq.errors import UnsupportedError, notice
from pyrouq.protocols import BoundModel, Draw, Outputs, Posterior
from pyrouq.protocols.abilities import is_pretrained

Setting = TypeVar("Setting")

LEAST_ROWS = 25
"""With fewer, a fifth of them says too little to choose a setting by."""

_MOST_HELD_OUT = 2_000
_PAST_THE_BEST = 0.1  # Nats a row.
_FAR_TOO_FEW, _FEW = 3, 5  # Rows a weight.


def reweighable(density: Density) -> Density:
    """The same density with row weights of its own, which `reweighed` may change."""
    model, batch = copy.copy(density.model), density.model.batch
    weights = torch.ones(batch.n_rows) if batch.weights is None else batch.weights
    weights = weights.to(tensors_in(batch)[0].device, model.dtype, copy=True)
    object.__setattr__(model, "batch", batch._replace(weights=weights))
    return Density(model, density.compile, density.fixed, density.kernels)


@contextmanager
def reweighed(model: BoundModel, factor: Tensor | float) -> Iterator[None]:
    """Gradients that are bound inside the block see each row's weight times `factor`."""
    weights = model.batch.weights
    assert weights is not None
    before = weights.clone()
    weights.mul_(torch.as_tensor(factor).to(weights))
    try:
        yield
    finally:
        weights.copy_(before)


def can_hold_out(model: BoundModel) -> bool:
    """A pretrained net has seen every row, so none of them is a fair test."""
    whole = model.stream is None and not is_pretrained(model)
    return whole and model.independent_rows and _counted_rows(model) >= LEAST_ROWS


def overfitting(density: Density) -> tuple[str, ...]:
    """Any problem with a net that was trained with no check on held-out rows.

    Least squares with r rows a weight finds a noise sd of 1 − 1/r times its error on new rows. A
    90% interval then covers 59% at r = 2, 73% at 3 and 81% at 5. Nets come out near that.
    """
    model = density.model
    trained = model.kind.overfits and not is_pretrained(model) and model.stream is None
    rows = _counted_rows(model)
    if not trained or rows >= _FEW * density.dim:
        return ()
    how = "far" if rows < _FAR_TOO_FEW * density.dim else "somewhat"
    return (
        f"A net with {density.dim:,} weights, trained on {rows:,} rows with none held out, learns "
        f"some of their noise and is likely to be {how} too sure. Check it on new rows, or use "
        "method='auto' or 'laplace'.",
    )


def untestable(density: Density) -> tuple[str, ...]:
    """As `overfitting`, for a method that would have held rows out if it could."""
    return overfitting(density) if not can_hold_out(density.model) else ()


def hold_out(model: BoundModel) -> tuple[Tensor, Batch]:
    """A factor for `reweighed` that hides a random fifth of the rows, and those rows.

    Their exact copies are hidden too, as those would reward a net for learning rows by heart.
    """
    n = model.batch.n_rows
    rows = torch.randperm(n)[: min(n // 5, _MOST_HELD_OUT)]
    if (first := first_copies(model.batch, model.target)) is not None:
        distinct = first.unique()
        chosen = distinct[torch.randperm(len(distinct))[: max(len(rows) * len(distinct) // n, 5)]]
        rows = torch.isin(first, chosen).nonzero()[:, 0]
    return torch.ones(n).index_fill(0, rows, 0.0), model.batch.take(rows)


def _counted_rows(model: BoundModel) -> int:
    weights = model.batch.weights
    return model.batch.n_rows if weights is None else int(weights.count_nonzero())


def row_scores(model: BoundModel, draws: Draw, rows: Batch) -> Tensor:
    """``(row,)``: the log of the mean likelihood over ``(draw, ...)``, times the row's weight."""
    return mixed(row_terms(model, draws, rows), rows)


def output_scores(model: BoundModel, outputs: Tensor, rows: Batch) -> Tensor:
    """As `row_scores`, from outputs ``(draw, row, k)``."""
    with torch.no_grad():
        return mixed(map_draws(lambda one: terms_at(model, one, rows), outputs), rows)


def mixed(terms: Tensor, rows: Batch) -> Tensor:
    scores = terms.double().nan_to_num(-1e10, neginf=-1e10)
    scores = scores.logsumexp(0) - math.log(len(scores))
    return scores if rows.weights is None else scores * rows.weights / rows.weights.mean()


def row_terms(model: BoundModel, draws: Draw, rows: Batch) -> Tensor:
    """``(draw, row)``: what training adds up for each row, which for most heads is a likelihood."""

    def one(draw: Draw) -> Tensor:
        sites = model.trace(model.pinned(draw), draw, rows).nodes.values()
        terms = [s for s in sites if handlers.is_observed(s) and model.is_row_term(s)]
        return torch.stack([row_log_prob(site) for site in terms]).sum(0)

    with torch.no_grad():
        return map_draws(one, draws)


def as_draws(density: Density, z: Tensor) -> dict[str, Tensor]:
    """``(draw, dim)`` as values for both latent and point sites."""
    return density.constrain(z) | density.points(z)


def clearly_better(first: Tensor, second: Tensor, errors: float = 1.0) -> bool:
    """Whether one set of row scores beats another by this many standard errors."""
    gain = first - second
    return bool(gain.mean() > errors * gain.std() / len(gain) ** 0.5)


def first_good(scores: Mapping[Setting, Tensor]) -> Setting:
    """The first setting whose row scores no other's clearly beat. The safest should come first."""
    best = max(scores.values(), key=Tensor.mean)
    return next(setting for setting, own in scores.items() if not clearly_better(best, own))


def past_the_best(best: Tensor, latest: Tensor) -> bool:
    """Whether a search may stop. Fits that all ignore the data can still differ a little."""
    return clearly_better(best - _PAST_THE_BEST, latest)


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
