"""The mean and the variance of distributions that have no usable formula for them."""

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from pyro.distributions.transforms import AffineTransform, ExpTransform
from scipy import stats

import pyrouq as uq
from pyrouq.protocols import FromDistribution

ZERO = torch.zeros(200, 2, dtype=torch.float64)
ANGLES = np.linspace(-np.pi, np.pi, 1000)


def through(fn, transform):
    return dist.TransformedDistribution(fn, [transform])


@pytest.mark.parametrize(
    ("fn", "oracle", "tolerance"),
    [
        (through(dist.Normal(ZERO, 1.0), ExpTransform()), stats.lognorm(1), 1e-5),
        (through(dist.Gamma(ZERO + 3, 1.0), AffineTransform(1.0, 2.0)), stats.gamma(3, 1, 2), 0.03),
        (
            dist.VonMises(ZERO, 4.0),
            stats.rv_histogram(
                (np.exp(4 * np.cos(ANGLES[1:] - np.pi / 999)), ANGLES), density=False
            ),
            0.03,
        ),
    ],
)
def test_moments_match_scipy(fn, oracle, tolerance):
    component = FromDistribution(fn)
    np.testing.assert_allclose(
        component.mean().mean(0), oracle.mean(), atol=tolerance * oracle.std()
    )
    np.testing.assert_allclose(component.aleatoric_var().mean(0), oracle.var(), rtol=tolerance)
    # The draws are all alike, so any spread of their means would be false epistemic variance.
    assert component.mean().var(0).max() < 1e-3 * oracle.var()


@pytest.mark.parametrize(
    "fn",
    [
        through(dist.Cauchy(ZERO, 1.0), AffineTransform(0.0, 2.0)),
        through(dist.StudentT(5.0, ZERO, 1.0), ExpTransform()),
    ],
)
def test_a_mean_that_does_not_exist_is_refused(fn):
    with pytest.raises(uq.UnsupportedError, match="no mean"):
        FromDistribution(fn).mean()
