"""A regression in which one input is sometimes missing, and is imputed from the other and from y.

    sun ~ Normal(a + b × heat, τ),  y ~ Normal(level + slopes · (heat, sun), σ).

``obs_mask=`` observes `sun` where it is known, and makes it a latent value elsewhere, so no row is
dropped. ``sun_unobserved`` in the posterior is the completed column. A new row may lack it too, and
its prediction is then wider. This is right if whether a value is missing does not depend on it.
"""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist


def model(x, y=None):
    a, b = pyro.sample("sun_line", dist.Normal(0.0, 2.0).expand([2]).to_event(1))
    sun_sd = pyro.sample("sun_sd", dist.HalfNormal(2.0))
    level = pyro.sample("level", dist.Normal(0.0, 5.0))
    slopes = pyro.sample("slopes", dist.Normal(0.0, 5.0).expand([2]).to_event(1))
    noise_sd = pyro.sample("noise_sd", dist.HalfNormal(2.0))
    heat, sun = x["heat"], x["sun"]
    with pyro.plate("row", len(x)):
        sun = pyro.sample("sun", dist.Normal(a + b * heat, sun_sd), obs=sun, obs_mask=~sun.isnan())
        pyro.sample("y", dist.Normal(level + slopes[0] * heat + slopes[1] * sun, noise_sd), obs=y)


def simulate(n=120, seed=0):
    """The slopes are 1 and 2. Sun goes unrecorded on half of the warm days."""
    rng = np.random.default_rng(seed)
    heat = rng.normal(size=n)
    sun = 0.6 * heat + 0.8 * rng.normal(size=n)
    y = heat + 2 * sun + rng.normal(size=n)
    lost = (heat > 0) & (rng.uniform(size=n) < 0.5)
    return pd.DataFrame({"heat": heat, "sun": np.where(lost, np.nan, sun), "y": y})


if __name__ == "__main__":
    import pyrouq as uq

    table = simulate()
    fit = uq.fit(model, table[["heat", "sun"]], table["y"], seed=0)
    new = pd.DataFrame({"heat": 1.0, "sun": [0.6, np.nan]}, index=["known", "missing"])
    result = fit.predict(new).to_dataframe()
    print(fit.diagnose(), result.round(2).to_string(), sep="\n\n")
