import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from scipy import integrate, stats
from scipy.special import expit
from sklearn.gaussian_process import kernels as sk

import pyrouq as uq
from pyrouq.core.isolation import isolated
from pyrouq.data.batch import Batch
from pyrouq.gp import kernels as k
from pyrouq.gp.likelihood import likelihood_for
from pyrouq.heads.quadrature import rule
from tests.gp.closed_form import component, log_density, wavy
from tests.heads.cases import CASES, VARIANTS, X

FIXED = {
    "kernel": k.Matern32(1.5, variance=1.3) + k.White(variance=0.01),
    "head": uq.heads.Gaussian(noise_sd=0.2),
}


def elbo(bound, guide, fresh):
    """One estimate, from stock Pyro."""
    batch = bound.batch._replace(fresh_noise=fresh)
    return -pyro.infer.Trace_ELBO().differentiable_loss(bound.program, guide, batch)


def test_with_its_points_on_the_data_the_best_guide_is_the_exact_gp():
    (x, y), new = wavy(25), np.linspace(-5, 5, 11)
    exact, sparse = uq.GP(**FIXED).bind(x, y), uq.GP(**FIXED, inducing=x).bind(x, y)
    guide = sparse.guide()
    best = guide.gaussians["inducing"]
    root = best.log_scale[0].exp()[:, None] * (best.lower[0] + torch.eye(25))
    # The mean is linear in the values, so a step along each column gives its variance exactly.
    centre = component(sparse, new, {"inducing": best.loc})
    steps = [component(sparse, new, {"inducing": best.loc + c}).mean() for c in root.T]
    var = centre.epistemic_var() + (torch.stack(steps) - centre.mean()).square().sum(0)
    wanted = component(exact, new)
    np.testing.assert_allclose(centre.mean(), wanted.mean(), atol=1e-4)
    np.testing.assert_allclose(var, wanted.epistemic_var(), atol=1e-4)
    np.testing.assert_allclose(centre.aleatoric_var(), wanted.aleatoric_var())
    with isolated(0), torch.no_grad():
        bounds = torch.stack([elbo(sparse, guide, fresh=False) for _ in range(3)])
    np.testing.assert_allclose(bounds, log_density(exact), atol=0.01)


def test_a_stack_of_one_layer_is_the_sparse_gp():
    x, y = wavy(inputs=2)
    sparse, stack = uq.GP(inducing=9).bind(x, y), uq.StackedGP(1, inducing=9).bind(x, y)
    torch.manual_seed(0)
    draw = sparse.start()
    same = {name if name == "noise_sd" else f"0.{name}": value for name, value in draw.items()}
    assert log_density(stack, same) == pytest.approx(log_density(sparse, draw), abs=1e-10)
    ours, theirs = component(stack, x + 1, same), component(sparse, x + 1, draw)
    np.testing.assert_allclose(ours.mean(), theirs.mean())
    np.testing.assert_allclose(ours.epistemic_var(), theirs.epistemic_var())


def conditional(kernel, z, values, x):
    root = np.linalg.cholesky(kernel(z) + 1e-6 * kernel.diag(z)[0] * np.eye(len(z)))
    basis = np.linalg.solve(root, kernel(z, x)).T
    return basis @ values, kernel.diag(x) - (basis**2).sum(1)


@pytest.fixture(scope="module")
def small_stack():
    """A two-layer stack, a draw, and a function for f's moments at x by dense quadrature."""
    z, (x, y) = np.linspace(-3, 3, 5)[:, None], wavy(3000)
    kernels = [k.SquaredExponential(0.8, variance=0.3), k.SquaredExponential(1.5, variance=1.0)]
    model = uq.StackedGP(inducing=z, kernel=kernels, head=FIXED["head"], standardize=False)
    values = np.random.default_rng(1).normal(size=(2, 5))
    nodes, weights = np.polynomial.hermite_e.hermegauss(40)

    def moments(x):
        bend, var = conditional(0.3 * sk.RBF(0.8), z, values[0], x)
        h = x[:, 0] + bend + np.sqrt(var) * nodes[:, None]
        mean, var = conditional(sk.RBF(1.5), z, values[1], h.reshape(-1, 1))
        first, second = (
            weights @ t.reshape(h.shape) / weights.sum() for t in (mean, var + mean**2)
        )
        return first, second - first**2

    draw = {f"{i}.inducing": torch.tensor(values[i : i + 1]) for i in range(2)}
    return model.bind(x, y), draw, moments, x, y


def row_terms(bound, draw, batch):
    with isolated(0), torch.no_grad():
        return bound.trace(bound.pinned(draw), {}, batch).nodes["y"]["fn"].log_factor.numpy()


@pytest.mark.parametrize("fresh", [False, True])
def test_every_method_targets_the_expected_log_likelihood(small_stack, fresh):
    bound, draw, moments, x, y = small_stack
    mean, var = moments(x)
    wanted = stats.norm(mean, 0.2).logpdf(y) - var / (2 * 0.04)
    errors = row_terms(bound, draw, bound.batch._replace(fresh_noise=fresh)) - wanted
    assert abs(errors.mean()) < 4 * stats.sem(errors) < 0.05 * abs(wanted.mean())


def test_fixed_draws_travel_with_their_rows(small_stack):
    bound, draw, *_ = small_stack
    rows = torch.tensor([70, 3, 41])
    whole = row_terms(bound, draw, bound.batch)
    np.testing.assert_allclose(row_terms(bound, draw, bound.batch.take(rows)), whole[rows])


def test_one_draw_still_counts_the_hidden_residual_as_epistemic(small_stack):
    bound, draw, moments, *_ = small_stack
    new = np.linspace(-4, 4, 9)[:, None]
    with isolated(0):
        found = component(bound, new, draw)
    mean, var = moments(new)
    np.testing.assert_allclose(found.mean()[0], mean, atol=0.01)
    np.testing.assert_allclose(found.epistemic_var()[0], var, rtol=0.05)
    np.testing.assert_allclose(found.aleatoric_var()[0], 0.04)


@pytest.mark.parametrize("width", [1, 4])
def test_integrating_over_the_guide_keeps_the_elbo_and_calms_its_gradient(width):
    bound = uq.StackedGP(width=width, inducing=6, **FIXED).bind(*wavy(50, inputs=2))
    guide, values, slopes = bound.guide(), {}, {}
    with isolated(0, torch.float64):
        guide()
        lower = pyro.param("guide.0.inducing.lower").unconstrained()
        lower.data.normal_()
        pyro.param("guide.0.inducing.log_scale").data.zero_()
        for fresh in (False, True):
            values[fresh], slopes[fresh] = [], []
            for _ in range(60):
                # Without the guide's Gaussian, the layers use its one draw, as any guide's.
                plain = poutine.infer_config(guide, lambda site: {"gaussian": None})
                value = elbo(bound, guide if fresh else plain, fresh=True)
                values[fresh].append(float(value.detach()))
                slopes[fresh].append(torch.autograd.grad(value, lower)[0])
    error = np.hypot(stats.sem(values[False]), stats.sem(values[True]))
    assert abs(np.mean(values[True]) - np.mean(values[False])) < 4 * error
    noise = {fresh: torch.stack(slopes[fresh]).var(0).sum() for fresh in slopes}
    assert noise[True] < 0.5 * noise[False]


def test_the_guide_reports_the_density_of_its_draw():
    guide = uq.GP(inducing=7, **FIXED).bind(*wavy()).guide()
    with isolated(0):
        site = poutine.trace(guide).get_trace().nodes["inducing"]
    loc, log_scale, lower = guide.gaussians["inducing"]
    normal = dist.MultivariateNormal(loc, scale_tril=log_scale.exp().mT * (lower + torch.eye(7)))
    assert site["fn"].log_prob(site["value"]).item() == pytest.approx(
        normal.log_prob(site["value"]).item()
    )


def test_model_and_guide_train_in_stock_pyro():
    x, y = wavy()
    bound = uq.StackedGP(inducing=6).bind(x, y)
    with isolated(0):
        svi = pyro.infer.SVI(
            bound, bound.guide(), pyro.optim.Adam({"lr": 0.03}), pyro.infer.Trace_ELBO()
        )
        losses = [svi.step(x, y) for _ in range(60)]
        samples = pyro.infer.Predictive(bound, guide=svi.guide, num_samples=30)(x)["y"]
    assert np.mean(losses[-10:]) < np.mean(losses[:10])
    assert np.sqrt(np.mean((samples.mean(0).numpy() - y) ** 2)) < 0.3


def normal_mean(fn, mean, sd):
    return integrate.quad(
        lambda f: fn(f) * stats.norm.pdf(f, mean, sd), mean - 9 * sd, mean + 9 * sd
    )[0]


def test_a_bernoulli_head_is_integrated_over_the_latent_variance():
    likelihood = likelihood_for(uq.heads.Bernoulli().bind([True, False]))
    outputs = torch.tensor([[0.7, 2.0]], dtype=torch.float64)
    batch = Batch(torch.zeros(1, 1), torch.tensor([1]))
    expected = normal_mean(lambda f: np.log(expit(f)), 0.7, 2)
    assert float(likelihood.expected_log_prob(outputs, batch)) == pytest.approx(expected, abs=1e-4)
    found = likelihood.component(outputs[None], batch)
    assert float(found.probs()[0, 0, 1]) == pytest.approx(normal_mean(expit, 0.7, 2), abs=2e-3)
    entropy = normal_mean(lambda f: stats.bernoulli(expit(f)).entropy(), 0.7, 2)
    assert float(found.aleatoric_entropy()) == pytest.approx(entropy, abs=2e-3)


def test_a_poisson_head_has_the_log_normal_moments():
    likelihood = likelihood_for(uq.heads.Poisson().bind([0, 3, 5]))
    batch = Batch(torch.zeros(1, 1), torch.tensor([2.0]), offset=torch.tensor([0.5]).double())
    outputs = torch.tensor([[[0.5, 0.3]]], dtype=torch.float64)
    head = likelihood.head
    rate = stats.lognorm(0.3, scale=float(head.component(outputs[..., :1], batch).mean()))
    found = likelihood.component(outputs, batch)
    assert float(found.mean()) == pytest.approx(rate.mean(), rel=0.005)
    assert float(found.aleatoric_var()) == pytest.approx(rate.mean(), rel=0.005)
    assert float(found.epistemic_var()) == pytest.approx(rate.var(), rel=0.05)
    with isolated(0):
        samples = found.distribution().sample((20_000,))
    assert samples.shape == (20_000, 1, 1)
    assert float(samples.var()) == pytest.approx(rate.mean() + rate.var(), rel=0.05)
    wanted = rate.expect(lambda value: stats.poisson(value).pmf(2))
    assert float(found.log_prob(batch.y).exp()) == pytest.approx(wanted, rel=0.005)


@pytest.mark.parametrize("dimension", [1, 2, 3, 10, 40])
def test_each_rule_is_exact_for_a_quadratic(dimension):
    nodes, weights = rule(dimension)
    np.testing.assert_allclose(weights @ nodes, 0, atol=1e-12)
    np.testing.assert_allclose(nodes.T * weights @ nodes, np.eye(dimension), atol=1e-10)


def test_one_kernel_for_all_layers_is_in_the_units_of_x():
    x, y = wavy(inputs=2)

    def density(unit):
        kernel = k.Matern32(1.5 * unit, columns=["b"])
        table = pd.DataFrame(x * unit, columns=["a", "b"])
        bound = uq.StackedGP(inducing=5, kernel=kernel).bind(table, y)
        with isolated(0):
            return log_density(bound, bound.start())

    assert density(1000.0) == pytest.approx(density(1.0))


def test_the_last_layer_has_the_most_points_and_amplitudes_alone_scale_a_wide_one():
    bound = uq.StackedGP().bind(*wavy(300, inputs=8))
    assert [layer.support.size for layer in bound.stack] == [100, 200]
    assert "0.amplitude" in bound.sites and "0.kernel.variance" not in bound.sites


def test_a_narrow_layer_starts_from_the_principal_components():
    x, y = wavy(200, inputs=3)
    x[:, 1] = -x[:, 0] + 0.01 * x[:, 1]
    skips = [layer.skip for layer in uq.StackedGP(3, width=[1, 2], inducing=4).bind(x, y).stack]
    np.testing.assert_allclose(skips[0][:, 0].abs(), [0.5**0.5, 0.5**0.5, 0], atol=0.1)
    np.testing.assert_array_equal(skips[1], [[1, 0]])


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES | VARIANTS)
def test_every_head_fits_and_predicts_behind_a_stack(name):
    case = (CASES | VARIANTS)[name]
    model = uq.StackedGP(inducing=4, head=case.head)
    pred = uq.fit(model, X, case.y, method=uq.SVI(steps=3, draws=6), seed=0).predict(X[:5])
    table = pred.to_dataframe().select_dtypes("number")
    assert len(table) == 5 and np.isfinite(table.to_numpy()).all()
    if not case.lacks:
        assert np.isfinite(pred.log_prob(case.y[:5])).all()
        epistemic = pred.decompose()["epistemic_entropy" if pred.classes else "epistemic_var"]
        assert (epistemic > 0).all()


@pytest.mark.parametrize("slope", [0.0, 0.5])
def test_a_fit_that_has_gone_flat_fails_its_diagnosis_if_there_was_a_trend(slope):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 3))
    model = uq.GP(uq.kernels.SquaredExponential(variance=1e-5), inducing=5)
    fit = uq.fit(model, x, slope * x[:, 1] + rng.normal(size=200), method=uq.SVI(steps=200), seed=0)
    assert ("nearly flat" in str(fit.diagnose())) == (slope > 0)
