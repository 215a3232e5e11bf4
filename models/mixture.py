"""Rows that follow one of two lines, with no record of which.

    line ~ Categorical(shares),  y ~ Normal(level[line] + slope[line] × dose, σ).

`line` is discrete, so it is summed out while NUTS runs, and then drawn for each row. The levels are
ordered, or the two lines could swap names between chains. A prediction has two modes, and its mean
lies between them.
"""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch


def model(x, y=None):
    shares = pyro.sample("shares", dist.Dirichlet(torch.full((2,), 2.0)))
    low, gap = pyro.sample("low", dist.Normal(0.0, 3.0)), pyro.sample("gap", dist.Gamma(4.0, 1.0))
    level = pyro.deterministic("level", torch.stack([low, low + gap]))
    slope = pyro.sample("slope", dist.Normal(0.0, 2.0).expand([2]).to_event(1))
    noise_sd = pyro.sample("noise_sd", dist.HalfNormal(1.0))
    with pyro.plate("row", len(x)):
        line = pyro.sample("line", dist.Categorical(shares))
        pyro.sample("y", dist.Normal(level[line] + slope[line] * x["dose"], noise_sd), obs=y)


def simulate(n=150, seed=0):
    """Three rows in ten follow the upper line, 4 + dose. The lower one is 0.5 × dose."""
    rng = np.random.default_rng(seed)
    dose, upper = rng.uniform(-1, 1, n), rng.uniform(size=n) < 0.3
    y = np.where(upper, 4 + dose, 0.5 * dose) + 0.7 * rng.normal(size=n)
    return pd.DataFrame({"dose": dose, "y": y})


if __name__ == "__main__":
    import pyrouq as uq

    table = simulate()
    fit = uq.fit(model, table[["dose"]], table["y"], seed=0)
    result = table.assign(upper=fit.posterior["line"].mean(("chain", "draw")))
    print(fit.diagnose(), result.head(8).round(2), sep="\n\n")
