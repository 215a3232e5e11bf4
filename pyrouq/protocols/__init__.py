"""The three protocols that keep models and methods apart: bound model, posterior, component."""

from pyrouq.protocols.component import Component, FromDistribution
from pyrouq.protocols.model import BoundModel, Model, Outputs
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
