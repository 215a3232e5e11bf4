"""What the first layer of the default MLP reads: features, looked-up levels, and ranks."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pyrouq.core.cached import cached_property
from pyrouq.core.storable import Storable
from pyrouq.data.batch import Batch
from pyrouq.data.encoder import Encoder

_PIECES = 8
_LEAST_ROWS, _LEAST_VALUES = 50, 5
_ALIKE = 0.92  # A normal column's correlation with its ranks is 0.98, and an exponential's 0.87.


@dataclass(frozen=True, eq=False)
class Ranks(Storable, stored_as="bnn.Ranks"):
    """A second feature for each long-tailed column: its rank, as a piecewise-linear function.

    Standardised, most of such a column lies in a range too narrow for a smooth net to see into.

    Attributes
    ----------
    places
        ``(column,)``: where each is in the encoded table.
    knots
        ``(piece + 1, column)``: its training quantiles.
    slopes, offsets
        ``(piece, column)`` and ``(column,)``, such that the result is standardised.
    """

    places: Tensor
    knots: Tensor
    slopes: Tensor
    offsets: Tensor

    @classmethod
    def learn(cls, encoder: Encoder, batch: Batch) -> "Ranks | None":
        """None where no column needs it."""
        x = batch.counted().x
        if len(x) < _LEAST_ROWS or len(encoder.shape) > 1:
            return None
        numbers = numeric_places(encoder)
        fitted = {at: _rank_curve(x[:, at].double().numpy()) for at in numbers}
        if not (curves := {at: curve for at, curve in fitted.items() if curve is not None}):
            return None
        parts = (np.stack(part, -1) for part in zip(*curves.values(), strict=True))
        return cls(torch.tensor(list(curves)), *(torch.tensor(p, dtype=x.dtype) for p in parts))

    def __call__(self, x: Tensor) -> Tensor:
        # Rows go last, since that is the axis which compiled code vectorises.
        values, total = x.T[self.places], self.offsets[:, None]
        knots, slopes = self.knots[..., None], self.slopes[..., None]
        for low, high, slope in zip(knots, knots[1:], slopes, strict=False):
            total = total + slope * (values.clamp(low, high) - low)
        return total.T


def numeric_places(encoder: Encoder) -> list[int]:
    """Where the numbers are in the encoded table, as against levels and flags."""
    if encoder.form != "table":
        return list(range(len(encoder.names)))
    places = encoder.places()
    return [places[c.name].start for c in encoder.columns if c.kind != "category"]


def _rank_curve(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """Knots, slopes and offset. None where the tails are light, or the ranks add nothing."""
    if len(np.unique(values)) < _LEAST_VALUES:
        return None
    shares = np.linspace(0, 1, _PIECES + 1)
    knots = np.quantile(values, shares)
    heights = np.array([shares[knots == knot].mean() for knot in knots])  # Ties share a rank.
    ranks = np.interp(values, knots, heights)
    kurtosis = np.mean(((values - values.mean()) / values.std()) ** 4)
    if kurtosis <= 3 or np.corrcoef(values, ranks)[0, 1] >= _ALIKE:
        return None
    slopes = np.diff(heights) / np.where(np.diff(knots) > 0, np.diff(knots), 1)
    return knots, slopes / ranks.std(), (heights[0] - ranks.mean()) / ranks.std()


@dataclass(frozen=True)
class Inputs:
    """The first layer's inputs: the encoder's features, and then the ranks."""

    encoder: Encoder
    ranks: Ranks | None

    @cached_property
    def sources(self) -> tuple[str, ...]:
        """The column behind each."""
        if self.ranks is None:
            return self.encoder.sources
        columns = dict(enumerate(self.encoder.sources))
        columns |= {place.start: name for name, place in self.encoder.places().items()}
        return (*self.encoder.sources, *(columns[at] for at in self.ranks.places.tolist()))

    def dense(self, x: Tensor) -> Tensor:
        """``(row, input)`` from an encoded table."""
        features = self.encoder.expand(x)
        return features if self.ranks is None else torch.cat([features, self.ranks(x)], 1)

    @property
    def plain(self) -> bool:
        """Whether the encoded table is the inputs as it stands."""
        return not self.encoder.coded and self.ranks is None

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The layer's output on ``dense(x)``, which is never built: levels are looked up."""
        encoder, places = self.encoder, self.encoder.places()
        terms, weights, done = [], [], 0
        for column in (c for c in encoder.columns if c.name in encoder.coded):
            first, n = encoder.span(column).start, len(column.levels)
            levels = weight[:, first : first + n]
            fill, loc = map(x.new_tensor, (column.fill, encoder.loc[first : first + n].tolist()))
            table = torch.cat([levels.T, (levels * fill).sum(1)[None]]) - (levels * loc).sum(1)
            terms.append(table[(x[:, places[column.name].start].clamp(0, n) + 0.5).long()])
            weights += [weight[:, done:first], torch.zeros_like(weight[:, :1])]  # 0 × the code.
            done = first + n
        weights.append(weight[:, done : len(encoder.names)])
        if self.ranks is not None:
            terms.append(functional.linear(self.ranks(x), weight[:, len(encoder.names) :]))
        own = torch.cat([part for part in weights if part.shape[1]], 1)
        return sum(terms, functional.linear(x, own, bias))
