"""A fit without its training rows."""

from dataclasses import replace
from typing import TypeVar

import pandas as pd
import torch
from torch import Tensor

from pyrouq.core.torch_internals import map_tensors
from pyrouq.fitting.diagnosis import diagnose
from pyrouq.fitting.export import function_value
from pyrouq.fitting.state import FitState

_STAND_INS = 7

State = TypeVar("State", bound=FitState)


def without_rows(fit: State) -> State | None:
    """None where prediction needs the rows, which is found out by predicting without them."""
    if not fit.has_rows:
        return fit
    bound, batch = fit.bound, fit.bound.batch
    if not bound.independent_rows or batch.y is None:
        return None
    rows = map_tensors(_stand_ins, batch._replace(shared=None))._replace(shared=batch.shared)
    light = replace(
        fit,
        bound=replace(bound, batch=rows, index=pd.RangeIndex(_STAND_INS)),
        coords={k: labels for k, labels in fit.coords.items() if k != fit.labeller.row_dim},
        verdict=vars(diagnose(fit)),
        remembered=fit.familiar and replace(fit.familiar, neighbours=None),
    )
    example = batch.take(slice(16))
    wanted = fit.evaluator.thinned(4).per_row(example, function_value)
    try:
        found = light.evaluator.thinned(4).per_row(example, function_value)
    except (RuntimeError, ValueError, IndexError):  # The program is sized by its rows.
        return None
    return light if torch.allclose(found, wanted, rtol=1e-9, atol=0, equal_nan=True) else None


def _stand_ins(values: Tensor) -> Tensor:
    """Each column's median; for integers its maximum, from which a model may count its groups."""
    typical = values.median(0).values if values.is_floating_point() else values.amax(0)
    return typical.expand(_STAND_INS, *typical.shape).clone()
