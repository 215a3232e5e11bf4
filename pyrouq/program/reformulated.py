"""A user's program in another form, which a method fits in its place.

The form has the same posterior: sites are summed out, or sampled on another scale. Its draws are
turned back into the user's sites, so nothing after the method needs to know of it.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, Self

import torch
from pyro import poutine
from torch import Tensor

from pyrouq.core import handlers
from pyrouq.core.isolation import cached_property, validation
from pyrouq.core.points import Points
from pyrouq.core.vectorize import map_draws
from pyrouq.data.batch import Batch
from pyrouq.protocols import BoundModel, Component, Draw, Site
from pyrouq.protocols.abilities import UserProgram
from pyrouq.protocols.kind import ModelKind


@dataclass(frozen=True, eq=False)
class Reformulated(BoundModel, UserProgram):
    """A subclass writes `run` and `recover`. The rest is as for the `inner` model.

    Attributes
    ----------
    hidden
        The inner model's latent sites that a method does not see.
    """

    inner: Any
    hidden: tuple[str, ...]

    @classmethod
    def around(cls, inner: BoundModel, hidden: tuple[str, ...] = (), **more: Any) -> Self:
        shared = {field.name: getattr(inner, field.name) for field in fields(BoundModel)}
        return cls(**shared, inner=inner, hidden=hidden, **more)

    @abstractmethod
    def run(self, program: Callable[[], Any], weights: Tensor | None) -> None:
        """Run the inner program in this form."""

    @abstractmethod
    def recover(self, draw: Draw, most_probable: bool) -> dict[str, Tensor]:
        """The inner model's values that one draw lacks, or has on another scale."""

    def start_from(self, values: Draw) -> dict[str, Tensor]:
        """Values of some of the inner model's sites, as values of this form's."""
        return {name: value for name, value in values.items() if name not in self.hidden}

    def program(self, batch: Batch) -> None:
        self.run(lambda: self.inner.program(batch), batch.weights)

    def guide_model(self) -> Callable[..., Any]:
        inner = self.inner.guide_model()
        return lambda *args: self.run(lambda: inner(*args), None)

    def guide_arguments(self, batch: Batch) -> tuple[Any, ...]:
        return self.inner.guide_arguments(batch)

    @cached_property
    def sites(self) -> dict[str, Site]:
        return {name: site for name, site in self.inner.sites.items() if name not in self.hidden}

    @cached_property
    def points(self) -> Points:
        return self.inner.points

    def forward(self, batch: Batch) -> Tensor:
        return self.inner.forward(batch)

    def component(self, outputs: Tensor, batch: Batch) -> Component:
        return self.inner.component(outputs, batch)

    def encode(self, x: Any, y: Any = None, **per_row: Any) -> Batch:
        return self.inner.encode(x, y, **per_row)

    def is_row_term(self, site: handlers.Message) -> bool:
        return self.inner.is_row_term(site)

    @property
    def prior_terms(self) -> tuple[str, ...]:
        return tuple(name for name in self.inner.prior_terms if name in self.example_trace.nodes)

    @property
    def kind(self) -> ModelKind:
        return self.inner.kind

    @property
    def target_site(self) -> str | None:
        return self.inner.target_site

    @property
    def observed(self) -> Tensor | None:
        return self.inner.observed

    @property
    def beyond_outputs(self) -> str | None:
        return self.inner.beyond_outputs

    @property
    def predicts_rows_apart(self) -> bool:
        return self.inner.predicts_rows_apart

    @property
    def independent_rows(self) -> bool:
        return self.predicts_rows_apart and not any(site.per_row for site in self.sites.values())


def recovered(
    model: BoundModel, draws: Draw, points: Draw, most_probable: bool = False
) -> dict[str, Tensor]:
    """``(draw, ...)`` values of any form's sites, as those of the user's own."""
    if not isinstance(model, Reformulated):
        return dict(draws)
    with poutine.block(), validation(False), torch.no_grad():
        found = map_draws(lambda draw: model.recover({**points, **draw}, most_probable), draws)
    return recovered(model.inner, {**draws, **found}, points, most_probable)


def starting_values(model: BoundModel, values: Draw) -> dict[str, Tensor]:
    """Values of the user's sites, as those of any form's."""
    if not isinstance(model, Reformulated):
        return dict(values)
    return model.start_from(starting_values(model.inner, values))
