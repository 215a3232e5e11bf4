"""A line through readings that cannot fall below a detection limit (Tobin, 1958).

    true value ~ Normal(level + slope × dose, σ),  y = max(true value, limit).

A reading above its limit counts by its density. One at its limit says only that the true value is
no higher, so it counts by that probability. Taking it as exact would flatten the line.

Predictions are of the true value. The site declares which rows are censored, with −1 for a truth
that is below its reading, so scores and checks treat them so too.
"""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch


def prepare(table):
    return {"dose": table["dose"], "limit": table["limit"]}


def model(x, y=None):
    level = pyro.sample("level", dist.Normal(0.0, 5.0))
    slope = pyro.sample("slope", dist.Normal(0.0, 5.0))
    noise_sd = pyro.sample("noise_sd", dist.HalfNormal(2.0))
    mean = level + slope * x["dose"]
    with pyro.plate("row", len(mean)):
        if y is None:
            pyro.sample("y", dist.Normal(mean, noise_sd))
            return
        censored = y <= x["limit"]
        exact = dist.Normal(mean, noise_sd).mask(~censored)
        pyro.sample("y", exact, obs=y, infer={"censored": -1 * censored})
        log_below = torch.special.log_ndtr((x["limit"] - mean) / noise_sd)
        pyro.factor("below_limit", torch.where(censored, log_below, 0.0))


def simulate(n=200, seed=0, limit=0.5):
    """The level is 1, the slope 2 and the noise sd 1. Two readings in five are at the limit."""
    rng = np.random.default_rng(seed)
    dose = rng.normal(size=n)
    true = 1 + 2 * dose + rng.normal(size=n)
    return pd.DataFrame({"dose": dose, "limit": limit, "y": np.maximum(true, limit)})


if __name__ == "__main__":
    import pyrouq as uq

    table = simulate()
    fit = uq.fit(model, prepare(table), table["y"], seed=0)
    result = fit.posterior.quantile([0.05, 0.5, 0.95]).to_dataframe().T
    naive = np.polyfit(table["dose"], table["y"], 1)[0]
    print(fit.diagnose(), result.round(2), sep="\n\n")
    print(f"\nThe true slope is 2. Least squares, which takes the limit as exact, has {naive:.2f}.")
