"""Censored rows: their tails against SciPy, a fit that allows for them, and its scores."""

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import pyrouq as uq
from pyrouq.core.isolation import isolated
from pyrouq.heads.censoring import log_tails
from pyrouq.inference.fisher import fisher

FAMILIES = {
    "laplace": (lambda a: dist.Laplace(a, 2.0), lambda a: stats.laplace(a, 2)),
    "t": (lambda a: dist.StudentT(a + 1, 3.0, 2.0), lambda a: stats.t(a + 1, 3, 2)),
    "gamma": (lambda a: dist.Gamma(a, 2.0), lambda a: stats.gamma(a, scale=0.5)),
    "beta": (lambda a: dist.Beta(a, 4.0), lambda a: stats.beta(a, 4)),
    "poisson": (dist.Poisson, stats.poisson),
    "negative": (lambda a: dist.NegativeBinomial(a, 0.75), lambda a: stats.nbinom(a, 0.25)),
    "binomial": (lambda a: dist.Binomial(900, a / 1000), lambda a: stats.binom(900, a / 1000)),
}


@pytest.mark.parametrize("a", [0.3, 4.0, 500.0])
@pytest.mark.parametrize("name", FAMILIES)
def test_tails_and_their_gradients_are_scipys(name, a):
    ours, theirs = FAMILIES[name]
    y = theirs(a).ppf([1e-6, 0.1, 0.5, 0.6, 0.99, 1 - 1e-6])
    given = torch.full((6,), a, dtype=torch.float64, requires_grad=True)
    for tail, exact in zip(
        log_tails(ours(given), torch.tensor(y)), ("logcdf", "logsf"), strict=True
    ):
        below, at, above = (getattr(theirs(a + h), exact)(y) for h in (-1e-5, 0, 1e-5))
        np.testing.assert_allclose(tail.detach(), at, atol=2e-4)
        slope = torch.autograd.grad(tail.sum(), given, retain_graph=True)[0]
        np.testing.assert_allclose(slope, (above - below) / 2e-5, rtol=2e-3, atol=2e-4)


def clipped(n=400):
    rng = np.random.default_rng(0)
    x = rng.normal(size=n)
    truth = 1 + 2 * x + rng.normal(size=n)
    return x, truth.clip(-1, 2), (truth > 2) * 1 - (truth < -1)


def test_a_censored_fit_is_the_tobit_model():
    x, y, censored = clipped()
    model = uq.BNN(hidden=(), head=uq.heads.Gaussian())
    fit = uq.fit(model, x, y, censored=censored, method="laplace", seed=0, compile=False)
    pred = fit.predict([0.0, 1.0])
    # Four standard errors. Taken as exact, these rows give a slope of 1.
    np.testing.assert_allclose(pred.mean, [1, 3], atol=0.4)
    np.testing.assert_allclose(pred.sd, 1, atol=0.2)
    assert uq.checks.loo_pit(fit).ok and uq.checks.pit(fit.predict(), y).ok
    each = np.exp(fit.to_arviz(groups=["log_likelihood"]).log_likelihood["y"])
    scored = fit.predict(x, censored=censored).log_prob(y)
    np.testing.assert_allclose(np.log(each.mean(("chain", "draw"))), scored, atol=1e-4)


def test_scores_and_checks_of_the_truth_allow_for_censoring():
    x, y, censored = clipped(2000)
    pred, law = uq.Prediction.from_gaussians(1 + 2 * x, 1.0), stats.norm(1 + 2 * x)
    scores = uq.score(pred, y, censored=censored)
    exact = np.choose(censored + 1, [law.logcdf(y), law.logpdf(y), law.logsf(y)])
    assert scores["nll"] == pytest.approx(-exact.mean())
    assert scores["coverage_90"] == pytest.approx(0.9, abs=0.02)
    assert not {"rmse", "crps"} & set(scores)
    for check in (uq.checks.pit, uq.checks.coverage, uq.checks.qq):
        assert check(pred, y, censored=censored).ok and not check(pred, y).ok


@pytest.mark.parametrize(
    ("head", "y", "censored", "message"),
    [
        (uq.heads.Gaussian(), [1.0, 2.0, 3.0], [0, 2, 0], "censored is 2.0 in row 1"),
        (uq.heads.Poisson(), [0, 2, 3], [-1, 0, 0], "no value below"),
        (uq.heads.Categorical(), ["a", "b", "a"], [0, 1, 0], "one column of numbers"),
    ],
)
def test_censoring_that_means_nothing_is_refused(head, y, censored, message):
    with pytest.raises(uq.InputError, match=message):
        uq.BNN(hidden=(), head=head).bind([0.0, 1.0, 2.0], y, censored=censored)


@pytest.mark.parametrize("fixed", [True, False])
def test_the_information_of_a_censored_lifetime_is_its_chance_of_being_seen(fixed):
    """So it is for an exponential's log mean, which is a Gamma's with a relative sd of 1."""
    rng = np.random.default_rng(0)
    time, limit = rng.exponential(size=1000), 0.5 if fixed else rng.exponential(0.5, 1000)
    model = uq.BNN(hidden=[], head=uq.heads.Gamma(), standardize=False)
    bound = model.bind(rng.normal(size=1000), np.minimum(time, limit), censored=time > limit)
    outputs = torch.tensor([0.0, np.log(np.e - 1)]).expand(1000, 2)
    with isolated(0):
        found = fisher(bound, outputs, bound.batch)[:, 0, 0].mean()
    assert found == pytest.approx(1 - np.exp(-0.5) if fixed else 1 / 3, rel=0.06)


@pytest.mark.slow
def test_gauss_newton_curvature_is_the_hessian_of_a_tobit_model():
    x, noise = np.random.default_rng(0).normal(size=(2, 600))
    data = uq.BNN(hidden=[], head=uq.heads.Gaussian()), x, np.maximum(x + noise, 0.5)
    exact, full = (
        uq.fit(*data, censored=-1 * (x + noise < 0.5), method=method, seed=0, compile=False)
        .posterior.std()
        .to_array()
        for method in (uq.Laplace(form, steps=100, pilot=False) for form in ("exact", "full"))
    )
    np.testing.assert_allclose(full, exact, 0.08)
