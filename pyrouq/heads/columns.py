"""What heads share: the shapes, the units and the least noise of the target's columns."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from pyrouq.core.cached import cached_property
from pyrouq.data.batch import Batch
from pyrouq.data.target import Target

_LEAST_SD = 1e-4


class Columns:
    """Lets one formula serve a y of shape ``(row,)`` and one of shape ``(row, column)``."""

    def __init__(self, target: Target) -> None:
        self.target, self.n = target, len(target.names)

    def split(self, outputs: Tensor) -> tuple[Tensor, ...]:
        """Outputs as parameters, each shaped like y."""
        return tuple(part.squeeze(-1) for part in outputs.split(self.n, -1))

    def joint(self, fn: Any) -> Any:
        """Make several independent columns one event."""
        return fn.to_event(1) if self.n > 1 else fn

    def like_y(self, values: Tensor) -> Tensor:
        """Per-row values, shaped to broadcast against y."""
        columns = values if values.ndim > 1 else values.unsqueeze(-1)
        return columns if self.n > 1 else columns.squeeze(-1)

    def less_offset(self, rows: Batch) -> Tensor:
        """What the rows' offset leaves of y."""
        assert rows.y is not None
        return rows.y if rows.offset is None else rows.y - self.like_y(rows.offset)

    def total(self, values: Tensor, rows: Batch) -> Tensor:
        """The sum over the rows of values shaped like y, with the weights counted."""
        return (values if rows.weights is None else values * self.like_y(rows.weights)).sum(0)

    @cached_property
    def unit(self) -> Tensor:
        """One of the model's units, in the user's."""
        return Target.column_tensor(self.target.scale)

    def on_model_scale(self, values: Tensor, like: Tensor, unit: Tensor | None = None) -> Tensor:
        """Per-row differences in y, from the user's units, shaped to broadcast against y."""
        unit = self.unit if unit is None else unit
        return self.like_y(values).to(like.dtype) / unit.to(like.dtype)

    def add_offset(self, outputs: Tensor, batch: Batch, unit: Tensor | None = None) -> Tensor:
        """Outputs with the rows' offset added to the first of each column: its location."""
        if batch.offset is None:
            return outputs
        offset = self.on_model_scale(batch.offset, outputs, unit)
        first, rest = outputs[..., : self.n], outputs[..., self.n :]
        return torch.cat([first + offset.reshape(len(offset), -1), rest], -1)

    @cached_property
    def noise_floor(self) -> Tensor:
        """The sd of the rounding error, resolution / √12, on the model's scale.

        No model can predict a rounded value more closely than that, and without the floor the
        likelihood grows without bound as the noise collapses onto repeated values.
        """
        pairs = zip(self.target.resolution, self.target.scale, strict=True)
        floors = [max(step / scale / math.sqrt(12), _LEAST_SD) for step, scale in pairs]
        return Target.column_tensor(floors)

    def noise_sd(self, raw: Tensor, floor: Tensor | None = None) -> Tensor:
        """√(softplus(raw)² + floor²), by default with `noise_floor`."""
        floor = self.noise_floor if floor is None else floor
        return torch.sqrt(softplus(raw) ** 2 + floor.to(raw.dtype) ** 2)
