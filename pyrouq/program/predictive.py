"""p(target at some rows | the training data, and whatever is given of those rows).

A draw fixes what all rows share. What it lacks for these rows is filled in, outermost first:
functions, then series, then each row's own effects. New rows inform their own latents, and nothing
else.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Protocol

import pyro.distributions as dist
import torch
from torch import Tensor

from pyrouq.core import handlers
from pyrouq.core.cached import cached_property
from pyrouq.core.isolation import derived_seed, isolated, validation
from pyrouq.core.torch_internals import tensors_in
from pyrouq.core.vectorize import map_draws
from pyrouq.data.batch import Batch
from pyrouq.data.target import Target
from pyrouq.errors import UnsupportedError, warn
from pyrouq.program import limits, series
from pyrouq.program.account import (
    DERIVED,
    FUNCTION,
    GROUP_EFFECT,
    INPUT,
    LIKELIHOOD_TERM,
    OUTCOME,
    ROW_EFFECT,
    STATE,
    Account,
)
from pyrouq.program.kalman import filtered, is_hmm
from pyrouq.program.members import Members, Paths, WithDensity, choose_member
from pyrouq.program.pointwise import (
    censoring,
    left_out,
    outcomes_read,
    owner_of,
    pointwise,
    target_terms,
)
from pyrouq.program.quadrature import Integral, Nodes, Sites, can_integrate
from pyrouq.program.running import (
    DATA,
    FITTED,
    LEVELS,
    UNCONSTRAINED,
    Program,
    count,
    data_of,
    first_of,
    run,
    unobserved,
)
from pyrouq.program.statements import GIVEN
from pyrouq.program.terms import Cells, by_row
from pyrouq.protocols import Component, Draw, FromDistribution

FOLLOWS, SAME_ROWS = "follows", "same_rows"
"""Among a batch's extras: how many rows follow the training rows; that these are those again."""

CHUNK = "chunk"
"""Among a batch's extras: a number of its own for each chunk of rows, whose noise is its own."""

ONE_FUNCTION = "one_function"
"""Among a batch's extras: that each draw gives one whole function, and no average over them."""

_MEMBERS, _LEAST_MEMBERS, _ENOUGH_DRAWS, _MOST_CELLS = 8192, 4, 512, 2**23

Plain = Callable[[Draw, Batch, int], Component]
"""The target's distribution at the last so many rows, under draws that lack nothing."""


class Predicting(Program, Protocol):
    @property
    def target(self) -> Target: ...
    @property
    def dtype(self) -> torch.dtype: ...
    @property
    def observed(self) -> Tensor | None: ...
    @property
    def needs_y(self) -> bool: ...
    def with_statistics(self, batch: Batch) -> Batch: ...


def for_new_rows(account: Account, draws: Draw) -> dict[str, Tensor]:
    """Without the training rows' effects, and with their states and functions marked as theirs."""
    linked, own = account.having(STATE, FUNCTION), account.having(ROW_EFFECT)
    return {FITTED * (k in linked) + k: v for k, v in draws.items() if k not in own}


def unknown_terms(model: Program) -> list[str]:
    """The likelihood terms that may change the target's distribution, in a way we cannot know."""
    account = model.account
    if "censored" in model.example_trace.nodes[account.target]["infer"]:
        return []
    return [k for k in account.having(LIKELIHOOD_TERM) if owner_of(account, k) == account.target]


@dataclass(frozen=True)
class Predictive:
    """The plan for one set of draws and rows, and its results."""

    model: Predicting
    given: Draw
    asked: Batch

    @property
    def account(self) -> Account:
        return self.model.account

    @property
    def name(self) -> str:
        assert self.account.target is not None
        return self.account.target

    # Which rows the program runs on.

    @cached_property
    def _is_hmm(self) -> bool:
        return is_hmm(self.model, self.name)

    @cached_property
    def _is_linked(self) -> bool:
        """Whether a row reads others."""
        linked = self.account.having(STATE, FUNCTION) or self.account.lagged or self._is_hmm
        return bool(linked) or self.account.order in ("series", "coupled")

    @cached_property
    def _begins(self) -> bool:
        """Whether the rows asked for begin with the training rows."""
        if FOLLOWS in self.asked.extras or not self._is_linked:
            return False
        asked, training = self.asked, self.model.batch
        unlabelled = asked.y is not None and not tensors_in(asked.x)
        same = SAME_ROWS in asked.extras or asked is training or unlabelled
        return same or series.begins_with(asked, training)

    @cached_property
    def _joins(self) -> bool:
        """Whether the training rows are put before those asked for."""
        account = self.account
        fitted = any(name.startswith(FITTED) for name in self.given)
        # The inputs say where a row lies in a function, or in a series that they index.
        anywhere = fitted and all(account[k].indexed for k in account.having(STATE))
        anywhere = anywhere and not account.lagged
        if FOLLOWS in self.asked.extras:
            return self._is_linked or account.order == "unknown"
        return self._is_linked and anywhere and not self._begins

    @property
    def _continues(self) -> bool:
        return self._begins or self._joins

    @cached_property
    def n_rows(self) -> int:
        """Those of the program's run."""
        training = self.model.batch.n_rows or self._observed_rows
        asked = self.asked.n_rows or self.asked.extras.get(FOLLOWS, training)
        return asked + training * self._joins

    @property
    def _observed_rows(self) -> int:
        return len(self.model.example_trace.nodes[self.name]["value"])

    @property
    def kept(self) -> int:
        """The rows that are predicted, which are the last."""
        if self._joins:
            return self.n_rows - self.model.batch.n_rows
        return self.n_rows - self.account[self.name].lag

    @cached_property
    def _unobserved(self) -> list[str]:
        if self._rolls:  # One with no rows, such as the series' first value, stays as it was.
            return [k for k in self.account.having(OUTCOME) if self.account[k].axis is not None]
        return self._lacking

    @cached_property
    def _lacking(self) -> list[str]:
        return unobserved(self.account, self.asked, self.model.batch)

    @property
    def _rolls(self) -> bool:
        longer = self.n_rows > self.model.batch.n_rows
        return bool(self.account.lagged) and self._continues and longer

    @cached_property
    def batch(self) -> Batch:
        model, batch = self.model, self.asked
        batch = series.joined(model.batch, batch) if self._joins else batch
        lacks_y = any(part[0] == "y" for k in self._lacking for part in self.account[k].observes)
        if lacks_y and (model.needs_y or (self.account.lagged and self._continues)):
            batch = series.with_placeholders(batch, model.batch, self.n_rows)
        return model.with_statistics(batch)

    # What is missing there.

    @cached_property
    def _absent(self) -> list[str]:
        absent = {*self.account.row_latents, *self._unobserved} - self.given.keys()
        return [name for name in self.account.sites or {} if name in absent]

    @cached_property
    def _plan(self) -> tuple[list[str], list[str]]:
        """The absent sites that the target needs, and the given ones that say something of them."""
        account, absent = self.account, {*self._absent}
        upstream = account.upstream([self.name], absent)
        given = [k for k in account.having(OUTCOME) if k in upstream - absent]
        inputs = [name for name in account.having(INPUT) if name not in absent]
        evidence = [*inputs, *given, *filter(self._is_evidence, account.observed)]
        needed = upstream & absent
        while True:
            reach = {k: account.upstream([k], absent) & absent for k in evidence}
            informing = [k for k in evidence if reach[k] & {*needed, self.name}]
            more = set().union(*(reach[k] for k in informing)) - needed
            if not more:
                return [name for name in self._absent if name in needed], informing
            needed |= more

    def _is_evidence(self, name: str) -> bool:
        """A term on a row's latents that is not about the target, as a truncation would be."""
        account, site = self.account, self.account[name]
        if site.role != LIKELIHOOD_TERM or not site.has_row_terms:
            return False
        parents = {*account[self.name].reads}
        return not (outcomes_read(account, name) or (len(parents) > 1 and parents <= {*site.reads}))

    @cached_property
    def _layers(self) -> tuple[list[str], list[str], list[str]]:
        """The functions, the other sites that are simulated, and those that are integrated."""
        account, (needed, evidence) = self.account, self._plan
        if self._continues and self.n_rows == self.model.batch.n_rows:
            needed = [name for name in needed if FITTED + name not in self.given]
        functions = [name for name in needed if account[name].role == FUNCTION]
        rest = [name for name in needed if name not in functions]
        if self._rolls:
            rest = [name for name in self._absent if name not in functions]
        informed = account.upstream(evidence, self._absent) & {*needed}
        own = [k for k in rest if account[k].role != STATE and not account[k].carried]
        alone = own == rest and not self._rolls and can_integrate(self.model, own)
        after = [k for k in own if k in informed or account.upstream([k], own) & informed]
        integrated = rest if alone else after
        simulated = [name for name in rest if name not in integrated]
        feeds = account.upstream(functions + simulated, self._absent) & {*integrated}
        local = informed <= {*own} and not feeds and not (informed and self._rolls)
        local = local and all(account[name].has_row_terms for name in evidence)
        if informed and not (local and can_integrate(self.model, integrated)):
            raise UnsupportedError(
                f"New rows would have to draw {sorted(informed)} given {evidence}, which can be "
                "done only for continuous or finite sites that one row alone reads. Predict the "
                "training rows with fit.predict(), or fit again with the new rows' y masked."
            )
        if self.name in integrated and not self.model.target.classes:
            raise UnsupportedError(
                f"The input {evidence[0]!r} depends on the target {self.name!r}, which can be "
                "turned round only for classes. Model the target given its inputs."
            )
        return functions, simulated, integrated

    @property
    def draws_afresh(self) -> bool:
        return any(self._layers)

    def check(self) -> None:
        """Refuse, or warn, where these rows cannot be given what the user expects."""
        account, order, draw = self.account, self.account.order, first_of(self._shared)
        longer = self.n_rows > self.model.batch.n_rows
        if self._continues and longer and order == "coupled":
            raise UnsupportedError(
                "This model's rows read later rows too, so adding rows changes what was fitted for "
                "the training rows. Let a row read only earlier ones, as a cumulative sum or a "
                "Cholesky factor does, or fit again with the new rows' y masked."
            )
        placeholders = data_of(self.batch).keys() - data_of(self.asked).keys()
        needed = [self.name, *self._plan[0]]
        read = {part for name in needed for part in account[name].uses} & placeholders
        if self._continues and account.lagged:
            read = set()
        elif account.has_statistics:
            training = self.model.with_statistics(self.model.batch)
            read = {k for k in read if limits.reads_rows(self.model, draw, training, needed, k)}
        if read:
            raise UnsupportedError(
                f"The model reads {min(read)} itself, which new rows lack. For the rows that "
                "follow a series use fit.forecast; for another site's value, use what "
                "pyro.sample returns."
            )
        fitted = any(name in self.given for name in account.row_latents)
        if self._is_linked and not (self._continues or fitted):
            warn(
                "This model's rows read each other, so these rows' predictions depend on which "
                "others are asked for with them, and on nothing of the training rows but the "
                "parameters. Work such inputs out before the fit."
                if order == "coupled"
                else "These rows do not begin with the training rows, so they are taken for a new "
                "series from its start. For rows that follow the training rows, use fit.forecast."
            )
        assert self._layers
        if self.asked is self.model.batch:
            return
        if order == "unknown":
            limits.require_rows(self.model, draw, self.batch, self.n_rows)
        limits.check_new_levels(self.model, draw, self.batch, self._absent)

    # The results.

    @property
    def _shared(self) -> dict[str, Tensor]:
        """What the given draws say of these rows."""
        draws = {k: v for k, v in self.given.items() if self._continues or not k.startswith(FITTED)}
        return draws or {"_none": torch.zeros(count(self.given))}

    @cached_property
    def draws(self) -> dict[str, Tensor]:
        """The given draws, with all that their members must share."""
        model, draws = self.model, self._shared
        if self._continues:
            for name in (k for k in self._layers[1] if k in self._unobserved):
                value = model.example_trace.nodes[name]["value"]
                draws[FITTED + name] = value.expand(count(draws), *value.shape)
        return self._with_levels(draws) if self.draws_afresh else draws

    def _with_levels(self, draws: dict[str, Tensor]) -> dict[str, Tensor]:
        """A new level is drawn once for each draw, however often the model then runs."""
        groups = self.account.having(GROUP_EFFECT)

        def levels(draw: Draw) -> dict[str, Tensor]:
            sites = run(self.model, draw, self.batch, before=self.name).sites
            return {LEVELS + name: sites[name]["value"] for name in groups if name in sites}

        with isolated(torch.initial_seed()):
            return draws | map_draws(levels, draws) if groups else draws

    def _own_noise(self) -> AbstractContextManager[None]:
        return isolated(derived_seed(torch.initial_seed(), 7, self.asked.extras.get(CHUNK, 0)))

    def _simulations(self, one_each: bool) -> Iterator[tuple[dict[str, Tensor], int, bool]]:
        """After each layer: the draws, the members that it gave each, and whether it is doubt."""
        draws, (functions, simulated, integrated) = self.draws, self._layers
        for names in filter(None, (functions, simulated)):
            members = _MEMBERS // (4 if integrated else 1)  # Each then has nodes of its own.
            members = min(members, _MOST_CELLS // self.n_rows)
            size = max(_LEAST_MEMBERS, members // count(draws) // 2 * 2)
            if names is functions:
                enough = count(draws) >= _ENOUGH_DRAWS or ONE_FUNCTION in self.asked.extras
                size = 1 if enough else min(size, 2 * _ENOUGH_DRAWS)
            size = 1 if one_each else size
            draw = series.rolled if self._rolls and names is simulated else series.simulated
            draws = draw(self.model, draws, self.batch, names, size)
            yield draws, size, names is functions

    def component(self, plain: Plain) -> Component:
        draws, outputs = self.draws, len(self.model.target.names)
        with self._own_noise() if self.draws_afresh else nullcontext():
            layers = list(self._simulations(False))
        component = self._integrated(layers[-1][0] if layers else draws, plain)
        for draws, size, epistemic in reversed(layers):
            if size > 1:
                own = self._by_row(draws[self.name]) if self.name in draws else None
                component = Paths(component, (count(draws) // size, size), outputs, epistemic, own)
        if unknown_terms(self.model):
            return WithDensity(component, self._later(self._fitted_density), 1 + (outputs > 1))
        return component

    def _by_row(self, values: Tensor) -> Tensor:
        values = values.movedim(1 + (self.account[self.name].axis or 0), 1)[:, -self.kept :]
        return values.reshape(len(values), self.kept, -1).squeeze(-1).double()

    def _integrated(self, draws: Draw, plain: Plain) -> Component:
        model, target = self.model, self.model.target
        if self._is_hmm:
            assert model.observed is not None
            seen = model.observed.reshape(len(model.observed), -1)[: self.n_rows * self._continues]
            n_steps = self.n_rows - self.account[self.name].lag
            return filtered(model, draws, self.batch, self.name, seen, n_steps, self.kept)
        if not self._layers[2]:
            return plain(draws, self.batch, self.kept)
        nodes = self._nodes(draws)
        log_weights = nodes.log_weights[..., -self.kept :]
        if self.name in self._layers[2]:
            codes = self._by_row(nodes.draws[self.name]).long()
            sure = torch.nn.functional.one_hot(codes, len(target.classes or ())).double()
            return Members(FromDistribution(dist.Categorical(sure)), log_weights, 1)
        members = Members(plain(nodes.draws, self.batch, self.kept), log_weights, len(target.names))
        if target.classes or self._joins:
            return members
        without = nodes.log_integral

        def log_prob(y: Tensor) -> Tensor:
            """The nodes are laid again, as y may say much more of a row than was known before."""
            return (self._nodes(draws, y).log_integral - without)[:, -self.kept :]

        return WithDensity(members, self._later(log_prob), 1 + (len(target.names) > 1))

    def _later(self, compute: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        """For a function that runs the model after this call has returned."""
        seed, points = torch.initial_seed(), self.model.points.in_use

        def later(y: Tensor) -> Tensor:
            model = self.model
            with isolated(seed, model.dtype), validation(False), model.points.using(points):
                return compute(y)

        return later

    def _nodes(self, draws: Draw, y: Tensor | None = None) -> Nodes:
        account, names, evidence = self.account, self._layers[2], self._plan[1]
        informed = account.upstream(evidence, ())
        reads = [*names, *evidence]

        def log_density(sites: Sites) -> Tensor:
            total = torch.zeros(self.n_rows, dtype=torch.float64)
            for name in (name for name in reads if name in sites):
                # A latent with a mask and no other term still needs a distribution here.
                masked = name in {*evidence, *informed} and GIVEN not in sites[name]["infer"]
                cells = Cells.of(sites[name], masked)
                terms = cells.fitted if name in evidence else cells.log_prob
                total = total + by_row(terms, account[name].axis or 0, self.n_rows)
            return total if y is None else total + self._target_term(sites[self.name], y)

        if y is not None:
            shape = self.model.example_trace.nodes[self.name]["value"]
            axis = account[self.name].axis or 0
            value = y.reshape(len(y), *shape.movedim(axis, 0).shape[1:]).movedim(0, axis)
            y = value.to(self.model.dtype)
            draws = {**draws, self.name: y.expand(count(draws), *y.shape)}
        until = [*reads, *[self.name] * (y is not None)]
        return Integral(
            self.model, draws, self.batch, names, until, log_density, self.n_rows
        ).nodes()

    def _target_term(self, site: handlers.Message, y: Tensor) -> Tensor:
        possible = handlers.unwrapped(site["fn"]).support.check(y)
        terms = Cells.of(site, masked=False).log_prob.where(possible, -torch.inf)
        return by_row(terms, self.account[self.name].axis or 0, self.n_rows)

    def _fitted_density(self, y: Tensor) -> Tensor:
        """With the likelihood terms, which the model gives only when it is run with y."""
        training = self.model.batch.y
        if training is None or (self._is_linked and self.asked is not self.model.batch):
            raise UnsupportedError(
                f"This prediction has no density: the likelihood of {self.name!r} includes "
                f"{unknown_terms(self.model)}, which cannot be worked out for these rows."
            )
        y = y.reshape(len(y), *training.shape[1:]).to(training.dtype)
        batch = self.batch._replace(y=y, weights=None)
        if all(name in self.given for name in self.account.row_latents):
            return pointwise(self.model, self.given, batch, target_terms(self.model)).log_prob
        return left_out(self.model, self.given, batch, target_terms(self.model))[0].log_prob

    def censoring(self, y: Tensor | None) -> Tensor | None:
        """As the target's site declares it, which it may do from `y` itself."""
        model, batch, draw = self.model, self.batch, first_of(self.draws)
        axis = self.account[self.name].axis or 0
        if y is not None:
            filled = (
                batch
                if batch.y is not None
                else series.with_placeholders(batch, model.batch, self.n_rows)
            )
            if found := series.selection(model, draw, filled, self.name):
                part, places = data_of(filled)[found[0]].clone(), found[1].movedim(axis, 0)
                part.view(-1)[places[-len(y) :].flatten()] = y.flatten().to(part.dtype)
                batch, draw = filled, draw | {DATA + found[0]: part}
        codes = censoring(run(model, draw, batch, before=self.name).sites[self.name], axis)
        return None if codes is None else codes[-self.kept :]

    def sites(self) -> dict[str, Tensor]:
        """``(draw, ...)``: one joint draw of the outcomes and the derived sites, for each draw."""
        draws = self.draws if self.draws_afresh else self._with_levels(self.draws)
        with self._own_noise():
            return self._sites(draws)

    def _sites(self, draws: Draw) -> dict[str, Tensor]:
        account, layers = self.account, list(self._simulations(True))
        draws = layers[-1][0] if layers else draws
        draws = self._with_effects(draws)
        shown = [k for k in account.having(OUTCOME, DERIVED) if account[k].axis is not None]
        shown = [k for k in shown if not account[k].joint]
        redrawn = {*self._unobserved, self.name}

        def one(draw: Draw) -> dict[str, Tensor]:
            sites = run(self.model, draw, self.batch, until=shown, redrawn=redrawn).sites
            return {name: sites[name]["value"] for name in shown if name in sites}

        found = map_draws(one, draws) if shown else {}
        moved = {k: v.movedim(1 + (account[k].axis or 0), 1) for k, v in found.items()}
        return {k: v[:, -self.kept :] for k, v in moved.items() if v.shape[1] >= self.kept}

    def _with_effects(self, draws: Draw) -> Draw:
        """With one node of the integral for each row, whose values all its sites take."""
        if not (names := self._layers[2]):
            return draws
        nodes, draws = self._nodes(draws), dict(draws)
        places = torch.arange(nodes.log_weights.shape[1])[:, None].expand_as(nodes.log_weights)
        chosen = choose_member(places, nodes.log_weights)
        for name in names:
            key = name if name in nodes.draws else UNCONSTRAINED + name
            axis = 1 + (self.account[name].axis or 0)
            values = nodes.draws[key].movedim(axis, 1).unflatten(0, (len(chosen), -1))
            rows = torch.arange(values.shape[2])
            picked = values[torch.arange(len(chosen))[:, None], chosen[:, -len(rows) :], rows]
            draws[key] = picked.movedim(1, axis)
        return draws

    def informed_effects(self) -> dict[str, Tensor]:
        """Under the first draw: the continuous row effects that inputs inform, drawn given them."""
        account = self.account
        informed = account.upstream(account.having(INPUT), ()) & {*self._layers[2]}
        if not informed:
            return {}
        draw = first_of(self._with_effects(self.draws))
        sites = run(self.model, draw, self.batch, until=informed).sites
        return {name: sites[name]["value"] for name in informed if UNCONSTRAINED + name in draw}
