"""`uq.random_module` in stock Pyro and under `uq.fit`."""

import copy

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from torch import nn

import pyrouq as uq


def small_net(width=8):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(1, width), nn.Tanh(), nn.Dropout(0.5), nn.Linear(width, 1))


@pytest.mark.parametrize(
    "prior", [None, uq.priors.Horseshoe(), {"0": dist.Normal(0.0, 2.0), "3": uq.priors.ARD()}]
)
def test_in_stock_pyro_it_is_the_net_at_its_sites_values(prior):
    net, x = small_net(), torch.linspace(-1, 1, 5)[:, None]
    before = copy.deepcopy(net)
    trace = poutine.trace(lambda: uq.random_module("f", net, prior)(x)).get_trace()
    twin = copy.deepcopy(net).eval()
    twin.load_state_dict({name: trace.nodes[f"f.{name}"]["value"] for name in twin.state_dict()})
    torch.testing.assert_close(trace.nodes["_RETURN"]["value"], twin(x))
    torch.testing.assert_close(net.state_dict(), before.state_dict())
    assert net.training


def test_a_linear_module_has_the_closed_form_and_keeps_its_frozen_bias():
    net = nn.Linear(2, 1)
    net.bias.requires_grad_(False).fill_(3.0)

    def model(x, y=None):
        f = uq.random_module("f", net, dist.Normal(0.0, 0.5))
        with pyro.plate("row", len(x)):
            pyro.sample("y", dist.Normal(f(x)[:, 0], 1.0), obs=y)

    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(20, 2)), rng.normal(3, 1, 20)
    weight = uq.fit(model, x, y, method="laplace", seed=0).posterior["f.weight"].values[0, :, 0]
    covariance = np.linalg.inv(x.T @ x + 4 * np.eye(2))
    np.testing.assert_allclose(weight.mean(0), covariance @ x.T @ (y - 3), atol=0.005)
    np.testing.assert_allclose(np.cov(weight.T), covariance, atol=0.002)


def test_inside_a_plate_it_is_refused():
    with pytest.raises(uq.InputError, match="before the plate"), pyro.plate("row", 3):
        uq.random_module("f", small_net())


def partially_linear(net, prior):
    def model(x, y=None):
        effect = pyro.sample("effect", dist.Normal(0.0, 5.0))
        trend = uq.random_module("trend", net, prior)
        mean = effect * x["treated"] + trend(x["t"][:, None])[:, 0]
        with pyro.plate("row", len(mean)):
            pyro.sample("y", dist.Normal(mean, 0.3), obs=y)

    return model


@pytest.mark.slow
def test_a_partially_linear_model_is_compiled_judged_and_saved(tmp_path):
    rng = np.random.default_rng(0)
    x = {"t": rng.uniform(-2, 2, 150), "treated": rng.integers(0, 2, 150).astype(float)}
    y = 0.5 * x["treated"] + np.sin(2 * x["t"]) + 0.3 * rng.normal(size=150)
    kernel = uq.kernels.SquaredExponential(lengthscale=1.0, variance=1.0)
    model = partially_linear(small_net(16), uq.priors.FromGP(kernel, x=x["t"]))
    fit = uq.fit(model, x, y, method=uq.MCLMC(4, 200, 1500, 20), seed=0)
    # Under the GP itself, the effect's posterior is Gaussian.
    noise = np.exp(-0.5 * np.subtract.outer(x["t"], x["t"]) ** 2) + 0.09 * np.eye(150)
    weights = np.linalg.solve(noise, x["treated"])
    sd = (weights @ x["treated"] + 1 / 25) ** -0.5
    assert fit.posterior["effect"].mean() == pytest.approx(sd**2 * weights @ y, abs=0.3 * sd)
    assert fit.posterior["effect"].std() == pytest.approx(sd, rel=0.2)
    assert fit.info["backend"] == "native"
    assert fit.diagnose().table["largest R-hat"] < 1.05
    assert "median R-hat of predictions" in fit.diagnose().table
    fit.save(tmp_path / "fit.nc")
    fresh = partially_linear(small_net(16), uq.priors.FromGP(kernel, x=x["t"]))
    np.testing.assert_allclose(
        uq.load(tmp_path / "fit.nc", fresh).predict(x).mean, fit.predict(x).mean
    )
