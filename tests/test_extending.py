"""The classes on the manual's page about extending give the right numbers."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import optimize, stats

from tests.test_docs import ROOT, run

pytestmark = pytest.mark.slow
NEW = np.array([0.0, 2.0, 6.0])


@pytest.fixture(scope="module")
def page():
    return SimpleNamespace(**run(ROOT / "docs" / "extending.md"))


def with_ones(x):
    return np.stack([np.ones_like(x), x], 1)


@pytest.mark.parametrize("name", ["by_guide", "by_method", "by_kernel"])
def test_a_line_has_its_closed_form(page, name):
    design, new = with_ones(page.x), with_ones(NEW)
    covariance = np.linalg.inv(design.T @ design / 0.25 + np.eye(2) / 100)
    sd = np.einsum("ij,jk,ik->i", new, covariance, new) ** 0.5
    pred = getattr(page, name).predict(NEW)
    assert (abs(pred.mean - new @ covariance @ design.T @ page.y / 0.25) < 0.2 * sd).all()
    np.testing.assert_allclose(pred.decompose()["epistemic_var"] ** 0.5, sd, rtol=0.15)


def test_the_head_finds_the_maximum_likelihood_quantile(page):
    def loss(p):
        return -stats.gumbel_r.logpdf(page.floods, p[0] + p[1] * page.x, np.exp(p[2])).sum()

    a, b, log_scale = optimize.minimize(loss, [1.0, 2.0, 0.0]).x
    wanted = stats.gumbel_r.ppf(0.99, a + 2 * b, np.exp(log_scale))
    assert page.by_head.predict([2.0]).quantile(0.99).item() == pytest.approx(wanted, abs=0.08)


def test_the_prior_gives_the_variance_of_its_logistic_weights(page):
    standardised = (page.x - page.x.mean()) / page.x.std()
    wanted = stats.logistic(scale=0.3).var() * (1 + standardised**2)
    np.testing.assert_allclose(page.before.draws["mean"].var("draw"), wanted, rtol=0.15)
