"""Variational families. Each maps a Pyro model to a guide, for `uq.SVI` or Pyro's own SVI.

A `uq.BNN` gets `MeanField` by default. To add a family, subclass `Family`.
"""

from pyrouq.inference.guides.family import Family
from pyrouq.inference.guides.flow import Flow
from pyrouq.inference.guides.gaussian import FullRank, LowRank, Mixture
from pyrouq.inference.guides.meanfield import MeanField, flipout, local_reparameterization

__all__ = [
    "Family",
    "Flow",
    "FullRank",
    "LowRank",
    "MeanField",
    "Mixture",
    "flipout",
    "local_reparameterization",
]

NAMED: dict[str, Family] = {
    family.name: family for family in (MeanField(), LowRank(), FullRank(), Mixture(), Flow())
}
