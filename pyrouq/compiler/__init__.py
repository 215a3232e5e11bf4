"""From a Pyro program to a checked, compiled, pure function.

`density` gives the log density by running Pyro, and `gradient` compiles it with its gradient.
`compile` does that for any function of tensors: `tracing` makes a `graph`, and `native` writes C++.
"""

from pyrouq.compiler.compile import Compile, Kernel, compile_kernel
from pyrouq.compiler.density import Density, Layout
from pyrouq.compiler.gradient import Gradient, GradientKernel, compile_gradient, compile_noisy
from pyrouq.compiler.scan import scan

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
    "scan",
]
