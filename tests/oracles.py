"""Comparing draws with a known answer, within their Monte Carlo error."""

import numpy as np

from pyrouq.fitting.arviz_compat import arviz


def assert_draws_match(draws, mean, sd, sd_within=0.1):
    """`draws` is (chain, draw). The mean is within 4 standard errors, and those are small."""
    draws = np.asarray(draws, dtype=float)
    error = float(np.ravel(arviz().mcse(draws))[0])
    assert error < 0.1 * sd, "too few effective draws for the comparison to mean anything"
    assert abs(draws.mean() - mean) < 4 * error, (draws.mean(), mean, error)
    assert abs(draws.std() / sd - 1) < sd_within, (draws.std(), sd)


def line_posterior(x, y, noise=0.5, prior=2.0):
    """Mean and sd of the slope, for y ~ N(slope x, noise) and slope ~ N(0, prior)."""
    precision = x @ x / noise**2 + prior**-2
    return x @ y / noise**2 / precision, precision**-0.5
