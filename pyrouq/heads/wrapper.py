"""The base class of heads that are built round another."""

from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor
from torch.nn import functional

from pyrouq.data.batch import Batch
from pyrouq.errors import InputError
from pyrouq.heads.head import Head
from pyrouq.protocols import Component


@dataclass(frozen=True, eq=False)
class Wrapper(Head):
    """It leaves everything to `head`, but for what a subclass overrides."""

    head: Head

    def __post_init__(self) -> None:
        if not isinstance(self.head, Head):
            raise InputError(f"head={self.head!r}: give a head, such as uq.heads.Poisson().")

    def _around(self, head: Head) -> Self:
        return replace(self, head=head, target=head.target)

    def bind(self, y: Any, standardize: bool = True) -> Self:
        return self._around(self.head.bind(y, standardize))

    def centred(self, rows: Batch, standardize: bool) -> Self:
        return self._around(self.head.centred(rows, standardize))

    def restrained(self, rows: Batch) -> Self:
        return self._around(self.head.restrained(rows))

    @property
    def n_outputs(self) -> int:
        return self.head.n_outputs

    @property
    def locations(self) -> Tensor:
        return functional.pad(self.head.locations, (0, self.n_outputs - self.head.n_outputs))

    @property
    def n_leading(self) -> int | None:
        return self.head.n_leading

    @property
    def takes(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.head.takes

    @property
    def in_units(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.head.in_units

    @property
    def robust(self) -> bool:  # type: ignore[override]
        return self.head.robust

    @property
    def has_symmetries(self) -> bool:  # type: ignore[override]
        return self.head.has_symmetries

    @property
    def has_kinks(self) -> bool:  # type: ignore[override]
        return self.head.has_kinks

    @property
    def not_a_likelihood(self) -> str | None:
        return self.head.not_a_likelihood

    def distribution(self, outputs: Tensor) -> Any:
        return self.head.distribution(outputs)

    def extend(self, outputs: Tensor) -> Tensor:
        return self.head.extend(outputs)

    def own_outputs(self) -> Tensor | None:
        return self.head.own_outputs()

    def component(self, outputs: Tensor, batch: Batch) -> Component:
        return self.head.component(outputs, batch)

    def stand_in(self, n: int) -> Any:
        return self.head.stand_in(n)

    def is_capped(self, outputs: Tensor) -> bool:
        return self.head.is_capped(outputs)

    def check_outputs(self, outputs: Tensor) -> None:
        self.head.check_outputs(outputs)

    def check_per_row(self, batch: Batch) -> None:
        self.head.check_per_row(batch)
