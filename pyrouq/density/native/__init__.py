"""Turns a traced graph into one C++ function: fused loops and register-tiled matrix products.

Small graphs spend their time between operations, not in them. One function with fixed shapes
removes that time, and builds in about a second.
"""

from pyrouq.density.native.library import Library, find_compiler
from pyrouq.density.native.lowering import covers, lower
from pyrouq.density.native.values import NotLowered

__all__ = ["Library", "NotLowered", "covers", "find_compiler", "lower"]
