"""Predictions that other libraries made, read from arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyro.distributions as dist
import torch
from torch import Tensor

from pyrouq.data.target import Target
from pyrouq.errors import InputError
from pyrouq.protocols import Component, FromDistribution

Parts = tuple[Callable[[slice], Component], pd.Index, Target, int]


class Probabilities(Component):
    """Classes with these probabilities ``(draw, row, class)``. A zero stays exactly zero."""

    reason = "it is for classes"

    def __init__(self, values: Tensor) -> None:
        self.values = values

    def distribution(self) -> Any:
        return dist.Categorical(probs=self.values)

    def parameters(self) -> dict[str, Tensor]:
        return {"probs": self.values}

    def probs(self) -> Tensor:
        return self.values

    def log_prob(self, y: Tensor) -> Tensor:
        return self.values[:, torch.arange(len(y)), y].log()


def gaussians(mean: Any, sd: Any, index: Any) -> Parts:
    loc, scale = _numbers(mean, "mean"), _numbers(sd, "sd")
    _require(scale > 0, scale, "sd", "positive")
    fits = scale.ndim <= loc.ndim and all(
        a in (1, b) for a, b in zip(scale.shape[::-1], loc.shape[::-1], strict=False)
    )
    if loc.ndim not in (1, 2, 3) or not fits:
        raise InputError(
            f"mean has shape {tuple(loc.shape)} and sd {tuple(scale.shape)}: give mean as (row,), "
            "(draw, row) or (draw, row, output), and an sd that broadcasts to it."
        )
    loc, scale = torch.atleast_2d(loc, scale.expand_as(loc))
    if loc.shape[2:] == (1,):
        loc, scale = loc[..., 0], scale[..., 0]
    n = loc.shape[2] if loc.ndim == 3 else 1
    names = tuple(f"y{i}" for i in range(n)) if n > 1 else ("y",)
    target = Target(names, None, (0.0,) * n, (1.0,) * n, (0.0,) * n)

    def source(rows: slice) -> Component:
        return FromDistribution(dist.Normal(loc[:, rows], scale[:, rows]).to_event(loc.ndim - 2))

    if index is None and isinstance(mean, pd.Series):
        index = mean.index
    return source, _index(index, loc.shape[1]), target, len(loc)


def probabilities(p: Any, classes: Sequence[Any] | None, index: Any) -> Parts:
    values = _numbers(p, "p")
    _require((values >= 0) & (values <= 1 + 1e-6), values, "p", "from 0 to 1 (not logits)")
    if values.ndim == 1:
        values = torch.stack([(1 - values).clamp_min(0), values], -1)
    if values.ndim not in (2, 3) or values.shape[-1] < 2:
        raise InputError(
            f"p has shape {tuple(values.shape)}: give (draw, row, class) or (row, class) with at "
            "least two classes, or (row,) for the second of two."
        )
    total = values.sum(-1)
    _require((total - 1).abs() < 5e-3, total, "p's sum over its last axis, the classes,", "1")
    values = (values / total[..., None]).reshape(-1, *values.shape[-2:])
    if isinstance(p, pd.DataFrame | pd.Series) and index is None:
        index = p.index
    if classes is None:
        classes = list(p.columns if isinstance(p, pd.DataFrame) else range(values.shape[-1]))
    labels = tuple(pd.Index(classes).tolist())
    if not len(labels) == len(set(labels)) == values.shape[-1]:
        raise InputError(
            f"classes is {list(labels)}: give {values.shape[-1]} different labels, in p's order."
        )
    rows = _index(index, values.shape[1])
    return lambda some: Probabilities(values[:, some]), rows, Target(classes=labels), len(values)


def log_of_weights(weights: Any) -> Tensor | None:
    if weights is None:
        return None
    values = _numbers(weights, "weights")
    _require(values >= 0, values, "weights", "at least 0")
    return values.log()


def _numbers(values: Any, name: str) -> Tensor:
    if isinstance(values, Tensor):
        values = values.detach().cpu().double().numpy()
    try:
        tensor = torch.from_numpy(np.array(values, dtype=np.float64, order="C"))
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is not an array of numbers: {error}") from None
    if not tensor.numel():
        raise InputError(f"{name} is empty: give at least one draw and one row.")
    _require(tensor.isfinite(), tensor, name, "finite")
    return tensor


def _require(ok: Tensor, values: Tensor, name: str, wanted: str) -> None:
    if not ok.all():
        place = tuple((~ok).nonzero()[0].tolist())
        where = f" at {list(place)}" if place else ""
        raise InputError(f"{name} is {float(values[place]):g}{where}, and must be {wanted}.")


def _index(index: Any, n_rows: int) -> pd.Index:
    if index is not None and len(index) != n_rows:
        raise InputError(f"index has {len(index)} labels for {n_rows} rows: give one for each.")
    if isinstance(index, pd.Index):
        return index
    return pd.RangeIndex(n_rows) if index is None else pd.Index(index)
