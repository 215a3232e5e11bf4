"""Choosing a setting on held-out rows: the one tuner of every method.

`Holdout.search` trains once for each setting, and scores it on rows that training did not see. A
rule then picks one of the trials. Rows are hidden by a weight of zero, so that one compiled
gradient serves the trials and the final fit.
"""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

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
from pyrouq.protocols import BoundModel, Draw
from pyrouq.protocols.abilities import is_pretrained

Setting = TypeVar("Setting")
Result = TypeVar("Result")

LEAST_ROWS = 25
"""With fewer, a fifth of them says too little to choose a setting by."""

_MOST_HELD_OUT = 2_000
_PAST_THE_BEST = 0.1  # Nats a row.
_FAR_TOO_FEW, _FEW = 3, 5  # Rows a weight.


class Trial(NamedTuple, Generic[Result]):
    """What one setting gave, and its log scores on the held-out rows."""

    result: Result
    scores: Tensor


@dataclass(frozen=True)
class Holdout:
    """The `rows` to score on, and a `mask` that hides them, unless the model is not trained."""

    model: BoundModel
    rows: Batch
    mask: Tensor | None = None

    @classmethod
    def split(cls, model: BoundModel) -> "Holdout":
        """A random fifth of the rows of a `reweightable` density's model.

        Their exact copies are held out too, as those would reward a net for memorising rows.
        """
        n = model.batch.n_rows
        rows = torch.randperm(n)[: min(n // 5, _MOST_HELD_OUT)]
        if (first := first_copies(model.batch, model.target)) is not None:
            distinct = first.unique()
            count = max(len(rows) * len(distinct) // n, 5)
            chosen = distinct[torch.randperm(len(distinct))[:count]]
            rows = torch.isin(first, chosen).nonzero()[:, 0]
        return cls(model, model.batch.take(rows), torch.ones(n).index_fill(0, rows, 0.0))

    def hidden(self) -> AbstractContextManager[None]:
        """Gradients that are bound inside the block do not see the held-out rows."""
        return nullcontext() if self.mask is None else reweighted(self.model, self.mask)

    def search(
        self,
        settings: Iterable[Setting],
        trial: Callable[[Setting], Trial[Result]],
        stop: Callable[[Sequence[Trial[Result]]], bool] | None = None,
    ) -> list[Trial[Result]]:
        """Try each setting in turn, with the rows hidden, until `stop` holds for those tried."""
        trials = []
        with self.hidden():
            for setting in settings:
                trials.append(trial(setting))
                if stop and stop(trials):
                    break
        return trials


def best(trials: Sequence[Trial[Result]]) -> Trial[Result]:
    """The trial with the highest mean score."""
    return max(trials, key=lambda trial: float(trial.scores.mean()))


def first_good(trials: Sequence[Trial[Result]], margin: float = 0.0) -> Trial[Result]:
    """The one-standard-error rule: the first trial that the best does not clearly beat.

    The safest should come first. A gain of under `margin` nats a row does not count.
    """
    bar = best(trials).scores - margin
    return next(trial for trial in trials if not clearly_better(bar, trial.scores))


def past_the_best(trials: Sequence[Trial[Result]]) -> bool:
    """Whether a search may stop. Fits that all ignore the data can still differ a little."""
    return clearly_better(best(trials).scores - _PAST_THE_BEST, trials[-1].scores)


def clearly_better(first: Tensor, second: Tensor) -> bool:
    """Whether one set of row scores beats another by a standard error."""
    gain = first - second
    return bool(gain.mean() > gain.std() / len(gain) ** 0.5)


def can_hold_out(model: BoundModel) -> bool:
    """A pretrained net has seen every row, so none of them is a fair test."""
    whole = model.stream is None and not is_pretrained(model)
    return whole and model.independent_rows and _counted_rows(model) >= LEAST_ROWS


def reweightable(density: Density) -> Density:
    """The same density with row weights of its own, which `reweighted` may change."""
    model, batch = copy.copy(density.model), density.model.batch
    weights = torch.ones(batch.n_rows) if batch.weights is None else batch.weights
    weights = weights.to(tensors_in(batch)[0].device, model.dtype, copy=True)
    object.__setattr__(model, "batch", batch._replace(weights=weights))
    return Density(model, density.compile, density.fixed, density.kernels)


@contextmanager
def reweighted(model: BoundModel, factor: Tensor | float) -> Iterator[None]:
    """Gradients that are bound inside the block see each row's weight times `factor`."""
    weights = model.batch.weights
    assert weights is not None
    before = weights.clone()
    weights.mul_(torch.as_tensor(factor).to(weights))
    try:
        yield
    finally:
        weights.copy_(before)


def row_scores(model: BoundModel, draws: Draw, rows: Batch) -> Tensor:
    """``(row,)``: the log of the mean likelihood over ``(draw, ...)``, times the row's weight."""
    return _log_mean_exp(row_terms(model, draws, rows), rows)


def output_scores(model: BoundModel, outputs: Tensor, rows: Batch) -> Tensor:
    """As `row_scores`, from outputs ``(draw, row, k)``."""
    with torch.no_grad():
        return _log_mean_exp(map_draws(lambda one: terms_at(model, one, rows), outputs), rows)


def row_terms(model: BoundModel, draws: Draw, rows: Batch) -> Tensor:
    """``(draw, row)``: what training adds up for each row, which for most heads is a likelihood."""

    def one(draw: Draw) -> Tensor:
        sites = model.trace(model.pinned(draw), draw, rows).nodes.values()
        terms = [s for s in sites if handlers.is_observed(s) and model.is_row_term(s)]
        return torch.stack([row_log_prob(site) for site in terms]).sum(0)

    with torch.no_grad():
        return map_draws(one, draws)


def _log_mean_exp(terms: Tensor, rows: Batch) -> Tensor:
    scores = terms.double().nan_to_num(-1e10, neginf=-1e10)
    scores = scores.logsumexp(0) - math.log(len(scores))
    return scores if rows.weights is None else scores * rows.weights / rows.weights.mean()


def as_draws(density: Density, z: Tensor) -> dict[str, Tensor]:
    """``(draw, dim)`` as values for both latent and point sites."""
    return density.constrain(z) | density.points(z)


def overfitting(density: Density) -> tuple[str, ...]:
    """Any problem with a net that was trained with no check on held-out rows.

    Least squares with r rows a weight finds a noise sd of 1 − 1/r times its error on new rows. A
    90% interval then covers 59% at r = 2, 73% at 3 and 81% at 5. Nets come out near that.
    """
    model = density.model
    trained = model.kind.overfits and not is_pretrained(model) and model.stream is None
    rows = _counted_rows(model)
    weights = density.dim - sum(math.prod(model.sites[name].shape) for name in model.uninformed)
    if not trained or rows >= _FEW * weights:
        return ()
    how = "far" if rows < _FAR_TOO_FEW * weights else "somewhat"
    return (
        f"A net with {weights:,} weights, trained on {rows:,} rows with none held out, learns "
        f"some of their noise and is likely to be {how} too sure. Check it on new rows, or use "
        "method='auto' or 'laplace'.",
    )


def _counted_rows(model: BoundModel) -> int:
    weights = model.batch.weights
    return model.batch.n_rows if weights is None else int(weights.count_nonzero())
