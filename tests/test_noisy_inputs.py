"""Fits to noisy inputs, against the closed forms of errors in variables."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import pyrouq as uq
from pyrouq.fitting.loo import leave_one_out

pytestmark = pytest.mark.filterwarnings("ignore::pyrouq.errors.DiagnosisWarning")

SD = 0.7
RELIABILITY = 1 / (1 + SD**2)
LINE = uq.BNN(hidden=[], head=uq.heads.Gaussian())


def rows(n, correlation=0.0, noise=1.0):
    """y = 2 x + noise, whose sample moments are exactly the population's."""
    raw = np.random.default_rng(0).normal(size=(n, 4))
    x, other, error, e = np.linalg.qr(raw - raw.mean(0))[0].T * n**0.5
    z = correlation * x + (1 - correlation**2) ** 0.5 * other
    return pd.DataFrame({"w": x + SD * error, "z": z}), 2 * x + noise * e


def at_mode(x, y, **options):
    return uq.fit(LINE, x, y, method="map", compile=False, seed=0, **options)


@pytest.fixture(scope="module")
def line():
    x, y = rows(2000)
    return at_mode(x.w.to_numpy(), y, x_sd=SD)


def test_an_exact_input_gets_the_true_slope_and_a_measured_one_the_shrunken(line):
    assert line.predict([1.0]).mean.item() == pytest.approx(2, abs=0.02)
    measured = line.predict([1.0], x_sd=SD)
    assert measured.mean.item() == pytest.approx(2 * RELIABILITY, abs=0.01)
    parts = measured.decompose(parts=4)
    assert parts.experimental_var.item() == pytest.approx(4 * (1 - RELIABILITY), abs=0.03)
    assert parts.inherent_var.item() == pytest.approx(1, abs=0.03)
    assert line.predict([1.0], x_sd=0).mean.item() == pytest.approx(2, abs=0.02)
    assert line.summary()["mean"].iloc[1] == pytest.approx(2, abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("as_table", [True, False])
def test_the_report_conditions_on_the_measurement(as_table):
    x, y = rows(200)
    x = 10 * (x if as_table else x.w.to_numpy())
    fit = at_mode(x, y, x_sd={"w": 10 * SD} if as_table else 10 * SD)
    wanted = (1 + 4 * (1 - RELIABILITY)) ** 0.5  # As exact inputs, they would give 1.72.
    assert uq.report(fit, x, y).scores["rmse"] == pytest.approx(wanted, abs=0.02)
    with pytest.raises(uq.InputError, match="x_sd="):
        uq.compare({"a": fit, "b": fit}, x, y, folds=2)


@pytest.mark.parametrize("data", [True, False])
def test_it_is_saved(line, tmp_path, data):
    line.save(tmp_path / "fit.nc", data=data)
    assert (
        uq.load(tmp_path / "fit.nc").predict([1.0], x_sd=SD).sd == line.predict([1.0], x_sd=SD).sd
    )


def test_two_noisy_columns_in_other_units_with_a_row_that_has_no_target():
    x, y = rows(2000, correlation=0.6)
    x = pd.concat([x[:1], 100 + 10 * x], ignore_index=True)
    sd = np.r_[1e3, np.full(2000, 10 * SD)]
    found = at_mode(x, pd.Series(np.r_[np.nan, y]), x_sd={"w": sd, "z": 1e-3}).summary()["mean"]
    np.testing.assert_allclose(found[["w", "z"]], [0.2, 0], atol=0.004)


def test_the_true_inputs_given_several_measurements_are_the_gaussian_conditional():
    x = np.random.default_rng(0).normal(size=(20, 3))
    bound = uq.GP().bind(x, x[:, 0], x_sd=[0.3, 0.5, 0.0])
    noisy, batch = bound.noisy_inputs, bound.batch
    values = {"mean": [0.1, -0.2], "slope": [[0.5, 0.3]], "sd": [0.8, 0.6], "mixing": [0.4]}
    given = noisy._given(
        {f"x_true_{k}": torch.tensor(v).double() for k, v in values.items()}, batch
    )
    w, sd = (batch.x - noisy.loc)[0] / noisy.scale, batch.extras["x_sd"][0] / noisy.scale
    mean = np.array([0.1, -0.2]) + w[2].item() * np.array([0.5, 0.3])
    prior = np.array([[0.64, 0.32], [0.32, 0.52]])
    total = prior + np.diag(sd[:2].numpy() ** 2)
    gain = prior @ np.linalg.inv(total)
    np.testing.assert_allclose(given.mean[0], mean + gain @ (w[:2].numpy() - mean), atol=1e-6)
    np.testing.assert_allclose(given.root[0] @ given.root[0].T, prior - gain @ prior, atol=1e-6)
    assert given.log_prob[0] == pytest.approx(stats.multivariate_normal(mean, total).logpdf(w[:2]))


def test_a_gp_leaves_a_row_out_as_if_it_had_never_had_it():
    x, y = rows(12)
    bound = uq.GP().bind(x.w, y, x_sd=SD)
    draw = dict(bound.central_draw)
    left = bound.left_out({k: v[None] for k, v in draw.items()})
    others = replace(bound, batch=bound.batch.take(slice(1, None)))
    draws, first = {k: v[None] for k, v in draw.items()}, bound.batch.take(slice(1))
    wanted = others.predictive(others.outputs, draws, first)
    assert left.mean()[0, 0] == pytest.approx(wanted.mean().item())
    assert left.total_var()[0, 0] == pytest.approx(wanted.total_var().item())


def test_cross_validation_conditions_on_the_measurement():
    x, y = rows(400)
    options = {"method": "map", "compile": False, "folds": 2}
    pred = uq.checks.cross_validate(LINE, x[["w"]], y, x_sd={"w": np.full(400, SD)}, **options)
    assert np.polyfit(x.w, pred.mean, 1)[0] == pytest.approx(2 * RELIABILITY, abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("method", [uq.Laplace(draws=200), uq.SVI(steps=400, draws=200)])
def test_approximations_recover_the_slope_of_a_line(method):
    x, y = rows(300, correlation=0.6)
    table = uq.fit(LINE, x, y, x_sd={"w": SD}, method=method, seed=0).summary()
    for name, truth in {"w": 2, "z": 0}.items():
        assert table["lower"][name] < truth < table["upper"][name] < truth + 0.4


@pytest.mark.slow
@pytest.mark.parametrize("head", [uq.heads.Gaussian(), uq.heads.Gaussian(multiplicative=True)])
def test_samplers_recover_the_slope_beside_a_correlated_exact_column(head):
    """The second head has no closed form, so its true inputs are sampled."""
    x, y = rows(300, correlation=0.6)
    method = uq.NUTS(chains=2, draws=200, warmup=200)
    fit = uq.fit(uq.BNN(hidden=[], head=head), x, y, x_sd={"w": SD}, method=method, seed=0)
    table = fit.summary()
    for name, truth in {"w": 2, "z": 0}.items():
        assert abs(table["mean"][name] - truth) < table["sd"][name] < 0.2
    variance = 1 + 4 / (1 / 0.64 + 1 / SD**2)  # Of y, given w and z.
    entropy = stats.norm(0, variance**0.5).entropy()
    assert -leave_one_out(fit).log_density.mean() == pytest.approx(entropy, abs=0.03)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "n", "method"),
    [
        (uq.GP(), 40, uq.NUTS(chains=1, draws=100, warmup=150)),
        (uq.BNN(hidden=[4], head=uq.heads.Gaussian()), 200, uq.MCLMC(chains=2, draws=100)),
    ],
)
def test_flexible_models_recover_the_slope(model, n, method):
    x, y = rows(n)
    fit = uq.fit(model, x[["w"]], y, x_sd=SD, method=method, seed=0)
    ends = pd.DataFrame({"w": [-1.0, 1.0]})
    slope, measured = (np.diff(fit.predict(ends, x_sd=sd).mean).item() / 2 for sd in (None, SD))
    assert slope == pytest.approx(2, abs=0.3)
    assert measured == pytest.approx(2 * RELIABILITY, abs=0.15)


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        (uq.GP(), {"method": "map"}, "fit them to the noise"),
        (uq.GP(), {"weights": 2}, "weights="),
        (uq.GP(inducing=5), {}, "sparse GP"),
        (LINE, {"method": "ensemble"}, "measured inputs"),
        (LINE, {"x_sd": 5.0}, "as large as"),
        (uq.BNN(hidden=[], head=uq.heads.Gaussian(), monotone={"w": 1}), {}, "monotone"),
        (lambda x, y=None: None, {}, "BNN or a GP"),
    ],
)
def test_what_cannot_be_done_rightly_is_refused(model, options, words):
    with pytest.raises((uq.InputError, uq.UnsupportedError), match=words):
        uq.fit(model, *rows(30), **{"x_sd": {"w": SD}} | options)


def test_noise_on_a_column_that_was_exact_is_refused():
    x, y = rows(30)
    with pytest.raises(uq.UnsupportedError, match="fitted as exact"):
        LINE.bind(x, y, x_sd={"w": SD}).encode(x, x_sd=0.1)
