"""Does high uncertainty pick out the rows that are wrong, or unfamiliar?"""

from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from pyrouq.checks.calibration import output_column
from pyrouq.checks.result import ALPHA, Check
from pyrouq.core.settings import check_probability
from pyrouq.data.frames import numeric_array
from pyrouq.errors import InputError
from pyrouq.posthoc.reliability import uncertainty
from pyrouq.prediction import Prediction
from pyrouq.prediction.prediction import exact_values


def error_detection(
    pred: Prediction, y: Any, by: Any = "total", *, output: str | None = None, alpha: float = ALPHA
) -> Check:
    """The AUROC of uncertainty as a detector of errors (Hendrycks and Gimpel 2017).

    An error is a wrong class, or one of the largest fifth of absolute errors. The check passes if
    detection beats chance. The table is the ROC curve; ``details`` has ``auroc`` and its ``se``.

    Parameters
    ----------
    by
        "total", "aleatoric" or "epistemic", or your own value for each row. Higher must mean
        less sure, so negate a Trust Score or an internal score.

    Examples
    --------
    >>> pred = Prediction.from_probs([0.9, 0.8, 0.6, 0.55])
    >>> error_detection(pred, [1, 1, 0, 0]).details["auroc"]
    1.0
    """
    loss, score = _losses(pred, y, output), _uncertainty(pred, by, output)
    wrong = loss > (0 if pred.classes else np.quantile(loss, 0.8))
    if wrong.all() or not wrong.any():
        raise InputError(
            f"{'Every' if wrong.any() else 'No'} row is an error, so there are not two kinds to "
            "tell apart. Give more rows."
        )
    return _roc("error_detection", score[~wrong], score[wrong], "errors", alpha)


def ood_detection(
    familiar: Any,
    unfamiliar: Any,
    by: str = "epistemic",
    *,
    output: str | None = None,
    alpha: float = ALPHA,
) -> Check:
    """The AUROC of uncertainty as a detector of out-of-distribution rows.

    `familiar` and `unfamiliar` are predictions for the two kinds of row, or your own uncertainty
    for each row of them. The rest is as in `error_detection`.

    Examples
    --------
    >>> ood_detection([0.1, 0.2, 0.3, 0.6], [0.5, 0.9]).details["auroc"]
    0.875
    """
    negatives, positives = (
        _uncertainty(rows, by, output) if isinstance(rows, Prediction) else _scores(rows, name)
        for name, rows in {"familiar": familiar, "unfamiliar": unfamiliar}.items()
    )
    return _roc("ood_detection", negatives, positives, "unfamiliar rows", alpha)


def risk_coverage(
    pred: Prediction, y: Any, by: Any = "total", *, output: str | None = None, alpha: float = ALPHA
) -> Check:
    """The error on the rows that are kept, as the least sure are set aside.

    Risk is the error rate, or the mean squared error (Geifman and El-Yaniv 2017). The table has it
    beside the best that any order could do, and ``details["aurc"]`` is the area under it. The check
    passes if errors rise with uncertainty beyond chance. `by` is as in `error_detection`.

    Examples
    --------
    >>> pred = Prediction.from_probs([0.9, 0.8, 0.6, 0.55])
    >>> risk_coverage(pred, [1, 1, 1, 0]).table.risk.tolist()
    [0.0, 0.0, 0.0, 0.25]
    """
    loss, score = _losses(pred, y, output), _uncertainty(pred, by, output)
    kept = np.arange(1, len(loss) + 1)
    # Rows that tie share their losses, so that their order in the data cannot matter.
    shared = pd.Series(loss).groupby(score).transform("mean").to_numpy()
    risk = shared[score.argsort()].cumsum() / kept
    table = pd.DataFrame(
        {"kept": kept / len(loss), "risk": risk, "best": np.sort(loss).cumsum() / kept}
    )
    p_value = 1.0
    if len(loss) > 2 and len(set(loss)) > 1 and len(set(score)) > 1:
        p_value = float(stats.spearmanr(score, loss, alternative="greater").pvalue)
    ok, measure = p_value <= check_probability(alpha, "alpha"), "error rate"
    measure = measure if pred.classes else "mean squared error"
    message = (
        f"Errors {'rise' if ok else 'do not clearly rise'} with uncertainty: the {measure} is "
        f"{risk[(len(risk) - 1) // 2]:.3g} on the surest half of the rows, and "
        f"{risk[-1]:.3g} on all."
    )
    details = {"aurc": float(risk.mean()), "measure": measure}
    return Check("risk_coverage", ok, message, table, p_value, details)


def auroc(negatives: np.ndarray, positives: np.ndarray) -> tuple[float, float]:
    """P(a positive scores higher), ties halved, and its standard error (DeLong et al. 1988)."""
    ranks = stats.rankdata(np.r_[positives, negatives])
    wins = (ranks[: len(positives)] - stats.rankdata(positives)) / len(negatives)
    losses = (ranks[len(positives) :] - stats.rankdata(negatives)) / len(positives)
    variance = sum(v.var(ddof=1) / len(v) if len(v) > 1 else np.nan for v in (wins, losses))
    return float(wins.mean()), float(variance**0.5)


def _roc(name: str, negatives: np.ndarray, positives: np.ndarray, what: str, alpha: float) -> Check:
    from sklearn.metrics import roc_curve

    area, se = auroc(negatives, positives)
    ranks = stats.rankdata(np.r_[negatives, positives])
    false_alarms, detections, _ = roc_curve(np.arange(len(ranks)) >= len(negatives), ranks)
    tied = np.ptp(ranks) == 0
    p_value = (
        1.0
        if tied
        else float(stats.mannwhitneyu(positives, negatives, alternative="greater").pvalue)
    )
    ok = p_value <= check_probability(alpha, "alpha")
    message = (
        f"Uncertainty picks out {what} {'better' if ok else 'no better'} than chance: the AUROC "
        f"is {area:.3f} ± {se:.3f}."
    )
    table = pd.DataFrame({"false_alarms": false_alarms, "detections": detections})
    return Check(name, ok, message, table, p_value, {"auroc": area, "se": se})


def _losses(pred: Prediction, y: Any, output: str | None) -> np.ndarray:
    values = exact_values(pred, y, "A row's error").numpy()
    if pred.classes:
        return (pred.probs.to_numpy().argmax(1) != values).astype(float)
    errors = (pred.mean.to_numpy() - values).reshape(len(pred), -1)
    return errors[:, output_column(pred.target, output)] ** 2


def _uncertainty(pred: Prediction, by: Any, output: str | None) -> np.ndarray:
    if not isinstance(by, str):
        return _scores(pred.rows.aligned(by, "by"), "by")
    values = uncertainty(pred, by).to_numpy().reshape(len(pred), -1)
    return values[:, output_column(pred.target, output)]


def _scores(values: Any, name: str) -> np.ndarray:
    """Infinity is in order: it is the Trust Score of a training row."""
    array = np.asarray(values, dtype=np.float64)
    if array.ndim != 1 or not len(array):
        raise InputError(f"{name} has shape {array.shape}: give one number for each row.")
    numeric_array(np.where(np.isinf(array), 0, array), name)
    return array
