"""Bound model: a Pyro program together with its data, as every method sees it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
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
from pyrouq.core.points import Points
from pyrouq.core.storable import Storable
from pyrouq.core.vectorize import draws_at_once, largest_tensor, map_draws
from pyrouq.data.batch import Batch
from pyrouq.data.stream import Stream
from pyrouq.data.target import Target
from pyrouq.data.tensors import parts_of
from pyrouq.errors import InputError
from pyrouq.protocols.component import Component, in_units
from pyrouq.protocols.layers import DropoutLayer, Layer
from pyrouq.protocols.sites import ROW, Draw, Site, central_value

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


class Declarations:
    """The defaults suit a statistical model with one mode and independent rows."""

    # Its sites and rows.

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
    def identifiable(self) -> bool:
        """False for nets: their sites have many equal modes, and only their outputs converge."""
        return True

    @property
    def not_a_likelihood(self) -> str | None:
        """Why the row terms are a training loss and no likelihood, where that is so."""
        return None

    @property
    def beyond_outputs(self) -> str | None:
        """Why `outputs`, `component` and the weights do not give the whole likelihood, if so."""
        return None

    def is_row_term(self, site: handlers.Message) -> bool:
        """Whether an observed site has one log density for each row."""
        return any(frame.name == ROW for frame in site["cond_indep_stack"])

    # For methods.

    def start(self) -> dict[str, Tensor]:
        """Random starting values for latent sites, where the model knows good ones."""
        return {}

    def guide(self) -> Callable[[Batch], Any] | None:
        """A new guide for `program`, where the model has one that beats the general ones."""
        return None

    def preferred_method(self) -> str | None:
        """The name of the method that ``method="auto"`` should take, if not the general rule's."""
        return None

    def svi_defaults(self) -> dict[str, Any]:
        """Values for the settings of SVI that the user left open."""
        return {}

    @property
    def doubts_at_mode(self) -> list[str]:
        """What is wrong with a fit that stops at a mode, each with what to try."""
        return []

    @property
    def multiplications(self) -> int:
        """Those in one row's outputs, where there are more of them than unknowns."""
        return 0

    def layers(self) -> tuple[Layer, ...]:
        """A net's linear and convolutional layers, for methods that use their structure."""
        return ()

    def dropouts(self) -> tuple[DropoutLayer, ...]:
        """A net's own dropout layers."""
        return ()

    @property
    def pretrained(self) -> bool:
        """Whether `start` is already the mode, and must not be trained further."""
        return False

    # For prediction and export.

    def rows_at_once(self, n_draws: int) -> int | None:
        """The rows to predict in one chunk, where each chunk has a large cost of its own."""
        return None

    def check_prediction(self) -> None:
        """Refuse, or warn, where predictions for new rows would not be what the user expects."""
        return None

    def left_out(self, draws: Draw) -> Component | None:
        """Each training row's distribution given the others, where the rows are coupled."""
        return None

    def jointly(self, batch: Batch) -> Batch | None:
        """Where a draw leaves variance of its own, the rows marked to get one whole function."""
        return None

    def own_correlation(self, draw: Draw, batch: Batch) -> Callable[[int], Tensor] | None:
        """For the variance that one draw leaves: from a row to its correlation with each row."""
        return None

    @property
    def exports_function(self) -> bool:
        """Whether ArviZ gets ``f_mean``, each draw's mean at the training rows."""
        return True

    def coords(self) -> dict[str, Any]:
        """Labels for plates."""
        return {}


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
class BoundModel(Declarations, ABC, Storable):
    """A model sized and scaled for its training data.

    A subclass writes `forward`, `component` and `encode`, and changes any of the `Declarations`
    that do not hold for it. It is saved as its fields, and the user's own code may be in `source`
    only.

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
    stream
        While a fit to streamed or sharded rows runs, those rows. `batch` is then a sample of them.
    """

    source: Any
    batch: Batch
    index: pd.Index
    target: Target
    dtype: torch.dtype
    stream: Stream | None = field(default=None, kw_only=True)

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

    def program(self, batch: Batch) -> None:
        """The whole Pyro program, on the model's scale: the one statement of what is fitted."""
        outputs = self.forward(batch)
        with pyro.plate(ROW, batch.n_rows):
            self.observe(outputs, batch)

    def observe(self, outputs: Tensor, batch: Batch) -> None:
        """The observed sites and factors of each row."""
        pyro.sample(self.target_site, self.component(outputs, batch).distribution(), obs=batch.y)

    def guide_model(self) -> Callable[..., Any]:
        """The program that a user's guide is written against."""
        return self.program

    def guide_arguments(self, batch: Batch) -> tuple[Any, ...]:
        """What `guide_model` and its guide are called with."""
        return (batch,)

    def before_data(self) -> "BoundModel":
        """The model whose `outputs` have not seen y. An exact GP's are conditioned on it."""
        return self

    # What is exported.

    @property
    def name(self) -> str:
        """Of the user's function, or of the packaged model's class."""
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

    # Derived from the program.

    @cached_property
    def points(self) -> Points:
        """The point sites."""
        with poutine.block(), isolated(0, self.dtype), validation(False):
            return Points(handlers.Choose(central_value)(lambda: self.program(self.example)))

    @cached_property
    def example(self) -> Batch:
        """Enough of the training rows to show the program's structure."""
        return self.batch.take(slice(64)) if self.independent_rows else self.batch

    @cached_property
    def example_trace(self) -> Any:
        """One run on `example`, with every latent site at a central value."""
        with poutine.block(), isolated(0, self.dtype), validation(False), torch.no_grad():
            return self.trace(handlers.Choose(central_value), {}, self.example)

    @cached_property
    def sites(self) -> dict[str, Site]:
        """The latent sites, in the order that the program samples them."""
        nodes = self.example_trace.nodes.items()
        return {n: Site.of(s, self.is_row_term(s)) for n, s in nodes if handlers.is_latent(s)}

    @property
    def central_draw(self) -> Draw:
        """The latent values of `example_trace`."""
        return {name: self.example_trace.nodes[name]["value"] for name in self.sites}

    def trace(self, latents: handlers.Choose, points: Draw, batch: Batch) -> Any:
        """Run the program with its latent values from a handler, and its point values given."""
        with self.points.using(points):
            return poutine.trace(latents(self.program)).get_trace(batch)

    def pinned(self, draw: Draw) -> handlers.Choose:
        """Sets the latent sites from a draw. Per-row sites that it lacks are drawn afresh."""
        return handlers.pinned(draw, [name for name, site in self.sites.items() if site.per_row])

    def outputs(self, draw: Draw, batch: Batch) -> Tensor:
        """``(row, k)`` under one draw. It is differentiable, and hidden from outer handlers."""
        with poutine.block(), self.points.using(draw), self.pinned(draw):
            return self.forward(batch)

    def log_likelihood(self, outputs: Outputs, draws: Draw, batch: Batch) -> Tensor:
        """``(draw, row)``, unweighted and in the target's units, for LOO on the training rows."""
        assert batch.y is not None
        return self.predictive(outputs, draws, batch).log_prob(self.target.decode(batch.y))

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
        batch = self.encode(x)
        with default_dtype(self.dtype), poutine.trace() as seen:
            with self.holding(points):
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

    def holding(self, points: Draw) -> AbstractContextManager[Any]:
        """Fitted point values; with none, Pyro's own store, so that stock Pyro can train them."""
        return self.points.using(points) if points else nullcontext()

    @cached_property
    def _floats_per_row(self) -> float:
        draw = self.central_draw
        with isolated(0, self.dtype), torch.no_grad():
            size = largest_tensor(lambda: self.outputs(draw, self.example), draw)
        return size / max(self.example.n_rows, 1)
