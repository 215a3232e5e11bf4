"""A stack is saved whole."""

import numpy as np
import pytest

import pyrouq as uq
from tests.storage.cases import DOSE, LABELS, X, fitted, line, summary
from tests.storage.test_round_trip import again, assert_same, net


@pytest.fixture(scope="module")
def plain():
    return [fitted(uq.BNN(hidden=(3,)), DOSE), fitted(uq.GP(inducing=5), DOSE)]


def test_a_nested_stack_keeps_its_weights_and_writes_a_repeated_fit_once(plain, tmp_path):
    stack = uq.stack([plain[0], uq.stack(plain, weights=[1, 3])], weights=[2, 3])
    loaded = again(stack, tmp_path)
    assert_same(stack, loaded, DOSE)
    np.testing.assert_allclose(loaded.fits[1].weights, [0.25, 0.75])
    assert loaded.fits[0] is loaded.fits[1].fits[0]
    assert loaded.fits[0].posterior.equals(plain[0].posterior)
    with pytest.raises(uq.InputError, match=r"No fit in .* needs model="):
        uq.load(tmp_path / "saved.nc", line)


def test_a_meta_model_and_classes_without_their_rows(tmp_path):
    fits = [fitted(uq.BNN(hidden=hidden), y=LABELS) for hidden in ((), (3,))]
    stack = uq.stack(fits, X, LABELS, meta=uq.BNN(hidden=()), method=uq.MAP(10), seed=0)
    assert_same(stack, again(stack, tmp_path, data=False))
    for fit in (*fits, stack.meta):
        assert fit.bound.batch.x.numpy().tobytes() not in (tmp_path / "saved.nc").read_bytes()
    assert b"patient 3" not in (tmp_path / "saved.nc").read_bytes()


def test_each_fit_gets_its_own_code_and_checks_it(plain, tmp_path):
    stack = uq.stack([fitted(line, DOSE), plain[0], fitted(uq.BNN(net()), DOSE)])
    assert_same(stack, again(stack, tmp_path, [line, None, net()]), DOSE)
    for model, error in [
        (None, "fit 1 of .* your own line"),
        ([line, net()], r"give model=\[model, None, model\]"),
        ([line, None, line], "fit 3 of"),
        ([lambda x, y=None: line(2 * x, y), None, net()], "not the model that fit 1 of"),
    ]:
        with pytest.raises(uq.InputError, match=error):
            uq.load(tmp_path / "saved.nc", model)


def test_one_model_serves_every_fit_that_needs_code(plain, tmp_path):
    own = [fitted(uq.BNN(net()), DOSE, method=uq.MAP(steps)) for steps in (5, 30)]
    loaded = again(uq.stack([*own, plain[0]]), tmp_path, net())
    for fit, copy in zip(own, loaded.fits, strict=False):
        assert_same(fit, copy, DOSE)
    assert not np.allclose(summary(own[0], DOSE), summary(own[1], DOSE))
