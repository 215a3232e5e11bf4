"""What a stack has where the user named no kernel, or no head."""

from dataclasses import replace

import pyro.distributions as dist
from torch import Tensor

from pyrouq.gp import kernels
from pyrouq.gp.hyperparameters import Space, log_normal
from pyrouq.gp.inducing import InducingPoints
from pyrouq.gp.layer import Layer
from pyrouq.heads import Head

_SHAPE, _SCALE, _LOGIT_SCALE = 2.0, 4.0, 24.0
_LOG_LENGTH_SD = 2.0
_MOST_MATERN_INPUTS = 1
_NOISE_POINTS, _NOISE_VARIANCE = 16, 0.03


def last_kernel(space: Space, head: Head, whole_signal: bool) -> kernels.Kernel:
    """The kernel of the layer that gives y.

    A layer with no variance costs the ELBO nothing, and frees every layer below it, so a faint
    signal loses to it. Where the layer carries the `whole_signal` on a known scale, an inverse
    gamma rules that out, and leaves large variances open. The layer then ignores an input by a long
    lengthscale, so that prior is wide.

    Rows along one input are dense, and a squared exponential is then nearly sure across any gap.
    """
    smooth = len(space.names) > _MOST_MATERN_INPUTS
    kernel = kernels.SquaredExponential() if smooth else kernels.Matern52()
    if not (whole_signal and (head.target.classes or head.scaling == "affine")):
        return kernel
    usual = kernel.priors(space)["lengthscale"]
    variance = dist.InverseGamma(_SHAPE, _LOGIT_SCALE if head.target.classes else _SCALE)
    return replace(kernel, variance=variance, lengthscale=log_normal(usual.loc, _LOG_LENGTH_SD))


def noise_layer(space: Space, x: Tensor, n_targets: int, most_points: int) -> Layer:
    """A small GP for the log of the noise sd. The ELBO shrinks it away where the noise is even.

    Its lengthscales are fixed. Were they free, it would take the mean's misfit at a jump for noise.
    """
    kernel = kernels.SquaredExponential()
    kernel = replace(kernel, lengthscale=kernel.priors(space)["lengthscale"].loc.exp().tolist())
    points = replace(InducingPoints.among(x, min(most_points, _NOISE_POINTS)), learnt=False)
    space = replace(space, variance=_NOISE_VARIANCE)
    return Layer("noise.", space, points, n_targets, default_kernel=kernel)
