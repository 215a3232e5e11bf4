"""Variational families. Each maps a Pyro model to a guide, for `uq.SVI` or Pyro's own SVI."""

from pyrouq.inference.guides.family import Family
from pyrouq.inference.guides.flow import Flow
from pyrouq.inference.guides.gaussian import FullRank, LowRank, MeanField, Mixture
from pyrouq.inference.guides.local_noise import flipout, local_reparameterization

__all__ = [
    "Flow",
    "FullRank",
    "LowRank",
    "MeanField",
    "Mixture",
    "flipout",
    "local_reparameterization",
]

NAMED: dict[str, Family] = {
    "meanfield": MeanField(),
    "lowrank": LowRank(),
    "fullrank": FullRank(),
    "mixture": Mixture(),
    "flow": Flow(),
}
