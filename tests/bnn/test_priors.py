"""Priors on weights, and the prior predictive."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats
from torch import nn

import pyrouq as uq
from pyrouq.core.isolation import isolated
from pyrouq.fitting.prior_draws import prior_draws
from tests.bnn import nets

priors = uq.priors
X = np.random.default_rng(0).normal(size=(12, 8))
Y = 100 + 5 * X[:, 0]
WIDTH = (2 / 8) ** 0.5


def horseshoe(n, rng):
    free = 0.25 * np.abs(rng.standard_cauchy(n) * rng.standard_cauchy(n))
    slab = stats.invgamma(2, scale=2).rvs(n, rng)
    return WIDTH / 0.2**0.5 * np.sqrt(slab * free**2 / (slab + free**2)) * rng.normal(size=n)


SIMULATED = {
    "Normal": lambda n, rng: WIDTH * rng.normal(size=n),
    "Laplace": lambda n, rng: rng.laplace(0, WIDTH / 2**0.5, n),
    "StudentT": lambda n, rng: WIDTH * rng.standard_t(4, n),
    "ScaleMixture": lambda n, rng: WIDTH * rng.choice([1, 0.1], n) * rng.normal(size=n),
    "Hierarchical": lambda n, rng: WIDTH * np.abs(rng.normal(size=n)) * rng.normal(size=n),
    "ARD": lambda n, rng: WIDTH * rng.exponential(size=n) * rng.normal(size=n),
    "Horseshoe": horseshoe,
}


def test_every_prior_is_tested():
    elsewhere = {"Belief", "FromGP"}  # Each has a file of tests.
    assert set(priors.__all__) == {*SIMULATED, "Pretrained", "Prior", *elsewhere}


@pytest.mark.parametrize("name", SIMULATED)
def test_a_weight_has_the_stated_distribution(name):
    bound = uq.BNN(hidden=[2], prior=getattr(priors, name)()).bind(X, Y)
    drawn = prior_draws(bound, 600 if name in ("StudentT", "Horseshoe") else 4000, 0)
    weights = (drawn.deterministic() or {"0.weight": drawn.values["0.weight"][None]})["0.weight"]
    simulated = SIMULATED[name](40_000, np.random.default_rng(0))
    assert stats.ks_2samp(weights[0, :, 0, 0], simulated).pvalue > 1e-3


@pytest.mark.parametrize("kind", ["conv", "transformer", "lstm"])
@pytest.mark.parametrize("name", [*SIMULATED, "Pretrained"])
def test_a_pretrained_net_starts_at_its_weights_under_any_prior(name, kind):
    net, x, y = nets.make(kind)
    bound = uq.BNN(net, prior=getattr(priors, name)(), pretrained=True).bind(x, y)
    with isolated(0):
        outputs = bound.outputs(bound.start(), bound.batch)
    assert torch.allclose(outputs, net.eval()(x), atol=1e-5)


def test_scale_mixture_density():
    fn, w = priors.ScaleMixture(share=0.3, ratio=0.01).family(2.0), np.array([0.0, 0.05, -7.0])
    exact = np.log(0.3 * stats.norm(0, 2).pdf(w) + 0.7 * stats.norm(0, 0.02).pdf(w))
    assert np.allclose(fn.log_prob(torch.tensor(w)), exact)


def test_pretrained_prior_is_centred_on_the_nets_weights():
    net = nn.Linear(8, 2)
    bound = uq.BNN(net, prior=priors.Pretrained(0.1)).bind(X, Y)
    fn = bound.example_trace.nodes["weight"]["fn"]
    assert torch.equal(fn.mean, net.weight)
    assert torch.allclose(fn.stddev, 0.1 * net.weight.square().mean().sqrt())


def test_default_prior_of_an_own_net_suits_each_kind_of_parameter():
    net, x, y = nets.make("conv")
    nodes = uq.BNN(net).bind(x, y).example_trace.nodes
    assert torch.allclose(nodes["0.weight"]["fn"].stddev, torch.tensor(2 / 9).sqrt())
    assert (nodes["1.weight"]["fn"].mean == 1).all()


def test_the_first_matching_pattern_decides_and_functions_share_hyperpriors():
    def shared(name, shape):
        return dist.Normal(0.0, pyro.sample("tau", dist.HalfNormal(1.0)))

    bound = uq.BNN(hidden=[2], prior={"0.bias": dist.Laplace(0.0, 1.0), "*": shared}).bind(X, Y)
    nodes = bound.example_trace.nodes
    assert list(bound.sites) == ["tau", "0.weight", "0.bias", "2.weight", "2.bias"]
    assert isinstance(nodes["0.bias"]["fn"].base_dist, dist.Laplace)
    assert (nodes["2.bias"]["fn"].stddev == nodes["tau"]["value"]).all()


@pytest.mark.parametrize("y", [None, Y, np.tile(Y, 3)])
def test_prior_predictive_of_a_line_has_the_closed_form(y):
    model = uq.BNN(hidden=[], head=uq.heads.Gaussian(noise_sd=0.5), prior=dist.Normal(0.0, 2.0))
    pred = uq.prior_predictive(
        model, pd.DataFrame(X, index=list("abcdefghijkl")), y, draws=4000, seed=0
    )
    loc, scale = (0, 1) if y is None else (Y.mean(), Y.std())
    variance = 4 * scale**2 * (1 + (stats.zscore(X) ** 2).sum(1))
    assert np.allclose(pred.decompose().epistemic_var, variance, rtol=4 * (2 / 4000) ** 0.5)
    assert np.allclose(pred.decompose().aleatoric_var, 0.25)
    assert (np.abs(pred.mean - loc) < 4 * np.sqrt(variance / 4000)).all()
    assert list(pred.index) == list("abcdefghijkl")


@pytest.mark.parametrize("y", [None, Y])
def test_prior_predictive_of_a_hand_written_model(y):
    def model(x, y):
        slope = pyro.sample("slope", dist.Normal(1.0, 2.0))
        with pyro.plate("row", len(x)):
            pyro.sample("y", dist.Normal(slope * x, 0.5), obs=y)

    split = uq.prior_predictive(model, X[:, 0], y, draws=4000, seed=0).decompose()
    assert np.allclose(split.epistemic_var, 4 * X[:, 0] ** 2, rtol=4 * (2 / 4000) ** 0.5)
    assert np.allclose(split.aleatoric_var, 0.25)


def test_prior_predictive_of_a_gp_ignores_y():
    pred = uq.prior_predictive(uq.GP(), X, Y, draws=50, seed=0)
    assert np.allclose(pred.mean, Y.mean()) and (pred.sd > 0.5 * Y.std()).all()
    assert np.allclose(uq.prior_predictive(uq.GP(), X, draws=5, seed=0).mean, 0)


def test_prior_predictive_of_classes_and_counts():
    named = uq.BNN(head=uq.heads.Categorical(["b", "a", "c"]))
    assert uq.prior_predictive(named, X, draws=5, seed=0).classes == ("b", "a", "c")
    assert uq.prior_predictive(uq.BNN(), X, Y > 100, draws=5, seed=0).classes == (False, True)
    assert uq.prior_predictive(uq.BNN(head=uq.heads.Poisson()), X, draws=5, seed=0).mean.min() > 0
    with pytest.raises(uq.InputError, match="needs y="):
        uq.prior_predictive(uq.BNN(head=uq.heads.Categorical()), X)


def test_an_improper_prior_has_no_prior_predictive():
    flat = dist.ImproperUniform(dist.constraints.real, (), ())
    with pytest.raises(uq.UnsupportedError, match="improper"):
        uq.prior_predictive(uq.BNN(prior=flat), X, Y)
