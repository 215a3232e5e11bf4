"""What the packaged models share: an encoder in front and a head behind."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pyrouq.data.batch import Batch
from pyrouq.data.inputs import Encoder, row_index, training_rows, with_per_row
from pyrouq.data.target import Target
from pyrouq.errors import InputError
from pyrouq.heads import Head
from pyrouq.protocols import BoundModel, Component


@dataclass(frozen=True, eq=False)
class Packaged(BoundModel):
    """A bound model that reads tables, standardises them, and ends in a head."""

    encoder: Encoder
    head: Head

    @staticmethod
    def fields_for(
        source: Any,
        head: Head,
        x: Any,
        y: Any,
        per_row: dict[str, Any],
        *,
        dtype: torch.dtype,
        standardize: bool = True,
        tabular: bool = True,
    ) -> dict[str, Any]:
        """This class's fields, learnt from training data, for a subclass to add its own to."""
        x, y, per_row = training_rows(x, y, **per_row)
        encoder = Encoder.learn(x, standardize=standardize, tabular=tabular)
        head = head.bind(y, standardize)
        values = head.target.read(y)
        given = with_per_row(Batch(y=values), torch.float64, **per_row)
        head.check_per_row(given)
        head = head.centred(values, given.offset, standardize)
        batch = _encode(encoder, head.target, dtype, x, y, per_row)
        return {
            "source": source,
            "batch": batch,
            "index": row_index(x, batch.n_rows),
            "target": head.target,
            "dtype": dtype,
            "encoder": encoder,
            "head": head,
        }

    def encode(self, x: Any, y: Any = None, **per_row: Any) -> Batch:
        batch = _encode(self.encoder, self.target, self.dtype, x, y, per_row)
        self.head.check_per_row(batch)
        if self.batch.offset is not None and batch.offset is None:
            raise InputError(
                "The model was fitted with offset=, so these rows need one too. Pass "
                "offset=0 to predict without it, which for counts is one unit of exposure."
            )
        return batch

    def component(self, outputs: Tensor, batch: Batch) -> Component:
        return self.head.component(outputs, batch)

    def observe(self, outputs: Tensor, batch: Batch) -> None:
        self.head.observe(outputs, batch)

    @property
    def not_a_likelihood(self) -> str | None:
        return self.head.not_a_likelihood


def _encode(
    encoder: Encoder, target: Target, dtype: torch.dtype, x: Any, y: Any, per_row: dict[str, Any]
) -> Batch:
    batch = Batch(encoder(x, dtype), None if y is None else target.encode(y, dtype))
    return with_per_row(batch, dtype, **per_row)
