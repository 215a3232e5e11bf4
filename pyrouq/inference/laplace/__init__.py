"""The Laplace approximation."""

from pyrouq.inference.laplace.laplace import Laplace

__all__ = ["Laplace"]
