import json

import numpy as np
import pyro.distributions as dist
import pytest
import scoringrules as sr
from scipy import stats
from sklearn import calibration, metrics

import pyrouq as uq
from tests.prediction.test_prediction import of

NUMPY = {"backend": "numpy"}


@pytest.mark.parametrize("draws", [1, 6, 200])
def test_numeric_scores_match_scoringrules(draws):
    rng = np.random.default_rng(0)
    mean, sd = rng.normal(size=(draws, 30)), rng.uniform(0.3, 2, (draws, 30))
    y = 3 * rng.normal(size=30)
    pred = uq.Prediction.from_gaussians(mean, sd)
    scores, (lower, upper) = uq.score(pred, y), (end.values for end in pred.interval(0.9))
    crps = sr.crps_mixnorm(y, mean.T, sd.T, **NUMPY)
    expected = {
        "nll": sr.logs_mixnorm(y, mean.T, sd.T, **NUMPY).mean(),
        "rmse": metrics.root_mean_squared_error(y, mean.mean(0)),
        "crps": crps.mean(),
        "coverage_90": np.mean((lower <= y) & (y <= upper)),
        "width_90": np.mean(upper - lower),
        "interval_score_90": sr.interval_score(y, lower, upper, 0.1, **NUMPY).mean(),
        "pinball_90": metrics.mean_pinball_loss(y, pred.quantile(0.9), alpha=0.9),
        "sharpness": np.sqrt(np.mean(mean.var(0) + (sd**2).mean(0))),
    }
    assert scores == pytest.approx(expected, rel=1e-5)
    assert scores.se["crps"] == pytest.approx(stats.sem(crps), rel=1e-4)
    assert json.loads(json.dumps(scores)) == scores


@pytest.mark.parametrize(
    ("family", "parameters", "oracle", "tolerance"),
    [
        (dist.StudentT, (2.5, 1.0, 2.0), lambda y: sr.crps_t(y, 2.5, 1.0, 2.0, **NUMPY), 1e-4),
        (dist.LogNormal, (0.0, 1.5), lambda y: sr.crps_lognormal(y, 0.0, 1.5, **NUMPY), 1e-4),
        (dist.Gamma, (0.5, 2.0), lambda y: sr.crps_gamma(y, 0.5, 2.0, **NUMPY), 1e-4),
        (dist.Poisson, (3.0,), lambda y: sr.crps_poisson(y, 3.0, **NUMPY), 1e-4),
        # No cdf, so 4,000 samples: sd 3.2 / √4000 is 0.05.
        (dist.GammaPoisson, (5.0, 1.0), lambda y: sr.crps_negbinom(y, 5, 0.5, **NUMPY), 0.15),
    ],
)
def test_crps_of_other_families(family, parameters, oracle, tolerance):
    y = np.array([1.0, 2.0, 7.0, 40.0])
    pred = of(family, *([[p] * 4] for p in parameters))
    assert uq.score(pred, y)["crps"] == pytest.approx(oracle(y).mean(), abs=tolerance)


@pytest.mark.parametrize("n_classes", [2, 4])
def test_class_scores_match_scikit_learn(n_classes):
    rng = np.random.default_rng(0)
    draws, y = rng.dirichlet(np.ones(n_classes), (3, 300)), rng.integers(n_classes, size=300)
    p, scores = draws.mean(0), uq.score(uq.Prediction.from_probs(draws), y)

    def ece(happened, stated, strategy):
        seen, said = calibration.calibration_curve(happened, stated, n_bins=15, strategy=strategy)
        counts = np.histogram(stated, 15, (0, 1))[0] if strategy == "uniform" else np.ones(15)
        return np.average(abs(seen - said), weights=counts[counts > 0])

    expected = {
        "nll": metrics.log_loss(y, p),
        "accuracy": metrics.accuracy_score(y, p.argmax(1)),
        "brier": metrics.brier_score_loss(y, p),
        "auroc": metrics.roc_auc_score(y, p[:, 1] if n_classes == 2 else p, multi_class="ovr"),
        "entropy": stats.entropy(p, axis=1).mean(),
        "probability_var": draws.var(0).mean(),
        "ece": ece(p.argmax(1) == y, p.max(1), "uniform"),
        "ece_equal_mass": ece(p.argmax(1) == y, p.max(1), "quantile"),
        "ece_per_class": np.mean([ece(y == k, p[:, k], "uniform") for k in range(n_classes)]),
    }
    assert scores == pytest.approx(expected)


def test_standard_error_of_rmse_matches_theory():
    y = np.random.default_rng(0).normal(size=5000)
    scores = uq.score(uq.Prediction.from_gaussians(0 * y, 1.0), y, metrics=["rmse"])
    assert list(scores) == ["rmse"]
    assert scores.se["rmse"] == pytest.approx(1 / np.sqrt(2 * 5000), rel=0.1)


def test_an_impossible_label_scores_infinity():
    assert uq.score(uq.Prediction.from_probs([0.0, 0.5]), [1, 1])["nll"] == np.inf


def test_bad_input():
    with pytest.raises(uq.InputError, match="from_gaussians"):
        uq.score(np.zeros(3), np.zeros(3))
    with pytest.raises(uq.InputError, match="'mape'"):
        uq.score(uq.Prediction.from_gaussians([0.0], 1.0), [0.0], metrics=["mape"])


@pytest.mark.parametrize("n_classes", [2, 3])
def test_auroc_is_scikit_learns_and_its_error_the_bootstraps(n_classes):
    from sklearn.metrics import roc_auc_score

    rng = np.random.default_rng(0)
    p = rng.dirichlet(np.ones(n_classes), 12)[rng.integers(12, size=200)]  # With many ties.
    y = (rng.random((200, 1)) > p.cumsum(1)).sum(1)

    def peer(rows):
        return roc_auc_score(y[rows], p[rows, 1] if n_classes == 2 else p[rows], multi_class="ovr")

    scores = uq.score(uq.Prediction.from_probs(p), y)
    assert scores["auroc"] == pytest.approx(peer(slice(None)))
    spread = np.std([peer(rng.integers(200, size=200)) for _ in range(100)])
    assert scores.se["auroc"] == pytest.approx(spread, rel=0.25)
    assert "auroc" not in uq.score(uq.Prediction.from_probs(p), 0 * y)
