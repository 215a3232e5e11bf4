"""The log link, which heads for counts and for positive amounts share."""

from abc import abstractmethod
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from pyrouq.core.cached import cached_property
from pyrouq.data.batch import Batch
from pyrouq.data.target import Target
from pyrouq.heads.head import Head
from pyrouq.protocols import Component, FromDistribution


@dataclass(frozen=True, eq=False)
class LogLink(Head):
    """The log of y's location is loc + scale × the first output + offset.

    Where data are few, a net's outputs are as wide as its prior, and the mean of their exponential
    is set by the wildest draw. So for a net the location grows only linearly in the output once it
    is past the largest y. It has no limit, and so draws that disagree still do.

    Attributes
    ----------
    knee
        For each column, the log of that largest y, less its offset, on the model's scale.
    """

    knee: tuple[float, ...] | None = field(default=None, kw_only=True, repr=False)

    takes = ("offset",)

    @property
    @abstractmethod
    def _link(self) -> tuple[Tensor, Tensor]:
        """loc and scale."""

    def log_less_offset(self, rows: Batch) -> Tensor:
        """log y on the model's scale, less the offset."""
        assert rows.y is not None
        return self._columns.less_offset(rows._replace(y=(rows.y / self._columns.unit).log()))

    def restrained(self, rows: Batch) -> Self:
        knee = self.log_less_offset(rows).amax(0).maximum(self._link[0] + self._link[1])
        return replace(self, knee=tuple(knee.reshape(-1).tolist()))

    @cached_property
    def _knee(self) -> Tensor:
        """As an output."""
        loc, scale = self._link
        return (Target.column_tensor(self.knee or ()) - loc) / scale

    def past_knee(self, outputs: Tensor) -> Tensor:
        """The outputs that give the restrained distribution."""
        n, scale = self.n_targets, self._link[1].to(outputs.dtype)
        first = bent(scale * outputs[..., :n], scale * self._knee.to(outputs.dtype)) / scale
        return torch.cat([first, outputs[..., n:]], -1)

    def component(self, outputs: Tensor, batch: Batch) -> Component:
        outputs = outputs if self.knee is None else self.past_knee(outputs)
        outputs = self._columns.add_offset(outputs, batch, unit=self._link[1])
        return FromDistribution(self.distribution(outputs))

    def is_capped(self, outputs: Tensor) -> bool:
        (loc, scale), first = self._link, outputs[..., : self.n_targets]
        return self.knee is None and bool((loc + scale * first > greatest_log(first)).any())


def bent(value: Tensor, knee: Tensor) -> Tensor:
    """`value` up to the `knee`, and then only its logarithm, so that its exponential is linear."""
    excess = (value - knee).clamp_min(0)
    return value - excess + excess.log1p()


def greatest_log(like: Tensor) -> float:
    """The cap on a log location, which keeps its square finite in this precision."""
    return 250.0 if like.dtype == torch.float64 else 30.0
