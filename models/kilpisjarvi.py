"""A trend in summer temperatures at Kilpisjärvi: posteriordb's kilpisjarvi.

x is far from 0, so the intercept and the slope are almost perfectly correlated.
"""

import pyro
import pyro.distributions as dist
from pyro.distributions import constraints


def model(x, y=None):
    alpha = pyro.sample("alpha", dist.Normal(9.31290322580645, 100.0))
    beta = pyro.sample("beta", dist.Normal(0.0, 0.1 / 3))
    sigma = pyro.sample("sigma", dist.ImproperUniform(constraints.positive, (), ()))
    with pyro.plate("year", len(x)):
        pyro.sample("y", dist.Normal(alpha + beta * x, sigma), obs=y)
