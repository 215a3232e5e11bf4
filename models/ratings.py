"""Ordered ratings from a table of counts, by proportional odds (McCullagh, 1980).

    P(y ≤ k) = logistic(cut[k] − x · slope),  for the ratings 0, 1 and 2.

Each line of the table stands for `count` people. With ``weights=``, the fit and `uq.compare` are
those of the table with one line for each person. The Copenhagen housing survey has this form.
"""

import itertools

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from scipy.special import expit


def prepare(table):
    return table[["influence", "contact"]].to_numpy(float)


def model(x, y=None):
    with pyro.plate("column", x.shape[1]):
        slope = pyro.sample("slope", dist.Normal(0.0, 2.0))
    low = pyro.sample("low", dist.Normal(0.0, 2.0))
    high = low + pyro.sample("gap", dist.HalfNormal(2.0))
    first, second = (torch.sigmoid(cut - x @ slope) for cut in (low, high))
    probs = torch.stack([first, second - first, 1 - second], -1)
    with pyro.plate("row", len(x)):
        pyro.sample("y", dist.Categorical(probs), obs=y)


def simulate(n=54, seed=0):
    """`n` lines, of 25 people on average. The slopes are 0.6 and 0.3."""
    rng = np.random.default_rng(seed)
    kinds = itertools.cycle(itertools.product(range(3), range(2), range(3)))
    table = pd.DataFrame(itertools.islice(kinds, n), columns=["influence", "contact", "y"])
    cuts, score = np.array([-np.inf, 0.0, 1.2, np.inf]), prepare(table) @ [0.6, 0.3]
    share = expit(cuts[table["y"] + 1] - score) - expit(cuts[table["y"]] - score)
    return table.assign(count=rng.poisson(75 * share))


if __name__ == "__main__":
    import pyrouq as uq

    table = simulate()
    x, options = prepare(table), {"weights": table["count"], "seed": 0}
    fit, null = (uq.fit(model, inputs, table["y"], **options) for inputs in (x, 0 * x))
    result = uq.compare({"both inputs": fit, "neither": null})
    print(fit.diagnose(), result.round(3).to_string(), sep="\n\n")
