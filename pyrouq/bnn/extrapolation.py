"""What the default MLP's mean may do beyond the range of its inputs.

A few bounded units with learnt scales all level off past the last row, in much the same way, and
so the posterior is far too sure there. The model therefore has one more term, as in Kristiadi et
al. (2021), which here is 0 throughout the training range. The data say nothing of it, so it keeps
its prior, and leaves the rest of the posterior as it was.
"""

from dataclasses import dataclass

import pyro.distributions as dist
import torch
from torch import Tensor

from pyrouq.bnn.inputs import numeric_places
from pyrouq.bnn.priors import sample_whole
from pyrouq.core.storable import Storable
from pyrouq.data.batch import Batch
from pyrouq.data.encoder import Encoder

EXTRAPOLATION = "extrapolation"
"""The name of ε, and of the features among a batch's extras."""

# In sds of y and of x. They are set by the log score on random smooth functions and on real tables
# with one end of a column cut off. benchmarks/extrapolation.py tries them on others.
_SD, _REACH = 1.5, 0.5
_FARTHEST = 1e6  # So that a square stays finite.


@dataclass(frozen=True, eq=False)
class Extrapolation(Storable, stored_as="bnn.Extrapolation"):
    """Each location moves by 1.5 (a ε₁ + b ε₂) / (0.5² + a + b), with ε ~ Normal(0, 1).

    a and b are the mean squares, over the numeric columns, of how far a row is above and below
    their ranges.

    Attributes
    ----------
    low, high, shares
        ``(feature,)``: each one's range, and its share in those means.
    locations
        ``(location, output)``: as `Head.locations`, for all the net's outputs.
    """

    low: Tensor
    high: Tensor
    shares: Tensor
    locations: Tensor

    @classmethod
    def learn(cls, encoder: Encoder, batch: Batch, locations: Tensor) -> "Extrapolation | None":
        """None with no numeric column, or no location to move."""
        x = (batch.x if batch.weights is None else batch.x[batch.weights > 0]).flatten(1)
        if not (len(locations) and (numbers := numeric_places(encoder))):
            return None
        shares = torch.zeros_like(x[0])
        shares[numbers] = 1 / len(numbers)
        return cls(x.amin(0), x.amax(0), shares, locations.to(x.dtype))

    def features(self, x: Tensor) -> Tensor:
        """``(row, 2)``: what multiplies ε₁ and ε₂ in each row of an encoded table."""
        x = x.flatten(1)
        sides = (past.clamp(0, _FARTHEST) for past in (x - self.high, self.low - x))
        squares = torch.stack([(past.square() * self.shares).sum(1) for past in sides], 1)
        return _SD * squares / (_REACH**2 + squares.sum(1, keepdim=True))

    def added(self, outputs: Tensor, batch: Batch) -> Tensor:
        """The Pyro program. New rows bring their `features`, and training rows need none."""
        noise = sample_whole(EXTRAPOLATION, dist.Normal(0.0, 1.0), (2, len(self.locations)))
        if EXTRAPOLATION not in batch.extras:
            return outputs
        return outputs + batch.extras[EXTRAPOLATION] @ (noise @ self.locations)

    def start(self) -> dict[str, Tensor]:
        """At the mode, so that an optimiser which stops early leaves no shift behind."""
        return {EXTRAPOLATION: self.locations.new_zeros(2, len(self.locations))}
