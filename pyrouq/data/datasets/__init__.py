"""Toy problems whose truth is known, to test what a method claims about its own uncertainty."""

from pyrouq.data.datasets.classes import four_gaussians, hidden_variable
from pyrouq.data.datasets.regression import (
    bimodal_inverse,
    changing_noise,
    circle,
    correlated_position,
    dice,
)
from pyrouq.data.datasets.spectra import gamma_classes, gamma_proportions
from pyrouq.data.datasets.toy import Toy, Truth

__all__ = [
    "Toy",
    "Truth",
    "bimodal_inverse",
    "changing_noise",
    "circle",
    "correlated_position",
    "dice",
    "four_gaussians",
    "gamma_classes",
    "gamma_proportions",
    "hidden_variable",
]
