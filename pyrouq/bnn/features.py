"""A frozen body's features, worked out once for each row and carried beside the net's inputs."""

from typing import Any

import torch
from torch import Tensor

from pyrouq.bnn.checks import run
from pyrouq.bnn.layers import Anatomy
from pyrouq.bnn.network import Network
from pyrouq.data.batch import Batch
from pyrouq.protocols.layers import Layer

_FEATURES, _ROWS_AT_ONCE = "_features", 256


def with_features(batch: Batch, network: Network, anatomy: Anatomy, name: str) -> Batch:
    """The batch, with what reaches the layer of this name."""
    features: list[Tensor] = []

    def keep(layer: Layer, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if layer.name == name:
            features.append(x)
        return layer.apply(x, weight, bias)

    for start in range(0, batch.n_rows, _ROWS_AT_ONCE):
        with anatomy.stepping_in(keep, None):
            run(network, batch.take(slice(start, start + _ROWS_AT_ONCE)).x)
    return batch._replace(x={"x": batch.x, _FEATURES: torch.cat(features)})


def features_of(batch: Batch) -> Tensor | None:
    return batch.x.get(_FEATURES) if isinstance(batch.x, dict) else None


def inputs_of(batch: Batch) -> Any:
    """What the net is called with."""
    if batch.shared is not None:
        return batch.shared
    return batch.x if features_of(batch) is None else batch.x["x"]
