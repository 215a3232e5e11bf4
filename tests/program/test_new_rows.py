"""What new rows draw for themselves, against closed forms under the same posterior draws."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import integrate, stats

import pyrouq as uq
from pyrouq.fitting.loo import leave_one_out

pytestmark = pytest.mark.filterwarnings("error::pyrouq.errors.UQWarning")

RNG = np.random.default_rng(0)
X = RNG.normal(size=12)
Y = 2 * X + RNG.normal(size=12)


def fitted(model, x=X, y=Y, method=None, **options):
    bound = uq.fitting.bind(model, x, y, **options)
    return uq.fitting.fit_bound(bound, method or uq.Laplace(draws=200), seed=0, compile=False)


def draws_of(fit, name):
    return fit.posterior[name].values[0]


def normal(name, sd=1.0):
    return pyro.sample(name, dist.Normal(0.0, sd))


def assert_split(pred, means, aleatoric, rtol=1e-3):
    """`means` are ``(draw, row)``."""
    split = pred.decompose()
    scale = np.sqrt(np.mean(aleatoric))
    np.testing.assert_allclose(pred.mean, means.mean(0), atol=rtol * scale)
    np.testing.assert_allclose(split.aleatoric_var, aleatoric, rtol=rtol)
    np.testing.assert_allclose(
        split.epistemic_var, means.var(0), rtol=rtol, atol=rtol / 10 * scale**2
    )
    assert "caveat" not in split.attrs


def measured(x, y=None):
    slope = normal("slope", 5.0)
    with pyro.plate("row", len(x)):
        true = normal("true")
        pyro.sample("y", dist.Normal(slope * true, 0.1), obs=y)
        pyro.sample("measured", dist.Normal(true, 0.5), obs=x)


@pytest.mark.slow
@pytest.mark.parametrize("method", [None, uq.MAP(starts=1)])
def test_an_input_informs_its_own_row(method):
    fit, new = fitted(measured, method=method), np.array([-2.0, 0.0, 30.0])
    slope, pred = draws_of(fit, "slope")[:, None], fit.predict(new)
    means, variances = 0.8 * slope * new, 0.2 * slope**2 + 0.01
    assert_split(pred, means, variances.mean())
    each, y = stats.norm(means, variances**0.5), means.mean(0) + np.array([0.3, -4, 0])
    np.testing.assert_allclose(pred.log_prob(y), np.log(each.pdf(y).mean(0)), atol=1e-3)
    np.testing.assert_allclose(pred.cdf(y), each.cdf(y).mean(0), atol=0.02)
    np.testing.assert_allclose(fit.predict(new[:1]).sd, pred.sd[:1])
    if method is not None:
        np.testing.assert_allclose(pred.entropy(), each.entropy()[0], atol=0.01)


def test_a_fit_starts_with_each_true_value_near_its_measurement():
    """From 0, a chain may settle where the slope and the true values have the wrong sign."""
    x = np.linspace(-3, 3, 400)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        errors = uq.fitting.bind(measured, x, 2 * x).start()["true"].numpy() - 0.8 * x
    assert errors.std() == pytest.approx(0.2**0.5, rel=0.15)


def test_loo_integrates_row_effects_out_and_the_export_has_each_site():
    fit = fitted(measured)
    slope, true = draws_of(fit, "slope")[:, None], draws_of(fit, "true")
    terms = uq.fitting.left_out.left_out_terms(fit.evaluator).log_prob
    wanted = stats.norm.logpdf(Y, 0.8 * slope * X, np.sqrt(0.2 * slope**2 + 0.01))
    np.testing.assert_allclose(terms, wanted, atol=1e-3)
    data = fit.to_arviz(X[:3])
    np.testing.assert_allclose(data.log_likelihood["y"][0], stats.norm.logpdf(Y, slope * true, 0.1))
    np.testing.assert_allclose(data.log_likelihood["measured"][0], stats.norm.logpdf(X, true, 0.5))
    for group in ("observed_data", "posterior_predictive", "prior_predictive"):
        assert set(data[group].data_vars) == {"y", "measured"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("effect", "oracle"),
    [
        (dist.Gamma(0.7, 0.01), stats.gamma(0.7, scale=100)),
        (dist.Beta(0.5, 3.0), stats.beta(0.5, 3)),
        (dist.StudentT(4.0), stats.t(4)),
        (dist.LogNormal(0.0, 1.0), stats.lognorm(1)),
        (dist.Binomial(3, 0.3), stats.binom(3, 0.3)),
        (dist.Poisson(4.0), stats.poisson(4)),
    ],
)
def test_an_upstream_outcome_of_any_family_is_noise(effect, oracle):
    def model(x, y=None):
        b = normal("b")
        with pyro.plate("row", len(x)):
            u = pyro.sample("u", effect, obs=y and y["u"])
            mean = pyro.deterministic("mean", b * x + u)
            pyro.sample("v", dist.Normal(mean, 0.1), obs=y and y["v"])

    u = oracle.rvs(12, random_state=0).astype(float)
    fit = fitted(model, y={"u": u, "v": X + u})
    pred, means = fit.predict([1.0, 2.0], target="v"), draws_of(fit, "b")[:, None] * [1, 2]
    rtol = 0.15 if isinstance(effect, dist.Poisson) else 0.005
    assert_split(pred, means + oracle.mean(), oracle.var() + 0.01, rtol)
    assert fit.predict([1.0], target="u").mean.item() == pytest.approx(oracle.mean(), rel=1e-5)


def test_rows_in_different_chunks_simulate_their_own_counts(monkeypatch):
    def model(x, y=None):
        b = normal("b", 0.01)
        with pyro.plate("row", len(x)):
            u = pyro.sample("u", dist.Poisson(4.0), obs=y and y["u"])
            pyro.sample("v", dist.Normal(b * x + u, 1.0), obs=y and y["v"])

    monkeypatch.setattr("pyrouq.fitting.draws.rows_per_chunk", lambda n: 1)
    monkeypatch.setattr("pyrouq.program.predictive._MEMBERS", 8)
    pred = fitted(model, y={"u": np.arange(12), "v": Y}, target="v").predict(np.zeros(12))
    assert pred.sample(200, seed=0).values.sum(1).var() == pytest.approx(12 * 5, rel=0.4)


def test_a_count_with_an_effect_for_each_row_has_the_density_of_its_integral():
    def model(x, y=None):
        b = normal("b")
        with pyro.plate("row", len(x)):
            pyro.sample("y", dist.Poisson((b * x + normal("excess", 1.5)).exp()), obs=y)

    fit = fitted(model, y=np.arange(12), method=uq.MAP(starts=1))
    b, counts = draws_of(fit, "b").item(), np.array([0, 3, 500])

    def density(k):
        def term(e):
            return stats.poisson.pmf(k, np.exp(b + e)) * stats.norm.pdf(e, 0, 1.5)

        return integrate.quad(term, -12, 12, points=[np.log(k + 1) - b])[0]

    pred = fit.predict(np.ones(3))
    np.testing.assert_allclose(pred.log_prob(counts), np.log([*map(density, counts)]), atol=1e-3)
    np.testing.assert_allclose(pred.mean, np.exp(b + 1.5**2 / 2), rtol=1e-4)
    same = fit.predict(X + 1, same_rows=True).mean
    np.testing.assert_allclose(same, np.exp(b * (X + 1) + draws_of(fit, "excess")[0]))
    with pytest.raises(uq.InputError, match="the 12 training rows"):
        fit.predict(X[:3], same_rows=True)


def test_with_no_y_an_outcome_counts_where_x_gives_it():
    def model(x):
        b = normal("b")
        with pyro.plate("row", len(x["dose"])):
            u = pyro.sample("u", dist.Normal(b * x["dose"], 2.0), obs=x["u"])
            pyro.sample("v", dist.Normal(u, 1.0), obs=x["v"])

    fit = fitted(model, {"dose": X, "u": Y, "v": Y}, None, target="v")
    assert_split(fit.predict({"dose": [1.0], "u": None}), draws_of(fit, "b")[:, None], 5.0)
    assert_split(fit.predict({"dose": [1.0], "u": [7.0]}), np.full((1, 1), 7.0), 1.0)


def test_a_transformed_distribution_is_integrated_for_all_draws_at_once(monkeypatch):
    def model(x, y=None):
        shift = [dist.transforms.AffineTransform(normal("b"), 1.0), dist.transforms.ExpTransform()]
        with pyro.plate("row", len(x)):
            fn = dist.TransformedDistribution(dist.Normal(x + normal("own", 0.4), 0.3), shift)
            pyro.sample("y", fn, obs=y)

    monkeypatch.setattr("pyrouq.program.model.OneByOne", None)
    fit = fitted(model, y=np.exp(Y))
    wanted = stats.lognorm.cdf(2, 0.5, scale=np.exp(draws_of(fit, "b")[:, None] + [0, 1]))
    np.testing.assert_allclose(fit.predict([0.0, 1.0]).cdf(2.0), wanted.mean(0), atol=1e-3)


def test_a_class_is_predicted_from_the_input_that_depends_on_it():
    def model(x, y=None):
        gap = normal("gap")
        with pyro.plate("row", len(x)):
            kind = pyro.sample("y", dist.Bernoulli(0.3), obs=y)
            pyro.sample("x", dist.Normal(gap * kind, 1.0), obs=x)

    fit = fitted(model, y=1.0 * (Y > 0))
    gap = draws_of(fit, "gap")[:, None]
    wanted = stats.logistic.cdf(np.log(3 / 7) + gap * X - gap**2 / 2).mean(0)
    np.testing.assert_allclose(fit.predict(X).probs[:, 1], wanted)


def by_steps(n):
    return pyro.sample("step", dist.Normal(0.0, 0.5).expand([n]).to_event(1)).cumsum(0)


def by_loop(n):
    levels = [torch.tensor(0.0)]
    for t in range(n):
        levels.append(pyro.sample(f"level_{t}", dist.Normal(levels[-1], 0.5)))
    return torch.stack(levels[1:])


def by_joint(n):
    return pyro.sample(
        "z", dist.MultivariateNormal(torch.zeros(n), scale_tril=torch.ones(n, n).tril() / 2)
    )


def by_factor(n):
    z = pyro.sample("z", dist.ImproperUniform(dist.constraints.real, (), (n,)))
    pyro.factor("walk", dist.Normal(z[:-1], 0.5).log_prob(z[1:]))
    return z


@pytest.mark.slow
@pytest.mark.parametrize("walk", [by_steps, by_loop, by_joint, by_factor])
def test_a_walk_goes_on_from_where_it_ended(walk):
    def model(x, y=None):
        level = pyro.deterministic("level", walk(len(x)))
        with pyro.plate("time", len(x)):
            pyro.sample("y", dist.Normal(level, 0.3), obs=y)

    fit = fitted(model, np.arange(12), Y.cumsum())
    level, pred = draws_of(fit, "level"), fit.forecast([12, 13, 14])
    assert_split(pred, level[:, [-1] * 3], 0.25 * np.arange(1, 4) + 0.09, rtol=0.06)
    paths = pred.sample(4000, seed=0).values
    assert (paths[:, 2] - paths[:, 1]).var() == pytest.approx(0.25 + 2 * 0.09, rel=0.12)
    longer = fit.predict(np.arange(15)).mean.values
    np.testing.assert_allclose(longer, [*level.mean(0), *pred.mean.values], atol=1e-6)
    np.testing.assert_allclose(fit.forecast(steps=3).mean, pred.mean)
    if walk is not by_factor:
        with pytest.warns(uq.UQWarning, match="new series"):
            assert fit.predict([12, 13]).mean.values == pytest.approx(0, abs=1e-6)


def test_a_walk_that_rows_look_up_by_their_time_is_a_state():
    def model(t, y=None):
        pyro.sample("y", dist.Normal(by_steps(int(t.max()) + 1)[t], 0.3).to_event(1), obs=y)

    fit = fitted(model, np.arange(12), Y.cumsum())
    level = draws_of(fit, "step").cumsum(1)
    assert_split(fit.predict([3, 15]), level[:, [3, 11]], [0.09, 1.09], rtol=0.06)


def test_an_autoregression_is_rolled_forward():
    def model(x, y):
        rho, b = normal("rho"), normal("b")
        with pyro.plate("time", len(x) - 1):
            pyro.sample("y", dist.Normal(rho * y[:-1] + b * x[1:], 1.0), obs=y[1:])

    y = Y.cumsum()
    fit = fitted(model, y=y)
    rho, b = draws_of(fit, "rho"), draws_of(fit, "b")
    first = rho * y[-1] + b
    pred = fit.forecast([1.0, -2.0])
    assert_split(pred, np.c_[first, rho * first - 2 * b], [1, 1 + np.mean(rho**2)], rtol=0.05)
    paths = pred.sample(4000, seed=0).values
    wanted = rho.mean() + np.cov(first, rho * first - 2 * b)[0, 1]
    assert np.cov(paths.T)[0, 1] == pytest.approx(wanted, abs=0.2)
    steps = rho[:, None] * y[:-1] + b[:, None] * X[1:]
    assert_split(fit.predict(), steps, 1.0)
    assert fit.predict().to_dataframe().index.tolist() == list(range(1, 12))
    assert len(fit.predict(np.r_[X, 1.0]).to_dataframe()) == 12
    np.testing.assert_allclose(
        fit.to_arviz().log_likelihood["y"][0], stats.norm.logpdf(y[1:], steps)
    )
    with pytest.raises(uq.UnsupportedError, match=r"fit\.forecast"):
        fit.predict([1.0, 2.0])
    with pytest.raises(uq.InputError, match="reads x"):
        fit.forecast(steps=2)


@pytest.mark.slow
def test_a_gaussian_hmm_is_forecast_as_its_joint_normal_says():
    def model(x, y):
        def noise(loc, sd):
            return dist.Normal(loc * torch.ones(1), sd).to_event(1)

        parts = (
            noise(0, 2.0),
            0.8 * torch.eye(1),
            noise(0, 0.5),
            torch.eye(1),
            noise(normal("m"), 0.3),
        )
        pyro.sample("y", dist.GaussianHMM(*parts, duration=len(y)), obs=y[:, None])

    fit, t = fitted(model, None), np.arange(1, 16)
    loading = np.tril(0.8 ** (t[:, None] - t)) / 2
    joint = 4 * np.outer(0.8**t, 0.8**t) + loading @ loading.T + 0.09 * np.eye(15)
    gain, m = np.linalg.solve(joint[:12, :12], joint[:12, 12:]), draws_of(fit, "m")[:, None]
    means, covariance = m + (Y - m) @ gain, joint[12:, 12:] - joint[12:, :12] @ gain
    pred, total = fit.forecast(steps=3), covariance + np.cov(means.T, ddof=0)
    np.testing.assert_allclose(pred.mean, means.mean(0))
    np.testing.assert_allclose(pred.sd**2, np.diag(total))
    assert pred.decompose().aleatoric_var[0] == pytest.approx(0.25 + 0.09)
    np.testing.assert_allclose(np.cov(pred.sample(8000, seed=0).values.T), total, atol=0.05)
    terms = fit.to_arviz().log_likelihood["y"].values[0]
    wanted = stats.multivariate_normal(cov=joint[:12, :12]).logpdf(Y - m)
    assert terms.shape == (200, 12) and terms.sum(1) == pytest.approx(wanted)


def kernel(a, b):
    return (-((a[:, None] - b) ** 2)).exp()


@pytest.mark.slow
@pytest.mark.parametrize("centred", [False, True])
def test_a_function_is_conditioned_on_its_fitted_values(centred):
    def model(x, y=None):
        root = torch.linalg.cholesky(kernel(x, x) + 1e-4 * torch.eye(len(x)))
        if centred:
            f = pyro.sample("f", dist.MultivariateNormal(0 * x, scale_tril=root))
        else:
            f = pyro.deterministic(
                "f", root @ pyro.sample("z", dist.Normal(0 * x, 1.0).to_event(1))
            )
        pyro.sample("y", dist.Normal(f, 0.3).to_event(1), obs=y)

    fit, new = fitted(model), np.array([0.2, 2.0, 9.0])
    a, b = torch.tensor(X), torch.tensor(new)
    gain = torch.linalg.solve(kernel(a, a) + 1e-4 * torch.eye(12), kernel(a, b)).numpy()
    means, own = draws_of(fit, "f") @ gain, 1 + 1e-4 - (gain * kernel(a, b).numpy()).sum(0)
    pred = fit.predict(new)
    np.testing.assert_allclose(pred.mean, means.mean(0), atol=1e-5)
    np.testing.assert_allclose(pred.decompose().aleatoric_var, 0.09)
    np.testing.assert_allclose(pred.decompose().epistemic_var, means.var(0) + own, rtol=0.08)
    far = fit.sample_functions(np.array([9.0, 9.05]), 100).values
    assert far.std() == pytest.approx(1, rel=0.3) and np.diff(far).std() < 0.1


def test_a_function_that_new_rows_would_change_is_refused():
    def model(x, y=None):
        z = pyro.sample("z", dist.Normal(0 * x, 1.0).to_event(1))
        pyro.sample("y", dist.Normal(kernel(x, x) @ z, 0.3).to_event(1), obs=y)

    with pytest.raises(uq.UnsupportedError, match="read later rows"):
        fitted(model, method=uq.MAP(steps=2, starts=1)).predict([0.0])


def test_new_rows_are_centred_as_the_training_rows_were():
    def model(x, y=None):
        pyro.sample(
            "y", dist.Normal(normal("b") * (x - x.mean()) / x.std(), 1.0).to_event(1), obs=y
        )

    fit = fitted(model, X + 10)
    assert_split(
        fit.predict([13.0]), draws_of(fit, "b")[:, None] * (3 - X.mean()) / X.std(ddof=1), 1
    )

    def ranked(x, y=None):
        pyro.sample("y", dist.Normal(normal("b") * x.argsort().argsort(), 1.0).to_event(1), obs=y)

    with pytest.warns(uq.UQWarning, match="which others are asked for"):
        fitted(ranked).predict([1.0, 2.0])


@pytest.mark.slow
def test_a_group_that_is_left_out_or_new_is_drawn_from_its_population():
    def model(x, y=None):
        slope = normal("slope")
        with pyro.plate("clinic", int(x["clinic"].max()) + 1):
            level = normal("level", 2.0)
        with pyro.plate("row", len(x["dose"])):
            mean = slope * x["dose"] + level[x["clinic"]] + normal("own", 0.5)
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    table, method = pd.DataFrame({"dose": X, "clinic": np.arange(12) % 3}), uq.Laplace(draws=2000)
    named = fitted(model, table, method=method, groups="clinic")
    coded = fitted(model, dict(table.items()), method=method)
    for pred in (
        named.predict(pd.DataFrame({"dose": [0.0]})),
        coded.predict({"dose": [0.0], "clinic": [3]}),
    ):
        split = pred.decompose()
        assert split.aleatoric_var.item() == pytest.approx(1.25, rel=1e-3)
        assert split.epistemic_var.item() == pytest.approx(4, rel=0.12)
    known = coded.predict({"dose": [0.0], "clinic": [1]})
    assert_split(known, draws_of(coded, "level")[:, [1]], 1.25)


def test_derived_sites_and_other_outcomes_are_exported_at_new_rows():
    def model(x, y=None):
        b = normal("b")
        with pyro.plate("row", len(x)):
            u = pyro.sample("u", dist.Normal(b * x, 1.0), obs=y and y["u"])
            pyro.sample(
                "v", dist.Normal(pyro.deterministic("twice", 2 * u), 0.01), obs=y and y["v"]
            )

    data = fitted(model, y={"u": Y, "v": 2 * Y}, target="v").to_arviz([0.0, 1.0])
    np.testing.assert_allclose(data.predictions["twice"], 2 * data.predictions["u"])
    assert data.predictions["u"][..., 0].std() == pytest.approx(1, rel=0.2)
    for group in (data.predictions, data.posterior_predictive):
        np.testing.assert_allclose(group["v"], 2 * group["u"], atol=0.05)


def test_masked_rows_are_left_out_and_scales_are_not_in_the_terms():
    def model(x, y=None):
        b = normal("b")
        with (
            pyro.plate("row", len(x)),
            pyro.poutine.mask(mask=x > 0),
            pyro.poutine.scale(scale=0.5),
        ):
            pyro.sample("y", dist.Normal(b * x, 1.0), obs=y)

    fit = fitted(model, y=np.where(X > 0, Y, 99.0))
    assert_split(fit.predict([-1.0]), -draws_of(fit, "b")[:, None], 1.0)
    data, wanted = fit.to_arviz(), stats.norm.logpdf(Y, draws_of(fit, "b")[:, None] * X)[:, X > 0]
    np.testing.assert_allclose(data.log_likelihood["y"][0], wanted)
    assert data.log_likelihood["row"].values.tolist() == np.flatnonzero(X > 0).tolist()
    assert np.isnan(data.observed_data["y"].values).tolist() == (X <= 0).tolist()
    assert leave_one_out(fit).counts.tolist() == (X > 0).tolist()


@pytest.mark.slow
def test_compare_repeats_weighted_rows_and_keeps_to_the_rows_that_all_fits_count():
    def lagged(k):
        def model(x, y):
            pyro.sample("y", dist.Normal(normal("b", 0.1) * y[:-k], 3.0).to_event(1), obs=y[k:])

        return model

    def line(x, y):
        pyro.sample("y", dist.Normal(normal("b", 0.1) * x, 3.0).to_event(1), obs=y)

    fits = {k: fitted(lagged(k)) for k in (1, 2)}
    with pytest.warns(uq.UQWarning, match="the 10 they share"):
        table = uq.compare(fits)
    assert table.nll[1] == pytest.approx(-leave_one_out(fits[1]).log_density[1:].mean())
    counts = np.arange(12) % 4
    both = fitted(line, weights=counts), fitted(line, X.repeat(counts), Y.repeat(counts))
    found, wanted = (uq.compare({"": fit})[["nll", "nll_se"]] for fit in both)
    np.testing.assert_allclose(found, wanted, rtol=1e-4)
    with pytest.raises(uq.InputError, match="different weights"):
        uq.compare({"weighted": both[0], "plain": fitted(line)})


def test_stacking_by_loo_repeats_weighted_rows():
    def model(x, y):
        pyro.sample("y", dist.Normal(normal("b", 1e-3) + x, 1.0).to_event(1), obs=y)

    y, counts = np.array([-9.0, 9.0]), np.array([3, 1])
    fits = [fitted(model, np.full(2, centre), y, weights=counts) for centre in y]
    np.testing.assert_allclose(uq.stack(fits, weights="loo").weights, [0.75, 0.25], atol=1e-4)


def test_a_likelihood_that_is_one_factor_is_exported():
    def model(x, y):
        pyro.factor("fit", -(y - normal("b") * x).square())

    fit = fitted(model)
    wanted = -((Y - draws_of(fit, "b")[:, None] * X) ** 2)
    np.testing.assert_allclose(fit.to_arviz().log_likelihood["fit"][0], wanted)


def test_a_truncation_is_in_the_log_score_and_warned_of():
    def model(x, y=None):
        fn = dist.Normal(normal("b") * x, 1.0)
        with pyro.plate("row", len(x)):
            pyro.sample("y", fn, obs=y)
            pyro.factor("above_zero", -(1 - fn.cdf(0 * x)).log())

    fit = fitted(model, y=abs(Y))
    with pytest.warns(uq.UQWarning, match="includes the factor 'above_zero'"):
        pred = fit.predict([-1.0])
    b = draws_of(fit, "b")
    wanted = np.log(stats.truncnorm.pdf(0.4, b, np.inf, -b).mean())
    assert pred.log_prob([0.4]).item() == pytest.approx(wanted)


def test_censoring_that_is_declared_is_scored_by_its_tail():
    def model(x, y=None, whole=True):
        fn = dist.Normal(normal("b") * x, 1.0)
        at_limit = torch.zeros(len(x), dtype=torch.bool) if y is None else y <= 0
        with pyro.plate("row", len(x)):
            pyro.sample("y", fn.mask(~at_limit), obs=y, infer={"censored": -1 * at_limit})
            if whole:
                pyro.factor("below", fn.cdf(0 * x).log() * at_limit)

    fit = fitted(model, y=Y.clip(0))
    b = draws_of(fit, "b")
    wanted = np.log([stats.norm.cdf(0, b).mean(), stats.norm.pdf(2, b).mean()])
    np.testing.assert_allclose(fit.predict([1.0, 1.0]).log_prob([0.0, 2.0]), wanted)
    terms = np.where(
        Y > 0, stats.norm.logpdf(Y, b[:, None] * X), stats.norm.logcdf(0, b[:, None] * X)
    )
    np.testing.assert_allclose(fit.to_arviz().log_likelihood["y"][0], terms, atol=1e-9)
    with pytest.warns(uq.UQWarning, match="leaves them out"):
        uq.describe(lambda x, y: model(x, y, whole=False), X, Y.clip(0))
