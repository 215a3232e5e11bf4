"""Counts whose log rate is a Gaussian process, non-centred: posteriordb's gp_pois_regr."""

import pyro
import pyro.distributions as dist
import torch


def model(x, y=None):
    rho = pyro.sample("rho", dist.Gamma(25.0, 4.0))
    alpha = pyro.sample("alpha", dist.HalfNormal(2.0))
    kernel = alpha**2 * torch.exp(-((x[:, None] - x) ** 2) / (2 * rho**2))
    factor = torch.linalg.cholesky(kernel + 1e-10 * torch.eye(len(x)))
    with pyro.plate("point", len(x)):
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        f = pyro.deterministic("f", factor @ z)
        pyro.sample("y", dist.Poisson(f.exp()), obs=y)
