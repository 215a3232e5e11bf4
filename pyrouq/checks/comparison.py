"""Compare fits on the same rows: with each other, or with a baseline that ignores the inputs."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import stats

from pyrouq.checks.calibration import output_column
from pyrouq.checks.cross_validation import cross_validate, split_key
from pyrouq.checks.result import ALPHA, Check
from pyrouq.checks.scores import row_terms, standard_error, summarise
from pyrouq.core.settings import check_probability
from pyrouq.data.batch import Batch
from pyrouq.data.frames import as_frame, has_names, match_columns
from pyrouq.data.pairing import same_targets
from pyrouq.data.rows import PER_ROW, row_index, take_rows, with_per_row
from pyrouq.errors import InputError, UnsupportedError, warn
from pyrouq.fitting import Fit
from pyrouq.fitting.loo import check_fit, comparable, leave_one_out
from pyrouq.prediction import Prediction
from pyrouq.prediction.footing import comparable_log_probs, gives_probabilities
from pyrouq.prediction.prediction import check_prediction
from pyrouq.program.model import BoundProgram
from pyrouq.protocols.abilities import group_levels
from pyrouq.protocols.component import attempt
from pyrouq.supervised import Supervised, noisy_inputs_of

_RANKED_BY = ("nll", "crps", "interval_score", "rmse", "brier")
_SHOWN = (*_RANKED_BY, "coverage", "width", "accuracy", "ece")
_BY_NAME = "For a fit with args=, x is a dict of the arguments by name, and y the observed one."
_PROPER = {"brier": "Brier score", "crps": "CRPS", "interval_score_90": "90% interval score"}


def compare(
    fits: Mapping[Any, Fit | Prediction],
    x: Any = None,
    y: Any = None,
    *,
    by: str | None = None,
    level: float = 0.9,
    folds: int | None = None,
    fold_by: Any = None,
    time: Any = None,
    **per_row: Any,
) -> pd.DataFrame:
    """One table of scores, best first, with each fit's paired difference from the best.

    ``diff`` is how much worse a fit is for each row, and ``diff_se`` its standard error, from the
    same rows for both. A difference of under two standard errors decides nothing. Where
    one fit gives a row a probability, as of a count, another's density is summed over what rounds
    to that count, or over all that is past a bound such as 0.

    Parameters
    ----------
    fits
        By name. With held-out rows, a stack, or a `Prediction` for them, serves as well.
    x, y
        Held-out rows. Without them, ``nll`` is from PSIS-LOO on the training rows (Vehtari et al.
        2017), with a warning where Pareto k says not to trust it. It is of the target alone, with
        row effects integrated out, and ``weights=`` counted as repeats.
    by
        The loss to rank by: ``nll``, or else the first that every fit has.
    folds, fold_by, time
        With `folds`, `x` and `y` are the training rows, and each fit's model and method are fitted
        again on the same folds. The other two are `by` and `time` of `uq.checks.cross_validate`.
    **per_row
        For ``fit.predict``, such as ``offset``; with `folds`, for `uq.fit`. ``weights`` count as
        repeats in the scores too. After a fit with ``x_sd``, held-out rows are taken to be measured
        as the training rows were, unless they have their own.

    Examples
    --------
    >>> y = np.random.default_rng(0).normal(size=100)
    >>> sds = {"narrow": 0.5, "right": 1.0}
    >>> list(compare({k: Prediction.from_gaussians(0 * y, sd) for k, sd in sds.items()}, y=y).index)
    ['right', 'narrow']
    """
    if not isinstance(fits, Mapping) or not fits:
        raise InputError("fits must be a dict by name, as in {'nuts': fit, 'svi': other}.")
    if y is None and x is not None:
        raise InputError("Give y along with x, or neither to compare by LOO.")
    weights = per_row.get("weights")
    if folds is not None:
        fits, rows = _cross_validated(fits, x, y, folds=folds, by=fold_by, time=time, **per_row)
        y, weights = take_rows(y, rows), take_rows(weights, rows)
        y, weights = (v.to_numpy() if isinstance(v, pd.Series) else v for v in (y, weights))
    elif fold_by is not None or time is not None:
        raise InputError("fold_by= and time= say how to cut folds: give folds=5 too.")
    extra: dict[Any, dict[str, Any]] = {}
    counts = None
    if y is None:
        terms, extra, counts = _by_loo(fits)
    else:
        terms, pred = _held_out(fits, x, y, level, per_row)
        if weights is not None:
            terms, counts = _weighted(terms, pred, weights)
    first = next(iter(terms.values()))
    shared = [k for k in first if all(k in t for t in terms.values())]
    losses = [k for stem in _RANKED_BY for k in shared if k.startswith(stem)]
    if not losses or by not in (None, *losses):
        raise InputError(f"by={by!r}: the losses that all these fits have are {losses}.")
    by = by or losses[0]
    order = sorted(terms, key=lambda name: np.average(terms[name][by], weights=counts))
    best, records = terms[order[0]][by], []
    for name in order:
        value, se = _summary(by, terms[name][by], counts)
        paired = _linear(by, terms[name][by], counts) - _linear(by, best, counts)
        others = {
            k: _summary(k, t, counts)[0]
            for k, t in terms[name].items()
            if k != by and k.startswith(_SHOWN) and not k.startswith("ece_")
        }
        difference = {"diff": value - _summary(by, best, counts)[0]}
        difference["diff_se"] = _summary("", paired, counts)[1]
        records.append({by: value, f"{by}_se": se, **difference, **others, **extra.get(name, {})})
    return pd.DataFrame(records, pd.Index(order, name="fit", tupleize_cols=False))


def _summary(name: str, terms: np.ndarray, counts: np.ndarray | None) -> tuple[float, float]:
    """A score and its standard error, with each row repeated `counts` times."""
    if counts is None:
        return summarise(name, terms)
    mean, n = float(np.average(terms, weights=counts)), counts.sum()
    n = n if n > 1 else len(counts)
    linear = _linear(name, terms, counts)
    se = float(np.sqrt(np.cov(linear, aweights=counts, ddof=0) / (n - 1)))
    return mean**0.5 if name.startswith("rmse") else mean, se


def _weighted(
    terms: dict[Any, dict[str, np.ndarray]], pred: Prediction, weights: Any
) -> tuple[dict[Any, dict[str, np.ndarray]], np.ndarray]:
    """The terms of the rows that count, and their counts. The ECE's terms cannot be weighted."""
    given = pred.rows.aligned(weights, "weights") if np.ndim(weights) else weights
    rows = with_per_row(Batch(torch.empty(len(pred))), torch.float64, weights=given)
    counts = np.asarray(rows.weights)
    return {
        name: {k: t[counts > 0] for k, t in own.items() if not k.startswith("ece")}
        for name, own in terms.items()
    }, counts[counts > 0]


def _cross_validated(
    fits: Mapping[Any, Any], x: Any, y: Any, **options: Any
) -> tuple[dict[Any, Prediction], np.ndarray]:
    """Each fit's predictions from refits, and the positions of the rows that have one."""
    if x is None or y is None:
        raise InputError(
            "folds= refits the models, and so needs the training rows, x and y. " + _BY_NAME
        )
    preds = {}
    for name, fit in fits.items():
        bound = check_fit(fit, f"With folds=, fits[{name!r}]").bound
        for lacking in (k for k in PER_ROW if getattr(bound.batch, k) is not None):
            if options.get(lacking) is None:
                raise InputError(f"fits[{name!r}] was fitted with {lacking}=: give that here too.")
        if (noisy := noisy_inputs_of(bound)) and options.get("x_sd") is None:
            raise InputError(f"fits[{name!r}] was fitted with x_sd=: give that here too.")
        own: dict[str, Any] = {"groups": list(group_levels(bound)) or None}
        if not isinstance(bound, Supervised):
            own |= {"target": bound.target_site, "kind": bound.kind.name}
        data = {"x": _columns_read(bound, x), "y": y}
        if isinstance(bound, BoundProgram) and (signature := bound.arguments.signature):
            if not isinstance(x, Mapping):
                raise InputError(_BY_NAME)
            data = dict(zip(("args", "kwargs"), signature.spread(x, y), strict=True))
        keys = {k: split_key(x, options[k], k) for k in ("by", "time") if options[k] is not None}
        keys |= {} if noisy else {"x_sd": None}  # It would make the refits another model.
        preds[name] = cross_validate(bound.source, method=fit.method, **data | own | options | keys)
    index = row_index(x, len(as_frame(y, "y")))
    if len(predicted := next(iter(preds.values())).index) == len(index):
        return preds, np.arange(len(index))
    if not index.is_unique:
        raise InputError("x's row labels repeat, so rows cannot be matched: reset its index.")
    return preds, index.get_indexer(predicted)


def _columns_read(bound: Any, x: Any) -> Any:
    """Only the columns that this model was fitted to, as models may differ in those."""
    labels = [field.label for field in bound.schema.fields]
    if not isinstance(x, pd.DataFrame) or not labels or not has_names(x):
        return x
    return x.iloc[:, match_columns(map(str, labels), map(str, x.columns), "x")]


def _linear(name: str, terms: np.ndarray, counts: np.ndarray | None) -> np.ndarray:
    """Terms that vary as the score does: the delta method, for a root."""
    if not name.startswith("rmse"):
        return terms
    return terms / (2 * np.average(terms, weights=counts) ** 0.5 or 1)


def _held_out(
    fits: Mapping[Any, Any], x: Any, y: Any, level: float, per_row: dict[str, Any]
) -> tuple[dict[Any, dict[str, np.ndarray]], Prediction]:
    """Each fit's terms, and one of the predictions."""
    predictions = {}
    for name, fit in fits.items():
        if not isinstance(fit, Prediction):
            if not hasattr(fit, "predict"):
                check_fit(fit, f"fits[{name!r}]")
            if x is None:
                raise InputError(f"fits[{name!r}] is a Fit: give the held-out x along with y.")
            if isinstance(fit, Fit) and was_trained_on(fit, y):
                warn(
                    f"These are the training rows of {name!r}, which favour whatever overfits. "
                    "Give held-out rows, or none to compare by LOO."
                )
        pred = fit if isinstance(fit, Prediction) else fit.predict(x, **as_measured(fit, per_row))
        predictions[name] = check_prediction(pred, f"What fits[{name!r}] predicts")
    if len({p.classes is None for p in predictions.values()}) > 1:
        raise InputError("Some fits predict classes and others numbers: compare each kind apart.")
    terms = {name: row_terms(pred, y, level) for name, pred in predictions.items()}
    pred, scored = predictions[name], {k: p for k, p in predictions.items() if "nll" in terms[k]}
    if pred.classes is None:
        values = pred.rows.read(y)
        found = attempt(lambda: comparable_log_probs(list(scored.values()), values))
        mixed = len(set(map(gives_probabilities, scored.values()))) > 1
        if found is None or (mixed and (values % 1).any()):
            warn("Some fits give probabilities of counts and others densities, so nll is left out.")
            return {k: {s: v for s, v in t.items() if s != "nll"} for k, t in terms.items()}, pred
        for name, cells in zip(scored, found, strict=True):
            terms[name] |= {} if cells is None else {"nll": -cells.numpy()}
    return terms, pred


def _by_loo(fits: Mapping[Any, Any]) -> tuple[dict[Any, Any], dict[Any, Any], np.ndarray]:
    """The terms of the rows that all fits count, what to show of each fit, and the rows' counts."""
    loos, extra = {}, {}
    for name, fit in fits.items():
        check_fit(fit, f"With no y, fits[{name!r}]").require_rows("LOO")
        _require_same_targets(next(iter(fits.items())), (name, fit))
        try:
            loos[name] = loo = leave_one_out(fit)
        except UnsupportedError as error:
            raise UnsupportedError(f"fits[{name!r}]: {error}") from None
        extra[name] = {"max_pareto_k": loo.pareto_k.max(), "unreliable_rows": loo.unreliable}
        extra[name]["approximate"] = fit.draws.kind == "approximation"
    n = min(len(loo.counts) for loo in loos.values())  # A longer lag leaves out more first rows.
    counts = np.stack([loo.counts[-n:] for loo in loos.values()])
    shared = (counts > 0).all(0)
    if not (shared.any() and np.allclose(counts[:, shared], counts[0, shared])):
        raise InputError(
            "These fits have different weights, or no row in common, so their LOO scores cannot be "
            "compared. Give held-out rows."
        )
    if any((loo.counts > 0).sum() > shared.sum() for loo in loos.values()):
        warn(f"The fits count different rows, and are compared on the {shared.sum():,} they share.")
    scores = zip(loos, comparable(list(loos.values())), strict=True)
    terms = {name: {"nll": -log_prob[-n:][shared]} for name, log_prob in scores}
    for name, loo in loos.items():
        loo.doubt(repr(name))
    return terms, extra, counts[0, shared]


def _require_same_targets(*named: tuple[Any, Fit]) -> None:
    (first, a), (second, b) = ((name, fit.bound) for name, fit in named)
    same, why = a.batch.n_rows == b.batch.n_rows, "targets"
    if a.observed is not None and b.observed is not None:
        n = (min if same else max)(len(a.observed), len(b.observed))
        same = same_targets(b.observed[-n:], a.observed[-n:])
        codes = [bound.censoring(bound.batch) for bound in (a, b)]
        if same and codes[0] is not None and codes[1] is not None:
            same, why = bool((codes[0][-n:] == codes[1][-n:]).all()), "censoring"
    if not same:
        raise InputError(
            f"{first!r} and {second!r} were fitted to different {why}, so their LOO scores "
            "cannot be compared. Give held-out rows."
        )


def as_measured(fit: Any, per_row: Mapping[str, Any]) -> dict[str, Any]:
    """For held-out rows. After a fit with `x_sd`, they have its own unless they say otherwise."""
    noisy = isinstance(fit, Fit) and noisy_inputs_of(fit.bound)
    if not noisy or per_row.get("x_sd") is not None:
        return dict(per_row)
    bound: Any = fit.bound
    sd, encoder = bound.batch.extras["x_sd"], bound.encoder
    if not fit.has_rows or (sd != sd[0]).any():
        raise InputError(
            "The model was fitted with x_sd=, so give these rows' own: x_sd=0 if they are exact."
        )
    found = sd[0].double().numpy() * encoder.scale
    if encoder.form != "table":
        return {**per_row, "x_sd": found.reshape(encoder.shape or -1)}
    return {**per_row, "x_sd": {k: v for k, v in zip(encoder.sources, found, strict=True) if v}}


def was_trained_on(fit: Fit, y: Any) -> bool:
    """Whether `y` is the fit's own training target."""
    return same_targets(training_target(fit), fit.bound.target.read(y))


def training_target(fit: Fit) -> torch.Tensor | None:
    """None where the fit streamed its rows, or was saved without them."""
    try:
        fit.require_rows("This")
    except UnsupportedError:
        return None
    return fit.bound.observed


def baseline(
    pred: Prediction,
    y: Any,
    y_train: Any = None,
    *,
    output: str | None = None,
    alpha: float = ALPHA,
) -> Check:
    """Is the prediction better than the targets' overall distribution, on held-out rows?

    That baseline is calibrated, and of no use. The test is a paired one of the CRPS, or for
    classes the Brier score (Diebold and Mariano 1995). A prediction of quantiles alone is tested by
    its interval score. ``skill`` is 1 − model / baseline.

    Parameters
    ----------
    y_train
        The targets that the baseline learns from. By default `y`, which flatters it a little.

    Examples
    --------
    >>> y = np.random.default_rng(0).normal(size=200)
    >>> baseline(Prediction.from_gaussians(0 * y, 1), y).ok
    False
    """
    values = check_prediction(pred).rows.read(y)
    known = values if y_train is None else pred.target.read(y_train)
    return against_marginal(pred, y, row_terms(pred, y), known.numpy(), output, alpha)


def against_marginal(
    pred: Prediction,
    y: Any,
    ours: Mapping[str, np.ndarray],
    known: np.ndarray,
    output: str | None,
    alpha: float,
) -> Check:
    """As `baseline`, given `pred`'s `row_terms`, and the training targets as numbers or codes."""
    column, alpha = output_column(pred.target, output), check_probability(alpha, "alpha")
    if pred.censored_rows(pred.rows.read(y)) is not None:
        raise UnsupportedError(
            "The baseline is judged by the CRPS, which needs exact values of y, and some of these "
            "are censored. Fit a model with a constant x, and set it beside this one in "
            "uq.compare, whose log score allows for censoring."
        )
    values = pred.rows.read(y).numpy().reshape(len(pred), -1)[:, column]
    known = known.reshape(len(known), -1)[:, column]
    if pred.classes:
        shares = (np.bincount(known, minlength=len(pred.classes)) + 0.5) / (
            len(known) + len(pred.classes) / 2
        )
        constant = Prediction.from_probs(np.tile(shares, (len(pred), 1)))
        theirs = row_terms(constant, values, metrics=["brier", "nll", "accuracy"])
    else:
        theirs = _marginal_terms(np.sort(known), values)
    suffix = f"[{output}]" if len(pred.target.names) > 1 else ""
    names = [name for name in theirs if name + suffix in ours]
    if not names or names[0] not in _PROPER:
        raise UnsupportedError(
            "The baseline is judged by the CRPS or by the 90% interval, and this prediction has "
            "neither. Fit the head with levels from 0.05 to 0.95."
        )
    table = pd.DataFrame(
        [(summarise(k, ours[k + suffix])[0], summarise(k, theirs[k])[0]) for k in names],
        names,
        ["model", "baseline"],
    )
    gain = theirs[names[0]] - ours[names[0] + suffix]
    se, total = standard_error(gain), theirs[names[0]].mean()
    z = gain.mean() / se if se > 0 else 0.0
    p_value = float(stats.t.sf(z, max(len(gain) - 1, 1)))
    skill = float(gain.mean() / total) if total else 0.0
    skill_se = standard_error(gain - skill * theirs[names[0]]) / (total or 1)
    verdict = "better than" if p_value <= alpha else "no better than"
    verdict = "worse than" if 1 - p_value <= alpha else verdict
    model, marginal = table.iloc[0]
    message = (
        f"The model is {verdict} a baseline that ignores the inputs: its "
        f"{_PROPER[names[0]]} is {model:.3g} against "
        f"{marginal:.3g}, a skill of {skill:.1%}" + (f" ± {skill_se:.1%}." if skill_se > 0 else ".")
    )
    return Check("baseline", p_value <= alpha, message, table, p_value, {"skill": skill})


def _marginal_terms(known: np.ndarray, y: np.ndarray) -> dict[str, np.ndarray]:
    """Scores of the empirical distribution of `known`, which is sorted."""
    n, y, known = len(known), y - known.mean(), known - known.mean()
    below, sums = known.searchsorted(y), np.r_[0, known.cumsum()]
    distance = ((2 * below - n) * y + sums[-1] - 2 * sums[below]) / n
    lower, upper = np.quantile(known, [0.05, 0.95])
    return {
        "crps": distance - (2 * np.arange(n) - n + 1) @ known / n**2,
        "interval_score_90": upper - lower + np.abs(y - y.clip(lower, upper)) / 0.05,
        "rmse": y**2,
        "width_90": np.full(len(y), upper - lower),
    }
