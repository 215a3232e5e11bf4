"""What the GPs promise beyond the UCI tables, one case a name.

python benchmarks/gp_cases.py [step mcycle co2 protein design deep]
"""

import resource
import sys
import time

import numpy as np
import pandas as pd
import pyro.distributions as dist
import torch
from torch import nn
from uci_data import data_folder, load_split

import pyrouq as uq
from pyrouq.gp import kernels


def step():
    """A stack against a single GP, on a function that jumps."""
    for seed in range(3):
        rng = np.random.default_rng(seed)
        x = rng.uniform(-1, 1, 1200)
        y = np.sign(x) + 0.05 * rng.normal(size=len(x))
        for name, model in {"single": uq.GP(), "stack": uq.StackedGP()}.items():
            method = "map" if name == "single" else uq.SVI(draws=200)
            fit = uq.fit(model, x[:200], y[:200], method=method, seed=seed)
            scores = uq.score(fit.predict(x[200:]), y[200:], metrics=["nll", "rmse", "crps"])
            print(seed, name, {key: round(value, 3) for key, value in scores.items()})


def mcycle():
    """Five-fold coverage, the noise level, and the variance far away, under four methods."""
    x, y = pd.read_csv(data_folder() / "tables/mcycle.csv").to_numpy().T
    fold = np.random.default_rng(0).permutation(len(x)) % 5

    def noise_sd(fit):
        return float(fit.predict(x[:1]).decompose()["aleatoric_var"][0]) ** 0.5

    exact = noise_sd(uq.fit(uq.GP(), x, y, method=uq.NUTS(chains=2, draws=300, warmup=200), seed=0))
    print(f"exact GP: noise sd {exact:.1f}")
    methods = {
        "nuts": uq.NUTS(chains=2, draws=200, warmup=200, max_tree_depth=7),
        "svi": "svi",
        "flow": "flow",
        "laplace": "laplace",
    }
    for name, method in methods.items():
        inside = np.zeros(len(x), dtype=bool)
        for i in range(5):
            train, test = fold != i, fold == i
            fit = uq.fit(uq.StackedGP(inducing=20), x[train], y[train], method=method, seed=i)
            lower, upper = fit.predict(x[test]).interval(0.9)
            inside[test] = (lower <= y[test]) & (y[test] <= upper)
        far = fit.predict([-1e4, 1e4]).decompose()["epistemic_var"].values
        prior = float(fit.posterior["1.kernel.variance"].mean()) * y[train].var()
        one = uq.fit(uq.StackedGP(1, inducing=20), x, y, method=method, seed=0)
        print(
            f"{name}: coverage {inside.mean():.3f}, one layer's noise sd {noise_sd(one):.1f}, far "
            f"variance over the prior's {np.round(far / prior, 3)}",
            flush=True,
        )


def co2():
    """The last five years, from raw decimal years."""
    table = pd.read_csv(data_folder() / "tables/co2_mauna_loa_monthly.csv")
    (x, x_test), (y, y_test) = (
        np.split(table[c].values, [-60]) for c in ("decimal_date", "co2_ppm")
    )
    kernel = (
        kernels.SquaredExponential(dist.LogNormal(4.0, 0.5))
        + kernels.Periodic(period=1.0)
        * kernels.SquaredExponential(dist.LogNormal(4.0, 1.0), variance=1.0)
        + kernels.RationalQuadratic(dist.LogNormal(0.0, 1.0))
    )
    fit = uq.fit(uq.GP(kernel), x, y, method=uq.MAP(starts=1), seed=0)
    scores = uq.score(fit.predict(x_test), y_test, metrics=["rmse", "coverage_90"])
    months = np.arange(60)
    naive = y[-12:][months % 12] + (months // 12 + 1) * np.mean(y[12:] - y[:-12])
    print(f"GP: RMSE {scores['rmse']:.2f} ppm, 90% coverage {scores['coverage_90']:.2f}")
    print(f"seasonal naive with drift: RMSE {np.sqrt(np.mean((naive - y_test) ** 2)):.2f} ppm")


def protein():
    """Peak memory, and the time of 6 passes over half of the rows and over all."""
    x, y, x_test, y_test = load_split("protein", 0)
    for name, model in {"sparse": uq.GP(inducing=100), "stack": uq.StackedGP()}.items():
        uq.fit(model, x[:2000], y[:2000], method=uq.SVI(steps=400), seed=0)  # Compiles.
        for rows in (len(x) // 2, len(x)):
            started, method = time.process_time(), uq.SVI(steps=6 * rows // 240, draws=100)
            fit = uq.fit(model, x[:rows], y[:rows], method=method, seed=0)
            print(f"{name}, {rows:,} rows: {time.process_time() - started:.1f} s")
        nll = uq.score(fit.predict(x_test), y_test, metrics=["nll"])["nll"]
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(f"{name}: test NLL {nll:.3f}, peak memory so far {peak:.2f} GB", flush=True)


def branin(x):
    a, b = 15 * x[:, 0] - 5, 15 * x[:, 1]
    bowl = (b - 5.1 / (4 * np.pi**2) * a**2 + 5 / np.pi * a - 6) ** 2
    return bowl + 10 * (1 - 1 / (8 * np.pi)) * np.cos(a) + 10


def design():
    """Points needed for an RMSE of 1 on Branin's function, whose sd is 51, in batches of 4."""
    counts = []
    for seed in range(20):
        pool, test = np.random.default_rng(seed).random((2, 500, 2))
        needed = {}
        for name in ("suggest", "random"):
            x = pool[:8]
            while len(x) < 100:
                fit = uq.fit(uq.GP(), x, branin(x), method=uq.MAP(starts=1), seed=seed)
                if np.sqrt(np.mean((fit.predict(test).mean.values - branin(test)) ** 2)) < 1:
                    break
                more = fit.suggest(pool, 4) if name == "suggest" else pool[len(x) : len(x) + 4]
                x = np.concatenate([x, more])
            needed[name] = len(x)
        print(seed, needed, flush=True)
        counts.append(needed)
    table = pd.DataFrame(counts)
    saved = table["random"] - table["suggest"]
    print(table.agg(["mean", "sem", "median", "max"]).round(1))
    print(f"suggest needs fewer on {(saved > 0).sum()} seeds, and more on {(saved < 0).sum()}")


def deep():
    """A deep kernel with 161 weights on 240 rows, whose 8 inputs matter only by their sum."""
    forms = {
        "exact": {},
        "sparse": {"inducing": 16},
        "exact, point weights": {"stochastic": False},
    }
    for seed in range(2, 4):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(1240, 8))
        y = np.sin(2 * x.sum(1) / 8**0.5) + 0.1 * rng.normal(size=len(x))
        torch.manual_seed(seed)
        net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
        for name, form in forms.items():
            fit = uq.fit(uq.DeepKernel(net, **form), x[:240], y[:240], seed=seed)
            pred = fit.predict(x[240:], draws=100)
            scores = uq.score(pred, y[240:], metrics=["nll", "rmse", "coverage_90"])
            print(seed, name, {key: round(value, 3) for key, value in scores.items()}, flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    cases = {case.__name__: case for case in (protein, step, mcycle, co2, design, deep)}
    for case in sys.argv[1:] or cases:
        print(f"{case}: {cases[case].__doc__}")
        cases[case]()
