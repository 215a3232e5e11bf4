"""Tools for after the fit: recalibration, conformal prediction and single-row reliability."""

from pyrouq.posthoc import transforms
from pyrouq.posthoc.augmentation import augment
from pyrouq.posthoc.conformal import conformalize
from pyrouq.posthoc.features import layer_features
from pyrouq.posthoc.recalibration import recalibrate
from pyrouq.posthoc.reliability import internal_score, percentile
from pyrouq.posthoc.stacking import stack
from pyrouq.posthoc.trust import trust_score
from pyrouq.posthoc.tuning import tune
from pyrouq.posthoc.voting import vote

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
