"""Monte Carlo dropout."""

from pyrouq.inference.dropout.method import Dropout

__all__ = ["Dropout"]
