"""Every method under its lower-case name, and the rule behind ``method="auto"``."""

import math

from pyrouq.errors import InputError, notice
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
from pyrouq.protocols import BoundModel
from pyrouq.protocols.abilities import row_cost
from pyrouq.protocols.kind import Size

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


def resolve(method: Method | str, model: BoundModel) -> Method:
    """The method that the user's argument stands for."""
    if isinstance(method, Method):
        return method
    if isinstance(method, type) and issubclass(method, Method):
        return method()
    if method == "auto":
        name, reason = choose(model)
        notice(f"method='auto' chose {name!r}: {reason}.")
        return NAMED[name]
    if isinstance(method, str) and method.lower() in NAMED:
        return NAMED[method.lower()]
    raise InputError(
        f"method={method!r} is not known. Give one of 'auto', {', '.join(map(repr, NAMED))}, or "
        "an object such as uq.NUTS(draws=500)."
    )


def choose(model: BoundModel) -> tuple[str, str]:
    """A method's name and the reason for it, from sizes and types alone."""
    if preferred := model.kind.preferred_method:
        return preferred, "it is this model's default"
    if not model.sites:
        return "map", "the model has point sites only"
    if model.not_a_likelihood:
        return "ensemble", "the model is trained on a loss that is no likelihood"
    unknowns = sum(math.prod(site.shape) for site in model.sites.values())
    size = Size(model.batch.n_rows, unknowns, row_cost(model, unknowns), model.independent_rows)
    return model.kind.method_for(size)
