"""The four-way split, and the variance of the predicted class's probability."""

import numpy as np
import pytest
from scipy import stats

import pyrouq as uq
from pyrouq.posthoc.stacking import _mix


def test_model_and_approximation_parts_are_between_and_within_models():
    a = uq.Prediction.from_gaussians([[0.0], [2.0]], sd=1.0)
    b = uq.Prediction.from_gaussians([[3.0], [7.0]], sd=2.0)
    parts = _mix([a, b], [0.75, 0.25]).decompose(parts=4)
    found = {name: value.item() for name, value in parts.items()}
    wanted = {"inherent_var": 1.75, "experimental_var": 0, "model_var": 0.75 * 0.25 * 16}
    assert found == pytest.approx(wanted | {"approximation_var": 1.75, "total_var": 6.5})
    assert "y_sd=" in parts.attrs["caveat"]
    assert "model_var" not in parts.attrs["caveat"]
    nested = _mix([_mix([a, b], [0.5, 0.5]), a], [0.5, 0.5]).decompose(parts=4)
    assert nested.model_var.item() == pytest.approx(3.0)
    assert "model_var is 0" in a.decompose(parts=4).attrs["caveat"]
    with pytest.raises(uq.InputError, match="2 or 4"):
        a.decompose(parts=3)


def test_classes_split_by_mutual_information():
    a = uq.Prediction.from_probs([[[0.9, 0.1]], [[0.7, 0.3]]])
    b = uq.Prediction.from_probs([[[0.4, 0.6]]])
    parts, h = _mix([a, b], [0.5, 0.5]).decompose(parts=4), stats.bernoulli.entropy
    assert parts.model_entropy.item() == pytest.approx(h(0.6) - (h(0.8) + h(0.4)) / 2)
    within = (h(0.8) - (h(0.9) + h(0.7)) / 2) / 2
    assert parts.approximation_entropy.item() == pytest.approx(within)


def test_the_experimental_part_is_the_known_noise_on_both_sides():
    rng = np.random.default_rng(0)
    x = rng.normal(size=40)
    y = 10 + 3 * x + rng.normal(size=40)
    model = uq.BNN(hidden=[], head=uq.heads.Gaussian(noise_sd=1.0))
    fit = uq.fit(model, x, y, method="map", compile=False, seed=0)
    slope = np.diff(fit.predict([0.0, 1.0]).mean).item()
    for predictor in (fit, uq.stack([fit, fit])):
        parts = predictor.predict([0.0, 1.0], y_sd=[0.5, 2.0], x_sd=0.2).decompose(parts=4)
        wanted = np.array([0.25, 4.0]) + (0.2 * slope) ** 2
        np.testing.assert_allclose(parts.experimental_var, wanted, rtol=1e-4)
        np.testing.assert_allclose(parts.inherent_var, 1.0, rtol=1e-4)


def test_variance_of_the_predicted_probability():
    draws = [[[0.6, 0.3, 0.1], [0.1, 0.1, 0.8]], [[0.8, 0.0, 0.2], [0.5, 0.1, 0.4]]]
    np.testing.assert_allclose(uq.Prediction.from_probs(draws).label_prob_var, [0.01, 0.04])
    with pytest.raises(uq.UnsupportedError, match="of numbers"):
        _ = uq.Prediction.from_gaussians([0.0], 1.0).label_prob_var
