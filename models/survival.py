"""Weibull survival times, of which some are cut short by the end of the study.

    time ~ Weibull(scale = exp(level + x · slope), shape).

A death counts by its density, and a censored time by the probability of outliving it. The model
writes that likelihood, and declares which rows are censored, so that scores and checks treat them
so too. Predictions are of the true time. The priors suit times in days, and standardised inputs.
"""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist


def prepare(table):
    return {"inputs": table[["age", "female"]].to_numpy(float), "alive": table["alive"] == 1}


def model(x, y=None):
    level = pyro.sample("level", dist.Normal(6.0, 2.0))
    shape = pyro.sample("shape", dist.LogNormal(0.0, 0.5))
    with pyro.plate("column", x["inputs"].shape[1]):
        slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
    scale, alive = (level + x["inputs"] @ slope).exp(), x["alive"]
    with pyro.plate("patient", len(scale)):
        pyro.sample("y", dist.Weibull(scale, shape).mask(~alive), obs=y, infer={"censored": alive})
        if y is not None:
            pyro.factor("outlived", -((y / scale) ** shape) * alive)


def simulate(n=200, seed=0):
    """The shape is 1.4, and the slopes −0.2 and 0.4. About a third outlive their follow-up."""
    rng = np.random.default_rng(seed)
    age, female = rng.normal(size=n), rng.integers(2, size=n)
    death = np.exp(6 - 0.2 * age + 0.4 * female) * rng.weibull(1.4, n)
    end = rng.uniform(100, 1100, n)
    columns = {"age": age, "female": female, "alive": 1 * (death > end)}
    return pd.DataFrame(columns | {"y": np.minimum(death, end)})


if __name__ == "__main__":
    import pyrouq as uq

    table = simulate()
    fit = uq.fit(model, prepare(table), table["y"], seed=0)
    result = uq.checks.loo_pit(fit)
    print(fit.diagnose(), fit.summary().round(2), result, sep="\n\n")
