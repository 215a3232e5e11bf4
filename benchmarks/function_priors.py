"""Priors on the function, against known truths and against the models that they stand for.

python -m benchmarks.function_priors monotone [METHOD...] | diamonds | kernel | mcycle | effect

`--sets N` takes N simulated data sets, from the seed `--first`.
"""

import argparse
import warnings

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
from scipy import special
from torch import nn

import pyrouq as uq
from benchmarks.uci_data import data_folder


def monotone(seeds, methods):
    """An S-curve on 30 rows, whose noise is a quarter of its rise."""
    grid, wide = np.linspace(0.5, 9.5, 50), np.linspace(-20, 30, 101)

    def truth(dose):
        return 2 * special.expit(1.2 * (dose - 4))

    for method in methods or ["auto", "flow", "laplace"]:
        rows = []
        for seed in seeds:
            rng = np.random.default_rng(seed)
            x = rng.uniform(0, 10, 30)
            y = truth(x) + 0.5 * rng.normal(size=30)
            for name, way in (("monotone", {0: 1}), ("free", None)):
                model = uq.BNN(head=uq.heads.Gaussian(), monotone=way)
                fit = uq.fit(model, x, y, method=method, seed=0)
                pred, means = fit.predict(grid), fit.predict(wide).draws["mean"].values
                lower, upper = pred.interval(0.9, of="mean")
                rows.append(
                    {
                        "net": name,
                        "draws that fall": (np.diff(means) < -1e-9).any(1).mean(),
                        "rmse": np.mean((pred.mean.values - truth(grid)) ** 2) ** 0.5,
                        "coverage": np.mean((lower <= truth(grid)) & (truth(grid) <= upper)).item(),
                    }
                )
        print(method, pd.DataFrame(rows).groupby("net").mean().round(3), sep="\n", flush=True)


def diamonds(*_):
    table = pd.read_csv(data_folder() / "mixed" / "diamonds.csv")
    x, y, cut = table.iloc[:, :-1], table.iloc[:, -1], 2 * len(table) // 3
    for way in (None, {"carat": 1}):
        fit = uq.fit(uq.BNN(monotone=way), x[:cut], y[:cut], seed=0)
        print(way, f"CRPS {uq.score(fit.predict(x[cut:]), y[cut:])['crps']:.1f}", flush=True)


def kernel(*_):
    x = np.linspace(0, 100, 60)
    for length in (10, 20, 35, 50):
        prior = uq.priors.FromGP(uq.kernels.SquaredExponential(lengthscale=length, variance=1.0))
        model = uq.BNN(prior=prior, head=uq.heads.Gaussian())
        means = uq.prior_predictive(model, x, draws=4000, seed=0).draws["mean"].values
        gaps = np.corrcoef(means.T) - np.exp(-0.5 * (np.subtract.outer(x, x) / length) ** 2)
        print(f"lengthscale {length}% of the range: correlations within {abs(gaps).max():.3f}")


def mcycle(*_):
    table = pd.read_csv(data_folder() / "tables" / "mcycle.csv")
    x, y = table["times"].values, table["accel"].values
    shape = uq.kernels.SquaredExponential(lengthscale=5.0, variance=1.0)
    head = uq.heads.Gaussian()
    models = {
        "GP": uq.GP(shape, head=head),
        "net": uq.BNN(prior=uq.priors.FromGP(shape), head=head),
    }
    for name, model in models.items():
        pred = uq.checks.cross_validate(model, x, y, folds=3, seed=0)
        print(name, f"NLL {uq.score(pred, y)['nll']:.3f}", flush=True)


def effect(seeds, _):
    """y = 0.5 treated + sin 2t + noise, beside a line through what the true trend leaves."""
    net = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1))

    def model(x, y=None):
        effect = pyro.sample("effect", dist.Normal(0.0, 5.0))
        noise = pyro.sample("noise", dist.HalfNormal(1.0))
        trend = uq.random_module("trend", net, uq.priors.Normal())
        mean = effect * x["treated"] + trend(x["t"][:, None])[:, 0]
        with pyro.plate("row", len(mean)):
            pyro.sample("y", dist.Normal(mean, noise), obs=y)

    held, ratios = [], []
    for seed in seeds:
        rng = np.random.default_rng(seed)
        x = {"t": rng.uniform(-2, 2, 150), "treated": rng.integers(0, 2, 150).astype(float)}
        left = 0.5 * x["treated"] + 0.3 * rng.normal(size=150)
        fit = uq.fit(model, x, left + np.sin(2 * x["t"]), seed=0)
        lower, upper = np.quantile(fit.posterior["effect"], [0.05, 0.95])
        held.append(lower <= 0.5 <= upper)
        # With the trend known up to its level, and known level and all.
        sds = [
            np.polyfit(x["treated"], left, 1, cov=True)[1][0, 0] ** 0.5,
            0.3 / x["treated"].sum() ** 0.5,
        ]
        ratios.append((upper - lower) / (2 * 1.645 * np.array(sds)))
    shape, whole = np.mean(ratios, 0)
    print(
        f"held in {sum(held)} of {len(held)}; width {shape:.2f} times that with the trend known up "
        f"to its level, and {whole:.2f} times that with its level known too"
    )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (monotone, diamonds, kernel, mcycle, effect)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("methods", nargs="*")
    parser.add_argument("--sets", type=int, default=20)
    parser.add_argument("--first", type=int, default=0)
    given = parser.parse_args()
    warnings.simplefilter("ignore", uq.DiagnosisWarning)
    parts[given.part](range(given.first, given.first + given.sets), given.methods)
