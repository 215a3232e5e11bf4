"""The posterior predictive: a lazy, weighted mixture of components.

`Prediction` is the labelled face of `mixture.Mixture`, which does the maths for one chunk of rows.
The aleatoric and epistemic split is in `decomposition`.
"""

from pyrouq.prediction.chunks import rows_per_chunk
from pyrouq.prediction.prediction import Prediction

__all__ = ["Prediction", "rows_per_chunk"]
