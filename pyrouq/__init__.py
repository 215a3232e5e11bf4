"""Uncertainty quantification on Pyro: one model, any method, checked uncertainty."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pyrouq import checks, estimators, heads, plots, posthoc
    from pyrouq.bnn import BNN, priors, random_module
    from pyrouq.checks import advise, compare, score
    from pyrouq.compiler import scan
    from pyrouq.data import datasets
    from pyrouq.errors import DiagnosisWarning, FitError, InputError, UnsupportedError, UQWarning
    from pyrouq.fitting import Fit, load, prior_predictive
    from pyrouq.fitting.describe import describe
    from pyrouq.fitting.fit import fit
    from pyrouq.gp import GP, DeepKernel, StackedGP, kernels, means
    from pyrouq.inference import (
        HMC,
        MAP,
        MCLMC,
        NUTS,
        SGHMC,
        SVI,
        SWAG,
        Dropout,
        Ensemble,
        Laplace,
        Method,
        Metropolis,
        guides,
    )
    from pyrouq.posthoc import conformalize, recalibrate, stack
    from pyrouq.prediction import Prediction
    from pyrouq.protocols import Posterior
    from pyrouq.reporting import report

__version__ = "0.1.0"

__all__ = [
    "BNN",
    "GP",
    "HMC",
    "MAP",
    "MCLMC",
    "NUTS",
    "SGHMC",
    "SVI",
    "SWAG",
    "DeepKernel",
    "DiagnosisWarning",
    "Dropout",
    "Ensemble",
    "Fit",
    "FitError",
    "InputError",
    "Laplace",
    "Method",
    "Metropolis",
    "Posterior",
    "Prediction",
    "StackedGP",
    "UQWarning",
    "UnsupportedError",
    "advise",
    "checks",
    "compare",
    "conformalize",
    "datasets",
    "describe",
    "estimators",
    "fit",
    "guides",
    "heads",
    "kernels",
    "load",
    "means",
    "plots",
    "posthoc",
    "prior_predictive",
    "priors",
    "random_module",
    "recalibrate",
    "report",
    "scan",
    "score",
    "stack",
]

# Names are imported on first use: torch, scikit-learn and matplotlib take seconds to load.
_NAMES_IN = {
    "bnn": ("BNN", "random_module"),
    "checks": ("advise", "compare", "score"),
    "compiler": ("scan",),
    "errors": ("DiagnosisWarning", "FitError", "InputError", "UQWarning", "UnsupportedError"),
    "fitting": ("Fit", "describe", "fit", "load", "prior_predictive"),
    "gp": ("GP", "DeepKernel", "StackedGP"),
    "inference": (
        "HMC",
        "MAP",
        "MCLMC",
        "NUTS",
        "SGHMC",
        "SVI",
        "SWAG",
        "Dropout",
        "Ensemble",
        "Laplace",
        "Method",
        "Metropolis",
    ),
    "posthoc": ("conformalize", "recalibrate", "stack"),
    "prediction": ("Prediction",),
    "protocols": ("Posterior",),
    "reporting": ("report",),
}
_MODULES = {
    "checks": "checks",
    "datasets": "data.datasets",
    "estimators": "estimators",
    "guides": "inference.guides",
    "heads": "heads",
    "kernels": "gp.kernels",
    "means": "gp.means",
    "plots": "plots",
    "posthoc": "posthoc",
    "priors": "bnn.priors",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"pyrouq.{_MODULES[name]}")
    for module, names in _NAMES_IN.items():
        if name in names:
            return getattr(import_module(f"pyrouq.{module}"), name)
    raise AttributeError(f"module 'pyrouq' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
