"""Fits with counts or zeros: compared and stacked with densities, in folds, and conformalised."""

from functools import cache

import numpy as np
import pytest
import torch
from scipy import stats

import pyrouq as uq
from pyrouq.fitting.arviz_compat import smoothed_weights
from pyrouq.fitting.loo import leave_one_out
from pyrouq.prediction.footing import Rounded

rng = np.random.default_rng(0)
X = rng.normal(size=240)
TARGETS = {
    "counts": rng.poisson(np.exp(0.5 * X)),
    "zeros": rng.gamma(1.0, np.exp(0.5 * X)) * (rng.random(240) < 0.6),
}
TRAIN, NEW = slice(160), slice(160, None)
QUICK = {"method": uq.Laplace(steps=40, draws=200, pilot=False), "seed": 0, "compile": False}


@cache
def fits(name):
    models = {"own": uq.BNN(hidden=[]), "normal": uq.BNN(hidden=[], head=uq.heads.Gaussian())}
    return {k: uq.fit(m, X[TRAIN], TARGETS[name][TRAIN], **QUICK) for k, m in models.items()}


def cells(name, fit, x, y):
    """``(draw, row)``: what a Gaussian fit gives each y, by scipy."""
    draws = fit.predict(x).draws
    law = stats.norm(draws["mean"], draws["aleatoric_sd"])
    if name == "counts":
        return law.cdf(y + 0.5) - law.cdf(y - 0.5), law.pdf(y)
    return np.where(y == 0, law.cdf(0), law.pdf(y)), law.pdf(y)


def best_weight(first, second):
    grid = np.linspace(0, 1, 1001)[:, None]
    return grid[np.log(grid * first + (1 - grid) * second).sum(1).argmax(), 0]


@pytest.mark.parametrize("name", TARGETS)
def test_a_density_is_summed_over_the_cell_that_another_fit_gives_a_probability(name):
    both, x, y = fits(name), X[NEW], TARGETS[name][NEW]
    own = np.exp(both["own"].predict(x).log_prob(y).values)
    normal = cells(name, both["normal"], x, y)[0].mean(0)
    table = uq.compare(both, x, y)
    np.testing.assert_allclose(table.nll[list(both)], -np.log([own, normal]).mean(1), 1e-6)
    mixed = uq.stack(list(both.values()), weights=[1, 3]).predict(x)
    np.testing.assert_allclose(np.exp(mixed.log_prob(y)), 0.25 * own + 0.75 * normal, 1e-6)
    best = best_weight(own, normal)
    assert uq.stack(list(both.values()), x, y).weights[0] == pytest.approx(best, abs=0.005)


@pytest.mark.filterwarnings("ignore:LOO is unreliable")
@pytest.mark.parametrize("name", TARGETS)
def test_so_it_is_by_loo(name):
    both = fits(name)
    cell, density = cells(name, both["normal"], X[TRAIN], TARGETS[name][TRAIN])
    weights = np.exp(smoothed_weights(np.log(density).T)[0]).T
    own, normal = np.exp(leave_one_out(both["own"]).log_density), np.average(cell, 0, weights)
    assert uq.compare(both).nll["normal"] == pytest.approx(-np.log(normal).mean(), abs=0.005)
    found = uq.stack(list(both.values()), weights="loo").weights[0]
    assert found == pytest.approx(best_weight(own, normal), abs=0.005)


def test_a_rounded_measurement_has_the_moments_of_its_whole_numbers():
    mean, sd = np.array([[0.3, 7.45, -2.0], [1.2, 9.0, 0.1]]), np.array([[0.2], [1.5]])
    rounded = Rounded(uq.Prediction.from_gaussians(mean, sd).chunks.first.component)
    k = np.arange(-30.0, 30)[:, None, None]
    mass = stats.norm.cdf(k + 0.5, mean, sd) - stats.norm.cdf(k - 0.5, mean, sd)
    first = (k * mass).sum(0)
    np.testing.assert_allclose(rounded.mean(), first, atol=1e-7)
    np.testing.assert_allclose(rounded.total_var(), ((k - first) ** 2 * mass).sum(0), atol=1e-7)
    assert rounded.log_prob(torch.tensor([0.5, 7.0, 1.5])).isinf()[:, ::2].all()


def test_conformal_intervals_keep_to_the_support_unless_the_rows_leave_it():
    pred, y = fits("counts")["own"].predict(X[NEW]), TARGETS["counts"][NEW]
    lower, upper = uq.conformalize(pred, y, method="absolute")(pred)
    margin = np.sort(abs(pred.mean.values - y))[72]
    np.testing.assert_allclose([lower, upper], [(pred.mean - margin).clip(0), pred.mean + margin])
    assert lower.min() == 0
    assert uq.conformalize(pred, y - 1)(pred)[0].min() < 0


def test_a_score_says_why_it_is_infinite():
    with pytest.warns(uq.UQWarning, match="row 1 is impossible under the head that was chosen"):
        assert uq.score(fits("counts")["own"].predict(X[:2]), [1, -1])["nll"] == np.inf


def test_folds_share_a_support_that_holds_every_row():
    y = np.r_[0.5, TARGETS["counts"][1:]]
    options = {"method": uq.MAP(steps=5, starts=1), "compile": False, "folds": 2}
    assert np.isfinite(
        uq.checks.cross_validate(uq.BNN(hidden=[]), X, y, **options).log_prob(y)
    ).all()


def test_the_baseline_names_censoring_as_what_it_cannot_allow_for():
    pred = uq.Prediction.from_gaussians(X, 1.0).with_censoring(X > 1)
    with pytest.raises(uq.UnsupportedError, match="some of these are censored"):
        uq.checks.baseline(pred, X)
