"""Covariance functions. They combine with ``+`` and ``*``.

Each hyperparameter takes a number, which fixes it, or a Pyro prior. Left out, it gets a weak prior
that follows the spread of the data. Lengths (`lengthscale`, `period`) are in the units of x, as
you gave it. Variances are on the scale of the standardised target.

The formulas are those of Rasmussen and Williams (2006), Gaussian Processes for Machine Learning,
chapter 4.

Examples
--------
>>> import pyro.distributions as dist
>>> from pyrouq.gp import kernels
>>> trend = kernels.SquaredExponential(lengthscale=dist.LogNormal(3.0, 1.0))
>>> kernel = trend + kernels.Periodic(period=1.0) * kernels.Matern32(variance=1.0)
>>> [type(part).__name__ for part in kernel.parts]
['SquaredExponential', 'Product']
"""

from pyrouq.gp.kernels.kernel import Kernel
from pyrouq.gp.kernels.simple import Constant, Linear, White
from pyrouq.gp.kernels.stationary import (
    Matern12,
    Matern32,
    Matern52,
    Periodic,
    RationalQuadratic,
    SquaredExponential,
)

__all__ = [
    "Constant",
    "Kernel",
    "Linear",
    "Matern12",
    "Matern32",
    "Matern52",
    "Periodic",
    "RationalQuadratic",
    "SquaredExponential",
    "White",
]
