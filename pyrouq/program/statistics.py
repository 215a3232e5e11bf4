"""Summaries that a model takes of its own rows, such as ``x.mean()``, held at their fitted values.

A slope on ``x - x.mean()`` was learnt about the training mean, so new rows must be centred by that.
"""

import inspect
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyrouq.core import handlers
from pyrouq.core.isolation import isolated
from pyrouq.core.torch_internals import map_tensors, tensors_in
from pyrouq.data.batch import Batch
from pyrouq.program.account import PARAMETER, POINT, PRIOR_TERM, SiteRole
from pyrouq.program.terms import Cells
from pyrouq.protocols.sites import central_value

HELD = "statistics"
"""Among a batch's extras: what gives the `Statistics` to run the model in."""

# Of integers, these are places on their scale, where a sum is a count.
_EXTREMES = {"min", "max", "amin", "amax", "aminmax", "median"}
REDUCTIONS = _EXTREMES | {"mean", "std", "var", "std_mean", "var_mean", "quantile", "sum", "norm"}
REDUCTIONS |= {"nanmean", "nanmedian", "nanquantile", "nansum", "linalg_norm", "linalg_vector_norm"}


class Statistics(TorchFunctionMode):
    """Inside it, a held reduction returns its value. A call is known by its place in the code."""

    def __init__(self, held: dict[Any, Any] | None = None) -> None:
        super().__init__()
        self.held = held or {}
        self.seen: dict[Any, tuple[Tensor, Any]] = {}
        self._calls: Counter[Any] = Counter()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, rows = getattr(func, "__name__", ""), None
        if name in REDUCTIONS:
            rows = next(iter(tensors_in(args)), None)
        if rows is None or not (rows.is_floating_point() or _is_extreme(name, rows)):
            return func(*args, **(kwargs or {}))
        caller: Any = inspect.currentframe().f_back  # type: ignore[union-attr]
        place = caller.f_code.co_filename, caller.f_lineno, caller.f_lasti
        self._calls[place] += 1
        key = place, self._calls[place]
        if key in self.held:
            return self.held[key]
        self.seen[key] = rows, func(*args, **(kwargs or {}))
        return self.seen[key][1]


def under(mode: Statistics, batch: Batch) -> Batch:
    """For one run. The program enters the mode last, so that it sees the model's own calls."""
    return batch.with_extras(**{HELD: lambda: mode})


def _is_extreme(name: str, rows: Tensor) -> bool:
    return name in _EXTREMES and rows.dtype != torch.bool


def statistics_of(
    trace: Callable[[handlers.Choose, Batch], Any],
    batch: Batch,
    roles: Mapping[str, SiteRole],
) -> dict[Any, Any]:
    """The reductions of data over the rows that new rows' sites are worked out from.

    One that only sizes a site, as ``int(group.max()) + 1`` does, is left to follow the rows.
    """
    found = _over_rows(trace, batch)
    held = {key: result for key, (_, result) in found.items()}
    if not held:
        return {}
    with isolated(0, torch.get_default_dtype()):  # A slope of 0 would hide what it multiplies.
        nodes = trace(handlers.Choose(partial(central_value, jitter=1.0)), batch).nodes
    values = {name: site["value"] for name, site in nodes.items() if handlers.is_latent(site)}
    names = [k for k, site in roles.items() if site.role not in (PARAMETER, POINT, PRIOR_TERM)]

    def terms(moved: dict[Any, Any]) -> dict[Any, Tensor]:
        cells = {}
        with suppress(Exception):  # The user's code, on a value that it may not take.
            nodes = trace(handlers.pinned(values), under(Statistics(held | moved), batch)).nodes
            for name, site in ((name, nodes[name]) for name in names):
                with suppress(RuntimeError):  # The site has another size.
                    derived = handlers.is_deterministic(site)
                    own = site["value"] if derived else Cells.of(site, masked=False).log_prob
                    cells[name, site["fn"].shape(), own.shape] = own.nan_to_num()
        return cells

    def matters(place: Any, sign: int) -> bool:
        after = terms({key: _moved(*found[key], sign) for key in found if key[0] == place})
        return any(not before[key].equal(after[key]) for key in before.keys() & after.keys())

    before = terms({})
    places = {
        place for place in {key[0] for key in held} if matters(place, 1) or matters(place, -1)
    }
    return {key: result for key, result in held.items() if key[0] in places}


def _over_rows(
    trace: Callable[[handlers.Choose, Batch], Any], batch: Batch
) -> dict[Any, tuple[Tensor, Any]]:
    """The reductions that take less on fewer rows and give as much, and read no latent."""

    def tracked(site: handlers.Message) -> Tensor:
        value = central_value(site).detach()
        return value.requires_grad_(value.is_floating_point())

    def seen(rows: slice) -> dict[Any, tuple[Tensor, Any]]:
        mode = Statistics()
        with suppress(Exception), torch.enable_grad():
            trace(handlers.Choose(tracked), under(mode, batch.take(rows)))
        return mode.seen

    def shapes(value: Any) -> list[Any]:
        return [tensor.shape for tensor in tensors_in(value)]

    half = batch.n_rows // 2
    parts = [seen(rows) for rows in (slice(-1), slice(half), slice(half, None))]
    return {
        key: (rows, result)
        for key, (rows, result) in seen(slice(None)).items()
        if rows.numel() and not rows.requires_grad
        if any(rows.shape != part[key][0].shape for part in parts if key in part)
        if all(shapes(result) == shapes(part[key][1]) for part in parts if key in part)
    }


def _moved(rows: Tensor, result: Any, sign: int) -> Any:
    """By half the rows' range, so that it crosses some of them."""
    low, high = rows.nan_to_num(0, 0, 0).aminmax()
    return map_tensors(lambda value: value + sign * (1 + int(high - low) // 2), result)
