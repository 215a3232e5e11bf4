"""The protocols stretch: models, heads and methods that the package has never heard of."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF

import pyrouq as uq
from pyrouq.data.batch import Batch
from pyrouq.data.target import Target
from pyrouq.inference import Method
from pyrouq.protocols import BoundModel, Component, FromDistribution, Model, Posterior
from pyrouq.protocols.kind import STATISTICAL
from tests.program.test_posteriors import line, line_data

NOISE = 0.2


def rbf(a, b, length):
    return torch.exp(-(((a[:, None] - b) / length) ** 2) / 2)


class TinyGP(Model):
    def bind(self, x, y):
        batch = Batch(torch.tensor(x), torch.tensor(y))
        return BoundTinyGP(self, batch, pd.RangeIndex(len(x)), Target(), torch.float64)


class BoundTinyGP(BoundModel):
    independent_rows = False
    predicts_rows_apart = True

    def covariance(self):
        length, x = pyro.sample("length", dist.LogNormal(0.0, 1.0)), self.batch.x
        return length, rbf(x, x, length) + NOISE**2 * torch.eye(len(x))

    def program(self, batch):
        prior = dist.MultivariateNormal(0 * batch.x, self.covariance()[1])
        pyro.sample("y", prior, obs=batch.y)

    def forward(self, batch):
        length, covariance = self.covariance()
        cross = rbf(batch.x, self.batch.x, length)
        gain = torch.linalg.solve(covariance, cross.T).T
        return torch.stack([gain @ self.batch.y, (1 - (gain * cross).sum(1)).log()], -1)

    def component(self, outputs, batch):
        mean, var = outputs[..., 0], outputs[..., 1].exp()
        return FromDistribution(dist.Normal(mean, (var + NOISE**2).sqrt()), epistemic_var=var)

    def encode(self, x, y=None):
        return Batch(torch.tensor(x))


def test_an_exact_gp_adds_its_own_variance_to_that_between_draws():
    x, new = np.linspace(-2, 2, 12), np.array([0.3, 2.5, 30.0])
    y = np.sin(2 * x)
    fit = uq.fit(TinyGP(), x, y, method=uq.NUTS(1, 20, 50), seed=0)
    peers = [
        GaussianProcessRegressor(RBF(length), alpha=NOISE**2, optimizer=None).fit(x[:, None], y)
        for length in fit.posterior["length"].values.ravel()
    ]
    means, sds = np.stack([peer.predict(new[:, None], return_std=True) for peer in peers], 1)
    split = fit.predict(new).decompose()
    np.testing.assert_allclose(split["epistemic_var"], means.var(0) + (sds**2).mean(0), rtol=1e-6)
    np.testing.assert_allclose(split["aleatoric_var"], NOISE**2)


class Centre(Component):
    reason = "it is trained on a loss"

    def __init__(self, value):
        self.value = value

    def mean(self):
        return self.value


@dataclass(frozen=True, eq=False)
class SquaredLoss(uq.heads.Head):
    n_outputs = 1
    not_a_likelihood = "it is a squared loss"

    def bind(self, y, standardize=True):
        return replace(self, target=Target.of_numbers(y))

    def distribution(self, outputs):
        raise NotImplementedError

    def component(self, outputs, batch):
        return Centre(outputs[..., 0])

    def observe(self, outputs, batch):
        pyro.factor("y", -1e3 * (outputs[..., 0] - batch.y) ** 2)


def test_a_head_with_no_density_predicts_and_says_what_it_lacks():
    x, y = line_data()
    model = uq.BNN(head=SquaredLoss(), hidden=())
    fit = uq.fit(model, x, y, method="map", seed=0)
    np.testing.assert_allclose(fit.predict(x).mean, np.polyval(np.polyfit(x, y, 1), x), atol=0.02)
    with pytest.raises(uq.UnsupportedError, match="no density: it is trained on a loss"):
        fit.predict(x).log_prob(y)
    with pytest.raises(uq.UnsupportedError, match="squared loss"):
        uq.fit(model, x, y, method="nuts")
    assert "f_mean" in fit.to_arviz().posterior


@dataclass(frozen=True)
class TwoMembers(Method):
    name = "two"

    def run(self, density, run):
        slopes, weights = torch.tensor([[1.0, 3.0]]), torch.tensor([[0.75, 0.25]])
        return Posterior("members", {"slope": slopes}, weights.log())


def test_two_weighted_members_are_mixed_by_their_weights():
    fit = uq.fit(line, *line_data(), method=TwoMembers(), seed=0)
    pred = fit.predict([2.0])
    assert pred.mean.item() == pytest.approx(3.0)
    assert pred.decompose()["epistemic_var"].item() == pytest.approx(0.75 * 1 + 0.25 * 9)
    density = 0.75 * stats.norm.pdf(4, 2, 0.5) + 0.25 * stats.norm.pdf(4, 6, 0.5)
    assert pred.log_prob([4.0]).item() == pytest.approx(np.log(density))
    assert fit.predict([2.0], draws=1).mean.item() == 2.0
    data = fit.to_arviz()
    assert data.posterior["slope"].mean().item() == pytest.approx(1.5)
    assert not hasattr(data, "log_likelihood")
    assert "R-hat" not in " ".join(fit.diagnose().table)


def test_the_kind_supplies_the_method_and_its_defaults():
    class Brief(BoundTinyGP):
        kind = replace(STATISTICAL, preferred_method="hmc", hmc_draws=3, hmc_warmup=2)

    class Settings(Model):
        def bind(self, x, y):
            return Brief(**vars(TinyGP().bind(x, y)))

    x = np.linspace(-2, 2, 5)
    with pytest.warns(UserWarning, match="too few to judge"):
        fit = uq.fit(Settings(), x, np.sin(x), seed=0, compile=False)
    assert (fit.info["method"], fit.posterior.sizes["draw"]) == ("hmc", 3)
