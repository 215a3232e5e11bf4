import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from scipy.spatial.distance import cdist
from torch import nn

import pyrouq as uq
from pyrouq import posthoc
from pyrouq.posthoc import transforms

gaussians, probs = uq.Prediction.from_gaussians, uq.Prediction.from_probs


@pytest.mark.parametrize("method", ["neighbors", "centroids"])
def test_trust_score_matches_brute_force(method):
    rng = np.random.default_rng(0)
    x, y, new = rng.normal(size=(60, 3)), np.arange(60) % 3, rng.normal(size=(10, 3))
    pred = probs(rng.dirichlet(np.ones(3), 10))
    sets = [x[y == c] if method == "neighbors" else [x[y == c].mean(0)] * 2 for c in range(3)]
    d = np.stack([np.sort(cdist(new, rows))[:, 1] for rows in sets], 1)
    expected = [
        np.delete(row, c).min() / row[c] for row, c in zip(d, pred.label.values, strict=True)
    ]
    trust = posthoc.trust_score(x, y, features=lambda v: v, method=method)
    np.testing.assert_allclose(trust(pred, new), expected)


def test_density_filtering_ignores_a_mislabelled_row():
    x = np.r_[np.linspace(0, 1, 20), np.linspace(9, 10, 20), 0.51][:, None]
    y, wrong = ["a"] * 20 + ["b"] * 21, probs([[0.0, 1.0]], ["a", "b"])
    assert posthoc.trust_score(x, y, k=1)(wrong, [[0.511]]) > 1
    assert posthoc.trust_score(x, y, k=1, drop=0.05)(wrong, [[0.511]]) < 0.01


def test_layer_features_of_a_module():
    net, x = (
        nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Dropout(), nn.Linear(5, 3)),
        torch.ones(4, 2),
    )
    np.testing.assert_allclose(posthoc.layer_features(net)(x), net[:2](x).detach())
    np.testing.assert_allclose(posthoc.layer_features(net, "0")(x.numpy()), net[0](x).detach())
    assert net.training
    with pytest.raises(uq.InputError, match="choose from '0'"):
        posthoc.layer_features(net, "fc")


@pytest.mark.parametrize("family", ["empirical", "lognormal"])
def test_percentile_of_a_known_distribution(family):
    variance = stats.lognorm(1).rvs(4000, random_state=0)
    rank = posthoc.percentile(gaussians(0 * variance, variance**0.5), "total", family)
    found = rank(gaussians([0.0, 0.0], stats.lognorm(1).ppf([0.5, 0.95]) ** 0.5))
    np.testing.assert_allclose(found, [50, 95], atol=2.4)


def test_percentile_of_no_uncertainty_is_refused():
    with pytest.raises(uq.InputError, match="same epistemic"):
        posthoc.percentile(gaussians([0.0, 1.0], 1.0))


def test_input_noise_becomes_aleatoric_variance():
    def model(x):
        return gaussians([2 * x - 1, 2 * x + 1], 0.5)

    state = torch.get_rng_state()
    pred = posthoc.augment(model, np.zeros(200), transforms.noise(1.5), n=50)
    assert torch.equal(state, torch.get_rng_state())
    parts = pred.decompose()
    np.testing.assert_allclose(parts.epistemic_var, 1)
    assert parts.aleatoric_var.mean() == pytest.approx(
        0.25 + 9 * 49 / 50, abs=3 * 9 * (2e-4) ** 0.5
    )
    assert pred.log_prob(0.0).mean() == pytest.approx(stats.norm(0, 10.25**0.5).logpdf(0), abs=0.06)


def test_each_sample_of_an_augmented_prediction_picks_its_own_copy():
    def model(x):
        return gaussians(np.tile(3 * x, (500, 1)), 0.01)

    pred = posthoc.augment(model, np.zeros(1), transforms.noise(1.0), n=64)
    assert pred.sample(500, seed=0).std() == pytest.approx(pred.sd.item(), rel=4 / 1000**0.5)


def test_a_transform_that_works_in_place_leaves_x_alone():
    x = torch.zeros(3)
    pred = posthoc.augment(lambda v: probs(v.sigmoid()), x, lambda v: v.add_(1), n=2)
    np.testing.assert_allclose(pred.probs[:, 1], 1 / (1 + np.exp(-1)), rtol=1e-6)
    assert not x.any() and (pred.decompose().epistemic_entropy == 0).all()


def test_ready_transforms():
    torch.manual_seed(0)
    rows, columns = np.mgrid[-10:11, -20:21]
    disc = np.tile(np.exp(-(rows**2 + columns**2) / 18), (30, 1, 1))
    np.testing.assert_allclose(transforms.rotation(180)(disc), disc, atol=0.03)
    assert abs(transforms.rotation(180)(disc * columns) - disc * columns).max() > 1
    area = transforms.zoom(0.2)(disc).sum((1, 2)) / disc[0].sum()
    assert 0.63 < area.min() < 0.8 and 1.2 < area.max() < 1.45
    dropped = transforms.pixel_drop(0.25)(torch.ones(10, 3, 20, 20))
    assert dropped.mean() == pytest.approx(0.75, abs=0.025) and (dropped.std(1) == 0).all()
    table = pd.DataFrame({"a": [1.0], "count": [2], "kind": ["u"]})
    assert (transforms.noise(1.0)(table) != table).iloc[0].tolist() == [True, False, False]
    with pytest.raises(uq.InputError, match="need images"):
        transforms.zoom()(np.ones((3, 4)))
