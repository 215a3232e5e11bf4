"""Linear regression on many columns of which few matter (Piironen and Vehtari, 2017).

    βⱼ ~ Normal(0, sⱼ),  1/sⱼ² = 1/(τ λⱼ)² + 1/SLAB²,  λⱼ ~ HalfCauchy(1),  τ ~ HalfCauchy(τ₀).

This is the regularised horseshoe. τ pulls every slope to zero, λⱼ lets one escape, and one that
has escaped is Normal(0, SLAB). τ₀ follows from a guess at how many do.

x is a matrix, ``(row, column)``, with more columns than EXPECTED. The priors suit columns, and a
target, of mean 0 and sd 1: standardise yours first.
"""

import math

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch

EXPECTED = 3
SLAB = 1.0


def model(x, y=None):
    n_columns = x.shape[1]
    level = pyro.sample("level", dist.Normal(0.0, 1.0))
    noise_sd = pyro.sample("noise_sd", dist.HalfNormal(1.0))
    # The paper has the number of rows where this has 100. A prior that read len(x) would change
    # with the rows to predict.
    tau_0 = EXPECTED / (n_columns - EXPECTED) * noise_sd / math.sqrt(100)
    tau = tau_0 * pyro.sample("tau_raw", dist.HalfCauchy(1.0))
    with pyro.plate("column", n_columns):
        width = tau * pyro.sample("lambda", dist.HalfCauchy(1.0))
        scale = width / torch.sqrt(1 + (width / SLAB) ** 2)
        # Non-centred: slope ~ Normal(0, scale) is the same model, with a funnel for each column.
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        slope = pyro.deterministic("slope", scale * z, event_dim=0)
    with pyro.plate("row", len(x)):
        pyro.sample("y", dist.Normal(level + x @ slope, noise_sd), obs=y)


def simulate(n=100, seed=0):
    """Twenty columns. Only the first three matter, with slopes 0.6, −0.5 and 0.4."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(n, 20))).add_prefix("x")
    signal = 0.6 * table["x0"] - 0.5 * table["x1"] + 0.4 * table["x2"]
    return table.assign(y=signal + 0.5 * rng.normal(size=n))


if __name__ == "__main__":
    import pyrouq as uq

    table = simulate()
    x = table.drop(columns="y")
    # The horseshoe mixes slowly. uq.NUTS(target_accept=0.99, draws=2000) is exact, and slower.
    method = uq.MCLMC(thin=100)
    fit = uq.fit(model, x, table["y"], method=method, coords={"column": x.columns}, seed=0)
    result = fit.posterior["slope"].quantile([0.05, 0.5, 0.95], ("chain", "draw")).T.to_pandas()
    print(fit.diagnose(), result.round(2), sep="\n\n")
