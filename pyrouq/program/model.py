"""A plain Pyro function as a bound model."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import pandas as pd
import pyro
import torch
from pyro import poutine
from torch import Tensor
from torch import distributions as td

from pyrouq.compiler.density import row_log_prob
from pyrouq.core import handlers
from pyrouq.core.isolation import cached_property, default_dtype, isolated, resolve_seed, validation
from pyrouq.core.vectorize import map_draws
from pyrouq.data.batch import Batch
from pyrouq.data.frames import listing
from pyrouq.data.target import Target
from pyrouq.data.tensors import parts_of
from pyrouq.errors import InputError, UnsupportedError, warn
from pyrouq.program.account import INPUT, PRIOR_TERM, ROW_EFFECT, Account
from pyrouq.program.arguments import Arguments
from pyrouq.program.captured import Captured
from pyrouq.program.family import Family, OneByOne, stacked
from pyrouq.program.kalman import is_hmm
from pyrouq.program.members import LastRows
from pyrouq.program.missing import require_no_nan_in_density
from pyrouq.program.predictive import FOLLOWS, Predictive, for_new_rows, unknown_terms
from pyrouq.program.running import Pinned, count, data_of, with_data
from pyrouq.program.series import selection
from pyrouq.program.statistics import HELD, Statistics, statistics_of
from pyrouq.program.structure import find_structure
from pyrouq.program.terms import Cells, by_row, cell_shape, rows_first, shape_of
from pyrouq.protocols import ROW, BoundModel, Component, Draw, FromDistribution, Outputs, Site
from pyrouq.protocols.abilities import UserProgram, group_levels
from pyrouq.protocols.kind import NET, STATISTICAL, ModelKind
from pyrouq.protocols.sites import central_value


class _Reached(Exception):
    """Carries the target's site out of the model, whose remainder is not needed."""


class _StopAt(handlers.Messenger):
    def __init__(self, name: str | None) -> None:
        super().__init__()
        self.name = name

    def _pyro_sample(self, msg: handlers.Message) -> None:
        if msg["name"] == self.name:
            raise _Reached(msg)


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

    def __post_init__(self) -> None:
        if not isinstance(self.source, Captured):
            object.__setattr__(self, "source", Captured(self.source))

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
                self._tracer(),
                self.batch,
                self.index,
                target,
                data,
                self.arguments.per_row,
                tuple(group_levels(self)),
            )

    def _moved_points(self) -> dict[str, Tensor]:
        """For experiments, as a point that starts at 0 hides what it multiplies."""
        with isolated(0, self.dtype):
            points = {k: v + 0.1 * torch.randn_like(v) for k, v in self.points.initial().items()}
        return {name: value.requires_grad_() for name, value in points.items()}

    def _tracer(self) -> Callable[[handlers.Choose, Batch], Any]:
        points = self._moved_points()
        return lambda latents, rows: self.trace(latents, points, rows)

    @contextmanager
    def trial(self) -> Iterator[None]:
        """For runs that show how the program behaves, and whose values are not kept."""
        with self._quietly(), self.points.using(self._moved_points()):
            yield

    def program(self, batch: Batch) -> None:
        with batch.extras.get(HELD, nullcontext)():
            self._call(*self.arguments.unpack(batch))

    def _call(self, *args: Any, sizes: dict[str, int] | None = None) -> Any:
        with handlers.without_subsampling(sizes), _CoinsAsFloats(self.dtype):
            return self.arguments.call(self.source, *args)

    def guide_model(self) -> Callable[..., Any]:
        return lambda *args: self._call(*self.arguments.from_guide(args, self.batch))

    def guide_arguments(self, batch: Batch) -> tuple[Any, ...]:
        return self.arguments.for_guide(self.source, batch)

    def encode(self, x: Any, y: Any = None, **per_row: Any) -> Batch:
        if refused := per_row.keys() - {"weights"}:
            raise InputError(
                f"{min(refused)}= is for packaged models. Give a hand-written model such values "
                "as part of x, in a dict, and use them in its likelihood."
            )
        if x is not None and self.arguments.arity == 0:
            raise InputError("This model was fitted with no arguments: call fit.predict().")
        arguments, conformed = self.arguments, self.schema.conform(x)
        if y is None and (unseen := self._unseen(x)):
            rows = tuple(part for part in arguments.per_row if part not in unseen.values())
            arguments, conformed = (
                replace(arguments, per_row=rows),
                conformed | dict.fromkeys(unseen),
            )
        batch = arguments.batch(conformed, y, self.dtype, **per_row)
        require_no_nan_in_density(self, batch, x, y)
        return batch

    def _unseen(self, x: Any) -> dict[Any, str]:
        """The entries that a dict leaves out or has as None, which only observed sites take."""
        if not (isinstance(x, dict) and isinstance(self.batch.x, dict)) or self.arguments.tables:
            return {}
        sites = (self.account.sites or {}).values()
        only = {p for site in sites for p in site.observes} - {
            p for site in sites for p in site.uses
        }
        parts = {key: f"x[{key!r}]" for key in self.batch.x if x.get(key) is None}
        return {key: part for key, part in parts.items() if part in only}

    @property
    def prior_terms(self) -> tuple[str, ...]:
        return self.account.having(PRIOR_TERM)

    @property
    def target_site(self) -> str | None:
        return self.structure.target

    @property
    def independent_rows(self) -> bool:
        return self.structure.rows_apart and not self.structure.row_latents

    @property
    def predicts_rows_apart(self) -> bool:
        return self.account.rows_apart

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
        return {s["name"]: Site.of(s, s["name"] in self.account.row_latents) for s in latents}

    def pinned(self, draw: Draw) -> handlers.Choose:
        """Without y, the other observed sites are drawn afresh too."""
        return Pinned(self.account, draw)

    def start(self) -> dict[str, Tensor]:
        """A row effect starts near its input. From 0, it and its slope may both turn round."""
        own = self.account.having(ROW_EFFECT)
        if not (own and self.account.having(INPUT) and self.observed is not None):
            return {}
        draws = {k: v[None] for k, v in self.central_draw.items() if k not in own}
        with self._quietly(resolve_seed(None)), suppress(UnsupportedError):
            return Predictive(
                self, draws or {"_none": torch.zeros(1)}, self.batch
            ).informed_effects()
        return {}

    def predicting(self, name: str | None) -> Self:
        """The same model, with this site as its target."""
        account = replace(self.account, target=name)
        if name is None or not (account[name].has_row_terms or is_hmm(self, name)):
            return replace(self, structure=account, target=Target())
        site, axis = self.example_trace.nodes[name], account[name].axis or 0
        n = self.batch.n_rows - account[name].lag if self.batch.n_rows else shape_of(site)[axis]
        index = self.index[-n:] if len(self.index) >= n else pd.RangeIndex(n)
        return replace(self, structure=account, target=_described(site, axis), index=index)

    @cached_property
    def observed(self) -> Tensor | None:
        name = self.target_site
        if name is None or not (self.account[name].has_row_terms or is_hmm(self, name)):
            return None
        value = self._target_site["value"].expand(shape_of(self._target_site))
        value = value.movedim(self.account[name].axis or 0, 0)
        value = value.reshape(len(value), -1).squeeze(-1)
        return value.long() if self.target.classes else value.double()

    @cached_property
    def _target_site(self) -> handlers.Message:
        with self._quietly():
            return self._reach_target(self.batch, self.pinned(self.central_draw))

    @contextmanager
    def _quietly(self, seed: int = 0) -> Iterator[None]:
        with (
            poutine.block(),
            isolated(seed, self.dtype),
            validation(False),
            torch.no_grad(),
            self.points.using({}),
        ):
            yield

    @cached_property
    def needs_y(self) -> bool:
        """Whether it fails before its target when y is None, as ``obs=y[1:]`` makes it."""
        if self.arguments.arity < 2:
            return False
        shared = self.batch.shared[0], None
        batch = self.example._replace(y=None, extras={}, shared=shared)
        central, stop = handlers.Choose(central_value), _StopAt(self.target_site)
        try:
            with self._quietly(), suppress(_Reached), central, stop:
                self.program(batch)
        except Exception:  # The user's code, which runs when it is given y.
            return True
        return False

    def with_statistics(self, batch: Batch) -> Batch:
        """The rows, marked so that summaries such as ``x.mean()`` keep their training values."""
        if not self.account.has_statistics:
            return batch
        return batch.with_extras(**{HELD: partial(Statistics, self._statistics)})

    @cached_property
    def _statistics(self) -> dict[Any, Any]:
        with self._quietly():
            return statistics_of(self._tracer(), self.batch, self.account.sites or {})

    def censoring(self, batch: Batch) -> Tensor | None:
        """As the target's site declares it, for these rows."""
        name = self.target_site
        if name is None or "censored" not in self.example_trace.nodes[name]["infer"]:
            return None
        shared = for_new_rows(self.account, {k: v[None] for k, v in self.central_draw.items()})
        y = None if batch is self.batch else batch.y
        with self._quietly():
            return Predictive(
                self, shared, batch if y is None else batch._replace(y=None)
            ).censoring(y)

    def check_censoring(self) -> None:
        """Declaring it tells scores and checks. The likelihood is still the user's to write."""
        if self.observed is None or (codes := self.censoring(self.batch)) is None:
            return
        site, stock = self._target_site, ("torch.", "pyro.")
        counted = by_row(Cells.of(site).counted, self.account[site["name"]].axis or 0) > 0
        plain = type(handlers.unwrapped(site["fn"])).__module__.startswith(stock)
        if plain and codes.any() and len(self.account.observed) == 1:
            warn(
                f"The site {site['name']!r} declares censored rows, and its likelihood "
                f"{'takes them as exact' if counted[codes != 0].any() else 'leaves them out'}. "
                "Mask them there, and add the log probability of their tails with pyro.factor."
            )

    def following(self, x: Any, steps: int | None) -> Batch:
        """The rows that follow the training rows: those of `x`, or else so many `steps`."""
        if x is not None:
            batch = self.encode(x)
            if batch.n_rows and steps not in (None, batch.n_rows):
                raise InputError(f"steps={steps}, and x has {batch.n_rows} rows: give one of them.")
            steps = batch.n_rows or steps
        else:
            account, batch = self.account, self.batch
            read = {part for name in account.names for part in account[name].uses}
            read |= {part for name in account.having(INPUT) for part in account[name].observes}
            inputs = {part for part in self.arguments.per_row if part.startswith("x")}
            if needed := inputs & read - {*account.lagged}:
                raise InputError(f"The model reads {min(needed)}: give x for the rows to forecast.")
            last = Batch(batch.x, shared=(batch.shared[0], None))
            batch = last.take(torch.full((steps or 0,), -1))
        if not steps or not self.batch.n_rows:
            raise InputError(
                "A forecast needs rows to go on to: give their x, or steps=. The model must take "
                "its series as an argument, and size itself from that."
            )
        return batch.with_extras(**{FOLLOWS: steps})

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

    def outputs(self, draw: Draw, batch: Batch) -> Tensor:
        return super().outputs(draw, with_data(batch, draw))

    def component(self, outputs: Tensor, batch: Batch) -> Component:
        assert self._family is not None
        return FromDistribution(self._family.unpack(outputs))

    def predictive(self, outputs: Outputs, draws: Draw, batch: Batch, rows: int = 0) -> Component:
        def plain(draws: Draw, batch: Batch, kept: int) -> Component:
            n = self._rows(batch)
            if self._family is None:
                whole = self._without_family(draws, batch)
                return whole if kept == n else LastRows(whole, n, kept, len(self.target.names))
            last = outputs if kept == n else lambda draw, batch: outputs(draw, batch)[-kept:]
            return BoundModel.predictive(self, last, draws, batch, max(rows, n))

        return Predictive(self, draws, batch).component(plain)

    def _without_family(self, draws: Draw, batch: Batch) -> Component:
        def build(draw: Draw) -> Any:
            with validation(False), self.points.using(draw), self.pinned(draw):
                fn = self._target_distribution(with_data(batch, draw))
                return _by_row(fn, self._rows(batch), len(self.target.names))

        if (fn := stacked(build, draws)) is not None:
            return FromDistribution(fn)
        return OneByOne([build({k: v[i] for k, v in draws.items()}) for i in range(count(draws))])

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
        batch = self.with_statistics(self.encode(x, y))
        with default_dtype(self.dtype), self.holding(points):
            if outputs is None:
                with batch.extras.get(HELD, nullcontext)():
                    return self._call(*self.arguments.unpack(batch))
            with poutine.trace() as seen:
                self._target_distribution(batch)
            draw = {name: seen.trace.nodes[name]["value"] for name in self.sites}
            fn = self.component(outputs(draw, batch), batch).distribution()
        with pyro.plate(ROW, self._rows(batch)):
            return pyro.sample(self.target_site, fn, obs=batch.y)

    def check_prediction(self) -> None:
        account, name = self.account, self.target_site
        if name is None:
            raise InputError(
                f"There is no single observed site to predict, among {listing(account.observed)}. "
                "Name one with target=, or observe the rows of a loop together, as one site."
            )
        if self.observed is None:
            raise UnsupportedError(
                f"The site {name!r} is one joint distribution, and not one for each row, so it has "
                "no prediction for a row. For a Gaussian process use uq.GP."
                if account[name].joint
                else f"The site {name!r} does not have a value for each row, so it has no "
                "prediction for a row. Observe all rows in it, and mask those that do not count."
            )
        if self._observes_other_rows:
            raise UnsupportedError(
                f"The site {name!r} observes the rows of y in another order, or without the last, "
                "so its values are not those of the rows that would be predicted. Sort or select "
                "the rows before the fit, or mask those that do not count."
            )
        if self._observes_a_transform and is_hmm(self, name):
            raise UnsupportedError(
                f"The GaussianHMM {name!r} observes something other than y itself, so it has no "
                "prediction of y. Observe y, and put any regression in its observation_dist."
            )
        if self._observes_a_transform:
            warn(
                f"The site {name!r} observes something other than y itself, and predictions are "
                "of that. Transform y before the fit, and score in the same units."
            )
        if terms := unknown_terms(self):
            warn(
                f"The likelihood of {name!r} includes the factor {terms[0]!r}, which log scores "
                "heed. Means, intervals, samples and checks are of the site's own distribution, "
                "without it. If it is censoring, declare that: infer={'censored': c} on the site."
            )

    @property
    def _observes_a_transform(self) -> bool:
        assert self.target_site is not None
        of_y = any(part.startswith("y") for part in self.account[self.target_site].observes)
        return of_y and self._selection is None

    @property
    def _observes_other_rows(self) -> bool:
        if self._selection is None:
            return False
        assert self.target_site is not None
        part, places = data_of(self.example)[self._selection[0]], self._selection[1]
        rows = places.movedim(self.account[self.target_site].axis or 0, 0) // part[0].numel()
        last = torch.arange(len(part) - len(rows), len(part))
        return bool((rows.reshape(len(rows), -1) != last[:, None]).any())

    @cached_property
    def _selection(self) -> tuple[str, Tensor] | None:
        """Away from the central values, at which ``y - b * x`` and ``y / s`` are y."""
        assert self.target_site is not None
        with self._quietly():
            anywhere = handlers.Choose(lambda site: central_value(site, jitter=1.0))
            points = {k: v * (1 + 1e-2) + 1e-2 for k, v in self.points.initial().items()}
            nodes = self.trace(anywhere, points, self.example).nodes
            draw = points | {name: nodes[name]["value"] for name in self.sites}
            return selection(self, draw, self.example, self.target_site)

    def _rows(self, batch: Batch) -> int:
        lag = self.account[self.target_site].lag if self.target_site else 0
        return batch.n_rows - lag if batch.n_rows else len(self.index)

    def _target_distribution(self, batch: Batch) -> Any:
        """With the rows as its first axis."""
        assert self.target_site is not None
        fn, axis = self._reach_target(batch)["fn"], self.account[self.target_site].axis or 0
        shape = list(cell_shape(self.example_trace.nodes[self.target_site]))
        shape[axis : axis + 1] = [self._rows(batch)]
        return rows_first(fn, tuple(shape), axis)

    def _reach_target(self, batch: Batch, latents: Any = None) -> handlers.Message:
        assert self.target_site is not None
        try:
            with latents or nullcontext(), _StopAt(self.target_site):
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
        axis = self.account[site["name"]].axis or 0
        value = site["value"].movedim(axis, 0)
        try:
            with validation(False), torch.no_grad():
                site = site | {"fn": rows_first(site["fn"], cell_shape(site), axis), "value": value}
                family = Family.of(site["fn"], tuple(value.shape[1:]))
                rebuilt = family.unpack(family.pack(site["fn"], len(value)))
                found = rebuilt.log_prob(value.reshape(len(value), *rebuilt.event_shape))
                bare = {**site, "fn": handlers.unwrapped(site["fn"]), "scale": 1.0, "mask": None}
                same = torch.allclose(
                    found, row_log_prob(bare).to(found), 1e-4, 1e-4, equal_nan=True
                )
        except (AttributeError, NotImplementedError, RuntimeError, TypeError, ValueError):
            return None
        return family if same and len(rebuilt.event_shape) <= 1 else None


def _described(site: handlers.Message, axis: int) -> Target:
    name, fn, shape = site["name"], handlers.unwrapped(site["fn"]), shape_of(site)
    width = math.prod(shape) // shape[axis]
    if width > 1:
        zeros = (0.0,) * width
        return Target(tuple(f"{name}{i}" for i in range(width)), None, zeros, (1.0,) * width, zeros)
    if isinstance(fn, td.Bernoulli | td.Categorical):
        return Target(
            (name,), tuple(range(2 if isinstance(fn, td.Bernoulli) else fn.logits.shape[-1]))
        )
    return Target((name,))


def _by_row(fn: Any, n_rows: int, n_outputs: int) -> Any:
    """The distribution with batch shape ``(row,)``."""
    fn = handlers.unwrapped(fn)
    if n_outputs > 1 and not fn.event_shape:
        return pyro.distributions.Independent(fn.expand((n_rows, n_outputs)), 1)
    return fn.expand((n_rows,))
