"""A stack with no kernel and no head named, against known truths and scikit-learn."""

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from scipy.special import expit
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sk
from sklearn.linear_model import LinearRegression

import pyrouq as uq
from pyrouq.core.isolation import isolated
from pyrouq.gp import kernels as k
from tests.gp.closed_form import component, wavy


def fitted(x, y, **settings):
    return uq.fit(uq.StackedGP(**settings), x, y, method=uq.SVI(draws=200), seed=0)


def sds(fit, x, part):
    return fit.predict(x).decompose()[f"{part}_var"].values ** 0.5


@pytest.mark.slow
def test_a_faint_signal_is_found_as_well_as_by_least_squares():
    rng = np.random.default_rng(0)
    x, new = rng.normal(size=(2, 200, 8))
    slopes = np.r_[0.3, -0.25, 0.15, np.zeros(5)]
    y, truth = x @ slopes + rng.normal(size=200), new @ slopes
    pred, line = fitted(x, y, inducing=30).predict(new), LinearRegression().fit(x, y).predict(new)
    assert np.std(pred.mean.values - truth) < 1.3 * np.std(line - truth)
    lower, upper = pred.interval(0.9, of="mean")
    assert np.mean((lower.values < truth) & (truth < upper.values)) > 0.8


@pytest.mark.slow
@pytest.mark.parametrize("growth", [0.0, 0.3])
def test_the_noise_changes_as_it_truly_does(growth):
    x = np.linspace(-3, 3, 240)
    sd = 0.25 * np.exp(growth * x)
    fit = fitted(x, np.sin(x) + sd * np.random.default_rng(0).normal(size=240))
    errors = np.log(sds(fit, x, "aleatoric") / sd)
    assert abs(errors.mean()) < 0.1 and errors.std() < (0.15 if growth else 0.04)


@pytest.mark.slow
def test_a_jump_is_not_taken_for_noise():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, 200)
    fit = fitted(x, np.sign(x) + 0.05 * rng.normal(size=200))
    np.testing.assert_allclose(sds(fit, np.linspace(-0.5, 0.5, 51), "aleatoric"), 0.05, rtol=0.5)


@pytest.mark.slow
def test_a_gap_is_as_unsure_as_under_scikit_learns_matern():
    rng = np.random.default_rng(0)
    x = rng.uniform(0.8, 4, (240, 1)) * rng.choice([-1, 1], (240, 1))
    y, gap = np.cos(2 * x[:, 0]) + 0.15 * rng.normal(size=240), np.array([[-0.3], [0.0], [0.3]])
    peer = GaussianProcessRegressor(1.0 * sk.Matern(nu=2.5), alpha=0.15**2).fit(x, y)
    wanted = peer.predict(gap, return_std=True)[1]
    np.testing.assert_allclose(sds(fitted(x, y), gap, "epistemic"), wanted, rtol=0.25)


@pytest.mark.slow
def test_the_chance_of_a_class_is_held_beyond_the_data():
    rng = np.random.default_rng(1)
    x, angle = rng.normal(size=(240, 2)), np.linspace(0, 2 * np.pi, 60)
    far = 3.5 * np.column_stack([np.cos(angle), np.sin(angle)])
    chance, truth = (expit(2 * np.cos(1.6 * v[:, 1] + 0.6) - 1.2 * v[:, 0]) for v in (x, far))
    draws = fitted(x, rng.random(240) < chance, inducing=32).predict(far).draws["probs"].values
    lower, upper = np.quantile(draws[..., 1], [0.05, 0.95], 0)
    assert np.mean((lower < truth) & (truth < upper)) > 0.7


def test_the_noise_layer_scales_each_targets_own_noise_and_no_stated_error():
    x, y = wavy(12)
    ys, errors = np.column_stack([y, y**2]), np.full((12, 2), 0.3)
    bound = uq.StackedGP(standardize=False).bind(x, ys, y_sd=errors)
    with isolated(0):
        draw = bound.near_prior_medians(jitter=0.0)
        draw["noise.inducing"] = values = torch.randn(2, 12, dtype=torch.float64)
        found = bound.outputs(bound.points.initial() | draw, bound.batch)[:, -2:].exp()
    # The points are the rows, so the function is L v.
    kernel = draw["noise.kernel.variance"].item() * sk.RBF(x.std() * 0.5**0.5)
    order = x[:, 0].argsort()
    root = np.linalg.cholesky(kernel(x[order]) + 1e-6 * np.diag(kernel.diag(x)))
    g = root @ values.numpy().T
    sd = draw["noise_sd"].numpy() * np.exp(g - g.mean(0))
    np.testing.assert_allclose(found[order], sd**2 + 0.3**2, rtol=1e-3)


def test_a_named_head_has_one_noise_level():
    x, y = wavy()
    bound = uq.StackedGP(inducing=5, head=uq.heads.Gaussian()).bind(x, y)
    with isolated(0):
        assert np.ptp(component(bound, x, bound.start()).aleatoric_var().numpy()) < 1e-12


@pytest.mark.parametrize(
    "settings",
    [
        {"kernel": k.SquaredExponential()},
        {"mean": uq.means.Linear()},
        {"standardize": False},
        {"head": uq.heads.Poisson()},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_the_variance_may_vanish_unless_our_kernel_has_the_whole_signal_on_a_known_scale(settings):
    x, y = wavy()
    bound = uq.StackedGP(inducing=5, **settings).bind(x, (5 * y).round() ** 2)
    found = bound.example_trace.nodes["1.kernel.variance"]["fn"].log_prob(torch.tensor(0.01))
    assert float(found) == pytest.approx(
        float(dist.LogNormal(0.0, 2.0).log_prob(torch.tensor(0.01)))
    )
