"""Any net: a draw is the plain net with those weights, and the user's own is never touched."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

import pyrouq as uq
from pyrouq.fitting.prior_draws import prior_draws
from tests.bnn import nets


def loaded(net, values):
    plain = copy.deepcopy(net).eval()
    for name, parameter in plain.named_parameters():
        if name in values:
            parameter.data = torch.tensor(np.asarray(values[name]))
    return plain


def snapshot(net):
    state = {name: tensor.clone() for name, tensor in net.state_dict().items()}
    objects = [(id(p), p.requires_grad, p.grad) for p in net.parameters()]
    return state, objects, [(m.training, set(vars(m))) for m in net.modules()]


@pytest.mark.parametrize("stochastic", [None, pytest.param("last", marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", nets.KINDS)
def test_a_draw_is_a_plain_copy_with_those_weights(kind, stochastic, tmp_path):
    net, x, y = nets.make(kind)
    before = snapshot(net)
    model = uq.BNN(net, stochastic=stochastic, standardize=False)
    fit = uq.fit(model, x, y, method=uq.MAP(steps=2), seed=0, compile=False)
    # The fit's one draw, and then several at once, as a sampler's or a guide's are evaluated.
    several = replace(prior_draws(fit.bound, 2, 0), points=fit.draws.points)
    for draws in (fit.evaluator, several):
        means = draws.prediction(fit.bound.encode(x), fit.bound.index).draws["mean"].values
        for i, mean in enumerate(means):
            weights = fit.points | {name: value[i] for name, value in draws.values.items()}
            with torch.no_grad():
                assert np.allclose(mean, nets.call(loaded(net, weights), x)[:, 0], atol=1e-4)
    after = snapshot(net)
    assert all(torch.equal(before[0][name], after[0][name]) for name in before[0])
    assert before[1:] == after[1:]
    if stochastic is None:
        fit.save(tmp_path / "fit.nc")
        torch.nn.init.zeros_(next(net.parameters()))
        again = uq.load(tmp_path / "fit.nc", model)
        assert np.array_equal(again.predict(x).mean, fit.predict(x).mean)


def test_a_graph_predicts_other_nodes_than_it_was_fitted_on():
    net, (nodes, edges, labelled), y = nets.make("part-labelled-graph")
    fit = uq.fit(uq.BNN(net), (nodes, edges, labelled), y, method=uq.MAP(steps=3), seed=0)
    every = fit.predict((nodes, edges, torch.arange(20))).mean
    assert np.allclose(every[labelled.numpy()], fit.predict().mean, atol=1e-6)
    assert np.allclose(every[:3], fit.predict((nodes, edges, torch.arange(3))).mean, atol=1e-6)
