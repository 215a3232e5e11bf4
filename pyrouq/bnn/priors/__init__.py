"""Ready priors on the weights of a net."""

from pyrouq.bnn.priors.fixed import Laplace, Normal, Pretrained, ScaleMixture, StudentT

__all__ = ["Laplace", "Normal", "Pretrained", "ScaleMixture", "StudentT"]
