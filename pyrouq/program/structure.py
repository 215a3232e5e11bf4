"""Reading a Pyro program: the experiments that give each site its role.

Provenance shows which sites and data a site reads. A run on fewer rows shows which axes follow the
rows. Moving one element of a latent site shows which rows read it.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from pyrouq.compiler.density import require_in_support
from pyrouq.core import handlers
from pyrouq.core.cached import cached_property
from pyrouq.core.torch_internals import tensors_in
from pyrouq.data.batch import Batch
from pyrouq.errors import InputError
from pyrouq.program.account import (
    DERIVED,
    FUNCTION,
    GROUP_EFFECT,
    INPUT,
    LIKELIHOOD_TERM,
    OUTCOME,
    PARAMETER,
    PER_ROW,
    POINT,
    PRIOR_TERM,
    ROW_EFFECT,
    STATE,
    Account,
    Order,
    SiteRole,
)
from pyrouq.program.loops import stem
from pyrouq.program.provenance import Provenance, follow
from pyrouq.program.statistics import Statistics, statistics_of, under
from pyrouq.program.terms import Cells, by_row, cell_shape, shape_of
from pyrouq.protocols.sites import central_value

Trace = Callable[[handlers.Choose, Batch], Any]
Sites = dict[str, handlers.Message]

_FEW_ROWS = 6
_DATA = "\0"  # Before the names of data in a provenance, as a site may be called "y" too.


def find_structure(
    trace: Trace,
    batch: Batch,
    index: Any,
    target: str | None,
    data: Mapping[str, Any],
    per_row: tuple[str, ...],
    groups: tuple[str, ...] = (),
) -> Account:
    """`data` has the model's inputs by name, and `groups` the plates that are declared as such."""
    whole = _sites(trace(handlers.Choose(lambda site: central_value(site, jitter=1.0)), batch))
    for site in filter(handlers.is_observed, whole.values()):
        _refuse_broadcast(site)
        # Otherwise it is for the start of the fit, or a sum, to find values that allow the data.
        if _has_fixed_support(site) and not _follows_a_count(site, whole, trace, batch):
            require_in_support(site, index)
    values = {name: s["value"].detach() for name, s in whole.items() if handlers.is_latent(s)}
    data, per_row = {_DATA + k: v for k, v in data.items()}, tuple(_DATA + k for k in per_row)
    again, provenance = follow(lambda latents: trace(latents, batch), values, data, batch.n_rows)
    if not torch.allclose(_totals(whole), _totals(_sites(again)), equal_nan=True):
        raise InputError(
            "The model gives a different density each time that it runs on the same values, so it "
            "draws random numbers outside pyro.sample. Put dropout layers in eval mode, and leave "
            "minibatches to the method, as in uq.SVI(batch_size=...)."
        )
    provenance.observes = {k: _sources(v, data) for k, v in provenance.observes.items()}
    reader = _Reader(trace, batch, whole, values, provenance, tuple(data), per_row, groups, target)
    return reader.account(again)


def _sources(names: frozenset[str], data: Mapping[str, Any]) -> frozenset[str]:
    """What an observed value is made of, less the inputs that only mask or select its cells."""
    parts = names & data.keys()
    of_y = {part for part in parts if part.startswith(_DATA + "y")} or parts
    values = {part for part in of_y if getattr(data[part], "dtype", None) != torch.bool}
    return names - parts | (values or of_y)


@dataclass(frozen=True)
class _Reader:
    trace: Trace
    batch: Batch
    whole: Sites
    values: dict[str, Tensor]
    provenance: Provenance
    data: tuple[str, ...]
    per_row: tuple[str, ...]
    groups: tuple[str, ...]
    asked: str | None

    def account(self, trace: Any) -> Account:
        roles = {name: self._declared(name, self._latent(name)) for name in self.values}
        roles |= {name: self._declared(name, self._observed(name, roles)) for name in self.observed}
        sites = {}
        for name, node in trace.nodes.items():
            if name in roles:
                sites[name] = self._with_parents(name, roles[name])
            elif node["type"] == "param":
                sites[name] = SiteRole(POINT)
            elif handlers.is_deterministic(node):
                sites[name] = self._with_parents(name, SiteRole(DERIVED, **self._place(name)))
        row_terms = tuple(
            name
            for name in self.observed
            if sites[name].has_row_terms and (sites[name].axis, sites[name].lag) == (0, 0)
        )
        linked = any(site.role in (STATE, FUNCTION) for site in sites.values())
        # A kernel's Cholesky factor is ill-conditioned, and loses half its digits.
        rough = any(site.role == FUNCTION for site in sites.values())
        held = {}
        if self.provenance.summarises and self.first_rows:
            held = statistics_of(self.trace, self.batch, sites)
        effects = [name for name, site in sites.items() if site.role == ROW_EFFECT]
        order = self._levelled(effects)._order([*self.observed, *effects], held, rough)
        apart = order == "apart" and not (linked or held) and self._same_density(row_terms)
        return Account(
            self._target(sites),
            self.observed,
            row_terms,
            tuple(name for name, site in sites.items() if site.role in PER_ROW),
            apart,
            self.provenance.is_net,
            sites,
            order,
            bool(held),
            self.groups,
        )

    def _target(self, sites: dict[str, SiteRole]) -> str | None:
        data = [name for name in self.observed if not handlers.is_factor(self.whole[name])]
        if self.asked is not None and self.asked not in data:
            raise InputError(
                f"target={self.asked!r} is not an observed site. The model observes {data}."
            )
        outcomes = [name for name in data if sites[name].role == OUTCOME]
        given = [name for name in outcomes if sites[name].observes]
        declared = [name for name in outcomes if "censored" in self.whole[name]["infer"]]
        # Such as the rest of a series whose first value has a site of its own.
        alike = len({sites[name].observes for name in given}) == 1
        rest = [name for name in given if alike and sites[name].axis is not None]
        only = (found[0] for found in (outcomes, given, declared, rest) if len(found) == 1)
        return self.asked or next(only, None)

    def _with_parents(self, name: str, site: SiteRole) -> SiteRole:
        reads = {*self.provenance.reads.get(name, ())} | {
            latent for latent, readers in self._readers.items() if name in readers
        }
        observes = self.provenance.observes.get(name, frozenset())

        def data(names: Iterable[str]) -> tuple[str, ...]:
            return tuple(sorted(k.removeprefix(_DATA) for k in names if k in self.data))

        parents = tuple(sorted((reads | observes) - {name, *self.data}))
        return replace(site, reads=parents, uses=data(reads), observes=data(observes))

    def _declared(self, name: str, found: SiteRole) -> SiteRole:
        site = self.whole[name]
        role = site["infer"].get("role")
        if role is None:
            return found
        allowed = [OUTCOME, INPUT, PRIOR_TERM, LIKELIHOOD_TERM][2 * handlers.is_factor(site) :]
        allowed = [PARAMETER, GROUP_EFFECT, *PER_ROW] if name in self.values else allowed
        if role not in allowed:
            raise InputError(f"The site {name!r} has role={role!r}: choose among {allowed}.")
        if role == PARAMETER:
            return SiteRole(role)
        if name in self.values and found.axis is None and self.values[name].ndim:
            return SiteRole(role, **(self._place(name) or self._at(name, 0)))
        if found.role == GROUP_EFFECT and role in PER_ROW:
            return SiteRole(role, **self._at(name, found.axis or 0), indexed=True)
        return replace(found, role=role, note="")

    # Which axes are the rows.

    @cached_property
    def observed(self) -> tuple[str, ...]:
        return tuple(name for name, site in self.whole.items() if handlers.is_observed(site))

    @cached_property
    def n(self) -> int:
        """The rows. With data in a closure, they are the longest observed site's."""
        names = [self.asked] if self.asked in self.observed else self.observed
        data = [self.whole[name] for name in names if not handlers.is_factor(self.whole[name])]
        return self.batch.n_rows or max([0, *(len(s["value"]) for s in data if s["value"].ndim)])

    @cached_property
    def first_rows(self) -> tuple[int, Sites] | None:
        """A run on some first rows, and their number. None where the model's sizes are fixed."""
        n = self.batch.n_rows
        for m in dict.fromkeys([n - 1 if n < 8 else n // 2 + 1, n - 1] if n > 1 else []):
            if sites := self._on(torch.arange(m), aligned=False):
                return m, sites
        return None

    def _place(self, name: str) -> dict[str, Any]:
        """The site's `axis`, `lag` and `joint`, or nothing where no axis follows the rows."""
        site = self.whole[name]
        shape = shape_of(site)
        if self.first_rows is not None:
            m, part = self.first_rows
            fewer = shape_of(part[name]) if name in part else shape
            changes = [a - b for a, b in zip(shape, fewer, strict=False)]
            return self._at(name, changes.index(self.n - m)) if self.n - m in changes else {}
        # With no run to show it, the evidence is a size and a plate. Latents are then probed.
        plates = [
            f for f in site["cond_indep_stack"] if f.vectorized and f.name in self._row_plates
        ]
        axes = [len(shape) - site["fn"].event_dim + frame.dim for frame in plates]
        axes += [axis for axis, size in enumerate(shape) if size == self.n]
        if name in self.observed and self.provenance.observes.get(name, set()) & {*self.per_row}:
            axes += [0] * (bool(shape) and shape[0] < self.n)
        return self._at(name, axes[0]) if axes else {}

    def _at(self, name: str, axis: int) -> dict[str, Any]:
        site = self.whole[name]
        joint = axis >= len(cell_shape(site)) and not handlers.is_deterministic(site)
        return {"axis": axis, "lag": self.n - shape_of(site)[axis], "joint": joint}

    @cached_property
    def _row_plates(self) -> set[str]:
        sites = [self.whole[name] for name in self.observed]
        data = [site for site in sites if not handlers.is_factor(site)]
        frames = [[f for f in site["cond_indep_stack"] if f.size == self.n] for site in data]
        return {min(found, key=lambda frame: frame.dim).name for found in frames if found}

    @cached_property
    def places(self) -> dict[str, dict[str, Any]]:
        return {name: self._place(name) for name in (*self.values, *self.observed)}

    def _on(
        self, rows: Tensor, aligned: bool = True, values: Any = None, mode: Any = None
    ) -> Sites | None:
        """A run on some rows. If `aligned`, they take their own values of per-row latents."""
        first, part = torch.equal(rows, torch.arange(len(rows))), self.batch.take(rows)

        def choose(site: handlers.Message) -> Tensor:
            value, shape = (values or self.values)[site["name"]], site["fn"].shape()
            if value.shape == shape or value.ndim != len(shape):
                return value
            place = self.places[site["name"]] if aligned else {}
            if not first and place and not place["lag"]:
                return value.index_select(place["axis"], rows)
            follows = any(
                a - b == self.n - len(rows) for a, b in zip(value.shape, shape, strict=True)
            )
            is_table = not follows and self._lookups(site["name"], by_data=True)
            return value if is_table else value[tuple(map(slice, shape))]

        try:
            sites = _sites(self.trace(handlers.Choose(choose), under(mode, part) if mode else part))
            _totals(sites)
        except Exception:  # A size that is written into the model fails in any number of ways.
            return None
        resized = (
            shape_of(sites[k]) != shape_of(self.whole[k]) for k in self.observed if k in sites
        )
        return sites if aligned or any(resized) or sites.keys() != self.whole.keys() else None

    # Latent sites.

    def _latent(self, name: str) -> SiteRole:
        site, place = self.whole[name], self.places[name]
        for frame in site["cond_indep_stack"]:
            if frame.name in self.groups and frame.vectorized:
                return SiteRole(GROUP_EFFECT, axis=len(site["fn"].batch_shape) + frame.dim)
        if (axis := self._level_axis(name, by_data=True)) is not None:
            found = self._along_rows(name, place) if place and self.first_rows else None
            if found and found.role != ROW_EFFECT:
                return replace(found, role=STATE, indexed=True, note=_doubt(STATE, FUNCTION))
            return SiteRole(GROUP_EFFECT, axis=axis)
        if place and (role := self._along_rows(name, place)):
            return role
        if (axis := self._level_axis(name, by_data=False)) is not None:
            return SiteRole(GROUP_EFFECT, axis=axis)
        if name in self._in_loop:
            return SiteRole(self._loop_role)
        runs = [self.first_rows[1], *self._alone] if self.first_rows else []
        resized = any(run[name]["fn"].shape() != site["fn"].shape() for run in runs if name in run)
        if resized and site["value"].numel() and len(self._moved(name, 0, 0)) == 1:
            return SiteRole(ROW_EFFECT)  # Such as one for each missing cell.
        return SiteRole(PARAMETER)

    def _lookups(self, name: str, by_data: bool) -> list[tuple[int, ...]]:
        return [
            shape
            for table, shape, index in self.provenance.lookups
            if name in table
            and not index & {*self.values}
            and bool(index & {*self.data}) == by_data
        ]

    def _level_axis(self, name: str, by_data: bool) -> int | None:
        """An axis that rows index into. A reference level may make the table longer by one."""
        sizes = {
            size - k for shape in self._lookups(name, by_data) for size in shape for k in (0, 1)
        }
        for axis, size in enumerate(self.values[name].shape):
            if size > 1 and size in sizes:
                first, others = self._moved(name, axis, 0), {size - 1, size // 2, size // 3, 1}
                if any(self._moved(name, axis, j) != first for j in others):
                    return axis
        return None

    def _along_rows(self, name: str, place: dict[str, Any]) -> SiteRole | None:
        axis, lag = place["axis"], place["lag"]
        size = self.n - lag
        probes = sorted({0, size // 3, size // 2, max(size - 2, 0), size - 1}) if size else []
        steps = {row - j - lag for j in probes for row in self._moved(name, axis, j)}
        unsure = self.first_rows is None
        plates = {frame.name for frame in self.whole[name]["cond_indep_stack"]}
        if unsure and not plates & self._row_plates and (size < 2 or min(steps, default=-1) < 0):
            return None
        ties = [name] * place["joint"] + [
            k
            for k in self._readers.get(name, ())
            if k in self.observed
            and self.places[k].get("lag", 1)
            and not self._reads_data(k)
            and not self.provenance.observes.get(k, set()) & {*self.data}
        ]
        if steps <= {0} and not ties and not self._spreads(name, axis, size // 2, lag):
            return SiteRole(ROW_EFFECT, **place)
        one_way = min(steps, default=0) >= -abs(lag) or (not place["joint"] and steps <= {-1, 0, 1})
        role, other = STATE, FUNCTION
        if not one_way or self._exchangeable(name, ties):
            role, other = other, role
        return SiteRole(role, **place, note=_doubt(role, other))

    @cached_property
    def _readers(self) -> dict[str, set[str]]:
        """For each latent that was moved, the sites whose density moved with it."""
        return {}

    @cached_property
    def _terms(self) -> dict[str, Tensor]:
        return {k: Cells.of(self.whole[k], masked=False).log_prob for k in self.places}

    def _moved(self, name: str, axis: int, j: int, nan: bool = False) -> set[int]:
        """The rows whose terms change with one slice of a site's value."""
        site = self.whole[name]
        value = site["value"].detach().clone()
        own = value.select(axis, j)
        if nan:
            own.fill_(torch.nan)
        elif site["fn"].support.is_discrete or name in self.observed:
            tries = (site["fn"].sample().expand_as(value).select(axis, j) for _ in range(100))
            own.copy_(next((t for t in tries if (t != own).any()), own))
        else:
            own.copy_(central_value(site, jitter=1.0).select(axis, j))
        try:
            sites = _sites(self.trace(_Setting(self.values | {name: value}), self.batch))
            after = {k: Cells.of(sites[k], masked=False).log_prob for k in self._terms}
        except (LookupError, RuntimeError, ValueError):
            return set()
        rows: set[int] = set()
        for other, before in self._terms.items():
            if before.shape != after[other].shape:
                continue
            changed = (before != after[other]) & ~before.isnan()
            if changed.any() and not nan:
                self._readers.setdefault(name, set()).add(other)
            place = self.places[other]
            known = other != name and (other in self.observed or self.first_rows)
            if known and place and not place["joint"]:
                rows |= {*by_row(changed, place["axis"], self.n).nonzero()[:, 0].tolist()}
        return rows

    def _spreads(self, name: str, axis: int, j: int, lag: int) -> bool:
        """Whether a link to other rows exists and merely has weight 0 here, as NaN shows."""
        probed = self.values[name].is_floating_point() and self.values[name].numel() > 0
        return probed and bool(self._moved(name, axis, j, nan=True) - {j + lag})

    def _exchangeable(self, name: str, ties: list[str]) -> bool:
        """A function's values are as alike as their rows' inputs say, in any order of the rows."""
        rows = torch.arange(min(self.n, _FEW_ROWS))
        turned = rows.roll(2)
        turned[:2] = turned[:2].flip(0)
        if self.places[name]["lag"] or not self.values[name].is_floating_point():
            return False
        leaf = self.values[name].clone().requires_grad_()
        with torch.enable_grad():
            runs = [self._on(r, values=self.values | {name: leaf}) for r in (rows, turned)]
            if runs[0] is None or runs[1] is None:
                return False
            if ties:
                first, second = (_totals({k: run[k] for k in ties}) for run in runs if run)
                return _close(first, second)
            first, second = (self._correlation(run, leaf) for run in runs if run)
        return _close(first[turned][:, turned], second) and bool(first.any())

    def _correlation(self, sites: Sites, leaf: Tensor) -> Tensor:
        """Between rows, of the gradients of their terms. Its size is free of any link function."""
        n = min(self.n, _FEW_ROWS)
        data = [k for k in self.observed if self.places[k] and not self.places[k]["joint"]]
        cells = {k: Cells.of(sites[k], masked=False).log_prob for k in data}
        terms = sum(
            (by_row(v, self.places[k]["axis"], n) for k, v in cells.items()), torch.zeros(n)
        )
        terms = terms + 0 * leaf.sum()
        slopes = [torch.autograd.grad(t, leaf, retain_graph=True)[0].flatten() for t in terms]
        unit = torch.nn.functional.normalize(torch.stack(slopes), dim=1)
        return (unit @ unit.T).abs()

    @cached_property
    def _in_loop(self) -> set[str]:
        """The sites that a Python loop over the rows makes, one for each."""
        if self.first_rows is None or self.values.keys() <= self.first_rows[1].keys():
            return set()
        fewest = next(filter(None, (self._on(torch.arange(m), False) for m in range(self.n))))
        # A model may not run on no rows, and then the first row's own site is among the rest.
        first = {k for k in self.values.keys() & fewest.keys() if self._cells_moved(k) == 1}
        return self.values.keys() - fewest.keys() | first

    @cached_property
    def _loop_role(self) -> str:
        looped = [name for name in self.values if name in self._in_loop]
        name = looped[len(looped) // 2]
        if any(self.provenance.reads[k] & self._in_loop for k in looped):
            return STATE
        return STATE if self._cells_moved(name) > 1 else ROW_EFFECT

    def _cells_moved(self, name: str) -> int:
        value = central_value(self.whole[name], jitter=1.0)
        sites = _sites(self.trace(handlers.pinned(self.values | {name: value}), self.batch))
        after = {k: Cells.of(sites[k], masked=False).log_prob for k in self.observed}
        return sum(int((after[k] != self._terms[k]).sum()) for k in self.observed)

    # Observed sites and factors.

    def _reads_data(self, name: str) -> bool:
        return bool(self.provenance.reads[name] & {*self.per_row}) or self._reads_observed(name)

    def _reads_observed(self, name: str) -> bool:
        observed = set().union(*self.provenance.observes.values()) & {*self.data}
        given = {part for part in self.data if part.startswith(_DATA + "y")}
        return bool(self.provenance.reads[name] & {*self.observed, *observed, *given})

    def _adds_up(self, name: str) -> bool | None:
        """Whether a factor is a sum over the rows, as a truncation is and a scaled prior is not.

        None where that does not show, or where y has no site, and so may be in several factors.
        """
        observed = set().union(*self.provenance.observes.values())
        if not (self.first_rows and any(part.startswith(_DATA + "y") for part in observed)):
            return None
        once, fewer = _totals({name: self.whole[name]}), self.first_rows[1].get(name)
        if fewer is None or not once.any() or _close(once, _totals({name: fewer})):
            return None
        twice = self._on(torch.arange(self.n).repeat(2))
        return None if twice is None else _close(2 * once, _totals({name: twice[name]}))

    def _is_carried(self, name: str) -> bool:
        place, reads = self.places[name], self.provenance.reads.values()
        if not (place and any(name in found for found in reads)):
            return False
        j = (self.n - place["lag"]) // 3
        try:
            return bool(self._moved(name, place["axis"], j) - {j + place["lag"]})
        except (NotImplementedError, IndexError):  # It has a density alone, or one value for all.
            return True

    def _observed(self, name: str, latents: dict[str, SiteRole]) -> SiteRole:
        site, place = self.whole[name], self.places[name]
        if name not in self.provenance.reads:
            return SiteRole(OUTCOME, **place)
        source = self.provenance.observes.get(name, frozenset())
        from_x, from_y = (any(p.startswith(_DATA + v) for p in source & {*self.data}) for v in "xy")
        # Such as Bernoulli(1 - cdf(y)) for a censored row: a factor in all but name.
        about_y = not from_y and any(
            p.startswith(_DATA + "y") for p in self.provenance.reads[name] & {*self.data}
        )
        is_data = from_x or from_y or not source & {*self.values}
        if is_data and not (handlers.is_factor(site) or about_y):
            has_y = any(part.startswith(_DATA + "y") for part in self.data)
            role = INPUT if from_x and has_y and not from_y else OUTCOME
            return SiteRole(role, **place, carried=self._is_carried(name))
        plates = {frame.name for frame in site["cond_indep_stack"]}
        read = self.provenance.reads[name] | source
        of_rows = any(latents[k].role in PER_ROW for k in read & latents.keys())
        # Where sizes are fixed, as many terms as rows may be chance.
        each_row = bool(place) and not place["lag"] and (bool(self.first_rows) or of_rows)
        if self._reads_observed(name) or plates & self._row_plates or each_row:
            return SiteRole(LIKELIHOOD_TERM, **place)
        adds_up = None if place or of_rows else self._adds_up(name)
        if self._reads_data(name) if adds_up is None else adds_up:
            return SiteRole(LIKELIHOOD_TERM, **place)
        return SiteRole(PRIOR_TERM)

    # How the rows hang together.

    @cached_property
    def _shuffled(self) -> Tensor:
        assert self.first_rows is not None
        rows = torch.randperm(self.n)[: self.first_rows[0]]
        return rows + 1 if torch.equal(rows, torch.arange(len(rows))) else rows

    @cached_property
    def _lone_rows(self) -> list[Tensor]:
        """Each twice over, as a model may squeeze a single row away."""
        rows = {self.n - 1, *torch.randperm(self.n)[: _FEW_ROWS - 1].tolist()}
        return [torch.tensor([row, row]) for row in rows if self.n > 2]

    @cached_property
    def _alone(self) -> list[Sites]:
        return [sites for rows in self._lone_rows if (sites := self._on(rows))]

    def _levelled(self, effects: list[str]) -> "_Reader":
        """With one value for all rows of an effect that has no axis to find a row's own by."""
        loose = {name: self.values[name] for name in effects if not self.places[name]}
        if not loose:
            return self
        alike = {(stem(name), value.shape): value for name, value in loose.items()}
        values = self.values | {
            k: alike[stem(k), v.shape] if k in self._in_loop or not v.ndim else v[:1].expand_as(v)
            for k, v in loose.items()
        }
        whole = _sites(self.trace(handlers.pinned(values), self.batch))
        return replace(self, values=values, whole=whole)

    def _order(self, names: list[str], held: dict[Any, Any], rough: bool) -> Order:
        if self.first_rows is None:
            return "unknown"
        data = [k for k in names if self.places[k] and not self.places[k]["joint"]]

        def agrees(rows: Tensor) -> bool | None:
            """None where the model does not run on these rows."""
            sites = self._on(rows, mode=Statistics(held) if held else None)
            if sites is None or any(k not in sites for k in data):
                return None
            for name in data:
                axis, lag = self.places[name]["axis"], self.places[name]["lag"]
                part = by_row(Cells.of(sites[name], masked=False).log_prob, axis)
                whole = by_row(self._terms[name], axis, self.n)[rows][max(lag, 0) :]
                if not _close(part[-len(whole) :], whole, rough):
                    return False
            return True

        if not agrees(torch.arange(self.first_rows[0])):
            return "coupled"
        if any(self.places[name]["lag"] for name in data):
            return "series"
        if (shuffled := agrees(self._shuffled)) is False:
            return "series"
        # Half the rows often have the same levels or extremes as all of them. One row has not.
        alone = all(agrees(rows) is not False for rows in self._lone_rows)
        if not (shuffled and alone) and not agrees(1 + torch.randperm(self.n - 1)):
            return "series"
        return "apart" if alone else "coupled"

    def _same_density(self, row_terms: tuple[str, ...]) -> bool:
        """Whether all but the rows' own terms are the same on other rows, as minibatches need."""
        sites = self._on(self._shuffled)
        if sites is None or not row_terms or sites.keys() != self.whole.keys():
            return False
        for name, place in self.places.items():
            part, whole = (Cells.of(found[name]).fitted for found in (sites, self.whole))
            if place:
                if place["axis"] or place["lag"] or place["joint"]:
                    return False
                whole = whole[self._shuffled]
            if not _close(part, whole):
                return False
        return True


def _doubt(role: str, other: str) -> str:
    return f"taken for a {role}, and not a {other}; infer={{'role': {other!r}}} overrules that"


class _Setting(handlers.Choose):
    """Gives sites these values, observed ones too."""

    def __init__(self, values: Mapping[str, Tensor]) -> None:
        super().__init__(handlers.pinned(values).choose)
        self.values = values

    def _pyro_sample(self, msg: handlers.Message) -> None:
        if handlers.is_observed(msg) and msg["name"] in self.values:
            msg["value"] = self.values[msg["name"]]
        super()._pyro_sample(msg)


def _sites(trace: Any) -> Sites:
    kinds = handlers.is_latent, handlers.is_observed, handlers.is_deterministic
    return {name: site for name, site in trace.nodes.items() if any(kind(site) for kind in kinds)}


def _totals(sites: Sites) -> Tensor:
    terms = (handlers.site_log_prob(site).detach() for site in sites.values())
    return torch.tensor([float(term.sum()) for term in terms])


def _close(a: Tensor, b: Tensor, rough: bool = False) -> bool:
    tolerance = 1e-7 if a.dtype == torch.float64 else 1e-4
    tolerance = 1e-3 if rough else tolerance
    same_shape = a.shape == b.shape
    return same_shape and torch.allclose(a, b.to(a.dtype), tolerance, tolerance, equal_nan=True)


def _has_fixed_support(site: handlers.Message) -> bool:
    support = handlers.unwrapped(site["fn"]).support
    return support.is_discrete or not tensors_in(list(vars(support).values()))


def _follows_a_count(site: handlers.Message, whole: Sites, trace: Trace, batch: Batch) -> bool:
    """Whether a discrete latent moves the site's bounds, as a Binomial's unknown total does."""

    def bounds(one: handlers.Message) -> list[Tensor]:
        return tensors_in(vars(handlers.elementwise(handlers.unwrapped(one["fn"]).support)))

    def bounds_at(end: int) -> list[Tensor]:
        def choose(latent: handlers.Message) -> Tensor:
            with suppress(NotImplementedError):
                return latent["fn"].enumerate_support()[end]
            return central_value(latent)

        return bounds(_sites(trace(handlers.Choose(choose), batch)).get(site["name"], site))

    counts = any(s["fn"].has_enumerate_support for s in filter(handlers.is_latent, whole.values()))
    return bool(counts and bounds(site)) and not all(map(torch.equal, bounds_at(0), bounds_at(-1)))


def _refuse_broadcast(site: handlers.Message) -> None:
    if handlers.is_factor(site):
        return
    given, expected = (
        tuple(site["value"].shape),
        tuple(site["fn"].batch_shape + site["fn"].event_shape),
    )
    shapes = (
        f"The site {site['name']!r} observes values of shape {given} with a distribution of "
        f"shape {expected}"
    )
    try:
        size = math.prod(torch.broadcast_shapes(given, expected))
    except RuntimeError:
        raise InputError(
            f"{shapes}. Give x and y the same rows, and size plates from the data."
        ) from None
    if size > math.prod(given) > 1:
        raise InputError(
            f"{shapes}, so each value would be counted {size // math.prod(given)} times, against "
            "other rows' means. Make the shapes agree, for example with .squeeze(-1)."
        )
