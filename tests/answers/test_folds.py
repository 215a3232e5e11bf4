import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest

import pyrouq as uq
from pyrouq.checks import cross_validation

MODEL = uq.BNN(hidden=[], head=uq.heads.Poisson())
QUICK = {"method": uq.MAP(starts=1), "compile": False}


@pytest.fixture
def visits():
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"a": rng.normal(size=60), "clinic": rng.choice(list("uvwxyz"), 60)})
    x.index += 100
    years = pd.Series(rng.uniform(1, 50, 60), x.index)
    return x, pd.Series(rng.poisson(years * np.exp(0.5 * x.a)), x.index), np.log(years)


@pytest.fixture
def folds(monkeypatch):
    seen, refit = [], cross_validation._refit

    def recorded(model, method, fold):
        seen.append(fold)
        return refit(model, method, fold)

    monkeypatch.setattr(cross_validation, "_refit", recorded)
    return seen


def test_a_group_stays_in_one_fold_and_per_row_arguments_follow_their_rows(visits, folds):
    x, y, offset = visits
    pred = uq.checks.cross_validate(
        MODEL, x[["a"]], y, folds=2, by=x.clinic, offset=offset, **QUICK
    )
    first, second = (fold.x.index for fold in folds)
    assert not set(x.clinic[first]) & set(x.clinic[second]) and len(first) + len(second) == 60
    alone = uq.fit(MODEL, x[["a"]].loc[first], y[first], offset=offset[first], seed=0, **QUICK)
    expected = alone.predict(x[["a"]].loc[second], offset=offset[second]).mean
    np.testing.assert_allclose(pred.mean.sel(row=second), expected, rtol=1e-3)


def test_in_time_each_period_is_predicted_from_the_earlier_ones(visits, folds):
    x, y, _ = visits
    days = np.random.default_rng(1).permutation(60) // 2
    when = pd.Series(pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D"), x.index)
    pred = uq.checks.cross_validate(MODEL, x[["a"]], y, folds=2, time=when, **QUICK)
    assert [list(fold.x.index) for fold in folds] == [list(x.index[days < d]) for d in (10, 20)]
    assert list(pred.index) == list(x.index[days >= 10])
    assert np.isfinite(uq.score(pred, y.loc[pred.index])["nll"])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"ofset": 1}, "ofset= is no argument"),
        ({"by": "clinic", "folds": 7}, "more than the 6 groups"),
        ({"time": "clinic"}, "no order"),
        ({"by": "ward"}, "no column 'ward'"),
    ],
)
def test_bad_splits(visits, options, words):
    with pytest.raises(uq.InputError, match=words):
        uq.checks.cross_validate(MODEL, *visits[:2], **options)


def test_compare_refits_each_model_on_its_own_columns(visits):
    x, y, offset = visits
    x = x.assign(idle=np.random.default_rng(2).normal(size=60))
    fits = {c: uq.fit(MODEL, x[[c]], y, offset=offset, seed=0, **QUICK) for c in ("idle", "a")}
    with pytest.raises(uq.InputError, match="fitted with offset="):
        uq.compare(fits, x, y, folds=2)
    table = uq.compare(fits, x, y, folds=2, fold_by="clinic", offset=offset, compile=False)
    pred = uq.checks.cross_validate(
        MODEL, x[["a"]], y, folds=2, by=x.clinic, offset=offset, **QUICK
    )
    assert list(table.index) == ["a", "idle"]
    assert table.nll["a"] == pytest.approx(uq.score(pred, y)["nll"])


def test_censored_rows_are_scored_by_their_tails():
    x, noise = np.random.default_rng(0).normal(size=(2, 40))
    y, model = np.minimum(x + noise, 0.5), uq.BNN(hidden=[], head=uq.heads.Gaussian())
    options = QUICK | {"method": uq.MAP(10, starts=1), "censored": y == 0.5}
    pred = uq.checks.cross_validate(model, x, y, folds=2, **options)
    tails = np.log(1 - pred.cdf(y).values[y == 0.5])
    np.testing.assert_allclose(pred.log_prob(y).values[y == 0.5], tails, rtol=1e-6)


def test_a_function_with_its_own_arguments_is_split_as_x_and_y_are():
    def own(dose, sd, seen=None):
        slope = pyro.sample("slope", dist.Normal(0.0, 100.0))
        with pyro.plate("row", len(dose)):
            pyro.sample("y", dist.Normal(slope * dose, sd), obs=seen)

    dose, y = np.random.default_rng(0).normal(size=(2, 20))
    halves = np.arange(20) % 2
    pred = uq.checks.cross_validate(own, args=(dose, 2.0, y), by=halves, folds=2, **QUICK)
    slopes = [dose[halves != k] @ y[halves != k] / (dose[halves != k] ** 2).sum() for k in (0, 1)]
    expected = np.array(slopes)[halves] * dose
    np.testing.assert_allclose(pred.mean, expected, atol=2e-3)
    fit = uq.fit(own, args=(dose, 2.0, y), seed=0, **QUICK)
    x = {"dose": dose, "sd": 2.0}
    table = uq.compare({"own": fit}, x, y, folds=2, fold_by=halves, compile=False)
    assert table.rmse.item() == pytest.approx(np.mean((y - expected) ** 2) ** 0.5, rel=1e-3)


def test_weights_count_as_repeats_in_a_comparison(visits):
    x, y, offset = visits
    weights = np.random.default_rng(0).integers(0, 4, 60)
    rows = np.repeat(np.arange(60), weights)

    def scores(rows, **options):
        means = {"a": x.a.to_numpy()[rows], "offset": 9 * offset.to_numpy()[rows]}
        preds = {name: uq.Prediction.from_gaussians(mean, 20.0) for name, mean in means.items()}
        return uq.compare(preds, y=y.to_numpy()[rows], by="rmse", **options)

    pd.testing.assert_frame_equal(scores(slice(None), weights=weights), scores(rows))
    given = {"offset": offset, "weights": weights, "compile": False}
    fit = uq.fit(MODEL, x[["a"]], y, seed=0, **given | QUICK)
    pred = uq.checks.cross_validate(MODEL, x[["a"]], y, folds=2, **given | QUICK)
    found = uq.compare({"one": fit}, x, y, folds=2, **given).nll.item()
    assert found == pytest.approx(np.average(-pred.log_prob(y), weights=weights), rel=1e-4)


def test_held_out_rows_are_as_noisy_as_those_of_a_fit_with_x_sd():
    true, error, noise = np.random.default_rng(0).normal(size=(3, 600))
    x, y = true + 0.7 * error, 2 * true + 0.3 * noise
    model = uq.BNN(hidden=[], head=uq.heads.Gaussian())
    fit = uq.fit(model, x[:300], y[:300], x_sd=0.7, seed=0, **QUICK)
    variance = 0.09 + 4 * 0.49 / 1.49
    found = uq.compare({"noisy": fit}, x[300:], y[300:]).nll.item()
    assert found == pytest.approx(0.5 * np.log(2 * np.pi * np.e * variance), abs=0.1)
