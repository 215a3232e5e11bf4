"""Programs whose rows hang together in a way that half of the training rows would not show."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import pyrouq as uq
from pyrouq.errors import UnsupportedError, UQWarning
from pyrouq.fitting.left_out import left_out_terms

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

RNG = np.random.default_rng(0)
X, NOISE = RNG.normal(size=(2, 12))
Y = 2 * X + NOISE


def fitted(model, x, y=Y, draws=10, **options):
    bound = uq.fitting.bind(model, x, y, **options)
    return uq.fitting.fit_bound(bound, uq.Laplace(draws=draws), seed=0, compile=False)


def draws_of(fit, name):
    return fit.posterior[name].values[0]


def normal(name, sd=1.0, *shape):
    return pyro.sample(name, dist.Normal(0.0, sd).expand(shape).to_event(len(shape)))


def observe(mean, y, sd=1.0, name="y"):
    with pyro.plate(f"rows of {name}", len(mean)):
        return pyro.sample(name, dist.Normal(mean, sd), obs=y)


@pytest.mark.parametrize(
    ("x", "scaled"),
    [
        (np.tile([2000, 2001, 2002], 4), lambda x, of: x - of.min()),
        (np.arange(12.0), lambda x, of: x - of.min()),
        (np.tile([1.0, 2.0, 4.0], 4), lambda x, of: x / of.max()),
        (np.r_[1.0:12, -1], lambda x, of: x - of[of > 0].mean()),
    ],
)
def test_a_summary_that_some_rows_share_is_held(x, scaled):
    fit, new = fitted(lambda x, y: observe(normal("b") * scaled(x, x), y), x), x[1:3] + 5
    np.testing.assert_allclose(fit.predict(new).mean, draws_of(fit, "b").mean() * scaled(new, x))


def test_a_summary_is_held_in_a_row_effects_prior_and_behind_a_point_at_zero():
    def model(x, y=None):
        observe(observe(pyro.param("b", torch.zeros(())) * (x - x.mean()), None, name="u"), y)

    fit, new = fitted(model, X), np.array([3.0, 4.0])
    np.testing.assert_allclose(fit.predict(new).mean, fit.points["b"] * (new - X.mean()), 1e-3)


def test_a_size_follows_the_rows_where_an_origin_is_held():
    def model(year, y=None):
        time = year - year.min()
        observe(normal("step", 3.0, int(time.max()) + 1).cumsum(0)[time], y)

    fit = fitted(model, np.tile([2000, 2001, 2002], 4))
    mean = fit.predict(np.array([2002, 2003])).mean.values
    assert mean[0] == pytest.approx(draws_of(fit, "step").sum(1).mean())


def test_codes_that_the_model_makes_itself_are_warned_of():
    def model(label, y=None):
        observe(normal("a", 1.0, 2)[label.unique(return_inverse=True)[1]], y)

    with pytest.warns(UQWarning, match="rows read each other"):
        fitted(model, np.tile([10, 20], 6)).predict(np.array([20]))


def test_a_summary_of_x_does_not_excuse_reading_y():
    def model(x, y):
        observe(x - x.mean(), y[:, 0], name="m")
        observe(normal("b") * y[:, 0], y[:, 1])

    with pytest.raises(UnsupportedError, match="reads y itself"):
        fitted(model, X, np.c_[X, Y], target="y").predict([1.0])


def test_a_cell_imputed_in_the_first_row_is_that_rows_own():
    def model(x, y=None):
        gaps, filled = x.isnan(), x.clone()
        filled[gaps] = normal("cell", 1.0, int(gaps.sum()))
        observe(normal("b") * filled, y)

    for gaps in ([0], [1, 9]):
        x = X.copy()
        x[gaps] = np.nan
        account = uq.fitting.bind(model, x, Y).account
        assert (account["cell"].role, account.order) == ("row effect", "apart")


def test_a_number_of_rows_among_the_arguments_follows_the_rows(tmp_path):
    def trend(n, period, y=None):
        observe(normal("b") * torch.arange(n) / period, y)

    fit = fitted(trend, None, None, args=(12, 12, Y))
    fit.save(tmp_path / "fit.nc")
    expected = draws_of(fit, "b").mean() * np.arange(15) / 12
    np.testing.assert_allclose(fit.predict(args=(15, 12)).mean, expected)
    np.testing.assert_allclose(
        uq.load(tmp_path / "fit.nc", model=trend).forecast(steps=3).mean, expected[12:]
    )


def test_a_size_that_is_written_into_the_model_has_no_forecast():
    fit = fitted(lambda x, y: observe(normal("b") * torch.arange(12), y), None)
    with pytest.raises(UnsupportedError, match="must run on 15 rows"):
        fit.forecast(steps=3)


def test_a_new_level_of_a_joint_normal_is_drawn_given_the_fitted():
    def walk(time, y=None):
        steps = 1.0 + torch.arange(int(time.max()) + 1)
        prior = dist.MultivariateNormal(0 * steps, steps.minimum(steps[:, None]))
        observe(pyro.sample("level", prior)[time], y, 0.01)

    time = np.tile([0, 1, 2], 4)
    pred = fitted(walk, time, 5.0 * time, draws=400).predict(np.array([3, 6]))
    np.testing.assert_allclose(pred.mean, 10, atol=0.35)
    np.testing.assert_allclose(pred.sd, [1, 2], rtol=0.12)


@pytest.mark.parametrize("options", [{}, {"groups": "g"}])
@pytest.mark.parametrize("term", ["w", "smooth"])
def test_what_a_new_level_does_not_heed_is_warned_of(term, options):
    def model(x, y=None):
        with pyro.plate("g", int(x["g"].max()) + 1):
            level = normal("level")
        if term == "w":
            observe(level[x["g"]], x["w"], name="w")
        else:
            pyro.factor("smooth", -level.diff().square().sum())
        observe(level[x["g"]], y)

    fit = fitted(model, {"g": np.tile([0, 1, 2], 4), "w": X}, **options)
    fit.predict({"g": [2], "w": [1.0]})
    with pytest.warns(UQWarning, match=f"without what '{term}' says"):
        fit.predict({"g": [3], "w": [1.0]})


def test_an_observed_markov_chain_is_rolled_forward():
    def chain(x, y):
        moves = pyro.sample("moves", dist.Dirichlet(torch.ones(3, 3)).to_event(1))
        with pyro.plate("time", len(y) - 1):
            pyro.sample("y", dist.Categorical(moves[y[:-1]]), obs=y[1:])

    fit = fitted(chain, None, np.tile([0, 1, 2], 4))
    moves = draws_of(fit, "moves")
    expected = [moves[:, 2].mean(0), (moves @ moves)[:, 2].mean(0)]
    np.testing.assert_allclose(fit.forecast(steps=2).probs, expected, atol=0.02)


def test_a_series_with_a_site_for_its_first_value_is_forecast():
    def series(x, y):
        rho = normal("rho")
        pyro.sample("first", dist.Normal(0.0, 1.0), obs=y[0])
        observe(rho * y[:-1], y[1:])

    fit = fitted(series, None)
    expected = (draws_of(fit, "rho")[:, None] ** [1, 2]).mean(0) * Y[-1]
    np.testing.assert_allclose(fit.forecast(steps=2).mean, expected, atol=1e-6)


def test_a_scan_over_y_is_forecast():
    def smoothed(x, y):
        weight = pyro.sample("weight", dist.Beta(2.0, 2.0))
        observe(uq.scan(lambda level, v: (level + weight * (v - level), level), 0.0, y)[1], y)

    fit, level = fitted(smoothed, None), 0.0
    for value in Y:
        level += draws_of(fit, "weight") * (value - level)
    np.testing.assert_allclose(fit.forecast(steps=2).mean, level.mean(), atol=1e-6)


@pytest.mark.parametrize("rows", [lambda x: x.argsort(), lambda x: slice(-2)])
def test_rows_that_the_model_sorts_or_cuts_are_not_mislabelled(rows):
    fit = fitted(lambda x, y: observe(normal("b") * x[rows(x)], y[rows(x)]), X)
    with pytest.raises(UnsupportedError, match="in another order, or without the last"):
        fit.predict()


@pytest.mark.parametrize(
    ("term", "role"),
    [
        (lambda b, x: -((b * x.std()) ** 2), "prior term"),
        (lambda b, x: -len(x) * torch.special.log_ndtr(b), "likelihood term"),
        (lambda b, x: -torch.special.log_ndtr(b * x).sum(), "likelihood term"),
    ],
)
def test_a_factor_without_y_is_a_likelihood_term_if_it_adds_up_over_the_rows(term, role):
    def model(x, y=None):
        b = normal("b")
        pyro.factor("term", term(b, x))
        observe(b * x, y)

    assert uq.describe(model, X, Y).role["term"] == role


def test_a_factor_that_measures_a_row_effect_is_as_an_input():
    def model(x, y=None):
        true = normal("true", 1.0, len(x))
        pyro.factor("measured", dist.Normal(true, 0.5).log_prob(x))
        observe(normal("b") * true, y)

    fit = fitted(model, X)
    b = draws_of(fit, "b")[:, None]
    expected = stats.norm(0.8 * b * X, np.sqrt(0.2 * b**2 + 1)).logpdf(Y)
    np.testing.assert_allclose(left_out_terms(fit.evaluator).log_prob, expected, atol=1e-4)
    np.testing.assert_allclose(fit.predict([1.0]).mean, 0.8 * b.mean(), 1e-4)


def test_loo_of_a_mixture_with_a_missing_outcome():
    def model(x, y=None):
        b = normal("b")
        with pyro.plate("row", len(x)):
            sd = 0.5 + 4 * pyro.sample("wild", dist.Bernoulli(0.1))
            seen = None if y is None else ~y.isnan()
            pyro.sample("y", dist.Normal(b * x, sd), obs=y, obs_mask=seen)

    fit = fitted(model, X, np.r_[np.nan, Y[1:]])
    tame, wild = (stats.norm(draws_of(fit, "b")[:, None] * X, sd).pdf(Y) for sd in (0.5, 4.5))
    terms = left_out_terms(fit.evaluator).log_prob
    np.testing.assert_allclose(terms[:, 1:], np.log(0.9 * tame + 0.1 * wild)[:, 1:], atol=1e-4)
