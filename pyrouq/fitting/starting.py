"""Starting values that the user gives, as ``init=``."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributions import biject_to

from pyrouq.core import handlers
from pyrouq.core.isolation import validation
from pyrouq.data.frames import listing, numeric_array
from pyrouq.errors import InputError
from pyrouq.fitting.state import FitState
from pyrouq.protocols import BoundModel, Draw

_MOST = 8


def given_starts(bound: BoundModel, init: Any) -> list[dict[str, Tensor]]:
    """Values of some sites, for each chain in turn. A fit gives different draws to each."""
    if init is None:
        return []
    if isinstance(init, FitState):
        starts = _from_fit(bound, init)
    elif isinstance(init, Mapping):
        starts = [{name: _value(bound, name, value) for name, value in init.items()}]
    else:
        raise InputError(
            f"init is a {type(init).__name__}: give a dict of sites' values, or a Fit."
        )
    _require_in_support(bound, starts[0])
    return starts


def _from_fit(bound: BoundModel, fit: FitState) -> list[dict[str, Tensor]]:
    """Those of its sites that this model has in the same shape."""
    shapes = {name: site.shape for name, site in bound.sites.items()}
    shapes |= {name: tuple(value.shape) for name, value in bound.points.initial().items()}
    draws = fit.evaluator.thinned(_MOST)
    starts = [
        {**draws.points, **{k: v[i] for k, v in draws.values.items()}} for i in range(len(draws))
    ]
    shared = [name for name, value in starts[0].items() if shapes.get(name) == value.shape]
    if not shared:
        raise InputError(
            f"The fit given as init has no site in common with this model, which has "
            f"{listing(shapes)}. A site must have the same name and shape in both."
        )

    def cast(value: Tensor) -> Tensor:
        return value.to(bound.dtype) if value.is_floating_point() else value

    return [{name: cast(start[name]) for name in shared} for start in starts]


def _value(bound: BoundModel, name: str, value: Any) -> Tensor:
    if name not in bound.sites:
        raise InputError(
            f"init has {name!r}, which is not among the latent sites: {listing(bound.sites)}. A "
            "pyro.param starts at the value that the model gives it."
        )
    like = bound.example_trace.nodes[name]["value"]
    given = torch.tensor(numeric_array(value, f"init[{name!r}]")).to(like.dtype)
    if given.ndim and given.shape != like.shape:
        raise InputError(
            f"init[{name!r}] has shape {tuple(given.shape)}, and the site has {tuple(like.shape)}. "
            "Give that shape, or one number for all its entries."
        )
    return given.expand_as(like)


def _require_in_support(bound: BoundModel, start: Draw) -> None:
    with validation(False), torch.no_grad():
        nodes = bound.trace(
            handlers.pinned({**bound.central_draw, **start}), start, bound.example
        ).nodes
    for name in start.keys() & bound.sites.keys():
        support = nodes[name]["fn"].support
        inside = support.is_discrete or biject_to(support).inv(start[name]).isfinite().all()
        if not (support.check(start[name]).all() and inside):
            raise InputError(
                f"init[{name!r}] is not inside its support, {handlers.elementwise(support)}. "
                "Give a value away from its bounds."
            )
