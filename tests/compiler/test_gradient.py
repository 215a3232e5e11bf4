"""The compiled gradient against stock Pyro."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine

import pyrouq as uq
from pyrouq.compiler import Density, compile_gradient, native
from pyrouq.core.isolation import isolated
from pyrouq.fitting import bind

pytestmark = pytest.mark.skipif(native.find_compiler() is None, reason="needs a C++ compiler")


def hierarchical_net(x, y=None):
    scale = pyro.sample("scale", dist.HalfNormal(1.0))
    w1 = pyro.sample("w1", dist.StudentT(4.0, 0.0, scale).expand([3, 8]).to_event(2))
    w2 = pyro.sample("w2", dist.Normal(0.0, scale).expand([8]).to_event(1))
    with pyro.plate("data", len(x)):
        pyro.sample("y", dist.Normal(torch.tanh(x @ w1) @ w2, 0.5), obs=y)


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    return rng.normal(size=(500, 3)), rng.normal(size=500), rng.uniform(0, 2, 500)


def test_blocks_of_rows_add_up_to_stock_pyros_density(data):
    x, y, weights = data
    with isolated(0):
        density = Density(bind(hierarchical_net, x, y, weights=weights))
        kernel = compile_gradient(density, 10**4)
        at = kernel.bind(density.start(3))
    assert (kernel.backend, density.model.kind.name) == ("native", "net")
    assert kernel.block < 500
    at.evaluate()
    for z, value, grad in zip(at.z.clone(), at.value, at.grad, strict=True):
        z = z.clone().requires_grad_()
        values = {"scale": z[0].exp(), "w1": z[1:25].view(3, 8), "w2": z[25:]}
        tensors = (torch.tensor(a, dtype=torch.float32) for a in (x, y))
        trace = poutine.trace(poutine.condition(hierarchical_net, values)).get_trace(*tensors)
        trace.compute_log_prob()
        wanted = z[0] + (trace.nodes["y"]["log_prob"] * torch.tensor(weights)).sum()
        wanted = wanted + sum(trace.nodes[name]["log_prob_sum"] for name in values)
        torch.testing.assert_close(value, wanted.detach(), rtol=1e-5, atol=0)
        torch.testing.assert_close(grad, torch.autograd.grad(wanted, z)[0], rtol=1e-3, atol=1e-3)


def test_one_pass_of_minibatches_averages_to_the_full_gradient(data):
    x, y, weights = data
    with isolated(0):
        density = Density(bind(uq.BNN(), x, y, weights=weights))
        z = density.start(1)
        whole = compile_gradient(density, 10**4).bind(z)
        part = compile_gradient(density, 10**4, batch_size=100).bind(z)
    whole.evaluate()
    grads = [(part.evaluate(), part.grad.clone())[1] for _ in range(5)]
    assert not torch.allclose(grads[0], whole.grad, rtol=0.05)
    torch.testing.assert_close(sum(grads) / 5, whole.grad, rtol=1e-3, atol=1e-2)


def normal(name, *shape):
    return pyro.sample(name, dist.Normal(0.0, 1.0).expand(shape).to_event())


def test_common_distributions_and_constraints_are_all_compiled():
    counts = torch.tensor([0, 1, 2, 1])

    def model():
        ordered = dist.ImproperUniform(dist.constraints.ordered_vector, (), (2,))
        cuts, a, y = pyro.sample("cuts", ordered), normal("a", 4), counts.double()
        shares = pyro.sample("shares", dist.Dirichlet(torch.ones(3)))
        size = pyro.sample("size", dist.InverseGamma(2.0, 2.0))
        mixture = dist.MixtureSameFamily(dist.Categorical(shares), dist.Normal(a[:3], size))
        with pyro.plate("data", 4):
            pyro.sample("rank", dist.OrderedLogistic(a, cuts), obs=counts)
            pyro.sample("count", dist.NegativeBinomial(size, logits=a), obs=y)
            pyro.sample("hits", dist.Binomial(5, logits=a), obs=y)
            pyro.sample("mixed", mixture, obs=y)

    with isolated(0, torch.float64):
        density = Density(bind(model, None, None))
        kernel = compile_gradient(density, 10**4)
        at = kernel.bind(density.start(1))
        at.evaluate()
        wanted = torch.autograd.functional.jacobian(density.log_prob, at.z[0])
    assert kernel.backend == "native", kernel.kernel.why_slow
    torch.testing.assert_close(at.grad[0], wanted)
