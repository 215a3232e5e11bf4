"""Stochastic variational inference."""

from pyrouq.inference.vi.svi import SVI

__all__ = ["SVI"]
