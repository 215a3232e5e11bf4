import math

import numpy as np
import pytest
from mapie.classification import SplitConformalClassifier
from mapie.conformity_scores import ResidualNormalisedScore
from mapie.regression import ConformalizedQuantileRegressor, SplitConformalRegressor
from scipy import stats
from sklearn.linear_model import LinearRegression, LogisticRegression, QuantileRegressor

import pyrouq as uq

gaussians, probs = uq.Prediction.from_gaussians, uq.Prediction.from_probs


@pytest.fixture(scope="module")
def numbers():
    rng = np.random.default_rng(0)
    x = rng.uniform(1, 3, (3, 137, 1))
    return x, 2 * x[..., 0] + x[..., 0] * rng.normal(size=(3, 137))


def assert_same_bounds(ours, peer, x):
    np.testing.assert_allclose(np.stack(ours, 1), peer.predict_interval(x)[1][..., 0], atol=1e-7)


@pytest.mark.parametrize("method", ["absolute", "normalized"])
def test_intervals_match_mapie(numbers, method):
    x, y = numbers
    mean = LinearRegression().fit(x[0], y[0])
    sd = LinearRegression().fit(x[0], abs(y[0] - mean.predict(x[0])))
    rule = method if method == "absolute" else ResidualNormalisedScore(sd, prefit=True)
    peer = SplitConformalRegressor(mean, 0.9, rule).conformalize(x[1], y[1])
    held, new = (gaussians(mean.predict(v), sd.predict(v)) for v in x[1:])
    assert_same_bounds(uq.conformalize(held, y[1], 0.9, method)(new), peer, x[2])


def test_cqr_matches_mapie(numbers):
    x, y = numbers
    ends = [QuantileRegressor(quantile=q, alpha=0).fit(x[0], y[0]) for q in (0.05, 0.95, 0.5)]
    peer = ConformalizedQuantileRegressor(ends, 0.9, prefit=True).conformalize(x[1], y[1])

    def with_those_ends(v):
        lower, upper = ends[0].predict(v), ends[1].predict(v)
        return gaussians((lower + upper) / 2, (upper - lower) / 2 / stats.norm.ppf(0.95))

    ours = uq.conformalize(with_those_ends(x[1]), y[1], 0.9, "cqr")(with_those_ends(x[2]))
    theirs = peer.predict_interval(x[2], symmetric_correction=True)[1][..., 0]
    np.testing.assert_allclose(np.stack(ours, 1), theirs, atol=1e-7)


@pytest.mark.parametrize("method", ["lac", "aps"])
def test_sets_match_mapie(method):
    rng = np.random.default_rng(0)
    y = rng.integers(4, size=(3, 137))
    x = 1.5 * np.eye(4)[y] + rng.normal(size=(3, 137, 4))
    model = LogisticRegression().fit(x[0], y[0])
    peer = SplitConformalClassifier(model, 0.9, method, random_state=3).conformalize(x[1], y[1])
    held, new = (probs(model.predict_proba(v)) for v in x[1:])
    sets = uq.conformalize(held, y[1], 0.9, method, randomize=False, seed=3)(new)
    np.testing.assert_array_equal(sets, peer.predict_set(x[2])[1][..., 0])


@pytest.mark.parametrize("method", ["absolute", "normalized", "cqr", "lac", "aps"])
def test_mean_coverage_is_the_finite_sample_value(method):
    """The models are wrong on purpose. 24 rows tell 23/25 from 22/25, 24/25 and 0.9."""
    rng, n, coverage = np.random.default_rng(0), 24, []

    def rows(size):
        if method in ("lac", "aps"):
            p = rng.dirichlet(np.ones(4), size)
            return probs(p**2 / (p**2).sum(1)[:, None]), rng.multinomial(1, p).argmax(1)
        sd = rng.uniform(0.5, 2, size)
        return gaussians(np.zeros(size), sd / 2), sd * rng.standard_t(3, size) + 0.3

    for _ in range(200):
        (held, y_held), (new, y) = rows(n), rows(200)
        found = uq.conformalize(held, y_held, 0.9, method)(new)
        if new.classes:
            coverage.append(found.values[np.arange(200), y].mean())
        else:
            coverage.append(np.mean((found[0].values <= y) & (y <= found[1].values)))
    expected = math.ceil((n + 1) * 0.9) / (n + 1)
    print(method, np.mean(coverage), stats.sem(coverage))
    assert np.mean(coverage) == pytest.approx(expected, abs=3 * stats.sem(coverage))


def test_too_few_rows_give_an_infinite_bound():
    enough = gaussians(np.zeros(9), 1.0)
    assert uq.conformalize(enough, np.arange(9.0))(enough)[1][0] == 8
    few = gaussians(np.zeros(8), 1.0)
    with pytest.warns(uq.UQWarning, match="at least 9 calibration rows, and there are 8"):
        lower, upper = uq.conformalize(few, np.arange(8.0))(few)
    assert (lower == -np.inf).all() and (upper == np.inf).all()


def test_each_group_gets_its_own_bound():
    groups, pred = np.repeat(["calm", "wild"], 19), gaussians(np.zeros(38), 1.0)
    bounds = uq.conformalize(pred, np.r_[1:20, 101:120], groups=groups)
    with pytest.warns(uq.UQWarning, match="'new' had no calibration rows"):
        upper = bounds(gaussians(np.zeros(3), 1.0), ["wild", "new", "calm"])[1]
    np.testing.assert_array_equal(upper, [118, np.inf, 18])
    with pytest.raises(uq.InputError, match="groups="):
        bounds(pred)


def test_class_conditional_sets_cover_a_rare_class():
    rng = np.random.default_rng(0)
    p = rng.beta(0.5, 6, 8000)
    y, pred = (rng.random(8000) < p).astype(int), probs(p[:4000])
    new, rare = probs(p[4000:]), y[4000:] == 1
    assert uq.conformalize(pred, y[:4000])(new)[rare, 1].mean() < 0.5
    covered = uq.conformalize(pred, y[:4000], by_class=True)(new)[rare, 1].mean()
    assert covered == pytest.approx(0.9, abs=3 * np.sqrt(2 * 0.09 / rare.sum()))


def test_a_class_with_no_calibration_rows_is_always_in_the_set():
    pred = probs(np.tile([0.9, 0.1, 0.0], (40, 1)))
    with pytest.warns(uq.UQWarning, match="0 of the class 2"):
        assert uq.conformalize(pred, [0, 1] * 20, by_class=True)(pred)[:, 2].all()


def test_several_targets_are_bounded_apart():
    pred = gaussians(np.zeros((1, 9, 2)), 1.0)
    upper = uq.conformalize(pred, np.arange(9.0)[:, None] * [1, 10])(pred)[1]
    np.testing.assert_array_equal(upper[0], [8, 80])


def test_bad_input():
    pred = gaussians(np.zeros(20), 1.0)
    with pytest.raises(uq.InputError, match="for numbers, choose from 'normalized'"):
        uq.conformalize(pred, np.zeros(20), method="aps")
    with pytest.raises(uq.InputError, match="learnt for the numbers"):
        uq.conformalize(pred, np.zeros(20))(probs([0.5]))


@pytest.mark.parametrize("method", ["normalized", "absolute", "cqr"])
def test_rows_that_tie_with_the_threshold_are_inside(method):
    for mean, sd in np.random.default_rng(0).uniform(0.1, 3, (25, 2)):
        y = np.tile([0.1, 1.0, 2.0, 3.3], 5)
        pred = uq.Prediction.from_gaussians(np.full(20, mean), sd=sd)
        lower, upper = uq.conformalize(pred, y, 0.9, method)(pred)
        assert ((lower <= y) & (y <= upper)).all()
