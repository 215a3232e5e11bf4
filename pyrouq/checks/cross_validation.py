"""K-fold refits, for data sets that are too small to hold rows out of."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from pyrouq.checks.experiments import Refit, refit, run_jobs, seeds_from
from pyrouq.core.isolation import isolated
from pyrouq.core.settings import check_count
from pyrouq.data.frames import as_frame
from pyrouq.data.rows import row_index, take_rows, training_rows
from pyrouq.data.tensors import has_parts
from pyrouq.errors import InputError, UnsupportedError
from pyrouq.fitting import bind
from pyrouq.inference.registry import resolve
from pyrouq.prediction import Prediction
from pyrouq.prediction.composite import JoinedRows
from pyrouq.protocols import Component


def cross_validate(
    model: Any,
    x: Any,
    y: Any,
    *,
    method: Any = "auto",
    folds: int = 5,
    seed: int | None = 0,
    progress: bool = True,
    executor: Any = None,
) -> Prediction:
    """Predict every row from a fit that did not see it (Stone 1974).

    Any score or check then applies, as in ``uq.score(cross_validate(model, x, y), y)``. Folds are
    random, and balanced by class, so rows must be exchangeable: not a time series.

    Parameters
    ----------
    executor
        A `concurrent.futures` executor or a Dask client for the fits. The result is the same.

    Examples
    --------
    >>> import pyrouq as uq
    >>> x = np.linspace(0, 1, 40)
    >>> len(cross_validate(uq.BNN(hidden=[]), x, np.sin(9 * x), method=uq.MAP(steps=9), folds=2))
    40
    """
    x, y, _ = training_rows(x, y)
    if has_parts(x):
        raise InputError("x must be one table or array, to be split into folds.")
    splitting, *seeds = seeds_from(seed, check_count(folds, "folds", 2) + 1)
    with isolated(splitting):
        whole = bind(model, x, y)
    n = len(as_frame(y, "y"))
    if not whole.predicts_rows_apart or whole.observed is None:
        raise UnsupportedError("This model's rows are coupled, so they cannot be split into folds.")
    if folds > n:
        raise InputError(f"folds={folds} is more than the {n} rows: give fewer.")
    order = np.random.default_rng(splitting).permutation(n)
    if whole.target.classes and whole.observed.ndim == 1:
        order = order[whole.observed.numpy()[order].argsort(kind="stable")]
    held = [np.sort(order[k::folds]) for k in range(folds)]
    kept = [np.setdiff1d(order, rows) for rows in held]
    jobs = [
        Refit(model, take_rows(x, r), take_rows(y, r), s) for r, s in zip(kept, seeds, strict=True)
    ]
    fits = run_jobs(partial(refit, resolve(method, whole)), jobs, "folds", progress, executor)
    if any(fit.bound.target.classes != whole.target.classes for fit in fits):
        raise InputError(
            "A class is in one row only, so a fold lacks it: list classes= in the head."
        )
    equal = [fit.evaluator.resampled(1000) for fit in fits]
    n_draws, sources = min(map(len, equal)), []
    for fit, draws, rows in zip(fits, equal, held, strict=True):
        with isolated(draws.seed):
            batch = fit.bound.encode(take_rows(x, rows))
        pred = draws.thinned(n_draws).for_new_rows().prediction(batch, pd.Index(rows))
        sources.append(pred.chunks.source)
    source = partial(_from_folds, sources, held)
    return Prediction(source, row_index(x, n), whole.target, n_draws, None, False, pred.chunks.size)


def _from_folds(
    sources: Sequence[Callable[[slice], Component]], held: Sequence[np.ndarray], rows: slice
) -> Component:
    """The components of some rows, each from its own fold."""
    parts = []
    for source, own in zip(sources, held, strict=True):
        start, stop = own.searchsorted([rows.start, rows.stop]).tolist()
        if stop > start:
            parts.append((source(slice(start, stop)), own[start:stop] - rows.start))
    return JoinedRows(parts)
