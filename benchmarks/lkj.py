"""The CPU time of one gradient of sleepstudy's correlated slopes: with LKJ, and written out.

python -m benchmarks.lkj
"""

import time
from functools import partial
from pathlib import Path

import pandas as pd
import pyro
import pyro.distributions as dist
import torch

from benchmarks.uci_data import data_folder
from pyrouq.compiler import Density, compile_gradient
from pyrouq.core.isolation import isolated
from pyrouq.fitting import bind

CALLS = 20_000


def by_lkj():
    return pyro.sample("root", dist.LKJCholesky(2, 1.0))


def by_hand():
    rho = pyro.sample("rho", dist.Uniform(-1.0, 1.0))
    return torch.stack([torch.tensor([1.0, 0.0]), torch.stack([rho, (1 - rho**2).sqrt()])])


def model(correlation, x, y=None):
    means = pyro.sample("means", dist.Normal(torch.tensor([250.0, 0.0]), 100.0).to_event(1))
    scales = pyro.sample("scales", dist.HalfNormal(50.0).expand([2]).to_event(1))
    sigma, root = pyro.sample("sigma", dist.HalfNormal(50.0)), correlation()
    with pyro.plate("subject", 18):
        z = pyro.sample("z", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
    own = (means + scales * (z @ root.T))[x["subject"]]
    with pyro.plate("row", len(own)):
        pyro.sample("y", dist.Normal(own[:, 0] + own[:, 1] * x["days"], sigma), obs=y)


def microseconds(correlation):
    table = pd.read_csv(Path(data_folder(), "applied", "sleepstudy.csv"))
    x = {"subject": pd.factorize(table["Subject"])[0], "days": table["Days"].to_numpy(float)}
    with isolated(0, torch.float64):
        density = Density(bind(partial(model, correlation), x, table["Reaction"].to_numpy()))
        at = compile_gradient(density, CALLS).bind(density.start(1))
    started = time.process_time()
    for _ in range(CALLS):
        at.evaluate()
    return (time.process_time() - started) / CALLS * 1e6


if __name__ == "__main__":
    lkj, hand = microseconds(by_lkj), microseconds(by_hand)
    print(f"LKJ {lkj:.1f} µs, written out {hand:.1f} µs: a ratio of {lkj / hand:.2f}")
