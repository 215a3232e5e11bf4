"""A plain Pyro function as a bound model."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import pyro
import torch
from pyro import poutine
from torch import Tensor

from pyrouq.compiler.density import row_log_prob
from pyrouq.core import handlers
from pyrouq.core.isolation import cached_property, default_dtype, isolated, validation
from pyrouq.core.vectorize import map_draws
from pyrouq.data.batch import Batch
from pyrouq.data.tensors import parts_of
from pyrouq.errors import InputError, UnsupportedError, warn
from pyrouq.program.account import Account
from pyrouq.program.arguments import Arguments
from pyrouq.program.family import Family, OneByOne
from pyrouq.program.structure import find_structure
from pyrouq.protocols import ROW, BoundModel, Component, Draw, FromDistribution, Outputs, Site
from pyrouq.protocols.abilities import UserProgram, group_levels
from pyrouq.protocols.kind import NET, STATISTICAL, ModelKind


class _Reached(Exception):
    """Carries the target's distribution out of the model, whose remainder is not needed."""


class _StopAt(handlers.Messenger):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def _pyro_sample(self, msg: handlers.Message) -> None:
        if msg["name"] == self.name:
            raise _Reached(msg["fn"])


class _CoinsAsFloats(handlers.Messenger):
    """Integers and bools reach the model as they are, and torch's Bernoulli takes only floats."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def _pyro_sample(self, msg: handlers.Message) -> None:
        coin = isinstance(handlers.unwrapped(msg["fn"]), torch.distributions.Bernoulli)
        if coin and isinstance(msg["value"], Tensor) and not msg["value"].is_floating_point():
            msg["value"] = msg["value"].to(self.dtype)


@dataclass(frozen=True, eq=False)
class BoundProgram(BoundModel, UserProgram, stored_as="handwritten.Handwritten"):
    """The user's function, with its data in the user's units."""

    arguments: Arguments
    structure: Account

    @cached_property
    def account(self) -> Account:
        """The role of each site. A file from before sites had roles is read again."""
        if self.structure.sites is not None:
            return self.structure
        found = replace(self, structure=Account(sites={})).read(self.structure.target)
        return replace(found, is_net=self.structure.is_net)

    def read(self, target: str | None) -> Account:
        """Run the program on its training rows, to find the role of each site."""
        x, y = (*self.arguments.unpack(self.batch), None, None)[:2]
        data = {k: v for k, v in (parts_of(x, "x") | parts_of(y, "y")).items() if v is not None}
        with poutine.block(), isolated(0, self.dtype), validation(False), torch.no_grad():
            return find_structure(
                lambda latents, rows: self.trace(latents, {}, rows),
                self.batch,
                self.index,
                target,
                data,
                self.arguments.per_row,
                tuple(group_levels(self)),
            )

    def program(self, batch: Batch) -> None:
        self._call(*self.arguments.unpack(batch))

    def _call(self, *args: Any, sizes: dict[str, int] | None = None) -> Any:
        with handlers.without_subsampling(sizes), _CoinsAsFloats(self.dtype):
            return self.source(*args)

    def guide_model(self) -> Callable[..., Any]:
        return self._call

    def guide_arguments(self, batch: Batch) -> tuple[Any, ...]:
        return self.arguments.unpack(batch)

    def encode(self, x: Any, y: Any = None, **per_row: Any) -> Batch:
        if refused := per_row.keys() - {"weights"}:
            raise InputError(
                f"{min(refused)}= is for packaged models. Give a hand-written model such values "
                "as part of x, in a dict, and use them in its likelihood."
            )
        if x is not None and self.arguments.arity == 0:
            raise InputError("This model was fitted with no arguments: call fit.predict().")
        return self.arguments.batch(self.schema.conform(x), y, self.dtype, **per_row)

    @property
    def target_site(self) -> str | None:
        return self.structure.target

    @property
    def independent_rows(self) -> bool:
        return self.structure.rows_apart and not self.structure.row_latents

    @property
    def predicts_rows_apart(self) -> bool:
        return self.structure.rows_apart

    @property
    def kind(self) -> ModelKind:
        return NET if self.structure.is_net else STATISTICAL

    @property
    def beyond_outputs(self) -> str | None:
        structure, site = self.structure, self.example_trace.nodes.get(self.target_site)
        if others := [name for name in structure.row_terms if name != self.target_site]:
            return f"{others[0]!r} has a term for each row too"
        if structure.row_latents:
            return f"{structure.row_latents[0]!r} has a latent value for each row"
        if site is not None and handlers.is_scaled_or_masked(site):
            return f"{self.target_site!r} is scaled or masked, which weights= can do instead"
        return None

    def is_row_term(self, site: handlers.Message) -> bool:
        return site["name"] in self.structure.row_terms

    @cached_property
    def sites(self) -> dict[str, Site]:
        latents = filter(handlers.is_latent, self.example_trace.nodes.values())
        return {s["name"]: Site.of(s, s["name"] in self.structure.row_latents) for s in latents}

    def pinned(self, draw: Draw) -> handlers.Choose:
        """Without y, the other observed sites are drawn afresh too."""
        return handlers.pinned(draw, self.structure.row_latents + self.structure.observed)

    @cached_property
    def observed(self) -> Tensor | None:
        if self.target_site not in self.structure.row_terms:
            return None
        with poutine.block(), isolated(0, self.dtype), validation(False), torch.no_grad():
            trace = self.trace(self.pinned(self.central_draw), {}, self.batch)
        value = trace.nodes[self.target_site]["value"]
        value = value.reshape(len(value), -1).squeeze(-1)
        return value.long() if self.target.classes else value.double()

    def constant_data(self) -> dict[str, tuple[Tensor, bool]]:
        x = (*self.arguments.unpack(self.batch), None)[0]
        parts = parts_of(x, "x").items()
        return {k: (t, k in self.arguments.per_row) for k, t in parts if isinstance(t, Tensor)}

    def forward(self, batch: Batch) -> Tensor:
        if self._family is None:
            raise UnsupportedError(
                f"The distribution of {self.target_site!r} cannot be rebuilt from its parameters, "
                "which this method needs. Use method='nuts', 'mclmc' or 'svi'."
            )
        return self._family.pack(self._target_distribution(batch), self._rows(batch))

    def component(self, outputs: Tensor, batch: Batch) -> Component:
        assert self._family is not None
        return FromDistribution(self._family.unpack(outputs))

    def predictive(self, outputs: Outputs, draws: Draw, batch: Batch, rows: int = 0) -> Component:
        if self._family is None:
            component = self._one_by_one(draws, batch)
        else:
            component = super().predictive(outputs, draws, batch, rows)
        if fresh := [name for name in self.structure.row_latents if name not in draws]:
            component.caveat = (
                f"each new row draws its own {fresh[0]!r}, which counts as epistemic although more "
                "rows would not reduce it."
            )
        return component

    def _one_by_one(self, draws: Draw, batch: Batch) -> Component:
        distributions = []
        for i in range(len(next(iter(draws.values())))):
            draw = {name: value[i] for name, value in draws.items()}
            with validation(False), self.points.using(draw), self.pinned(draw):
                fn = self._target_distribution(batch)
                distributions.append(_by_row(fn, self._rows(batch), len(self.target.names)))
        return OneByOne(distributions)

    def log_likelihood(self, outputs: Outputs, draws: Draw, batch: Batch) -> Tensor:
        terms = self.structure.row_terms
        if not terms:
            raise UnsupportedError("The model's likelihood is not one term for each row.")
        if outputs != self.outputs and terms == (self.target_site,):
            observed = replace(self, batch=batch).observed
            assert observed is not None
            return self.predictive(outputs, draws, batch).log_prob(observed)

        def one(draw: Draw) -> Tensor:
            nodes = self.trace(self.pinned(draw), draw, batch).nodes
            return sum(row_log_prob(nodes[name]).double() for name in terms)  # type: ignore[return-value]

        return map_draws(one, draws)

    def call_with(self, outputs: Outputs | None, points: Draw, x: Any, y: Any) -> Any:
        batch = self.encode(x, y)
        with default_dtype(self.dtype), self.holding(points):
            if outputs is None:
                return self._call(*self.arguments.unpack(batch))
            with poutine.trace() as seen:
                self._target_distribution(batch)
            draw = {name: seen.trace.nodes[name]["value"] for name in self.sites}
            fn = self.component(outputs(draw, batch), batch).distribution()
        with pyro.plate(ROW, self._rows(batch)):
            return pyro.sample(self.target_site, fn, obs=batch.y)

    def check_prediction(self) -> None:
        structure = self.structure
        if structure.target is None:
            raise InputError(
                f"There is no single observed site to predict, among {list(structure.observed)}. "
                "Name one with uq.fit(..., target=...)."
            )
        if self.observed is None:
            raise UnsupportedError(
                f"The site {structure.target!r} is one joint distribution, and not one for each "
                "row, so it has no prediction for a row. For a Gaussian process use uq.GP."
            )
        y = self.batch.y
        if y is not None and not torch.equal(
            y.flatten().double(), self.observed.flatten().double()
        ):
            warn(
                f"The site {structure.target!r} observes something other than y itself, and "
                "predictions are of that. Transform y before the fit, and score in the same units."
            )
        if structure.row_latents and not structure.rows_apart:
            warn(
                f"The sites {list(structure.row_latents)} link the rows, and new rows draw them "
                "from their prior, which ignores what nearby training rows have shown."
            )

    def _rows(self, batch: Batch) -> int:
        return batch.n_rows or len(self.index)

    def _target_distribution(self, batch: Batch) -> Any:
        assert self.target_site is not None
        try:
            with _StopAt(self.target_site):
                self.program(batch)
        except _Reached as reached:
            return reached.args[0]
        raise InputError(
            f"The model did not sample {self.target_site!r}. It must, also when y is None."
        )

    @cached_property
    def _family(self) -> Family | None:
        """None where rebuilding does not give the same density back."""
        site = self.example_trace.nodes[self.target_site]
        value = site["value"]
        try:
            with validation(False), torch.no_grad():
                family = Family.of(site["fn"], tuple(value.shape[1:]))
                rebuilt = family.unpack(family.pack(site["fn"], len(value)))
                found = rebuilt.log_prob(value.reshape(len(value), *rebuilt.event_shape))
                bare = {**site, "fn": handlers.unwrapped(site["fn"]), "scale": 1.0, "mask": None}
                same = torch.allclose(found, row_log_prob(bare).to(found), atol=1e-4, rtol=1e-4)
        except (AttributeError, NotImplementedError, RuntimeError, TypeError, ValueError):
            return None
        return family if same and len(rebuilt.event_shape) <= 1 else None


def _by_row(fn: Any, n_rows: int, n_outputs: int) -> Any:
    """The distribution with batch shape ``(row,)``."""
    fn = handlers.unwrapped(fn)
    if n_outputs > 1 and not fn.event_shape:
        return pyro.distributions.Independent(fn.expand((n_rows, n_outputs)), 1)
    return fn.expand((n_rows,))
