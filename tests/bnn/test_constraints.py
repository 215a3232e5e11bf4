"""A net under drawn weights means what it means in torch."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune, spectral_norm

import pyrouq as uq
from pyrouq.bnn.network import Network, copy_with, reinitialised, tensors_of

TOKENS = torch.tensor([[4, 0, 0], [1, 2, 0], [3, 3, 1]])


class Bag(nn.Module):
    def __init__(self, width=2, **settings):
        super().__init__()
        self.table = nn.Embedding(5, width, **settings)

    def forward(self, tokens):
        return self.table(tokens).sum(1)


def private(net):
    return Network(copy_with(net, {k: t.detach().clone() for k, t in tensors_of(net).items()}))


def drawn(net):
    generator = torch.Generator().manual_seed(0)
    return {k: 3 * torch.randn(p.shape, generator=generator) for k, p in net.named_parameters()}


def holding(net, weights):
    twin = copy.deepcopy(net)
    twin.load_state_dict(weights, strict=False)
    return twin


def test_a_padding_row_keeps_its_value():
    net = Bag(padding_idx=0)
    net.table.weight.data[0] = 0.25
    weights = drawn(net)
    twin = holding(net, weights)
    twin.table.weight.data[0] = 0.25
    torch.testing.assert_close(private(net)(weights, TOKENS), twin(TOKENS))


@pytest.mark.parametrize(
    "make", [lambda: Bag(max_norm=1.5, norm_type=1.0), lambda: nn.EmbeddingBag(5, 2, max_norm=1.5)]
)
def test_max_norm_caps_a_draw_and_does_not_overwrite_it(make):
    net = make()
    weights = drawn(net)
    torch.testing.assert_close(private(net)(weights, TOKENS), holding(net, weights)(TOKENS))
    torch.testing.assert_close(weights, drawn(net))


@pytest.mark.parametrize(
    "settings", [{"max_norm": 1.5}, {"scale_grad_by_freq": True}, {"sparse": True}, {}]
)
@pytest.mark.parametrize("tied", [False, True])
def test_an_embedding_has_the_gradient_of_its_outputs(settings, tied):
    net = nn.Sequential(Bag(padding_idx=0, **settings), nn.Linear(2, 5, bias=False)).double()
    if tied:
        net[1].weight = net[0].table.weight
    network, table = private(net), drawn(net)["0.table.weight"].double().requires_grad_()
    assert torch.autograd.gradcheck(lambda w: network({"0.table.weight": w}, TOKENS), table)


@pytest.mark.parametrize("normed", [parametrizations.spectral_norm, spectral_norm])
def test_a_spectral_norm_is_one_under_every_draw(normed):
    net = normed(nn.Linear(4, 3, bias=False))
    network, draws = private(net), {k: torch.randn(5, 3, 4) for k in drawn(net)}
    matrices = torch.vmap(lambda weights: network(weights, torch.eye(4)))(draws)
    torch.testing.assert_close(torch.linalg.matrix_norm(matrices, 2), torch.ones(5))


def test_a_spectral_norm_of_a_weight_norm_is_one():
    net = parametrizations.spectral_norm(parametrizations.weight_norm(nn.Linear(4, 3, bias=False)))
    matrix = private(net)(drawn(net), torch.eye(4))
    assert float(torch.linalg.matrix_norm(matrix, 2)) == pytest.approx(1, abs=1e-5)


def test_an_orthogonal_weight_stays_orthogonal():
    net = parametrizations.orthogonal(nn.Linear(3, 3, bias=False))
    matrix = private(net)(drawn(net), torch.eye(3))
    torch.testing.assert_close(matrix @ matrix.T, torch.eye(3), atol=1e-4, rtol=0)


def test_pruned_weights_stay_zero_and_start_afresh():
    net = prune.l1_unstructured(nn.Linear(4, 3, bias=False), "weight", 0.5)
    network, weights = private(net), {k: w.requires_grad_() for k, w in drawn(net).items()}
    assert torch.equal(network(weights, torch.eye(4)).T != 0, net.weight_mask.bool())
    assert not torch.equal(reinitialised(network.module).weight_orig, net.weight_orig)


def test_a_constraint_that_cannot_be_kept_is_refused():
    net = Bag(padding_idx=0)
    parametrizations.weight_norm(net.table)
    with pytest.raises(uq.UnsupportedError, match="padding_idx"):
        private(net)(drawn(net), TOKENS)


def test_pads_add_no_uncertainty():
    rng = np.random.default_rng(0)
    tokens = torch.tensor(rng.integers(0, 5, (40, 3)))
    model = uq.BNN(Bag(1, padding_idx=0), head=uq.heads.Gaussian(noise_sd=0.2))
    method = uq.Laplace(steps=20, tune=False, draws=20)
    fit = uq.fit(model, tokens, rng.normal(size=40), method=method, seed=0, compile=False)
    short, long = (fit.predict(torch.tensor([[4] + [0] * pads])).sd.item() for pads in (2, 12))
    assert long == pytest.approx(short)


def test_inference_mode_changes_nothing():
    x = np.linspace(-1, 1, 30)[:, None]

    def mean():
        torch.manual_seed(0)
        model = uq.BNN(nn.Sequential(nn.Linear(1, 3), nn.Tanh(), nn.Linear(3, 2)))
        method = uq.Laplace(steps=10, tune=False, draws=20)
        fit = uq.fit(model, torch.tensor(x), np.sin(3 * x), method=method, seed=0, compile=False)
        return fit.predict(x).mean.values

    with torch.inference_mode():
        inside = mean()
    np.testing.assert_array_equal(inside, mean())
