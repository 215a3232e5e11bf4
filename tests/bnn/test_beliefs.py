"""A belief is prior and no data, and on Gaussian models gives the closed form."""

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest

import pyrouq as uq
from pyrouq.beliefs import Belief

X = np.linspace(0, 2, 15)
Y = 100 + 10 * X + 2 * np.random.default_rng(0).normal(size=15)
NEW, KNOWN = np.array([0.0, 1.0, 6.0]), uq.heads.Gaussian(noise_sd=2.0)
FAR = Belief(6.0, 155.0, 1.0)
KERNEL = uq.kernels.SquaredExponential(lengthscale=1.5, variance=1.0)


def line(a, b):
    """The covariance of N(0, 1) weights on the standardised scale."""
    a, b = ((v - X.mean()) / X.std() for v in (a, b))
    return Y.var() * (1 + np.outer(a, b))


def smooth(a, b):
    return Y.var() * np.exp(-0.5 * (np.subtract.outer(a, b) / 1.5) ** 2)


def conditioned(k, x, y, sd, new=NEW):
    """The mean and sd of f, given values `y` at `x` with errors of this sd."""
    gain = np.linalg.solve(k(x, x) + np.diag(sd**2), k(x, new)).T
    return Y.mean() + gain @ (y - Y.mean()), np.diag(k(new, new) - gain @ k(x, new)) ** 0.5


def linear(*beliefs):
    return uq.BNN(hidden=(), head=KNOWN, prior=dist.Normal(0.0, 1.0), beliefs=beliefs)


def epistemic_sd(pred):
    return pred.decompose()["epistemic_var"].values ** 0.5


@pytest.mark.parametrize(
    ("model", "k", "method", "tolerance"),
    [
        (linear(FAR), line, "laplace", 0.01),
        (uq.GP(KERNEL, head=KNOWN, beliefs=[Belief(6.0, 115.0, 1.0)]), smooth, "auto", 1e-5),
        pytest.param(linear(FAR), line, "nuts", 0.1, marks=pytest.mark.slow),
        pytest.param(
            uq.GP(KERNEL, head=KNOWN, inducing=X[::2], beliefs=[Belief(6.0, 115.0, 1.0)]),
            smooth,
            "svi",
            0.2,
            marks=pytest.mark.slow,
        ),
    ],
    ids=["line", "exact-gp", "line-nuts", "sparse-gp"],
)
def test_the_posterior_is_the_closed_form(model, k, method, tolerance, tmp_path):
    fit = uq.fit(model, X, Y, method=method, seed=0)
    believed = model.beliefs[0].mean
    mean, sd = conditioned(k, np.r_[X, 6], np.r_[Y, believed], np.r_[np.full(15, 2.0), 1])
    pred = fit.predict(NEW)
    assert (abs(pred.mean.values - mean) < tolerance * sd).all()
    np.testing.assert_allclose(epistemic_sd(pred), sd, rtol=tolerance)
    assert "conflicts" not in repr(fit.diagnose())
    fit.save(tmp_path / "fit.nc")
    np.testing.assert_allclose(uq.load(tmp_path / "fit.nc").predict(NEW).mean, pred.mean)


@pytest.mark.parametrize(
    ("model", "k"),
    [
        (linear(Belief(0.5, 110.0, 1.0)), line),
        (uq.GP(KERNEL, head=KNOWN, beliefs=Belief(0.5, 110.0, 1.0)), smooth),
    ],
    ids=["line", "gp"],
)
def test_the_prior_predictive_shows_it(model, k):
    pred = uq.prior_predictive(model, X, Y, draws=2000, seed=0)
    mean, sd = conditioned(k, np.array([0.5]), np.array([110.0]), np.ones(1), X)
    assert (abs(pred.mean.values - mean) < 0.15 * sd).all()
    np.testing.assert_allclose(epistemic_sd(pred), sd, rtol=0.12)


def test_one_that_conflicts_is_reported_and_is_no_row():
    with pytest.warns(uq.DiagnosisWarning, match=r"belief 130 ± 1 .* conflicts with the data"):
        fit = uq.fit(linear(Belief(1.0, 130.0, 1.0)), X, Y, method="laplace", seed=0)
    assert fit.to_arviz(groups=["log_likelihood"]).log_likelihood["y"].shape[-1] == len(X)
    assert not uq.checks.prior_sensitivity(fit).ok
    assert uq.checks.prior_sensitivity(uq.fit(linear(), X, Y, method="laplace", seed=0)).ok


@pytest.mark.slow
@pytest.mark.parametrize("method", [uq.MCLMC(4, 100, 1500, 30), "laplace"], ids=str)
def test_far_from_the_data_a_net_is_its_tight_belief(method):
    x = np.linspace(-2, 2, 60)
    y = np.sin(2 * x) + 0.2 * np.random.default_rng(0).normal(size=60)
    model = uq.BNN(head=uq.heads.Gaussian(), beliefs=[Belief(8.0, 0.7, 0.05)])
    pred = uq.fit(model, x, y, method=method, seed=0).predict([8.0])
    assert pred.mean.item() == pytest.approx(0.7, abs=0.025)
    assert epistemic_sd(pred).item() == pytest.approx(0.05, rel=0.3)
    assert pred.decompose()["aleatoric_var"].item() ** 0.5 == pytest.approx(0.2, rel=0.25)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Belief(0.0, 1.0, 0.0), "above 0"),
        (lambda: uq.BNN(beliefs=[(0.0, 1.0, 0.1)]), "list of uq.priors.Belief"),
        (lambda: linear(Belief([0.0, 1.0], [1, 2, 3], 1.0)).bind(X, Y), "one for each row"),
        (lambda: linear(Belief({"b": 1.0}, 1, 1)).bind(pd.DataFrame({"a": X}), Y), "belief's rows"),
        (lambda: uq.BNN(beliefs=[FAR]).bind(X, np.resize(["a", "b"], 15)), "probability of 'b'"),
        (lambda: uq.GP(beliefs=[FAR]).bind(X, np.c_[Y, Y]), "2 columns"),
    ],
)
def test_a_belief_that_makes_no_sense_is_refused(make, message):
    with pytest.raises(uq.InputError, match=message):
        make()
