"""``obs_mask=``, NaN in the data, and masks, scales and factors of the wrong shape."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from scipy import special, stats

import pyrouq as uq
from pyrouq.fitting import bind
from tests.oracles import assert_draws_match, line_posterior
from tests.program.test_posteriors import line_data

X, Y = line_data()
SEEN = np.arange(50) % 5 > 0
GAPPY_X, GAPPY_Y = np.where(SEEN, X, np.nan), np.where(SEEN, Y, np.nan)


def slope():
    return pyro.sample("slope", dist.Normal(0.0, 2.0))


def exact(model, x, y, **options):
    """Laplace's is the posterior itself here."""
    return uq.fit(model, x, y, method="laplace", seed=0, compile=False, **options)


def assert_slope(fit, mean, sd):
    found = fit.posterior["slope"]
    assert (found.mean().item(), found.std().item()) == pytest.approx((mean, sd), rel=2e-3)


def by_obs_mask(x, y=None):
    b = slope()
    with pyro.plate("row", len(x)):
        pyro.sample("y", dist.Normal(b * x, 0.5), obs=y, obs_mask=None if y is None else ~y.isnan())


def by_handler(x, y=None):
    b = slope()
    with pyro.plate("row", len(x)), poutine.mask(mask=~(x if y is None else x + y).isnan()):
        pyro.sample("y", dist.Normal(b * x, 0.5), obs=y)


def by_method(x, y):
    pyro.sample("y", dist.Normal(slope() * x, 0.5).mask(~(x + y).isnan()).to_event(1), obs=y)


def by_factor(x, y):
    terms = -2 * (y - slope() * x) ** 2
    pyro.factor("y", torch.where(terms.isnan(), 0.0, terms))


@pytest.mark.parametrize(
    ("model", "x", "y"),
    [
        (by_obs_mask, X, GAPPY_Y),
        *((model, X, GAPPY_Y) for model in (by_handler, by_method, by_factor)),
        *((model, GAPPY_X, Y) for model in (by_handler, by_method, by_factor)),
    ],
)
def test_masked_rows_are_left_out(model, x, y):
    assert_slope(exact(model, x, y), *line_posterior(X[SEEN], Y[SEEN]))


def test_missing_outcomes_are_imputed_predicted_and_not_scored():
    fit, (mean, sd) = exact(by_obs_mask, X, GAPPY_Y), line_posterior(X[SEEN], Y[SEEN])
    completed = fit.posterior["y_unobserved"]
    assert (completed.values[..., SEEN] == Y[SEEN]).all()
    assert_draws_match(completed[..., 5], mean * X[5], np.hypot(sd * X[5], 0.5))
    assert fit.predict([2.0]).mean.item() == pytest.approx(2 * mean, rel=1e-3)
    assert fit.to_arviz()["log_likelihood"]["y"].shape[-1] == SEEN.sum()


def with_missing_input(x, y=None):
    b = slope()
    with pyro.plate("row", len(x)):
        x = pyro.sample("x", dist.Normal(0.0, 1.0), obs=x, obs_mask=~x.isnan())
        pyro.sample("y", dist.Normal(b * x, 0.5), obs=y)


@pytest.mark.slow
def test_a_missing_input_is_integrated_out():
    grid = np.linspace(1, 3, 2001)[:, None]
    rows = stats.norm.logpdf(Y, grid * X * SEEN, np.hypot(0.5, grid * ~SEEN))
    weights = special.softmax(rows.sum(1) + stats.norm.logpdf(grid[:, 0], 0, 2))
    b = grid[:, 0]
    mean, sd = weights @ b, np.sqrt(weights @ b**2 - (weights @ b) ** 2)
    fit = uq.fit(with_missing_input, GAPPY_X, Y, seed=0)
    assert fit.diagnose().ok
    assert_draws_match(fit.posterior["slope"], mean, sd)
    imputed = fit.posterior["x_unobserved"][..., 5].mean().item()
    assert imputed == pytest.approx(weights @ (b / (b**2 + 0.25)) * Y[5], abs=0.02)
    pred = fit.predict([1.0, np.nan])
    np.testing.assert_allclose(pred.mean, [mean, 0], atol=0.03)
    np.testing.assert_allclose(pred.sd, np.hypot(0.5, [sd, mean]), rtol=0.02)


def test_a_missing_category_is_summed_out():
    def model(x, y):
        b = slope()
        with pyro.plate("row", len(x)):
            x = pyro.sample("x", dist.Categorical(torch.ones(2)), obs=x, obs_mask=~x.isnan())
            pyro.sample("y", dist.Normal(b * x, 0.5), obs=y)

    x, grid = 1.0 * (X > 0), np.linspace(0, 3, 3001)[:, None]
    either = (stats.norm.pdf(Y, 0, 0.5) + stats.norm.pdf(Y, grid, 0.5)) / 2
    rows = np.where(SEEN, stats.norm.pdf(Y, grid * x, 0.5), either)
    mode = grid[(np.log(rows).sum(1) - grid[:, 0] ** 2 / 8).argmax(), 0]
    fit = uq.fit(model, np.where(SEEN, x, np.nan), Y, method="map", seed=0, compile=False)
    assert fit.posterior["slope"].item() == pytest.approx(mode, abs=2e-3)


def test_a_nan_that_reaches_the_density_is_refused_by_its_row():
    x = pd.Series(np.where(np.arange(50) == 7, np.nan, X), np.arange(100, 150))
    with pytest.raises(uq.InputError, match=r"x is nan in row 107.*'y'"):
        bind(by_obs_mask, x, GAPPY_Y)
    with pytest.raises(uq.InputError, match="x is nan in row 1"):
        bind(by_handler, GAPPY_X, Y).encode([1.0, np.nan])


def test_only_masked_values_may_lie_outside_the_support():
    def model(x, y):
        pyro.sample("y", dist.Exponential(slope().exp()).mask(x), obs=y)

    bind(model, [True, False], [1.0, -1.0])
    with pytest.raises(uq.InputError, match=r"-2\.0 in row 0"):
        bind(model, [True, False], [-2.0, -1.0])


def test_a_masked_nan_is_not_handed_on_as_a_number():
    def model(x, y):
        with pyro.plate("row", len(x)):
            x = pyro.sample("x", dist.Normal(0.0, 1.0).mask(~x.isnan()), obs=x)
            pyro.sample("y", dist.Normal(slope() * x, 0.5), obs=y)

    with pytest.raises(uq.InputError, match="x is nan in row 0"):
        bind(model, GAPPY_X, Y)


@pytest.mark.parametrize(
    "handler", [lambda m: poutine.mask(mask=m > 1), lambda m: poutine.scale(scale=m)]
)
def test_a_column_as_a_mask_or_a_scale_counts_each_row_once(handler):
    def model(x, y):
        b = slope()
        with pyro.plate("row", len(y)), handler(x["count"]):
            pyro.sample("y", dist.Normal(b * x["x"], 0.5), obs=y)

    times = (
        1 + SEEN
        if isinstance(handler(torch.ones(1)), poutine.scale_messenger.ScaleMessenger)
        else 1 * SEEN
    )
    fit = exact(model, {"x": X, "count": 1.0 + SEEN[:, None]}, Y)
    assert_slope(fit, *line_posterior(X.repeat(times), Y.repeat(times)))


def factored(terms, plated=True):
    def model(x, y):
        each = terms(dist.Normal(slope() * x, 0.5), y)
        with pyro.plate("row", len(x)) if plated else poutine.scale(scale=1.0):
            pyro.factor("fit", each)

    return model


def masked_event(x, y):
    with poutine.mask(mask=x > 0):
        pyro.sample("y", dist.Normal(0.0, 1.0).expand([50]).to_event(1), obs=y)


@pytest.mark.parametrize(
    ("model", "y", "message"),
    [
        (factored(lambda fn, y: fn.log_prob(y).sum()), Y, "already a sum"),
        (factored(lambda fn, y: fn.log_prob(y)[:, None]), Y, "they are a column"),
        (factored(lambda fn, y: fn.log_prob(y)), Y[:, None], "pairs every row"),
        (factored(lambda fn, y: fn.log_prob(y).sum(), False), Y[:, None], "pairs every row"),
        (masked_event, Y, "mask of 'y'.*50 times"),
    ],
)
def test_terms_that_would_count_many_times_are_refused(model, y, message):
    with pytest.raises(uq.InputError, match=message):
        bind(model, X, y)


@pytest.mark.parametrize(
    "terms",
    [
        lambda fn, y: fn.log_prob(y).mean(),
        lambda fn, y: fn.log_prob(y).sum() / len(y),
        lambda fn, y: fn.log_prob(y[:, None]).diagonal(),
    ],
)
def test_terms_that_count_once_are_taken(terms):
    assert_slope(exact(factored(terms), X, Y), *line_posterior(X, Y))
