"""Every method under its lower-case name, and the rule behind ``method="auto"``."""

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


_FULL_BATCH_WORK = 1e7  # Multiplications in one pass over the rows.
_NUTS_ROWS = 200_000
_SAMPLED_WEIGHTS = 200_000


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
    rows = model.batch.n_rows
    size = sum(model.example_trace.nodes[name]["value"].numel() for name in model.sites)
    if preferred := model.preferred_method():
        return preferred, "it is this model's default"
    if not model.sites:
        return "map", "the model has point sites only"
    if model.not_a_likelihood:
        return "ensemble", "the model is trained on a loss that is no likelihood"
    if model.identifiable:
        if rows <= _NUTS_ROWS or not model.independent_rows:
            return "nuts", f"a statistical model with {size:,} unknowns"
        return "sghmc", f"{rows:,} rows call for minibatches"
    if size > _SAMPLED_WEIGHTS:
        return "svi", f"{size:,} weights are too many to keep draws of"
    if rows * max(size, model.multiplications) <= _FULL_BATCH_WORK or not model.independent_rows:
        return "mclmc", f"a net with {size:,} weights on {rows:,} rows"
    return "sghmc", f"a net with {size:,} weights on {rows:,} rows calls for minibatches"
