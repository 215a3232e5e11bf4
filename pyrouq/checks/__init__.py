"""Can this uncertainty be trusted? Scores, calibration, experiments and comparison."""

from pyrouq.checks.advice import advise
from pyrouq.checks.agreement import sampler_agreement
from pyrouq.checks.calibration import coverage, loo_pit, pit, qq, reliability
from pyrouq.checks.comparison import baseline, compare
from pyrouq.checks.cross_validation import cross_validate
from pyrouq.checks.detection import error_detection, ood_detection, risk_coverage
from pyrouq.checks.disentangling import disentanglement
from pyrouq.checks.groups import by_group
from pyrouq.checks.permutation import importance
from pyrouq.checks.priors import prior_sensitivity
from pyrouq.checks.refits import compare_priors
from pyrouq.checks.result import Check
from pyrouq.checks.scores import Scores, score
from pyrouq.checks.sensitivity import sobol
from pyrouq.checks.simulation import sbc

__all__ = [
    "Check",
    "Scores",
    "advise",
    "baseline",
    "by_group",
    "compare",
    "compare_priors",
    "coverage",
    "cross_validate",
    "disentanglement",
    "error_detection",
    "importance",
    "loo_pit",
    "ood_detection",
    "pit",
    "prior_sensitivity",
    "qq",
    "reliability",
    "risk_coverage",
    "sampler_agreement",
    "sbc",
    "score",
    "sobol",
]
