"""Every method, on a conjugate linear model, against the oracle that it names."""

from dataclasses import replace

import numpy as np
import pytest

import pyrouq as uq
from pyrouq.inference.registry import NAMED
from tests.inference import conjugate as truth
from tests.inference.conjugate import DESIGN, MEAN, NOISE, SD, X, Y
from tests.oracles import assert_draws_match

# Less work than the defaults, where that is still enough to tell right from wrong.
CHEAPER = {"hmc": {"chains": 2, "draws": 500, "warmup": 150}, "dropout": {"rate": 0.1}}
METHODS = {name: replace(method, **CHEAPER.get(name, {})) for name, method in NAMED.items()} | {
    "fullrank": uq.SVI("fullrank"),
    "lowrank": uq.SVI("lowrank"),
    "laplace-full": uq.Laplace("full"),
    "laplace-kronecker": uq.Laplace("kronecker"),
    "laplace-diagonal": uq.Laplace("diagonal"),
}


def close(draws, mean, sd, mean_within=0.15, sd_within=0.12):
    """The defaults are four times the error that 2,000 noisy gradients leave in a guide."""
    draws = draws.reshape(-1, draws.shape[-1])
    assert np.abs((draws.mean(0) - mean) / sd).max() < mean_within
    np.testing.assert_allclose(draws.std(0), sd, rtol=sd_within)


def posterior(fit, draws):
    if fit.draws.kind != "chains":
        return close(draws, MEAN, SD)
    for i in range(3):
        assert_draws_match(draws[..., i], MEAN[i], SD[i], sd_within=0.15)


def meanfield(fit, draws):
    close(draws, MEAN, truth.MEANFIELD_SD)


def mode(fit, draws):
    np.testing.assert_allclose(draws, np.broadcast_to(MEAN, draws.shape), atol=2e-3)


def bootstrap(fit, draws):
    """The sandwich formula. With 50 members, a mean is good to 0.14 sd and an sd to 10%."""
    scores = DESIGN * ((Y - DESIGN @ MEAN) / NOISE**2)[:, None]
    bread = np.linalg.inv(truth.PRECISION)
    sd = np.diag(bread @ np.cov(scores.T) @ bread * len(Y)) ** 0.5
    close(draws, MEAN, sd, mean_within=0.57, sd_within=0.4)


def dropout(fit, draws):
    """Masks on a linear model's inputs are a ridge penalty (Wager, Wang and Liang 2013)."""
    odds = fit.info["rate"] / (1 - fit.info["rate"])
    mean, _ = truth.posterior(extra=np.diag([*odds * (X**2).sum(0), 0]) / NOISE**2)
    assert np.abs((draws - mean) / SD).max() < 0.3 < np.abs((MEAN - mean) / SD).max() / 3
    spread = fit.predict(X).decompose().epistemic_var
    np.testing.assert_allclose(spread, odds * X**2 @ mean[:2] ** 2, rtol=0.35)


def path(fit, draws):
    """The same optimiser in NumPy, for five times as long. SWAG saw 100 points of its path."""
    rng, w, first, second, seen = np.random.default_rng(0), MEAN, 0, 0, []
    for _ in range(2500):
        for rows in rng.permutation(len(Y)).reshape(4, -1):
            slope = 4 * DESIGN[rows].T @ (Y[rows] - DESIGN[rows] @ w) / NOISE**2 - w
            first, second = 0.9 * first + 0.1 * slope, 0.99 * second + 0.01 * slope**2
            w = w + fit.info["learning_rate"] * first / np.sqrt(second)
            seen.append(w)
    close(draws, MEAN, np.std(seen[1000:], 0), mean_within=0.6, sd_within=0.4)


ORACLES = {f.__name__: f for f in (posterior, meanfield, mode, bootstrap, dropout, path)}


@pytest.mark.parametrize("name", METHODS)
def test_matches_its_oracle_and_survives_a_file(name, tmp_path):
    method = METHODS[name]
    fit = uq.fit(truth.packaged(), X, Y, method=method, seed=0)
    ORACLES[method.oracle](fit, truth.weights_of(fit))
    assert fit.info["gradient_evaluations"] > 0
    fit.save(tmp_path / "fit.nc")
    again = uq.load(tmp_path / "fit.nc")
    np.testing.assert_allclose(again.predict(X[:3]).sd, fit.predict(X).sd[:3], rtol=1e-5)
