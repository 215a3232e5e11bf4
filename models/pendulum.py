"""A physical law with a neural residual: gravity from the period of a pendulum.

    period ~ Normal(2π √(length / g) × (1 + angle² × net(angle)), σ).

The law holds for small swings, and the net learns what it misses in large ones. A free residual
could stand in for any g. The factor angle² ties it to zero where the law is known to be exact, and
so the data can tell the two apart.

Lengths are in metres, angles in radians and periods in seconds.
"""

import math

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from scipy.special import ellipk

HIDDEN = 6


def prepare(table):
    return {"length": table["length"], "angle": table["angle"]}


def net(angle):
    """Of order 0.1, so the law is taken to be roughly right up to a radian."""
    prior = dist.Normal(0.0, 1.0).expand([HIDDEN]).to_event(1)
    hidden = torch.tanh(angle[:, None] * pyro.sample("inner", prior) + pyro.sample("bias", prior))
    return 0.1 * hidden @ pyro.sample("outer", prior) / math.sqrt(HIDDEN)


def model(x, y=None):
    g = pyro.sample("g", dist.LogNormal(math.log(10.0), 0.3))
    noise_sd = pyro.sample("noise_sd", dist.HalfNormal(0.1))
    law = 2 * math.pi * torch.sqrt(x["length"] / g)
    correction = 1 + x["angle"] ** 2 * net(x["angle"])
    with pyro.plate("swing", len(law)):
        pyro.sample("period", dist.Normal(law * correction, noise_sd), obs=y)


def simulate(n=60, seed=0):
    """Exact periods for g = 9.81, timed to 0.03 s."""
    rng = np.random.default_rng(seed)
    length, angle = rng.uniform(0.5, 2, n), rng.uniform(0.1, 2.2, n)
    period = 4 * np.sqrt(length / 9.81) * ellipk(np.sin(angle / 2) ** 2)
    return pd.DataFrame({"length": length, "angle": angle, "y": rng.normal(period, 0.03)})


if __name__ == "__main__":
    import pyrouq as uq

    table = simulate()
    fit = uq.fit(model, prepare(table), table["y"], seed=0)
    result = fit.posterior[["g", "noise_sd"]].quantile([0.05, 0.5, 0.95]).to_dataframe().T
    naive = (4 * np.pi**2 * table["length"] / table["y"] ** 2).mean()
    print(fit.diagnose(), result.round(3), sep="\n\n")
    print(f"\nThe true g is 9.81. The law alone gives {naive:.2f}.")
