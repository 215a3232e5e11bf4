import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import scoringrules as sr
import torch
from scipy import stats

import pyrouq as uq
from benchmarks.check_power import ClosedForm, fit, linear, linear_data
from pyrouq import checks
from pyrouq.checks import disentangling
from pyrouq.fitting import bind
from pyrouq.fitting.arviz_compat import arviz


@pytest.fixture(scope="module")
def data():
    return linear_data(np.random.default_rng(0), 40)


@pytest.fixture(scope="module")
def exact(data):
    return fit(*data, ClosedForm(draws=4000))


def left_out(x, y):
    """The Student-t predictive distribution of each row, given the others."""
    laws = []
    for i in range(len(y)):
        a, b = np.delete(x, i, 0), np.delete(y, i)
        precision = a.T @ a + np.eye(2) / 25
        mean = np.linalg.solve(precision, a.T @ b)
        shape, rate = 3 + len(b) / 2, 2 + (b @ b - mean @ precision @ mean) / 2
        var = rate / shape * (1 + x[i] @ np.linalg.solve(precision, x[i]))
        laws.append((2 * shape, x[i] @ mean, var**0.5))
    return stats.t(*np.transpose(laws))


def test_loo_matches_refitting(data, exact):
    x, y = data
    np.testing.assert_allclose(
        checks.loo_pit(exact).details["values"], left_out(x, y).cdf(y), atol=0.008
    )
    table = uq.compare({"exact": exact, "rough": fit(x * [1, 0], y)})
    assert table.nll["exact"] == pytest.approx(-left_out(x, y).logpdf(y).mean(), abs=0.003)
    assert list(table.index) == ["exact", "rough"] and table.unreliable_rows["exact"] == 0


def test_loo_warns_of_a_high_pareto_k(data):
    x, y = data[0].copy(), data[1]
    x[0] = [300, 0]
    with pytest.warns(uq.UQWarning, match="Pareto k is too high"):
        uq.compare({"levered": fit(x, y)})


def test_loo_refuses_a_point_and_other_data(data, exact):
    with pytest.raises(uq.UnsupportedError, match=r"fits\['map'\].*held-out"):
        uq.compare({"map": fit(*data, uq.MAP(steps=5))})
    with pytest.raises(uq.InputError, match="different targets"):
        uq.compare({"a": exact, "b": fit(data[0], data[1] + 1)})


def test_held_out_differences_are_paired(data, exact):
    x, y = linear_data(np.random.default_rng(1), 100)
    other = uq.Prediction.from_gaussians(x @ [1, 0.5], 1.0)
    table = uq.compare({"other": other, "exact": exact}, x, y)
    gaps = (exact.predict(x).log_prob(y) - other.log_prob(y)).values
    assert tuple(table.loc["other", ["diff", "diff_se"]]) == pytest.approx(
        (gaps.mean(), stats.sem(gaps))
    )
    with pytest.warns(uq.UQWarning, match="training rows"):
        uq.compare({"exact": exact}, *data, by="crps")


def test_prior_sensitivity_is_arviz_s_on_the_export(exact):
    az = arviz()
    theirs = (az.psens if hasattr(az, "psens") else az.psense)(exact.to_arviz())
    np.testing.assert_allclose(checks.prior_sensitivity(exact).table.prior[1:], theirs["w"], 1e-4)


def test_the_likelihood_that_is_power_scaled_has_the_fit_s_weights(data, exact):
    x, y = data
    twice = replace(exact, bound=bind(linear, np.r_[x, x[:20]], np.r_[y, y[:20]]))
    weighted = replace(exact, bound=bind(linear, x, y, weights=np.repeat([2, 1], 20)))
    expected, found = (checks.prior_sensitivity(one).table.likelihood for one in (twice, weighted))
    np.testing.assert_allclose(found, expected, 1e-6)


def test_the_default_net_keeps_its_layers_when_it_gets_less_data(monkeypatch):
    widths, refit = [], disentangling.refit

    def watched(method, job):
        widths.append((fit := refit(method, job)).bound.widths[1:-1])
        return fit

    monkeypatch.setattr(disentangling, "refit", watched)
    x, y = linear_data(np.random.default_rng(0), 800)
    checks.disentanglement(uq.BNN(), x, y, method=uq.MAP(steps=2))
    assert widths[1] == widths[0] != bind(uq.BNN(), x[:150], y[:150]).widths[1:-1]


def test_per_row_values_are_never_dropped_or_paired_with_the_wrong_rows():
    x = pd.Series(np.linspace(0, 1, 30), np.arange(100, 130))
    fit = uq.fit(uq.BNN(hidden=[]), x, 2 * x, offset=x, method=uq.MAP(steps=2), seed=0)
    with pytest.raises(uq.InputError, match="offset= needs x"):
        fit.predict(offset=0)
    with pytest.raises(uq.InputError, match="different orders"):
        fit.predict(x, offset=x[::-1])


def test_quantiles_are_not_praised_for_being_narrow_and_far_off():
    x, y = linear_data(np.random.default_rng(0), 200)
    model = uq.BNN(hidden=[], head=uq.heads.Quantile())
    check = checks.baseline(
        uq.fit(model, x, 30 + y / 20, method=uq.MAP(steps=9), seed=0).predict(x), y
    )
    assert not check.ok and "worse than" in check.message
    lower, upper = np.quantile(y, [0.05, 0.95])
    expected = sr.interval_score(y, lower, upper, 0.1).mean()
    assert check.table.baseline["interval_score_90"] == pytest.approx(expected)


def test_sobol_has_the_posterior_spread_of_a_linear_model(data, exact):
    x = data[0]
    shares = exact.posterior.w.values[0] ** 2 * x.var(0)
    expected = np.quantile(shares[:, 0] / shares.sum(1), [0.05, 0.95])
    row = checks.sobol(exact, x, draws=1000).table.loc["x0"]
    np.testing.assert_allclose([row.total_lower, row.total_upper], expected, atol=0.02)


def test_only_the_likelihood_exposes_a_method_that_returns_the_prior(data):
    state = torch.get_rng_state()
    check = checks.sbc(linear, *data, method=ClosedForm("prior", 50), replicates=30)
    assert list(check.table.index[check.table.fault != ""]) == ["log_likelihood"]
    assert torch.equal(state, torch.get_rng_state())


def test_sbc_refuses_what_it_cannot_simulate(data):
    def improper(x, y=None):
        mu = pyro.sample("mu", dist.ImproperUniform(dist.constraints.real, (), ()))
        with pyro.plate("row", len(x)):
            pyro.sample("y", dist.Normal(mu, 1.0), obs=y)

    with pytest.raises(uq.UnsupportedError, match="improper"):
        checks.sbc(improper, *data)
    with pytest.raises(uq.UnsupportedError, match="observe y as it is given"):
        checks.sbc(lambda x, y: linear(x, None if y is None else 2 * y), *data)
    with pytest.raises(uq.UnsupportedError, match="single point"):
        checks.sbc(linear, *data, method=uq.MAP(steps=5))


def test_less_data_raises_a_linear_model_s_epistemic_part_fourfold():
    x, y = linear_data(np.random.default_rng(0), 2000)
    table = checks.disentanglement(linear, x, y, method=ClosedForm(draws=1000), larger=linear).table
    assert table.epistemic_ratio["less data"] == pytest.approx(4, rel=0.3)
    assert table.aleatoric_ratio["label noise"] == pytest.approx(3, rel=0.15)
    assert (table.outcome[1:] == "passed").all() and len(table) == 5


def test_a_point_fit_fails_disentanglement(data):
    check = checks.disentanglement(linear, *data, method=uq.MAP(steps=50))
    assert not check.ok and "no epistemic uncertainty" in check.message


def test_tuning_a_real_fit_picks_the_calibrated_value(data, exact):
    def with_noise(factor):
        draws = {**exact.draws.samples, "var": exact.draws.samples["var"] * factor}
        return replace(exact, draws=replace(exact.draws, samples=draws))

    held = linear_data(np.random.default_rng(1), 300)
    assert uq.posthoc.tune(with_noise, [0.1, 1, 10], *held).value == 1
    with pytest.warns(uq.UQWarning, match="No value is calibrated"):
        uq.posthoc.tune(with_noise, [0.01, 0.1], *held)


def test_leave_one_out_folds_match_the_closed_form(data):
    x, y = (part[:12] for part in data)
    pred = checks.cross_validate(linear, x, y, method=ClosedForm(draws=4000), folds=12)
    np.testing.assert_allclose(pred.cdf(y), left_out(x, y).cdf(y), atol=0.012)


def test_folds_come_back_in_the_rows_order_in_any_chunks(data):
    x, y = data[0], data[0] @ [30.0, 0.0]
    pred = checks.cross_validate(linear, x, y, method=ClosedForm(draws=20), folds=3)
    np.testing.assert_allclose(pred.mean, y, atol=1)
    pieces = uq.Prediction(pred.chunks.source, pred.index, pred.target, 20, rows_at_once=2)
    pd.testing.assert_frame_equal(pieces.to_dataframe(), pred.to_dataframe())


def test_loo_pit_of_an_exact_gp_leaves_each_row_out():
    """Conditioned on every row instead, F(y) would crowd around one half."""
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, 40)
    gp = uq.fit(uq.GP(), x, np.sin(2 * x) + 0.1 * rng.normal(size=40), method="laplace", seed=0)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "LOO is unreliable")
        z = stats.norm.ppf(checks.loo_pit(gp).details["values"])
    assert z.std() == pytest.approx(1, abs=3 / np.sqrt(80))
    assert z.std() > 1.2 * checks.qq(gp.predict(), gp.bound.observed).details["values"].std()
