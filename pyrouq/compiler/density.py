"""A bound model's log density, as a function of one unconstrained vector, by running Pyro.

log p(z, data) = log prior + log |Jacobian| + Σ weight × log-likelihood of each row.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.distributions import biject_to, constraints

from pyrouq.compiler.compile import Compile, Kernel
from pyrouq.core import handlers
from pyrouq.core.cached import cached_property
from pyrouq.core.isolation import validation
from pyrouq.core.torch_internals import tensors_in
from pyrouq.core.vectorize import map_draws
from pyrouq.data.batch import Batch
from pyrouq.errors import FitError, InputError
from pyrouq.protocols import BoundModel
from pyrouq.protocols.sites import central_value

_START_TRIES = 50

_BOUNDS = (
    constraints.greater_than,
    constraints.greater_than_eq,
    constraints.less_than,
    constraints.interval,
    constraints.half_open_interval,
)


@dataclass(frozen=True)
class Layout:
    """The order, shapes and dtypes of the tensors in a flat vector."""

    shapes: dict[str, tuple[int, ...]]
    dtypes: dict[str, torch.dtype]

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> "Layout":
        shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        return cls(shapes, {name: tensor.dtype for name, tensor in tensors.items()})

    @property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes.values()]

    @property
    def size(self) -> int:
        return sum(self.sizes)

    def split(self, flat: Tensor) -> dict[str, Tensor]:
        """``(..., size)`` to ``(..., *shape)`` for each name."""
        parts = zip(self.shapes.items(), flat.split(self.sizes, -1), strict=True)
        lead = flat.shape[:-1]
        return {n: part.reshape(lead + shape).to(self.dtypes[n]) for (n, shape), part in parts}

    def join(self, tensors: Mapping[str, Tensor], dtype: torch.dtype) -> Tensor:
        """One value for each name, to ``(size,)``."""
        parts = [tensors[name].reshape(-1).to(dtype) for name in self.shapes]
        return torch.cat(parts) if parts else torch.zeros(0, dtype=dtype)


@dataclass(frozen=True, eq=False)
class Density:
    """log p(z, data), where z holds the latent sites, unconstrained, and then the point sites.

    Attributes
    ----------
    compile
        The user's choice, for whatever is built on this density.
    fixed
        Point values that are held, and so are no part of z.
    kernels
        What has been compiled for it so far.
    init
        Starting values of some sites, for each chain in turn.
    """

    model: BoundModel
    compile: Compile = "auto"
    fixed: Mapping[str, Tensor] = field(default_factory=dict)
    kernels: dict[Any, Kernel] = field(default_factory=dict, repr=False)
    init: tuple[Mapping[str, Tensor], ...] = field(default=(), kw_only=True, repr=False)

    @cached_property
    def gradients(self) -> dict[int, Any]:
        """Its compiled gradients, by the rows in one evaluation."""
        return {}

    @cached_property
    def layout(self) -> Layout:
        return Layout.of(self._unconstrained(self.model.example_trace.nodes) | self._free_points)

    @property
    def dim(self) -> int:
        return self.layout.size

    @property
    def n_latent(self) -> int:
        """How many of z's entries, from the first, are latent."""
        return self.dim - sum(value.numel() for value in self._free_points.values())

    def holding(self, points: Mapping[str, Tensor]) -> "Density":
        """The density of the latent sites alone, with the point sites at these values."""
        return replace(self, fixed={k: v.detach().clone() for k, v in points.items()}, kernels={})

    def terms(self, z: Tensor, batch: Batch | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """The log prior, the log Jacobian and the batch's log-likelihood, by running Pyro."""
        batch = self.model.batch if batch is None else batch
        trace, log_jacobian = self._run(z, batch)
        prior, likelihood = split_log_density(trace, self.model.is_row_term, batch.weights)
        return prior, log_jacobian, likelihood

    def log_prob(self, z: Tensor, jacobian: bool = True) -> Tensor:
        """Differentiable to any order. Without `jacobian`, its mode is the constrained MAP."""
        prior, log_jacobian, likelihood = self.terms(z)
        return prior + likelihood + (log_jacobian if jacobian else 0)

    def draw(self, z: Tensor) -> dict[str, Tensor]:
        """One z as a draw: latent sites constrained, and all point sites. Differentiable."""
        return {**self.fixed, **self.points(z), **self._latents(z)}

    def points(self, z: Tensor) -> dict[str, Tensor]:
        """The point sites' part of ``(..., dim)``."""
        return {k: v for k, v in self.layout.split(z).items() if k in self._free_points}

    def constrain(self, z: Tensor) -> dict[str, Tensor]:
        """The latent sites of ``(..., dim)``, as ``(..., *shape)``."""
        if not self.model.sites:
            return {}
        with torch.no_grad():
            values = map_draws(self._latents, z.reshape(-1, self.dim))
        return {k: v.reshape(z.shape[:-1] + v.shape[1:]).contiguous() for k, v in values.items()}

    def unconstrain(self, values: Mapping[str, Tensor], jitter: float = 0.0) -> Tensor:
        """A draw as z. Sites that it lacks take central values, and point sites their first."""

        def choose(site: handlers.Message) -> Tensor:
            return values[site["name"]] if site["name"] in values else central_value(site, jitter)

        points = {name: values.get(name, first) for name, first in self._free_points.items()}
        with torch.no_grad(), validation(False):
            sites = self._latent_sites(choose, {**self.fixed, **points})
        return self.layout.join(self._unconstrained(sites) | points, self.model.dtype)

    def start(self, chains: int, is_finite: Callable[[Tensor], bool] | None = None) -> Tensor:
        """``(chain, dim)``: independent random starts, each with a finite density and gradient.

        `is_finite` is a quicker test of that than running Pyro.
        """
        return torch.stack(
            [self._one_start(i, is_finite or self._is_finite) for i in range(chains)]
        )

    def _is_finite(self, z: Tensor) -> bool:
        z = z.detach().requires_grad_()
        with validation(False), torch.enable_grad():
            value = sum(self.terms(z, self._start_rows), z.new_zeros(()))
            grad = torch.autograd.grad(value + 0 * z.sum(), z)[0]
        return bool(value.isfinite() and grad.isfinite().all())

    def _one_start(self, chain: int, is_finite: Callable[[Tensor], bool]) -> Tensor:
        given = self.init[chain % len(self.init)] if self.init else {}
        for attempt in range(_START_TRIES):
            with suppress(torch.linalg.LinAlgError):
                z = self.unconstrain({**self.model.start(), **given}, jitter=1 + attempt / 5)
                if is_finite(z):
                    return z.detach()
        if given:
            raise FitError("The log density or its gradient is not finite at init. Give others.")
        self.validate(self.unconstrain(self.model.start(), jitter=1))
        raise FitError(
            f"The log density or its gradient was not finite at any of {_START_TRIES} starting "
            "points. Look for a log, a square root or a division that can meet 0 or a negative "
            "value, and give positive quantities a prior with positive support."
        )

    def validate(self, z: Tensor) -> None:
        """One run with Pyro's checks on, as compiled code has none."""
        try:
            with torch.no_grad():
                with validation(False):
                    trace, _ = self._run(z, self._start_rows)
                for site in filter(handlers.is_observed, trace.nodes.values()):
                    require_in_support(site, self.model.index)
                with validation(not _has_nan(trace, self._start_rows)):
                    self.terms(z, self._start_rows)
        except InputError:
            raise
        except (ValueError, torch.linalg.LinAlgError) as error:
            raise InputError(f"Pyro rejects the model at its starting values: {error}") from error

    @cached_property
    def _start_rows(self) -> Batch:
        """All the rows, unless the model may be too large to run on them at once."""
        whole = self.model.kind.optimizer == "lbfgs" or not self.model.independent_rows
        return (
            self.model.batch if whole and self.model.batch.n_rows <= 10**5 else self.model.example
        )

    @cached_property
    def _free_points(self) -> dict[str, Tensor]:
        return {k: v for k, v in self.model.points.initial().items() if k not in self.fixed}

    def _latents(self, z: Tensor) -> dict[str, Tensor]:
        values = self.layout.split(z)
        points = {**self.fixed, **{name: values[name] for name in self._free_points}}
        sites = self._latent_sites(lambda s: biject_to(s["fn"].support)(values[s["name"]]), points)
        return {name: sites[name]["value"] for name in self.model.sites}

    def _latent_sites(
        self, choose: Callable[[handlers.Message], Tensor], points: Mapping[str, Tensor]
    ) -> dict[str, handlers.Message]:
        """Runs the program only as far as its last latent site, and so spares the likelihood."""
        sites: dict[str, handlers.Message] = {}

        def keep(site: handlers.Message) -> Tensor:
            if site["name"] not in self.model.sites:
                raise _changing_sites(site["name"])
            sites[site["name"]] = {**site, "value": choose(site)}
            if len(sites) == len(self.model.sites):
                raise _AllSeen
            return sites[site["name"]]["value"]

        with suppress(_AllSeen):
            self.model.trace(handlers.Choose(keep), points, self.model.example)
        for name in self.model.sites.keys() - sites.keys():
            raise _changing_sites(name)
        return sites

    def _unconstrained(self, nodes: Mapping[str, handlers.Message]) -> dict[str, Tensor]:
        sites = [nodes[name] for name in self.model.sites]
        return {s["name"]: biject_to(s["fn"].support).inv(s["value"].detach()) for s in sites}

    def _run(self, z: Tensor, batch: Batch) -> tuple[Any, Tensor]:
        values, log_jacobians = self.layout.split(z), {}

        def constrain(site: handlers.Message) -> Tensor:
            name = site["name"]
            if name not in self.model.sites:
                raise _changing_sites(name)
            # Looked up on every run, since a site's support may depend on earlier sites.
            transform = biject_to(site["fn"].support)
            value = transform(values[name])
            log_jacobians[name] = transform.log_abs_det_jacobian(values[name], value).sum()
            return value

        points = {**self.fixed, **{name: values[name] for name in self._free_points}}
        trace = self.model.trace(handlers.Choose(constrain), points, batch)
        for name in self.model.sites.keys() - log_jacobians.keys():
            raise _changing_sites(name)
        return trace, sum(log_jacobians.values(), z.new_zeros(())).double()


class _AllSeen(Exception):
    """Ends a run of the program."""


def _changing_sites(name: str) -> InputError:
    return InputError(
        f"The model samples the site {name!r} on some runs and not on others. Sample every latent "
        "site before any branch, and let the branch choose which of them to use."
    )


def split_log_density(
    trace: Any, is_row_term: Callable[[handlers.Message], bool], weights: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The log prior, and the weighted log-likelihood of the rows, each in float64."""
    prior = likelihood = torch.zeros((), dtype=torch.float64)
    for site in trace.nodes.values():
        observed = handlers.is_observed(site)
        if observed and is_row_term(site):
            terms = row_log_prob(site)
            likelihood = likelihood + (terms if weights is None else terms * weights).sum().double()
        elif observed or handlers.is_latent(site):
            prior = prior + _log_prob(site).sum().double()
    return prior, likelihood


def row_log_prob(site: handlers.Message) -> Tensor:
    """``(row,)``, also where the rows were made one event with ``to_event``."""
    fn = site["fn"]
    while isinstance(fn, torch.distributions.Independent) and not fn.batch_shape:
        fn = fn.base_dist
    terms = _log_prob({**site, "fn": fn})
    return terms if terms.ndim == 1 else terms.reshape(len(terms), -1).sum(-1)


def require_in_support(site: handlers.Message, rows: Sequence[Any]) -> None:
    """Refuse an observed value that the site's distribution cannot give, and name its row."""
    if handlers.is_factor(site):
        return
    fn, value = handlers.unwrapped(site["fn"]), torch.atleast_1d(site["value"])
    outside, counted = ~fn.support.check(site["value"]), handlers.site_mask(site)
    counted = counted.reshape(counted.shape[: max(counted.ndim - len(fn.event_shape), 0)])
    if outside.shape != torch.broadcast_shapes(outside.shape, counted.shape):
        return
    outside = torch.atleast_1d(outside & counted)
    if outside.any():
        place = tuple(outside.nonzero()[0].tolist())
        row = rows[place[0]] if len(value) == len(rows) else place[0]
        raise InputError(
            f"The site {site['name']!r} observes {value[place[: value.ndim]].tolist()} in row "
            f"{row}, which a {type(fn).__name__} cannot give. Correct that value, or choose "
            "another distribution."
        )


def _has_nan(trace: Any, batch: Batch) -> bool:
    """Pyro's checks would refuse one, although the model masks it."""
    masked = [s for s in trace.nodes.values() if handlers.is_observed(s) and handlers.is_masked(s)]
    held = batch, [vars(handlers.unwrapped(site["fn"])) for site in masked]
    return any(t.layout == torch.strided and t.isnan().any() for t in tensors_in(held))


def _log_prob(site: handlers.Message) -> Tensor:
    """As Pyro's, but −inf where its checks would raise: they are off, and formulas carry on."""
    fn = handlers.unwrapped(site["fn"])
    checks = [(getattr(fn, "support", None), site["value"])] if site["is_observed"] else []
    if not isinstance(fn, torch.distributions.Normal):  # Its log of the scale already fails.
        learnt = {name: t for name, t in vars(fn).items() if getattr(t, "requires_grad", False)}
        checks += [(rule, learnt[n]) for n, rule in _arg_constraints(fn).items() if n in learnt]
    log_prob = handlers.site_log_prob(site)
    if handlers.is_masked(site):
        return log_prob
    for rule, value in checks:
        if isinstance(rule, _BOUNDS) and value.is_floating_point():
            log_prob = log_prob + torch.where(rule.check(value), 0.0, -torch.inf).sum()
    return log_prob


def _arg_constraints(fn: Any) -> dict[str, Any]:
    try:
        return dict(fn.arg_constraints)
    except (AttributeError, NotImplementedError):
        return {}
