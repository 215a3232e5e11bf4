"""`groups=` against the closed form of a GP with random intercepts."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.gaussian_process import kernels as sk

import pyrouq as uq
from tests.gp.closed_form import component, log_density
from tests.gp.test_deep_kernel import small_net

FIXED = {
    "kernel": uq.kernels.SquaredExponential(1.5, variance=1.0),
    "head": uq.heads.Gaussian(noise_sd=0.3),
    "standardize": False,
}
RNG = np.random.default_rng(0)
CODES = np.arange(80) % 20
X = pd.DataFrame({"dose": RNG.uniform(-3, 3, 80), "clinic": [f"c{i:02}" for i in CODES]})
Y = np.sin(X["dose"].values) + 0.7 * RNG.normal(size=20)[CODES] + 0.3 * RNG.normal(size=80)
NEW = pd.DataFrame({"dose": [0.5, 0.5, 0.5, 0.6, 0.5], "clinic": ["c03", "c04", "x", "x", "y"]})


def covariance(a, b, scale):
    same = a["clinic"].to_numpy()[:, None] == b["clinic"].to_numpy()
    return sk.RBF(1.5)(a[["dose"]], b[["dose"]]) + scale**2 * same


def closed_form(scale):
    """The log density of y and the scale, and the function's mean and covariance at NEW."""
    gram, cross = covariance(X, X, scale) + 0.09 * np.eye(len(Y)), covariance(NEW, X, scale)
    log_p = stats.multivariate_normal(cov=gram).logpdf(Y) + stats.halfnorm.logpdf(scale)
    weights = np.linalg.solve(gram, cross.T).T
    return log_p, weights @ Y, covariance(NEW, NEW, scale) - weights @ cross.T


def test_an_exact_gp_integrates_the_effects_out():
    bound = uq.GP(**FIXED).bind(X, Y, groups="clinic")
    draw = {"clinic_scale": bound.batch.y.new_tensor([0.6])}
    log_p, mean, cov = closed_form(0.6)
    assert log_density(bound, draw) == pytest.approx(log_p, abs=1e-6)
    found = component(bound, NEW, draw)
    np.testing.assert_allclose(found.mean()[0], mean, atol=1e-6)
    np.testing.assert_allclose(found.epistemic_var()[0], cov.diagonal(), atol=1e-6)
    np.testing.assert_allclose(found.aleatoric_var()[0], 0.09)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("inducing", "method"),
    [(None, "laplace"), (None, "map"), (np.linspace(-3, 3, 9), "svi")],
    ids=["exact", "point", "sparse"],
)
def test_a_new_level_is_drawn_once_from_its_population(inducing, method):
    log_p, means, covs = zip(*map(closed_form, np.linspace(0.3, 1.5, 60)), strict=True)
    p = np.exp(log_p - np.max(log_p))
    mean, cov = np.average(means, 0, p), np.average(covs, 0, p)
    model = uq.GP(**FIXED, inducing=inducing)
    fit = uq.fit(model, X, Y, groups="clinic", method=method, seed=0)
    pred, sd = fit.predict(NEW), cov.diagonal() ** 0.5
    assert (abs(pred.mean - mean) < 0.25 * sd).all()
    np.testing.assert_allclose(pred.decompose()["epistemic_var"] ** 0.5, sd, rtol=0.2)
    np.testing.assert_allclose(pred.decompose()["aleatoric_var"], 0.09)
    shared = np.corrcoef(fit.sample_functions(NEW, 400).T)
    assert shared[2, 3] > 0.99 and abs(shared[2, 4]) < 0.25
    assert sorted(fit.suggest(NEW, 2)["clinic"]) == ["x", "y"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["exact", "stack", "deep kernel"])
def test_every_kind_takes_groups_and_reloads(name, tmp_path):
    model = {
        "exact": uq.GP(mean=uq.means.Linear()),
        "stack": uq.StackedGP(inducing=4),
        "deep kernel": uq.DeepKernel(small_net(1), inducing=4),
    }[name]
    fit = uq.fit(
        model, X, Y, groups="clinic", method=uq.SVI(steps=6, draws=20), seed=0, compile=False
    )
    assert fit.bound.encoder.names == ("dose",)
    whole = fit.predict(NEW).to_dataframe()
    np.testing.assert_allclose(fit.predict(NEW[3:]).to_dataframe(), whole[3:], rtol=1e-6)
    fit.save(tmp_path / "fit.nc")
    again = uq.load(tmp_path / "fit.nc", model if name == "deep kernel" else None)
    pd.testing.assert_frame_equal(again.predict(NEW).to_dataframe(), whole)
