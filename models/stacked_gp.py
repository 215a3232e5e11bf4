"""Two sparse Gaussian processes in a row, with their guide (Salimbeni and Deisenroth, 2017).

    h = x + f₀(x),  y ~ Normal(f₁(h), σ),  f(x) = k(x, z) L⁻ᵀ v + remainder,  L Lᵀ = k(z, z).

z are inducing points, and v ~ Normal(0, I) their whitened values. The remainder is what v leaves
unknown at a row. The guide leaves it at its prior, so the ELBO averages the log-likelihood over
it, and it cannot pass for noise. Under a sampler it could: fit this file by SVI, with its guide.
The diagnosis then says, rightly, that the guide is far from this program's exact posterior.

x is a matrix, ``(row, column)``. The priors suit columns, and a target, of mean 0 and sd 1:
standardise yours first. On such data this is ``uq.StackedGP(inducing=INDUCING,
kernel=uq.kernels.SquaredExponential(), head=uq.heads.Gaussian())``.
"""

import math

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from pyro.distributions import constraints

INDUCING = 16
LEAST_SD = 1e-4  # For a rounded target, its step over √12.


def squared_exponential(a, b, lengthscale):
    return torch.exp(-0.5 * ((a[:, None] - b) / lengthscale).square().sum(-1))


def spread_out(n_inputs):
    """Points that fill the cube from −2 to 2."""
    return 4 * torch.quasirandom.SobolEngine(n_inputs).draw(INDUCING) - 2


def layer(name, x, n_outputs, variance):
    """One draw of a GP at the rows, ``(row, output)``. `variance` is a typical one."""
    n_inputs = x.shape[1]
    lengths = dist.LogNormal(0.5 * math.log(n_inputs / 2), 1.0).expand([n_inputs]).to_event(1)
    values = dist.Normal(0.0, 1.0).expand([n_outputs, INDUCING]).to_event(2)
    if n_outputs == 1:
        variance = pyro.sample(f"{name}.kernel.variance", dist.LogNormal(math.log(variance), 2.0))
        amplitude = variance.sqrt()
    else:  # Some hidden units may bend while the rest stay linear.
        prior = dist.LogNormal(0.0, 1.5).expand([n_outputs]).to_event(1)
        amplitude = math.sqrt(variance) * pyro.sample(f"{name}.amplitude", prior)
    lengthscale = pyro.sample(f"{name}.kernel.lengthscale", lengths)
    v = pyro.sample(f"{name}.inducing", values)
    z = pyro.param(f"{name}.inducing_points", lambda: spread_out(n_inputs))

    root = torch.linalg.cholesky(
        squared_exponential(z, z, lengthscale) + 1e-6 * torch.eye(INDUCING)
    )
    basis = torch.linalg.solve_triangular(
        root, squared_exponential(z, x, lengthscale), upper=False
    ).T
    left_over = (1 - basis.square().sum(-1, keepdim=True)).clamp_min(1e-12)
    return amplitude * (basis @ v.T + left_over.sqrt() * remainder(name, len(x), n_outputs))


def remainder(name, n_rows, n_outputs):
    """The model and the guide both call this, so it adds nothing to their KL divergence."""
    with pyro.plate(f"{name}.row", n_rows):
        return pyro.sample(
            f"{name}.remainder", dist.Normal(0.0, 1.0).expand([n_outputs]).to_event(1)
        )


def model(x, y=None):
    width = x.shape[1]
    bend = layer("0", x, width, variance=0.3)
    mean = layer("1", x + bend, 1, variance=1.0)[:, 0]
    noise_sd = pyro.sample("noise_sd", dist.HalfNormal(1.0))
    with pyro.plate("row", len(x)):
        pyro.sample("y", dist.Normal(mean, torch.sqrt(noise_sd**2 + LEAST_SD**2)), obs=y)


def guide(x, y=None):
    """A full-rank Gaussian for each output of each layer, and a log-normal for the rest."""
    width = x.shape[1]
    for name, n_outputs, variance in (("0", width, 0.3), ("1", 1, 1.0)):
        if n_outputs == 1:
            log_normal(f"{name}.kernel.variance", (), start=variance)
        else:
            log_normal(f"{name}.amplitude", (n_outputs,), start=1.0)
        log_normal(f"{name}.kernel.lengthscale", (width,), start=math.sqrt(width / 2))
        gaussian(f"{name}.inducing", n_outputs)
        remainder(name, len(x), n_outputs)
    # From a high noise level, a GP often settles on calling everything noise.
    log_normal("noise_sd", (), start=0.2)


def log_normal(site, shape, start):
    loc = pyro.param(f"{site}_loc", lambda: torch.full(shape, math.log(start)))
    scale = pyro.param(f"{site}_scale", lambda: torch.full(shape, 0.02), constraints.positive)
    pyro.sample(site, dist.LogNormal(loc, scale).to_event())


def gaussian(site, n_outputs):
    shape = (n_outputs, INDUCING)
    loc = pyro.param(f"{site}_loc", lambda: torch.zeros(shape))
    scale = pyro.param(f"{site}_scale", lambda: torch.full(shape, 0.1), constraints.positive)
    lower = pyro.param(f"{site}_lower", lambda: torch.zeros(*shape, INDUCING))
    root = scale[..., None] * (torch.eye(INDUCING) + lower.tril(-1))
    pyro.sample(site, dist.MultivariateNormal(loc, scale_tril=root).to_event(1))


def simulate(n=120, seed=0):
    """A step, which no one lengthscale suits, with noise of sd 0.1."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1.7, 1.7, n)
    return pd.DataFrame({"x": x, "y": np.sign(x) + 0.1 * rng.normal(size=n)})


if __name__ == "__main__":
    import pyrouq as uq

    table = simulate()
    method = uq.SVI(lambda model: guide, particles=4, learning_rate=0.02)
    fit = uq.fit(model, table[["x"]], table["y"], method=method, seed=0)
    x = [-1.0, -0.2, 0.0, 0.2, 1.0]
    result = fit.predict(pd.DataFrame({"x": x}, index=x)).to_dataframe()
    print(fit.diagnose(), result.round(3).to_string(), sep="\n\n")
