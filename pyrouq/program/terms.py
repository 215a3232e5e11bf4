"""A site's log density taken apart: its cells, which of them count, and their rows."""

from typing import Any, NamedTuple

import pyro.distributions as dist
import torch
from torch import Tensor

from pyrouq.core import handlers


class Cells(NamedTuple):
    """One entry for each independent part of a site, whether or not ``to_event`` joins them."""

    log_prob: Tensor  # Unscaled, and 0 where masked.
    counted: Tensor
    scale: Tensor

    @classmethod
    def of(cls, site: handlers.Message, masked: bool = True) -> "Cells":
        base = handlers.unwrapped(site["fn"])
        log_prob = base.log_prob(site["value"])

        def aligned(value: Any, fn: Any) -> Tensor:
            value = torch.as_tensor(value)
            return value.reshape(value.shape + (1,) * (len(fn.event_shape) - len(base.event_shape)))

        fn = site["fn"]
        counted = aligned(True if site["mask"] is None else site["mask"], fn)
        scale = aligned(site["scale"], fn)
        while fn is not base:
            if isinstance(fn, dist.MaskedDistribution):
                counted = counted & aligned(handlers.mask_of(fn), fn)
            fn = fn.base_dist
        counted = counted if masked else torch.tensor(True)
        size = torch.broadcast_shapes(cell_shape(site), counted.shape, scale.shape)
        return cls(*(t.expand(size) for t in (log_prob.where(counted, 0.0), counted, scale)))

    @property
    def fitted(self) -> Tensor:
        """The terms as the density has them."""
        return self.log_prob * self.scale


def shape_of(site: handlers.Message) -> tuple[int, ...]:
    """That of the site's value, had it been drawn."""
    return tuple(torch.broadcast_shapes(site["fn"].shape(), torch.as_tensor(site["value"]).shape))


def cell_shape(site: handlers.Message) -> tuple[int, ...]:
    shape = shape_of(site)
    return shape[: len(shape) - len(handlers.unwrapped(site["fn"]).event_shape)]


def rows_first(fn: Any, shape: tuple[int, ...], axis: int) -> Any:
    """The distribution of cells with this shape, with the rows' axis moved to the front."""
    if not axis:
        return fn
    fn = handlers.unwrapped(fn).expand(shape)
    given = {name: vars(fn)[name] for name in fn.arg_constraints if name in vars(fn)}
    if "logits" in given:
        given.pop("probs", None)
    given = given or {name: getattr(fn, name) for name in fn.arg_constraints}
    return type(fn)(**{name: value.movedim(axis, 0) for name, value in given.items()})


def by_row(cells: Tensor, axis: int, n_rows: int | None = None) -> Tensor:
    """Sums over all other axes. A site with other than `n_rows` entries ends with the last row."""
    cells = cells.movedim(axis, 0)
    sums = cells if cells.ndim == 1 else cells.flatten(1).sum(-1)
    if n_rows is None or n_rows == len(sums):
        return sums
    return torch.cat([sums.new_zeros(max(0, n_rows - len(sums))), sums[-n_rows:]])
