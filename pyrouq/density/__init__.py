"""From a Pyro program to a checked, compiled, pure function."""

from pyrouq.density.density import Density
from pyrouq.density.gradient import Gradient, GradientKernel, compile_gradient, compile_noisy
from pyrouq.density.kernel import Compile, Kernel, compile_kernel, report_speed
from pyrouq.density.layout import Layout

__all__ = [
    "Compile",
    "Density",
    "Gradient",
    "GradientKernel",
    "Kernel",
    "Layout",
    "compile_gradient",
    "compile_kernel",
    "compile_noisy",
    "report_speed",
]
