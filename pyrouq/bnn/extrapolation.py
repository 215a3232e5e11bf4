"""What the default MLP's mean may do beyond the range of its inputs.

A few bounded units with learnt scales all level off past the last row, in much the same way, and
so the posterior is far too sure there. The model therefore has one more term, as in Kristiadi et
al. (2021), which here is 0 throughout the training range. The data say nothing of it, so it keeps
its prior, and leaves the rest of the posterior as it was.
"""

from dataclasses import dataclass

import numpy as np
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor
from torch.nn import functional

from pyrouq.bnn.inputs import numeric_places
from pyrouq.bnn.priors import sample_whole
from pyrouq.core.isolation import isolated, validation
from pyrouq.core.storable import Storable
from pyrouq.data.batch import Batch
from pyrouq.data.encoder import Encoder
from pyrouq.data.scaling import wild_cells
from pyrouq.heads import Head
from pyrouq.protocols.component import attempt

EXTRAPOLATION = "extrapolation"
"""The name of ε, and of the features among a batch's extras."""

# In sds of y and of x. They are set by the log score on random smooth functions and on real tables
# with one end of a column cut off. benchmarks/extrapolation.py tries them on others.
_SD, _REACH = 1.5, 0.5
_FARTHEST = 1e6  # So that a square stays finite.
_MOST_PAIRS, _MOST_ROWS = 8, 2000


@dataclass(frozen=True, eq=False)
class Extrapolation(Storable, stored_as="bnn.Extrapolation"):
    """Each location moves by 1.5 ‖u‖ (u · ε) / (0.5² + ‖u‖²), with ε ~ Normal(0, 1).

    For each of d numeric columns, u has how far a row is above its range and how far below, over
    ⁴√d. So what lies beyond one end of one column says nothing of the others. Past eight columns,
    they share entries in turn.

    Attributes
    ----------
    places, low, high
        ``(column,)``: where each is in the encoded table, and its range.
    locations
        ``(location, output)``: the change in the net's outputs for a move of 1.
    """

    places: Tensor
    low: Tensor
    high: Tensor
    locations: Tensor

    @classmethod
    def learn(
        cls, encoder: Encoder, batch: Batch, head: Head, n_outputs: int
    ) -> "Extrapolation | None":
        """None with no numeric column that varies, or no location to move."""
        rows = batch.counted()
        x = rows.x.flatten(1).numpy()
        usual = {at: x[~wild_cells(x[:, at]), at] for at in numeric_places(encoder)}
        ends = {at: (v.min(), v.max()) for at, v in usual.items() if np.ptp(v)}
        if not (ends and len(head.locations)):
            return None
        low, high = torch.tensor(list(ends.values()), dtype=rows.x.dtype).T.contiguous()
        locations = functional.pad(_in_sds(head, rows), (0, n_outputs - head.n_outputs))
        return cls(torch.tensor(list(ends)), low, high, locations.to(low))

    def features(self, x: Tensor) -> Tensor:
        """``(row, entry)``: what multiplies ε in each row of an encoded table."""
        x, d = x.flatten(1)[:, self.places], len(self.places)
        u = torch.stack([x - self.high, self.low - x], -1).clamp(0, _FARTHEST) / d**0.25
        squares = u.square().sum((1, 2))[:, None]
        turns = functional.one_hot(torch.arange(d) % _MOST_PAIRS).to(u)
        entries = (u.mT @ turns).flatten(1)
        return _SD * (squares + 1e-12).sqrt() * entries / (_REACH**2 + squares)

    def added(self, outputs: Tensor, batch: Batch) -> Tensor:
        """The Pyro program. New rows bring their `features`, and training rows need none."""
        noise = sample_whole(EXTRAPOLATION, dist.Normal(0.0, 1.0), self._shape)
        if EXTRAPOLATION not in batch.extras:
            return outputs
        return outputs + batch.extras[EXTRAPOLATION] @ (noise @ self.locations)

    def start(self) -> dict[str, Tensor]:
        """At the mode, so that an optimiser which stops early leaves no shift behind."""
        return {EXTRAPOLATION: self.locations.new_zeros(self._shape)}

    @property
    def _shape(self) -> tuple[int, int]:
        return 2 * min(len(self.places), _MOST_PAIRS), len(self.locations)


def _in_sds(head: Head, rows: Batch) -> Tensor:
    """The head's locations, shortened where a move of 1 would shift the mean by over an sd of y.

    A log or a logit is not standardised, and counts near 100 vary by far less than a factor of e.
    """
    rows, locations = rows.take(slice(None, None, -(-rows.n_rows // _MOST_ROWS))), head.locations

    def mean(outputs: Tensor) -> Tensor:
        with isolated(0), poutine.block(), validation(False):
            each = head.extend(outputs.double().expand(rows.n_rows, -1))
            return head.component(each, rows).mean().reshape(rows.n_rows, -1)

    centre = None if head.target.classes else attempt(lambda: mean(0 * locations[0]))
    if centre is None or rows.y is None:
        return locations
    variance = (rows.y.reshape(centre.shape) - centre).var(0, correction=0)
    slopes = torch.stack([(mean(one / 2) - mean(-one / 2)).square().mean(0) for one in locations])
    return (
        locations / (slopes / variance).amax(1, keepdim=True).nan_to_num(1, 1).clamp_min(1).sqrt()
    )
