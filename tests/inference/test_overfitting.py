"""A trained net's noise is held to rows that it has not seen, or the fit says that it is not."""

import re

import numpy as np
import pytest
import torch
from scipy.stats import norm
from torch import nn

import pyrouq as uq
from pyrouq.core.isolation import isolated
from pyrouq.inference.ensembles.tuning import noise_direction
from pyrouq.inference.holdout import Holdout


def table(rows, columns, seed=0):
    """Training rows, and 2,000 new ones. Five columns matter, and the noise sd is 0.5."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows + 2000, columns))
    y = x[:, :5] @ [1, -1, 0.5, 0.5, 1] + rng.normal(0, 0.5, len(x))
    return x[:rows], y[:rows], x[rows:], y[rows:]


def coverage(fit, x, y):
    return uq.score(fit.predict(x), y, metrics=["coverage_90"])["coverage_90"]


def calibrated(held_out_rows):
    """The coverages of a 90% interval whose sd is two standard errors too small or too large.

    An sd that is estimated on n rows has a relative error of 1 / √(2n).
    """
    errors = np.array([-2, 2]) / np.sqrt(2 * held_out_rows)
    low, high = 2 * norm.cdf(norm.ppf(0.95) * (1 + errors)) - 1
    return pytest.approx((low + high) / 2, abs=(high - low) / 2)


@pytest.mark.slow
def test_the_default_ensemble_is_calibrated_and_accurate_on_wide_tables():
    coverages = []
    for seed in range(3):
        x, y, x_new, y_new = table(350, 40, seed)
        fit = uq.fit(uq.BNN(), x, y, method="ensemble", seed=seed)
        assert fit.diagnose().ok
        # A fit that ignored x could be calibrated too. The truth leaves 7% of the variance.
        assert np.mean((fit.predict(x_new).mean - y_new) ** 2) < 0.25 * y_new.var()
        coverages.append(coverage(fit, x_new, y_new))
    assert np.mean(coverages) == calibrated(3 * 70)  # From 0.86 to 0.93.


@pytest.mark.parametrize(
    "method",
    [
        lambda **noise: uq.Ensemble(5, steps=200, **noise),
        lambda **noise: uq.Dropout(0.005, steps=400, draws=100, **noise),
        lambda **noise: uq.SWAG(steps=400, learning_rate=0.003, draws=100, **noise),
    ],
    ids=["ensemble", "dropout", "swag"],
)
def test_held_out_rows_restore_the_noise_that_training_lost(method, tmp_path):
    x, y, *new = table(350, 40)
    plain, tuned = (
        uq.fit(uq.BNN(hidden=(8,)), x, y, method=method(tune_noise=on), seed=0)
        for on in (False, True)
    )
    assert coverage(plain, *new) < 0.8 and "noise_shift" not in plain.info
    assert coverage(tuned, *new) == calibrated(70)  # From 0.83 to 0.95.
    tuned.save(tmp_path / "fit.nc")
    assert uq.load(tmp_path / "fit.nc").predict(x).sd.equals(tuned.predict(x).sd)


@pytest.mark.parametrize(
    ("head", "wanted"),
    [
        (uq.heads.Heteroscedastic(), [0, 1]),
        (uq.heads.Gaussian(), [0, 1]),
        (uq.heads.Gaussian(noise_sd=1.0), None),
        (uq.heads.StudentT(), [0, 1, -1]),  # A wider scale, and fewer degrees of freedom.
        (uq.heads.NegativeBinomial(), [0, 1]),
        (uq.heads.Poisson(), None),
        (uq.heads.Quantile(), None),
        (uq.heads.Categorical(), None),
    ],
    ids=lambda value: type(value).__name__,
)
def test_the_outputs_that_only_add_noise_are_found(head, wanted):
    model = uq.BNN(head=head).bind(np.arange(9.0), np.arange(9) % 3)
    with isolated(0, model.dtype):
        found = noise_direction(model)
    assert wanted == (found if found is None else found.tolist())


def test_copies_of_a_row_are_held_out_with_it():
    x, y, *_ = table(40, 5)
    model = uq.BNN().bind(np.tile(x, (5, 1)), np.tile(y, 5))
    with isolated(0):
        held = Holdout.split(model)
    assert held.rows.n_rows == (held.mask == 0).sum() == 40
    assert not torch.isin(held.rows.y, model.batch.y[held.mask > 0]).any()


def test_rows_that_recur_by_chance_are_held_out_one_by_one():
    rng = np.random.default_rng(0)
    model = uq.BNN(head=uq.heads.Poisson()).bind(
        rng.integers(2, size=(500, 3)) * 1.0, rng.poisson(3, 500)
    )
    with isolated(0):
        held = Holdout.split(model)
    assert held.rows.n_rows == (held.mask == 0).sum() == 100


@pytest.mark.parametrize(
    "method", [uq.Ensemble(2, steps=5), uq.Dropout(0.1, steps=5), uq.SWAG(steps=8, draws=4)]
)
@pytest.mark.parametrize(("rows", "weights"), [(15, None), (100, np.arange(100.0) < 15)])
def test_too_few_rows_to_hold_any_out_are_a_problem(method, rows, weights):
    x, y, *_ = table(rows, 5)
    fit = uq.fit(uq.BNN(), x, y, method=method, weights=weights, seed=0)
    assert "15 rows with none held out" in fit.diagnose().problems[0]


@pytest.mark.parametrize(("rows", "says"), [(47, ["far"]), (48, ["somewhat"]), (80, [])])
def test_map_doubts_in_proportion_to_its_weights(rows, says):
    x, y, *_ = table(rows, 5)
    net = nn.Sequential(nn.Linear(5, 2), nn.Tanh(), nn.Linear(2, 1))  # 16 with the noise.
    fit = uq.fit(uq.BNN(net, head=uq.heads.Gaussian()), x, y, method=uq.MAP(5), seed=0)
    assert re.findall(r"(\w+) too sure", " ".join(fit.diagnose().problems)) == says
