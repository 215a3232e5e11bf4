import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sk

import pyrouq as uq
from pyrouq.gp import kernels as k
from tests.gp.closed_form import component, log_density, wavy

NOISE = uq.heads.Gaussian(noise_sd=0.2)
PAIRS = {
    "squared exponential": (
        3,
        k.SquaredExponential([0.8, 2.0, 3.0], variance=1.5),
        1.5 * sk.RBF([0.8, 2.0, 3.0]),
    ),
    "matern 1/2": (3, k.Matern12(1.3, variance=2.0), 2.0 * sk.Matern(1.3, nu=0.5)),
    "matern 3/2": (3, k.Matern32(1.3, variance=2.0), 2.0 * sk.Matern(1.3, nu=1.5)),
    "matern 5/2": (2, k.Matern52([1.3, 2], variance=2.0), 2.0 * sk.Matern([1.3, 2], nu=2.5)),
    "rational quadratic": (
        3,
        k.RationalQuadratic(1.1, 0.7, variance=0.5),
        0.5 * sk.RationalQuadratic(1.1, 0.7),
    ),
    "periodic": (1, k.Periodic(2.5, 0.9, variance=0.5), 0.5 * sk.ExpSineSquared(0.9, 2.5)),
    "constant + linear": (2, k.Constant(variance=4.0) + k.Linear(variance=1.0), sk.DotProduct(2)),
    "sum of products, with white": (
        1,
        (k.Matern32(2.0, variance=1.0) + k.White(variance=0.1))
        * (k.Periodic(2.0, 1.0, variance=2.0) + k.White(variance=0.3))
        + k.Constant(variance=0.3),
        (sk.Matern(2.0, nu=1.5) + sk.WhiteKernel(0.1))
        * (2.0 * sk.ExpSineSquared(1.0, 2.0) + sk.WhiteKernel(0.3))
        + sk.ConstantKernel(0.3),
    ),
}


def fixed(**settings):
    return uq.GP(k.SquaredExponential(1.0, variance=1.0), head=NOISE, **settings)


@pytest.mark.parametrize("name", PAIRS)
def test_mean_variance_and_marginal_likelihood_match_scikit_learn(name):
    inputs, ours, theirs = PAIRS[name]
    (x, y), new = wavy(inputs=inputs), 1.5 * wavy(15, inputs, seed=1)[0]
    bound = uq.GP(ours, head=NOISE, standardize=False).bind(x, y)
    peer = GaussianProcessRegressor(theirs, alpha=0.04, optimizer=None).fit(x, y)
    mean, sd = peer.predict(new, return_std=True)
    found = component(bound, new)
    total = found.epistemic_var() + found.aleatoric_var()
    np.testing.assert_allclose(found.mean()[0], mean, atol=1e-6, rtol=0)
    np.testing.assert_allclose(total[0], sd**2 + 0.04, atol=1e-6, rtol=0)
    assert log_density(bound) == pytest.approx(peer.log_marginal_likelihood_value_, abs=1e-6)


def test_lengths_are_in_the_units_of_x_when_it_is_standardised():
    x, y = wavy()
    x, y, new = 2000 + 30 * x, 400 + 50 * y, 2000 + 40 * x[:9]
    kernel = k.Matern52(40.0, variance=1.0) * k.Periodic(75.0, 2.0, variance=1.0)
    found = component(uq.GP(kernel, head=uq.heads.Gaussian(noise_sd=5.0)).bind(x, y), new)
    theirs = sk.Matern(40.0, nu=2.5) * sk.ExpSineSquared(2.0, 75.0)
    peer = GaussianProcessRegressor(theirs, alpha=25 / y.var(), optimizer=None, normalize_y=True)
    mean, sd = peer.fit(x, y).predict(new, return_std=True)
    np.testing.assert_allclose(found.mean()[0], mean, atol=1e-6, rtol=0)
    np.testing.assert_allclose(found.epistemic_var()[0], sd**2, atol=1e-6, rtol=0)
    np.testing.assert_allclose(found.aleatoric_var()[0], 25)


def test_white_variance_is_aleatoric():
    x, y = wavy()
    kernel = k.SquaredExponential(1.0, variance=1.0) + k.White(variance=0.5)
    found = component(uq.GP(kernel, head=NOISE, standardize=False).bind(x, y), [[100.0]])
    assert float(found.aleatoric_var()) == pytest.approx(0.54)
    assert float(found.epistemic_var()) == pytest.approx(1.0)


def test_log_likelihood_is_leave_one_out_in_the_targets_units():
    x, y = wavy(12)
    y = 10 + 3 * y
    bound = fixed().bind(x, y)
    found = bound.log_likelihood(bound.outputs, {"_": torch.zeros(1)}, bound.batch)[0]
    for i in range(len(y)):
        peer = GaussianProcessRegressor(y.var() * sk.RBF(1.0), alpha=0.04, optimizer=None)
        peer.fit(np.delete(x, i, 0), np.delete(y, i) - y.mean())
        mean, sd = peer.predict(x[i : i + 1], return_std=True)
        wanted = stats.norm(y.mean() + mean[0], np.hypot(sd[0], 0.2)).logpdf(y[i])
        assert float(found[i]) == pytest.approx(wanted, abs=1e-6)
    on_model_scale = float(found.sum()) + len(y) * np.log(y.std())
    assert log_density(fixed(objective="loo").bind(x, y)) == pytest.approx(on_model_scale)


def test_a_weight_is_a_count_of_repeats():
    x, y = wavy(10)
    counts = np.array([2, 0, 1, 3, 1, 1, 1, 1, 1, 1])
    weighted = fixed(standardize=False).bind(x, y, weights=counts)
    repeated = fixed(standardize=False).bind(x.repeat(counts, 0), y.repeat(counts))
    assert log_density(weighted) == pytest.approx(log_density(repeated), abs=1e-6)
    np.testing.assert_allclose(
        component(weighted, x).mean(), component(repeated, x).mean(), atol=1e-6
    )


def test_measurement_error_and_offset():
    x, y = wavy(15)
    y_sd, offset = np.linspace(0.1, 1, 15), np.linspace(-5, 5, 15)
    bound = fixed(standardize=False).bind(x, y + offset, y_sd=y_sd, offset=offset)
    peer = GaussianProcessRegressor(sk.RBF(1.0), alpha=0.04 + y_sd**2, optimizer=None).fit(x, y)
    found = component(bound, x, offset=np.ones(15)).mean()[0]
    np.testing.assert_allclose(found, peer.predict(x) + 1, atol=1e-6)


def test_several_targets_are_independent_gps():
    x, y = wavy(15)
    both = fixed(standardize=False).bind(x, np.stack([y, y**2], 1))
    each = [fixed(standardize=False).bind(x, column) for column in (y, y**2)]
    assert log_density(both) == pytest.approx(sum(map(log_density, each)))
    np.testing.assert_allclose(component(both, x).mean()[..., 1], component(each[1], x).mean())


class Cube(torch.nn.Module):
    def forward(self, x):
        return x[:, 0] ** 3


@pytest.mark.parametrize(
    ("mean", "truth"),
    [
        (uq.means.Zero(), 0.0),
        (uq.means.Constant(3.0), 3.0),
        (uq.means.Linear([1.0, 2.0], 5.0), 5 + 20 + 2 * 30),
        (uq.means.Polynomial(2, [1, 2, 3, 4, 5], 6), 6 + 20 + 60 + 3 * 400 + 4 * 600 + 5 * 900),
        (Cube(), 8000.0),
    ],
)
def test_far_from_the_data_the_prediction_is_the_mean_function(mean, truth):
    bound = fixed(mean=mean, standardize=False).bind(*wavy(inputs=2))
    assert float(component(bound, [[20.0, 30.0]]).mean()) == pytest.approx(truth)


def test_a_kernel_sees_only_its_columns():
    x, y = wavy(inputs=2)
    table = pd.DataFrame(x, columns=["a", "b"])
    part = uq.GP(k.Matern32(1.0, variance=1.0, columns=["b"]), head=NOISE).bind(table, y)
    alone = uq.GP(k.Matern32(1.0, variance=1.0), head=NOISE).bind(table[["b"]], y)
    assert log_density(part) == pytest.approx(log_density(alone))


def test_priors_become_sites_and_numbers_do_not():
    kernel = k.Matern32(dist.Gamma(2.0, 1.0), variance=1.0) + k.RationalQuadratic(alpha=1.0)
    bound = uq.GP(kernel, mean=uq.means.Linear(), head=NOISE).bind(*wavy(inputs=3))
    assert {value.dtype for value in bound.start().values()} == {torch.float64}
    assert {name: site.shape for name, site in bound.sites.items()} == {
        "kernel.0.lengthscale": (),
        "kernel.1.variance": (),
        "kernel.1.lengthscale": (3,),
        "mean.weight": (3,),
        "mean.intercept": (1,),
    }


def test_as_a_pyro_callable_it_observes_the_marginal_likelihood():
    x, y = wavy()
    trace = pyro.poutine.trace(fixed(standardize=False)).get_trace(x, y)
    peer = GaussianProcessRegressor(sk.RBF(1.0), alpha=0.04, optimizer=None).fit(x, y)
    assert float(trace.log_prob_sum()) == pytest.approx(peer.log_marginal_likelihood_value_)


@pytest.mark.parametrize("inducing", [None, 10, 200])
@pytest.mark.parametrize("standardize", [True, False])
@pytest.mark.parametrize("kernel", [k.SquaredExponential, k.Matern12, k.Matern52, k.Periodic])
def test_duplicates_offsets_and_a_constant_column(kernel, standardize, inducing):
    x, y = wavy(30, inputs=2, noise=0)
    x = np.tile(np.column_stack([x + np.array([2000, 1.7e9]), np.full(30, 7.0)]), (3, 1))
    head = uq.heads.Gaussian(noise_sd=1e-9)
    model = uq.GP(kernel(), head=head, inducing=inducing, standardize=standardize)
    bound = model.bind(x, np.tile(y, 3))
    torch.manual_seed(0)
    draw = bound.near_prior_medians(0.0)
    found = component(bound, np.concatenate([x, x + 0.5]), draw)
    assert found.mean().isfinite().all() and np.isfinite(log_density(bound, draw))
    assert ((found.epistemic_var() >= 0) & (found.epistemic_var() < 1.1 * y.var() + 1)).all()


def test_too_many_rows_are_refused_at_once():
    x, y = wavy(30_000)
    with pytest.raises(uq.UnsupportedError, match=r"30,000 rows needs about 115 GB.*inducing="):
        uq.GP().bind(x, y)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: k.Matern32(-1.0), "lengthscale takes positive"),
        (lambda: k.Matern32(dist.Normal(0.0, 1.0)), "lengthscale takes positive"),
        (lambda: k.Periodic(period="year"), "period takes positive"),
        (lambda: 2 * k.Matern32(), "variance="),
        (lambda: uq.GP(k.Matern32), "one of uq.kernels"),
        (lambda: uq.GP(mean=0.0), "one of uq.means"),
        (lambda: uq.GP(inducing=0), "inducing is 0"),
        (lambda: uq.GP(inducing=2.5), "inducing is 2.5"),
        (lambda: uq.GP(inducing=5, objective="loo"), "exact GP"),
        (lambda: uq.GP(k.Matern32([1.0, 2.0, 3.0])), r"kernel.lengthscale has shape \(3,\)"),
        (lambda: uq.GP(k.Matern32(columns=["age"])), "'age', which is not an input"),
        (lambda: uq.GP(head=uq.heads.Heteroscedastic()), "inducing=100"),
        (lambda: uq.GP(inducing=np.zeros((4, 5))), "inducing has shape"),
        (lambda: uq.GP(mean=torch.nn.Linear(2, 3)), "mean returns 3 values"),
        (lambda: uq.GP(mean=torch.nn.Linear(5, 1)), "mean cannot take"),
        (lambda: uq.StackedGP(0), "layers"),
        (lambda: uq.StackedGP(3, width=[2]), "width has 1 entries"),
        (lambda: uq.StackedGP(width=0), "whole numbers"),
        (lambda: uq.DeepKernel(torch.nn.Linear(2, 9), grid=8), "9 features"),
        (lambda: uq.DeepKernel(torch.nn.Linear(3, 1)), "net cannot take"),
        (lambda: uq.DeepKernel(torch.nn.Linear(2, 1), grid=8, inducing=8), "not both"),
        (lambda: uq.DeepKernel(torch.nn.Linear(2, 1), grid=8, kernel=k.Linear()), "use inducing="),
    ],
)
def test_bad_settings_name_their_cure(make, message):
    with pytest.raises(uq.InputError, match=message):
        make().bind(*wavy(inputs=2))


def test_a_column_of_categories_stands_for_all_its_levels():
    table = pd.DataFrame({"dose": np.arange(9.0), "site": list("abc") * 3})
    bound = uq.GP(k.Matern32(columns="site")).bind(table, table["dose"])
    assert bound.sites["kernel.lengthscale"].shape == (3,)
    with pytest.raises(uq.InputError, match=r"shape \(4,\), for .*'site=c'\.$"):
        uq.GP(k.Matern32([1.0, 2.0])).bind(table, table["dose"])
