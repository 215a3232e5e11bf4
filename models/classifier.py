"""A Bayesian classifier with a mean-field guide: Bayes by Backprop (Blundell et al., 2015).

    weights ~ Normal(0, 1),  y ~ Categorical(softmax(net(x))),  q(weight) = Normal(loc, scale).

x is a matrix, ``(row, column)``, of mean 0 and sd 1: standardise yours first. y holds class codes,
from 0 to CLASSES − 1. A mean-field guide covers one mode of a net, so far from the data it can be
sure for no reason. Compare it with ``method="mclmc"``, which needs no guide.
"""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from pyro.distributions import constraints

HIDDEN, CLASSES = 16, 3


def shapes(x):
    return {
        "hidden.weight": (x.shape[1], HIDDEN),
        "hidden.bias": (HIDDEN,),
        "out.weight": (HIDDEN, CLASSES),
        "out.bias": (CLASSES,),
    }


def model(x, y=None):
    prior = dist.Normal(0.0, 1.0)
    w = {name: pyro.sample(name, prior.expand(s).to_event()) for name, s in shapes(x).items()}
    hidden = torch.tanh(x @ w["hidden.weight"] + w["hidden.bias"])
    with pyro.plate("row", len(x)):
        pyro.sample("y", dist.Categorical(logits=hidden @ w["out.weight"] + w["out.bias"]), obs=y)


def guide(x, y=None):
    for name, shape in shapes(x).items():
        # It starts narrow: from the prior's width, a net's guide seldom finds the data.
        loc = pyro.param(f"{name}_loc", lambda s=shape: 0.3 * torch.randn(s))
        scale = pyro.param(
            f"{name}_scale", lambda s=shape: torch.full(s, 0.05), constraints.positive
        )
        pyro.sample(name, dist.Normal(loc, scale).to_event())


def simulate(n=300, seed=0):
    """Three clouds, whose centres lie on a circle of radius 1.2."""
    rng = np.random.default_rng(seed)
    y = rng.integers(CLASSES, size=n)
    turn = 2 * np.pi * y / CLASSES
    east, north = rng.normal([1.2 * np.cos(turn), 1.2 * np.sin(turn)], 0.5)
    return pd.DataFrame({"east": east, "north": north, "y": y})


if __name__ == "__main__":
    import pyrouq as uq

    table = simulate()
    method = uq.SVI(lambda model: guide)
    fit = uq.fit(model, table[["east", "north"]], table["y"], method=method, seed=0)
    places = ["in class 0", "where all three meet", "far out, between two"]
    new = pd.DataFrame({"east": [1.2, 0.0, -6.0], "north": 0.0}, index=places)
    result = fit.predict(new).to_dataframe()
    print(fit.diagnose(), result.round(2).to_string(), sep="\n\n")
