"""Weights, measurement errors, offsets, noisy inputs and groups, through a fit."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import pyrouq as uq

rng = np.random.default_rng(0)
N = 60
X = rng.normal(size=(N, 2))
Y = X @ [2.0, -1.0] + 0.5 + 0.3 * rng.normal(size=N)
DESIGN = np.c_[X, np.ones(N)]
EAGER = {"seed": 0, "compile": False}


def linear(head=None):
    head = head or uq.heads.Gaussian(noise_sd=0.3)
    return uq.BNN(hidden=[], head=head, prior=dist.Normal(0.0, 2.0), standardize=False)


def coefficients(fit):
    return np.r_[fit.posterior["0.weight"].values.ravel(), fit.posterior["0.bias"].values.ravel()]


@pytest.fixture(scope="module")
def line():
    return uq.fit(linear(), pd.DataFrame(X, columns=["a", "b"]), Y, method="map", **EAGER)


def test_weight_two_is_a_repeated_row():
    weights = 1 + np.arange(N) % 2
    weighted = uq.fit(linear(), X, Y, weights=weights, method="map", **EAGER)
    repeated = uq.fit(linear(), X.repeat(weights, 0), Y.repeat(weights), method="map", **EAGER)
    assert np.allclose(coefficients(weighted), coefficients(repeated), atol=1e-3)


@pytest.mark.parametrize(
    "method", [uq.MAP(), uq.MAP(batch_size=15, steps=1500, learning_rate=0.03)]
)
def test_per_row_arguments_stay_with_their_rows(method):
    """Against weighted least squares, with rows that are dropped and then minibatched."""
    local = np.random.default_rng(1)
    weights, y_sd, offset = local.uniform(0, 3, N), local.uniform(0, 2, N), local.normal(0, 5, N)
    y = pd.Series(Y + offset + y_sd * local.normal(size=N)).mask(np.arange(N) % 7 == 0)
    given = {"weights": weights, "y_sd": y_sd, "offset": offset}
    fit = uq.fit(linear(), pd.DataFrame(X), y, method=method, seed=0, **given)
    precision = np.where(y.isna(), 0, weights / (0.3**2 + y_sd**2))
    gram = DESIGN.T * precision @ DESIGN + np.eye(3) / 4
    exact = np.linalg.solve(gram, DESIGN.T * precision @ (y - offset).fillna(0).to_numpy())
    sd = np.sqrt(np.diag(np.linalg.inv(gram)))
    assert (np.abs(coefficients(fit) - exact) < (0.5 if method.batch_size else 0.01) * sd).all()


def test_a_poisson_offset_is_the_log_of_exposure():
    exposure = np.random.default_rng(2).uniform(10, 5000, N)
    counts = np.random.default_rng(3).poisson(0.2 * exposure)
    model = uq.BNN(hidden=[], head=uq.heads.Poisson())
    fit = uq.fit(model, np.ones(N), counts, offset=np.log(exposure), method="map", **EAGER)
    rate = counts.sum() / exposure.sum()
    assert np.allclose(
        fit.predict([1.0, 1.0], offset=np.log([1, 50])).mean, [rate, 50 * rate], 1e-3
    )


@pytest.mark.parametrize("x_sd", [{"b": 0.2, "a": 0.1}, [0.1, 0.2], np.tile([0.1, 0.2], (5, 1))])
def test_input_noise_is_aleatoric_and_follows_the_slope(line, x_sd):
    table, (a, b, _) = pd.DataFrame(X[:5], columns=["a", "b"]), coefficients(line)
    plain, noisy = line.predict(table), line.predict(table, x_sd=x_sd)
    sd = np.sqrt(0.3**2 + (0.1 * a) ** 2 + (0.2 * b) ** 2)
    assert np.allclose(noisy.mean, plain.mean, atol=1e-5)
    assert np.allclose(noisy.decompose().aleatoric_var, sd**2, rtol=1e-4)
    assert np.allclose(noisy.cdf(plain.mean + sd), stats.norm.cdf(1), atol=0.01)
    assert np.allclose(noisy.sample(4000, seed=0).std("sample"), sd, rtol=4 / 8000**0.5)
    assert np.allclose(noisy.log_prob(plain.mean), stats.norm(0, sd).logpdf(0), atol=0.05)


def test_input_noise_is_in_the_users_units_and_blurs_classes():
    x = pd.DataFrame({"size": 1000 * X[:, 0], "kind": ["p", "q"] * (N // 2)})
    fit = uq.fit(uq.BNN(hidden=[]), x, X[:, 0] > 0, method="map", **EAGER)
    row = pd.DataFrame({"size": [500.0], "kind": ["p"]})
    grid = row.loc[[0] * 400].assign(size=stats.norm(500, 600).ppf((np.arange(400) + 0.5) / 400))
    noisy = fit.predict(row, x_sd=600)
    assert np.allclose(noisy.probs, fit.predict(grid).probs.mean("row"), atol=0.02)
    assert np.allclose(noisy.decompose().epistemic_entropy, 0)


@pytest.mark.parametrize(
    ("x_sd", "message"), [(-1, "negative"), ({"c": 1}, "'c'"), ([1, 2, 3], "does not broadcast")]
)
def test_bad_input_noise_is_refused(line, x_sd, message):
    with pytest.raises(uq.InputError, match=message):
        line.predict(X[:5], x_sd=x_sd)


# Rubin (1981), in an order that is not the sorted one.
SCHOOLS = pd.DataFrame({"school": list("HBCDEFGA"), "sd": [15.0, 10, 16, 11, 9, 11, 10, 18]})
EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
NEW = pd.DataFrame({"school": ["ninth", "H", "tenth", "ninth"], "sd": [10.0, 15, 10, 10]})


def population():
    return pyro.sample("mu", dist.Normal(0.0, 5.0)), pyro.sample("tau", dist.HalfNormal(10.0))


def indexed(x, y=None):
    mu, tau = population()
    with pyro.plate("school", 8):
        theta = pyro.deterministic("theta", mu + tau * pyro.sample("z", dist.Normal(0.0, 1.0)))
    with pyro.plate("row", len(x["sd"])):
        pyro.sample("y", dist.Normal(theta[x["school"]], x["sd"]), obs=y)


def one_plate(x, y=None):
    mu, tau = population()
    with pyro.plate("school", len(x["sd"])):
        theta = pyro.deterministic("theta", mu + tau * pyro.sample("z", dist.Normal(0.0, 1.0)))
        pyro.sample("y", dist.Normal(theta, x["sd"]), obs=y)


def no_inverse_cdf(x, y=None):
    mu, tau = population()
    with pyro.plate("school", x["n_school"]):
        z = pyro.sample("z", dist.StudentT(1000.0, torch.zeros(x["n_school"])))
        theta = pyro.deterministic("theta", mu + tau * z)
    pyro.sample("y", dist.Normal(theta[x["school"]], x["sd"]), obs=y)


@pytest.mark.parametrize("model", [indexed, one_plate, no_inverse_cdf])
def test_the_ninth_school(model, tmp_path):
    method = uq.NUTS(chains=2, draws=500, warmup=150)
    fit = uq.fit(model, SCHOOLS, EFFECTS, groups="school", method=method, seed=0)
    posterior, pred = fit.posterior.stack(s=("chain", "draw")), fit.predict(NEW)
    means = pred.draws["mean"].values
    assert np.allclose(means[:, 1], posterior["theta"].sel(school="H"))
    assert posterior["theta"].mean("s").idxmax("school") in ("H", "G")
    # A new school is mu + tau z, with one z for all its rows and another for each other school.
    z = (means[:, [0, 2]] - posterior["mu"].values[:, None]) / posterior["tau"].values[:, None]
    assert np.array_equal(means[:, 0], means[:, 3])
    assert stats.kstest(z[:, 0], "norm").pvalue > 1e-3
    assert abs(np.corrcoef(z.T)[0, 1]) < 4 / len(z) ** 0.5
    split = pred.decompose()
    assert np.allclose(split.aleatoric_var, NEW["sd"] ** 2)
    assert np.allclose(split.epistemic_var, means.var(0))
    if model is not no_inverse_cdf:
        assert np.allclose(fit.predict(NEW[2:3]).draws["mean"][:, 0], means[:, 2])
    assert np.allclose(fit.predict().mean, fit.predict(SCHOOLS[::-1]).mean[::-1])
    fit.save(tmp_path / "fit.nc")
    assert np.allclose(uq.load(tmp_path / "fit.nc", model).predict(NEW).sd, pred.sd)


def test_a_new_level_with_no_population_is_refused():
    def unplated(x, y=None):
        theta = pyro.sample("theta", dist.Normal(0.0, 10.0).expand([8]).to_event(1))
        pyro.sample("y", dist.Normal(theta[x["school"]], x["sd"]), obs=y)

    fit = uq.fit(unplated, SCHOOLS, EFFECTS, groups="school", method="map", **EAGER)
    assert fit.predict(NEW[1:2]).mean.item() == pytest.approx(28 * 100 / 325, abs=1e-3)
    with pytest.raises(uq.UnsupportedError, match=r"inside pyro.plate\('school'"):
        fit.predict(NEW)


@pytest.mark.parametrize(
    ("model", "x", "groups", "message"),
    [
        (indexed, SCHOOLS, "town", "must be a column"),
        (indexed, SCHOOLS, SCHOOLS["school"], "name of a column"),
        (indexed, SCHOOLS.replace("C", None), "school", "empty in row 2"),
        (one_plate, SCHOOLS.replace("C", "B"), "school", "repeats its labels"),
    ],
)
def test_bad_groups_are_refused(model, x, groups, message):
    with pytest.raises(uq.InputError, match=message):
        uq.fit(model, x, EFFECTS, groups=groups)


def test_a_net_learns_group_effects_and_doubts_a_new_level(tmp_path):
    local = np.random.default_rng(4)
    level, shifts = np.arange(N) % 10, local.normal(0, 2, 10)
    x = pd.DataFrame({"dose": X[:, 0], "clinic": [f"c{i}" for i in level]})
    y = 2 * X[:, 0] + shifts[level] + 0.3 * local.normal(size=N)
    model, method = uq.BNN(hidden=[], head=uq.heads.Gaussian()), uq.NUTS(chains=2, draws=300)
    fit = uq.fit(model, x, y, groups="clinic", method=method, seed=0)
    effects = fit.posterior["clinic_effect"].mean(("chain", "draw")).squeeze()
    assert np.corrcoef(effects.sel(clinic=[f"c{i}" for i in range(10)]), shifts)[0, 1] > 0.98
    new = pd.DataFrame({"dose": 0.0, "clinic": ["c3", "elsewhere", "elsewhere"]})
    pred = fit.predict(new)
    known, unknown, _ = np.sqrt(pred.decompose().epistemic_var.values)
    assert known < 0.2 and 0.7 < unknown / shifts.std() < 1.6
    assert np.array_equal(*pred.draws["mean"].values.T[1:])
    assert np.allclose(fit.predict(new[2:]).sd, pred.sd[2:])
    fit.save(tmp_path / "fit.nc")
    assert np.allclose(uq.load(tmp_path / "fit.nc").predict(new).sd, pred.sd)
