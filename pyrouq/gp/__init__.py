"""Gaussian processes: exact, sparse, stacked and deep-kernel.

The settings are in ``models`` and ``deep_kernel``. The Pyro programs are in ``exact`` and in
``stacked``, where a sparse GP is a stack of one ``layer``. Their guide is in ``guide``.
"""

from pyrouq.gp import kernels, means
from pyrouq.gp.deep_kernel import DeepKernel
from pyrouq.gp.models import GP, StackedGP

__all__ = ["GP", "DeepKernel", "StackedGP", "kernels", "means"]
