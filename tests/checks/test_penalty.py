import numpy as np
import pytest
from scipy import optimize, stats

import pyrouq as uq
from pyrouq.heads import Bernoulli, Gaussian, Penalized, StudentT


def fitted(head, x, y, method="map"):
    return uq.fit(uq.BNN(hidden=[], head=head), x, y, method=method, seed=0).predict(x)


@pytest.fixture(scope="module")
def x():
    return np.random.default_rng(0).normal(size=400)


def test_the_calibration_penalty_mends_a_gaussian_on_heavy_tails(x):
    y = x + np.random.default_rng(1).standard_t(2, 400)
    plain, mended = (uq.checks.pit(fitted(h, x, y), y) for h in (Gaussian(), Penalized(Gaussian())))
    assert mended.details["gap"] < 0.7 * plain.details["gap"]


def test_the_confidence_penalty_has_its_closed_form(x):
    def objective(p):
        return -(0.9 * np.log(p) + 0.1 * np.log(1 - p) + 0.5 * stats.entropy([p, 1 - p]))

    expected = optimize.minimize_scalar(objective, bounds=(0.5, 0.99)).x
    pred = fitted(Penalized(Bernoulli(), 0.5), x, np.arange(400) < 360)
    assert pred.probs[:, 1].mean() == pytest.approx(expected, abs=0.01)
    assert expected < 0.86


def test_refusals(x):
    with pytest.raises(uq.UnsupportedError, match="penalty"):
        fitted(Penalized(Gaussian()), x, x, "nuts")
    with pytest.raises(uq.UnsupportedError, match="StudentT"):
        Penalized(StudentT()).bind(x)
