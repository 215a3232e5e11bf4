"""Ready priors on the weights of a net."""

from pyrouq.bnn.priors.fixed import Laplace, Normal, Pretrained, ScaleMixture, StudentT
from pyrouq.bnn.priors.shrinkage import ARD, Hierarchical, Horseshoe

__all__ = [
    "ARD",
    "Hierarchical",
    "Horseshoe",
    "Laplace",
    "Normal",
    "Pretrained",
    "ScaleMixture",
    "StudentT",
]
