"""A Pyro program's sites: where inference starts them, and how running the program finds them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from pyro import poutine
from torch import Tensor
from torch.distributions import biject_to, constraints

from pyrouq.core import handlers
from pyrouq.core.handlers import Message
from pyrouq.core.isolation import cached_property, isolated, validation
from pyrouq.core.points import Points
from pyrouq.core.torch_internals import tensors_in
from pyrouq.data.batch import Batch

ROW = "row"
"""The name of the plate, and of the dimension, of data rows."""

Draw = Mapping[str, Tensor]
"""One value for each latent site (constrained) and each point site (unconstrained)."""


@dataclass(frozen=True)
class Site:
    """A latent or deterministic site.

    Attributes
    ----------
    dims
        For each axis, the name of its plate, or None.
    per_row
        True where there is a value for each row, so that new rows need new values.
    """

    shape: tuple[int, ...]
    dims: tuple[str | None, ...]
    per_row: bool = False
    discrete: bool = False

    @classmethod
    def of(cls, site: Message, per_row: bool = False) -> "Site":
        shape = tuple(site["value"].shape)
        dims: list[str | None] = [None] * len(shape)
        for frame in site["cond_indep_stack"]:
            for axis in _axes(frame, site):
                if -axis <= len(shape) and shape[axis] == frame.size:
                    dims[axis] = dims[axis] or frame.name
                    break
        return cls(shape, tuple(dims), per_row, bool(site["fn"].support.is_discrete))


def _axes(frame: Any, site: Message) -> list[int]:
    if not frame.vectorized:
        return []
    # `pyro.deterministic` calls its whole value one event, so a plate may also count from the end.
    return [frame.dim - site["fn"].event_dim, frame.dim]


@biject_to.register(constraints.MixtureSameFamilyConstraint)
def _to_mixture_support(support: Any) -> Any:
    """Torch has no map for a mixture, so none could be a prior."""
    if tensors_in(list(vars(support.base_constraint).values())):
        raise NotImplementedError("A latent mixture's components must all have the same support.")
    return biject_to(support.base_constraint)


def central_value(site: Message, jitter: float = 0.0) -> Tensor:
    """A place to start a site from, moved by up to `jitter` in unconstrained space.

    It is unconstrained 0 where the prior allows that, as a vague or improper one does, and
    otherwise the prior's median.
    """
    fn = site["fn"]
    if fn.support.is_discrete:
        return fn.sample()
    if 0 in fn.shape():
        return torch.zeros(fn.shape())
    transform = biject_to(fn.support)
    try:
        samples = transform.inv(fn.sample((25,))).detach().nan_to_num(0.0, 0.0, 0.0)
    except NotImplementedError:
        shape = transform.inverse_shape(fn.batch_shape + fn.event_shape)
        return transform(jitter * (2 * torch.rand(shape) - 1))
    median, spread = samples.median(0).values, samples.std(0)
    centre = median.where(median.abs() > 2 * spread, 0.0)
    return transform(centre + jitter * spread.clamp_max(1) * (2 * torch.rand_like(centre) - 1))


class TracedProgram(ABC):
    """All that is found by running a Pyro program, and so need not be declared."""

    batch: Batch
    dtype: torch.dtype

    @abstractmethod
    def program(self, batch: Batch) -> None: ...

    @abstractmethod
    def is_row_term(self, site: Message) -> bool: ...

    @property
    @abstractmethod
    def independent_rows(self) -> bool: ...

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

    def holding(self, points: Draw) -> AbstractContextManager[Any]:
        """Fitted point values; with none, Pyro's own store, so that stock Pyro can train them."""
        return self.points.using(points) if points else nullcontext()
