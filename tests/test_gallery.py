"""The files of models/: each runs, finds the truth behind its data, and matches its twin."""

import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from pyro import poutine

import pyrouq as uq
from pyrouq.cli import main
from pyrouq.core.isolation import isolated

FOLDER = Path(__file__).parents[1] / "models"


def load(name, run_name=None):
    return runpy.run_path(str(FOLDER / f"{name}.py"), run_name=run_name)


def holds(fit, site, truth):
    """Whether the truth is within three posterior sds."""
    draws = fit.posterior[site]
    return bool(
        (abs(draws.mean(("chain", "draw")) - truth) < 3 * draws.std(("chain", "draw"))).all()
    )


# What each script must find. A noise sd from n rows has a relative error of 1 / √(2n).


def bnn(fit, result):
    inside, gap, beyond = result["epistemic_var"]
    assert 3 * inside < min(gap, beyond)
    assert holds(fit, "noise_sd", 0.2)


def heteroscedastic(fit, result):
    # About 50 rows speak for each place.
    np.testing.assert_allclose(result["noise_sd"], result["true_sd"], rtol=0.3)


def evidential(fit, result):
    total = (result["noise_var"] + result["mean_var"])[:3]
    np.testing.assert_allclose(total**0.5, 0.3, rtol=0.3)


def stacked_gp(fit, result):
    np.testing.assert_allclose(result["mean"].drop(0.0), [-1, -1, 1, 1], atol=0.15)
    assert result["epistemic_var"].idxmax() == 0.0
    assert fit.posterior["noise_sd"].mean() < 0.15


def horseshoe(fit, result):
    assert holds(fit, "slope", np.r_[0.6, -0.5, 0.4, np.zeros(17)])
    found = result.index[(result[0.05] > 0) | (result[0.95] < 0)]
    assert list(found) == ["x0", "x1", "x2"]


def hierarchical(fit, result):
    assert result["epistemic_var"].is_monotonic_increasing
    assert holds(fit, "level_mean", 3) and holds(fit, "slope_mean", 2) and holds(fit, "noise_sd", 1)


def censored(fit, result):
    assert holds(fit, "level", 1) and holds(fit, "slope", 2) and holds(fit, "noise_sd", 1)
    assert result.loc["slope", 0.05] > 1.5


def survival(fit, result):
    assert holds(fit, "shape", 1.4) and holds(fit, "slope", np.array([-0.2, 0.4])) and result.ok


def local_level(fit, result):
    assert holds(fit, "step_sd", 40) and holds(fit, "noise_sd", 120)
    np.testing.assert_allclose(result["mean"], fit.posterior["level"][..., -1].mean())
    assert result["sd"].is_monotonic_increasing


def measurement_error(fit, result):
    assert holds(fit, "slope", 2)
    assert (abs(result["mean"] - [-3.2, 0, 3.2]) < 3 * result["epistemic_var"] ** 0.5).all()


def ratings(fit, result):
    assert holds(fit, "slope", np.array([0.6, 0.3]))
    assert result.loc["neither", "diff"] > 2 * result.loc["neither", "diff_se"]


def mixture(fit, result):
    assert holds(fit, "level", np.array([0, 4])) and holds(fit, "shares", np.array([0.7, 0.3]))
    assert result["upper"][result["y"] > 4].min() > 0.95


def random_slopes(fit, result):
    assert holds(fit, "centre", np.array([250, 10])) and holds(fit, "spread", np.array([25, 6]))
    assert holds(fit, "correlation", 0.5) and holds(fit, "noise_sd", 25)


def missing_covariates(fit, result):
    assert holds(fit, "slopes", np.array([1, 2])) and holds(fit, "sun_sd", 0.8)
    np.testing.assert_allclose(result["sd"], [1, np.hypot(1, 2 * 0.8)], rtol=0.25)


def pendulum(fit, result):
    assert holds(fit, "g", 9.81) and holds(fit, "noise_sd", 0.03)
    assert result.loc["g", 0.95] - result.loc["g", 0.05] < 0.5


def discrepancy(fit, result):
    assert holds(fit, "stiffness", 4) and holds(fit, "noise_sd", 0.2)
    assert result.loc["stiffness", 0.95] - result.loc["stiffness", 0.05] < 0.5


def classifier(fit, result):
    assert result["prob_0"].iloc[0] > 0.9
    assert result["aleatoric_entropy"].argmax() == 1


SCRIPTS = {
    check.__name__: check
    for check in (
        *(survival, local_level, measurement_error, ratings),
        *(mixture, random_slopes, missing_covariates),
        *(bnn, heteroscedastic, evidential, stacked_gp, horseshoe),
        *(hierarchical, censored, pendulum, discrepancy, classifier),
    )
}

X, Y = np.linspace(-1, 1, 8), np.array([3, 1, 4, 1, 5, 9, 2, 6])
REFERENCES = {
    "earnings": ({"height": 65 + X, "male": Y % 2 * 1.0}, Y / 2),
    "eight_schools": (X + 10, Y / 2),
    "garch": (0.5, Y / 2),
    "gp_poisson": (X, Y),
    "gp_regression": (X, Y / 2),
    "hidden_markov": (np.column_stack([X + 2, Y]), None),
    "kidiq": (100 + X, Y / 2),
    "kilpisjarvi": (X, Y / 2),
    "lotka_volterra": ((X + 1) / 10, np.column_stack([Y + 0.5, Y / 2])),
}


def test_every_file_is_tested_and_listed():
    names = {path.stem for path in FOLDER.glob("*.py")}
    assert names == {*SCRIPTS, *REFERENCES}
    listing = (FOLDER / "README.md").read_text(encoding="utf-8")
    assert [name for name in names if f"]({name}.py)" not in listing] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", SCRIPTS)
def test_script_finds_the_truth(name):
    script = load(name, "__main__")
    # This guide stays at the prior of its remainders on purpose, which importance sampling sees.
    expected = ["The approximation is far from the posterior"] * (name == "stacked_gp")
    assert [text.split(" (")[0] for text in script["fit"].diagnose().problems] == expected
    assert script["fit"].info["backend"] != "eager"
    SCRIPTS[name](script["fit"], script["result"])


@pytest.mark.slow
@pytest.mark.parametrize("name", SCRIPTS)
def test_file_runs_on_the_command_line(name, tmp_path, monkeypatch):
    """With the fit cut to a few steps, as the script's test has fitted the model in full."""
    file, fit = load(name), uq.fit

    def briefly(*args, method, **options):
        assert (method != "auto") == ("guide" in file)
        method = uq.MAP(starts=1) if method == "auto" else replace(method, particles=1, draws=8)
        return fit(*args, method=replace(method, steps=3), compile=False, **options)

    monkeypatch.setattr(uq, "fit", briefly)
    monkeypatch.chdir(tmp_path)
    file["simulate"](50).to_csv("table.csv", index=False)
    model = ["--model", str(FOLDER / f"{name}.py")]
    assert main(["fit", "table.csv", "--target", "y", "--out", "out", *model]) == 0
    assert main(["predict", "out/fit.nc", "table.csv", "--out", "new.csv", *model]) == 0
    assert pd.read_csv("new.csv").notna().all(axis=1).sum() == 50


@pytest.mark.parametrize("name", REFERENCES)
def test_reference_model_runs(name):
    """benchmarks/references.py compares these with posteriordb's draws."""
    method = uq.MAP(steps=2, starts=1)
    fit = uq.fit(load(name)["model"], *REFERENCES[name], method=method, seed=0, compile=False)
    assert all(np.isfinite(site).all() for site in fit.posterior.values())


# Twins.


def standardised(n_columns):
    values = torch.randn(40, n_columns + 1, generator=torch.Generator().manual_seed(0)).double()
    values = (values - values.mean(0)) / values.std(0, correction=0)
    return values[:, 1:], values[:, 0]


def from_the_prior(model, x, y):
    trace = poutine.trace(model).get_trace(x, y)
    names = [name for name in trace.stochastic_nodes if name != "row"]
    return {name: trace.nodes[name]["value"] for name in names}, float(trace.log_prob_sum())


def log_density(model, values, x, y):
    """Without the prior of any per-row remainder. Every latent site must have a value."""
    trace = poutine.trace(poutine.condition(model, values)).get_trace(x, y)
    assert all(name.endswith("row") for name in trace.stochastic_nodes)
    return float(trace.log_prob_sum(lambda name, site: not name.endswith("remainder")))


def as_in_the_file(values):
    """A packaged model has a noise level for each target."""
    return {name: v[0] if name == "noise_sd" else v for name, v in values.items()}


@pytest.mark.parametrize("n_columns", [1, 8])
@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("bnn", uq.heads.Gaussian()),
        ("heteroscedastic", None),
        ("evidential", uq.heads.Evidential()),
    ],
)
def test_net_has_the_log_density_of_its_twin(name, head, n_columns):
    file, (x, y) = load(name), standardised(n_columns)
    twin = replace(uq.BNN(hidden=file["HIDDEN"], head=head).bind(x, y), extrapolation=None)
    with isolated(0, torch.float32):
        for _ in range(3):
            values, expected = from_the_prior(twin, x, y)
            found = log_density(file["model"], as_in_the_file(values), x.float(), y.float())
            assert found == pytest.approx(expected, rel=2e-5)


@pytest.mark.parametrize("n_columns", [1, 3])
def test_stacked_gp_has_the_log_density_of_its_twin(n_columns):
    """The twin averages the log density over the remainders, as the file's guide does.

    It takes one fixed ± pair for the hidden one. In the last one the log density is quadratic, so
    ±1 gives the exact average.
    """
    file, (x, y) = load("stacked_gp"), standardised(n_columns)
    plain = {"kernel": uq.kernels.SquaredExponential(), "head": uq.heads.Gaussian()}
    twin = uq.StackedGP(inducing=file["INDUCING"], **plain).bind(x, y)
    hidden, last = twin.batch.extras["residuals"], torch.ones(len(y), 1)
    with isolated(0, torch.float64), pyro.get_param_store().scope(), torch.no_grad():
        for _ in range(3):
            # The twin leaves its inducing points in the store, where the file finds them.
            values, expected = from_the_prior(twin, x, y)
            found = [
                log_density(
                    file["model"],
                    as_in_the_file(values) | {"0.remainder": a * hidden, "1.remainder": b * last},
                    x,
                    y,
                )
                for a in (-1, 1)
                for b in (-1, 1)
            ]
            assert np.mean(found) == pytest.approx(expected, rel=1e-7)
