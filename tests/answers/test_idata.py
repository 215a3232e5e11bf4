"""ArviZ's own functions on `fit.idata`, with no further argument, under either major version."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import pyrouq as uq
from pyrouq.fitting.arviz_compat import arviz, smoothed_weights

az = arviz()
OLD = az.__version__.startswith("0.")


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"dose": rng.uniform(0, 10, 60), "arm": rng.choice(list("abc"), 60)})
    y = (5 * x.dose + rng.normal(size=60)).rename("response")
    model, path = uq.BNN(hidden=[], head=uq.heads.Gaussian()), tmp_path_factory.mktemp("f") / "f.nc"
    uq.fit(model, x, y, method=uq.Laplace(draws=200), seed=0).save(path)
    return uq.load(path)


@pytest.mark.filterwarnings("ignore:LOO is unreliable", "ignore:Estimated shape")
def test_summary_and_loo_are_pyrouqs_own(loaded):
    idata, ours = loaded.idata, loaded.summary()
    assert list(idata.observed_data.data_vars) == ["response"]
    theirs = az.summary(idata, round_to="none")
    assert list(theirs.index) == ["Intercept", "dose", "arm[b]", "arm[c]", "noise_sd"]
    np.testing.assert_allclose(theirs["mean"].astype(float), ours["mean"], rtol=1e-6)
    loo = az.loo(idata)
    elpd = loo.elpd_loo if OLD else loo.elpd
    assert -elpd / 60 == pytest.approx(uq.compare({"a": loaded}).nll.item(), abs=1e-3)
    assert len(az.compare({"a": idata, "b": idata})) == 2


@pytest.mark.parametrize("plot", ["plot_trace", "plot_ppc", "plot_loo_pit"])
def test_plots(loaded, plot):
    name = "plot_ppc_dist" if plot == "plot_ppc" and not OLD else plot
    getattr(az, name)(loaded.idata, **({"y": "response"} if OLD and "pit" in plot else {}))
    drawn = [ax for ax in plt.gcf().axes if ax.lines or ax.collections]
    assert len(drawn) >= (4 if plot == "plot_trace" else 1)
    plt.close("all")


def test_a_tied_tail_has_an_infinite_pareto_k_and_no_crash():
    log_likelihood = np.random.default_rng(0).normal(size=(2, 400)) / 10
    log_likelihood[0, :150] = -1.0
    weights, k = smoothed_weights(log_likelihood)
    assert np.isfinite(weights).all() and k[0] == np.inf and k[1] < 0.7


def test_the_methods_paragraph_states_what_was_done(loaded):
    text = loaded.methods_paragraph()
    said = [
        "response from dose and arm, on 60 rows",
        "Bayesian linear model",
        "Gaussian likelihood",
    ]
    said += ["HalfNormal(scale=1) for 'noise_sd'", "draws=200", "seed was 0", uq.__version__]
    assert [words for words in [*said, "\nMacKay (1992)"] if words not in text] == []


def test_settings_that_were_left_open_are_filled_in():
    x = np.linspace(0, 1, 20)
    model = uq.BNN(hidden=[], head=uq.heads.Gaussian(noise_sd=1.0))
    method = uq.fit(model, x, x, method="map", seed=0, compile=False).method
    assert method == uq.MAP(steps=1000, learning_rate=0.1, starts=3)


def test_many_draws_are_thinned_only_where_arviz_would_plot_them_all():
    x, noise = np.random.default_rng(0).normal(size=(2, 30))
    model = uq.BNN(hidden=[], head=uq.heads.Gaussian(noise_sd=1.0))
    fit = uq.fit(model, x, x + noise, method=uq.Laplace(draws=4000), seed=0, compile=False)
    idata, loo = fit.idata, az.loo(fit.idata)
    assert idata.posterior.sizes["draw"] == 4000
    assert idata.posterior_predictive.sizes["draw"] == (1000 if OLD else 4000)
    elpd = loo.elpd_loo if OLD else loo.elpd
    assert -elpd == pytest.approx(30 * uq.compare({"a": fit}).nll.item(), abs=0.2)
