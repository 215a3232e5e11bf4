"""Heads: likelihoods that turn a model's raw outputs into a distribution of y."""

from pyrouq.heads.classes import Bernoulli, Categorical, GaussianLogits, SoftLabels
from pyrouq.heads.counts import NegativeBinomial, Poisson
from pyrouq.heads.evidential import Evidential, EvidentialCategorical
from pyrouq.heads.gaussian import Gaussian, Heteroscedastic, MultivariateGaussian
from pyrouq.heads.head import Head
from pyrouq.heads.mixture import Mixture
from pyrouq.heads.penalty import Penalized
from pyrouq.heads.proportions import Proportions
from pyrouq.heads.quantile import Quantile
from pyrouq.heads.tails import LogNormal, StudentT

__all__ = [
    "Bernoulli",
    "Categorical",
    "Evidential",
    "EvidentialCategorical",
    "Gaussian",
    "GaussianLogits",
    "Head",
    "Heteroscedastic",
    "LogNormal",
    "Mixture",
    "MultivariateGaussian",
    "NegativeBinomial",
    "Penalized",
    "Poisson",
    "Proportions",
    "Quantile",
    "SoftLabels",
    "StudentT",
]
