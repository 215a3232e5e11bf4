"""Discrete latent sites summed out of the density, and drawn again once the rest is fitted.

    p(θ, y) = Σ_z p(θ, z, y),    and then z ~ p(z | θ, y) for each draw of θ.

Pyro's parallel enumeration gives each site's values an axis of their own, which is right only for
a model that broadcasts along that axis. So it is checked against plain runs. A model that fails
the check is run once for each joint value, where those are few.
"""

import itertools
import math
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, NoReturn

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.poutine.enum_messenger import EnumMessenger
from torch import Tensor

from pyrouq.compiler.density import row_log_prob
from pyrouq.core import handlers
from pyrouq.core.handlers import Message
from pyrouq.core.isolation import isolated, validation
from pyrouq.core.torch_internals import tensors_in
from pyrouq.data.batch import Batch
from pyrouq.errors import InputError, UnsupportedError
from pyrouq.program.elimination import Elimination, added, aligned, at, axes_of, named, summed
from pyrouq.program.reformulated import Reformulated
from pyrouq.protocols import BoundModel, Draw
from pyrouq.protocols.sites import central_value

_SUM = "_summed out"
_SUMMED = "_summed"  # In the `infer` of such a site.
_MOST_RUNS = 256
# Stands for log 0, whose sums have no gradient.
_IMPOSSIBLE = -1e30
# The same where a factor is divided out again, which must leave the others' digits.
_NEGLIGIBLE = -1e5
_FIRST_VARIABLE, _FIRST_PLATE = 0x100, 0xF0000
# Families that can be rebuilt from the tensors that they hold, so that many sites make one.
_STACKABLE = (dist.Normal, dist.Categorical, dist.Bernoulli, dist.Poisson, dist.Exponential)


def sum_out(model: BoundModel, names: Sequence[str]) -> "SummedOut":
    """The model without these discrete sites, or an `UnsupportedError` with the reason."""
    with poutine.block(), isolated(0, model.dtype), validation(False), torch.no_grad():
        nodes = model.example_trace.nodes
        for name in names:
            if not _has_finite_support(nodes[name]):
                family = type(handlers.unwrapped(nodes[name]["fn"])).__name__
                raise UnsupportedError(
                    f"The latent site {name!r} is discrete, and cannot be summed out: its {family} "
                    "has no one finite list of values. Give it a Categorical over the values that "
                    "matter, or use uq.SVI(guide=...) with a guide that samples it."
                )
        try:
            return _InParallel.checked(model, tuple(names))
        except (_NotParallel, IndexError, MemoryError, RuntimeError, TypeError, ValueError) as why:
            return _OneAtATime.checked(model, tuple(names), why)


def _has_finite_support(site: Message) -> bool:
    try:
        handlers.unwrapped(site["fn"]).enumerate_support(expand=False)
    except NotImplementedError:
        return False
    return True


@dataclass(frozen=True, eq=False)
class SummedOut(Reformulated):
    """A program whose `hidden` sites are summed out."""

    @property
    def beyond_outputs(self) -> str:
        return f"{self.hidden[0]!r} is summed out"

    @property
    def observed(self) -> None:
        return None

    def forward(self, batch: Batch) -> NoReturn:
        raise UnsupportedError(
            f"This method needs the target's distribution, and {self.beyond_outputs}, which makes "
            "that a mixture. Use method='nuts' or 'svi'."
        )

    @abstractmethod
    def left_out(self, draw: Draw) -> dict[str, Tensor]:
        """For each observed site that reads a hidden one, log p(cell | other cells, draw)."""

    def _weights_inside(self, weights: Tensor | None) -> Tensor | None:
        """Repeats of a row share the sites of all rows, but each has its own of the others."""
        own = [name for name in self.hidden if self.inner.sites[name].per_row]
        if weights is not None and own:
            raise UnsupportedError(
                f"weights= counts a row several times, and {own[0]!r} links the rows, so there is "
                "no place for the repeats. Repeat the rows themselves."
            )
        return weights


class _NotParallel(Exception):
    """Why the model cannot take all the values of its discrete sites at once."""


class _Enumerate(EnumMessenger):
    """Pyro's parallel enumeration, of the named sites, however they are marked."""

    def __init__(self, names: Collection[str], nesting: int) -> None:
        super().__init__(-1 - nesting)
        self.names = set(names)

    def _pyro_sample(self, msg: Message) -> None:
        if msg["name"] in self.names:
            msg["infer"].update(enumerate="parallel", expand=False, num_samples=None)
            msg["infer"][_SUMMED] = True
        elif "enumerate" in msg["infer"]:
            del msg["infer"]["enumerate"]
        if scope := msg["infer"].get("_markov_scope"):  # It lists sites hidden from here too.
            known = {name: depth for name, depth in scope.items() if name in self._markov_depths}
            msg["infer"]["_markov_scope"] = known
        super()._pyro_sample(msg)

    def _pyro_post_sample(self, msg: Message) -> None:
        if isinstance(value := msg["value"], Tensor):  # Pyro reads `.data`, which `vmap` forbids.
            super()._pyro_post_sample({**msg, "value": SimpleNamespace(data=value, dim=value.dim)})


class _Collect(handlers.Messenger):
    """Keeps the terms of the named sites from the handlers outside.

    A continuous latent site among them gets its value from there, as one with a flat prior.
    """

    def __init__(self, names: dict[str, int]) -> None:
        super().__init__()
        self.names = names
        self.sites: dict[str, Message] = {}

    def _pyro_sample(self, msg: Message) -> None:
        if msg["name"] not in self.names:
            msg["stop"] = handlers.is_deterministic(msg)
            return
        self.sites[msg["name"]] = dict(msg)
        if msg["value"] is not None:
            msg["stop"] = True
            return
        fn = msg["fn"]
        shape = fn.batch_shape[len(fn.batch_shape) - self.names[msg["name"]] :]
        msg.update(fn=dist.ImproperUniform(fn.support, shape, fn.event_shape), mask=None, scale=1.0)

    def _pyro_post_sample(self, msg: Message) -> None:
        if msg["name"] in self.sites:
            self.sites[msg["name"]]["value"] = msg["value"]


class _Factors:
    """The sites of an enumerated run, each as a factor with named axes."""

    def __init__(self, sites: dict[str, Message], nesting: int, floor: float = _IMPOSSIBLE) -> None:
        self.sites, self.nesting = sites, nesting
        self.plates: dict[tuple[int, int], str] = {}
        self.variables: dict[str, str] = {}
        for name, site in sites.items():
            if (dim := site["infer"].get("_enumerate_dim")) is not None:
                self.variables[name] = chr(_FIRST_VARIABLE + site["infer"]["_dim_to_id"][dim])
        self.cells = _log_probs(sites, floor)

    def factor(self, name: str, cells: Tensor) -> Tensor:
        """A tensor laid out as this site's terms are, with its axes named."""
        axes, ids = [], self.sites[name]["infer"]["_dim_to_id"]
        for dim, size in enumerate(cells.shape, -cells.ndim):
            if size > 1 and dim >= -self.nesting:
                fresh = chr(_FIRST_PLATE + len(self.plates))
                axes.append(self.plates.setdefault((dim, size), fresh))
            elif size > 1 and dim in ids:
                axes.append(chr(_FIRST_VARIABLE + ids[dim]))
            elif size > 1:
                raise _NotParallel(f"{name!r} reads a site from further back than pyro.markov says")
        return named(cells.squeeze(), axes)

    def laid_out(self, factor: Tensor, shape: Sequence[int]) -> Tensor:
        """A factor of plates alone, as a tensor of this shape."""
        axes = [self.plates.get(place, " ") for place in enumerate(shape, -len(shape))]
        return aligned(factor, axes).expand(tuple(shape))

    def values(self, name: str) -> Tensor:
        """``(value, *event)`` of an enumerated site."""
        site = self.sites[name]
        return site["value"].reshape(-1, *site["fn"].event_shape)


@dataclass(frozen=True, eq=False)
class _InParallel(SummedOut):
    """One run, with an axis for each site's values.

    Attributes
    ----------
    involved
        The sites whose terms read a hidden one, with the number of axes that those terms have.
    nesting
        The axes, from the right, that belong to plates.
    row_dim
        The rows' axis, where each row has a sum of its own.
    scaled_outside
        Whether one `poutine.scale` covers the hidden sites and all that read them, so that it
        counts the whole sum several times.
    """

    involved: dict[str, int]
    nesting: int
    row_dim: int | None = None
    scaled_outside: bool = False

    @classmethod
    def checked(cls, model: BoundModel, names: tuple[str, ...]) -> "_InParallel":
        draw, plain = _random_run(model, names, {})
        cells = {name: handlers.site_log_prob(site) for name, site in plain.items()}
        nesting = max(terms.ndim for terms in cells.values())
        enumerating = _Enumerate(names, nesting)
        with handlers.pinned(draw), model.points.using({}), poutine.trace() as seen, enumerating:
            model.program(model.example)
        if (sites := _terms(seen.trace)).keys() != plain.keys():
            raise _NotParallel("it samples other sites for other values")
        run = _Factors(sites, nesting)
        factors = {name: run.factor(name, _weighed(sites[name], run.cells[name])) for name in sites}
        for other in (plain, _random_run(model, names, draw)[1]):
            _require_same_terms(run, factors, other)
        variables = set(run.variables.values())
        involved = {n: cells[n].ndim for n, f in factors.items() if variables & set(axes_of(f))}
        involved |= {name: cells[name].ndim for name in names}
        for name in involved.keys() & model.sites.keys() - set(names):
            bounds = tensors_in(vars(handlers.elementwise(sites[name]["fn"].support)))
            if any(bound.ndim > nesting for bound in bounds):
                raise UnsupportedError(f"the support of {name!r} may follow a discrete site")
        results = Elimination(variables).total(factors[name] for name in involved)
        form = cls.around(model, names, involved=involved, nesting=nesting)
        return form._by_row(run, results)._with_scale(plain)

    def _by_row(self, run: _Factors, results: list[Tensor]) -> "_InParallel":
        rows = [name for name in self.involved if self.inner.is_row_term(run.sites[name])]
        dims = {-self.involved[name] for name in rows}
        if len(dims) != 1 or not all(self.inner.sites[name].per_row for name in self.hidden):
            return self
        plate = run.plates.get((min(dims), self.inner.example.n_rows), " ")
        apart = all(plate in axes_of(result) for result in results)
        return replace(self, row_dim=min(dims)) if apart else self

    def _with_scale(self, plain: dict[str, Message]) -> "_InParallel":
        scales = {name: torch.as_tensor(plain[name]["scale"]) for name in self.involved}
        if all((scales[name] == 1).all() for name in self.hidden):
            return self
        first = scales[self.hidden[0]]
        by_row = self.row_dim == -first.ndim and first.numel() == self.inner.example.n_rows
        if not (by_row or not first.ndim) or not all(map(first.equal, scales.values())):
            raise UnsupportedError(
                "poutine.scale has no one meaning here. Put a discrete site under the same scale "
                "as all that read it, or under none"
            )
        return replace(self, scaled_outside=True)

    @property
    def predicts_rows_apart(self) -> bool:
        return self.row_dim is not None and self.inner.predicts_rows_apart

    def is_row_term(self, site: Message) -> bool:
        return self.row_dim is not None if site["name"] == _SUM else self.inner.is_row_term(site)

    def run(self, program: Callable[[], Any], weights: Tensor | None) -> None:
        run = self._enumerated(program)
        results = Elimination(run.variables.values()).total(self._factors(run, weights).values())
        if self.row_dim is None:
            total = torch.stack([result.sum() for result in results]).sum()
        else:
            plate = next((p for (dim, _), p in run.plates.items() if dim == self.row_dim), " ")
            parts = [aligned(r, [plate, *axes_of(r).replace(plate, ""), " "]) for r in results]
            total = torch.cat([part.flatten(1) for part in parts], 1).sum(1)
        total = total.where(~(total < _IMPOSSIBLE / 2), -torch.inf)
        if self.scaled_outside:
            scale = run.sites[self.hidden[0]]["scale"]
            total = total * (scale.flatten() if getattr(scale, "ndim", 0) else scale)
        pyro.factor(_SUM, total)

    def recover(self, draw: Draw, most_probable: bool) -> dict[str, Tensor]:
        run = self._under(draw, _IMPOSSIBLE)
        steps = Elimination(run.variables.values(), keep_steps=True, maximise=most_probable)
        steps.total(self._factors(run, self.batch.weights).values())
        chosen, found = steps.sample(), {}
        for name in self.hidden:
            shape = self.inner.sites[name].shape[: self.involved[name]]
            only = named(torch.zeros((), dtype=torch.long), "")
            index = run.laid_out(chosen.get(run.variables[name], only), shape)
            found[name] = run.values(name)[index.flatten()].reshape(self.inner.sites[name].shape)
        return found

    def left_out(self, draw: Draw) -> dict[str, Tensor]:
        run = self._under(draw, _NEGLIGIBLE)
        steps = Elimination(variables := set(run.variables.values()), keep_steps=True)
        steps.total((factors := self._factors(run, self.batch.weights)).values())
        marginals, found = steps.marginals(), {}
        for name, factor in factors.items():
            if run.sites[name]["is_observed"]:
                cells, ndim = run.cells[name], self.involved[name]
                others = added([marginals[id(factor)], named(-factor, axes_of(factor))])
                both = summed(added([others, run.factor(name, cells)]), variables)
                norm = summed(others, variables)
                ratio = added([both, named(-norm, axes_of(norm))])
                found[name] = run.laid_out(ratio, cells.shape[cells.ndim - ndim :])
        return found

    def _under(self, draw: Draw, floor: float) -> _Factors:
        with self.points.using(draw), handlers.pinned(draw):
            return self._enumerated(lambda: self.inner.program(self.batch), floor)

    def _enumerated(self, program: Callable[[], Any], floor: float = _IMPOSSIBLE) -> _Factors:
        with _Collect(self.involved) as seen, _Enumerate(self.hidden, self.nesting):
            program()
        return _Factors(seen.sites, self.nesting, floor)

    def _factors(self, run: _Factors, weights: Tensor | None) -> dict[str, Tensor]:
        weights, factors = None if self.row_dim else self._weights_inside(weights), {}
        for name, site in run.sites.items():
            cells = _weighed(
                site | {"scale": 1.0} if self.scaled_outside else site, run.cells[name]
            )
            if weights is not None and self.inner.is_row_term(site):
                if not self.involved[name]:
                    raise UnsupportedError(f"weights= needs {name!r} in a plate, not one event.")
                cells = cells * weights.reshape(-1, *(1,) * (self.involved[name] - 1))
            factors[name] = run.factor(name, cells)
        return factors


def _terms(trace: Any) -> dict[str, Message]:
    return {
        n: s for n, s in trace.nodes.items() if handlers.is_latent(s) or handlers.is_observed(s)
    }


def _random_run(
    model: BoundModel, names: Collection[str], draw: Draw
) -> tuple[dict[str, Tensor], dict[str, Message]]:
    """A plain run with the named sites at any of their values, and the values of the others."""
    names = set(names)

    def choose(site: Message) -> Tensor:
        if site["name"] not in names:
            return draw[site["name"]] if site["name"] in draw else central_value(site, jitter=1.0)
        fn, site["infer"][_SUMMED] = site["fn"], True
        values = fn.enumerate_support(expand=False).reshape(-1, *fn.event_shape)
        site["infer"]["_position"] = position = torch.randint(len(values), fn.batch_shape)
        return values[position]

    sites = _terms(model.trace(handlers.Choose(choose), {}, model.example))
    return {name: sites[name]["value"] for name in model.sites if name not in names}, sites


def _require_same_terms(
    run: _Factors, factors: dict[str, Tensor], plain: dict[str, Message]
) -> None:
    chosen = {v: run.factor(n, plain[n]["infer"]["_position"]) for n, v in run.variables.items()}
    for name, cells in _log_probs(plain, _IMPOSSIBLE).items():
        axes = set(axes_of(factors[name]))
        if any(set(axes_of(chosen[axis])) - axes for axis in axes & chosen.keys()):
            raise _NotParallel(f"{name!r} reads a discrete site from outside that site's plate")
        found, wanted = at(factors[name], chosen), run.factor(name, _weighed(plain[name], cells))
        tolerance = 1e-8 if cells.dtype == torch.float64 else 1e-3
        if sorted(axes_of(found)) != sorted(axes_of(wanted)) or not torch.allclose(
            aligned(found, axes_of(wanted)), wanted, tolerance, tolerance, equal_nan=True
        ):
            raise _NotParallel(f"{name!r} does not broadcast along their values")


def _weighed(site: Message, cells: Tensor) -> Tensor:
    """As in Pyro's `TraceEnum_ELBO`, a mask leaves a summed site its own distribution.

    That sums to 1 where nothing reads it. With no term at all, each value would count in full.
    """
    mask = site["mask"]
    if mask is not None and _SUMMED in site["infer"]:
        mask = ~cells.isnan() | mask
    return dist.util.scale_and_mask(cells, site["scale"], mask)


def _log_probs(sites: dict[str, Message], floor: float) -> dict[str, Tensor]:
    """Each site's unscaled terms. The like sites of a loop are worked out together."""
    alike = defaultdict(list)
    for name, site in sites.items():
        fn = site["fn"]
        own = _held(fn).items() if type(fn) in _STACKABLE else ()
        shapes = tuple((key, tensor.shape) for key, tensor in own)
        alike[(type(fn), shapes, site["value"].shape) if shapes else name].append(name)
    found = {}
    for names in alike.values():
        fn, value = sites[names[0]]["fn"], sites[names[0]]["value"]
        if len(names) == 1:
            found[names[0]] = _bounded(fn, value).clamp_min(floor)
            continue
        ndim = max(len(fn.batch_shape), value.ndim)
        before = (slice(None), *(None,) * (ndim - len(fn.batch_shape)))
        held = [_held(sites[name]["fn"]) for name in names]
        fn = type(fn)(**{key: torch.stack([one[key] for one in held])[before] for key in held[0]})
        values = torch.stack([sites[name]["value"] for name in names])
        cells = _log_prob(fn, values[(slice(None), *(None,) * (ndim - value.ndim))])
        found |= dict(zip(names, cells.clamp_min(floor).unbind(), strict=True))
    return {name: found[name] for name in sites}


def _held(fn: Any) -> dict[str, Tensor]:
    """The arguments that it was made from. Of `probs` and `logits`, that is the first it holds."""
    held = {key: value for key, value in vars(fn).items() if key in fn.arg_constraints}
    return dict(list(held.items())[:1]) if held.keys() >= {"probs", "logits"} else held


def _log_prob(fn: Any, value: Tensor) -> Tensor:
    """A discrete site may switch a Poisson's rate to 0, where torch's gradient is NaN."""
    if type(fn) is not dist.Poisson:
        return fn.log_prob(value)
    off = fn.rate == 0
    cells = value * fn.rate.where(~off, 1.0).log() - fn.rate - (value + 1).lgamma()
    return cells.where(~(off & (value > 0)), -torch.inf)


def _bounded(fn: Any, value: Tensor) -> Tensor:
    """A formula carries on past its support, and a discrete site may move that."""
    plain = not isinstance(fn, dist.Unit | dist.MaskedDistribution)
    if not (plain and tensors_in(vars(handlers.elementwise(fn.support)))):
        return _log_prob(fn, value)
    with validation(False):
        return fn.log_prob(value).where(fn.support.check(value), -torch.inf)


class _Fix(handlers.Messenger):
    """Sets the latent sites in `values`, and hides all sites but the other latent ones."""

    def __init__(self, values: Draw) -> None:
        super().__init__()
        self.values = values

    def _pyro_sample(self, msg: Message) -> None:
        if msg["name"] in self.values:
            msg["value"] = self.values[msg["name"]]
        msg["stop"] = msg["name"] in self.values or not handlers.is_latent(msg)


@dataclass(frozen=True, eq=False)
class _OneAtATime(SummedOut):
    """One run for each joint value. `values` holds them, ``(run, ...)`` for each hidden site."""

    values: dict[str, Tensor]

    @classmethod
    def checked(cls, model: BoundModel, names: tuple[str, ...], why: Exception) -> "_OneAtATime":
        cells, nodes = {}, model.example_trace.nodes
        for name in names:
            fn = handlers.unwrapped(nodes[name]["fn"])
            own = fn.enumerate_support(expand=False).reshape(-1, *fn.event_shape)
            cells[name] = own, nodes[name]["value"].numel() // own[0].numel()
        digits = sum(count * math.log10(len(own)) for own, count in cells.values())
        scaled = any((torch.as_tensor(nodes[name]["scale"]) != 1).any() for name in names)
        if digits > math.log10(_MOST_RUNS) + 1e-9 or scaled:
            raise UnsupportedError(
                f"The latent site {names[0]!r} is discrete, and cannot be summed out. With all "
                f"values of the discrete sites at once the model fails: {str(why).rstrip('.')}. "
                f"One at a time they take 10^{digits:.1f} runs, and the limit is {_MOST_RUNS}. "
                "Read each discrete site inside its own plate, index with pyro.ops.indexing."
                "Vindex, put a chain in pyro.markov, or use uq.SVI(guide=...) with a guide that "
                "samples them."
            ) from why
        each = [
            [
                own[list(positions)].reshape(model.sites[name].shape)
                for positions in itertools.product(range(len(own)), repeat=count)
            ]
            for name, (own, count) in cells.items()
        ]
        joint = map(torch.stack, zip(*itertools.product(*each), strict=True))
        return cls.around(model, names, values=dict(zip(names, joint, strict=True)))

    @property
    def predicts_rows_apart(self) -> bool:
        return False

    def run(self, program: Callable[[], Any], weights: Tensor | None) -> None:
        pyro.factor(_SUM, self._totals(self._runs(program), weights).logsumexp(0))

    def recover(self, draw: Draw, most_probable: bool) -> dict[str, Tensor]:
        logits = self._totals(self._under(draw), self.batch.weights)
        if not most_probable:
            logits = logits - (-torch.rand(logits.shape, dtype=torch.float64).log()).log()
        return {name: values[logits.argmax()[None]][0] for name, values in self.values.items()}

    def left_out(self, draw: Draw) -> dict[str, Tensor]:
        runs, weights, found = self._under(draw), self.batch.weights, {}
        totals = self._totals(runs, weights, _NEGLIGIBLE)
        for name, site in runs[0].items():
            if site["is_observed"]:
                cells = [_bounded(r[name]["fn"], r[name]["value"]) for r in runs]
                own = torch.stack(cells).clamp_min(_NEGLIGIBLE)
                counted = torch.stack([_weighed(site, one) for one in own])
                if weights is not None and self.inner.is_row_term(site):
                    counted = counted * weights.reshape(-1, *(1,) * (own.ndim - 2))
                others = totals.reshape(-1, *(1,) * (own.ndim - 1)) - counted
                found[name] = (others.log_softmax(0) + own).logsumexp(0)
        return found

    def _under(self, draw: Draw) -> list[dict[str, Message]]:
        with self.points.using(draw), handlers.pinned(draw):
            return self._runs(lambda: self.inner.program(self.batch))

    def _runs(self, program: Callable[[], Any]) -> list[dict[str, Message]]:
        """The first run asks the handlers outside for the other latent sites."""
        runs = []
        others: dict[str, Tensor] = {}
        for values in zip(*self.values.values(), strict=True):
            with (
                _Fix(others | dict(zip(self.hidden, values, strict=True))),
                poutine.trace() as seen,
            ):
                program()
            runs.append(_terms(seen.trace))
            for name in runs[-1].keys() & set(self.hidden):
                runs[-1][name]["infer"] = runs[-1][name]["infer"] | {_SUMMED: True}
            if changing := runs[-1].keys() ^ runs[0].keys():
                raise InputError(
                    f"The model samples {min(changing)!r} for some values of {self.hidden[0]!r} "
                    "only. Sample every site on every run, and let the branch choose among them."
                )
            others = {name: runs[0][name]["value"] for name in self.sites}
        return runs

    def _totals(
        self, runs: list[dict[str, Message]], weights: Tensor | None, floor: float = -torch.inf
    ) -> Tensor:
        """``(run,)``, less the priors that the handlers outside have seen."""
        weights = self._weights_inside(weights)

        def total(site: Message) -> Tensor:
            if weights is not None and site["is_observed"] and self.inner.is_row_term(site):
                return (row_log_prob(site).clamp_min(floor) * weights).sum()
            return _weighed(site, _bounded(site["fn"], site["value"]).clamp_min(floor)).sum()

        totals = [torch.stack([total(site) for site in run.values()]).sum() for run in runs]
        return torch.stack(totals) - sum(total(runs[0][name]) for name in self.sites)
