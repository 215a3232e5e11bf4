"""A prediction as a table of rows, and as a dataset of draws."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
import xarray as xr
from torch import Tensor

from pyrouq.data.target import Target
from pyrouq.prediction.chunks import Chunks
from pyrouq.protocols import ROW


def frame(chunks: Chunks, summary: Mapping[str, Tensor]) -> pd.DataFrame:
    values = dict(summary)
    columns: dict[str, Any] = {}
    if classes := chunks.target.classes:
        probs = values.pop("probs")
        columns["label"] = chunks.labels(probs.argmax(-1))
        columns |= {f"prob_{label}": probs[:, i].numpy() for i, label in enumerate(classes)}
    for i, target in enumerate(chunks.target.names):
        for name, value in values.items():
            key, column = (f"{target}_{name}", value[:, i]) if value.ndim > 1 else (name, value)
            columns[key] = column.numpy()
    return pd.DataFrame(columns, chunks.index)


def draws(chunks: Chunks) -> xr.Dataset:
    n_draws, target = len(chunks.weights), chunks.target
    found = chunks.collect(
        lambda m: {
            name: value.expand(n_draws, *value.shape[1:]).movedim(0, 1)
            for name, value in m.component.parameters().items()
        }
    )
    declared, variables = chunks.first.component.own_axes, {}
    for name, value in found.items():
        own = declared.get(name, {})
        dims = _leading_dims(name, value.shape[2 : value.ndim - len(own)], target)
        array = chunks.labelled(value.movedim(1, 0), name, "draw", ROW, *dims, *own)
        variables[name] = array.assign_coords({k: list(v) for k, v in own.items() if v is not None})
    weight = ("draw", chunks.weights.numpy().copy())
    return xr.Dataset(variables).assign_coords(draw=range(n_draws), weight=weight)


def _leading_dims(name: str, shape: tuple[int, ...], target: Target) -> list[str]:
    """Names for the axes that a component has not named: the first may be the target's."""
    dim, labels = ("class", target.classes) if target.classes else ("output", target.names)
    dims = [f"{name}_dim_{i}" for i in range(len(shape))]
    return [dim, *dims[1:]] if shape and shape[0] == len(labels) > 1 else dims
