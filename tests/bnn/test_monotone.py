"""`BNN(monotone=...)` holds in every draw, at any input, under every kind of method."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import pyrouq as uq

RNG = np.random.default_rng(0)
X = pd.DataFrame({"dose": RNG.uniform(0, 10, 120), "age": RNG.uniform(20, 60, 120)})
DOSES = np.r_[-1e4, np.linspace(-5, 15, 41), 1e4]
SHORT = uq.MCLMC(chains=2, draws=50, warmup=600, thin=10)
GAUSSIAN = uq.heads.Gaussian()


def s_curve(x):
    return 4 * special.expit(1.5 * (x["dose"] - 5)) + np.sin(x["age"] / 7)


Y = s_curve(X) + 0.2 * RNG.normal(size=120)


def steps(pred, name="mean"):
    """Between neighbouring rows in each draw, as a share of the values' size."""
    values = pred.draws[name].values
    values = values[..., 1] if name == "probs" else values
    return np.diff(values, axis=1) / (1 + abs(values[:, 1:]))


def along_dose(age=35.0):
    return pd.DataFrame({"dose": DOSES, "age": age})


@pytest.mark.parametrize("way", [1, -1])
@pytest.mark.parametrize(
    "head", ["Heteroscedastic", "StudentT", "LogNormal", "NegativeBinomial", "Gaussian"]
)
def test_every_prior_draw_is_monotone_and_the_other_column_is_free(head, way):
    model = uq.BNN(monotone={"dose": way}, head=getattr(uq.heads, head)())
    rows = pd.concat([along_dose()[1:-1], pd.DataFrame({"dose": 5.0, "age": np.arange(20.0, 60)})])
    change = steps(uq.prior_predictive(model, rows, np.arange(81) % 9 + 1, draws=100, seed=0))
    assert (way * change[:, :40] >= -1e-9).all()
    assert (way * change[:, :40] > 0).mean() > 0.9
    assert 0.3 < (change[:, 41:] > 0).mean() < 0.7


@pytest.mark.parametrize("head", [uq.heads.Bernoulli(), uq.heads.Categorical()])
def test_for_two_classes_the_second_one_gets_likelier(head):
    model, labels = uq.BNN(monotone={"dose": 1}, head=head), np.resize(["no", "yes"], 41)
    pred = uq.prior_predictive(model, along_dose()[1:-1], labels, draws=50, seed=0)
    assert steps(pred, "probs").min() >= -1e-12 < 0.01 < steps(pred, "probs").max()


def test_two_columns_an_ordered_category_and_their_interaction():
    grades = pd.Categorical(["low", "mid", "high"], ["low", "mid", "high"], ordered=True)
    rows = pd.DataFrame({"dose": np.tile(np.arange(8.0), 3), "grade": grades.repeat(8)})
    model = uq.BNN(monotone={"dose": 1, "grade": -1}, head=GAUSSIAN)
    pred = uq.prior_predictive(model, rows, Y[:24].values, draws=100, seed=0)
    means = pred.draws["mean"].values.reshape(100, 3, 8)
    assert (np.diff(means, axis=2) > 0).all() and (np.diff(means, axis=1) < 0).all()
    assert np.diff(np.diff(means, axis=2), axis=1).std() > 0.01


@pytest.mark.slow
@pytest.mark.parametrize("method", [SHORT, "laplace", "svi", "ensemble"], ids=str)
def test_an_s_curve_is_learnt_and_no_draw_falls(method, tmp_path):
    model = uq.BNN(monotone={"dose": 1}, head=GAUSSIAN, hidden=[8])
    fit = uq.fit(model, X, Y, method=method, seed=0)
    pred = fit.predict(along_dose())
    assert steps(pred).min() >= -1e-9
    inside = (DOSES >= 0) & (DOSES <= 10)
    assert abs(pred.mean.values - s_curve(along_dose()))[inside].mean() < 0.2
    fit.save(tmp_path / "fit.nc")
    np.testing.assert_allclose(uq.load(tmp_path / "fit.nc").predict(along_dose()).mean, pred.mean)


@pytest.mark.slow
def test_a_line_has_the_posterior_of_its_softplus_slope():
    x = np.linspace(-1, 1, 20)
    y = -0.2 * x + 0.5 * np.random.default_rng(1).normal(size=20)
    head = uq.heads.Gaussian(noise_sd=0.5)
    model = uq.BNN(monotone={0: 1}, head=head, hidden=(), standardize=False)
    ends = uq.fit(model, x, y, seed=0).predict([0.0, 1.0]).draws["mean"].values
    raw = np.linspace(-6, 6, 2001)
    slope = np.logaddexp(0, 2 * raw + 1) / 2
    weights = stats.norm.pdf(raw) * stats.norm.pdf(x @ y / (x @ x), slope, 0.5 / (x @ x) ** 0.5)
    assert np.diff(ends).mean() == pytest.approx(np.average(slope, weights=weights), rel=0.08)


@pytest.mark.parametrize(
    ("settings", "y", "message"),
    [
        ({"monotone": {"dosage": 1}}, Y, "'dosage', which is not among"),
        ({"monotone": {"site": 1}}, Y, "no order"),
        ({"monotone": {"dose": 2}}, Y, "-1 where it falls"),
        ({"monotone": ["dose"]}, Y, "-1 where it falls"),
        ({"monotone": {"dose": 1}, "head": uq.heads.Mixture()}, Y, "Mixture head is none"),
        ({"monotone": {"dose": 1}}, np.resize(list("abc"), 120), "3 classes"),
    ],
)
def test_what_cannot_be_monotone_is_refused(settings, y, message):
    with pytest.raises(uq.InputError, match=message):
        uq.BNN(**settings).bind(X.assign(site=np.resize(list("pqr"), 120)), y)


@pytest.mark.slow
def test_laplace_has_the_samplers_mean_curve():
    """At the mode, its draws would blur the S-curve by over 0.1."""
    rng, grid = np.random.default_rng(100), np.linspace(0.5, 9.5, 30)
    x = rng.uniform(0, 10, 30)
    y = 2 / (1 + np.exp(1.2 * (4 - x))) + 0.5 * rng.normal(size=30)
    model = uq.BNN(head=uq.heads.Gaussian(), monotone={0: 1})
    ours, exact = (uq.fit(model, x, y, method=m, seed=0).predict(grid) for m in ("laplace", "nuts"))
    assert abs(ours.mean - exact.mean).max() < 0.05
