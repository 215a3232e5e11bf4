"""Under `FromGP`, a net has the covariance of the kernel, or the fit says that it has not."""

import numpy as np
import pytest
import torch

import pyrouq as uq

DAYS = np.linspace(100, 200, 40)
Y = np.sin(DAYS / 10) + 0.1 * np.random.default_rng(0).normal(size=40)


def model(lengthscale, kernel=uq.kernels.SquaredExponential, head=None, **settings):
    prior = uq.priors.FromGP(kernel(lengthscale=lengthscale, variance=1.0))
    return uq.BNN(prior=prior, head=head or uq.heads.Gaussian(), **settings)


def covariance(a, b, lengthscale):
    return Y.var() * np.exp(-0.5 * (np.subtract.outer(a, b) / lengthscale) ** 2)


@pytest.mark.parametrize(
    ("lengthscale", "hidden"),
    [
        (10.0, None),
        *(pytest.param(*p, marks=pytest.mark.slow) for p in [(50.0, None), (20.0, [16, 16])]),
    ],
)
def test_prior_draws_have_the_kernels_covariance(lengthscale, hidden):
    pred = uq.prior_predictive(model(lengthscale, hidden=hidden), DAYS, Y, draws=4000, seed=0)
    gaps = np.cov(pred.draws["mean"].values.T) - covariance(DAYS, DAYS, lengthscale)
    assert abs(gaps).max() < 0.1 * Y.var()


def test_a_net_that_cannot_follow_the_kernel_says_so():
    with pytest.warns(uq.UQWarning, match="cannot follow that kernel"):
        model(5.0, hidden=[3]).bind(DAYS, Y)


@pytest.mark.slow
def test_the_posterior_is_the_gps_and_is_saved(tmp_path):
    new, head = np.array([105.0, 150.0, 190.0]), uq.heads.Gaussian(noise_sd=0.1)
    fit = uq.fit(model(10.0, head=head), DAYS, Y, method=uq.MCLMC(4, 150, 1500, 20), seed=0)
    assert any("within 0.0" in notice for notice in fit.info["notices"])
    cross = covariance(DAYS, new, 10.0)
    gain = np.linalg.solve(covariance(DAYS, DAYS, 10.0) + 0.01 * np.eye(40), cross).T
    sd = np.diag(covariance(new, new, 10.0) - gain @ cross) ** 0.5
    fit.save(tmp_path / "fit.nc")
    pred = uq.load(tmp_path / "fit.nc").predict(new)
    assert (abs(pred.mean.values - Y.mean() - gain @ (Y - Y.mean())) < 0.6 * sd).all()
    np.testing.assert_allclose(pred.decompose()["epistemic_var"] ** 0.5, sd, rtol=0.3)


def test_a_net_that_ends_in_an_activation_is_refused():
    net = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Tanh())
    with pytest.raises(uq.UnsupportedError, match=r"ends in one nn\.Linear"):
        model(10.0, net=net).bind(DAYS[:, None], Y)
