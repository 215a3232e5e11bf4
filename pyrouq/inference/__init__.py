"""Inference methods, which know models only through the protocols.

Each family has a folder: `mcmc`, `vi` with `guides`, `laplace` and `ensembles`. They share `method`
(what a method is), `chains` (the step loop), `optimize` (Adam and L-BFGS), `holdout` (tuning on
held-out rows) and `checkpoint`. `registry` has their names.
"""

from pyrouq.inference.ensembles.dropout import Dropout
from pyrouq.inference.ensembles.ensemble import Ensemble
from pyrouq.inference.ensembles.swag import SWAG
from pyrouq.inference.laplace import Laplace
from pyrouq.inference.map import MAP
from pyrouq.inference.mcmc.hmc import HMC
from pyrouq.inference.mcmc.mclmc import MCLMC
from pyrouq.inference.mcmc.metropolis import Metropolis
from pyrouq.inference.mcmc.nuts import NUTS
from pyrouq.inference.mcmc.sghmc import SGHMC
from pyrouq.inference.method import Method
from pyrouq.inference.vi import SVI

__all__ = [
    "HMC",
    "MAP",
    "MCLMC",
    "NUTS",
    "SGHMC",
    "SVI",
    "SWAG",
    "Dropout",
    "Ensemble",
    "Laplace",
    "Method",
    "Metropolis",
]
