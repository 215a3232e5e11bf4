"""A chain in a mode with no mass is run again, and one in a mode with some is not."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import pyrouq as uq
from pyrouq.inference.mcmc.minor_modes import in_minor_mode


def two_modes(log_odds):
    def model():
        a = pyro.sample("a", dist.Normal(0.0, 10.0))
        far, near = (dist.Normal(at, 0.02).log_prob(a) for at in (-1.0, 1.0))
        pyro.factor("modes", torch.logaddexp(far + log_odds, near))

    return model


@pytest.mark.parametrize("log_odds", [-30.0, -1.0])
def test_only_a_mode_with_no_mass_is_left(log_odds):
    method = uq.NUTS(chains=8, draws=300, warmup=200)
    fit = uq.fit(two_modes(log_odds), method=method, seed=0)
    a, restarted = fit.posterior["a"].values, "ran them again" in " ".join(fit.info["notices"])
    if log_odds < -10:
        assert restarted and (a.mean(), a.std()) == pytest.approx((1, 0.02), abs=0.003)
    else:
        assert not restarted and a.min() < 0 < a.max() and not fit.diagnose().ok


def test_a_low_but_wide_mode_has_its_mass():
    sd = np.array([1.0, 100.0])[:, None, None]
    z = sd * np.random.default_rng(0).normal(size=(2, 500, 10))
    log_prob = stats.norm.logpdf(z, 0, sd).sum(-1)
    assert not in_minor_mode(z, log_prob, np.negative).any()
    assert in_minor_mode(z, log_prob - [[0], [15]], np.negative).tolist() == [False, True]


def test_a_thin_curved_mode_is_no_heavier_than_a_round_one():
    a, e, round_ = np.split(np.random.default_rng(0).normal(size=(1000, 12)), [3, 6], 1)
    z = np.stack([np.hstack([a, a**2 + 0.02 * e]), round_ + 30])
    thin = stats.norm.logpdf(a) + stats.norm.logpdf(0.02 * e, 0, 0.02)
    log_prob = np.stack([thin.sum(1), stats.norm.logpdf(round_).sum(1)])
    slopes = np.hstack([2 * a * e / 0.02 - a, -e / 0.02])
    assert not in_minor_mode(z, log_prob, lambda _: slopes).any()
