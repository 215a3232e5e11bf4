"""Turns a traced graph into one C++ function: fused loops and register-tiled matrix products.

Small graphs spend their time between operations, not in them. One function with fixed shapes
removes that time, and builds in about a second.

`lowering` walks the graph and applies a rule to each operation. The rules are in `elementwise`,
`indexing` and `algebra`, and write their C++ through `codegen`; `decompositions` writes other
operations in terms of those. `build` runs the C++ compiler.
"""

from pyrouq.compiler.native.build import (
    BoundLibrary,
    BuildError,
    Library,
    find_compiler,
    why_no_compiler,
)
from pyrouq.compiler.native.codegen import NotLowered
from pyrouq.compiler.native.decompositions import DECOMPOSITIONS
from pyrouq.compiler.native.lowering import covers, lower

__all__ = [
    "DECOMPOSITIONS",
    "BoundLibrary",
    "BuildError",
    "Library",
    "NotLowered",
    "covers",
    "find_compiler",
    "lower",
    "why_no_compiler",
]
