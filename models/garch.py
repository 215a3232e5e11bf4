"""GARCH(1, 1) volatility: posteriordb's garch11.

x is the sd of the first value, and y the series. The variance follows

    s²[t] = alpha0 + alpha1 (y[t − 1] − mu)² + beta1 s²[t − 1].
"""

import pyro
import pyro.distributions as dist
import torch
from pyro.distributions import constraints


def model(x, y):
    mu = pyro.sample("mu", dist.ImproperUniform(constraints.real, (), ()))
    alpha0 = pyro.sample("alpha0", dist.ImproperUniform(constraints.positive, (), ()))
    # Together these two are uniform on the triangle alpha1 + beta1 < 1.
    alpha1 = pyro.sample("alpha1", dist.Beta(1.0, 2.0))
    beta1 = pyro.sample("beta1", dist.Uniform(0.0, 1 - alpha1))

    # The recursion, in log₂(T) vector steps: each doubles how far back the sums reach.
    variance = torch.cat([torch.full((1,), x**2), alpha0 + alpha1 * (y[:-1] - mu) ** 2])
    lag, decay = 1, beta1
    while lag < len(y):
        variance = torch.cat([variance[:lag], variance[lag:] + decay * variance[:-lag]])
        lag, decay = 2 * lag, decay**2

    with pyro.plate("time", len(y)):
        pyro.sample("y", dist.Normal(mu, variance.sqrt()), obs=y)
