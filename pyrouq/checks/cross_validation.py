"""K-fold refits: at random, by group, or forwards in time."""

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyrouq.checks.experiments import run_jobs, seeds_from
from pyrouq.core.isolation import isolated
from pyrouq.core.settings import check_count
from pyrouq.data.columns import Column, kind_of
from pyrouq.data.frames import as_frame, empty_cells, listing, match_columns, row_at
from pyrouq.data.groups import columns_of
from pyrouq.data.rows import PER_ROW, row_index, take_rows, training_rows
from pyrouq.data.tensors import map_parts
from pyrouq.errors import DiagnosisWarning, InputError, UnsupportedError, warn
from pyrouq.fitting import Fit, bind, fit_bound
from pyrouq.fitting.fit import fit
from pyrouq.heads.censoring import Censored
from pyrouq.inference.registry import resolve
from pyrouq.prediction import Prediction
from pyrouq.prediction.composite import JoinedRows
from pyrouq.program.signature import Signature
from pyrouq.protocols import BoundModel, Component, Model
from pyrouq.supervised import Supervised

# Arguments of `fit` that say how it runs, and not what is fitted.
_OF_THE_RUN = {*inspect.signature(fit_bound).parameters, "distributed", "init"}


class _Fold(NamedTuple):
    """What one refit takes."""

    x: Any
    y: Any
    options: dict[str, Any]


def cross_validate(
    model: Any,
    x: Any = None,
    y: Any = None,
    *,
    method: Any = "auto",
    folds: int = 5,
    by: Any = None,
    time: Any = None,
    seed: int | None = 0,
    progress: bool = True,
    executor: Any = None,
    **options: Any,
) -> Prediction:
    """Predict each row from a fit that did not see it (Stone 1974).

    Any score or check then applies, as in ``uq.score(cross_validate(model, x, y), y)``. By default
    the folds are random, and balanced by class, which suits rows that are independent. A head that
    is left to the model is chosen once, from all the rows.

    Parameters
    ----------
    by
        A column of `x`, or a label for each row. Rows of one label stay in one fold, which shows
        how well new groups are predicted.
    time
        A column of `x`, or a time for each row. The rows are cut into ``folds + 1`` periods, and
        each is predicted from all the earlier ones. The first has no prediction, so score against
        ``y.loc[pred.index]``, or ``y[pred.index]`` for an array.
    executor
        A `concurrent.futures` executor or a Dask client for the fits. The result is the same.
    **options
        Any other argument of `uq.fit`. Those with a value for each row are split with the rows, as
        are such entries of ``args`` and ``kwargs``. A ``checkpoint`` gets each fold's number added
        to its name.

    Examples
    --------
    >>> import pyrouq as uq
    >>> x = np.linspace(0, 1, 40)
    >>> len(cross_validate(uq.BNN(hidden=[]), x, np.sin(9 * x), method=uq.MAP(steps=9), folds=2))
    40
    """
    if unknown := options.keys() - inspect.signature(fit).parameters.keys():
        raise InputError(f"{min(unknown)}= is no argument of cross_validate or of uq.fit.")
    if by is not None and time is not None:
        raise InputError("Give by= or time=, and not both.")
    signature, args, kwargs = None, options.pop("args", None), options.pop("kwargs", None)
    if args is not None or kwargs is not None:
        signature = _signature(model, x, y, args, kwargs, options.get("target"))
        x, y = signature.split(args, kwargs)
    elif y is None:
        raise InputError("cross_validate needs x and y, or args= and kwargs= in their place.")

    def data(x: Any, y: Any) -> dict[str, Any]:
        if signature is None:
            return {"x": x, "y": y}
        args, kwargs = signature.spread(x, y)
        return {"x": None, "y": None, "args": args, "kwargs": kwargs}

    per_row = {k: v for k in PER_ROW if (v := options.pop(k, None)) is not None}
    keys = {k: split_key(x, v, k) for k, v in {"by": by, "time": time}.items() if v is not None}
    x_sd, units = options.pop("x_sd", None), np.arange(len(as_frame(y, "y")))
    x, y, per_row = training_rows(x, y, **per_row, **keys, unit=units)
    left = np.ravel(per_row.pop("unit")).astype(int)
    keys = {name: _filled(per_row.pop(name), name) for name in keys}
    splitting, *seeds = seeds_from(seed, check_count(folds, "folds", 2) + 1)
    of_model = {k: v for k, v in options.items() if k not in _OF_THE_RUN}

    def noise_of(rows: Any) -> dict[str, Any]:
        if isinstance(x_sd, Mapping):
            return {"x_sd": {k: _some(v, left[rows], len(units)) for k, v in x_sd.items()}}
        return {} if x_sd is None else {"x_sd": _some(x_sd, left[rows], len(units))}

    with isolated(splitting):
        whole = bind(model, **data(x, y), **per_row, **of_model, **noise_of(slice(None)))
    n, in_series = len(as_frame(y, "y")), not whole.predicts_rows_apart
    if whole.observed is None or (in_series and time is None):
        raise UnsupportedError(
            "This model's rows are coupled, so they cannot be split into folds. For a series, give "
            "time=."
        )
    kept, held = _split(whole, n, folds, keys, np.random.default_rng(splitting))
    if in_series and not keys["time"].is_monotonic_increasing:
        raise InputError("This model reads its rows in order: sort x and y by time first.")

    def rows_of(rows: np.ndarray) -> Any:
        return map_parts(lambda part, _: _some(part, rows, n), x, "x")

    jobs = []
    for k, (rows, own_seed) in enumerate(zip(kept, seeds, strict=True)):
        own = {name: _some(value, rows, n) for name, value in per_row.items()} | noise_of(rows)
        # Labels change no prediction, and those of the rows would not fit a fold.
        own |= {name: v for name, v in options.items() if name not in ("dims", "coords")}
        if own.get("checkpoint") is not None:
            own["checkpoint"] = f"{own['checkpoint']}.{k}"
        own |= data(rows_of(rows), take_rows(y, rows))
        jobs.append(_Fold(own.pop("x"), own.pop("y"), own | {"seed": own_seed}))
    if isinstance(whole, Supervised) and whole.chose_head:
        head = whole.head.head if isinstance(whole.head, Censored) else whole.head
        model = replace(whole.source, head=head)
    run = partial(_refit, model, resolve(method, whole))
    fits = run_jobs(run, jobs, "folds", progress, executor)
    if any(one.bound.target.classes != whole.target.classes for one in fits):
        raise InputError("A fold lacks one of the classes: list classes= in the head.")
    n_draws, preds = min(len(one.evaluator.resampled(1000)) for one in fits), []
    for one, rows in zip(fits, held, strict=True):
        given = {k: _some(v, rows, n) for k, v in per_row.items() if k != "weights"}
        one = _equally_weighted(one, n_draws)
        predict = one.forecast if in_series else one.predict
        preds.append(predict(rows_of(rows), draws=n_draws, **given, **noise_of(rows)))
    return _joined(preds, held, row_index(x, n), whole)


def _signature(model: Any, x: Any, y: Any, args: Any, kwargs: Any, target: Any) -> Signature:
    if x is not None or y is not None or isinstance(model, Model) or not callable(model):
        raise InputError("args= and kwargs= are for a Pyro function, in place of x and y.")
    signature = Signature.learn(model, args, kwargs, target)
    if len(signature.outcomes) != 1:
        raise UnsupportedError(
            "Folds need one argument that the model observes, and that may be None. This model has "
            f"{len(signature.outcomes)}: write it as model(x, y=None)."
        )
    return signature


def _refit(model: Any, method: Any, fold: _Fold) -> Fit:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DiagnosisWarning)
        result = fit(model, fold.x, fold.y, method=method, progress=False, **fold.options)
    if problems := result.diagnose().problems:
        rows = len(result.bound.index)
        warn(f"A refit on {rows:,} rows is doubtful. {problems[0]}", DiagnosisWarning)
    return result


def _equally_weighted(one: Fit, n_draws: int) -> Fit:
    """Folds can be joined only where their draws have the same weights."""
    if one.draws.log_weights is None:
        return one
    samples = {name: v[None] for name, v in one.evaluator.resampled(n_draws).values.items()}
    return replace(one, draws=replace(one.draws, samples=samples, log_weights=None))


def _some(value: Any, rows: np.ndarray, n: int) -> Any:
    """These rows of a value that has `n`. Any other holds for all the rows."""
    return take_rows(value, rows) if np.shape(value)[:1] == (n,) else value


def split_key(x: Any, key: Any, what: str) -> Any:
    """The values of `by` or `time`, which may name a column of `x`."""
    if not isinstance(key, str):
        if np.ndim(key) != 1:
            raise InputError(f"{what}= takes the name of a column of x, or a value for each row.")
        return key
    columns = columns_of(x)
    return list(columns.values())[match_columns([key], map(str, columns), "x")[0]]


def _filled(values: Any, what: str) -> pd.Series:
    cells = as_frame(values, what).iloc[:, 0]
    if (empty := empty_cells(cells)).any():
        raise InputError(f"{what} is empty in {row_at(cells.index, int(empty.argmax()))}: fill it.")
    if what == "time" and kind_of(cells, what) != "category":
        return pd.Series(Column(what, kind_of(cells, what), fill=(0.0,)).encode(cells)[:, 0])
    if what == "time" and not (cells.dtype == "category" and cells.cat.ordered):
        raise InputError(
            f"time holds {listing(cells.unique(), 3)}, which have no order. Give numbers or dates."
        )
    return cells.reset_index(drop=True)


def _split(
    whole: BoundModel, n: int, folds: int, keys: Mapping[str, pd.Series], rng: np.random.Generator
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """For each fold, the rows that it is fitted to, and those that it predicts."""
    what, key = next(iter(keys.items()), ("rows", pd.Series(range(n))))
    codes, distinct = pd.factorize(key, sort=what == "time")
    if (most := len(distinct) - (what == "time")) < folds:
        units = {"by": "groups", "time": "times after the first"}.get(what, what)
        raise InputError(f"folds={folds} is more than the {most} {units}: give fewer.")
    if what == "time":
        period, later = codes * (folds + 1) // len(distinct), range(1, folds + 1)
        held = [np.flatnonzero(period == k) for k in later]
        return [np.flatnonzero(period < k) for k in later], held
    order, fold = rng.permutation(len(distinct)), np.zeros(len(distinct), int)
    if what == "by":  # The largest groups first, each to the fold with the fewest rows.
        sizes, totals = np.bincount(codes), np.zeros(folds)
        for group in order[np.argsort(-sizes[order], kind="stable")]:
            fold[group] = totals.argmin()
            totals[fold[group]] += sizes[group]
    else:
        y = whole.observed
        if y is not None and whole.target.classes and y.ndim == 1:
            order = order[y.numpy()[order].argsort(kind="stable")]
        fold[order] = np.arange(n) % folds
    own = [fold[codes] == k for k in range(folds)]
    return [np.flatnonzero(~rows) for rows in own], [np.flatnonzero(rows) for rows in own]


def _joined(
    preds: Sequence[Prediction], held: Sequence[np.ndarray], index: pd.Index, whole: BoundModel
) -> Prediction:
    predicted = np.sort(np.concatenate(held))
    places = [predicted.searchsorted(rows) for rows in held]
    coupled, size = any(pred.coupled for pred in preds), min(p.chunks.size for p in preds)
    chosen = isinstance(whole, Supervised) and whole.chose_head
    source = partial(_from_folds, [pred.chunks.source for pred in preds], places, chosen)
    index = index if len(predicted) == len(index) else index[predicted]
    joined = Prediction(source, index, whole.target, preds[0].n_draws, None, coupled, size)
    joined.censoring = partial(_censoring, preds, places)
    return joined


def _censoring(preds: Sequence[Prediction], places: Sequence[np.ndarray], y: Tensor) -> Tensor:
    """Each row's code, as its own fold has it."""
    codes = torch.zeros(len(y), dtype=torch.float64)
    for pred, rows in zip(preds, places, strict=True):
        if (own := pred.censored_rows(y[rows])) is not None:
            codes[rows] = own.double()
    return codes


def _from_folds(
    sources: Sequence[Callable[[slice], Component]],
    held: Sequence[np.ndarray],
    chosen: bool,
    rows: slice,
) -> Component:
    """The components of some rows, each from its own fold."""
    parts = []
    for source, own in zip(sources, held, strict=True):
        start, stop = own.searchsorted([rows.start, rows.stop]).tolist()
        if stop > start:
            parts.append((source(slice(start, stop)), own[start:stop] - rows.start))
    joined = JoinedRows(parts)
    joined.chosen = chosen
    return joined
