"""Eight schools (Rubin, 1981), non-centred: posteriordb's eight_schools_noncentered.

x is each school's standard error, and y its estimated effect.
"""

import pyro
import pyro.distributions as dist


def model(x, y=None):
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = pyro.sample("tau", dist.HalfCauchy(5.0))
    with pyro.plate("school", len(x)):
        # theta ~ Normal(mu, tau) is the same model, but its funnel makes NUTS diverge.
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        theta = pyro.deterministic("theta", mu + tau * z)
        pyro.sample("y", dist.Normal(theta, x), obs=y)
