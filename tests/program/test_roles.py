"""The account of a program: each site's role comes from what reads it, and from nothing else."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.nn import PyroModule, PyroSample
from torch.nn.functional import softplus

import pyrouq as uq
from pyrouq.errors import listening
from pyrouq.fitting import bind

N = 12
X, Y = np.sort(np.random.default_rng(0).normal(size=N)), np.random.default_rng(1).normal(size=N)


def normal(name, *shape, **infer):
    return pyro.sample(name, dist.Normal(0.0, 1.0).expand(shape).to_event(), infer=infer)


def observe(mean, y):
    pyro.sample("y", dist.Normal(mean, 1.0).to_event(), obs=y)


def kernel(x, length=1.0):
    return torch.exp(-(((x[:, None] - x) / length) ** 2)) + 0.01 * torch.eye(len(x))


def joint(x):
    return pyro.sample("z", dist.MultivariateNormal(0 * x, kernel(x)))


def walk(n):
    return dist.MultivariateNormal(torch.zeros(n), scale_tril=torch.ones(n, n).tril())


def by_factor(x):
    z = normal("z", len(x))
    pyro.factor("walk", -z.diff().square().sum())
    return z


@pytest.mark.parametrize(
    ("mean", "role"),
    [
        (lambda x: normal("z") * x, "parameter"),
        (lambda x: (x[:, None] * torch.arange(N)).cos() @ normal("z", N), "parameter"),
        (lambda x: normal("z", N)[(3 * x).long() + 6], "group effect"),
        (lambda x: (normal("a") * normal("z", 2))[(x > 0).long()], "group effect"),
        (lambda x: normal("z", len(x)) * x, "row effect"),
        (lambda x: normal("z", N), "row effect"),
        (lambda x: normal("z", 2, len(x)).sum(0), "row effect"),
        (lambda x: pyro.sample("z", dist.Bernoulli(0 * x + 0.5).to_event()), "row effect"),
        (lambda x: normal("z", len(x)).cumsum(0), "state"),
        (lambda x: torch.ones(len(x), len(x)).tril() @ normal("z", len(x)), "state"),
        (lambda x: torch.cat([x[:1], normal("z", len(x) - 1)]).cumsum(0), "state"),
        (lambda x: pyro.sample("z", walk(len(x))), "state"),
        (by_factor, "state"),
        (lambda x: torch.linalg.cholesky(kernel(x)) @ normal("z", len(x)), "function"),
        (lambda x: torch.linalg.cholesky(kernel(x, 1e-6)) @ normal("z", len(x)), "function"),
        (joint, "function"),
        (lambda x: normal("z", len(x), role="function").cumsum(0), "function"),
    ],
)
def test_the_role_of_a_latent(mean, role):
    table = uq.describe(lambda x, y: observe(mean(x), y), X, Y)
    assert table.role["z"] == role
    assert "z" in table.depends_on["y"]


def test_observed_sites_factors_and_the_rest():
    def model(x, y):
        b, scale = normal("b", N), pyro.param("scale", torch.tensor(1.0))
        pyro.factor("as_many_as_rows", -b.square())
        pyro.factor("summed", -(y["v"] - b[0]).square().sum())
        with pyro.plate("row", len(x)):
            pyro.sample("x", dist.Normal(b[0], 1.0), obs=x)
            u = pyro.sample("u", dist.Normal(b[1] * x, scale), obs=y["u"])
            pyro.sample("v", dist.Normal(pyro.deterministic("mean", b[2] * u), 1.0), obs=y["v"])
            pyro.factor("truncation", -b[3].exp())

    table = uq.describe(model, X, {"u": Y, "v": -Y})
    assert table.role.to_dict() == {
        "b": "parameter",
        "scale": "point",
        "as_many_as_rows": "prior term",
        "summed": "likelihood term",
        "x": "input",
        "u": "outcome",
        "mean": "derived",
        "v": "outcome",
        "truncation": "likelihood term",
    }
    assert table.depends_on["u"] == ("b", "scale", "x") and table.depends_on["v"] == ("b", "u")
    assert (table.dims["u"], table["shape"]["truncation"]) == (("row",), (N,))


def test_a_doubtful_role_says_how_to_overrule_it_and_a_wrong_one_is_refused():
    notices = []
    with listening(notices.append):
        table = uq.describe(lambda x, y: observe(normal("z", len(x)).cumsum(0), y), X, Y)
    assert "'z' is taken for a state" in notices[0]
    assert "'role': 'function'" in table.note["z"]
    with pytest.raises(uq.InputError, match="'z' has role='input': choose among"):
        uq.describe(lambda x, y: observe(normal("z", role="input") * x, y), X, Y)


@pytest.mark.parametrize(
    "model", [uq.BNN(hidden=(3,), head=uq.heads.Gaussian()), uq.GP(), uq.StackedGP(inducing=4)]
)
def test_a_packaged_model_is_described_too(model):
    roles = uq.describe(model, X, Y).role
    assert roles["noise_sd"] == "parameter" and roles["y"] in ("outcome", "likelihood term")
    assert not {*roles} & {"row effect", "state", "group effect"}


def module(*widths):
    net = PyroModule[torch.nn.Sequential](
        *(PyroModule[torch.nn.Linear](1, 1, bias=False) for _ in widths)
    )
    for layer in net:
        layer.weight = PyroSample(dist.Normal(0.0, 1.0).expand([1, 1]).to_event(2))
    return lambda x: net(x[:, None])[:, 0]


@pytest.mark.parametrize(
    ("mean", "kind"),
    [
        (lambda x: (x[:, None] @ normal("a", 1, 4)).relu() @ normal("b", 4), "net"),
        (lambda x: (x[:, None] * normal("a", 9)).sigmoid() @ normal("b", 9), "net"),
        (module(1, 1), "net"),
        (module(1), "statistical"),
        (lambda x: (normal("z", 3, 2) @ softplus(normal("s", 2)).diag())[0, 1] * x, "statistical"),
        (lambda x: (x[:, None] * normal("frequency", 2)).sin() @ normal("b", 2), "statistical"),
        (lambda x: (x[:, None] - normal("knot", 3)).relu() @ normal("b", 3), "statistical"),
        (lambda x: x[:, None].expand(-1, 2) @ normal("a", 2).tanh(), "statistical"),
    ],
)
def test_a_net_is_one_beyond_doubt(mean, kind):
    assert bind(lambda x, y: observe(mean(x), y), X, Y).kind.name == kind


def test_kind_settles_it():
    def model(x, y):
        observe(normal("a") * x, y)

    fit = uq.fit(model, X, Y, kind="net", method=uq.MAP(steps=2), compile=False, seed=0)
    assert (fit.bound.kind.name, fit.posterior["a"].dtype) == ("net", "float32")
    assert fit.describe().role["a"] == "parameter"
    with pytest.raises(uq.InputError, match="kind="):
        uq.fit(model, X, Y, kind="deep")
    with pytest.raises(uq.InputError, match="kind="):
        uq.fit(uq.BNN(), X, Y, kind="net")
