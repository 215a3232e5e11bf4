"""Turns a traced graph into one C++ function: fused loops and register-tiled matrix products.

Small graphs spend their time between operations, not in them. One function with fixed shapes
removes that time, and builds in about a second.

`lowering` walks the graph and applies a rule to each operation. The rules are in `elementwise`,
`indexing` and `algebra`, and write their C++ through `codegen`. `build` runs the C++ compiler.
"""

from pyrouq.compiler.native.build import Library, find_compiler
from pyrouq.compiler.native.codegen import NotLowered
from pyrouq.compiler.native.lowering import covers, lower

__all__ = ["Library", "NotLowered", "covers", "find_compiler", "lower"]
