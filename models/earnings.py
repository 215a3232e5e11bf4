"""Log earnings from height and sex (Gelman and Hill, 2006): posteriordb's logearn_height_male.

x is a dict of "height" and "male", and y is the log of earnings. Both priors are flat.
"""

import pyro
import pyro.distributions as dist
from pyro.distributions import constraints


def model(x, y=None):
    beta = pyro.sample("beta", dist.ImproperUniform(constraints.real, (), (3,)))
    sigma = pyro.sample("sigma", dist.ImproperUniform(constraints.positive, (), ()))
    mean = beta[0] + beta[1] * x["height"] + beta[2] * x["male"]
    with pyro.plate("person", len(mean)):
        pyro.sample("y", dist.Normal(mean, sigma), obs=y)
