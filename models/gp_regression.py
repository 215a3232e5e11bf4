"""Gaussian-process regression, with the function integrated out: posteriordb's gp_regr.

`sigma` is added to the diagonal as it is, so it is the noise's variance.
"""

import pyro
import pyro.distributions as dist
import torch


def model(x, y=None):
    rho = pyro.sample("rho", dist.Gamma(25.0, 4.0))
    alpha = pyro.sample("alpha", dist.HalfNormal(2.0))
    sigma = pyro.sample("sigma", dist.HalfNormal(1.0))
    kernel = alpha**2 * torch.exp(-((x[:, None] - x) ** 2) / (2 * rho**2))
    covariance = kernel + sigma * torch.eye(len(x))
    pyro.sample("y", dist.MultivariateNormal(torch.zeros(len(x)), covariance), obs=y)
