"""Gaussian processes: exact, sparse, stacked and deep-kernel."""

from pyrouq.gp import kernels, means
from pyrouq.gp.deep_kernel import DeepKernel
from pyrouq.gp.models import GP, StackedGP

__all__ = ["GP", "DeepKernel", "StackedGP", "kernels", "means"]
