"""Small fits of every kind, and the script that writes the files of the current format.

``python -m tests.storage.cases`` adds the missing files to tests/storage/format-N. None is ever
written again: they show that later versions still read them.
"""

import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch

import pyrouq as uq
from pyrouq.fitting.storage.netcdf import FORMAT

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


def stacked():
    """One of its fits has a shift of the noise."""
    x, y = np.tile(DOSE, (2, 1)), np.r_[Y, -Y]
    masked = fitted(uq.BNN(hidden=(3,)), x, y, uq.Dropout(0.1, steps=10, draws=4))
    return uq.stack([masked, fitted(uq.BNN(hidden=()), DOSE)], weights=[3, 1])


# The name of each file: how to make it, the rows to predict, and the code that loading needs.
KEPT = {
    "bnn": (lambda: fitted(uq.BNN(hidden=(3,)), method=uq.SVI(steps=20, draws=8)), X[:3], None),
    "classes": (lambda: fitted(uq.BNN(hidden=(3,)), y=LABELS), X[:3], None),
    "gp": (lambda: fitted(uq.GP()), X[:3], None),
    "line": (lambda: fitted(line, DOSE, Y, uq.Laplace(steps=30, draws=8)), DOSE[:3], line),
    "conformal": (lambda: uq.conformalize(held_out(), Y.to_numpy(), level=0.8), None, None),
    "stack": (stacked, DOSE[:3], None),
}

if __name__ == "__main__":
    warnings.simplefilter("ignore", uq.UQWarning)
    folder = Path(__file__).with_name(f"format-{FORMAT}")
    folder.mkdir(exist_ok=True)
    listed = folder / "expected.json"
    expected = json.loads(listed.read_text()) if listed.exists() else {}
    for name in KEPT.keys() - expected.keys():
        make, x, _ = KEPT[name]
        value = make()
        value.save(folder / f"{name}.nc")
        expected[name] = summary(value, x).tolist()
    listed.write_text(json.dumps(expected) + "\n")
