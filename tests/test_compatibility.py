"""The table of model against method in docs/compatibility.md is what the package does.

Each cell is a tiny uncompiled fit and a prediction, or the method's refusal. To rewrite the page:

    PYROUQ_REWRITE=1 pytest tests/test_compatibility.py
"""

import os
from pathlib import Path

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from torch import nn

import pyrouq as uq
from pyrouq.inference.registry import NAMED

PAGE = Path(__file__).parents[1] / "docs" / "compatibility.md"
FITS, REFUSED = "✓", "—"

METHODS = {
    "nuts": uq.NUTS(chains=1, draws=2, warmup=2, max_tree_depth=1),
    "hmc": uq.HMC(chains=1, draws=2, warmup=2, leapfrog_steps=1),
    "metropolis": uq.Metropolis(chains=1, draws=2, warmup=2, thin=1),
    "mclmc": uq.MCLMC(chains=1, draws=2, warmup=5, thin=1),
    "sghmc": uq.SGHMC(chains=1, draws=2, steps=8, cycles=1),
    "svi": uq.SVI(steps=3, particles=1, temperature=1.0, draws=4),
    "flow": uq.SVI(uq.guides.Flow("affine"), steps=3, particles=1, temperature=1.0, draws=4),
    "laplace": uq.Laplace(steps=20, tune=False, draws=4),
    "map": uq.MAP(steps=3, starts=1),
    "ensemble": uq.Ensemble(members=2, steps=3),
    "dropout": uq.Dropout(rate=0.1, steps=3, draws=4),
    "swag": uq.SWAG(rank=2, steps=4, learning_rate=0.01, draws=4),
}

RNG = np.random.default_rng(0)
X = RNG.normal(size=(16, 1))
Y = X[:, 0] + 0.5 * RNG.normal(size=16)


def observe(mean, y):
    with pyro.plate("row", len(mean)):
        pyro.sample("y", dist.Normal(mean, 0.5), obs=y)


def slope():
    return pyro.sample("slope", dist.Normal(0.0, 1.0))


def line(x, y=None):
    observe(slope() * x[:, 0], y)


def series(x, y=None):
    observe(slope() * x[:, 0].cumsum(0), y)


def switch(x, y=None):
    observe(slope() * pyro.sample("on", dist.Bernoulli(0.5)) * x[:, 0], y)


def points_only(x, y=None):
    observe(pyro.param("slope", torch.zeros(())) * x[:, 0], y)


def net():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(1, 2), nn.Tanh(), nn.Linear(2, 1))


def bnn(head):
    return uq.BNN(hidden=[2], head=head)


MODELS = {
    "Pyro function": line,
    "Pyro function, coupled rows": series,
    "Pyro function, discrete latent": switch,
    "Pyro function, `pyro.param` only": points_only,
    "`BNN`, numbers": bnn(None),
    "`BNN`, classes": bnn(uq.heads.Categorical()),
    "`BNN`, reweighted loss": bnn(uq.heads.Heteroscedastic(beta=0.5)),
    "`BNN`, `Quantile` head": bnn(uq.heads.Quantile([0.1, 0.5, 0.9])),
    "`BNN`, pretrained": uq.BNN(
        net(), head=uq.heads.Gaussian(), stochastic="last", pretrained=True
    ),
    "`GP`, exact": uq.GP(),
    "`GP`, sparse": uq.GP(inducing=X[:3]),
    "`StackedGP`": uq.StackedGP(inducing=3),
    "`DeepKernel`, exact": uq.DeepKernel(net()),
    "`DeepKernel`, sparse": uq.DeepKernel(net(), inducing=3),
}


@pytest.fixture
def short_starts(monkeypatch):
    """The search for a starting point has no setting, and uncompiled it would take minutes."""
    monkeypatch.setattr("pyrouq.inference.optimize._STEPS_PER_CHECK", 3)
    for name, value in {"_NET_STEPS": 3, "_TRIES": 1, "_MOST_MEASURED": 0}.items():
        monkeypatch.setattr(f"pyrouq.inference.vi.guide.{name}", value)


def cell(name, method):
    y = Y > 0 if "classes" in name else Y
    try:
        fit = uq.fit(MODELS[name], X, y, method=method, seed=0, compile=False)
    except uq.UnsupportedError:
        return REFUSED
    pred = fit.predict(X)
    values = pred.probs if pred.classes else pred.quantile(0.5)
    assert len(values) == len(X) and np.isfinite(values).all()
    return FITS


def row(*cells):
    return f"| {' | '.join(cells)} |"


def read_page():
    """The text above the table, its rows by their first cells, and the text below."""
    lines = PAGE.read_text(encoding="utf-8").splitlines()
    first = next(i for i, text in enumerate(lines) if text.startswith("| Model |"))
    end = lines.index("", first)
    return lines[:first], {t.split(" | ")[0][2:]: t for t in lines[first:end]}, lines[end:]


def rewrite(name, new):
    above, rows, below = read_page()
    table = [row("Model", *METHODS), "|---" + "|:-:" * len(METHODS) + "|"]
    table += [new if other == name else rows.get(other, row(other, "")) for other in MODELS]
    PAGE.write_text("\n".join([*above, *table, *below]) + "\n", encoding="utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_the_page_says_what_happens(name, short_starts):
    found = row(name, *(cell(name, method) for method in METHODS.values()))
    if os.environ.get("PYROUQ_REWRITE"):
        rewrite(name, found)
    assert read_page()[1][name] == found, "Stale page: run this file with PYROUQ_REWRITE=1."


def test_the_table_has_every_method_and_model():
    assert set(map(type, METHODS.values())) == set(map(type, NAMED.values()))
    assert all(type(NAMED[name]) is type(method) for name, method in METHODS.items())
    header, _, *rows = read_page()[1].items()
    assert header[1] == row("Model", *METHODS)
    assert [name for name, _ in rows] == list(MODELS)
