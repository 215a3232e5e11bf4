"""Where `vi` imports these from."""

from pyrouq.inference.guides.meanfield import Flipout, LocalReparameterization

__all__ = ["Flipout", "LocalReparameterization"]
