"""Simultaneous bands for values that should be uniform (Säilynoja et al. 2022).

A curve is judged by its most surprising point, and that surprise by simulating correct curves.
So a correct curve leaves the band anywhere with probability alpha, and not at each point.
"""

from functools import lru_cache

import numpy as np
import pandas as pd
from scipy import special, stats

GRID = (0.01, *(np.arange(1, 20) / 20).tolist(), 0.99)


def ecdf_band(
    u: np.ndarray, alpha: float, grid: tuple[float, ...] = GRID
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
    surprise = 2 * np.minimum(law.cdf(observed), law.sf(observed)).min()
    p_value, pointwise = _judge(surprise, _order_null(n, tuple(ranks)), alpha)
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


def _judge(surprise: float, null: np.ndarray, alpha: float) -> tuple[float, float]:
    """The curve's p-value, and the pointwise level at which it would reach `alpha`."""
    as_bad = int(null.searchsorted(surprise, "right"))
    # Beyond the simulation's reach, continue in proportion.
    p_value = as_bad / len(null) if as_bad else surprise / null[0] / len(null)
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
