"""Stacks of fits, and the majority vote."""

import numpy as np
import pandas as pd
import pytest

import pyrouq as uq
from pyrouq.posthoc.stacking import best_weights
from tests.inference import conjugate
from tests.inference.conjugate import DESIGN, NOISE, X, Y


@pytest.fixture(scope="module")
def right():
    return uq.fit(conjugate.written, DESIGN, Y, method="laplace", seed=0)


@pytest.fixture(scope="module")
def wrong():
    return uq.fit(conjugate.written, DESIGN, Y + 3, method=uq.Laplace(draws=100), seed=0)


def test_a_stack_is_the_weighted_mixture_also_when_nested(right, wrong):
    a, b = right.predict(DESIGN), wrong.predict(DESIGN)
    pred = uq.stack([right, uq.stack([right, wrong])]).predict(DESIGN)
    within = 0.75 * a.decompose().epistemic_var + 0.25 * b.decompose().epistemic_var
    between = 0.75 * 0.25 * (a.mean - b.mean) ** 2
    np.testing.assert_allclose(pred.decompose().epistemic_var, within + between)
    wanted = 0.75 * np.exp(a.log_prob(Y)) + 0.25 * np.exp(b.log_prob(Y))
    np.testing.assert_allclose(np.exp(pred.log_prob(Y)), wanted)
    np.testing.assert_allclose(pred.cdf(pred.quantile(0.3)), 0.3, atol=1e-5)
    assert np.isfinite(list(uq.score(pred, Y).values())).all() and np.isfinite(pred.entropy()).all()


def test_learnt_weights(right, wrong):
    shifted = Y + 3 * (np.arange(len(Y)) % 4 == 0)
    np.testing.assert_allclose(
        uq.stack([right, wrong], DESIGN, shifted).weights, [0.75, 0.25], 0.02
    )
    np.testing.assert_allclose(
        best_weights(np.log([[1, 1, 1e-300], [1e-300, 1e-300, 1]])), [2 / 3, 1 / 3]
    )
    flat = uq.fit(conjugate.written, DESIGN * [0, 0, 1], Y, method="laplace", seed=0)
    assert uq.stack([right, flat], weights="loo").weights[0] > 0.95
    with pytest.raises(uq.InputError, match="same rows"):
        uq.stack([right, wrong], weights="loo")
    with pytest.raises(uq.InputError, match="2 numbers"):
        uq.stack([right, wrong], weights=[1, -1])


def test_a_meta_model_removes_a_bias_that_weights_cannot(wrong):
    meta = uq.BNN(hidden=(), head=uq.heads.Gaussian())
    pred = uq.stack([wrong], DESIGN, Y, meta=meta, method="laplace", seed=0).predict(DESIGN)
    assert uq.score(pred, Y, metrics=["rmse"])["rmse"] < 1.1 * NOISE


def quick(y, x=X, **settings):
    return uq.fit(uq.BNN(hidden=(), **settings), x, y, method=uq.MAP(3, starts=1), seed=0)


def test_fits_of_other_targets_are_refused_at_once():
    table = pd.DataFrame({"a": Y, "b": 9 * Y})
    with pytest.raises(uq.InputError, match=r"fits\[1\] predicts the numbers \['b', 'a'\]"):
        uq.stack([quick(table), quick(table[["b", "a"]])])
    with pytest.raises(uq.InputError, match="predicts the classes"):
        uq.stack([quick(Y), quick(Y > 0)])
    assert uq.stack([quick(table), quick(table.values)]).predict(X).mean.shape == table.shape


def test_training_rows_are_predicted_only_where_all_fits_share_them(right, wrong):
    np.testing.assert_allclose(uq.stack([right, right]).predict().mean, right.predict().mean)
    with pytest.raises(uq.InputError, match="different rows"):
        uq.stack([right, wrong]).predict()


def test_weights_from_training_rows_are_warned_of(right, wrong):
    with pytest.warns(uq.UQWarning, match="trained on this y"):
        uq.stack([right, wrong], DESIGN, Y)


@pytest.mark.parametrize("option", [{"wieghts": [1]}, {"method": "nuts"}])
def test_an_option_with_no_use_is_refused(right, option):
    with pytest.raises(uq.InputError, match=f"{min(option)}="):
        uq.stack([right], **option)


def test_a_meta_model_needs_every_class():
    labels = np.resize(list("abc"), len(Y))
    some = labels != "b"
    with pytest.raises(uq.InputError, match="no row of the class 'b'"):
        uq.stack([quick(labels)], X[some], labels[some], meta=uq.BNN(hidden=()))


def test_draws_show_only_what_all_heads_have_alike():
    fits = [quick(Y, head=uq.heads.Mixture(n)) for n in (2, 3)]
    assert "component_mean" in uq.stack(fits[:1] * 2).predict(X).draws
    assert "component_mean" not in uq.stack(fits).predict(X).draws


def test_a_vote_counts_each_draw_by_its_weight():
    yes, no = quick(X[:, 0] > 0), quick(X[:, 0] < 0)
    labels = np.array([fit.predict(X).label for fit in (yes, no)], float)
    votes = uq.posthoc.vote(uq.stack([yes, no], weights=[3, 1]).predict(X))
    assert (labels[0] != labels[1]).any()
    np.testing.assert_allclose(votes.probs[:, 1], [0.75, 0.25] @ labels)
