"""What every head is."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import pyro
import torch
from torch import Tensor

from pyrouq.data.batch import Batch
from pyrouq.data.target import Scaling, Target, holds_labels
from pyrouq.errors import InputError
from pyrouq.protocols import Component, FromDistribution
from pyrouq.runtime.storable import Storable


@dataclass(frozen=True, eq=False)
class Head(ABC, Storable):
    """Maps a model's raw outputs to a distribution of y.

    A subclass gives `n_outputs` and `distribution`. Everything is on the model's scale, and must
    stay finite for any raw values.
    """

    target: Target = field(default=Target(), kw_only=True, repr=False)

    scaling: ClassVar[Scaling] = "affine"
    """How the target may be standardised: counts take "none", positive targets "scale"."""

    @property
    @abstractmethod
    def n_outputs(self) -> int:
        """How many raw outputs the net or GP must give."""

    @abstractmethod
    def distribution(self, outputs: Tensor) -> Any:
        """A Pyro distribution with batch shape ``(..., row)``, from outputs ``(..., row, k)``."""

    def bind(self, y: Any, standardize: bool = True) -> Self:
        """A copy that knows the target's columns, scale or classes. Refuses what it cannot take."""
        if holds_labels(y):
            raise InputError(
                f"y holds labels, and the {type(self).__name__} head needs numbers. Use "
                "head=uq.heads.Categorical(), or convert y."
            )
        return replace(self, target=Target.of_numbers(y, self.scaling if standardize else "none"))

    def own_outputs(self) -> Tensor | None:
        """Samples the head's own sites, such as a noise level, and returns them unconstrained.

        They are appended to each row's raw outputs.
        """
        return None

    def extend(self, outputs: Tensor) -> Tensor:
        """Raw outputs followed by the head's own."""
        own = self.own_outputs()
        return outputs if own is None else torch.cat([outputs, own.expand(len(outputs), -1)], -1)

    def component(self, outputs: Tensor, batch: Batch) -> Component:
        """The component for prediction. `batch` has the rows' `y_sd` and `offset`."""
        return FromDistribution(self.distribution(outputs))

    def observe(self, outputs: Tensor, batch: Batch) -> None:
        """The terms that training adds for each row, inside the plate of rows."""
        pyro.sample("y", self.component(outputs, batch).distribution(), obs=batch.y)

    @property
    def not_a_likelihood(self) -> str | None:
        """Why `observe` is a training loss and no likelihood, where that is so."""
        return None

    @property
    def n_targets(self) -> int:
        return len(self.target.names)

    def per_target(self, outputs: Tensor) -> tuple[Tensor, ...]:
        """Split outputs into parameters, each shaped like y."""
        return tuple(part.squeeze(-1) for part in outputs.split(self.n_targets, -1))

    def joint(self, fn: Any) -> Any:
        """Make several independent targets one event."""
        return fn.to_event(1) if self.n_targets > 1 else fn
