"""Ensembles of separate fits."""

from pyrouq.inference.ensemble.method import Ensemble

__all__ = ["Ensemble"]
