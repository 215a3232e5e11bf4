"""The samplers against posteriordb's reference posteriors."""

import pytest

import pyrouq as uq
from benchmarks import references
from pyrouq.compiler import native

# As in the reference run, the latent GP needs small steps, and mixes slowly with them.
SETTINGS = {"gp_poisson": uq.NUTS(draws=4000, target_accept=0.99)}

LONG = ("hidden_markov", "lotka_volterra")


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n in LONG)) for n in references.POSTERIORS]
)
def test_nuts_matches_the_reference(name, data_dir):
    model, x, y, reference = references.load(name, data_dir)
    method, init = SETTINGS.get(name, "nuts"), references.INIT.get(name)
    fit = uq.fit(model, x, y, method=method, init=init, seed=0)
    assert fit.info["backend"] == "native" or native.find_compiler() is None
    found = references.compare(fit.posterior, reference)
    assert (found["error_in_mcse"].abs() < 4).all(), found
    assert ((found["sd_ratio"] - 1).abs() < 0.1).all(), found
    assert (found["ess_bulk"] >= 1000).all(), found
    assert (found["r_hat"] < 1.01).all(), found


@pytest.mark.parametrize("name", references.QUICK)
def test_the_bias_of_mclmc_is_small(name, data_dir):
    model, x, y, reference = references.load(name, data_dir)
    found = references.compare(uq.fit(model, x, y, method="mclmc", seed=0).posterior, reference)
    assert (found["error_in_sds"].abs() < 0.15).all(), found
    assert ((found["sd_ratio"] - 1).abs() < 0.1).all(), found
