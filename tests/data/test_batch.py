"""`Batch.x` is the inputs alone, and all else about the rows is in `extras`."""

import pytest
import torch

import pyrouq as uq
from pyrouq.data.batch import Batch
from tests.released import saved
from tests.released.saved import REAL, X


def test_tensors_among_the_extras_follow_their_rows_and_other_values_stay():
    batch = Batch().with_extras(code=torch.arange(5)).with_extras(joint=True)
    some = batch.take(torch.tensor([3, 0]))
    assert (batch.n_rows, some.n_rows) == (5, 2)
    assert (some.extras["code"].tolist(), some.extras["joint"]) == ([3, 0], True)
    assert not Batch().extras


def test_noise_on_the_inputs_leaves_x_as_it_is():
    bound = uq.BNN(standardize=False).bind(X, REAL)
    noisy = bound.encode(X, x_sd=0.5)
    assert torch.equal(noisy.x, bound.batch.x)
    assert torch.equal(noisy.extras["x_sd"], torch.full((24, 1), 0.5))


def test_adversarial_training_refuses_a_model_that_reads_cached_features():
    model = uq.BNN(saved.net(), stochastic="last", frozen=True)
    with pytest.raises(uq.errors.UnsupportedError, match="one floating-point array"):
        uq.fit(model, X, REAL, method=uq.Ensemble(2, adversarial=0.01))


@pytest.mark.parametrize(
    ("name", "extras"),
    [
        ("own-net", {"features"}),
        ("own-graph", {"row"}),
        ("stacked-gp", {"residuals"}),
        ("sparse-gp", set()),
        ("program-nuts", set()),
        ("program-outcomes", {"y"}),
    ],
)
def test_a_released_file_has_its_extras_taken_out_of_x(name, extras):
    batch = saved.load(name).bound.batch
    assert type(batch) is Batch
    assert batch.extras.keys() == extras
    assert batch.n_rows == len(X)
    assert batch.x is None if name == "own-graph" else batch.x.shape == X.shape
