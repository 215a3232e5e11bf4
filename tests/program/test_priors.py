"""Prior draws follow the prior's density, with its factors and scales."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import pyrouq as uq
from tests.program.test_arguments import X, Y

N = 1000


def with_prior(prior):
    def model(x, y=None):
        slope = prior()
        with pyro.plate("row", len(x)):
            pyro.sample("y", dist.Normal(slope * x, 0.5), obs=y)

    return model


def believed(sd, base=lambda: dist.Normal(0.0, 2.0)):
    def prior():
        slope = pyro.sample("slope", base())
        pyro.factor("belief", dist.Normal(3.0, sd).log_prob(slope))
        return slope

    return prior


def scaled():
    with pyro.poutine.scale(scale=4.0):
        return pyro.sample("slope", dist.Normal(0.0, 2.0))


def constrained():
    slope = pyro.sample("slope", dist.Normal(0.0, 2.0))
    pyro.factor("positive", torch.where(slope > 0, 0.0, -torch.inf))
    return slope


def downstream():
    return pyro.sample("child", dist.Normal(believed(2.0)(), 1.0))


def flat():
    return dist.Normal(0.0, 1.0).mask(False)


@pytest.mark.parametrize(
    ("prior", "site", "oracle"),
    [
        (believed(2.0), "slope", stats.norm(1.5, 2**0.5)),
        (scaled, "slope", stats.norm(0, 1)),
        (constrained, "slope", stats.halfnorm(0, 2)),
        (downstream, "child", stats.norm(1.5, 3**0.5)),
        pytest.param(believed(1e-4), "slope", stats.norm(3, 1e-4), marks=pytest.mark.slow),
        pytest.param(believed(2.0, flat), "slope", stats.norm(3, 2), marks=pytest.mark.slow),
    ],
)
def test_draws_follow_the_whole_prior(prior, site, oracle):
    draws = uq.prior_predictive(with_prior(prior), [1.0], draws=N, seed=0).draws
    assert stats.kstest(draws[site], oracle.cdf).statistic < 2.2 / N**0.5
    np.testing.assert_allclose(draws["mean"][:, 0], draws[site])


def test_a_flat_prior_has_no_draws():
    with pytest.raises(uq.UnsupportedError, match="improper"):
        uq.prior_predictive(with_prior(lambda: pyro.sample("slope", flat())), [1.0], [1.0])


@pytest.mark.parametrize("family", [dist.LKJCholesky, dist.LKJ])
def test_every_correlation_of_lkj_has_its_beta_marginal(family):
    model = with_prior(lambda: pyro.sample("matrix", family(4, torch.tensor(2.0))).sum())
    matrix = uq.prior_predictive(model, [1.0], draws=4000, seed=0).draws["matrix"].values
    matrix = matrix if family is dist.LKJ else matrix @ matrix.swapaxes(1, 2)
    for i, j in zip(*np.tril_indices(4, -1), strict=True):
        assert stats.kstest(matrix[:, i, j], stats.beta(3, 3, -1, 2).cdf).statistic < 2 / 4000**0.5


def test_a_factor_is_as_much_a_prior_as_a_site():
    written = (believed(0.1, flat), lambda: pyro.sample("slope", dist.Normal(3.0, 0.1)))
    fits = [uq.fit(with_prior(p), X, Y, method="laplace", seed=0, compile=False) for p in written]
    factor, site = (fit.to_arviz(groups=["log_prior"])["log_prior"] for fit in fits)
    np.testing.assert_allclose(factor["belief"], site["slope"], rtol=1e-4)
    factor, site = (uq.checks.prior_sensitivity(fit) for fit in fits)
    assert not factor.ok
    np.testing.assert_allclose(factor.table.iloc[:, :2], site.table.iloc[:, :2], rtol=1e-3)


def test_neighbouring_seeds_give_other_draws():
    model = with_prior(lambda: pyro.sample("slope", dist.Normal(0.0, 1.0)))
    found = {uq.prior_predictive(model, [1.0], draws=1, seed=s).mean.item() for s in range(4)}
    assert len(found) == 4
