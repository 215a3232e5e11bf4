"""Ways to a posterior, one module each. They know models only through the protocols."""

from pyrouq.inference.dropout import Dropout
from pyrouq.inference.ensemble import Ensemble
from pyrouq.inference.hmc import HMC
from pyrouq.inference.laplace import Laplace
from pyrouq.inference.map import MAP
from pyrouq.inference.mclmc import MCLMC
from pyrouq.inference.method import Method
from pyrouq.inference.metropolis import Metropolis
from pyrouq.inference.nuts import NUTS
from pyrouq.inference.sghmc import SGHMC
from pyrouq.inference.svi import SVI
from pyrouq.inference.swag import SWAG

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
