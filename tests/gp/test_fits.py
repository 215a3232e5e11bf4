"""GPs through `uq.fit`."""

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
from scipy import stats
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sk

import pyrouq as uq
from pyrouq.gp import kernels as k
from tests.gp.closed_form import wavy
from tests.gp.test_deep_kernel import small_net

X, Y = wavy(48)
NEW = np.linspace(-4, 4, 9)
BRIEF = uq.SVI(steps=120, draws=300)


def test_marginal_likelihood_finds_scikit_learns_optimum():
    model = uq.GP(objective="marginal_likelihood")
    fit = uq.fit(model, X, Y, seed=0)
    kernel = 1.0 * sk.RBF() + sk.WhiteKernel(0.1)
    peer = GaussianProcessRegressor(kernel, normalize_y=True).fit(X, Y)
    variance, lengthscale, noise = np.exp(peer.kernel_.theta)
    found = [fit.posterior[n].item() for n in ("kernel.variance", "kernel.lengthscale", "noise_sd")]
    np.testing.assert_allclose(found, [variance, lengthscale, noise**0.5], rtol=1e-3)
    with pytest.raises(uq.UnsupportedError, match="leaves out the priors"):
        uq.fit(model, X, Y, method="nuts")


def test_leave_one_out_is_best_at_its_own_objective():
    def left_out(objective):
        fit = uq.fit(uq.GP(objective=objective), X, Y, method=uq.MAP(starts=1), seed=0)
        return float(fit.evaluator.log_likelihood().sum())

    assert left_out("loo") > left_out("marginal_likelihood") + 0.01


@pytest.mark.parametrize(
    "method", [uq.NUTS(chains=1, draws=600, warmup=150), "laplace", uq.SVI(steps=300)], ids=str
)
def test_an_exact_gps_hyperparameter_has_its_posterior_by_quadrature(method):
    kernel = k.SquaredExponential(dist.LogNormal(0.0, 1.0), variance=1.0)
    model = uq.GP(kernel, head=uq.heads.Gaussian(noise_sd=0.1), standardize=False)
    draws = np.log(uq.fit(model, X, Y, method=method, seed=0).posterior["kernel.lengthscale"])
    peer = GaussianProcessRegressor(sk.RBF(), alpha=0.01, optimizer=None).fit(X, Y)
    grid = np.linspace(-1, 2, 150)
    log_p = [peer.log_marginal_likelihood([t]) + stats.norm.logpdf(t) for t in grid]
    p = np.exp(log_p - np.max(log_p))
    mean = np.average(grid, weights=p)
    sd = np.average((grid - mean) ** 2, weights=p) ** 0.5
    # The posterior is skewed, which moves its mode a third of an sd from its mean.
    assert float(draws.mean()) == pytest.approx(mean, abs=0.5 * sd)
    assert float(draws.std()) == pytest.approx(sd, rel=0.2)


@pytest.mark.parametrize("method", [BRIEF, uq.Laplace(steps=120)], ids=["svi", "laplace"])
def test_a_sparse_fit_with_its_points_on_the_data_is_the_exact_one(method):
    settings = {"kernel": k.Matern52(1.5, variance=1.0), "head": uq.heads.Gaussian(noise_sd=0.2)}
    exact = uq.fit(uq.GP(**settings), X, Y).predict(NEW)
    sparse = uq.fit(uq.GP(**settings, inducing=X), X, Y, method=method, seed=0).predict(NEW)
    wanted, found = (p.decompose()["epistemic_var"] for p in (exact, sparse))
    assert (abs(sparse.mean - exact.mean) < 4 * np.sqrt(wanted / 300)).all()
    np.testing.assert_allclose(found, wanted, rtol=4 * (2 / 300) ** 0.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "method",
    [
        uq.SVI(steps=450),
        uq.SVI("meanfield", steps=900),
        uq.SVI("flow", steps=900),
        uq.NUTS(chains=1, draws=100, warmup=100, max_tree_depth=6),
        uq.MCLMC(chains=2),
        uq.Laplace(steps=450),
        uq.MAP(),
    ],
    ids=["svi", "meanfield", "flow", "nuts", "mclmc", "laplace", "map"],
)
def test_a_stack_finds_the_noise_and_returns_to_its_prior_under_every_method(method):
    fit = uq.fit(uq.StackedGP(inducing=8), X, Y, method=method, seed=0)
    inside, far = fit.predict(X), fit.predict([1e3]).decompose()
    assert np.sqrt(np.mean((inside.mean.values - np.sin(X[:, 0])) ** 2)) < 0.07
    assert 0.07 < float(far["aleatoric_var"][0]) ** 0.5 < 0.16
    prior = float(fit.posterior["1.kernel.variance"].mean()) * Y.var()
    assert float(far["epistemic_var"][0]) == pytest.approx(prior, rel=0.3)
    assert float(inside.decompose()["epistemic_var"].median()) < 0.05 * prior


def models():
    return {
        "exact": uq.GP(k.Matern32(dist.Gamma(3.0, 2.0)) + k.Linear(), mean=uq.means.Linear()),
        "sparse": uq.GP(inducing=6, head=uq.heads.StudentT()),
        "stack": uq.StackedGP(3, width=2, inducing=5),
        "grid": uq.DeepKernel(small_net(1), grid=6, spectral_norm=2.0),
    }


@pytest.mark.parametrize("name", models())
def test_subsets_export_and_reload(name, tmp_path):
    fit = uq.fit(models()[name], X, Y, method=uq.SVI(steps=12, draws=30), seed=0)
    whole = fit.predict(NEW).to_dataframe()
    np.testing.assert_allclose(fit.predict(NEW[3:5]).to_dataframe(), whole[3:5], rtol=1e-6)
    exported = fit.to_arviz(groups=["posterior", "log_likelihood", "posterior_predictive"])
    assert exported.log_likelihood["y"].shape == (1, 30, len(Y))
    assert np.isfinite(exported.log_likelihood["y"]).all()
    assert np.isfinite(fit.sample_functions(NEW, 40)).sum() == 40 * len(NEW)
    fit.save(tmp_path / "fit.nc")
    again = uq.load(tmp_path / "fit.nc", models()[name] if name == "grid" else None)
    pd.testing.assert_frame_equal(again.predict(NEW).to_dataframe(), whole)


def test_an_exact_gps_prior_predictive_has_not_seen_the_data():
    model = uq.GP(k.SquaredExponential(1.0, variance=1.0))
    prior = uq.prior_predictive(model, X, y=Y)
    np.testing.assert_allclose(prior.mean, Y.mean())
    np.testing.assert_allclose(prior.decompose()["epistemic_var"], Y.var())


def test_classes():
    rng = np.random.default_rng(0)
    x = rng.uniform(-3, 3, 240)
    logits = np.stack([2 * x, 1 + 0 * x, -2 * x], 1)
    y = np.array(["right", "middle", "left"])[(logits + rng.gumbel(size=(240, 3))).argmax(1)]
    fit = uq.fit(uq.GP(inducing=6), x, y, method=uq.SVI(steps=200, draws=200), seed=0)
    pred = fit.predict([-2.5, 0.0, 2.5, 30.0])
    assert pred.label.values[:3].tolist() == ["left", "middle", "right"]
    middle = float(pred.probs.sel({"class": "middle"})[1])
    assert middle == pytest.approx(np.e / (np.e + 2), abs=0.15)
    epistemic = pred.decompose()["epistemic_entropy"].values
    assert epistemic[3] > 4 * epistemic[:3].max()


@pytest.mark.slow
def test_counts():
    x = np.linspace(-3, 3, 240)
    rate = np.exp(3 + np.sin(x))
    y = np.random.default_rng(0).poisson(rate)
    model = uq.GP(inducing=6, head=uq.heads.Poisson())
    pred = uq.fit(model, x, y, method=uq.SVI(steps=300, draws=200), seed=0).predict(x)
    assert np.abs(np.log(pred.mean.values / rate)).mean() < 0.06


@pytest.mark.slow
def test_noise_that_changes():
    x = np.linspace(-3, 3, 240)
    sd = 0.25 * np.exp(x / 3)
    y = np.sin(x) + sd * np.random.default_rng(0).normal(size=240)
    model = uq.GP(inducing=6, head=uq.heads.Heteroscedastic())
    pred = uq.fit(model, x, y, method=uq.SVI(steps=350, draws=200), seed=0).predict(x)
    assert np.abs(np.log(pred.decompose()["aleatoric_var"].values ** 0.5 / sd)).mean() < 0.15
