"""Models and data for the tests of scale, with the closed form that they are held to."""

from concurrent.futures import Executor

import numpy as np
import pyro
import pyro.distributions as dist
import torch

import pyrouq as uq

# So narrow a prior moves the posterior by many sds if it is counted twice.
PRIOR_SD, NOISE_SD = 0.1, 1.0


class Counting(Executor):
    """Passes jobs on to another executor."""

    def __init__(self, inner):
        self.inner, self.jobs = inner, 0

    def submit(self, *args):
        self.jobs += 1
        return self.inner.submit(*args)


def table(n, seed=0):
    random = np.random.default_rng(seed)
    x = random.normal(size=(n, 2))
    return x, x @ [1.0, -0.5] + NOISE_SD * random.normal(size=n)


def linear_model(prior_sd=PRIOR_SD):
    """A closure, which plain pickle cannot send."""

    def model(x, y=None):
        w = pyro.sample("w", dist.Normal(0.0, prior_sd).expand([2]).to_event(1))
        with pyro.plate("row", len(x)):
            pyro.sample("y", dist.Normal(x @ w, NOISE_SD), obs=y)

    return model


def small_net():
    return uq.BNN(hidden=[4])


METHODS = {
    "nuts": (linear_model(), uq.NUTS(chains=3, draws=50, warmup=50)),
    "nuts by pyro": (linear_model(), uq.NUTS(chains=2, draws=20, warmup=20, backend="pyro")),
    "mclmc": (linear_model(), uq.MCLMC(chains=3, draws=100, warmup=500, thin=5)),
    "mclmc on a net": (small_net(), uq.MCLMC(chains=3, draws=20, warmup=100, thin=300)),
    "sghmc": (linear_model(), uq.SGHMC(chains=3, draws=20, steps=2000, batch_size=32)),
    "map": (small_net(), uq.MAP(starts=2, steps=1000, batch_size=32)),
    "svi": (linear_model(), uq.SVI(batch_size=32)),
    "metropolis": (linear_model(), uq.Metropolis(chains=2, draws=200, warmup=100)),
    "hmc": (linear_model(), uq.HMC(chains=3, draws=20, warmup=20)),
    "ensemble": (small_net(), uq.Ensemble(2, steps=1000, batch_size=32)),
    "bagging": (linear_model(), uq.Ensemble(8)),
    "dropout": (small_net(), uq.Dropout(0.1, steps=600, draws=20)),
    "swag": (linear_model(), uq.SWAG(steps=600, draws=20)),
    "laplace": (small_net(), uq.Laplace(steps=800)),
}


def conjugate(x, y, prior_sd=PRIOR_SD):
    """The posterior's means and sds."""
    covariance = np.linalg.inv(x.T @ x / NOISE_SD**2 + np.eye(2) / prior_sd**2)
    return covariance @ x.T @ y / NOISE_SD**2, np.sqrt(np.diag(covariance))


def errors(w, x, y):
    """Of draws of w: the worst error of a mean in posterior sds, and the worst log ratio of sds."""
    w, (mean, sd) = np.reshape(np.asarray(w), (-1, 2)), conjugate(x, y)
    return np.abs((w.mean(0) - mean) / sd).max(), np.abs(np.log(w.std(0) / sd + 1e-300)).max()


def assert_same_draws(first, second):
    assert first.draws.samples.keys() == second.draws.samples.keys()
    for name, values in first.draws.samples.items():
        assert torch.equal(values, second.draws.samples[name]), name
    for name, values in first.draws.stats.items():
        np.testing.assert_array_equal(values, second.draws.stats[name])
    np.testing.assert_array_equal(first.losses, second.losses)
    assert first.info["gradient_evaluations"] == second.info["gradient_evaluations"]
