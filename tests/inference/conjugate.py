"""One linear model with known noise and correlated weights, and its closed forms."""

import numpy as np
import pyro
import pyro.distributions as dist

import pyrouq as uq

NOISE, PRIOR = 0.5, 1.0
_rng = np.random.default_rng(0)
X = _rng.normal(size=(48, 2)) + np.array([0.5, 1.0])
Y = X @ [1.0, -1.0] + 0.3 + NOISE * _rng.normal(size=48)
DESIGN = np.column_stack([X, np.ones(len(X))])


def posterior(weights=1.0, extra=0.0):
    """The mean and the precision."""
    weighted = DESIGN.T * weights / NOISE**2
    precision = weighted @ DESIGN + np.eye(3) / PRIOR**2 + extra
    return np.linalg.solve(precision, weighted @ Y), precision


MEAN, PRECISION = posterior()
SD = np.diag(np.linalg.inv(PRECISION)) ** 0.5
MEANFIELD_SD = np.diag(PRECISION) ** -0.5


def packaged():
    head = uq.heads.Gaussian(noise_sd=NOISE)
    return uq.BNN(hidden=(), head=head, prior=dist.Normal(0.0, PRIOR), standardize=False)


def weights_of(fit):
    """(chain, draw, 3) from a fit of `packaged`."""
    draws = fit.draws.samples
    return np.concatenate([draws["0.weight"][:, :, 0], draws["0.bias"]], -1).astype(float)


def written(x, y=None):
    """The same model by hand, for `DESIGN`."""
    w = pyro.sample("w", dist.Normal(0.0, PRIOR).expand([3]).to_event(1))
    with pyro.plate("row", len(x)):
        pyro.sample("y", dist.Normal(x @ w, NOISE), obs=y)
