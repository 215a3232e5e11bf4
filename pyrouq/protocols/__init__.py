"""The three protocols that keep models and methods apart: bound model, posterior, component."""

from pyrouq.protocols.component import Component
from pyrouq.protocols.distribution import FromDistribution
from pyrouq.protocols.model import BoundModel, Model
from pyrouq.protocols.outputs import Outputs
from pyrouq.protocols.posterior import Posterior
from pyrouq.protocols.sites import ROW, Draw, Site

__all__ = [
    "ROW",
    "BoundModel",
    "Component",
    "Draw",
    "FromDistribution",
    "Model",
    "Outputs",
    "Posterior",
    "Site",
]
