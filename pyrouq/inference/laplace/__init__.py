"""The Laplace approximation."""

from pyrouq.inference.laplace.method import Laplace

__all__ = ["Laplace"]
