"""The three protocols that keep models and methods apart: bound model, posterior, component."""

from pyrouq.protocols.component import Component
from pyrouq.protocols.distribution import FromDistribution
from pyrouq.protocols.model import ROW, BoundModel, Model, Outputs
from pyrouq.protocols.posterior import Posterior
from pyrouq.protocols.sites import Draw, Site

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
