"""The export, as ArviZ itself uses it. CI runs this under ArviZ 0.23 and under 1.x."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
from scipy import stats

import pyrouq as uq
from pyrouq.fitting.arviz_compat import arviz
from pyrouq.fitting.export import GROUPS
from pyrouq.fitting.labels import escape, unescape
from tests.oracles import line_posterior
from tests.program.test_posteriors import line, line_data

az = arviz()
NEW = not az.__version__.startswith("0.")
X, Y = line_data()
FEW = uq.NUTS(2, 30, 30)


def groups(data):
    return set(data.children if NEW else data.groups())


def elpd(data):
    result = az.loo(data)
    return float(result.elpd if NEW else result.elpd_loo)


@pytest.fixture(scope="module")
def data():
    return uq.fit(line, X, Y, seed=0).to_arviz(X[:7])


@pytest.fixture(scope="module")
def net():
    table = pd.DataFrame({"x": X}, index=[f"case {i}" for i in range(50)])
    return uq.fit(uq.BNN(), table, 100 + 10 * Y, method=uq.MCLMC(4, 50, 500, 20), seed=0)


def test_every_group_is_there_with_arvizs_names(data):
    assert groups(data) == set(GROUPS)
    wanted = (
        "diverging energy lp step_size n_steps acceptance_rate tree_depth reached_max_treedepth"
    )
    assert set(data.sample_stats.data_vars) == set(wanted.split())
    assert data.sample_stats["diverging"].dtype == bool
    assert data.log_likelihood["y"].dims == ("chain", "draw", "data")
    assert data.predictions["y"].shape == (4, 1000, 7)
    np.testing.assert_array_equal(data.observed_data["y"], Y)
    np.testing.assert_array_equal(data.constant_data["x"], X)


def test_the_densities_are_those_of_the_draws(data):
    slope = data.posterior["slope"].values
    likelihood = stats.norm.logpdf(Y, slope[..., None] * X, 0.5)
    np.testing.assert_allclose(data.log_likelihood["y"], likelihood)
    np.testing.assert_allclose(data.log_prior["slope"], stats.norm.logpdf(slope, 0, 2))
    np.testing.assert_allclose(
        data.sample_stats["lp"], likelihood.sum(-1) + data.log_prior["slope"]
    )
    assert stats.kstest(data.prior["slope"].values.ravel(), stats.norm(0, 2).cdf).pvalue > 0.001
    noise = data.posterior_predictive["y"].values - slope[..., None] * X
    assert noise.std() == pytest.approx(0.5, rel=0.01)
    assert abs(np.corrcoef(noise[..., 0].ravel(), noise[..., 1].ravel())[0, 1]) < 0.07


def test_summary_and_loo_match_the_closed_form(data):
    summary = az.summary(data, round_to="none")
    assert summary.loc["slope", "mean"] == pytest.approx(line_posterior(X, Y)[0], abs=0.01)
    exact = 0
    for i in range(50):
        mean, sd = line_posterior(np.delete(X, i), np.delete(Y, i))
        exact += stats.norm.logpdf(Y[i], mean * X[i], np.hypot(0.5, sd * X[i]))
    assert elpd(data) == pytest.approx(exact, abs=0.2)


def test_compare_prefers_the_true_model(data):
    wrong = uq.fit(line, np.sign(X), Y, seed=0).to_arviz()
    assert az.compare({"wrong": wrong, "true": data}).index[0] == "true"


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_nets_export_is_in_the_targets_units(net):
    data = net.to_arviz()
    assert data.posterior["f_mean"].dims == ("chain", "draw", "row")
    assert data.posterior["row"].values[3] == "case 3"
    pred = net.predict()
    np.testing.assert_allclose(
        data.posterior["f_mean"].mean(("chain", "draw")), pred.mean, rtol=1e-6
    )
    mixed = np.log(np.exp(data.log_likelihood["y"]).mean(("chain", "draw")))
    np.testing.assert_allclose(mixed, pred.log_prob(100 + 10 * Y), atol=1e-4)
    truth, blind = (
        stats.norm.logpdf(10 * e, 0, 10 * e.std()).sum() for e in (Y - 2 * X, Y - Y.mean())
    )
    assert (truth + blind) / 2 < elpd(data) < truth + 5
    assert len(az.summary(data, var_names=["f_mean"])) == 50


def test_arvizs_plots_draw(data, net):
    for exported, name in ((data, "slope"), (net.to_arviz(), "4.bias")):
        plt.close("all")
        az.plot_trace(exported, var_names=[name])
        az.plot_ppc_dist(exported, num_samples=5) if NEW else az.plot_ppc(
            exported, num_pp_samples=5
        )
        figures = [plt.figure(number) for number in plt.get_fignums()]
        assert len(figures) == 2
        assert all(any(ax.lines for ax in figure.axes) for figure in figures)
    plt.close("all")


def test_loo_is_refused_for_a_point_and_marked_for_an_approximation():
    assert "log_likelihood" not in groups(uq.fit(line, X, Y, method="map", seed=0).to_arviz())
    approximate = uq.fit(line, X, Y, method="laplace", seed=0).to_arviz()
    assert "approximate" in approximate.log_likelihood.attrs


def test_an_improper_prior_has_no_prior_group():
    def model():
        a = pyro.sample("a", dist.ImproperUniform(dist.constraints.real, (), ()))
        pyro.sample("y", dist.Normal(a, 1.0), obs=a.new_zeros(()))

    assert "prior" not in groups(uq.fit(model, method=FEW, seed=0).to_arviz())


def schools(x, y=None):
    pyro.sample("draw", dist.Normal(0.0, 1.0))
    pyro.sample("a/b", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
    with pyro.plate("school", len(x)):
        pyro.sample("y", dist.Normal(pyro.sample("theta", dist.Normal(0.0, 1.0)), x), obs=y)


def test_names_dims_and_coords_survive_a_file(tmp_path):
    x = pd.Series([1.0, 2.0, 3.0], index=["Choate", "Deerfield", "Hotchkiss"])
    labels = {"dims": {"a/b": ["side"]}, "coords": {"side": ["left", "right"]}}
    fit = uq.fit(schools, x, x, method=FEW, seed=0, **labels)
    fit.to_arviz().to_netcdf(tmp_path / "data.nc", engine="h5netcdf")
    posterior = az.from_netcdf(tmp_path / "data.nc").posterior
    assert {unescape(name) for name in posterior.data_vars} == {"draw", "a/b", "theta"}
    assert posterior[escape("a/b")]["side"].values.tolist() == ["left", "right"]
    assert posterior["theta"]["school"].values.tolist() == x.index.tolist()


@pytest.mark.parametrize("name", ["draw", "draw_", "a/b", "a%2Fb", "100%", "plain"])
def test_escaping_is_reversible(name):
    assert unescape(escape(name)) == name


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ({"dims": {"nothing": ["a"]}}, "not among the sites"),
        ({"dims": {"theta": ["a", "b"]}}, r"shape is \(3,\)"),
        ({"coords": {"school": ["one", "two"]}}, "has 3 entries, but 2"),
    ],
)
def test_bad_labels_are_refused_before_the_fit(labels, message):
    with pytest.raises(uq.InputError, match=message):
        uq.fit(schools, np.ones(3), np.ones(3), **labels)
