"""Heads: likelihoods that turn a model's raw outputs into a distribution of y."""

from pyrouq.heads.classes import Bernoulli, Categorical
from pyrouq.heads.gaussian import Gaussian, Heteroscedastic
from pyrouq.heads.head import Head

__all__ = ["Bernoulli", "Categorical", "Gaussian", "Head", "Heteroscedastic"]
