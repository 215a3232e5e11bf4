"""A child's test score from the mother's IQ (Gelman and Hill, 2006): posteriordb's kidscore_momiq.

x is not centred, so the intercept and the slope are strongly correlated.
"""

import pyro
import pyro.distributions as dist
from pyro.distributions import constraints


def model(x, y=None):
    beta = pyro.sample("beta", dist.ImproperUniform(constraints.real, (), (2,)))
    sigma = pyro.sample("sigma", dist.HalfCauchy(2.5))
    with pyro.plate("child", len(x)):
        pyro.sample("y", dist.Normal(beta[0] + beta[1] * x, sigma), obs=y)
