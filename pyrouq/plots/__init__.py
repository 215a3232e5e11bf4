"""Plots. Each takes ``ax=``, returns the axes, and never shows it or changes global style."""

from pyrouq.plots.answers import effect, importance, observed_predicted
from pyrouq.plots.checks import (
    baseline,
    by_group,
    calibration,
    coverage,
    disentanglement,
    error_detection,
    loo_pit,
    ood_detection,
    pit,
    prior_sensitivity,
    qq,
    reliability,
    risk_coverage,
    sampler_agreement,
    sbc,
    sobol,
)
from pyrouq.plots.curves import functions
from pyrouq.plots.fits import losses, prior_posterior
from pyrouq.plots.predictive import bands, split, uncertainty_map

__all__ = [
    "bands",
    "baseline",
    "by_group",
    "calibration",
    "coverage",
    "disentanglement",
    "effect",
    "error_detection",
    "functions",
    "importance",
    "loo_pit",
    "losses",
    "observed_predicted",
    "ood_detection",
    "pit",
    "prior_posterior",
    "prior_sensitivity",
    "qq",
    "reliability",
    "risk_coverage",
    "sampler_agreement",
    "sbc",
    "sobol",
    "split",
    "uncertainty_map",
]
