import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import scoringrules as sr
from scipy import stats
from sklearn.calibration import calibration_curve
from sklearn.metrics import roc_auc_score

import pyrouq as uq
from pyrouq import checks
from pyrouq.checks import calibration as bands
from pyrouq.checks.detection import auroc
from tests.prediction.test_prediction import of

gaussians, probs = uq.Prediction.from_gaussians, uq.Prediction.from_probs


@pytest.mark.parametrize("band", [bands.ecdf_band, bands.order_band])
def test_bands_are_simultaneous_and_agree_with_their_p_values(band):
    rng, alarms = np.random.default_rng(1), []
    for _ in range(200):
        table, p_value = band(rng.random(80), 0.2)
        outside = ((table.observed < table.lower) | (table.observed > table.upper)).any()
        assert outside == (p_value <= 0.2)
        alarms.append(outside)
    assert np.mean(alarms) == pytest.approx(0.2, abs=3 * np.sqrt(0.16 / 200))


@pytest.mark.parametrize(
    ("shift", "sd", "word"),
    [(0, 0.5, "too narrow"), (0, 2, "too wide"), (0.6, 1, "too high"), (-0.6, 1, "too low")],
)
def test_the_fault_is_named(shift, sd, word):
    y = np.random.default_rng(0).normal(size=300)
    assert word in checks.pit(gaussians(0 * y + shift, sd), y).message


@pytest.mark.parametrize("check", [checks.pit, checks.coverage, checks.qq])
@pytest.mark.parametrize("family", ["poisson", "no cdf"])
def test_small_counts_pass_when_right_and_fail_when_not(check, family):
    y = np.random.default_rng(0).poisson(0.7, 300)

    def pred(rate):
        if family == "poisson":
            return of(dist.Poisson, [[rate] * 300])
        return of(dist.GammaPoisson, [[1e4 * rate] * 300], [[1e4]])

    assert check(pred(0.7), y) and not check(pred(2.5), y)


def test_qq_is_the_normalised_error_at_half_ranks():
    y = np.array([3.0, -1.0, 0.5, 2.0])
    table = checks.qq(gaussians(np.ones(4), 2.0), y).table
    np.testing.assert_allclose(table.observed, (np.sort(y) - 1) / 2)
    np.testing.assert_allclose(table.expected, stats.norm.ppf([1 / 8, 3 / 8, 5 / 8, 7 / 8]))


def test_reliability_matches_scikit_learn():
    rng = np.random.default_rng(0)
    p = rng.random(400)
    y = rng.random(400) < p
    check = checks.reliability(probs(p, [False, True]), y, binning="width")
    np.testing.assert_allclose(
        check.table[["observed", "expected"]].T, calibration_curve(y, p, n_bins=10)
    )
    assert check.ok and "passed" in repr(check)


def test_groups_take_any_column():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "site": rng.choice(["<a>", "b", None], 600),
            "day": pd.date_range("2020", periods=600),
            "stamp": 1.7e9 + rng.random(600),
            "id": [f"n{i}" for i in range(600)],
            "flag": pd.array(rng.choice([1, 2, None], 600), "Int64"),
        }
    )
    y = rng.normal(size=600) * np.where(table.site == "<a>", 2, 1)
    check = checks.by_group(gaussians(0 * y, 1.0), y, table)
    assert "Where site is <a>, predictions are too narrow" in check.message
    assert (check.table.rows.groupby("by").sum() == 600).all()
    assert len(check.table.loc["stamp"]) == 3 and "<a>" not in check._repr_html_()


def test_groups_of_a_classifier():
    rng = np.random.default_rng(0)
    group, pred = np.arange(600) % 2, probs(np.full(600, 0.8))
    assert checks.by_group(pred, (rng.random(600) < 0.8).astype(int), group)
    y = (rng.random(600) < np.where(group, 0.95, 0.65)).astype(int)
    assert checks.reliability(pred, y)
    assert checks.by_group(pred, y, group).table.fault.tolist() == [
        "overconfident",
        "underconfident",
    ]


def test_the_baseline_s_crps_matches_scoringrules():
    rng = np.random.default_rng(0)
    known, y = rng.gamma(2, size=50), rng.gamma(2, size=20)
    found = checks.baseline(gaussians(0 * y, 1.0), y, known).table.baseline["crps"]
    expected = sr.crps_ensemble(y, np.tile(known, (20, 1)), estimator="nrg", backend="numpy")
    assert found == pytest.approx(expected.mean())


def test_auroc_matches_scikit_learn_and_its_error_the_bootstrap():
    rng = np.random.default_rng(0)
    usual, odd = rng.poisson(3, 150), rng.poisson(5, 60)
    area, se = auroc(usual, odd)
    assert area == pytest.approx(roc_auc_score([0] * 150 + [1] * 60, np.r_[usual, odd]))
    again = [auroc(rng.choice(usual, 150), rng.choice(odd, 60))[0] for _ in range(400)]
    assert se == pytest.approx(np.std(again), rel=3 / np.sqrt(800))


def test_risk_does_not_depend_on_the_order_of_ties():
    check = checks.risk_coverage(probs([0.7] * 4), [1, 1, 0, 0])
    assert check.table.risk.tolist() == [0.5] * 4 and not check.ok


def test_sobol_matches_the_ishigami_function():
    def model(x):
        f = np.sin(x.a) + 7 * np.sin(x.b) ** 2 + 0.1 * x.c**4 * np.sin(x.a)
        return gaussians([f, 2 * f], 1.0)

    rng, grid = np.random.default_rng(0), np.linspace(-np.pi, np.pi, 4000)
    x = pd.DataFrame({name: rng.permutation(grid) for name in "abc"}).assign(kind="k")
    table = checks.sobol(model, x, n=4096).table.loc[["a", "b", "c", "kind"]]
    np.testing.assert_allclose(table["first"], [0.3139, 0.4424, 0, 0], atol=0.02)
    np.testing.assert_allclose(table.total, [0.5576, 0.4424, 0.2437, 0], atol=0.02)
    assert "rank correlation" in checks.sobol(model, x.assign(b=x.a), n=8).message


def test_several_targets_must_be_named():
    y = np.random.default_rng(0).normal(size=(200, 2)) * [1, 3]
    pred = gaussians(0 * y[None], 1.0)
    assert checks.coverage(pred, y, output="y0") and not checks.coverage(pred, y, output="y1")
    with pytest.raises(uq.InputError, match="name one target"):
        checks.coverage(pred, y)
