"""Summaries, effects and contrasts, against least squares and a GP's closed form."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
from scipy import special, stats

import pyrouq as uq
from pyrouq.fitting import effects

Z = stats.norm.ppf(0.95)


def linear(x, y, head, **options):
    model = uq.BNN(hidden=[], head=head, prior=dist.Normal(0.0, 3.0))
    return uq.fit(model, x, y, method="laplace", seed=0, compile=False, **options)


@pytest.fixture(scope="module")
def trial():
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"dose": rng.uniform(100, 200, 300), "arm": rng.choice(list("abc"), 300)})
    x["age"] = 0.2 * x.dose + rng.normal(size=300) * 5
    design = np.c_[np.ones(300), x.dose, x.arm == "b", x.arm == "c", x.age]
    y = pd.Series(design @ [50, 0.5, 4, -6, 1] + 3 * rng.normal(size=300), name="response")
    covariance = 9 * np.linalg.inv(design.T @ design)
    fit = linear(x, y, uq.heads.Gaussian(noise_sd=3.0))
    return fit, x, design, covariance @ design.T @ y.to_numpy() / 9, covariance


def assert_normal(table, mean, sd):
    """A 5% quantile of 1,000 draws has an error of 0.07 sd."""
    assert (np.abs(table["mean"] - mean) < 0.05 * sd).all()
    assert (np.abs(table["lower"] - (mean - Z * sd)) < 0.25 * sd).all()
    assert (np.abs(table["upper"] - (mean + Z * sd)) < 0.25 * sd).all()


def test_coefficients_are_those_of_least_squares(trial):
    fit, _, _, beta, covariance = trial
    table = fit.summary().loc[["Intercept", "dose", "arm[b]", "arm[c]", "age"]]
    assert_normal(table, beta, covariance.diagonal() ** 0.5)


@pytest.mark.parametrize("work", [10**9, 10**5])
def test_an_effect_is_the_closed_form_in_full_or_from_a_sample(trial, work, monkeypatch):
    monkeypatch.setattr(effects, "_FULL_WORK", work)
    fit, x, design, beta, covariance = trial
    table = fit.effect("dose")
    assert len(table) == 20 and table.index[0] == pytest.approx(x.dose.min(), abs=0.01)
    rows = np.tile(design.mean(0), (20, 1))
    rows[:, 1] = table.index
    assert_normal(table, rows @ beta, np.einsum("vi,ij,vj->v", rows, covariance, rows) ** 0.5)


def test_contrasts_and_groups(trial):
    fit, x, design, beta, covariance = trial
    signs = np.array([0, 0, 1, -1, 0])
    assert_normal(fit.contrast("arm", "b", "c"), signs @ beta, (signs @ covariance @ signs) ** 0.5)
    row = design[x.arm == "c"].mean(0)
    row[1] = 150
    found = fit.effect("dose", [150], by="arm").loc["c"]
    assert_normal(found, row @ beta, (row @ covariance @ row) ** 0.5)
    assert len(fit.contrast("arm", "a", "b", by="age")) == 3


def test_bad_questions_name_the_cure(trial, tmp_path):
    fit = trial[0]
    with pytest.raises(uq.InputError, match=r"no column 'does'.*'dose'"):
        fit.effect("does")
    with pytest.raises(uq.InputError, match=r"no level 'd'.*'a', 'b', 'c'"):
        fit.contrast("arm", "a", "d")
    with pytest.raises(uq.InputError, match="cannot be set to 'high'"):
        fit.effect("dose", ["high"])


def test_coefficients_are_on_the_scale_of_the_link():
    from sklearn.linear_model import LogisticRegression, PoissonRegressor

    rng = np.random.default_rng(1)
    x = pd.DataFrame({"t": rng.uniform(10, 30, 500)})
    years = rng.uniform(1, 3, 500)
    counts = rng.poisson(years * np.exp(-1 + 0.1 * x.t))
    peer = PoissonRegressor(alpha=0, solver="newton-cholesky").fit(x, counts / years, years)
    found = linear(x, counts, uq.heads.Poisson(), offset=np.log(years)).summary()["mean"]
    np.testing.assert_allclose(found, [peer.intercept_, *peer.coef_], rtol=0.01)
    sick = np.where(rng.random(500) < special.expit(-4 + 0.2 * x.t), "yes", "no")
    peer = LogisticRegression(C=1e9, solver="newton-cholesky").fit(x, sick)
    fit = linear(x, sick, uq.heads.Bernoulli())
    np.testing.assert_allclose(fit.summary()["mean"], [*peer.intercept_, *peer.coef_[0]], rtol=0.01)
    expected = peer.predict_proba(pd.DataFrame({"t": [15.0]}))[0, 1]
    assert fit.effect("t", [15])["mean"].item() == pytest.approx(expected, abs=0.005)
    lower, upper = fit.predict(pd.DataFrame({"t": [15.0]})).interval(of="mean")
    ends = [end.sel({"class": "yes"}).item() for end in (lower, upper)]
    np.testing.assert_allclose(fit.effect("t", [15]).iloc[0, 1:], ends, atol=1e-5)


def test_a_gp_averages_over_one_joint_function():
    rng = np.random.default_rng(0)
    x = pd.DataFrame(rng.uniform(0, 3, (30, 2)), columns=["a", "b"])
    y = 10 * np.sin(2 * x.a) + 3 * x.b + rng.normal(size=30)
    kernel = uq.kernels.SquaredExponential(lengthscale=1.0, variance=1.0)
    fit = uq.fit(uq.GP(kernel, head=uq.heads.Gaussian(noise_sd=1.0)), x, y, method="map", seed=0)

    def k(a, b):
        return y.var(ddof=0) * np.exp(-0.5 * np.square(a[:, None] - b).sum(-1))

    old, new = x.to_numpy(), pd.concat([x.assign(a=4.0), x.assign(a=3.5)]).to_numpy()
    gain = k(new, old) @ np.linalg.inv(k(old, old) + np.eye(30))
    mean, covariance = y.mean() + gain @ (y - y.mean()), k(new, new) - gain @ k(old, new)
    for table, signs in [(fit.effect("a", [4]), [1, 0]), (fit.contrast("a", 4, 3.5), [1, -1])]:
        w = np.repeat(signs, 30) / 30
        expected = w @ mean + np.array([0, -Z, Z]) * (w @ covariance @ w) ** 0.5
        np.testing.assert_allclose(table.iloc[0], expected, rtol=1e-5)
    for pred in (fit.predict(new), uq.stack([fit, fit]).predict(new)):
        sd = pred.sample(4000, seed=0).mean("row").std().item()
        assert sd == pytest.approx((covariance + np.eye(60)).mean() ** 0.5, rel=0.05)


def test_a_gps_hyperparameters_follow_the_units_of_the_data():
    rng = np.random.default_rng(0)
    x = pd.DataFrame(rng.uniform(0, 3, (30, 2)), columns=["a", "b"])
    y = np.sin(2 * x.a) + x.b + 0.2 * rng.normal(size=30)
    small, large = (
        uq.fit(uq.GP(), x, y * unit, method="map", seed=0, compile=False).summary()["mean"]
        for unit in (1, 100)
    )
    expected = {"kernel.variance": 1e4, "noise_sd": 100}
    expected |= {"kernel.lengthscale[a]": 1, "kernel.lengthscale[b]": 1}
    assert (large / small).to_dict() == pytest.approx(expected, rel=0.01)


def test_a_handwritten_model_with_groups():
    def model(x, y=None):
        slope = pyro.sample("slope", dist.Normal(0.0, 100.0))
        with pyro.plate("site", x["n_site"]):
            level = pyro.sample("level", dist.Normal(0.0, 100.0))
        with pyro.plate("row", len(x["dose"])):
            pyro.sample("y", dist.Normal(level[x["site"]] + slope * x["dose"], 1.0), obs=y)

    rng = np.random.default_rng(0)
    x = pd.DataFrame({"dose": rng.integers(0, 9, 60), "site": ["north", "south"] * 30})
    design = np.c_[x.dose, x.site == "north", x.site == "south"].astype(float)
    y = design @ [2, 1, 5] + rng.normal(size=60)
    fit = uq.fit(model, x, y, groups="site", method="laplace", seed=0, compile=False)
    covariance = np.linalg.inv(design.T @ design)
    beta, signs = covariance @ design.T @ y, np.array([0, -1, 1])
    assert list(fit.summary().index) == ["slope", "level[north]", "level[south]"]
    assert_normal(fit.summary(), beta, covariance.diagonal() ** 0.5)
    assert_normal(fit.contrast("dose", 2.5, 1), 1.5 * beta[0], 1.5 * covariance[0, 0] ** 0.5)
    sd = (signs @ covariance @ signs) ** 0.5
    assert_normal(fit.contrast("site", "south", "north"), signs @ beta, sd)


def test_a_net_gives_its_noise_and_relevances_and_a_point_no_interval():
    rng = np.random.default_rng(0)
    x = pd.DataFrame(rng.normal(size=(300, 2)), columns=["real", "idle"])
    y = 20 * x.real + 5 * rng.normal(size=300)
    model = uq.BNN(hidden=[4], head=uq.heads.Heteroscedastic())
    fit = uq.fit(model, x, y, method=uq.MAP(steps=400), seed=0, compile=False)
    found = fit.summary()["mean"]
    assert found["noise_sd"] == pytest.approx(5, rel=0.2)
    assert found["relevance[real]"] == pytest.approx(20, rel=0.15) and found["relevance[idle]"] < 2
    with pytest.warns(uq.UQWarning, match="single point"):
        assert fit.effect("real", [0]).lower.isna().all()


def test_an_evidential_heads_probability_has_its_beta_interval():
    import torch

    from pyrouq.prediction.mixture import Mixture
    from pyrouq.protocols import Component

    alpha = torch.tensor([[[3.0, 7.0]]], dtype=torch.float64)

    class Evidence(Component):
        def probs(self):
            return alpha / 10

        def aleatoric_entropy(self):
            return special.digamma(11) - (alpha / 10 * (alpha + 1).digamma()).sum(-1)

    found = Mixture(Evidence(), torch.ones(1).double()).quantiles_of_probs([0.05, 0.95])
    np.testing.assert_allclose(found[0, 0], stats.beta(3, 7).ppf([0.05, 0.95]), atol=1e-4)


def test_a_head_that_was_chosen_for_the_user_still_gives_slopes_in_their_units():
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"days": rng.uniform(0, 10, 400)})
    y = 200 * np.exp(0.1 * x.days + 0.4 * rng.normal(size=400))
    fit = uq.fit(uq.BNN(hidden=[]), x, y, method=uq.MAP(starts=1), seed=0, compile=False)
    found = fit.summary()["mean"]
    assert found["days (link)"] == pytest.approx(0.1, abs=0.02)
    assert found["days"] == pytest.approx(0.1 * y.mean(), rel=0.2)


def point(model, x, y, **options):
    return uq.fit(model, x, y, method=uq.MAP(starts=1), seed=0, compile=False, **options)


@pytest.mark.parametrize("head", [uq.heads.Gaussian(), uq.heads.Heteroscedastic()])
def test_a_monotone_column_has_its_slope(trial, head):
    _, x, design, beta, _ = trial
    y = design @ beta + np.random.default_rng(0).normal(size=len(x))
    found = point(uq.BNN(hidden=[], head=head, monotone={"dose": 1}), x, y).summary()["mean"]
    np.testing.assert_allclose(found[:5], beta, rtol=0.05)


@pytest.mark.slow
def test_a_monotone_curve_is_no_line_and_the_paragraph_states_priors_on_the_function(tmp_path):
    x = pd.DataFrame({"dose": np.linspace(0, 10, 60)})
    mean = 4 * special.expit(2 * (x.dose - 5))
    y = mean + 0.1 * np.random.default_rng(0).normal(size=60)
    beliefs = [uq.priors.Belief({"dose": 0.0}, 0.0, 0.5)]
    fit = point(uq.BNN(head=uq.heads.Gaussian(), monotone={"dose": 1}, beliefs=beliefs), x, y)
    assert fit.summary()["mean"]["relevance[dose]"] == pytest.approx(mean.std(ddof=0), rel=0.05)
    fit.save(tmp_path / "fit.nc", data=False)
    for text in (fit.methods_paragraph(), uq.load(tmp_path / "fit.nc").methods_paragraph()):
        assert "constrained to rise with dose" in text and "linear" not in text
        assert "Normal(0, 0.5) at (dose = 0.0)" in text


@pytest.mark.parametrize("n", [150, 1500])
def test_a_summary_averages_over_all_the_rows_by_their_weights(n):
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"a": rng.normal(size=n)})
    y, weights = np.exp(1.5 * x.a + 0.3 * rng.normal(size=n)), np.where(x.a > 1, 5.0, 1.0)
    fit = point(uq.BNN(hidden=[]), x, y, weights=weights)
    found, pred = fit.summary()["mean"], fit.predict()
    change = (fit.predict(x + 0.01).mean - fit.predict(x - 0.01).mean) / 0.02
    assert found["a"] == pytest.approx(np.average(change, weights=weights), rel=0.01)
    noise = np.average(pred.decompose().aleatoric_var, weights=weights) ** 0.5
    assert found["noise_sd"] == pytest.approx(noise, rel=0.01)


def test_values_and_groups_suit_a_long_tail_and_a_far_origin():
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"assets": rng.lognormal(8, 2, 90), "north": 48.85 + 1e-4 * rng.random(90)})
    fit = linear(x, rng.normal(size=90), uq.heads.Gaussian(noise_sd=1.0))
    values = fit.effect("assets").index
    assert (values < x.assets.median()).sum() >= 5
    assert values[-1] == pytest.approx(x.assets.max(), rel=1e-4)
    assert len(fit.contrast("assets", 1, 0, by="north")) == 3


@pytest.mark.slow
def test_the_parameters_beside_a_module_are_all_summarised():
    import torch

    net = torch.nn.Sequential(torch.nn.Linear(1, 2), torch.nn.Tanh(), torch.nn.Linear(2, 1))

    def model(x, y=None):
        with pyro.plate("arm", 2):
            slopes = pyro.sample("slopes", dist.Normal(0.0, 10.0))
        pyro.deterministic("gap", slopes[1] - slopes[0])
        mean = x[:, :2] @ slopes + uq.random_module("trend", net)(x[:, 2:])[:, 0]
        with pyro.plate("row", len(x)):
            pyro.sample("y", dist.Normal(mean, 0.1), obs=y)

    x = np.random.default_rng(0).normal(size=(40, 3))
    method = uq.MAP(steps=400, learning_rate=0.1, starts=1)
    fit = uq.fit(model, x, x @ [2, 5, 0.1], method=method, seed=0, compile=False)
    found = fit.summary()["mean"]
    np.testing.assert_allclose(found[["slopes[0]", "slopes[1]", "gap"]], [2, 5, 3], rtol=0.02)
    assert not found.index.str.contains("trend").any()


def test_a_gps_samples_stay_joint_with_noisy_inputs_and_after_recalibration():
    x = np.linspace(0, 3, 30)
    y = np.sin(2 * x) + 0.2 * np.random.default_rng(0).normal(size=30)
    kernel = uq.kernels.SquaredExponential(lengthscale=1.0, variance=1.0)
    fit = point(uq.GP(kernel, head=uq.heads.Gaussian(noise_sd=0.2)), x, y)
    far = np.full(20, 30.0)  # The prior holds here, and its covariance over x_sd is known.
    for x_sd in (None, 1.0):
        shared = y.var() / (1 + 2 * (x_sd or 0) ** 2) ** 0.5
        expected = (shared + (y.var() + 0.04 - shared) / 20) ** 0.5
        means = fit.predict(far, x_sd=x_sd).sample(1500, seed=0).mean("row")
        assert means.std().item() == pytest.approx(expected, rel=0.06)
    for method in ("scale", "isotonic"):
        pred = uq.recalibrate(fit.predict(x), y, method)(fit.predict(far))
        samples = pred.sample(1500, seed=0).to_numpy()
        assert samples.std() == pytest.approx(pred.sd[0].item(), rel=0.06)
        correlation = np.corrcoef(samples.T)[0, 1:].mean()
        assert correlation == pytest.approx(y.var() / (y.var() + 0.04), abs=0.03)


def test_the_plot_of_functions_is_for_one_unit_of_exposure():
    rng = np.random.default_rng(0)
    x, years = rng.uniform(0, 1, 50), rng.uniform(1e3, 1e4, 50)
    counts = rng.poisson(years * np.exp(x))
    fit = point(uq.BNN(hidden=[], head=uq.heads.Poisson()), x, counts, offset=np.log(years))
    lines = {line.get_label(): line for line in uq.plots.functions(fit, draws=2, seed=0).lines}
    for name in ("posterior", "data"):
        np.testing.assert_allclose(lines[name].get_ydata(), np.exp(lines[name].get_xdata()), 0.1)


def test_a_median_line_by_laplace_has_the_asymptotic_sds_in_the_users_units():
    rng = np.random.default_rng(0)
    x = rng.normal(size=800)
    y = 1000 + 20 * x + rng.laplace(0, 30, 800)
    model = uq.BNN(hidden=[], head=uq.heads.Laplace())
    table = uq.fit(model, x, y, method="laplace", seed=0).summary()
    scale = abs(y - 1000 - 20 * x).mean()
    assert table.loc["noise_scale", "mean"] == pytest.approx(scale, rel=0.02)
    np.testing.assert_allclose(table["mean"].iloc[:2], [1000, 20], atol=3)
    np.testing.assert_allclose(table["sd"].iloc[:2], scale / 800**0.5, rtol=0.1)
