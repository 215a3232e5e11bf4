"""Ways to a posterior, one module each. They know models only through the protocols."""

from pyrouq.inference.laplace import Laplace
from pyrouq.inference.map import MAP
from pyrouq.inference.mclmc import MCLMC
from pyrouq.inference.method import Method
from pyrouq.inference.nuts import NUTS
from pyrouq.inference.sghmc import SGHMC
from pyrouq.inference.svi import SVI

__all__ = ["MAP", "MCLMC", "NUTS", "SGHMC", "SVI", "Laplace", "Method"]
