"""The Laplace approximation, against closed forms, laplace-torch and dense algebra."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pyrouq as uq
from pyrouq.core.isolation import isolated
from pyrouq.inference.laplace.curvature import fisher
from pyrouq.inference.laplace.gaussian import invert_lower
from tests.inference import conjugate
from tests.inference.peer import laplace_torch

NOISE, PRECISION = 0.3, 2.0


def trained(outputs=1):
    with isolated(0, torch.float64):
        net, x = (
            nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, outputs)),
            torch.randn(60, 3),
        )
        return net, x, net(x).detach()[:, 0] + NOISE * torch.randn(60), 2 * torch.randn(7, 3)


def post_hoc(net, head=None, **options):
    head, prior = head or uq.heads.Gaussian(noise_sd=NOISE), dist.Normal(0.0, PRECISION**-0.5)
    return uq.BNN(net, head=head, prior=prior, pretrained=True, **options)


@pytest.mark.parametrize("form", ["exact", "full"])
def test_the_marginal_likelihood_of_a_linear_model_is_exact(form):
    x, y = conjugate.DESIGN, conjugate.Y
    fit = uq.fit(conjugate.written, x, y, method=uq.Laplace(form), seed=0)
    wanted = stats.multivariate_normal(cov=x @ x.T + conjugate.NOISE**2 * np.eye(len(y))).logpdf(y)
    assert fit.info["log_marginal_likelihood"] == pytest.approx(wanted, abs=1e-4)
    np.testing.assert_allclose(fit.posterior.w.std("draw")[0], conjugate.SD, rtol=1e-4)


@pytest.mark.parametrize(("form", "last"), [("full", False), ("diagonal", False), ("full", True)])
def test_agrees_with_laplace_torch(form, last):
    net, x, y, new = trained()
    model = post_hoc(net, stochastic="last" if last else None)
    fit = uq.fit(model, x, y, method=uq.Laplace(form, tune=False), seed=0)
    with isolated(0, torch.float64):
        which = "last_layer" if last else "all", form[:4]
        peer = laplace_torch().Laplace(
            net, "regression", *which, sigma_noise=NOISE, prior_precision=PRECISION
        )
        peer.fit(DataLoader(TensorDataset(x, y[:, None]), 60))
        mean, variance = (t.detach().flatten() for t in peer(new))
        evidence = peer.log_marginal_likelihood().item()
    pred = fit.predict(new)
    np.testing.assert_allclose(pred.mean, mean, atol=1e-7)
    np.testing.assert_allclose(pred.decompose().epistemic_var, variance, rtol=1e-5)
    assert fit.info["log_marginal_likelihood"] == pytest.approx(evidence, rel=1e-5)


def test_kronecker_factors_against_a_dense_product():
    net, x, y, new = trained()
    fit = uq.fit(post_hoc(net), x, y, method=uq.Laplace("kronecker", tune=False), seed=0)

    def factors(x):
        hidden, ones = net[:2](x).detach(), torch.ones(len(x), 1).double()
        slopes = (1 - hidden**2) * net[2].weight.detach()
        return [(slopes, torch.cat([x, ones], 1)), (ones, torch.cat([hidden, ones], 1))]

    wanted = 0
    for (g, a), (g_new, a_new) in zip(factors(x), factors(new), strict=True):
        block = torch.kron(g.T @ g / NOISE**2, a.T @ a / len(x))
        jacobian = (g_new[:, :, None] * a_new[:, None]).flatten(1)
        covariance = (block + PRECISION * torch.eye(len(block))).inverse()
        wanted = wanted + (jacobian @ covariance * jacobian).sum(1)
    np.testing.assert_allclose(fit.predict(new).decompose().epistemic_var, wanted, rtol=1e-6)


def test_a_convolution_over_its_whole_input_has_the_factors_of_a_linear_layer():
    net, x, y, new = trained()
    conv = nn.Sequential(nn.Conv1d(1, 8, 3).double(), nn.Flatten(), net[1], net[2])
    conv[0].load_state_dict({"weight": net[0].weight[:, None], "bias": net[0].bias})
    method = uq.Laplace("kronecker", tune=False)
    wanted = uq.fit(post_hoc(net), x, y, method=method, seed=0).predict(new).sd
    found = uq.fit(post_hoc(conv), x[:, None], y, method=method, seed=0).predict(new[:, None]).sd
    np.testing.assert_allclose(found, wanted, rtol=1e-6)


def test_tuning_finds_the_peak_of_the_marginal_likelihood_and_keeps_the_mean():
    net, x, y, new = trained()
    tuned = uq.Laplace(tune="evidence")
    fit = uq.fit(post_hoc(net, uq.heads.Gaussian()), x, y, method=tuned, seed=0)
    np.testing.assert_allclose(fit.predict(new).mean, net(new).detach()[:, 0], atol=1e-7)
    noise = float(fit.posterior.noise_sd.median())
    precision = PRECISION * fit.info["prior_precision_factor"]

    def evidence(noise, precision):
        prior, head = dist.Normal(0.0, precision**-0.5), uq.heads.Gaussian(noise_sd=noise)
        model = uq.BNN(net, head=head, prior=prior, pretrained=True)
        fit = uq.fit(model, x, y, method=uq.Laplace(tune=False, draws=2), seed=0)
        return fit.info["log_marginal_likelihood"]

    nearby = [
        evidence(noise * a, precision * b) for a, b in [(1.05, 1), (0.95, 1), (1, 1.1), (1, 0.9)]
    ]
    assert evidence(noise, precision) > max(nearby)


def test_fisher_information_in_closed_form_and_by_sampling():
    net, x, y, _ = trained(3)
    model = post_hoc(net, uq.heads.Categorical()).bind(x, torch.arange(60) % 3)
    p = (outputs := net(x).detach()).softmax(-1)
    wanted = torch.diag_embed(p) - p[:, :, None] * p[:, None]
    torch.testing.assert_close(fisher(model, outputs, model.batch), wanted)

    class Heavy(uq.heads.Head):
        n_outputs = 1

        def distribution(self, outputs):
            return dist.StudentT(3.0, outputs[..., 0], 1.0)

    model = post_hoc(trained()[0], Heavy()).bind(x, y)
    with isolated(0):
        found = fisher(model, outputs[:, :1], model.batch).mean()
    assert float(found) == pytest.approx(4 / 6, rel=0.04)  # (ν + 1) / (ν + 3)


def test_a_centred_hierarchical_scale_is_never_passed_off_as_a_gaussian():
    def schools():
        tau = pyro.sample("tau", dist.HalfCauchy(5.0))
        with pyro.plate("school", 4):
            theta = pyro.sample("theta", dist.Normal(0.0, tau))
            pyro.sample("y", dist.Normal(theta, 10.0), obs=torch.tensor([8.0, -3.0, 7.0, 1.0]))

    with pytest.raises(uq.FitError, match="non-centred"):
        uq.fit(schools, method="laplace", seed=0)


def test_a_classifier_that_fits_its_rows_perfectly_is_not_blurred():
    net, x, _, _ = trained(3)
    for parameter in net[2].parameters():
        parameter.data *= 3000
    labels = net(x).argmax(-1)
    model = post_hoc(net, uq.heads.Categorical(classes=[0, 1, 2]), stochastic="last")
    fit = uq.fit(model, x, labels, method=uq.Laplace(tune="evidence"), seed=0)
    assert uq.score(fit.predict(x), labels, metrics=["nll"])["nll"] < 0.15
    assert "blurred" in " ".join(fit.info["notices"])


def test_a_head_with_no_density_gets_a_gaussian_and_a_warning():
    model = uq.BNN(hidden=(), head=uq.heads.Quantile())
    fit = uq.fit(model, conjugate.X, conjugate.Y, method=uq.Laplace("full", draws=50), seed=0)
    assert "log_marginal_likelihood" not in fit.info and "heuristic" in fit.diagnose().problems[0]
    median = fit.predict(conjugate.X).quantile(0.5)
    assert np.abs(median - conjugate.DESIGN @ conjugate.MEAN).mean() < conjugate.NOISE / 2


def test_the_fitted_guide_works_in_stock_predictive():
    fit = uq.fit(conjugate.packaged(), conjugate.X, conjugate.Y, method="laplace", seed=0)
    with isolated(0):
        y = pyro.infer.Predictive(fit.model, guide=fit.guide, num_samples=40)(conjugate.X)["y"]
    error = y.mean(0).numpy().ravel() - conjugate.DESIGN @ conjugate.MEAN
    assert np.abs(error).max() < 4.5 * conjugate.NOISE / 40**0.5


@pytest.mark.parametrize(
    ("observe", "reason"),
    [
        (pyro.poutine.scale(pyro.sample, 0.01), "scaled or masked"),
        (pyro.poutine.mask(pyro.sample, torch.tensor(False)), "scaled or masked"),
        (lambda name, fn, obs: pyro.sample(name, fn.mask(obs > 1), obs=obs), "scaled or masked"),
        (
            lambda name, fn, obs: [pyro.sample(n, fn, obs=obs) for n in (name, "w")],
            "'w' has a term",
        ),
    ],
)
def test_gauss_newton_refuses_a_likelihood_that_it_would_see_only_a_part_of(observe, reason):
    def model(x, y=None):
        slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
        with pyro.plate("row", len(x)):
            observe("y", dist.Normal(slope * x, 1.0), obs=y)

    with pytest.raises(uq.UnsupportedError, match=reason):
        uq.fit(model, np.arange(9.0), np.arange(9.0), target="y", method=uq.Laplace("full"))


def test_the_limit_on_dense_curvature():
    with pytest.raises(uq.InputError, match="kronecker"):
        uq.fit(uq.BNN(hidden=(100, 100)), conjugate.X, conjugate.Y, method=uq.Laplace("full"))


def test_invert_lower():
    root = torch.eye(301).double() + torch.ones(301, 301).double().tril() / 100
    torch.testing.assert_close(invert_lower(root), root.inverse())


@pytest.mark.slow
def test_a_net_needs_the_linearised_predictive():
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, 400)
    y = np.sin(2 * x) + 0.1 * rng.normal(size=400)
    model, scores = uq.BNN(hidden=(20,), head=uq.heads.Gaussian()), []
    for linearize in (True, False):
        fit = uq.fit(model, x[:100], y[:100], method=uq.Laplace(linearize=linearize), seed=0)
        scores.append(
            uq.score(fit.predict(x[100:]), y[100:], metrics=["nll", "rmse", "coverage_90"])
        )
    assert scores[0]["rmse"] < 0.115 and 0.83 < scores[0]["coverage_90"] < 0.97
    assert scores[1]["nll"] > scores[0]["nll"] + 0.5
