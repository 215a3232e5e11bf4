"""Tools for after the fit: recalibration, conformal prediction and single-row reliability."""

from pyrouq.posthoc import transforms
from pyrouq.posthoc.augmentation import augment
from pyrouq.posthoc.conformal import conformalize
from pyrouq.posthoc.recalibration import recalibrate
from pyrouq.posthoc.reliability import internal_score, layer_features, percentile, trust_score
from pyrouq.posthoc.stacking import stack, vote
from pyrouq.posthoc.tuning import tune

__all__ = [
    "augment",
    "conformalize",
    "internal_score",
    "layer_features",
    "percentile",
    "recalibrate",
    "stack",
    "transforms",
    "trust_score",
    "tune",
    "vote",
]
