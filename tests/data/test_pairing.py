"""Rows and columns whose labels disagree are never paired in silence."""

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr

import pyrouq as uq
from pyrouq.data.pairing import require_one_order, same_targets
from pyrouq.fitting.fit import bind
from tests.program.test_posteriors import line

X = pd.DataFrame(np.random.default_rng(0).normal(size=(12, 2)), index=range(10, 22))
Y = X[0] - 2 * X[1]
LINEAR = uq.BNN(hidden=(), head=uq.heads.Gaussian())


@pytest.mark.parametrize("model", [LINEAR, line])
@pytest.mark.parametrize(
    ("x", "y"),
    [
        (X[0].drop(12), Y.drop(20)),
        (xr.DataArray(X[0]), xr.DataArray(Y[::-1])),
        (X[0], xr.DataArray(Y[::-1])),
    ],
)
def test_row_labels_that_disagree_are_warned_of(model, x, y):
    with pytest.warns(uq.UQWarning, match=r"y has the row label \d+ where x has"):
        bind(model, x, y)


def test_a_plain_index_is_positions():
    require_one_order({"x": X, "y": Y.reset_index(drop=True), "weights": xr.DataArray(np.ones(12))})
    require_one_order({"x": X.iloc[:2], "x_sd": pd.Series({"a": 0.1, "b": 0.2})})


def test_an_estimator_warns_and_matches_numbered_columns():
    estimator = uq.estimators.UQRegressor(LINEAR, method=uq.MAP(steps=5), compile=False)
    with pytest.warns(uq.UQWarning, match="row label"):
        estimator.fit(X[[1, 0]], Y[::-1])
    with pytest.warns(uq.UQWarning, match="row label"):
        estimator.score(X, Y[::-1])
    np.testing.assert_array_equal(estimator.predict(X), estimator.predict(X[[1, 0]]))


@pytest.mark.parametrize("labels", [["p", "q"], [0, 1], [1, 0]])
def test_the_columns_of_y_and_its_offset_are_matched_by_label(labels):
    y = X.set_axis(labels, axis=1)
    swapped = y[labels[::-1]]
    bound = bind(LINEAR, X, y, offset=swapped)
    new = bound.encode(X, swapped, offset=swapped)
    for batch in (bound.batch, new):
        np.testing.assert_allclose(batch.offset, y, 1e-6)
    for same in (new, bound.encode(X, y.to_numpy(), offset=0)):
        torch.testing.assert_close(same.y, bound.batch.y)


def test_decoded_times_are_the_same_moments():
    x = pd.DataFrame({"t": pd.date_range("2024-03-01", periods=12, freq="h", tz="Asia/Tokyo")})
    bound = bind(LINEAR, x, Y.to_numpy())
    for same in (bound.encoder.decode(bound.batch.x), x.assign(t=x["t"].dt.tz_localize(None))):
        torch.testing.assert_close(bound.encode(same).x, bound.batch.x)


def test_targets_differ_by_their_spread_and_not_by_their_size():
    a, b = 1e6 + torch.randn(2, 30, generator=torch.Generator().manual_seed(0)).double()
    assert same_targets(a, a.float()) and same_targets(a, a + 1e-7) and not same_targets(a, b)


def test_a_list_of_tensors_that_require_grad_is_rows():
    rows = list(torch.tensor(X.to_numpy(), requires_grad=True))
    torch.testing.assert_close(bind(LINEAR, rows, Y).batch.x, bind(LINEAR, X, Y).batch.x)


def test_targets_in_a_dataset_are_matched_by_label():
    x = X.set_axis(["a", "b"], axis=1)
    pred = uq.fit(LINEAR, X, x, method=uq.MAP(steps=5, starts=1), compile=False, seed=0).predict(X)
    np.testing.assert_array_equal(pred.log_prob(x[["b", "a"]][::-1].to_xarray()), pred.log_prob(x))
