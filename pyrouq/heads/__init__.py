"""Heads: likelihoods that turn a model's raw outputs into a distribution of y."""

from pyrouq.heads.amounts import Gamma, LogNormal
from pyrouq.heads.atoms import ZeroInflated
from pyrouq.heads.classes import Bernoulli, Categorical, GaussianLogits, Ordinal, SoftLabels
from pyrouq.heads.counts import Binomial, NegativeBinomial, Poisson
from pyrouq.heads.evidential import Evidential, EvidentialCategorical
from pyrouq.heads.gaussian import Gaussian, Heteroscedastic, MultivariateGaussian
from pyrouq.heads.head import Head
from pyrouq.heads.mixture import Mixture
from pyrouq.heads.penalty import Penalized
from pyrouq.heads.proportions import Proportions
from pyrouq.heads.quantile import Quantile
from pyrouq.heads.tails import Laplace, StudentT

__all__ = [
    "Bernoulli",
    "Binomial",
    "Categorical",
    "Evidential",
    "EvidentialCategorical",
    "Gamma",
    "Gaussian",
    "GaussianLogits",
    "Head",
    "Heteroscedastic",
    "Laplace",
    "LogNormal",
    "Mixture",
    "MultivariateGaussian",
    "NegativeBinomial",
    "Ordinal",
    "Penalized",
    "Poisson",
    "Proportions",
    "Quantile",
    "SoftLabels",
    "StudentT",
    "ZeroInflated",
]
