"""Calibration: do stated probabilities come true as often as they say?

Each check sets a curve against a simultaneous band (Säilynoja et al. 2022). The curve's statistic
is its least pointwise p-value, whose null distribution is simulated. So a correct model leaves the
band anywhere with probability alpha, and not at each point.
"""

from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import special, stats
from torch import Tensor

from pyrouq.checks.result import ALPHA, Check
from pyrouq.checks.scores import Binning, bin_of
from pyrouq.core.settings import check_choice, check_count, check_probability
from pyrouq.data.target import Target
from pyrouq.errors import InputError, UnsupportedError
from pyrouq.fitting import Fit
from pyrouq.fitting.loo import check_fit, leave_one_out
from pyrouq.prediction import Prediction
from pyrouq.prediction.pit import jitter_for, jittered_cdf, pit_values
from pyrouq.prediction.prediction import check_prediction
from pyrouq.protocols.abilities import UserProgram

_GRID = (0.01, *(np.arange(1, 20) / 20).tolist(), 0.99)


def pit(
    pred: Prediction,
    y: Any,
    *,
    output: str | None = None,
    alpha: float = ALPHA,
    seed: int = 0,
    censored: Any = None,
) -> Check:
    """Is F(y) uniform over held-out rows? This sees bias as well as the wrong width.

    The probability integral transform (Dawid 1984) is randomised for counts and classes, by
    `seed`. `output` names the target where there are several, and `alpha` is the chance of
    failing a correct model. ``details["values"]`` has each row's F(y). A row that is `censored`,
    as in `uq.fit`, gets a random place within its tail.

    Examples
    --------
    >>> y = np.random.default_rng(0).normal(size=200)
    >>> [pit(Prediction.from_gaussians(0 * y + bias, 1), y).ok for bias in (0, 1)]
    [True, False]
    """
    return _uniformity("pit", uniforms(pred, y, output, seed, censored), alpha)


def loo_pit(fit: Fit, *, output: str | None = None, alpha: float = ALPHA, seed: int = 0) -> Check:
    """`pit` with no held-out rows: each training row against the posterior of the others.

    The values share their data, which makes the band somewhat generous (Gabry et al. 2019). It
    warns where Pareto k is high, as it often is for nets. ``details["pareto_k"]`` has each row's.

    Examples
    --------
    >>> import numpy as np, pyrouq as uq
    >>> x, noise = np.random.default_rng(0).normal(size=(2, 200))
    >>> model = uq.BNN(hidden=[], head=uq.heads.Gaussian())
    >>> fit = uq.fit(model, x[:150], (x + noise)[:150], method="laplace", seed=0)
    >>> loo_pit(fit).ok
    True
    """
    check_fit(fit).require_rows("LOO-PIT")
    bound = fit.bound
    column = output_column(bound.target, output)
    bound.check_prediction()
    y = bound.observed
    apart = bound.predicts_rows_apart or isinstance(bound, UserProgram)
    if y is None or not apart or (bound.target.classes and y.ndim > 1):
        raise UnsupportedError("LOO-PIT needs one separate target a row. Use held-out rows.")
    loo = leave_one_out(fit, summed=False)
    weights = torch.from_numpy(np.exp(loo.log_weights).T.copy())
    with loo.draws.running():
        censored = bound.censoring(bound.batch)

    def weighted(
        component: Any, y: Tensor, jitter: Tensor, weights: Tensor, *censored: Tensor
    ) -> Tensor:
        cdf = torch.atleast_3d(jittered_cdf(component, y, jitter, *censored))[..., column]
        return (weights * cdf.T).sum(1)

    def at(jitter: Tensor) -> np.ndarray:
        rows = (y, jitter, weights) + (() if censored is None else (censored,))
        chunks = loo.prediction().chunks
        return chunks.map(lambda m, *rest: weighted(m.component, *rest), *rows).numpy()

    if loo.counts.max() > 1 and not (loo.counts % 1).any():  # Each repeat has its own jitter.
        ends = (at(torch.full(y.shape, end, dtype=torch.float64)) for end in (0, 1))
        low, high = (end.repeat(loo.counts.astype(int)) for end in ends)
        u = low + (high - low) * jitter_for(torch.from_numpy(low), seed).numpy()
    else:
        u = at(jitter_for(y, seed))[loo.counts > 0]
    loo.doubt("this fit")
    return _uniformity("loo_pit", u, alpha, pareto_k=loo.pareto_k)


def coverage(
    pred: Prediction,
    y: Any,
    *,
    output: str | None = None,
    alpha: float = ALPHA,
    seed: int = 0,
    censored: Any = None,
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
    depth = np.abs(2 * uniforms(pred, y, output, seed, censored) - 1)
    least, most = pred.chunks.first.component.quantile_range
    levels = tuple(v for v in _GRID if v <= 2 * min(0.5 - least, most - 0.5) + 1e-9)
    table, p_value = ecdf_band(depth, check_probability(alpha, "alpha"), levels or (0.5,))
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
    pred: Prediction,
    y: Any,
    *,
    output: str | None = None,
    alpha: float = ALPHA,
    seed: int = 0,
    censored: Any = None,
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
    u = uniforms(pred, y, output, seed, censored).clip(*special.ndtr([-8, 8]))
    table, p_value = order_band(u, check_probability(alpha, "alpha"))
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
    codes, probs = check_prediction(pred).rows.read(y).numpy(), pred.probs.to_numpy()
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
    table["lower"], table["upper"] = binomial_band(n, expected, alpha / 2 / len(n))
    in_bins = binomial_p(np.round(table.observed.to_numpy() * n), n, expected).min()
    right, confidence = probs.argmax(1) == codes, probs.max(1).clip(0, 1)
    overall = binomial_p(right.sum(), len(right), confidence.mean())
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


def output_column(target: Target, output: str | None) -> int:
    if output is None and len(target.names) == 1:
        return 0
    return target.names.index(check_choice(output, "output", target.names, "name one target; "))


def uniforms(
    pred: Prediction, y: Any, output: str | None, seed: int, censored: Any = None
) -> np.ndarray:
    """The PIT of one target."""
    values = check_prediction(pred).rows.read(y)
    column = output_column(pred.target, output)
    return pit_values(pred.with_censoring(censored), values, seed).reshape(len(pred), -1)[:, column]


def _uniformity(name: str, u: np.ndarray, alpha: float, **details: Any) -> Check:
    table, p_value = ecdf_band(u, check_probability(alpha, "alpha"))
    gap = float((table.observed - table.expected).abs().max())
    if p_value > alpha:
        message = (
            f"The targets fall in their predicted distributions as they should. {_power(table)}"
        )
    else:
        message = (
            f"The predicted distributions are {shape_of(u)}: their stated probabilities "
            f"are off by up to {gap:.0%}."
        )
    return Check(
        name, p_value > alpha, message, table, p_value, {"values": u, "gap": gap, **details}
    )


def _needs_numbers(pred: Prediction, check: str) -> None:
    if check_prediction(pred).classes:
        raise UnsupportedError(f"{check} is for numbers. For classes, use uq.checks.reliability.")


def _power(table: pd.DataFrame) -> str:
    undetectable = float((table.upper - table.lower).max() / 2)
    return f"With this many rows, an error of about {undetectable:.0%} could go unseen."


def shape_of(u: np.ndarray) -> str:
    """The plainest name for how values depart from uniform."""
    bias, spread = moments_of(u)
    if max(abs(bias), abs(spread)) < 2:
        return "the wrong shape"
    if abs(spread) >= abs(bias):
        return "too narrow" if spread > 0 else "too wide"
    return "too low" if bias > 0 else "too high"


def moments_of(u: np.ndarray) -> tuple[float, float]:
    """z-scores of the mean of u and of |2u − 1|, each of which is uniform for a correct model."""
    unit = (12 * len(u)) ** 0.5
    return float((u.mean() - 0.5) * unit), float((np.abs(2 * u - 1).mean() - 0.5) * unit)


# Simultaneous bands.


def ecdf_band(
    u: np.ndarray, alpha: float, grid: tuple[float, ...] = _GRID
) -> tuple[pd.DataFrame, float]:
    """The share of `u` up to each point of `grid`, with its band, and the curve's p-value."""
    n, points = len(u), np.array(grid)
    counts = np.sort(u).searchsorted(points, "right")
    p_value, pointwise = _judge(binomial_p(counts, n, points).min(), _ecdf_null(n, grid), alpha)
    lower, upper = binomial_band(n, points, pointwise)
    table = {"expected": points, "observed": counts / n, "lower": lower, "upper": upper}
    return pd.DataFrame(table), p_value


def order_band(u: np.ndarray, alpha: float) -> tuple[pd.DataFrame, float]:
    """Up to 60 order statistics of `u`, evenly spread in normal scores, with their band."""
    n = len(u)
    scores = np.linspace(-1, 1, 60) * special.ndtri(1 - 0.5 / n)
    ranks = np.unique(np.round(special.ndtr(scores) * n + 0.5).astype(int).clip(1, n))
    observed, law = np.sort(u)[ranks - 1], stats.beta(ranks, n + 1 - ranks)
    least_p = 2 * np.minimum(law.cdf(observed), law.sf(observed)).min()
    p_value, pointwise = _judge(least_p, _order_null(n, tuple(ranks)), alpha)
    table = {
        "expected": (ranks - 0.5) / n,
        "observed": observed,
        "lower": law.ppf(pointwise / 2),
        "upper": law.isf(pointwise / 2),
    }
    return pd.DataFrame(table, pd.Index(ranks, name="rank")), p_value


def binomial_p(count: np.ndarray, n: np.ndarray | int, p: np.ndarray | float) -> np.ndarray:
    """Two-sided."""
    return (2 * np.minimum(stats.binom.cdf(count, n, p), stats.binom.sf(count - 1, n, p))).clip(
        0, 1
    )


def binomial_band(
    n: np.ndarray | int, p: np.ndarray | float, alpha: float
) -> tuple[np.ndarray, np.ndarray]:
    """The shares whose `binomial_p` is at least `alpha`."""
    return stats.binom.ppf(alpha / 2, n, p) / n, stats.binom.isf(alpha / 2, n, p) / n


def _judge(least_p: float, null: np.ndarray, alpha: float) -> tuple[float, float]:
    """The curve's p-value, and the pointwise level at which it would reach `alpha`."""
    as_bad = int(null.searchsorted(least_p, "right"))
    # Beyond the simulation's reach, continue in proportion.
    p_value = as_bad / len(null) if as_bad else least_p / null[0] / len(null)
    place = alpha * len(null)
    pointwise = null[int(place)] if place >= 1 else place * null[0]
    return float(p_value), float(pointwise * (1 - 1e-9))


@lru_cache(32)
def _ecdf_null(n: int, grid: tuple[float, ...]) -> np.ndarray:
    cells = np.random.default_rng(0).multinomial(n, np.diff([0, *grid, 1]), 20_000)
    least = np.ones(len(cells))
    for counts, point in zip(cells.cumsum(1).T, grid, strict=False):
        distinct, which = np.unique(counts, return_inverse=True)
        least = np.minimum(least, binomial_p(distinct, n, point)[which])
    return np.sort(least)


@lru_cache(32)
def _order_null(n: int, ranks: tuple[int, ...]) -> np.ndarray:
    gaps = np.random.default_rng(0).dirichlet(np.diff([0, *ranks, n + 1]), 4000)
    below = special.betainc(ranks, n + 1 - np.array(ranks), gaps.cumsum(1)[:, :-1].clip(0, 1))
    return np.sort(2 * np.minimum(below, 1 - below).min(1))
