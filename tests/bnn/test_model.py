"""Binding a BNN: what becomes a site, and what is refused."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from torch import nn

import pyrouq as uq
from pyrouq.core.isolation import isolated
from pyrouq.errors import listening
from pyrouq.protocols.layers import wrapping
from tests.bnn import nets

X = np.random.default_rng(0).normal(size=(12, 3))
Y = X[:, 0]


def plain(outputs=2, *after):
    with isolated(0):
        return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, outputs), *after)


def start(bound):
    with isolated(0):
        return bound.start()


def test_sites_are_named_as_parameters_and_tied_weights_are_one_site():
    net, x, y = nets.make("tied")
    bound = uq.BNN(net).bind(x, y)
    assert list(bound.sites) == ["a.weight", "a.bias", "b.bias", "out.weight", "out.bias"]
    assert [layer.shared for layer in bound.layers()] == [True, True, False]
    assert list(uq.BNN(net, stochastic="b.weight").bind(x, y).sites) == ["a.weight"]


@pytest.mark.parametrize(
    ("settings", "latent", "points"),
    [
        ({"stochastic": "last"}, "2.weight 2.bias", "0.weight 0.bias"),
        ({"stochastic": "last", "frozen": True}, "2.weight 2.bias", ""),
        ({"stochastic": "last", "pretrained": True}, "2.weight 2.bias", ""),
        (
            {"stochastic": "2", "pretrained": True, "frozen": False},
            "2.weight 2.bias",
            "0.weight 0.bias",
        ),
        ({"stochastic": ["*.bias"], "frozen": "0"}, "0.bias 2.bias", "2.weight"),
        ({"frozen": ["0.weight"]}, "0.bias 2.weight 2.bias", ""),
        ({"stochastic": "activations", "frozen": "0"}, "2.activation", "2.weight 2.bias"),
    ],
)
def test_each_parameter_is_latent_a_point_or_frozen(settings, latent, points):
    bound = uq.BNN(plain(), **settings).bind(X, Y)
    assert (list(bound.sites), list(bound.points.initial())) == (latent.split(), points.split())


def test_parameters_without_requires_grad_stay_frozen():
    net = plain()
    net[0].requires_grad_(False)
    assert list(uq.BNN(net).bind(X, Y).sites) == ["2.weight", "2.bias"]


def test_last_means_last_to_run_in_every_branch():
    net, x, y = nets.make("branches")
    sites = uq.BNN(net, stochastic="last").bind(x, y).sites
    assert list(sites) == ["mean.weight", "mean.bias", "sd.weight", "sd.bias"]


def test_stochastic_activations_multiply_the_hidden_units():
    net, z = plain(), torch.tensor([0.0, 0.5, 1.0, 2.0])
    bound = uq.BNN(net, stochastic="activations", pretrained=True).bind(X, Y)
    expected = net[2](z * net[:2](bound.batch.x))
    assert torch.allclose(bound.outputs({"2.activation": z}, bound.batch), expected)


def test_a_pretrained_net_is_not_scaled_and_starts_at_its_weights():
    net = plain()
    bound = uq.BNN(net, pretrained=True).bind(100 + X, 50 + Y)
    assert (bound.target.loc, bound.target.scale) == ((0.0,), (1.0,))
    expected = net(torch.tensor(100 + X).float())
    assert torch.equal(bound.outputs(start(bound), bound.batch), expected)


def test_a_frozen_body_is_copied_once_and_run_once():
    net, runs = plain(), []
    net[0].register_forward_hook(lambda *_: runs.append(1))
    bound = uq.BNN(net, stochastic="last", pretrained=True).bind(X, Y)
    assert bound.network.module[0].weight.data_ptr() == bound.state["0.weight"].data_ptr()
    batch, expected = bound.encode(X[:5]), net(torch.tensor(X[:5]).float())
    draw = start(bound)
    runs.clear()
    with torch.no_grad():
        net[0].weight += 1
    assert torch.allclose(bound.outputs(draw, batch), expected) and not runs


def test_what_follows_the_last_layer_is_not_skipped():
    net = plain(2, nn.ReLU())
    bound = uq.BNN(net, stochastic="last", pretrained=True).bind(X, Y)
    assert torch.equal(bound.outputs(start(bound), bound.batch), net(torch.tensor(X).float()))


@pytest.mark.parametrize("net", [None, plain()])
def test_starts_are_fresh_and_inside_the_prior(net):
    bound = uq.BNN(net, prior={"2.weight": dist.HalfNormal(1.0)}).bind(X, Y)
    with isolated(0):
        first, second = bound.start(), bound.start()
    assert "2.weight" not in first and not torch.equal(first["0.weight"], second["0.weight"])


@pytest.mark.parametrize("kind", nets.KINDS)
def test_rows_are_coupled_only_in_graphs(kind):
    net, x, y = nets.make(kind)
    assert uq.BNN(net).bind(x, y).independent_rows == ("graph" not in kind)


def test_batch_statistics_couple_rows_even_behind_a_layer_of_zeros():
    net = nn.Sequential(nn.BatchNorm1d(3, track_running_stats=False), nn.Linear(3, 2))
    nn.init.zeros_(net[1].weight)
    assert not uq.BNN(net).bind(X, Y).independent_rows


def test_methods_can_step_in_at_layers_and_dropout():
    net, x, y = nets.make("conv")
    bound = uq.BNN(net).bind(x, y)
    draw = start(bound)
    assert [(layer.kind, layer.weight) for layer in bound.layers()] == [
        ("conv", "0.weight"),
        ("linear", "6.weight"),
    ]
    assert [(d.rate, d.mask_shape) for d in bound.dropouts()] == [(0.2, (2, 1, 1))]
    before = bound.outputs(draw, bound.batch)
    with wrapping(layers=lambda layer, *arguments: layer.apply(*arguments)):
        assert torch.allclose(bound.outputs(draw, bound.batch), before)
    with wrapping(dropouts=lambda _, units: 0 * units):
        assert torch.equal(bound.outputs(draw, bound.batch), draw["6.bias"].expand(12, 2))
    assert torch.equal(bound.outputs(draw, bound.batch), before)


def test_integer_targets_need_a_head_with_an_own_net():
    labels = np.arange(12) % 2
    with pytest.raises(uq.InputError, match="Pass head="):
        uq.BNN(plain()).bind(X, labels)
    said = []
    with listening(said.append):
        assert isinstance(uq.BNN().bind(X, labels).head, uq.heads.Categorical)
        assert isinstance(uq.BNN().bind(X, 3 * np.arange(12)).head, uq.heads.Heteroscedastic)
    assert "Categorical head" in said[0] and "Heteroscedastic head" in said[1]
    with pytest.warns(uq.UQWarning, match="For classes"):
        uq.BNN().bind(X, np.arange(12) % 3)


@pytest.mark.parametrize(
    ("head", "net"),
    [
        (uq.heads.Categorical, plain(2, nn.Softmax(-1))),
        (uq.heads.Bernoulli, plain(1, nn.Sigmoid())),
    ],
)
def test_probabilities_are_not_squashed_twice(head, net):
    labels = np.array(["a", "b"] * 6)
    with pytest.raises(uq.InputError, match="outputs='probs'"):
        uq.BNN(net, head=head()).bind(X, labels)
    bound = uq.BNN(net, head=head(["b", "a"], "probs"), pretrained=True).bind(X, labels)
    probs = bound.component(bound.outputs(start(bound), bound.batch), bound.batch).probs()
    assert torch.allclose(probs[:, -1], net(bound.batch.x)[:, -1])
    assert bound.batch.y[:2].tolist() == [1, 0]


class AlwaysRandom(nn.Linear):
    def forward(self, x):
        return super().forward(nn.functional.dropout(x))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: uq.BNN(plain(1)), "Gaussian.. needs only the mean"),
        (lambda: uq.BNN(nn.Linear(5, 2)), r"net fails on x.*\(12, 3\)"),
        (lambda: uq.BNN(nn.LazyLinear(2)), "lazy"),
        (lambda: uq.BNN(AlwaysRandom(3, 2)), "random even in eval mode"),
        (lambda: uq.BNN(plain(2, nn.Flatten(0))), "24 rows for 12"),
        (lambda: uq.BNN(nn.Linear), "instance of"),
        (lambda: uq.BNN(plain(), hidden=[4]), "default MLP"),
        (lambda: uq.BNN(hidden=[0]), "whole numbers"),
        (lambda: uq.BNN(activation="swoosh"), "one of"),
        (lambda: uq.BNN(pretrained=True), "needs the trained net"),
        (lambda: uq.BNN(stochastic="fc"), "matches none of: 0.weight"),
        (lambda: uq.BNN(frozen="*"), "no parameter to fit"),
        (lambda: uq.BNN(prior={"fc.*": dist.Normal(0.0, 1.0)}), "matches none"),
        (lambda: uq.BNN(prior=torch.distributions.Normal(0.0, 1.0)), "not torch's"),
        (lambda: uq.BNN(prior=uq.priors.Horseshoe), r"write Horseshoe\(...\)"),
        (lambda: uq.BNN(prior=lambda name, shape: 1.0), "must return"),
        (lambda: uq.BNN(prior=dist.Normal(torch.zeros(5), 1.0)), "does not broadcast"),
        (
            lambda: uq.BNN(plain(2, nn.Tanh()), head=uq.heads.Heteroscedastic(faithful=True)),
            "Linear",
        ),
    ],
)
def test_refusals(model, message):
    with pytest.raises(uq.InputError, match=message):
        model().bind(X, Y)


def test_binding_changes_no_global_state():
    state = torch.get_rng_state()
    uq.BNN(plain(), stochastic="last", head=uq.heads.Heteroscedastic()).bind(X, Y)
    uq.BNN(head=uq.heads.Gaussian()).bind(X, Y)
    assert torch.equal(state, torch.get_rng_state()) and not list(pyro.get_param_store())
    assert torch.backends.mha.get_fastpath_enabled()


def test_stock_svi_trains_it_and_leaves_the_net_alone():
    net = plain()
    model, before = uq.BNN(net, stochastic="last"), net[0].weight.clone()
    with isolated(0):
        guide = pyro.infer.autoguide.AutoNormal(model)
        svi = pyro.infer.SVI(model, guide, pyro.optim.Adam({"lr": 0.05}), pyro.infer.Trace_ELBO())
        losses = [svi.step(X, Y) for _ in range(40)]
        assert not torch.equal(pyro.param("0.weight"), before)
    assert np.mean(losses[-5:]) < np.mean(losses[:5]) and torch.equal(net[0].weight, before)
