"""Bayesian neural networks and their priors."""

from pyrouq.bnn.model import BNN
from pyrouq.bnn.module import random_module

__all__ = ["BNN", "random_module"]
