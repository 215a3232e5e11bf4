"""Every head, with a target that suits it. The contract tests run over this list."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyro.distributions as dist
import torch

from pyrouq import heads
from pyrouq.heads.atoms import Bounded

rng = np.random.default_rng(0)
N = 40
X = rng.normal(size=(N, 2))
REAL = 300 + 50 * (X[:, 0] + 0.5 * rng.normal(size=N))
PAIR = pd.DataFrame({"east": REAL, "north": 0.01 * (X[:, 1] + rng.normal(size=N))})
POSITIVE = 2000 * np.exp(0.3 * X[:, 0] + 0.3 * rng.normal(size=N))
COUNTS = rng.poisson(6 * np.exp(0.3 * X))
LABELS = np.array(["ant", "bee", "cat"])[np.digitize(X[:, 0] + rng.normal(size=N), [-0.6, 0.6])]
SHARES = rng.dirichlet([6, 9, 12], N)
VOTES = pd.DataFrame(rng.multinomial(5, SHARES), columns=["ant", "bee", "cat"])
SOME = np.where(np.arange(N) % 3, 1, 0)


class Gamma(heads.Head):
    """A user's own head."""

    n_outputs = 2

    def distribution(self, outputs):
        shape, mean = (torch.nn.functional.softplus(outputs) + 1e-3).unbind(-1)
        return dist.Gamma(2 + shape, (2 + shape) / mean)


@dataclass(frozen=True)
class Case:
    head: heads.Head
    y: Any
    lacks: tuple[str, ...] = ()

    def __repr__(self):
        return repr(self.head)


CASES = {
    "Gaussian": Case(heads.Gaussian(), REAL),
    "Heteroscedastic": Case(heads.Heteroscedastic(), REAL),
    "StudentT": Case(heads.StudentT(), REAL),
    "LogNormal": Case(heads.LogNormal(), POSITIVE),
    "Laplace": Case(heads.Laplace(), REAL),
    "Gamma": Case(heads.Gamma(), POSITIVE),
    "ZeroInflated": Case(heads.ZeroInflated(heads.Poisson()), COUNTS[:, 0] * SOME),
    "Binomial": Case(heads.Binomial(trials=30), COUNTS[:, 0]),
    "Ordinal": Case(heads.Ordinal(["cat", "bee", "ant"]), LABELS),
    "Poisson": Case(heads.Poisson(), COUNTS[:, 0]),
    "NegativeBinomial": Case(heads.NegativeBinomial(), COUNTS[:, 0]),
    "MultivariateGaussian": Case(heads.MultivariateGaussian(), PAIR),
    "Mixture": Case(heads.Mixture(2), REAL),
    "Quantile": Case(heads.Quantile([0.05, 0.3, 0.5, 0.95]), REAL, ("density", "mean", "variance")),
    "Evidential": Case(heads.Evidential(), REAL),
    "Proportions": Case(heads.Proportions(), SHARES),
    "Bernoulli": Case(heads.Bernoulli(), LABELS == "cat"),
    "Categorical": Case(heads.Categorical(), LABELS),
    "EvidentialCategorical": Case(heads.EvidentialCategorical(), LABELS),
    "GaussianLogits": Case(heads.GaussianLogits(samples=8), LABELS),
    "SoftLabels": Case(heads.SoftLabels(), VOTES),
}
VARIANTS = {
    "own": Case(Gamma(), POSITIVE),
    "known-noise": Case(heads.Gaussian(noise_sd=25.0), REAL),
    "multiplicative": Case(heads.Gaussian(multiplicative=True), REAL),
    "beta-nll": Case(heads.Heteroscedastic(beta=0.5), REAL),
    "faithful": Case(heads.Heteroscedastic(faithful=True), REAL),
    "heavy-tails": Case(heads.StudentT(df=2), REAL, ("variance",)),
    "regularised": Case(heads.Evidential(regularizer=0.01), REAL),
    "regularised-classes": Case(heads.EvidentialCategorical(regularizer=0.1), LABELS),
    "one-share": Case(heads.Proportions(), SHARES[:, 0]),
    "two-Gaussian": Case(heads.Gaussian(), PAIR),
    "two-Heteroscedastic": Case(heads.Heteroscedastic(), PAIR),
    "two-StudentT": Case(heads.StudentT(df=12), PAIR),
    "two-LogNormal": Case(heads.LogNormal(), np.stack([POSITIVE, SHARES[:, 0]], 1)),
    "two-Gamma": Case(heads.Gamma(), np.stack([POSITIVE, SHARES[:, 0]], 1)),
    "two-Binomial": Case(heads.Binomial(trials=30), COUNTS),
    "two-levels": Case(heads.Ordinal(), LABELS == "cat"),
    "zeros-and-amounts": Case(heads.ZeroInflated(heads.Gamma()), POSITIVE * SOME),
    "zeros-and-shares": Case(heads.ZeroInflated(heads.Proportions()), SHARES[:, 0] * SOME),
    "bounded": Case(Bounded(heads.Heteroscedastic(), (0,), (1,)), (0.5 + X[:, 0] / 3).clip(0, 1)),
    "bounded-tails": Case(Bounded(heads.StudentT(df=12)), POSITIVE),
    "two-Poisson": Case(heads.Poisson(), COUNTS),
    "two-NegativeBinomial": Case(heads.NegativeBinomial(), COUNTS),
    "two-Mixture": Case(heads.Mixture(2), PAIR),
    "two-Quantile": Case(heads.Quantile([0.05, 0.95]), PAIR, ("density", "mean", "variance")),
    "two-Evidential": Case(heads.Evidential(), PAIR),
}
EVERY = CASES | VARIANTS
