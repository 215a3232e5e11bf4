"""Whether a basketball player is driving to the hoop: posteriordb's hmm_drive_0.

Each row of x holds the inverse of his speed, and his distance from the hoop. The states are summed
out while NUTS runs, and are then drawn into the posterior as ``z_0``, ``z_1`` and so on.
"""

import pyro
import pyro.distributions as dist
import torch
from pyro.distributions import constraints


def ordered_rates(name):
    """A rate for each state. Their order stops the states from swapping names."""
    rates = pyro.sample(name, dist.ImproperUniform(constraints.positive_ordered_vector, (), (2,)))
    pyro.factor(f"{name}_prior", dist.Normal(torch.tensor([0.0, 3.0]), 1.0).log_prob(rates).sum())
    return rates


def model(x):
    theta1 = pyro.sample("theta1", dist.Dirichlet(torch.tensor([4.0, 2.0])))
    theta2 = pyro.sample("theta2", dist.Dirichlet(torch.tensor([2.0, 4.0])))
    phi, lam = ordered_rates("phi"), ordered_rates("lambda")
    transitions, probs = torch.stack([theta1, theta2]), torch.tensor([0.5, 0.5])
    for t in pyro.markov(range(len(x))):
        z = pyro.sample(f"z_{t}", dist.Categorical(probs))
        pyro.sample(f"u_{t}", dist.Exponential(phi[z]), obs=x[t, 0])
        pyro.sample(f"v_{t}", dist.Exponential(lam[z]), obs=x[t, 1])
        probs = transitions[z]
