"""Dropout, ensembles and fresh draws."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import pyrouq as uq
from pyrouq.compiler import Density
from pyrouq.core.isolation import isolated
from pyrouq.inference.ensembles.dropout import Masks
from pyrouq.inference.ensembles.ensemble import Adversarial
from pyrouq.inference.optimize import AdamState
from pyrouq.protocols.layers import layer_wrapper
from tests.inference import conjugate
from tests.inference.conjugate import DESIGN, MEAN, NOISE, X, Y


@pytest.mark.parametrize(
    ("kind", "spread"),
    [("bernoulli", 1 / 3), ("gaussian", 1 / 3), ("dropconnect", 1 / 3), ("spike_and_slab", 7 / 9)],
)
def test_post_hoc_dropout_has_its_closed_form_and_leaves_batch_norm_in_eval_mode(kind, spread):
    with isolated(0):
        net = nn.Sequential(nn.Linear(2, 6), nn.BatchNorm1d(6), nn.Dropout(0.25), nn.Linear(6, 1))
    model = uq.BNN(net, head=uq.heads.Gaussian(noise_sd=NOISE), pretrained=True)
    fit = uq.fit(
        model, X, Y, method=uq.Dropout(None if kind == "bernoulli" else 0.25, kind), seed=0
    )
    pred = fit.predict(X[:5], draws=4096, sampling="sobol")
    assert net.training and fit.info["gradient_evaluations"] == 0
    x = torch.tensor(X[:5]).float()
    terms = (net.eval()[:2](x) * net[3].weight).detach()
    np.testing.assert_allclose(pred.mean, net(x).detach()[:, 0], atol=0.01)
    np.testing.assert_allclose(
        pred.decompose().epistemic_var, spread * (terms**2).sum(1), rtol=0.05
    )


def test_dropout_finds_the_rate_and_precision_that_made_the_rows():
    with isolated(0):
        net = nn.Sequential(nn.Dropout(0.3), nn.Linear(2, 1))
        net[1].weight.data.fill_(1.0)
        x = torch.randn(600, 2)
        y = net(x).detach()[:, 0] + 0.2 * torch.randn(600)
    model = uq.BNN(net, head=uq.heads.Gaussian(), pretrained=True)
    fit = uq.fit(model, x, y, method=uq.Dropout([0.05, 0.3, 0.7]), seed=0)
    assert fit.info["rate"] == 0.3
    assert fit.info["model_precision"] ** -0.5 == pytest.approx(0.2, rel=0.2)


def test_adversarial_rows_move_against_the_fit():
    model = conjugate.packaged().bind(X, Y)
    density, z = Adversarial(model, reach=torch.tensor(0.1)), torch.tensor(MEAN).float()
    residual = np.abs(Y - DESIGN @ MEAN)
    loss = ((residual + 0.1 * np.abs(MEAN[:2]).sum()) ** 2 - residual**2).sum() / (4 * NOISE**2)
    assert (Density(model).terms(z)[2] - density.terms(z)[2]).item() == pytest.approx(
        loss, rel=1e-4
    )


def test_boosting_fits_what_is_left_and_the_sum_is_one_draw():
    method = uq.Ensemble(2, bootstrap=False, stages=2)
    fit = uq.fit(conjugate.packaged(), X, Y, method=method, seed=0)
    second = np.linalg.solve(conjugate.PRECISION, DESIGN.T @ (Y - DESIGN @ MEAN) / NOISE**2)
    pred = fit.predict(X)
    np.testing.assert_allclose(pred.mean, DESIGN @ (MEAN + second), atol=1e-3)
    assert pred.n_draws == 2 and "all the same" in fit.diagnose().problems[0]


def test_an_ensemble_grows_until_its_predictive_settles():
    loose, tight = (
        uq.fit(conjugate.packaged(), X, Y, method=uq.Ensemble(3, tolerance=t), seed=0)
        for t in (0.5, 0.05)
    )
    assert loose.info["members"] == 3 < tight.info["members"]


@pytest.fixture(scope="module")
def right():
    return uq.fit(conjugate.written, DESIGN, Y, method="laplace", seed=0)


def test_even_points_need_fewer_draws_for_a_tolerance(right):
    far = 20 * DESIGN[:4]
    variance = (far @ np.linalg.inv(conjugate.PRECISION) * far).sum(1) + NOISE**2
    preds = [right.predict(far, sampling=s, tolerance=0.02) for s in ("sobol", "lhs", None)]
    assert max(preds[0].n_draws, preds[1].n_draws) < preds[2].n_draws
    for pred in preds:
        assert np.abs((pred.mean - far @ MEAN) / variance**0.5).max() < 4 * 0.02
        np.testing.assert_allclose(pred.sd, variance**0.5, rtol=4 * 0.02)
    with pytest.warns(uq.UQWarning, match="still"):
        right.predict(far, tolerance=1e-4, draws=64)


def test_masks_and_optimiser_steps_follow_the_device():
    """Torch's meta device refuses to be mixed with the CPU, as an accelerator does."""
    model = uq.BNN(hidden=(3,)).bind(X, Y)
    layer, masks = model.layers()[1], Masks(model, "spike_and_slab")
    hidden, weight = torch.ones(5, 3, device="meta"), torch.ones(layer.shape, device="meta")
    kept = masks.from_normal(torch.randn(masks.layout.size), masks.rates(0.1))
    for context in (partial(masks.training, masks.rates(0.1)), partial(masks.applied, kept)):
        with context():
            assert layer_wrapper.get()(layer, hidden, weight, None).is_meta
    assert all(field.is_meta for field in AdamState.at(hidden))
