"""A line through an input that is measured with a known error.

    true ~ Normal(centre, spread),  x ~ Normal(true, ERROR),  y ~ Normal(level + slope × true, σ).

Least squares on x flattens the slope. Here each row has its own true value. A new row's is drawn
given its x, and what that leaves unknown is noise, which no further training rows would remove.
"""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist

ERROR = 0.5


def prepare(table):
    return table["x"]


def model(x, y=None):
    centre = pyro.sample("centre", dist.Normal(0.0, 5.0))
    spread = pyro.sample("spread", dist.HalfNormal(2.0))
    level = pyro.sample("level", dist.Normal(0.0, 5.0))
    slope = pyro.sample("slope", dist.Normal(0.0, 5.0))
    noise_sd = pyro.sample("noise_sd", dist.LogNormal(0.0, 0.3))
    with pyro.plate("row", len(x)):
        true = pyro.sample("true", dist.Normal(centre, spread))
        pyro.sample("measured", dist.Normal(true, ERROR), obs=x)
        pyro.sample("y", dist.Normal(level + slope * true, noise_sd), obs=y)


def simulate(n=150, seed=0):
    """The slope is 2. At x = 2 the true value is about 1.6, so y is about 3.2."""
    true, error, noise = np.random.default_rng(seed).normal(size=(3, n))
    return pd.DataFrame({"x": true + ERROR * error, "y": 2 * true + noise})


if __name__ == "__main__":
    import pyrouq as uq

    table = simulate()
    fit = uq.fit(model, prepare(table), table["y"], method=uq.NUTS(draws=2000), seed=0)
    result = fit.predict([-2.0, 0.0, 2.0]).to_dataframe()
    print(fit.diagnose(), fit.describe(), result.round(2).to_string(), sep="\n\n")
