"""A Bayesian neural network whose noise changes with the input (Nix and Weigend, 1994).

    weights ~ Normal(0, 1),  (μ, s) = net(x),  y ~ Normal(μ, softplus(s)).

x is a matrix, ``(row, column)``. The priors suit up to eight columns, and a target, of mean 0 and
sd 1: standardise yours first. On such data this is ``uq.BNN(hidden=HIDDEN)``.
"""

from itertools import pairwise

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from torch.nn.functional import softplus

HIDDEN = (16, 16)
# For a rounded target, its step over √12. Without it the noise collapses onto repeated values.
LEAST_SD = 1e-4


def net(x, n_outputs):
    h, prior = x, dist.Normal(0.0, 1.0)
    for i, (n_in, n_out) in enumerate(pairwise((x.shape[1], *HIDDEN, n_outputs))):
        weight = pyro.sample(f"{2 * i}.weight", prior.expand([n_out, n_in]).to_event(2))
        bias = pyro.sample(f"{2 * i}.bias", prior.expand([n_out]).to_event(1))
        h = (torch.tanh(h) if i else h) @ weight.T + bias
    return h


def model(x, y=None):
    mean, raw_sd = net(x, 2).unbind(-1)
    sd = torch.sqrt(softplus(raw_sd) ** 2 + LEAST_SD**2)
    with pyro.plate("row", len(x)):
        pyro.sample("y", dist.Normal(mean, sd), obs=y)


def true_sd(x):
    return 0.25 * np.exp(0.7 * x)


def simulate(n=200, seed=0):
    """A wave whose noise grows from left to right."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1.7, 1.7, n)
    return pd.DataFrame({"x": x, "y": np.sin(2 * x) + true_sd(x) * rng.normal(size=n)})


if __name__ == "__main__":
    import pyrouq as uq

    table = simulate()
    fit = uq.fit(model, table[["x"]], table["y"], seed=0)
    new = pd.DataFrame({"x": [-1.2, 0.0, 1.2]})
    found = fit.predict(new).decompose()["aleatoric_var"].values ** 0.5
    result = new.assign(noise_sd=found, true_sd=true_sd(new["x"]))
    print(fit.diagnose(), result.round(3).to_string(), sep="\n\n")
