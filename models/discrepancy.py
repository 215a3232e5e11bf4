"""Hooke's law plus a learned discrepancy: the stiffness of a spring that hardens as it stretches.

    force ~ Normal(stiffness × stretch + stretch³ × net(stretch), σ).

`uq.random_module` puts any torch net inside the model. A free net could stand in for any stiffness.
The factor stretch³ makes it vanish where the law is known to hold, so the data can tell them apart.

Stretches are in decimetres, so that the net's input is of order 1, and forces in newtons.
"""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
from torch import nn

import pyrouq as uq

NET = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))


def prepare(table):
    return {"stretch": table["stretch"]}


def model(x, y=None):
    stiffness = pyro.sample("stiffness", dist.LogNormal(1.0, 1.0))
    noise_sd = pyro.sample("noise_sd", dist.HalfNormal(1.0))
    net = uq.random_module("discrepancy", NET, uq.priors.Normal(scale=0.7, bias_sd=0.5))
    stretch = x["stretch"]
    force = stiffness * stretch + stretch**3 * net(stretch[:, None])[:, 0]
    with pyro.plate("reading", len(stretch)):
        pyro.sample("force", dist.Normal(force, noise_sd), obs=y)


def simulate(n=80, seed=0):
    """A stiffness of 4, read to 0.2 N."""
    rng = np.random.default_rng(seed)
    stretch = rng.uniform(-1.5, 1.5, n)
    force = 4 * stretch + stretch**3 * (0.8 + 0.3 * np.tanh(stretch))
    return pd.DataFrame({"stretch": stretch, "y": rng.normal(force, 0.2)})


if __name__ == "__main__":
    table = simulate()
    fit = uq.fit(model, prepare(table), table["y"], seed=0)
    result = fit.posterior[["stiffness", "noise_sd"]].quantile([0.05, 0.5, 0.95]).to_dataframe().T
    naive = table["stretch"] @ table["y"] / (table["stretch"] @ table["stretch"])
    print(fit.diagnose(), result.round(3), sep="\n\n")
    print(f"\nThe true stiffness is 4. The law alone gives {naive:.2f}.")
