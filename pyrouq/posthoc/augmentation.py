"""Test-time augmentation: average a prediction over plausible versions of each input."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from pyrouq.core.isolation import isolated, resolve_seed
from pyrouq.core.settings import check_count
from pyrouq.errors import InputError
from pyrouq.fitting import Fit
from pyrouq.posthoc.transforms import Transform
from pyrouq.prediction import Prediction
from pyrouq.prediction.composite import AverageOverInputs, JoinedRows
from pyrouq.prediction.prediction import check_prediction
from pyrouq.protocols import Component


def predictor(fit: Any, **options: Any) -> Callable[[Any], Prediction]:
    """``fit.predict`` with these options, or the user's own function of the same form."""
    if isinstance(fit, Fit):
        return lambda x: fit.predict(x, **options)
    predict = getattr(fit, "predict", fit)
    if not callable(predict):
        raise InputError("fit must be a Fit, or a function from inputs to a Prediction.")
    return lambda x: check_prediction(predict(x), "The function's result")


def augment(
    fit: Any,
    x: Any,
    transforms: Transform | Sequence[Transform],
    n: int = 16,
    *,
    seed: int | None = 0,
) -> Prediction:
    """Predict from `n` randomly changed copies of `x`, and mix the results (Wang et al. 2019).

    The spread over copies is uncertainty in the input, so it counts as aleatoric. Epistemic
    uncertainty stays the spread over posterior draws.

    Parameters
    ----------
    fit
        A `Fit`, or any function from inputs to a `Prediction`.
    transforms
        Functions from inputs to inputs, applied in turn: your own, or `uq.posthoc.transforms`.
        `seed` governs those that use torch's generator.

    Examples
    --------
    >>> from pyrouq.posthoc.transforms import noise
    >>> model = lambda x: Prediction.from_gaussians(3 * x, sd=0.01)
    >>> round(float(augment(model, np.zeros(1), noise(1.0), n=200).sd[0]))
    3
    """
    steps = list(transforms) if isinstance(transforms, Sequence) else [transforms]
    if not steps or not all(map(callable, steps)):
        raise InputError(f"transforms={transforms!r}: give one or more functions of x.")
    seed = resolve_seed(seed)
    predict, copies = predictor(fit, seed=seed), []
    with isolated(seed):
        for _ in range(check_count(n, "n")):
            changed = copy.deepcopy(x)
            for step in steps:
                changed = step(changed)
            copies.append(predict(changed))
    first = copies[0]
    if any((len(p), p.n_draws) != (len(first), first.n_draws) for p in copies):
        raise InputError("The copies of x gave different numbers of rows or draws: keep every row.")
    return Prediction(
        partial(_averaged, copies),
        first.index,
        first.target,
        first.n_draws,
        first.chunks.weights.log(),
        first.coupled,
        first.chunks.size,
    )


def _averaged(copies: Sequence[Prediction], rows: slice) -> Component:
    first = np.arange(rows.stop - rows.start) * len(copies)
    parts = [(pred.chunks.source(rows), first + i) for i, pred in enumerate(copies)]
    component = AverageOverInputs(JoinedRows(parts), len(copies))
    component.reason = "it is an average over copies"
    return component
