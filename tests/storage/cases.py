"""Small data and fits for the tests of saving."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch

import pyrouq as uq

_rng = np.random.default_rng(0)
X = pd.DataFrame(
    {"dose": _rng.normal(size=24).round(3), "site": list("abc") * 8},
    index=[f"patient {i}" for i in range(24)],
)
Y = (2 * X["dose"] + 0.3 * _rng.normal(size=24)).round(3).rename("response")
LABELS = (Y > 0).map({True: "high", False: "low"})
DOSE = X[["dose"]].to_numpy()
QUICK = uq.MAP(steps=10)


def line(x, y=None):
    slope = pyro.sample("slope/dose", dist.Normal(0.0, 5.0))
    noise = pyro.param("noise", torch.tensor(1.0), constraint=dist.constraints.positive)
    with pyro.plate("row", len(x)):
        pyro.sample("y", dist.Normal(slope * x[:, 0], noise), obs=y)


def fitted(model, x=X, y=Y, method=QUICK, **options):
    return uq.fit(model, x, y, method=method, seed=0, compile=False, progress=False, **options)


def summary(value, x):
    """Numbers that depend on everything in a saved object."""
    if hasattr(value, "predict"):
        return value.predict(x).to_dataframe().select_dtypes("number").to_numpy()
    return np.array(value(held_out()))


def held_out():
    return uq.Prediction.from_gaussians(2 * DOSE.T, np.full((1, 24), 0.2))
