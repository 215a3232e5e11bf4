"""A fit without its training rows."""

from collections.abc import Collection
from dataclasses import dataclass, fields, replace
from typing import Any

import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from pyrouq.core.torch_internals import map_tensors
from pyrouq.errors import UnsupportedError
from pyrouq.fitting.arviz_compat import container
from pyrouq.fitting.diagnosis import Diagnosis
from pyrouq.fitting.draws import Draws
from pyrouq.fitting.export import function_value
from pyrouq.fitting.result import Fit
from pyrouq.prediction import Prediction

_STAND_INS = 7


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RowlessFit(Fit, stored_as="fitting.RowlessFit"):
    """What ``save(data=False)`` keeps. A few made-up rows show the program's structure."""

    verdict: dict[str, Any]

    def require_rows(self, purpose: str) -> None:
        streamed = "streamed_rows" in self.info
        why = "streamed them, and kept none" if streamed else "was saved with data=False"
        raise UnsupportedError(f"{purpose} needs the training rows, and this fit {why}.")

    def predict(self, x: Any = None, **options: Any) -> Prediction:
        if x is None:
            self.require_rows("predict() with no x")
        return super().predict(x, **options)

    def diagnose(self) -> Diagnosis:
        """As it was when the fit was saved."""
        return Diagnosis(**self.verdict)

    def to_arviz(self, x_new: Any = None, *, groups: Collection[str] | None = None) -> Any:
        """The latent sites and the sampler's statistics."""
        found = light_groups(self)
        if x_new is not None or set(groups or ()) - {"posterior", "sample_stats"}:
            self.require_rows("Any ArviZ group but posterior and sample_stats")
        return container({k: v for k, v in found.items() if groups is None or k in groups})

    def labelled(self, draws: Draws) -> xr.Dataset:
        """Deterministic sites are left out, since they may depend on the rows."""
        sites = self.bound.sites
        return self.labeller.sites(
            {k: draws.by_chain(v) for k, v in draws.values.items() if k in sites}
        )


def light_groups(fit: Fit) -> dict[str, xr.Dataset]:
    """The ArviZ groups that cost nothing for each row."""
    draws = fit.evaluator.resampled(max(1000, len(fit.evaluator)))
    groups = {"posterior": RowlessFit.labelled(fit, draws)}  # type: ignore[arg-type]
    if fit.draws.stats and fit.draws.log_weights is None:
        groups["sample_stats"] = fit.labeller.sites(fit.draws.stats)
    return groups


def without_rows(fit: Fit) -> RowlessFit | None:
    """None where prediction needs the rows, which is found out by predicting without them."""
    if isinstance(fit, RowlessFit):
        return fit
    bound, batch = fit.bound, fit.bound.batch
    if not bound.independent_rows or batch.y is None:
        return None
    rows = map_tensors(_stand_ins, batch._replace(shared=None))._replace(shared=batch.shared)
    values = {field.name: getattr(fit, field.name) for field in fields(Fit)}
    row_dim, diagnosis = fit.labeller.row_dim, fit.diagnose()
    values["bound"] = replace(bound, batch=rows, index=pd.RangeIndex(_STAND_INS))
    values["coords"] = {name: labels for name, labels in fit.coords.items() if name != row_dim}
    light = RowlessFit(
        **values, verdict={f.name: getattr(diagnosis, f.name) for f in fields(diagnosis)}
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
