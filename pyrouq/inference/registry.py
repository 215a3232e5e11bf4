"""Every method under its lower-case name, which stands for its defaults."""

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

NAMED: dict[str, Method] = {
    "nuts": NUTS(),
    "mclmc": MCLMC(),
    "sghmc": SGHMC(),
    "sgld": SGHMC(momentum=0.0),
    "map": MAP(),
    "svi": SVI(),
    "flow": SVI("flow"),
    "laplace": Laplace(),
    "ensemble": Ensemble(),
    "dropout": Dropout(),
    "swag": SWAG(),
    "hmc": HMC(),
    "metropolis": Metropolis(),
}
