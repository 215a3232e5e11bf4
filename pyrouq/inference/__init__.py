"""Ways to a posterior, one module each. They know models only through the protocols."""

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
