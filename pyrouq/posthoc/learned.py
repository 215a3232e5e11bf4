"""What recalibrators, conformal predictors and percentiles share."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from os import PathLike

import torch
from torch import Tensor

from pyrouq.core.storable import Storable
from pyrouq.data.target import Target
from pyrouq.errors import InputError
from pyrouq.prediction import Prediction
from pyrouq.prediction.mixture import Mixture, choose_draws
from pyrouq.prediction.prediction import check_prediction
from pyrouq.protocols import Component
from pyrouq.protocols.component import attempt

_RANKED, _MOST_VALUES = 200, 2**24  # Few samples have rough ranks, so more are drawn.


@dataclass(frozen=True, eq=False)
class Learned(Storable, stored_as="posthoc.Learned"):
    """Learnt from one prediction, to be applied to others of the same target."""

    target: Target = field(repr=False)

    def save(self, path: str | PathLike[str]) -> None:
        """Write one netCDF file, which `uq.load` opens."""
        from pyrouq.fitting.storage import save

        save(self, path)

    def _check(self, pred: Prediction) -> Prediction:
        given = check_prediction(pred).target
        if not same_target(given, self.target):
            raise InputError(
                f"This was learnt for {describe(self.target)}, but pred is of {describe(given)}. "
                "Apply it to predictions of the model that it was learnt from."
            )
        return pred


def same_target(first: Target, second: Target) -> bool:
    """Columns may have other names, as an array's and a table's do, but not other places."""
    moved = any(
        name in second.names and name != other
        for name, other in zip(first.names, second.names, strict=False)
    )
    return (first.classes, len(first.names)) == (second.classes, len(second.names)) and not moved


def describe(target: Target) -> str:
    if target.classes:
        return f"the classes {list(target.classes)}"
    return f"the numbers {list(target.names)}"


def derived(pred: Prediction, change: Callable[[Mixture], Component], pooled: bool) -> Prediction:
    """A lazy prediction with each chunk changed. A `pooled` one has a single draw."""
    result = Prediction(
        lambda rows: change(pred.chunks.mixture(rows)),
        pred.index,
        pred.target,
        1 if pooled else pred.n_draws,
        None if pooled else pred.chunks.weights.log(),
        pred.coupled,
        pred.chunks.size,
    )
    result.screen, result.censoring = pred.screen, pred.censoring
    result.models = result.models if pooled else pred.models
    if pred.joint_sampler or (pooled and (pred.n_draws > 1 or pred.coupled)):
        result.joint_sampler = partial(_in_the_order_of, pred, copy(result))
    return result


def _in_the_order_of(base: Prediction, changed: Prediction, draws: Tensor) -> Tensor:
    """Each row's samples of `changed`, ranked as joint samples of `base` are.

    So the rows depend on one another as they did (ensemble copula coupling).
    """
    n = max(len(draws), min(_RANKED, _MOST_VALUES // len(base)))
    values = changed.sample_under(choose_draws(changed.chunks.weights, n))
    joint = attempt(lambda: base.sample_under(choose_draws(base.chunks.weights, n)))
    if joint is None:
        return values[: len(draws)]
    shuffled = torch.rand(joint.shape).argsort(0)  # Breaks ties, in each row apart.
    order = shuffled.gather(0, joint.gather(0, shuffled).argsort(dim=0, stable=True))
    return torch.empty_like(values).scatter_(0, order, values.sort(0).values)[: len(draws)]
