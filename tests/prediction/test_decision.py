"""Decisions, against the Bayes rules that have closed forms."""

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import pyrouq as uq
from pyrouq.protocols import FromDistribution

NORMAL = uq.Prediction.from_gaussians([1.0, -20.0], sd=[2.0, 0.5])
MEAN, SD = np.array([1.0, -20.0]), np.array([2.0, 0.5])


def pinball(y, a):
    return np.maximum(0.9 * (y - a), 0.1 * (a - y))


def of(fn):
    return uq.Prediction(lambda rows: FromDistribution(fn), pd.RangeIndex(1), NORMAL.target, 1)


@pytest.mark.parametrize(
    ("loss", "best", "least"),
    [
        (lambda y, a: (y - a) ** 2, MEAN, SD**2),
        (lambda y, a: (y + 100 - a) ** 2, MEAN + 100, SD**2),
        (pinball, MEAN + stats.norm.ppf(0.9) * SD, stats.norm.pdf(stats.norm.ppf(0.9)) * SD),
        (lambda y, a: np.exp((a - y) / 2) - (a - y) / 2 - 1, MEAN - SD**2 / 4, SD**2 / 8),
    ],
)
def test_bayes_rules_of_a_normal(loss, best, least):
    found = NORMAL.decide(loss)
    np.testing.assert_allclose(found.decision, best, atol=0.005)
    np.testing.assert_allclose(found.expected_loss, least, rtol=1e-3)


def test_named_actions_under_two_modes():
    pred = uq.Prediction.from_gaussians([[0.0], [10.0]], sd=0.5, weights=[0.7, 0.3])
    found = pred.decide(lambda y, a: 0.4 if a == "insure" else y > 5, ["insure", "risk it"])
    assert found.decision.item() == "risk it"
    assert found.expected_loss.item() == pytest.approx(0.3, abs=1e-3)


@pytest.mark.parametrize("far, share", [(20.0, 1 / 3), (1000.0, 0.4), (300.0, 0.01)])
def test_a_narrow_mode_far_from_another(far, share):
    weights = [share, 1 - share]
    pred = uq.Prediction.from_gaussians([[-far], [0.0]], sd=[[0.1], [1.0]], weights=weights)
    found = pred.decide(lambda y, a: (y - a) ** 2)
    assert found.decision.item() == pytest.approx(-far * share, abs=1e-3 * far)
    assert found.expected_loss.item() == pytest.approx(pred.sd.item() ** 2, rel=5e-3)
    missed = pred.decide(lambda y, a: abs(y - a) > 0.2, [-far]).expected_loss.item()
    assert missed == pytest.approx(1 - share * (1 - 2 * stats.norm.sf(2)), abs=2e-3)


def test_counts():
    pred = of(dist.Poisson(torch.tensor([[3.5]], dtype=torch.float64)))
    assert pred.decide(pinball).decision.item() == stats.poisson.ppf(0.9, 3.5)
    mode = pred.decide(lambda y, a: y != a)
    assert mode.decision.item() == 3
    assert mode.expected_loss.item() == pytest.approx(1 - stats.poisson.pmf(3, 3.5), abs=2e-3)


def test_an_infinite_expected_loss_is_flagged():
    pred = of(dist.StudentT(1.5, torch.zeros(1, 1, dtype=torch.float64), 1.0))
    with pytest.warns(UserWarning, match="farthest tails"):
        pred.decide(lambda y, a: (y - a) ** 2)


def test_a_cost_table_is_read_by_its_labels():
    pred = uq.Prediction.from_probs([[0.8, 0.2], [0.95, 0.05]], ["well", "ill"])
    costs = pd.DataFrame({"wait": [10, 0], "treat": [0, 1]}, ["ill", "well"])
    found = pred.decide(costs)
    assert found.decision.values.tolist() == ["treat", "wait"]
    np.testing.assert_allclose(found.expected_loss, [0.8, 0.5])
    assert pred.decide(lambda y, a: y != a).decision.values.tolist() == ["well", "well"]
    flags = uq.Prediction.from_probs([[0.8, 0.2]], [False, True])
    assert flags.decide(costs.set_axis([1, 0])).expected_loss.item() == pytest.approx(0.8)
    with pytest.raises(uq.InputError, match="true classes"):
        pred.decide(costs.T)
    with pytest.raises(uq.InputError, match="actions="):
        pred.decide(np.ones((2, 3)))


def test_losses_with_no_answer_are_refused():
    with pytest.raises(uq.InputError, match="without end"):
        NORMAL.decide(lambda y, a: y - a)
    with pytest.raises(uq.InputError, match="NaN"):
        NORMAL.decide(lambda y, a: y * np.nan)
