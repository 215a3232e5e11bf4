import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
from scipy import stats
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sk

import pyrouq as uq
from pyrouq.fitting.design import sample_functions, suggest
from tests.gp.closed_form import wavy

X, Y = wavy(8)
GRID = np.linspace(-4, 4, 161)[:, None]


def known(**settings):
    kernel, head = uq.kernels.Matern52(1.0, variance=1.0), uq.heads.Gaussian(noise_sd=0.1)
    return uq.GP(kernel, head=head, standardize=False, **settings)


def peer(x=X, y=Y, alpha=0.01):
    return GaussianProcessRegressor(sk.Matern(1.0, nu=2.5), alpha=alpha, optimizer=None).fit(x, y)


@pytest.fixture(scope="module")
def gp():
    return uq.fit(known(), X, Y, seed=0)


def line(x, y=None):
    level, slope = pyro.sample("w", dist.Normal(0.0, 3.0).expand([2]).to_event(1))
    with pyro.plate("row", len(x)):
        pyro.sample("y", dist.Normal(level + slope * x, 0.5), obs=y)


@pytest.fixture(scope="module")
def straight():
    x = np.linspace(-1, 1, 20)
    return uq.fit(line, x, 2 * x, method="laplace", seed=0)


def test_each_pick_has_the_most_variance_given_the_earlier_ones(gp):
    picks, x, alpha = suggest(gp, GRID, 5), X, np.full(len(X), 0.01)
    for pick in picks:
        model = peer(x, np.zeros(len(x)), alpha)
        at_pick, everywhere = (model.predict(t, return_std=True)[1] for t in (pick[None], GRID))
        assert at_pick[0] == pytest.approx(everywhere.max(), rel=1e-3)
        x, alpha = np.vstack([x, pick]), np.append(alpha, 1e-9)


@pytest.mark.parametrize("maximize", [False, True])
def test_expected_improvement_is_the_closed_form(gp, maximize):
    sign, (mean, sd) = 1 if maximize else -1, peer().predict(GRID, return_std=True)
    z = (sign * mean - (sign * peer().predict(X)).max()) / sd
    wanted = sd * (z * stats.norm.cdf(z) + stats.norm.pdf(z))
    picks = suggest(gp, GRID, 3, criterion="ei", maximize=maximize, positions=True)
    assert picks[0] == wanted.argmax()
    assert np.diff(np.sort(picks)).min() > 2


def test_a_hopeless_best_value_still_ranks_the_rows(gp):
    sd = peer().predict(GRID, return_std=True)[1]
    assert suggest(gp, GRID, criterion="ei", best=-1e4, positions=True)[0] == sd.argmax()


def test_any_model_spreads_its_batch_and_repeats_no_row(straight):
    candidates = np.tile(np.linspace(-3, 4, 71), 3)
    picks = suggest(straight, candidates, 6)
    assert picks[0] == 4 and picks[1] == -3 and len(set(picks)) == 6
    assert suggest(straight, candidates, criterion="ei", maximize=True)[0] == 4


def test_a_table_keeps_its_labels():
    table = pd.DataFrame({"dose": X[:, 0]})
    candidates = pd.DataFrame({"dose": [X[0, 0], 9.0, 9.001, -4.5]}, index=list("abcd"))
    picks = suggest(uq.fit(known(), table, Y, seed=0), candidates, 2)
    assert picks.index[0] in "bc" and picks.index[1] == "d"


def test_classes_go_by_epistemic_entropy_and_not_by_the_boundary():
    x = np.linspace(-2, 2, 150)
    y = np.random.default_rng(0).random(150) < stats.norm.cdf(x)
    kernel = uq.kernels.SquaredExponential(1.5, variance=4.0)
    fit = uq.fit(uq.GP(kernel, inducing=6), x, y, method=uq.SVI(steps=150), seed=0)
    assert sorted(suggest(fit, [-8.0, -8.1, -1.0, 0.0, 1.0, 8.0], 2))[1] == 8
    assert sample_functions(fit, [0.0, 1.0], 3).dims == ("draw", "row", "class")


def test_a_head_with_its_own_variance_still_spreads_its_batch():
    x, y = wavy(60)
    model = uq.BNN(head=uq.heads.Evidential(), hidden=[4])
    fit = uq.fit(model, x, y, method=uq.MAP(steps=100), seed=0)
    assert np.diff(np.sort(suggest(fit, GRID, 3)[:, 0])).min() > 0.5


def test_function_draws_have_the_posterior_covariance(gp):
    new, n = np.array([[-4.0], [-3.7], [0.0], [3.5]]), 3000
    draws = sample_functions(gp, new, n, seed=1).values
    mean, cov = peer().predict(new, return_cov=True)
    white = np.linalg.solve(np.linalg.cholesky(cov), (draws - mean).T)
    np.testing.assert_allclose(white.mean(1), 0, atol=4 / n**0.5)
    np.testing.assert_allclose(np.cov(white), np.eye(4), atol=4 * (2 / n) ** 0.5)


def test_function_draws_of_any_model_are_its_draws(straight):
    draws = sample_functions(straight, [0.0, 1.0, 2.0], 7)
    assert draws.shape == (7, 3) and draws.std("draw").min() > 0.01
    np.testing.assert_allclose(draws.diff("row", 2), 0, atol=1e-9)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"n": 0}, "n=0"),
        ({"n": 3}, "2 distinct rows"),
        ({"criterion": "best"}, "'uncertainty' or 'ei'"),
        ({"maximize": True}, "criterion='ei'"),
        ({"criterion": "ei", "best": np.nan}, "finite number"),
    ],
)
def test_bad_arguments(gp, arguments, message):
    with pytest.raises(uq.InputError, match=message):
        suggest(gp, [1.0, 1.0, 2.0], **arguments)


def test_a_point_fit_with_no_uncertainty_is_refused():
    fit = uq.fit(line, X[:, 0], Y, method="map", seed=0)
    with pytest.raises(uq.UnsupportedError, match="no epistemic uncertainty"):
        suggest(fit, GRID[:, 0])
