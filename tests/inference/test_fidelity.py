"""The diagnosis judges the approximation, and the full check compares it with the sampler."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoDelta

import pyrouq as uq
from pyrouq.fitting.arviz_compat import smoothed_weights
from pyrouq.fitting.fidelity import pareto_smoothed
from tests.inference.conjugate import DESIGN, MEANFIELD_SD, SD, Y, written


def test_smoothed_weights_and_k_are_arviz_s():
    log_ratios = 0.35 * np.random.default_rng(0).normal(size=2000) ** 2
    weights, k = pareto_smoothed(torch.tensor(log_ratios))
    wanted, wanted_k = smoothed_weights(-log_ratios[None])
    assert k == pytest.approx(float(wanted_k[0]), abs=0.01)
    np.testing.assert_allclose(weights, np.exp(wanted[0]) / np.exp(wanted[0]).sum(), rtol=0.03)


def test_an_exact_approximation_passes_and_carries_no_caveat():
    fit = uq.fit(written, DESIGN, Y, method="laplace", seed=0)
    assert fit.diagnose().ok and fit.diagnose().table["Pareto k"] < 0.5
    assert "caveat" not in fit.predict(DESIGN).decompose().attrs


def test_a_gaussian_on_a_curved_posterior_is_flagged():
    def banana():
        pyro.sample("b", dist.Normal(pyro.sample("a", dist.Normal(0.0, 1.0)) ** 2, 0.3))

    with pytest.warns(uq.DiagnosisWarning, match="far from the posterior.*'nuts'"):
        uq.fit(banana, method="laplace", seed=0)


@pytest.mark.parametrize(("prior_sd", "ok"), [(0.1, False), (10.0, True)])
def test_bootstrap_members_that_lack_the_priors_spread_are_flagged(prior_sd, ok):
    def model(x, y=None):
        level = pyro.sample("level", dist.Normal(0.0, prior_sd))
        with pyro.plate("row", len(x)):
            pyro.sample("y", dist.Normal(level, 1.0), obs=y)

    fit = uq.fit(model, np.zeros(20), np.tile([-1.0, 1.0], 10), method="ensemble", seed=0)
    ratio = fit.posterior["level"].std().item() * (20 + prior_sd**-2) ** 0.5
    assert (ratio > 0.6) == fit.diagnose().ok == ok


def test_a_guide_with_no_spread_is_flagged():
    fit = uq.fit(written, DESIGN, Y, method=uq.SVI(AutoDelta, steps=24), seed=0)
    assert any("no spread" in problem for problem in fit.diagnose().problems)


def test_mean_field_on_correlated_weights_fails_both_checks(tmp_path):
    fit = uq.fit(written, DESIGN, Y, method=uq.SVI(steps=4000), seed=0)
    fit.save(tmp_path / "fit.nc")
    loaded = uq.load(tmp_path / "fit.nc", model=written)
    assert "Do not trust" in loaded.predict(DESIGN).decompose().attrs["caveat"]
    check = uq.checks.sampler_agreement(fit)
    assert not check.ok
    np.testing.assert_allclose(check.table.spread, MEANFIELD_SD / SD, rtol=0.2)


def test_a_fit_too_short_to_pay_for_chains_says_that_it_is_not_checked():
    x = np.linspace(-2, 2, 40)
    fit = uq.fit(uq.BNN(hidden=[4]), x, np.sin(x), method=uq.Ensemble(2, steps=5), seed=0)
    assert fit.diagnose().table["approximation"] == "not checked"
    assert any("sampler_agreement" in note for note in fit.diagnose().notes)
