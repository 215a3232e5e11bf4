"""MCLMC and SGHMC: their dynamics, and what they do when a chain goes wrong."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats
from scipy.integrate import solve_ivp

import pyrouq as uq
from pyrouq.compiler import Density
from pyrouq.inference.mcmc.mclmc import update_velocity
from pyrouq.inference.mcmc.rotation import Rotation
from pyrouq.inference.mcmc.sampler import stuck_chains
from tests.oracles import assert_draws_match, line_posterior
from tests.program.test_posteriors import line


def test_the_turn_solves_its_differential_equation():
    u, force = np.array([0.6, 0.0, 0.8, 0.0]), np.array([-3.0, 1.0, 0.5, 2.0])

    def rates(_, state):
        along = state[:4] @ force
        return [*((force - along * state[:4]) / 3), along]

    wanted = solve_ivp(rates, (0, 0.7), [*u, 0], rtol=1e-11, atol=1e-12).y[:, -1]
    velocity, energy = update_velocity(*map(torch.tensor, (u, force, np.float64(0.7))))
    np.testing.assert_allclose([*velocity, energy], wanted, atol=1e-8)


def test_mclmc_recovers_from_steps_into_a_wall():
    def model():
        a = pyro.sample("a", dist.Normal(0.0, 1.0))
        pyro.factor("wall", 0 * (a + 1.5).sqrt())  # NaN below −1.5.

    fit = uq.fit(model, method="mclmc", seed=0)
    truth = stats.truncnorm(-1.5, np.inf)
    assert fit.draws.stats["undone"].sum() > 0
    assert fit.posterior["a"].min() > -1.5
    assert_draws_match(fit.posterior["a"], truth.mean(), truth.std())


def test_mclmc_on_many_badly_scaled_dimensions():
    scales = torch.logspace(-1, 1, 150, dtype=torch.float64)
    fit = uq.fit(
        lambda: pyro.sample("a", dist.Normal(0.0, scales).to_event(1)), method="mclmc", seed=0
    )
    ratios = fit.posterior["a"].std(("chain", "draw")).values / scales.numpy()
    assert abs(ratios.mean() - 1) < 0.02
    assert np.abs(ratios - 1).max() < 0.15


def test_a_chain_in_a_worthless_mode_is_restarted_and_reported(monkeypatch):
    def model():
        a = pyro.sample("a", dist.Normal(0.0, 100.0))
        pyro.factor("modes", torch.logaddexp(-(a**2) / 2, -((a - 60) ** 2) / 2 - 100))

    starts = torch.tensor([[0.1], [60.0], [-0.2], [0.3]], dtype=torch.float64)
    monkeypatch.setattr(Density, "start", lambda self, n: starts[:n].clone())
    fit = uq.fit(model, method="mclmc", seed=0)
    assert fit.info["restarted_chains"] == 1
    assert "restarted 1 of 4 chains (1)" in " ".join(fit.diagnose().problems)
    assert_draws_match(fit.posterior["a"], 0.0, 1.0)


def test_stuck_chains_are_told_from_sound_ones():
    log_prob = torch.randn(6, 50, generator=torch.Generator().manual_seed(0))
    step_size, undone = torch.ones(6, 50), torch.zeros(6, 50)
    assert not stuck_chains(log_prob, step_size, undone).any()
    log_prob[0] -= 50
    step_size[1], undone[2] = 1e-3, 0.9
    assert stuck_chains(log_prob, step_size, undone).tolist() == [True] * 3 + [False] * 3


@pytest.mark.parametrize("momentum", [0.95, 0.0])
def test_minibatch_samplers_find_a_conjugate_posterior(momentum):
    rng = np.random.default_rng(0)
    x = rng.normal(size=5000)
    y = 2 * x + 0.5 * rng.normal(size=5000)
    fit = uq.fit(line, x, y, method=uq.SGHMC(momentum=momentum), seed=0)
    mean, sd = line_posterior(x, y)
    assert fit.info["batch_size"] == 240
    assert abs(fit.posterior["slope"].mean() - mean) < 0.3 * sd
    assert 0.85 < fit.posterior["slope"].std() / sd < 1.5


def test_minibatch_noise_does_not_widen_a_precise_posterior():
    def model(x, y=None):
        slope = pyro.sample("slope", dist.Normal(0.0, 10.0))
        with pyro.plate("row", len(x)):
            pyro.sample("y", dist.Normal(slope * x, 0.01), obs=y)

    rng = np.random.default_rng(0)
    x = rng.normal(size=12_000)
    fit = uq.fit(model, x, 2 * x + 0.01 * rng.normal(size=12_000), method="sghmc", seed=0)
    assert 0.7 < fit.posterior["slope"].std() / (0.01 / np.linalg.norm(x)) < 1.3


def test_realigned_axes_make_a_layers_gradient_uncorrelated():
    rotation, generator = Rotation.of({"bias": (3,), "weight": (3, 4)}), torch.Generator()
    left, right = (torch.randn(n, n, generator=generator.manual_seed(n)) for n in (3, 4))
    matrices = left @ torch.randn(2000, 3, 4, generator=generator) @ right
    gradients = torch.cat([torch.zeros(2000, 3), matrices.flatten(1)], 1)
    axes = rotation.identity()
    rotation.realign(axes, torch.vmap(rotation.moments)(gradients).mean(0))
    turned = torch.vmap(lambda gradient: rotation.into(axes, gradient))(gradients)
    assert (torch.corrcoef(turned[:, 3:].T) - torch.eye(12)).abs().max() < 0.2
    assert torch.allclose(rotation.back(axes, turned[0]), gradients[0], atol=1e-4)
