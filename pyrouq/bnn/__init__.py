"""Bayesian neural networks and their priors."""

from pyrouq.bnn.model import BNN

__all__ = ["BNN"]
