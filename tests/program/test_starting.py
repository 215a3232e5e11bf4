"""``init=``, `Fit.extend`, and the runs that follow divergences."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import pyrouq as uq
from pyrouq.compiler import Density
from pyrouq.core.isolation import isolated, validation
from pyrouq.fitting import bind
from pyrouq.inference.mcmc import nuts
from pyrouq.program.noncentred import non_centred
from pyrouq.program.reformulated import recovered, starting_values
from tests.oracles import assert_draws_match


def two_modes():
    a = pyro.sample("a", dist.Normal(0.0, 10.0))
    pyro.sample("scale", dist.HalfNormal(1.0))
    pyro.sample("y", dist.Normal(a**2, 0.1), obs=torch.tensor(25.0))


@pytest.mark.parametrize("side", [-5, 5])
def test_a_fit_starts_from_values_or_from_another_fit(side):
    first = uq.fit(two_modes, method=uq.MAP(starts=1), init={"a": side / 2}, seed=0)
    assert first.posterior["a"].item() == pytest.approx(side, abs=0.01)
    second = uq.fit(two_modes, method=uq.NUTS(4, 50, 50), init=first, seed=0)
    np.testing.assert_allclose(second.posterior["a"], side, atol=0.1)


@pytest.mark.parametrize(
    ("init", "message"),
    [
        ({"b": 1.0}, "not among the latent sites: 'a', 'scale'"),
        ({"a": [1.0, 2.0]}, r"shape \(2,\)"),
        ({"scale": -1.0}, "not inside its support"),
        ([1.0], "give a dict"),
    ],
)
def test_bad_starts_are_refused(init, message):
    with pytest.raises(uq.InputError, match=message):
        uq.fit(two_modes, init=init)


def test_each_chain_goes_on_from_where_it_was():
    fit = uq.fit(two_modes, method=uq.NUTS(6, 50, 100), seed=0)
    longer, before = fit.extend(600), fit.posterior["a"].values
    after = longer.posterior["a"].values
    assert after.shape == longer.draws.stats["diverging"].shape == (6, 650)
    assert (after[:, :50] == before).all() and fit.posterior["a"].shape == (6, 50)
    assert np.ptp(before) > 9 and (np.sign(after) == np.sign(before[:, :1])).all()
    assert_draws_match(longer.posterior["scale"], stats.halfnorm.mean(), stats.halfnorm.std())
    with pytest.raises(uq.UnsupportedError, match="has none"):
        uq.fit(two_modes, method=uq.MAP(2), seed=0).extend(5)


@pytest.mark.parametrize(
    "family",
    [
        lambda s: dist.Normal(1.0, s).expand([2]).to_event(1),
        lambda s: dist.StudentT(4.0, 1.0, s),
        lambda s: dist.LogNormal(1.0, s),
        lambda s: dist.HalfCauchy(s),
        lambda s: dist.MultivariateNormal(torch.ones(2), scale_tril=s * torch.ones(2, 2).tril()),
    ],
)
def test_the_non_centred_form_has_the_same_density_but_for_its_jacobian(family):
    def model():
        theta = pyro.sample("theta", family(pyro.sample("tau", dist.HalfNormal(1.0))))
        pyro.factor("data", theta.sum().sin())

    bound = bind(model, None, None)
    with isolated(0, torch.float64), validation(False):
        form, centred = non_centred(bound), Density(bound)
        z = centred.start(1)[0]
        values = centred.draw(z)
        standard = starting_values(form, values)
        back = recovered(form, {k: v[None] for k, v in standard.items()}, {})
        density = Density(form)
        gap = density.log_prob(density.unconstrain(standard)) - centred.log_prob(z)
    torch.testing.assert_close(back["theta"][0], values["theta"])
    # On the log scale a half-Cauchy's scale is a shift.
    stretched = 0 if isinstance(family(1.0), dist.HalfCauchy) else values["theta"].numel()
    assert gap.item() == pytest.approx(stretched * values["tau"].log().item(), abs=1e-9)


@pytest.mark.slow
def test_a_funnel_is_sampled_non_centred_under_its_own_names():
    def funnel():
        v = pyro.sample("v", dist.Normal(0.0, 3.0))
        with pyro.plate("unit", 5):
            pyro.sample("theta", dist.Normal(0.0, (v / 2).exp()))

    as_written = uq.fit(funnel, method=uq.NUTS(reparam=False), seed=0)
    assert as_written.draws.stats["diverging"].any() and "non_centred" not in as_written.info
    fit = uq.fit(funnel, seed=0).extend(200)
    assert fit.diagnose().ok and "'theta' non-centred" in " ".join(fit.info["notices"])
    assert_draws_match(fit.posterior["v"], 0, 3)
    assert_draws_match((fit.posterior["theta"] / np.exp(fit.posterior["v"] / 2))[..., 0], 0, 1)


@pytest.mark.slow
@pytest.mark.skipif("PYROUQ_DATA" not in os.environ, reason="needs PYROUQ_DATA")
def test_a_local_level_on_the_nile_learns_its_correlations():
    """NumPyro, at the same target_accept, diverges in 1.7% of its draws."""

    def model(time, y=None):
        start = pyro.sample("start", dist.Normal(1100.0, 300.0))
        drift = pyro.sample("drift", dist.HalfNormal(100.0))
        noise = pyro.sample("noise", dist.HalfNormal(200.0))
        with pyro.plate("time", len(time)):
            steps = pyro.sample("steps", dist.Normal(0.0, 1.0))
            pyro.sample("y", dist.Normal(start + drift * steps.cumsum(-1), noise), obs=y)

    nile = pd.read_csv(Path(os.environ["PYROUQ_DATA"]) / "applied" / "nile.csv")
    fit = uq.fit(model, nile["time"], nile["value"].astype(float), seed=0)
    assert fit.info["dense"] and fit.draws.stats["diverging"].mean() < 0.017


@pytest.mark.parametrize("correlation", [0.0, 0.99])
def test_a_tiny_model_learns_correlations_only_where_it_has_some(correlation, monkeypatch):
    def model():
        a = pyro.sample("a", dist.Normal(0.0, 1.0))
        pyro.sample("b", dist.Normal(30 * correlation * a, 30 * (1 - correlation**2) ** 0.5))

    def chain(*args, dense, **options):
        asked.append(dense)
        return nutpie_chain(*args, dense=dense, **options)

    asked, nutpie_chain = [], nuts.nutpie_chain
    monkeypatch.setattr(nuts, "nutpie_chain", chain)
    fit = uq.fit(model, method="nuts", compile=True, seed=0)
    if fit.info["backend"] != "native":
        pytest.skip("needs a C++ compiler")
    assert asked[-4:] == [correlation > 0] * 4
    assert fit.posterior["b"].std() == pytest.approx(30, rel=0.08)
