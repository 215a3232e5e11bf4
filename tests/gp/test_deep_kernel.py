import copy

import numpy as np
import pytest
import torch
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sk
from torch import nn

import pyrouq as uq
from pyrouq.gp import kernels as k
from pyrouq.gp.hyperparameters import Space
from pyrouq.gp.modules import largest_singular_value
from pyrouq.gp.support import Grid
from pyrouq.runtime.isolation import isolated
from tests.gp.closed_form import component, log_density, wavy


def small_net(inputs=3, features=2, seed=0):
    with isolated(seed):
        return nn.Sequential(nn.Linear(inputs, 16), nn.Tanh(), nn.Linear(16, features))


def test_the_exact_form_is_a_gp_on_the_nets_features():
    (x, y), net = wavy(inputs=3), small_net()
    kernel, head = k.Matern52(0.5, variance=1.0), uq.heads.Gaussian(noise_sd=0.2)
    bound = uq.DeepKernel(net, kernel=kernel, head=head, standardize=False).bind(x, y)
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
        with isolated():
            h = bound.sample_features()(bound.batch.x).detach()
        return (torch.pdist(h) / torch.pdist(bound.batch.x)).max()

    assert stretch(uq.DeepKernel(net, spectral_norm=1.5).bind(x, y)) <= 1.5**2
    assert stretch(uq.DeepKernel(net).bind(x, y)) > 10


def test_frozen_weights_are_no_sites_and_images_keep_their_shape():
    net = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(18, 2))
    net[0].requires_grad_(False)
    x = np.random.default_rng(0).normal(size=(20, 1, 5, 5))
    bound = uq.DeepKernel(net, inducing=4).bind(x, np.resize(["a", "b", "c"], 20))
    assert set(bound.points.initial()) == {"net.2.weight", "net.2.bias", "inducing_points"}
    assert component(bound, x[:6], bound.start()).probs().shape == (1, 6, 3)


def test_a_net_that_mixes_rows_is_refused():
    class Running(nn.Module):
        def forward(self, x):
            return x.cumsum(0)

    with pytest.raises(uq.UnsupportedError, match="depend on the other rows"):
        uq.DeepKernel(Running()).bind(*wavy())
