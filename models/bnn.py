"""A Bayesian neural network with constant noise.

    weights ~ Normal(0, 1),  σ ~ HalfNormal(1),  y ~ Normal(net(x), σ).

x is a matrix, ``(row, column)``. The priors suit up to eight columns, and a target, of mean 0 and
sd 1: standardise yours first. On such data this is ``uq.BNN(hidden=HIDDEN, head=Gaussian())``.
"""

from itertools import pairwise

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch

HIDDEN = (16, 16)
LEAST_SD = 1e-4  # For a rounded target, its step over √12.


def net(x, n_outputs):
    """Layers are numbered as in an nn.Sequential, where activations take the odd numbers."""
    h, prior = x, dist.Normal(0.0, 1.0)
    for i, (n_in, n_out) in enumerate(pairwise((x.shape[1], *HIDDEN, n_outputs))):
        weight = pyro.sample(f"{2 * i}.weight", prior.expand([n_out, n_in]).to_event(2))
        bias = pyro.sample(f"{2 * i}.bias", prior.expand([n_out]).to_event(1))
        h = (torch.tanh(h) if i else h) @ weight.T + bias
    return h


def model(x, y=None):
    mean = net(x, 1)[:, 0]
    noise_sd = pyro.sample("noise_sd", dist.HalfNormal(1.0))
    with pyro.plate("row", len(x)):
        pyro.sample("y", dist.Normal(mean, torch.sqrt(noise_sd**2 + LEAST_SD**2)), obs=y)


def simulate(n=120, seed=0):
    """A wave with noise of sd 0.2, seen only on both sides of a gap."""
    rng = np.random.default_rng(seed)
    x = rng.choice([-1, 1], n) * rng.uniform(0.5, 1.5, n)
    return pd.DataFrame({"x": x, "y": np.sin(3 * x) + 0.2 * rng.normal(size=n)})


if __name__ == "__main__":
    import pyrouq as uq

    table = simulate()
    fit = uq.fit(model, table[["x"]], table["y"], seed=0)
    new = pd.DataFrame({"x": [1.0, 0.0, 3.0]}, index=["in the data", "in the gap", "beyond"])
    result = fit.predict(new).to_dataframe()
    print(fit.diagnose(), result.round(3).to_string(), sep="\n\n")
