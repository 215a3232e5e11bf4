"""Do stated probabilities come true as often as they say?"""

from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from pyrouq.checks import bands
from pyrouq.checks.ece import Binning, bin_of
from pyrouq.checks.result import ALPHA, Check
from pyrouq.data.target import Target
from pyrouq.errors import InputError, UnsupportedError
from pyrouq.prediction import Prediction
from pyrouq.prediction.arguments import check_choice, check_count, check_probability
from pyrouq.prediction.pit import pit_values
from pyrouq.prediction.prediction import check_prediction


def pit(
    pred: Prediction, y: Any, *, output: str | None = None, alpha: float = ALPHA, seed: int = 0
) -> Check:
    """Is F(y) uniform over held-out rows? This sees bias as well as the wrong width.

    The probability integral transform (Dawid 1984) is randomised for counts and classes, by
    `seed`. `output` names the target where there are several, and `alpha` is the chance of
    failing a correct model. ``details["values"]`` has each row's F(y).

    Examples
    --------
    >>> y = np.random.default_rng(0).normal(size=200)
    >>> [pit(Prediction.from_gaussians(0 * y + bias, 1), y).ok for bias in (0, 1)]
    [True, False]
    """
    return uniformity("pit", uniforms(pred, y, output, seed), alpha)


def uniformity(name: str, u: np.ndarray, alpha: float, **details: Any) -> Check:
    table, p_value = bands.ecdf_band(u, check_probability(alpha, "alpha"))
    gap = float((table.observed - table.expected).abs().max())
    if p_value > alpha:
        message = (
            f"The targets fall in their predicted distributions as they should. {_power(table)}"
        )
    else:
        message = (
            f"The predicted distributions are {bands.shape_of(u)}: their stated probabilities "
            f"are off by up to {gap:.0%}."
        )
    return Check(
        name, p_value > alpha, message, table, p_value, {"values": u, "gap": gap, **details}
    )


def coverage(
    pred: Prediction, y: Any, *, output: str | None = None, alpha: float = ALPHA, seed: int = 0
) -> Check:
    """Do central intervals of every level hold that share of held-out targets?

    For counts, a target on an interval's edge is counted in part, so that a correct model passes.
    The arguments are those of `pit`.

    Examples
    --------
    >>> y = np.random.default_rng(0).normal(size=200)
    >>> coverage(Prediction.from_gaussians(0 * y, 0.5), y).message[:24]
    'Intervals are too narrow'
    """
    _needs_numbers(pred, "coverage")
    depth = np.abs(2 * uniforms(pred, y, output, seed) - 1)
    least, most = pred.chunks.first.component.quantile_range
    levels = tuple(v for v in bands.GRID if v <= 2 * min(0.5 - least, most - 0.5) + 1e-9)
    table, p_value = bands.ecdf_band(depth, check_probability(alpha, "alpha"), levels or (0.5,))
    narrow, wide = (table.observed < table.lower).any(), (table.observed > table.upper).any()
    excess = np.maximum(table.lower - table.observed, table.observed - table.upper)
    fault = {(True, False): "too narrow", (False, True): "too wide"}.get((narrow, wide))
    at_90 = table.iloc[(table.expected - 0.9).abs().argmin()]
    shown = at_90 if p_value > alpha or excess[at_90.name] > 0 else table.iloc[excess.argmax()]
    held = f"the {shown.expected:.0%} intervals hold {shown.observed:.1%} of {len(depth):,} rows."
    if p_value > alpha:
        message = f"Intervals are as wide as they should be: {held} {_power(table)}"
    else:
        message = f"Intervals are {fault or 'the wrong shape'}: {held}"
    gap = float((table.observed - table.expected).abs().max())
    return Check("coverage", p_value > alpha, message, table, p_value, {"gap": gap})


def qq(
    pred: Prediction, y: Any, *, output: str | None = None, alpha: float = ALPHA, seed: int = 0
) -> Check:
    """Are the normalised errors standard normal? This is the check that sees the tails.

    They are Φ⁻¹(F(y)), which for one Gaussian is (y − mean) / sd, and stays right for any other
    shape (Dunn and Smyth 1996). Rank j of n is set against Φ⁻¹((j − ½) / n). The arguments are
    those of `pit`, and ``details["values"]`` has each row's error, cut off at ±8.

    Examples
    --------
    >>> y = np.random.default_rng(0).standard_t(2, size=200)
    >>> qq(Prediction.from_gaussians(0 * y, 1), y).ok
    False
    """
    _needs_numbers(pred, "qq")
    u = uniforms(pred, y, output, seed).clip(*special.ndtr([-8, 8]))
    table, p_value = bands.order_band(u, check_probability(alpha, "alpha"))
    z = special.ndtri(u)
    message = (
        f"Normalised errors {'look' if p_value > alpha else 'are not'} standard normal: their mean "
        f"is {z.mean():.2f}, their sd {z.std():.2f}, and {(abs(z) > 3).sum():,} of {len(z):,} are "
        f"beyond ±3, where {0.0027 * len(z):.1f} would be usual."
    )
    return Check("qq", p_value > alpha, message, special.ndtri(table), p_value, {"values": z})


def reliability(
    pred: Prediction,
    y: Any,
    *,
    of_class: Any = None,
    bins: int = 10,
    binning: Binning = "mass",
    alpha: float = ALPHA,
) -> Check:
    """The reliability diagram: in each bin of stated probability, how often did it come true?

    Parameters
    ----------
    of_class
        The class whose probability is checked. By default, the second of two classes, or with
        more, whichever was predicted (Guo et al. 2017).
    bins, binning
        Bins of equal "mass" or equal "width". Equal masses have at least 20 rows each.

    Examples
    --------
    >>> reliability(Prediction.from_probs([0.99] * 100), [1] * 70 + [0] * 30).message[:31]
    'Probabilities are overconfident'
    """
    codes, probs = check_prediction(pred).chunks.read(y).numpy(), pred.probs.to_numpy()
    classes, bins = list(pred.classes or ()), check_count(bins, "bins")
    alpha = check_probability(alpha, "alpha")
    if check_choice(binning, "binning", ("mass", "width")) == "mass":
        bins = max(1, min(bins, len(pred) // 20))
    if of_class is None and len(classes) > 2:
        stated, happened = probs.max(1), probs.argmax(1) == codes
    elif of_class is None or of_class in classes:
        k = 1 if of_class is None else classes.index(of_class)
        stated, happened, of_class = probs[:, k], codes == k, classes[k]
    else:
        raise InputError(f"of_class={of_class!r}: choose from {classes}.")
    rows = pd.DataFrame({"expected": stated.clip(0, 1), "observed": happened})
    grouped = rows.groupby(bin_of(stated, bins, binning))
    table = grouped.mean().assign(rows=grouped.size()).reset_index(drop=True)
    n, expected = table.rows.to_numpy(), table.expected.to_numpy()
    # A gap with one sign in every bin shows best in their sum, which gets half of alpha.
    table["lower"], table["upper"] = bands.binomial_band(n, expected, alpha / 2 / len(n))
    in_bins = bands.binomial_p(np.round(table.observed.to_numpy() * n), n, expected).min()
    right, confidence = probs.argmax(1) == codes, probs.max(1).clip(0, 1)
    overall = bands.binomial_p(right.sum(), len(right), confidence.mean())
    p_value = float(min(1, 2 * len(n) * in_bins, 2 * overall))
    gap = float(np.average((table.observed - table.expected).abs(), weights=n))
    fault = "overconfident" if confidence.mean() > right.mean() else "underconfident"
    fault = fault if overall < 0.05 else "miscalibrated"
    message = (
        f"Probabilities {'match the outcomes' if p_value > alpha else 'are ' + fault}: the model "
        f"is {confidence.mean():.1%} sure on average, and right on {right.mean():.1%} of "
        f"{len(right):,} rows. Its calibration error is {gap:.1%}."
    )
    details = {"gap": gap, "class": of_class}
    return Check("reliability", p_value > alpha, message, table, p_value, details)


def uniforms(pred: Prediction, y: Any, output: str | None, seed: int) -> np.ndarray:
    """The PIT of one target."""
    values = check_prediction(pred).chunks.read(y)
    column = output_column(pred.target, output)
    return pit_values(pred, values, seed).reshape(len(pred), -1)[:, column]


def output_column(target: Target, output: str | None) -> int:
    if output is None and len(target.names) == 1:
        return 0
    return target.names.index(check_choice(output, "output", target.names, "name one target; "))


def _needs_numbers(pred: Prediction, check: str) -> None:
    if check_prediction(pred).classes:
        raise UnsupportedError(f"{check} is for numbers. For classes, use uq.checks.reliability.")


def _power(table: pd.DataFrame) -> str:
    blind = float((table.upper - table.lower).max() / 2)
    return f"With this many rows, an error of about {blind:.0%} could go unseen."
