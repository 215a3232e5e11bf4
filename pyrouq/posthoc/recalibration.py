"""Mend a prediction's stated uncertainty on held-out rows."""

from typing import Any

from pyrouq.errors import InputError
from pyrouq.posthoc.class_maps import Isotonic, Platt, Temperature
from pyrouq.posthoc.count_maps import CountScale
from pyrouq.posthoc.number_maps import QuantileMap, Scale
from pyrouq.prediction import Prediction
from pyrouq.prediction.arguments import check_choice
from pyrouq.prediction.prediction import check_prediction

Recalibrator = Temperature | Platt | Isotonic | Scale | QuantileMap | CountScale

_FOR_CLASSES: dict[str, Any] = {"temperature": Temperature, "platt": Platt, "isotonic": Isotonic}
_FOR_NUMBERS: dict[str, Any] = {"scale": Scale, "isotonic": QuantileMap}
_FOR_COUNTS: dict[str, Any] = {"scale": CountScale}


def recalibrate(pred: Prediction, y: Any, method: str | None = None) -> Recalibrator:
    """Learn a map from predictions to better calibrated ones, on rows that the fit did not see.

    Parameters
    ----------
    method
        For classes: "temperature" (the default; Guo et al. 2017), "platt" or "isotonic". For
        numbers: "scale" (the default) or "isotonic" (Kuleshov et al. 2018). Isotonic maps can
        mend any shape, and need some hundreds of rows. Only "scale" keeps the split. For counts:
        "scale", which acts on their normal scores, and does not keep it.

    Returns
    -------
    A callable from `Prediction` to `Prediction`, with a ``save(path)`` that `uq.load` reads.

    Examples
    --------
    >>> overconfident = Prediction.from_gaussians([0.0] * 4, sd=0.5)
    >>> mend = recalibrate(overconfident, [-1.0, 1.0, -1.0, 1.0])
    >>> round(float(mend(overconfident).sd[0]), 2)
    1.0
    """
    values = check_prediction(pred).chunks.read(y)
    kind, methods = ("classes", _FOR_CLASSES) if pred.classes else ("numbers", _FOR_NUMBERS)
    if not pred.classes and pred.chunks.first.component.discrete:
        kind, methods = "counts", _FOR_COUNTS
    name = check_choice(method or next(iter(methods)), "method", methods, f"for {kind}, ")
    if len(pred) < 2:
        raise InputError("pred has one row: recalibration needs held-out rows by the dozen.")
    return methods[name].learn(pred, values)
