"""Hand-written models whose posteriors go wrong elsewhere, against closed forms and quadrature."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.nn import PyroModule, PyroSample
from scipy import stats

import pyrouq as uq
from pyrouq.compiler.compile import WORK
from tests.oracles import assert_draws_match, line_posterior

SHORT = uq.NUTS(chains=2, draws=600, warmup=200)


def line(x, y=None):
    slope = pyro.sample("slope", dist.Normal(0.0, 2.0))
    with pyro.plate("data", len(x)):
        pyro.sample("y", dist.Normal(slope * x, 0.5), obs=y)


def line_data(seed=0, slope=2.0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=50)
    return x, slope * x + 0.5 * rng.normal(size=50)


def moments(grid, density):
    density = density / density.sum()
    mean = (grid * density).sum()
    return mean, np.sqrt(((grid - mean) ** 2 * density).sum())


def test_a_python_branch_on_a_latent():
    def model():
        a = pyro.sample("a", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(3 * a if a > 0 else a / 2, 1.0), obs=torch.tensor(0.5))

    with pytest.warns(uq.UQWarning, match="cannot be traced"):
        fit = uq.fit(model, method=SHORT, seed=0, compile=True)
    a = np.linspace(-7, 7, 20001)
    density = stats.norm.pdf(a) * stats.norm.pdf(0.5, np.where(a > 0, 3 * a, a / 2))
    assert not fit.info["compiled"]
    assert_draws_match(fit.posterior["a"], *moments(a, density), sd_within=0.15)


@pytest.mark.parametrize("method", ["nuts", "mclmc", uq.NUTS(2, 500, 150, backend="pyro")])
def test_a_support_that_depends_on_a_latent(method):
    def model():
        a = pyro.sample("a", dist.Uniform(0.0, 2.0))
        pyro.sample("b", dist.Uniform(0.0, a))

    posterior = uq.fit(model, method=method, seed=0).posterior
    assert (posterior["b"] < posterior["a"]).all()
    assert_draws_match(posterior["b"], 0.5, np.sqrt(4 / 9 - 1 / 4))


def test_data_outside_a_latent_support_have_no_density():
    """Pareto's formula carries on below its scale, and would pull the scale past the data."""

    def model(x, y=None):
        scale = pyro.sample("scale", dist.Uniform(0.0, 3.0))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Pareto(scale, 1.0), obs=y)

    fit = uq.fit(model, np.zeros(3), np.array([2.0, 2.5, 4.0]), method=uq.NUTS(draws=3000), seed=0)
    assert_draws_match(fit.posterior["scale"], 1.6, 2 * np.sqrt(4 / 6 - 0.64))


def test_a_refit_on_other_data_is_right_and_builds_nothing():
    uq.fit(line, *line_data(0), seed=0)
    before = WORK.copy()
    x, y = line_data(1, slope=-3.0)
    fit = uq.fit(line, x, y, seed=0)
    assert before == WORK
    assert_draws_match(fit.posterior["slope"], *line_posterior(x, y))


def test_a_refit_on_other_data_in_a_closure():
    for seed in (0, 1):
        x, y = line_data(seed, slope=seed)
        tensors = torch.tensor(x), torch.tensor(y)
        fit = uq.fit(lambda tensors=tensors: line(*tensors), method=SHORT, seed=0)
        assert_draws_match(fit.posterior["slope"], *line_posterior(x, y))


def test_with_no_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    x, y = line_data()
    fit = uq.fit(line, x, y, method=SHORT, seed=0)
    assert (fit.info["compiled"], fit.info["backend"]) == (False, "torchscript")
    assert sum("no C++ compiler" in text for text in fit.info["notices"]) == 1
    assert_draws_match(fit.posterior["slope"], *line_posterior(x, y))


def test_a_point_site_is_fitted_before_sampling():
    y = np.random.default_rng(0).normal(3, 10, size=100)

    def model(x, y=None):
        sd = pyro.param("sd", torch.tensor(1.0), constraint=dist.constraints.positive)
        mean = pyro.sample("mean", dist.Normal(0.0, 100.0))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(mean, sd), obs=y)

    fit = uq.fit(model, np.zeros(100), y, seed=0)
    assert fit.points["sd"] == pytest.approx(y.std(ddof=1), rel=0.02)
    assert_draws_match(fit.posterior["mean"], y.mean(), y.std(ddof=1) / 10)
    assert "sd" in " ".join(fit.diagnose().notes)
    assert fit.predict(np.zeros(1)).sd.item() == pytest.approx(y.std(), rel=0.03)


def test_a_point_valued_prior_scale_does_not_collapse():
    y = np.random.default_rng(0).normal(0, np.hypot(2, 1), size=200)

    def model(x, y=None):
        tau = pyro.param("tau", torch.tensor(1.0), constraint=dist.constraints.positive)
        with pyro.plate("unit", len(x)):
            pyro.sample("y", dist.Normal(pyro.sample("effect", dist.Normal(0.0, tau)), 1.0), obs=y)

    fit = uq.fit(model, np.zeros(200), y, method=uq.NUTS(1, 20, 20), seed=0)
    assert fit.points["tau"] == pytest.approx(np.sqrt(np.mean(y**2) - 1), rel=0.05)


def test_a_module_of_the_users_is_fitted_but_not_changed():
    layer = torch.nn.Linear(1, 1, bias=False)
    before = layer.weight.detach().clone()

    def model(x, y=None):
        pyro.module("layer", layer)
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(layer(x[:, None])[:, 0], 0.5), obs=y)

    (x, y), (x2, y2) = line_data(0), line_data(1, slope=-1.0)
    first, second = uq.fit(model, x, y, seed=0), uq.fit(model, x2, y2, seed=0)
    assert first.predict([1.0]).mean.item() == pytest.approx(x @ y / (x @ x), abs=1e-3)
    assert second.predict([1.0]).mean.item() == pytest.approx(x2 @ y2 / (x2 @ x2), abs=1e-3)
    assert torch.equal(layer.weight, before)


def test_a_pyro_module():
    class Line(PyroModule):
        def __init__(self):
            super().__init__()
            self.layer = PyroModule[torch.nn.Linear](1, 1, bias=False)
            self.layer.weight = PyroSample(dist.Normal(0.0, 2.0).expand([1, 1]).to_event(2))

        def forward(self, x, y=None):
            mean = self.layer(x[:, None])[:, 0]
            with pyro.plate("data", len(x)):
                pyro.sample("y", dist.Normal(mean, 0.5), obs=y)

    x, y = line_data()
    fit = uq.fit(Line(), x, y, method=SHORT, seed=0)
    assert fit.info["backend"] != "eager"
    assert_draws_match(fit.posterior["layer.weight"][..., 0, 0], *line_posterior(x, y))
    assert fit.predict([1.0]).mean.item() == pytest.approx(
        fit.posterior["layer.weight"].mean().item(), 1e-5
    )


def test_a_factor_a_simplex_and_an_improper_prior():
    def model():
        p = pyro.sample("p", dist.Dirichlet(torch.ones(3)))
        a = pyro.sample("a", dist.ImproperUniform(dist.constraints.positive, (), ()))
        pyro.factor("tilt", 4 * p[0].log() + 2 * a.log() - a)
        pyro.deterministic("twice", 2 * a)

    posterior = uq.fit(model, seed=0).posterior
    assert_draws_match(posterior["p"][..., 0], stats.beta(5, 2).mean(), stats.beta(5, 2).std())
    assert_draws_match(posterior["twice"], 6.0, 2 * np.sqrt(3))


def test_a_subsampled_plate_is_fitted_and_predicted_whole():
    def model(x, y=None):
        slope = pyro.sample("slope", dist.Normal(0.0, 2.0))
        with pyro.plate("data", len(x), subsample_size=10) as rows:
            pyro.sample("y", dist.Normal(slope * x[rows], 0.5), obs=None if y is None else y[rows])

    x, y = line_data()
    fit = uq.fit(model, x, y, method=SHORT, seed=0)
    assert_draws_match(fit.posterior["slope"], *line_posterior(x, y))
    np.testing.assert_allclose(fit.predict(x).mean, fit.posterior["slope"].mean().item() * x)


def test_weight_two_is_a_repeated_row():
    x, y = line_data()
    weights = np.where(np.arange(50) < 20, 2.0, 1.0)
    fit = uq.fit(line, x, y, weights=weights, method="map", seed=0)
    wanted = line_posterior(np.r_[x, x[:20]], np.r_[y, y[:20]])[0]
    assert fit.posterior["slope"].item() == pytest.approx(wanted, abs=1e-6)


def test_a_mixture_as_a_prior():
    def model():
        parts = dist.Normal(torch.tensor([-1.0, 1.0]), 1.0)
        pyro.sample(
            "a", dist.MixtureSameFamily(dist.Categorical(torch.tensor([0.25, 0.75])), parts)
        )

    assert_draws_match(uq.fit(model, seed=0).posterior["a"], 0.5, np.sqrt(1.75))
