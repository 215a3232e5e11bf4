"""The gallery's models on real data, against a Kalman filter, repeated rows and scipy."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pyrouq as uq
from tests.test_gallery import load

FOLDER = Path(os.environ.get("PYROUQ_DATA", "missing")) / "applied"
SHORT = uq.NUTS(chains=2, draws=500, warmup=400)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not FOLDER.is_dir(), reason="PYROUQ_DATA has no folder applied"),
    pytest.mark.filterwarnings("ignore::pyrouq.errors.DiagnosisWarning"),
]


def flat(fit, name):
    values = fit.posterior[name].values
    return values.reshape(-1, *values.shape[2:])


def test_the_nile_forecast_agrees_with_a_kalman_filter():
    table = pd.read_csv(FOLDER / "nile.csv")
    fit = uq.fit(load("local_level")["model"], table["time"], table["value"], method=SHORT, seed=0)
    step, noise = flat(fit, "step_sd") ** 2, flat(fit, "noise_sd") ** 2
    level, doubt = 1000.0, 300.0**2
    for value in table["value"]:
        gain = (doubt + step) / (doubt + step + noise)
        level, doubt = level + gain * (value - level), (1 - gain) * (doubt + step)
    pred, ahead = fit.forecast(np.arange(1971, 1981)), np.arange(1, 11)
    epistemic, aleatoric = doubt.mean() + level.var(), noise.mean() + ahead * step.mean()
    # The filter integrates the last level out, and the fit has 400 effective draws of it or more.
    np.testing.assert_allclose(pred.mean, level.mean(), atol=4 * (doubt.mean() / 400) ** 0.5)
    np.testing.assert_allclose(pred.decompose()["aleatoric_var"], aleatoric, rtol=0.04)
    np.testing.assert_allclose(pred.sd, np.sqrt(epistemic + aleatoric), rtol=0.03)
    print(pred.mean.values[0], pred.sd.values[0], level.mean(), np.sqrt(epistemic + aleatoric)[0])


def test_housing_with_weights_has_the_elpd_of_its_repeated_rows():
    table, model = pd.read_csv(FOLDER / "housing.csv"), load("ratings")["model"]
    x = pd.get_dummies(table[["Infl", "Type", "Cont"]], drop_first=True).to_numpy(float)
    y, counts = table["Sat"].map({"Low": 0, "Medium": 1, "High": 2}).to_numpy(), table["Freq"]
    weighted = uq.fit(model, x, y, weights=counts, method=SHORT, seed=0)
    repeated = uq.fit(model, x.repeat(counts, 0), y.repeat(counts), method=SHORT, seed=0)
    found, wanted = (uq.compare({"fit": fit}).iloc[0] for fit in (weighted, repeated))
    assert found["nll"] * counts.sum() == pytest.approx(wanted["nll"] * counts.sum(), abs=0.7)
    assert found["nll_se"] == pytest.approx(wanted["nll_se"], rel=0.02)
    assert len(uq.checks.loo_pit(weighted).details["values"]) == counts.sum()
    print(found["nll"] * counts.sum(), wanted["nll"] * counts.sum())


@pytest.mark.filterwarnings("error:.*factor")
def test_censored_lung_patients_are_scored_and_checked_as_censored():
    table, file = pd.read_csv(FOLDER / "lung.csv"), load("survival")
    table = table.assign(age=(table["age"] - 62) / 9, female=table["sex"] - 1)
    x, y = file["prepare"](table.assign(alive=2 - table["status"])), table["time"].to_numpy(float)
    fit, alive = uq.fit(file["model"], x, y, method=SHORT, seed=0), x["alive"].to_numpy()
    scale = np.exp(flat(fit, "level")[:, None] + flat(fit, "slope") @ x["inputs"].T)
    each = stats.weibull_min(flat(fit, "shape")[:, None], scale=scale)
    terms = np.where(alive, each.logsf(y), each.logpdf(y))
    found = fit.to_arviz(groups=["log_likelihood"])["log_likelihood"]["y"]
    np.testing.assert_allclose(found.values.reshape(terms.shape), terms)
    nll = uq.score(fit.predict(x), y)["nll"]
    assert nll == pytest.approx(-np.log(np.exp(terms).mean(0)).mean())
    check = uq.checks.loo_pit(fit)
    assert check.ok, check.message
    assert (check.details["values"] - each.cdf(y).mean(0))[alive].mean() > 0.2
    print(nll, check.p_value)
