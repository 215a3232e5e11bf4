"""Which inputs matter? By how much the held-out score suffers when each is scrambled."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import special, stats
from scipy.sparse.csgraph import connected_components

from pyrouq.checks.comparison import as_measured, was_trained_on
from pyrouq.checks.result import Check
from pyrouq.checks.scores import row_terms, standard_error
from pyrouq.core.isolation import resolve_seed
from pyrouq.core.settings import check_choice, check_count, check_probability
from pyrouq.data.frames import as_array, as_frame, column_names, is_table, listing
from pyrouq.errors import InputError, UnsupportedError, UQWarning, warn
from pyrouq.fitting import Fit
from pyrouq.posthoc.augmentation import predictor
from pyrouq.posthoc.stacking import Stack
from pyrouq.protocols.abilities import Conditioned

_LOSSES = {
    "nll": "the log loss",
    "crps": "the CRPS",
    "interval_score_90": "the 90% interval score",
    "brier": "the Brier score",
}
_MOST_INPUTS, _MOST_LEVELS, _MOST_DONORS = 200, 10, 3_000
_RELATED, _FOLDS = 0.7, 10


def importance(
    fit: Any,
    x: Any,
    y: Any,
    *,
    score: str | None = None,
    repeats: int = 5,
    draws: int | None = None,
    level: float = 0.9,
    seed: int | None = 0,
    **per_row: Any,
) -> Check:
    """What each input adds to the others, on held-out rows.

    ``importance`` is the rise in the loss for each row when the input is swapped for that of
    another row. Swaps are between rows for which the other inputs predict much the same value, so
    they make no impossible rows, and an input gets no credit for what it shares with another
    (conditional permutation; Strobl et al. 2008). ``lower`` and ``upper`` allow for the sample of
    rows, and not for a refit.

    Two inputs that say the same thing each add little. So ``related`` names those that are strongly
    correlated with this one, and ``together`` is the importance of them all, swapped as one. The
    check fails if no input or set of them matters beyond chance.

    Parameters
    ----------
    fit
        A `Fit`, a stack, or any function from inputs to a `Prediction`.
    score
        "nll", "crps", "interval_score_90" or "brier". By default the first that can be had.
    repeats, draws
        The swaps for each row, and the most posterior draws to use: 100, or 16 for an exact GP.
    **per_row
        For ``fit.predict``, such as ``offset``.

    Examples
    --------
    >>> from pyrouq import Prediction
    >>> x = np.random.default_rng(0).normal(size=(300, 2))
    >>> model = lambda x: Prediction.from_gaussians(2 * x[:, 1], sd=1.0)
    >>> (importance(model, x, 2 * x[:, 1]).table.lower > 0).to_dict()
    {'x1': True, 'x0': False}
    """
    table, rebuilt = _columns(x, len(as_frame(y, "y")))
    seed, tail = resolve_seed(seed), (1 - check_probability(level)) / 2
    rng, repeats = np.random.default_rng(seed), check_count(repeats, "repeats")
    dear = isinstance(fit, Fit) and isinstance(fit.bound, Conditioned)
    most = (16 if dear else 100) if draws is None else check_count(draws, "draws")
    options = {"draws": most, "seed": seed, **as_measured(fit, per_row)}
    predict = partial(fit.predict, **options) if isinstance(fit, Fit | Stack) else predictor(fit)
    pred = predict(x)
    y = pred.rows.aligned(y, "y")
    if isinstance(fit, Fit) and was_trained_on(fit, y):
        warn("These are the training rows, where noise can seem to matter. Give held-out rows.")
    score, before = _loss(pred, y, score)

    def rise(columns: list[int]) -> np.ndarray:
        """For each row."""
        donors, total = _donors(features, columns, repeats, rng), np.zeros(len(table))
        for rows in donors:
            swapped = table.copy()
            for j in columns:
                swapped.isetitem(j, table.iloc[rows, j].set_axis(table.index))
            total += row_terms(predict(rebuilt(swapped)), y, metrics=[score])[score] - before
        return total / repeats

    features = [_features(column) for _, column in table.items()]
    names, sets = column_names(table, "x"), _related_sets(features)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UQWarning)  # The rows as they were have had them once.
        alone = [rise([j]) for j in range(len(names))]
        jointly = {own: rise(list(own)) for own in dict.fromkeys(sets) if len(own) > 1}
    t = stats.t.isf(tail, max(len(table) - 1, 1))
    means, errors = np.mean(alone, 1), np.array([standard_error(terms) for terms in alone])
    columns = {
        "importance": means,
        "lower": means - t * errors,
        "upper": means + t * errors,
        "together": [jointly.get(own, alone[j]).mean() for j, own in enumerate(sets)],
        "related": [", ".join(names[i] for i in own if i != j) for j, own in enumerate(sets)],
    }
    result = pd.DataFrame(columns, pd.Index(names, name="input"))
    result = result.sort_values("importance", ascending=False, kind="stable")
    tried = [*alone, *jointly.values()]
    z = max(terms.mean() / (standard_error(terms) or np.inf) for terms in tried)
    p_value = float(min(1, len(tried) * stats.t.sf(z, max(len(table) - 1, 1))))
    details = {"level": level, "score": _LOSSES[score]}
    ok = p_value <= tail
    return Check("importance", ok, _message(result, ok, details), result, p_value, details)


def _message(table: pd.DataFrame, ok: bool, details: Mapping[str, Any]) -> str:
    if not ok:
        return "No input improves the predictions of these rows beyond chance."
    top, clear = table.iloc[0], int((table.lower > 0).sum())
    message = (
        f"Given the other inputs, {top.name} adds most: scrambling it raises {details['score']} by "
        f"{top.importance:.3g} ({top.lower:.3g} to {top.upper:.3g}). The {details['level']:.0%} "
        f"interval is above zero for {clear} of the {len(table)} inputs."
    )
    shared = table[table.related != ""]
    if len(shared):
        most = shared.iloc[shared.together.argmax()]
        message += (
            f" {most.name} is closely related to {most.related}, so each may add little alone: "
            f"scrambled together, they raise it by {most.together:.3g}."
        )
    return message


def _loss(pred: Any, y: Any, score: str | None) -> tuple[str, np.ndarray]:
    if score is not None:
        return score, row_terms(pred, y, metrics=[check_choice(score, "score", _LOSSES)])[score]
    for name in ("nll", "brier") if pred.classes else ("nll", "crps", "interval_score_90"):
        try:
            terms = row_terms(pred, y, metrics=[name])[name]
        except UnsupportedError:
            continue
        if np.isfinite(terms).all():
            return name, terms
    raise UnsupportedError(f"This prediction has no finite score among {listing(_LOSSES)}.")


def _columns(x: Any, n_rows: int) -> tuple[pd.DataFrame, Callable[[pd.DataFrame], Any]]:
    """`x` as a table, and a function from such a table back to the form of `x`."""
    rebuilt: Callable[[pd.DataFrame], Any]
    if is_table(x):
        table, rebuilt = as_frame(x, "x"), lambda t: t.iloc[:, 0] if np.ndim(x) == 1 else t
    elif isinstance(x, Mapping):
        own = {k: v for k, v in x.items() if np.ndim(v) == 1 and len(v) == n_rows}
        table, rebuilt = as_frame(own, "x"), lambda t: {**x, **{k: t[k].to_numpy() for k in own}}
    elif isinstance(x, tuple) or np.ndim(x) > 2:
        raise UnsupportedError("Importance is of columns: give x as a table, a matrix or a dict.")
    else:
        table = pd.DataFrame(as_array(x, "x"))
        rebuilt = lambda t: t.to_numpy().reshape(np.shape(x))  # noqa: E731
    if len(table) < 10 or not 0 < table.shape[1] <= _MOST_INPUTS:
        raise InputError(
            f"x has shape {table.shape}: give 10 or more held-out rows, with 1 to {_MOST_INPUTS} "
            "columns."
        )
    return table, rebuilt


def _features(column: pd.Series) -> np.ndarray:
    """``(row, feature)``, centred: a number's normal score, or a 0/1 for each common label."""
    if column.dtype.kind in "iufmM":
        scores = special.ndtri((column.rank().astype(float) - 0.5) / column.count())
        found = np.nan_to_num(np.asarray(scores))[:, None]
    else:
        text = column.astype(str).to_numpy()
        counts = pd.Series(text).value_counts()
        found = text[:, None] == counts.index[counts > 2][:_MOST_LEVELS].to_numpy()
        found = found[:, :1] * 2.0 if len(counts) == 2 else found * 2.0
    return found - found.mean(0)


def _related_sets(features: list[np.ndarray]) -> list[tuple[int, ...]]:
    """For each column, those that a chain of strong correlations joins it to, and itself."""
    bases = []
    for own in features:
        u, s, _ = np.linalg.svd(own, full_matrices=False)
        bases.append(u[:, s > 1e-8])
    # The mean squared canonical correlation, which for two numbers is their correlation squared.
    shared = [
        [np.square(a.T @ b).sum() / max(1, min(a.shape[1], b.shape[1])) for b in bases]
        for a in bases
    ]
    _, which = connected_components(np.array(shared) >= _RELATED**2, directed=False)
    return [tuple(np.flatnonzero(which == own).tolist()) for own in which]


def _donors(
    features: list[np.ndarray], columns: list[int], repeats: int, rng: np.random.Generator
) -> np.ndarray:
    """``(repeat, row)``: for each row, others whose other inputs predict these columns alike."""
    own, n = np.hstack([features[j] for j in columns]), len(features[0])
    others = [f for j, f in enumerate(features) if j not in columns]
    linear = np.hstack([np.zeros((n, 0)), *others])
    squares = np.hstack([linear, *(f**2 - (f**2).mean() for f in others if f.shape[1] == 1)])
    folds = rng.permutation(n) % _FOLDS
    tries = [_cross_fit(z, own, r, folds) for z in (linear, squares) for r in (0.1, 0.1 * n)]
    best = min(tries, key=lambda fitted: np.square(own - fitted).sum())
    if np.square(own - best).sum() >= 0.98 * np.square(own).sum():
        return (np.arange(n) + rng.integers(1, n, (repeats, n))) % n
    # The jitter breaks ties, so that equal rows do not all turn to the same few.
    places, k = torch.tensor(best + 1e-6 * rng.normal(size=best.shape)), int(np.clip(n / 20, 3, 10))
    pool = torch.tensor(rng.permutation(n)[:_MOST_DONORS])
    nearest = [
        pool[torch.cdist(part, places[pool]).topk(k + 1, largest=False).indices[:, 1:]]
        for part in places.split(1000)
    ]
    return torch.cat(nearest).numpy()[np.arange(n), rng.integers(k, size=(repeats, n))]


def _cross_fit(z: np.ndarray, values: np.ndarray, ridge: float, folds: np.ndarray) -> np.ndarray:
    """Each row's values by ridge regression on the other folds.

    Leaving out one row at a time would not do. Among rows with equal `z`, that fit is a function of
    the row's own value, so each would swap with its like, and nothing would change.
    """
    gram, moments = z.T @ z + ridge * np.eye(z.shape[1]), z.T @ values
    fitted = np.zeros(values.shape)
    for own in (folds == k for k in range(_FOLDS)):
        part = z[own]
        fitted[own] = part @ np.linalg.solve(gram - part.T @ part, moments - part.T @ values[own])
    return fitted
