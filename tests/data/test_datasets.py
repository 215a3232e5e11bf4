"""Each toy problem's sample agrees with the truth that it states."""

import numpy as np
import pytest

import pyrouq as uq

datasets = uq.datasets
NUMBERS = [
    "changing_noise",
    "dice",
    "bimodal_inverse",
    "correlated_position",
    "circle",
    "gamma_proportions",
]
CLASSES = ["hidden_variable", "four_gaussians", "gamma_classes"]


def near_zero(terms):
    return (np.abs(terms.mean(0)) < 4 * terms.std(0) / len(terms) ** 0.5).all()


@pytest.mark.parametrize("name", NUMBERS)
def test_standardised_errors_have_mean_0_and_variance_1(name):
    toy = getattr(datasets, name)(2000)
    truth = toy.truth(toy.x)
    z = (toy.y - truth.mean) / truth.sd
    assert near_zero(z) and near_zero(z**2 - 1)
    if truth.correlation is not None:
        assert near_zero((z.prod(1) - truth.correlation) * toy.x[:, 0])


@pytest.mark.parametrize("name", CLASSES)
def test_labels_follow_the_stated_probabilities(name):
    toy = getattr(datasets, name)(20_000)
    truth, codes = toy.truth(), np.unique(toy.y, return_inverse=True)[1]
    assert near_zero(np.eye(codes.max() + 1)[codes] - truth.probs)
    surprise = -np.log(truth.probs[np.arange(len(codes)), codes])
    assert np.allclose(surprise, truth.entropy) or near_zero(surprise - truth.entropy)


def test_every_problem_is_tested_and_repeatable():
    assert set(datasets.__all__) == {*NUMBERS, *CLASSES, "Toy", "Truth"}
    for name in NUMBERS + CLASSES:
        first, same, other = (getattr(datasets, name)(20, seed) for seed in (1, 1, 2))
        assert np.array_equal(first.y, same.y) and not np.array_equal(first.x, other.x)


def test_the_circle_is_sampled_on_the_circle_itself():
    assert np.allclose(np.hypot(*datasets.circle().x.T), 1)


def test_bad_input_is_refused():
    with pytest.raises(uq.InputError, match="n=0"):
        datasets.dice(0)
    with pytest.raises(uq.InputError, match=r"\(row, 2\)"):
        datasets.circle().truth([0.0, 1.0, 2.0])
