"""One draw's function, from rows to unconstrained outputs."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from torch import Tensor

from pyrouq.data.batch import Batch
from pyrouq.protocols.sites import Draw

Outputs = Callable[[Draw, Batch], Tensor]
"""`BoundModel.outputs`, or a method's wrapping of it."""


class StackedOutputs(ABC):
    """`Outputs` that may have a faster way through many draws than `vmap`."""

    @abstractmethod
    def __call__(self, draw: Draw, batch: Batch) -> Tensor:
        """``(row, k)``."""

    @abstractmethod
    def stacked(self, draws: Draw, batch: Batch) -> Tensor | None:
        """``(draw, row, k)``, or None to leave it to `vmap`."""
