"""What a model declares about its latent sites, and where inference starts them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributions import biject_to, constraints

from pyrouq.core.handlers import Message
from pyrouq.core.torch_internals import tensors_in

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
    transform = biject_to(fn.support)
    try:
        samples = transform.inv(fn.sample((25,))).detach().nan_to_num(0.0, 0.0, 0.0)
    except NotImplementedError:
        shape = transform.inverse_shape(fn.batch_shape + fn.event_shape)
        return transform(jitter * (2 * torch.rand(shape) - 1))
    median, spread = samples.median(0).values, samples.std(0)
    centre = median.where(median.abs() > 2 * spread, 0.0)
    return transform(centre + jitter * spread.clamp_max(1) * (2 * torch.rand_like(centre) - 1))
