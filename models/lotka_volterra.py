"""Hares and lynxes, as a differential equation: posteriordb's lotka_volterra.

x holds the times, from 0, and y the pelts of each animal. With u hares and v lynxes,

    du/dt = (θ₁ − θ₂ v) u,    dv/dt = (θ₄ u − θ₃) v.
"""

import math

import pyro
import pyro.distributions as dist
import torch

import pyrouq as uq

STEPS = 3  # Of Runge and Kutta's method, from one time to the next.


def model(x, y=None):
    loc, scale = torch.tensor([1.0, 0.05, 1.0, 0.05]), torch.tensor([0.5, 0.05, 0.5, 0.05])
    # A normal cut at 0, as a half-normal times what is left over.
    half = dist.HalfNormal(loc + scale).to_event(1)
    theta = pyro.sample("theta", half)
    pyro.factor("theta_prior", dist.Normal(loc, scale).log_prob(theta).sum() - half.log_prob(theta))
    sigma = pyro.sample("sigma", dist.LogNormal(-1.0, 1.0).expand([2]).to_event(1))
    z_init = pyro.sample("z_init", dist.LogNormal(math.log(10), 1.0).expand([2]).to_event(1))
    growth, meeting = torch.stack([theta[0], -theta[2]]), torch.stack([-theta[1], theta[3]])

    def slope(z):
        return (growth + meeting * z.flip(0)) * z

    def step(z, h):
        k1 = slope(z)
        k2 = slope(z + h / 2 * k1)
        k3 = slope(z + h / 2 * k2)
        k4 = slope(z + h * k3)
        z = z + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        return z, z

    _, path = uq.scan(step, z_init, (x.diff() / STEPS).repeat_interleave(STEPS))
    z = torch.cat([z_init[None], path[STEPS - 1 :: STEPS]])
    with pyro.plate("year", len(x)):
        pyro.sample("y", dist.LogNormal(z.log(), sigma).to_event(1), obs=y)
