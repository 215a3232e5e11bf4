"""Deep evidential regression (Amini et al., 2020): the net gives a prior on a Gaussian.

    (γ, ν, α, β) = net(x),  σ² ~ InverseGamma(α, β),  μ ~ Normal(γ, σ²/ν),  y ~ Normal(μ, σ²).

With μ and σ² integrated out, y is Student-t, and that is what is fitted. The net's own split is
E σ² (aleatoric) and Var μ (epistemic). It is a heuristic: the likelihood fixes only their sum.
`decompose()` sees just the Student-t, and calls that whole sum aleatoric, so the two parts are
recorded here as sites.

x is a matrix, ``(row, column)``. The priors suit up to eight columns, and a target, of mean 0 and
sd 1: standardise yours first. On such data this is ``uq.BNN(hidden=HIDDEN, head=Evidential())``.
"""

from itertools import pairwise

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from torch.nn.functional import softplus

HIDDEN = (16, 16)
LEAST_SD = 1e-4  # For a rounded target, its step over √12.
LEAST_EVIDENCE = 1e-3


def net(x, n_outputs):
    h, prior = x, dist.Normal(0.0, 1.0)
    for i, (n_in, n_out) in enumerate(pairwise((x.shape[1], *HIDDEN, n_outputs))):
        weight = pyro.sample(f"{2 * i}.weight", prior.expand([n_out, n_in]).to_event(2))
        bias = pyro.sample(f"{2 * i}.bias", prior.expand([n_out]).to_event(1))
        h = (torch.tanh(h) if i else h) @ weight.T + bias
    return h


def model(x, y=None):
    gamma, raw_nu, raw_alpha, raw_sd = net(x, 4).unbind(-1)
    nu = softplus(raw_nu) + LEAST_EVIDENCE
    excess = softplus(raw_alpha) + LEAST_EVIDENCE  # α − 1, so that the variance exists.
    noise = softplus(raw_sd) ** 2 + LEAST_SD**2
    alpha, beta = 1 + excess, noise * excess
    scale = torch.sqrt(beta * (1 + nu) / (nu * alpha))
    with pyro.plate("row", len(x)):
        pyro.deterministic("noise_var", noise, event_dim=0)
        pyro.deterministic("mean_var", noise / nu, event_dim=0)
        pyro.sample("y", dist.StudentT(2 * alpha, gamma, scale), obs=y)


def simulate(n=2000, seed=0):
    """A cubic with noise of variance 0.09. A point fit needs several rows for each weight."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1.7, 1.7, n)
    return pd.DataFrame({"x": x, "y": 0.5 * x**3 + 0.3 * rng.normal(size=n)})


if __name__ == "__main__":
    import pyrouq as uq

    table = simulate()
    fit = uq.fit(model, table[["x"]], table["y"], method="map", seed=0)
    new = pd.DataFrame({"x": [-1.0, 0.0, 1.0, 4.0]})
    # The fitted pair is plain Pyro, so Pyro's own tools read any site at new rows.
    sites = pyro.infer.Predictive(fit.model, guide=fit.guide, num_samples=1)(new)
    result = new.assign(**{name: sites[name].flatten() for name in ("noise_var", "mean_var")})
    print(result)
    print("\nThe true noise variance is 0.09. The data say how large the sum is, and no more.")
