"""`fit`, and everything that is done with its result."""

from pyrouq.fitting.describe import describe
from pyrouq.fitting.diagnosis import Diagnosis
from pyrouq.fitting.fit import bind, fit, fit_bound
from pyrouq.fitting.prior import prior_predictive
from pyrouq.fitting.result import Fit
from pyrouq.fitting.storage import load

__all__ = ["Diagnosis", "Fit", "bind", "describe", "fit", "fit_bound", "load", "prior_predictive"]
