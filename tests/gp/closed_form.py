"""Data, and predictions under given values for a bound GP's sites."""

import numpy as np
import torch

from pyrouq.compiler import Density


def wavy(n=40, inputs=1, seed=0, noise=0.1):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-3, 3, (n, inputs))
    return x, np.sin(x).sum(1) + noise * rng.normal(size=n)


def component(bound, x, draw=None, **per_row):
    draws = {"_": torch.zeros(1)} | {name: value[None] for name, value in (draw or {}).items()}
    with torch.no_grad():
        return bound.predictive(bound.outputs, draws, bound.encode(x, **per_row))


def log_density(bound, draw=None):
    """The log prior plus the log-likelihood, on the model's scale."""
    density = Density(bound)
    z = density.unconstrain(draw or {}) if density.dim else torch.zeros(0, dtype=torch.float64)
    return float(density.log_prob(z, jacobian=False))
