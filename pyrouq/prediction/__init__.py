"""The posterior predictive: a lazy, weighted mixture of components."""

from pyrouq.prediction.chunks import rows_per_chunk
from pyrouq.prediction.prediction import Prediction

__all__ = ["Prediction", "rows_per_chunk"]
