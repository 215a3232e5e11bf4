"""Programs built at random from every role, against the closed form.

PYROUQ_PROGRAMS sets how many, and PYROUQ_FIRST_PROGRAM the first seed. The posterior is checked
by its log density, which is exact; every tenth program is also fitted. All else is conditional on
draws from the closed form, so only what new rows simulate has Monte Carlo error.
"""

import os

import numpy as np
import pytest
import torch

import pyrouq as uq
from pyrouq.compiler import Density
from pyrouq.core.isolation import isolated
from pyrouq.fitting import bind, fit_bound
from pyrouq.fitting.left_out import left_out_terms
from tests.program.linear_gaussian import NEW, Program, conditional, log_density, log_integral

FIRST = int(os.environ.get("PYROUQ_FIRST_PROGRAM", 0))
SEEDS = range(FIRST, FIRST + int(os.environ.get("PYROUQ_PROGRAMS", 10)))
DRAWS, SAMPLES, SIGMAS = 64, 640, 5.5

pytestmark = pytest.mark.filterwarnings("ignore:The likelihood of 'y' includes")


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_program(seed):
    program = Program(seed)
    old = slice(program.n)
    bound = bind(program, program.rows(old), program.y, target="y")
    terms = [term for term in program.terms if term.row is None or term.row < program.n]
    places = {name: program.at(name, old) for name in bound.sites}
    free = np.concatenate([own.ravel() for own in places.values()])
    mode, covariance = conditional(terms, free, program.data()[None])
    values = mode.repeat(DRAWS, 0)
    values[:, free] = np.random.default_rng(seed).multivariate_normal(
        mode[0, free], covariance, DRAWS
    )
    samples = {name: torch.tensor(values[None, :, own]) for name, own in places.items()}
    info = {"method": "nuts", "seed": seed}
    fit = uq.Fit(bound, uq.NUTS(), uq.Posterior("chains", samples), info)

    assert fit.describe().role.to_dict() == program.roles
    with isolated(0, bound.dtype):
        density = Density(bound, False).holding(bound.points.initial())
        found = [density.log_prob(torch.tensor(row[free])).item() for row in values[:2]]
    np.testing.assert_allclose(found, log_density(terms, values[:2]))
    if seed % 10 == 0 and "point" not in program.has:
        draws = fit_bound(bound, uq.Laplace(draws=400), seed=0, compile=False).draws.samples
        flat = np.hstack([draws[name].reshape(400, -1) for name in places])
        assert_normal(flat, mode[0, free], covariance)
    check_pointwise(program, fit, terms, values)
    check_forecast(program, fit, values)
    check_prior(program, fit, terms, places)


def assert_normal(samples, mean, covariance, effective=None):
    n, sd = effective or len(samples), np.sqrt(np.diag(covariance))
    assert np.abs((samples.mean(0) - mean) / sd).max() < SIGMAS / n**0.5
    errors = (np.cov(samples.T) - covariance) / np.outer(sd, sd)
    assert np.abs(errors).max() < SIGMAS * (2 / n) ** 0.5


def check_pointwise(program, fit, terms, values):
    data = fit.to_arviz(groups=["log_likelihood"])["log_likelihood"]
    assert set(data.data_vars) == {"w", "u", "y"} & program.roles.keys()
    np.testing.assert_allclose(fit.posterior["mean"][0], values @ program.mean[: program.n].T)

    def of_row(i, sites):
        return [t._replace(weight=1) for t in terms if t.row == i and t.site in sites and t.weight]

    for name in data.data_vars:
        rows = [of_row(i, {name, "term"} if name == "y" else {name}) for i in range(program.n)]
        wanted = np.stack([log_density(row, values) for row in rows if row], 1)
        np.testing.assert_allclose(data[name][0], wanted)
    found = left_out_terms(fit.evaluator)
    for i in range(program.n):
        own, rest = of_row(i, {"y", "term"}), of_row(i, {"effect", "w", "u"})
        effects = program.at("effect", i) if "effect" in program.has else []
        wanted = log_integral(own + rest, effects, values) - log_integral(rest, effects, values)
        np.testing.assert_allclose(found.log_prob[:, i], wanted, atol=1e-3)
        assert found.counts[i] == bool(own)


def check_forecast(program, fit, values):
    new = slice(program.n, None)
    terms = [t for t in program.terms if t.row is not None and t.row >= program.n]
    terms = [t._replace(weight=1) if t.site == "y" else t for t in terms if t.site != "term"]
    y = program.at("y", new).T.ravel()

    def given(*known):
        names = [name for name in ("step", "z", "effect", "u") if name in program.places]
        free = np.concatenate([y, *(program.at(k, new).ravel() for k in names if k not in known)])
        means, covariance = conditional(terms, free, values)
        return means[:, y], covariance[: len(y), : len(y)]

    (means, within), noise = given(), np.diag(given("z")[1])
    pred = fit.forecast(program.rows(new))
    split, total = pred.decompose(), within + np.cov(means.T, ddof=0)
    # Simulated paths come in at least 1,024 mirrored pairs.
    error = SIGMAS * (2 / 1024) ** 0.5
    doubt = np.diag(within) - noise
    np.testing.assert_allclose(pred.mean.values.ravel(), means.mean(0), atol=2e-3)
    simulated = program.has & {"state", "function"}
    np.testing.assert_allclose(
        split.aleatoric_var.values.ravel(), noise, error if simulated else 2e-3
    )
    gap = split.epistemic_var.values.ravel() - means.var(0) - doubt
    assert (np.abs(gap) < error * doubt + 2e-3 * np.diag(total)).all()
    samples = pred.sample(SAMPLES, seed=0).values.reshape(SAMPLES, NEW * program.outputs)
    assert_normal(samples, means.mean(0), total)


def check_prior(program, fit, terms, places):
    prior = fit.to_arviz(groups=["prior"])["prior"]
    free = np.concatenate([own.ravel() for own in places.values()])
    terms = [term for term in terms if term.site in {*places, "belief"}]
    mean, covariance = conditional(terms, free, program.data()[None])
    n = prior.sizes["chain"] * prior.sizes["draw"]
    samples = np.hstack([prior[name].values.reshape(n, -1) for name in places])
    # Under a factor, the draws are not independent.
    assert_normal(samples, mean[0, free], covariance, n / 2 if "belief" in program.has else n)
