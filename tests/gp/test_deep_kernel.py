import copy

import numpy as np
import pytest
import torch
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sk
from torch import nn

import pyrouq as uq
from pyrouq.core.isolation import isolated
from pyrouq.gp import kernels as k
from pyrouq.gp.hyperparameters import Space
from pyrouq.gp.inducing import Grid
from pyrouq.gp.modules import largest_singular_value
from tests.gp.closed_form import component, log_density, wavy


def small_net(inputs=3, features=2, seed=0):
    with isolated(seed):
        return nn.Sequential(nn.Linear(inputs, 16), nn.Tanh(), nn.Linear(16, features))


def test_the_exact_form_is_a_gp_on_the_nets_features():
    (x, y), net = wavy(inputs=3), small_net()
    kernel, head = k.Matern52(0.5, variance=1.0), uq.heads.Gaussian(noise_sd=0.2)
    bound = uq.DeepKernel(net, kernel=kernel, head=head, stochastic=False, standardize=False).bind(
        x, y
    )
    h, new = (copy.deepcopy(net).double()(torch.tensor(t)).detach() for t in (x, x[:5] + 1))
    peer = GaussianProcessRegressor(sk.Matern(0.5, nu=2.5), alpha=0.04, optimizer=None).fit(h, y)
    assert log_density(bound) == pytest.approx(peer.log_marginal_likelihood_value_, abs=1e-6)
    np.testing.assert_allclose(component(bound, x[:5] + 1).mean()[0], peer.predict(new), atol=1e-6)


@pytest.mark.parametrize("inputs", [1, 2])
def test_the_grid_converges_on_the_kernel_at_a_cubic_rate(inputs):
    lengths = [1.0, 1.7][:inputs]
    covariance = k.SquaredExponential(lengths, variance=2.0).bind("kernel", Space.plain(inputs))()
    x = torch.tensor(10 * wavy(30, inputs)[0] ** 3 / 27)
    wanted = (2.0 * sk.RBF(lengths))(3 * np.tanh(x.numpy() / 3))
    errors = []
    for points in (15, 51):
        basis, _ = Grid(points, inputs).basis("inducing", covariance)(x)
        errors.append(np.abs((basis @ basis.T).numpy() - wanted).max())
    assert errors[1] < errors[0] / 4**2.5 < 1e-3


@pytest.mark.parametrize("shape", [(30, 5), (4, 60), (8, 3, 3, 3), (1, 7)])
def test_the_spectral_bound_is_close_above_the_norm(shape):
    weight = torch.tensor(np.random.default_rng(0).normal(size=shape))
    norm = torch.linalg.matrix_norm(weight.flatten(1), 2)
    assert 1 - 1e-12 <= largest_singular_value(weight) / norm <= 8 ** (1 / 32)


def test_spectral_normalisation_bounds_how_far_the_net_stretches():
    (x, y), net = wavy(inputs=3), small_net()
    with torch.no_grad():
        net[0].weight *= 20
        net[2].weight *= 20

    def stretch(bound):
        with isolated(0):
            h = bound.sample_features()(bound.batch.x).detach()
        return (torch.pdist(h) / torch.pdist(bound.batch.x)).max()

    assert stretch(uq.DeepKernel(net, spectral_norm=1.5).bind(x, y)) <= 1.5**2
    assert stretch(uq.DeepKernel(net).bind(x, y)) > 10


def test_frozen_weights_are_no_sites_and_images_keep_their_shape():
    net = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(18, 2))
    net[0].requires_grad_(False)
    x = np.random.default_rng(0).normal(size=(20, 1, 5, 5))
    bound = uq.DeepKernel(net, inducing=4).bind(x, np.resize(["a", "b", "c"], 20))
    of_net = {name for name in bound.sites if name.startswith("net.")}
    assert of_net == {f"net.2.{p}_{part}" for p in ("weight", "bias") for part in ("raw", "scale")}
    assert component(bound, x[:6], bound.start()).probs().shape == (1, 6, 3)


def test_a_net_that_mixes_rows_is_refused():
    class Running(nn.Module):
        def forward(self, x):
            return x.cumsum(0)

    with pytest.raises(uq.UnsupportedError, match="depend on the other rows"):
        uq.DeepKernel(Running()).bind(*wavy())


@pytest.mark.parametrize("form", [np.asarray, list, torch.tensor, lambda x: x.astype(int)])
def test_one_number_for_each_row_is_a_column(form):
    x, y = np.arange(20.0), wavy(20)[1]
    flat, column = (uq.DeepKernel(small_net(1)).bind(given, y) for given in (form(x), x[:, None]))
    draw = column.start()
    wanted = component(column, x[:3, None], draw).mean()
    np.testing.assert_allclose(component(flat, form(x[:3]), draw).mean(), wanted)


def test_codes_reach_an_embedding_as_they_are():
    bound = uq.DeepKernel(nn.Embedding(4, 2)).bind(np.arange(20) % 4, wavy(20)[1])
    assert bound.batch.x.tolist() == [0, 1, 2, 3] * 5


def one_direction(rows):
    """Eight inputs that matter only through their sum; y with noise of sd 0.1; and y without."""
    rng = np.random.default_rng(1)
    x = rng.normal(size=(rows, 8))
    truth = np.sin(2 * x.sum(1) / 8**0.5)
    return x, truth + 0.1 * rng.normal(size=rows), truth


@pytest.mark.slow
@pytest.mark.parametrize("form", [{}, {"inducing": 12}, {"grid": 16}], ids=str)
def test_with_nearly_as_many_weights_as_rows_it_learns_and_is_calibrated(form):
    (x, y, truth), net = one_direction(1200), small_net(8, 1)
    before = copy.deepcopy(net.state_dict())
    model = uq.DeepKernel(net, spectral_norm=2.0, **form)
    assert model.bind(x, y).kind.preferred_method == "svi"
    fit = uq.fit(model, x[:200], y[:200], method=uq.SVI(steps=900, draws=50), seed=0)
    pred = fit.predict(x[200:])
    assert np.sqrt(np.mean((pred.mean.values - truth[200:]) ** 2)) < 0.2
    assert 0.85 < uq.score(pred, y[200:], metrics=["coverage_90"])["coverage_90"] < 0.99
    assert all(torch.equal(value, before[name]) for name, value in net.state_dict().items())


def test_too_many_weights_are_pointed_out():
    (x, y, _), net = one_direction(15), small_net(8, 1)
    with pytest.warns(uq.UQWarning, match="161 trainable weights for 15 rows.*stochastic=False"):
        uq.DeepKernel(net, stochastic=False).bind(x, y)
    with pytest.warns(uq.UQWarning, match="may call everything noise"):
        uq.DeepKernel(net, inducing=4).bind(x, y)
    with pytest.warns(uq.UQWarning, match="As point estimates.*method='svi'"):
        uq.fit(uq.DeepKernel(net), x, y, method=uq.MAP(steps=3), seed=0)


def test_point_estimates_of_few_weights_are_calibrated():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1000, 3))
    y = np.sin(x.sum(1)) + 0.1 * rng.normal(size=1000)
    net = torch.nn.Linear(3, 1, bias=False)
    net.weight.data = torch.tensor([[1.0, 0.3, 0.0]])
    model = uq.DeepKernel(net, stochastic=False)
    pred = uq.fit(model, x[:100], y[:100], method=uq.MAP(starts=1), seed=0).predict(x[100:])
    # The noise sd from 100 rows has an error of 7%, which moves the coverage by 0.025.
    assert uq.score(pred, y[100:], metrics=["coverage_90"])["coverage_90"] == pytest.approx(
        0.9, abs=0.075
    )
