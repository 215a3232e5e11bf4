"""The saved files of the release, 70d8c46: what each holds, and the script that writes them.

``PYTHONPATH=<a checkout of the release> python tests/released/saved.py`` writes the files that are
missing from files/, and adds what the release makes of them to saved.json. Nothing is ever written
twice. The code below is a user's, so it stays as it is too: the files check it as they load.
"""

import inspect
import json
import pkgutil
import warnings
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
import xarray as xr
from pyro.infer.autoguide import AutoNormal
from torch import nn

import pyrouq as uq
from pyrouq import guides, heads, kernels, means, priors

FILES, RECORD = Path(__file__).with_name("files"), Path(__file__).with_name("saved.json")
SEEDS = 8

_rng = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {"dose": _rng.normal(size=24).round(3), "site": list("abc") * 8},
    index=[f"patient {i}" for i in range(24)],
)
Y = (2 * TABLE["dose"] + 0.3 * _rng.normal(size=24)).round(3).rename("response")
X, REAL = TABLE[["dose"]].to_numpy(), Y.to_numpy()
PAIR = np.stack([REAL, 10 - 3 * X[:, 0] + _rng.normal(size=24)], 1)
POSITIVE = 20 * np.exp(0.3 * REAL)
COUNTS = _rng.poisson(POSITIVE / 4)
LABELS = np.array(["ant", "bee", "cat"])[np.digitize(REAL + _rng.normal(size=24), [-1, 1])]
SHARES = _rng.dirichlet([6, 9, 12], 24)
VOTES = pd.DataFrame(_rng.multinomial(5, SHARES), columns=["ant", "bee", "cat"])
MESSY = TABLE.assign(
    age=np.where(np.arange(24) % 5, np.arange(24.0) + 30, np.nan),
    smoker=np.arange(24) % 2 == 0,
    seen=pd.date_range("2020-01-01", periods=24, freq="17D"),
)
CHAIN = {"nodes": X, "adjacency": np.eye(24) + np.eye(24, k=1)}
NEW_LEVEL = pd.DataFrame({"dose": [0.5, -1.0, 0.5], "site": ["a", "c", "new"]})


def line(x, y=None):
    slope = pyro.sample("slope/dose", dist.Normal(0.0, 5.0))
    noise = pyro.param("noise", torch.tensor(1.0), constraint=dist.constraints.positive)
    with pyro.plate("row", len(x)):
        pyro.sample("y", dist.Normal(slope * x[:, 0], noise), obs=y)


def regression(x, y=None):
    slope = pyro.sample("slope", dist.Normal(0.0, 5.0))
    noise = pyro.sample("noise", dist.HalfNormal(1.0))
    with pyro.plate("row", len(x)):
        pyro.sample("y", dist.Normal(pyro.deterministic("mean", slope * x[:, 0]), noise), obs=y)


def multilevel(x, y=None):
    slope = pyro.sample("slope", dist.Normal(0.0, 5.0))
    scale = pyro.sample("scale", dist.HalfNormal(1.0))
    with pyro.plate("site", x["n_site"]):
        effect = scale * pyro.sample("z", dist.Normal(0.0, 1.0))
    with pyro.plate("row", len(x["dose"])):
        pyro.sample("y", dist.Normal(slope * x["dose"] + effect[x["site"]], 0.3), obs=y)


def overdispersed(x, y=None):
    level = pyro.sample("level", dist.Normal(1.5, 0.3))
    with pyro.plate("row", len(x)):
        excess = pyro.sample("excess", dist.Normal(0.0, 0.2))
        pyro.sample("y", dist.Poisson((level + 0.6 * x[:, 0] + excess).exp()), obs=y)


def written_net(x, y=None):
    first = pyro.sample("first", dist.Normal(0.0, 1.0).expand([1, 3]).to_event(2))
    last = pyro.sample("last", dist.Normal(0.0, 1.0).expand([3]).to_event(1))
    with pyro.plate("row", len(x)):
        pyro.sample("y", dist.Normal(torch.tanh(x @ first) @ last, 0.3), obs=y)


def two_outcomes(x, y=None):
    slope = pyro.sample("slope", dist.Normal(0.0, 3.0))
    with pyro.plate("row", len(x)):
        for name, mean in (("up", slope * x[:, 0]), ("down", 10 - slope * x[:, 0])):
            pyro.sample(name, dist.Normal(mean, 1.0), obs=None if y is None else y[name])


class Graph(nn.Linear):
    def forward(self, nodes, adjacency):
        return super().forward(adjacency @ nodes)


def graph_net():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return uq.BNN(Graph(1, 2))


def net():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(1, 3), nn.Tanh(), nn.Linear(3, 2))


def wide_prior(name, shape):
    return dist.Normal(0.0, 3.0)


class SharedShape(heads.Head):
    n_outputs = 1

    def own_outputs(self):
        return pyro.sample("shape", dist.Normal(2.0, 0.5))[None]

    def distribution(self, outputs):
        mean, shape = (nn.functional.softplus(outputs) + 1e-4).unbind(-1)
        return dist.Gamma(shape, shape / mean)


@dataclass(frozen=True, eq=False)
class Cauchy(kernels.Kernel):
    width: Any = None

    def priors(self, space):
        return {"width": dist.LogNormal(0.0, 1.0)}

    def between(self, a, b, width):
        return 1 / (1 + ((a - b.T) / width) ** 2)


def fitted(model, method, y=REAL, x=X, **options):
    return uq.fit(model, x, y, method=method, seed=0, compile=False, progress=False, **options)


def bnn(head=None, prior=None, **options):
    return uq.BNN(hidden=(3,), head=head, prior=prior, **options)


def svi(guide=None, **options):
    return uq.SVI(guide, steps=20, draws=6, **options)


def laplace(curvature=None, **options):
    return uq.Laplace(curvature, steps=20, draws=6, **options)


MAP = uq.MAP(steps=10)
NUTS = uq.NUTS(chains=2, draws=6, warmup=20, max_tree_depth=3)


def numbers():
    return uq.Prediction.from_gaussians(2 * X.T, np.full((1, 24), 0.2))


def unequal_numbers():
    return uq.Prediction.from_gaussians(2 * X.T, 0.2 + X.T**2)


def classes():
    return uq.Prediction.from_probs(SHARES)


def counts():
    return uq.load(FILES / "poisson-sghmc.nc").predict(X)


@dataclass(frozen=True)
class Saved:
    """A file. `given` is rows for a fit, and makes a prediction for what is applied to one.

    `code` makes what ``model=`` needs. `make` is None for a file from before the release.
    """

    make: Callable[[], Any] | None
    given: Any
    code: Callable[[], Any] = lambda: None
    data: bool = True


def fit(model, method, y=REAL, x=X, *, new=None, data=True, **options):
    new = x[:3] if new is None else new
    return Saved(lambda: fitted(model, method, y, x, **options), new, data=data)


def own(code, method, y=REAL, x=X, *, new=None, data=True, **options):
    new = x[:3] if new is None else new
    return Saved(lambda: fitted(code(), method, y, x, **options), new, code, data)


def recalibrator(held_out, y, method):
    return Saved(lambda: uq.recalibrate(held_out(), y, method), held_out)


def nested_stack():
    inner = uq.stack([fitted(regression, laplace()), fitted(uq.GP(), MAP)], weights=[1, 3])
    return uq.stack([inner, fitted(uq.BNN(net()), MAP)], X, REAL)


def meta_stack():
    fits = [fitted(model, MAP, LABELS) for model in (uq.BNN(hidden=()), bnn())]
    return uq.stack(fits, X, LABELS, meta=uq.BNN(hidden=()), method=MAP, seed=0)


SMOOTH = kernels.Matern12() + kernels.Matern32(1.5) * kernels.Periodic(2.0) + kernels.White()
TREND = kernels.Matern52() + kernels.RationalQuadratic() + kernels.Linear() + kernels.Constant()
BY_NAME = {"*.weight": dist.StudentT(4.0, 0.0, 1.0), "*.bias": priors.Laplace()}
CLASS = np.unique(LABELS, return_inverse=True)[1]

SAVED = {
    "bnn": Saved(None, TABLE[:3]),
    "classes": Saved(None, TABLE[:3]),
    "gp": Saved(None, TABLE[:3]),
    "line": Saved(None, X[:3], lambda: line),
    "conformal": Saved(None, numbers),
    "stack": Saved(None, X[:3]),
    # Nets: every head, prior, method and guide.
    "gaussian-nuts": fit(bnn(heads.Gaussian(), priors.ARD()), NUTS, Y, MESSY),
    "student-hmc": fit(
        bnn(heads.StudentT(), priors.StudentT()), uq.HMC(2, 4, 10, leapfrog_steps=3)
    ),
    "lognormal-mclmc": fit(
        bnn(heads.LogNormal(), priors.Hierarchical()), uq.MCLMC(2, 4, 20, 1), POSITIVE
    ),
    "poisson-sghmc": fit(
        bnn(heads.Poisson(), priors.Normal()), uq.SGHMC(2, 4, 20, 1), COUNTS, weights=1 + CLASS
    ),
    "negative-binomial-metropolis": fit(
        bnn(heads.NegativeBinomial(), priors.ScaleMixture()), uq.Metropolis(2, 4, 10, 1), COUNTS
    ),
    "multivariate-full-rank": fit(bnn(heads.MultivariateGaussian()), svi(guides.FullRank()), PAIR),
    "mixture-low-rank": fit(bnn(heads.Mixture(2), priors.Horseshoe()), svi(guides.LowRank(2))),
    "bernoulli-flow": fit(bnn(heads.Bernoulli()), svi(guides.Flow("affine", 2, 4)), REAL > 0),
    "proportions-mean-field": fit(bnn(heads.Proportions()), svi(guides.MeanField()), SHARES),
    "quantile-ensemble": fit(bnn(heads.Quantile([0.05, 0.5, 0.95])), uq.Ensemble(2, steps=10)),
    "logits-dropout": fit(
        bnn(heads.GaussianLogits(samples=8)), uq.Dropout(0.2, steps=10, draws=6), LABELS
    ),
    "soft-labels-swag": fit(bnn(heads.SoftLabels()), uq.SWAG(2, 20, draws=6), VOTES),
    "evidential": fit(bnn(heads.Evidential(0.01)), MAP),
    "evidential-classes": fit(bnn(heads.EvidentialCategorical()), MAP, LABELS),
    "penalized": fit(bnn(heads.Penalized(heads.Heteroscedastic(), 0.1)), MAP),
    "kronecker": fit(bnn(heads.Categorical()), laplace("kronecker"), LABELS),
    "stock-priors": fit(
        bnn(heads.Gaussian(dist.LogNormal(-1.0, 0.5)), BY_NAME, activation=nn.LeakyReLU(0.3)), MAP
    ),
    "net-groups": fit(bnn(), svi(), Y, TABLE, new=NEW_LEVEL, groups="site"),
    "net-no-rows": fit(bnn(), laplace(), Y, TABLE, data=False),
    # Gaussian processes: every kernel and mean.
    "exact-gp": fit(uq.GP(SMOOTH, mean=means.Polynomial(2)), laplace()),
    "sparse-gp": fit(uq.GP(TREND, mean=means.Linear(), inducing=4), svi()),
    "gp-groups": fit(
        uq.GP(kernels.SquaredExponential(), mean=means.Zero()),
        MAP,
        Y,
        TABLE,
        new=NEW_LEVEL,
        groups="site",
    ),
    "gp-classes": fit(uq.GP(mean=means.Constant(), inducing=4), svi(), LABELS, data=False),
    "stacked-gp": fit(uq.StackedGP(inducing=4), svi()),
    # A user's own code.
    "deep-kernel": own(lambda: uq.DeepKernel(net()), MAP),
    "deep-kernel-grid": own(lambda: uq.DeepKernel(net(), grid=5), svi()),
    "own-net": own(
        lambda: uq.BNN(net(), prior=priors.Pretrained(), pretrained=True, stochastic="last"),
        laplace(),
    ),
    "own-graph": own(graph_net, MAP, x=CHAIN, new=CHAIN),
    "own-head-and-prior": own(lambda: bnn(SharedShape(), wide_prior), svi(), POSITIVE),
    "own-kernel": own(lambda: uq.GP(Cauchy() + kernels.Linear()), MAP),
    "own-guide": own(lambda: regression, svi(lambda model: AutoNormal(model))),
    "program-nuts": own(lambda: regression, NUTS),
    "program-mixture": own(lambda: regression, svi(guides.Mixture(2))),
    "program-no-rows": own(lambda: regression, svi(guides.Flow("spline", 2, 4)), data=False),
    "program-groups": own(lambda: multilevel, NUTS, Y, TABLE, new=NEW_LEVEL, groups="site"),
    "program-row-latents": own(lambda: overdispersed, NUTS, COUNTS),
    "program-outcomes": own(
        lambda: two_outcomes, MAP, {"up": REAL, "down": PAIR[:, 1]}, target="up"
    ),
    "program-net": own(lambda: written_net, laplace()),
    # What is learnt after a fit.
    "nested-stack": Saved(nested_stack, X[:3], lambda: [regression, None, net()]),
    "meta-stack": Saved(meta_stack, X[:3], data=False),
    "scale": recalibrator(numbers, REAL, "scale"),
    "quantile-map": recalibrator(numbers, REAL, "isotonic"),
    "count-scale": recalibrator(counts, COUNTS, "scale"),
    "temperature": recalibrator(classes, CLASS, "temperature"),
    "platt": recalibrator(classes, CLASS, "platt"),
    "isotonic": recalibrator(classes, CLASS, "isotonic"),
    "conformal-sets": Saved(lambda: uq.conformalize(classes(), CLASS, 0.6, "aps"), classes),
    "percentile": Saved(lambda: uq.posthoc.percentile(unequal_numbers(), "total"), unequal_numbers),
}


def load(name, path=None):
    return uq.load(path or FILES / f"{name}.nc", SAVED[name].code())


def predicted(value, given, seed=0):
    """What a saved object gives, as named arrays."""
    found = value(given()) if callable(given) else value.predict(given, seed=seed)
    if isinstance(found, uq.Prediction):
        return {
            k: v.to_numpy()[:6] for k, v in found.to_dataframe().select_dtypes("number").items()
        }
    return {"values": np.array(found, float)}


def posterior_means(fit):
    return {k: v.mean(("chain", "draw")).values.ravel()[:3] for k, v in fit.posterior.items()}


def exported(fit):
    """The variables in each ArviZ group."""
    data = fit.to_arviz()
    groups = data.children if isinstance(data, xr.DataTree) else data.groups()
    return {group: list(data[group].data_vars) for group in groups}


def stored_names(path):
    """The classes that a file names."""
    with xr.open_dataset(path, group="pyrouq", engine="h5netcdf", decode_cf=False) as group:
        text, nodes = group["json"].values.tobytes(), []
    json.loads(text, object_hook=nodes.append)
    return {node["class"] for node in nodes if node.get("is") == "object"}


def _storable_names():
    """The registered classes, less the bases and those that cannot be built from their fields."""
    for module in pkgutil.walk_packages(uq.__path__, "pyrouq."):
        if module.name != "pyrouq.__main__":
            import_module(module.name)

    def can_be_saved(kind):
        if not is_dataclass(kind) or inspect.isabstract(kind):
            return False
        is_base = kind.__subclasses__() and kind.__name__ not in uq.__all__ + heads.__all__
        settings = {field.name for field in fields(kind) if field.init}
        return not is_base and inspect.signature(kind).parameters.keys() == settings

    return sorted(name for name, kind in uq.Fit.registry.items() if can_be_saved(kind))


def _record(name):
    """The mean and sd of the predictions over seeds, as some draw new latents for new rows."""
    saved, path = SAVED[name], FILES / f"{name}.nc"
    if not path.exists():
        saved.make().save(path, **({} if saved.data else {"data": False}))
    value = load(name)
    runs = [predicted(value, saved.given, seed) for seed in range(SEEDS)]
    runs = {column: np.stack([run[column] for run in runs]) for column in runs[0]}
    record = {"predicted": {column: values.mean(0) for column, values in runs.items()}}
    if any((values != values[0]).any() for values in runs.values()):
        record["sd"] = {column: values.std(0, ddof=1) for column, values in runs.items()}
    if isinstance(value, uq.Fit):
        record |= {"posterior": posterior_means(value), "arviz": exported(value)}
        if not saved.data:
            record["problems"] = value.diagnose().problems
    return record


def _rounded(values):
    return np.vectorize(lambda value: float(f"{value:.7g}"))(values).tolist()


if __name__ == "__main__":
    warnings.simplefilter("ignore", uq.UQWarning)
    records = json.loads(RECORD.read_text()) if RECORD.exists() else {}
    records.setdefault("stored classes", _storable_names())
    for name in SAVED:
        if name not in records:
            records[name] = _record(name)
            lines = [f'"{k}": {json.dumps(v, default=_rounded)}' for k, v in records.items()]
            RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
