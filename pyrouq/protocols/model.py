"""A `Model` holds settings. Bound to data it is a `BoundModel`, which is all that methods see."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
import pyro
import torch
from pyro import poutine
from torch import Tensor
from torch.distributions import Bernoulli

from pyrouq.core import handlers
from pyrouq.core.isolation import cached_property, default_dtype, isolated, validation
from pyrouq.core.storable import Storable
from pyrouq.core.vectorize import draws_at_once, largest_tensor, map_draws
from pyrouq.data.batch import Batch
from pyrouq.data.schema import Schema
from pyrouq.data.stream import Stream
from pyrouq.data.target import Target
from pyrouq.data.tensors import parts_of
from pyrouq.errors import InputError
from pyrouq.protocols.component import Component, censored_log_prob, in_units
from pyrouq.protocols.kind import STATISTICAL, ModelKind
from pyrouq.protocols.sites import ROW, Draw, TracedProgram

Outputs = Callable[[Draw, Batch], Tensor]
"""`BoundModel.outputs`, or a method's wrapping of it."""

BELIEFS = "beliefs"
"""The name of the factor by which a packaged model's beliefs multiply its prior."""


class Model(ABC, Storable):
    """Settings for a model. It is also a Pyro callable, which binds on its first call with `y`."""

    @abstractmethod
    def bind(self, x: Any, y: Any, **per_row: Any) -> "BoundModel":
        """A new bound model for these data. `per_row` may hold weights, y_sd and offset."""

    def __call__(self, x: Any, y: Any = None) -> Tensor:
        if "_bound" not in vars(self):
            if y is None:
                raise InputError(
                    f"{type(self).__name__} sizes itself from its data: call it once with y, or "
                    "call model.bind(x, y) and use the result."
                )
            with isolated(0), poutine.block():
                vars(self)["_bound"] = self.bind(x, y)
        return vars(self)["_bound"](x, y)


@dataclass(frozen=True, eq=False)
class BoundModel(TracedProgram, Storable):
    """A model sized and scaled for its training data.

    A subclass writes `forward`, `component` and `encode`. The rest suits a statistical model with
    independent rows, and may be overridden; what only some models can do is in `abilities`. It is
    saved as its fields, and the user's own code may be in `source` only.

    Attributes
    ----------
    source
        What the user passed to `fit`.
    batch, index
        The encoded training rows, and their labels.
    target
        The scale or the classes of what is predicted.
    dtype
        The precision that the program runs in.
    schema
        The training columns, by which new rows are read.
    stream
        While a fit to streamed or sharded rows runs, those rows. `batch` is then a sample of them.
    """

    source: Any
    batch: Batch
    index: pd.Index
    target: Target
    dtype: torch.dtype
    schema: Schema = field(default_factory=Schema, kw_only=True)
    stream: Stream | None = field(default=None, kw_only=True)

    # What a new model writes.

    @abstractmethod
    def forward(self, batch: Batch) -> Tensor:
        """The Pyro program up to the likelihood: samples latent sites, returns ``(row, k)``.

        These outputs are unconstrained, and fix the distribution of y, so any real values are
        valid. That is what lets Laplace linearise them.
        """

    @abstractmethod
    def component(self, outputs: Tensor, batch: Batch) -> Component:
        """The distribution of y, on the model's scale, from outputs ``(..., row, k)``."""

    @abstractmethod
    def encode(self, x: Any, y: Any = None, **per_row: Any) -> Batch:
        """Check rows in the user's form, and encode them as the training rows were."""

    # What it may override.

    def for_training(self, batch: Batch) -> Batch:
        """Encoded rows, with whatever else `program` needs of the rows that it is fitted to."""
        return batch

    def program(self, batch: Batch) -> None:
        """The whole Pyro program, on the model's scale: the one statement of what is fitted."""
        outputs = self.forward(batch)
        with pyro.plate(ROW, batch.n_rows):
            self.observe(outputs, batch)

    def observe(self, outputs: Tensor, batch: Batch) -> None:
        """The observed sites and factors of each row."""
        pyro.sample(self.target_site, self.component(outputs, batch).distribution(), obs=batch.y)

    @property
    def kind(self) -> ModelKind:
        """What supplies the methods' defaults, and says how a fit is diagnosed."""
        return STATISTICAL

    @property
    def target_site(self) -> str | None:
        """The observed site to predict."""
        return "y"

    @property
    def independent_rows(self) -> bool:
        """Whether the log density is a prior plus one term a row, so rows can be taken apart."""
        return True

    @property
    def predicts_rows_apart(self) -> bool:
        """Whether a new row's prediction is free of the other new rows, so chunks can be used."""
        return self.independent_rows

    @property
    def not_a_likelihood(self) -> str | None:
        """Why the row terms are a training loss and no likelihood, where that is so."""
        return None

    def is_row_term(self, site: handlers.Message) -> bool:
        """Whether an observed site has one log density for each row."""
        return any(frame.name == ROW for frame in site["cond_indep_stack"])

    def censoring(self, batch: Batch) -> Tensor | None:
        """``(row,)``: 0 where y is exact, 1 where the truth is above it, −1 where it is below."""
        return batch.censored

    @property
    def prior_terms(self) -> tuple[str, ...]:
        """The factors that are part of the prior."""
        return (BELIEFS,) if BELIEFS in self.example_trace.nodes else ()

    def without_prior_residuals(self) -> "BoundModel":
        """A model whose prior's Hessian is the Gauss-Newton curvature of this one's."""
        return self

    @property
    def uninformed(self) -> tuple[str, ...]:
        """The latent sites that only new rows read."""
        return ()

    def start(self) -> dict[str, Tensor]:
        """Random starting values for latent sites, where the model knows good ones."""
        return {}

    def check_prediction(self) -> None:
        """Refuse, or warn, where predictions for new rows would not be what the user expects."""
        return None

    # What is exported.

    @property
    def name(self) -> str:
        """Of the user's function, or of the built-in model's class."""
        return getattr(self.source, "__name__", type(self.source).__name__)

    @property
    def observed(self) -> Tensor | None:
        """The target site's training values, in the user's units or as class codes."""
        return None if self.batch.y is None else self.target.decode(self.batch.y)

    def constant_data(self) -> dict[str, tuple[Tensor, bool]]:
        """The inputs by name, each with whether its first axis is the rows."""
        parts = parts_of(self.batch.x, "x").items()
        n = self.batch.n_rows
        return {k: (t, t.shape[:1] == (n,)) for k, t in parts if isinstance(t, Tensor)}

    # Running it under given draws.

    def outputs(self, draw: Draw, batch: Batch) -> Tensor:
        """``(row, k)`` under one draw. It is differentiable, and hidden from outer handlers."""
        with poutine.block(), self.points.using(draw), self.pinned(draw):
            return self.forward(batch)

    def log_likelihood(self, outputs: Outputs, draws: Draw, batch: Batch) -> Tensor:
        """``(draw, row)``, unweighted and in the target's units, for LOO on the training rows."""
        assert batch.y is not None
        component, y = self.predictive(outputs, draws, batch), self.target.decode(batch.y)
        return censored_log_prob(component, y, batch.censored)

    def predictive(self, outputs: Outputs, draws: Draw, batch: Batch, rows: int = 0) -> Component:
        """The components of many draws, in float64 and in the target's units.

        Callers that work in chunks give the chunk size as `rows`. Draws are then grouped the same
        way for every chunk, and so get the same random numbers.
        """
        values = outputs.stacked(draws, batch) if isinstance(outputs, StackedOutputs) else None
        if values is None:
            at_once = draws_at_once(self._floats_per_row * (rows or batch.n_rows))
            values = map_draws(lambda draw: outputs(draw, batch), draws, at_once)
        # Each output lies together in memory, or a head's formulas would not be vectorised.
        by_output = values.movedim(-1, 0).to(torch.float64, memory_format=torch.contiguous_format)
        with validation(False):
            return in_units(self.component(by_output.movedim(0, -1), batch), self.target)

    def __call__(self, x: Any = None, y: Any = None) -> Tensor:
        """The model as a Pyro callable on data in the user's form and units."""
        return self.call_with(None, {}, x, y)

    def call_with(self, outputs: Outputs | None, points: Draw, x: Any, y: Any) -> Tensor:
        """As a call, but with fitted point values, and `outputs` in place of `forward`'s."""
        batch, shapes = self.encode(x), {name: site.shape for name, site in self.sites.items()}
        with default_dtype(self.dtype), poutine.trace() as seen:
            with self.holding(points), handlers.Unpadded(shapes):
                values = self.forward(batch)
            if outputs is not None:
                draw = {n: seen.trace.nodes[n]["value"] for n in self.sites if n in seen.trace}
                values = outputs({**points, **draw}, batch)
        fn = in_units(self.component(values.double(), batch), self.target).distribution()
        observed = None if y is None else self.target.read(y)
        if observed is not None and isinstance(handlers.unwrapped(fn), Bernoulli):
            observed = observed.double()
        with pyro.plate(ROW, batch.n_rows):
            return pyro.sample(self.target_site, fn, obs=observed)

    @cached_property
    def _floats_per_row(self) -> float:
        draw = self.central_draw
        with isolated(0, self.dtype), torch.no_grad():
            size = largest_tensor(lambda: self.outputs(draw, self.example), draw)
        return size / max(self.example.n_rows, 1)


class StackedOutputs(ABC):
    """`Outputs` that may have a faster way through many draws than `vmap`."""

    @abstractmethod
    def __call__(self, draw: Draw, batch: Batch) -> Tensor:
        """``(row, k)``."""

    @abstractmethod
    def stacked(self, draws: Draw, batch: Batch) -> Tensor | None:
        """``(draw, row, k)``, or None to leave it to `vmap`."""
