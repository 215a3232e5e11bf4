"""The diagnosis passes a sound fit, and catches each planted fault."""

from dataclasses import replace

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

import pyrouq as uq
from pyrouq.errors import DiagnosisWarning
from pyrouq.fitting.arviz_compat import arviz
from tests.program.test_posteriors import line, line_data


def test_a_sound_fit_has_no_problem():
    diagnosis = uq.fit(line, *line_data(), seed=0).diagnose()
    assert diagnosis.ok
    assert diagnosis.table["largest R-hat"] < 1.01
    assert "no problem found" in str(diagnosis)


def test_chains_in_different_modes_are_caught_and_warned_of():
    def model():
        a = pyro.sample("a", dist.Normal(0.0, 3.0))
        pyro.sample("y", dist.Normal(a**2, 0.05), obs=torch.tensor(1.0))

    with pytest.warns(DiagnosisWarning, match="disagree on 'a'"):
        assert not uq.fit(model, method=uq.NUTS(8, 100, 100), seed=0).diagnose().ok


def test_divergences_are_a_problem_of_their_own():
    def funnel():
        scale = pyro.sample("scale", dist.LogNormal(0.0, 3.0))
        pyro.sample("z", dist.Normal(0.0, scale).expand([5]).to_event(1))

    diagnosis = uq.fit(
        funnel, method=uq.NUTS(4, 300, 100, target_accept=0.6, reparam=False), seed=0
    ).diagnose()
    assert diagnosis.table["divergences"] > 0
    assert sum("diverged" in problem for problem in diagnosis.problems) == 1


@pytest.mark.parametrize("method", ["svi", "laplace", "map"])
def test_r_hat_is_never_offered_for_what_is_no_chain(method):
    diagnosis = uq.fit(line, *line_data(), method=method, seed=0).diagnose()
    assert not any("R-hat" in name or "ESS" in name for name in diagnosis.table)
    assert diagnosis.notes


def test_a_net_is_judged_by_its_predictions():
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, 100)
    model = uq.BNN(hidden=(3,), head=uq.heads.Gaussian())
    fit = uq.fit(
        model,
        x,
        np.tanh(2 * x) + 0.1 * rng.normal(size=100),
        method=uq.NUTS(max_tree_depth=7, target_accept=0.95),  # Or a chain may stick.
        seed=0,
    )
    assert arviz().rhat(fit.posterior)["0.weight"].max() > 1.2
    assert fit.diagnose().table["median R-hat of predictions"] < 1.05
    assert not any("R-hat" in problem for problem in fit.diagnose().problems)

    draws = fit.draws.samples
    apart = draws | {"2.bias": draws["2.bias"] + torch.arange(4.0)[:, None, None]}
    broken = replace(fit, draws=replace(fit.draws, samples=apart))
    assert any("effective draws" in problem for problem in broken.diagnose().problems)


def test_a_density_with_no_mode_is_caught():
    def centred():
        tau = pyro.sample("tau", dist.HalfNormal(1.0))
        theta = pyro.sample("theta", dist.Normal(0.0, tau).expand([4]).to_event(1))
        pyro.sample("y", dist.Normal(theta, 5.0).to_event(1), obs=torch.ones(4))

    assert "'tau'" in " ".join(uq.fit(centred, method="map", seed=0).diagnose().problems)


def test_a_net_trained_to_its_mode_on_few_rows_is_not_passed():
    fit = uq.fit(uq.BNN(), *line_data(), method=uq.MAP(steps=5), seed=0)
    assert "338 weights" in " ".join(fit.diagnose().problems)


def test_a_huge_r_hat_prints_in_a_few_digits():
    assert "1e+300" in repr(uq.fitting.Diagnosis(table={"largest R-hat": 1e300}))
