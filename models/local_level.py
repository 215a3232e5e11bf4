"""A level that wanders, seen through noise (Durbin and Koopman, 2012, chapter 2).

    level[t] = level[t − 1] + Normal(0, step_sd),  y[t] ~ Normal(level[t], noise_sd).

Later rows read each step, so `uq.describe` calls it a state, and ``fit.forecast`` goes on from the
last fitted level. The priors suit the Nile's yearly flow at Aswan, which is about 1,000.
"""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist


def prepare(table):
    return table["year"]


def model(x, y=None):
    start = pyro.sample("start", dist.Normal(1000.0, 300.0))
    step_sd = pyro.sample("step_sd", dist.LogNormal(3.5, 0.5))
    noise_sd = pyro.sample("noise_sd", dist.HalfNormal(200.0))
    with pyro.plate("year", len(x)):
        step = pyro.sample("step", dist.Normal(0.0, 1.0))
        level = pyro.deterministic("level", start + step_sd * step.cumsum(0), event_dim=0)
        pyro.sample("y", dist.Normal(level, noise_sd), obs=y)


def simulate(n=100, seed=0):
    """Steps of sd 40, and noise of sd 120."""
    rng = np.random.default_rng(seed)
    level = 1100 + 40 * rng.normal(size=n).cumsum()
    return pd.DataFrame({"year": 1871 + np.arange(n), "y": rng.normal(level, 120)})


if __name__ == "__main__":
    import pyrouq as uq

    table = simulate()
    fit = uq.fit(model, prepare(table), table["y"], method=uq.NUTS(target_accept=0.98), seed=0)
    result = fit.forecast(steps=10).to_dataframe()
    print(fit.diagnose(), fit.describe(), result.round().to_string(), sep="\n\n")
