"""Calibrated is not the same as useful: does the model beat one that ignores the inputs?"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from pyrouq.checks.calibration import output_column
from pyrouq.checks.result import ALPHA, Check
from pyrouq.checks.scores import row_terms, standard_error, summarise
from pyrouq.core.settings import check_probability
from pyrouq.errors import UnsupportedError
from pyrouq.prediction import Prediction
from pyrouq.prediction.prediction import check_prediction

_PROPER = {"brier": "Brier score", "crps": "CRPS", "interval_score_90": "90% interval score"}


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
    values = check_prediction(pred).chunks.read(y)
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
    values = pred.chunks.read(y).numpy().reshape(len(pred), -1)[:, column]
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
