"""From a Pyro program to a checked, compiled, pure function."""

from pyrouq.compiler.compile import Compile, Kernel, compile_kernel, report_speed
from pyrouq.compiler.density import Density, Layout
from pyrouq.compiler.gradient import Gradient, GradientKernel, compile_gradient, compile_noisy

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
