"""Stochastic variational inference."""

from pyrouq.inference.svi.method import SVI

__all__ = ["SVI"]
