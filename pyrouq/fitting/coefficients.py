"""A linear model's coefficients, by column and level, in the user's units.

They are read off the model's own predictions at a few rows that differ in one column each, so they
hold whatever the prior, the method and the layout of the weights.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import xarray as xr
from pyro import poutine
from torch import Tensor

from pyrouq.bnn.model import BoundBNN
from pyrouq.core.handlers import unwrapped
from pyrouq.core.isolation import isolated
from pyrouq.core.vectorize import map_draws
from pyrouq.data.batch import Batch
from pyrouq.data.familiar import as_numbers
from pyrouq.errors import UnsupportedError
from pyrouq.fitting.draws import Draws
from pyrouq.fitting.effects import components, expected, median_of, rows_to_average
from pyrouq.fitting.inputs import Inputs
from pyrouq.heads import Head
from pyrouq.heads.wrapper import Wrapper
from pyrouq.protocols import Component
from pyrouq.protocols.component import attempt, in_units
from pyrouq.supervised import Supervised


def _log_median(component: Component) -> Tensor:
    """Of a log-normal, whose mean is not linear where its spread changes."""
    fn = unwrapped(component.distribution())
    try:
        return fn.icdf(torch.tensor(0.5, dtype=torch.float64)).log()
    except NotImplementedError:
        raise UnsupportedError("This distribution has no median in closed form.") from None


def _log_odds(component: Component) -> Tensor:
    logs = component.probs().log()
    return logs[..., 1:] - logs[..., :1]


def _cumulative_log_odds(component: Component) -> Tensor:
    probs = component.probs()
    return probs[..., 1:].sum(-1).log() - probs[..., 0].log()


_LINKS: dict[str, Callable[[Component], Tensor]] = {
    "the mean of {y}": lambda c: c.mean(),
    "the log of the mean of {y}": lambda c: c.mean().log(),
    "the log of the median of {y}": _log_median,
    "the log-odds of the mean of {y}": lambda c: c.mean().logit(),
    "the log-odds against {first}": _log_odds,
    "the log-odds of a class above {first}": _cumulative_log_odds,
    "the median of {y}": median_of,
}


class Link(NamedTuple):
    """The scale on which a head is linear in the model's outputs.

    `apply` takes raw outputs ``(draw, row, k)`` to it. A raw output of 0 is `origin` there, and 1
    is one `unit` further.
    """

    words: str
    apply: Callable[[Tensor], Tensor]
    origin: Tensor
    unit: Tensor


def link_of(head: Head) -> Link:
    """The first link that is found to be affine; failing that, as in a mixture, raw outputs."""
    inner = head
    wrappers: list[str] = []
    while isinstance(inner, Wrapper):
        inner, wrappers = inner.head, [*wrappers, type(inner).__name__]
    n, target = inner.n_outputs, inner.target

    def at(link: Callable[[Component], Tensor], raw: Tensor) -> Tensor:
        own = torch.cat([raw[..., :n], raw[..., head.n_outputs :]], -1)
        return torch.atleast_3d(link(in_units(inner.component(own, Batch()), target)))

    line = torch.zeros(1, 5, head.n_outputs, dtype=torch.float64)
    line[0, :3] = torch.outer(torch.tensor([-0.2, 0.3, 0.8]), torch.linspace(1, 2, head.n_outputs))
    line[0, 4, : len(target.names)] = 1.0
    with isolated(0), poutine.block():
        line = head.extend(line)
    for name, link in _LINKS.items():
        if (found := attempt(partial(at, link, line))) is None:
            continue
        low, middle, high, origin, moved = found[0]
        if ((high + low - 2 * middle).abs() < 1e-5 * (high - low).abs()).all():
            words = name.format(
                y=" and ".join(target.names), first=repr((target.classes or "y")[0])
            )
            words += ", before its bounds are applied" * ("Bounded" in wrappers)
            words += ", apart from the extra zeros" * ("ZeroInflated" in wrappers)
            unit = (moved - origin).abs()[: len(target.names)]
            return Link(words, partial(at, link), origin, unit)
    words = "the head's raw outputs, on the standardised scale"
    return Link(words, lambda raw: raw[..., :n], torch.zeros(1), torch.ones(1))


def coefficients(inputs: Inputs, draws: Draws, link: Link) -> dict[str, xr.DataArray]:
    """``(draw, [level,] [output])`` by name, on the scale of the `link`.

    Each is the change for one unit of a number, or for a level against the first level.
    """
    bound = inputs.bound
    assert isinstance(bound, BoundBNN)
    rows, terms = _probes(inputs)
    batch = inputs.changed(np.zeros(len(rows), int), {k: v.to_numpy() for k, v in rows.items()})
    # The intercept is that of an average group.
    zeros = {f"{name}_raw" for name in bound.groups.levels}
    draws = replace(draws, values={k: v * (k not in zeros) for k, v in draws.values.items()})
    with draws.running():
        raw = map_draws(lambda draw: draws.outputs(draw, batch), draws.values).double()
        eta = link.apply(bound.with_curves(raw, batch))
    axis, labels = _outputs_of(bound, eta.shape[-1])

    def labelled(values: Tensor, **levels: Any) -> xr.DataArray:
        array = xr.DataArray(values.numpy(), dims=["draw", *levels, axis], coords=levels)
        return array.squeeze(axis) if len(labels) == 1 else array.assign_coords({axis: labels})

    change, intercept, found = eta - eta[:, :1], eta[:, 0], {}
    for term in terms:
        if term.levels:
            found[term.name] = labelled(change[:, term.rows], **{f"{term.name}_level": term.levels})
        else:
            slope = change[:, term.rows[0]] / term.step
            found[term.name], intercept = labelled(slope), intercept - slope * term.at
    return {"Intercept": labelled(intercept), **found}


def average_slopes(inputs: Inputs, draws: Draws) -> dict[str, xr.DataArray]:
    """As `coefficients`, but of one target's mean, and so averaged over the training rows."""
    table, found = inputs.table, {}
    rows, shares = rows_to_average(inputs, draws, expected)  # On a log link, slopes are as means.

    def mean(name: str, values: Any) -> Tensor:
        parts = components(draws, inputs.changed(rows, {name: values}))
        return torch.cat([expected(component)[..., 0] for _, component in parts], 1) @ shares

    for term in _probes(inputs)[1]:
        if term.levels:
            first, *others = (mean(term.name, v) for v in table[term.name].cat.categories)
            levels = {f"{term.name}_level": term.levels}
            changes = torch.stack(others, 1) - first[:, None]
            found[term.name] = xr.DataArray(changes.numpy(), levels, ["draw", *levels])
        elif term.name in table:
            cells, step = table[term.name], term.step / 20
            at = np.nan_to_num(as_numbers(cells.to_frame())[rows, 0], nan=term.at)
            low, high = (mean(term.name, [_like(cells, v) for v in at + s]) for s in (-step, step))
            found[term.name] = xr.DataArray(((high - low) / 2 / step).numpy(), dims=["draw"])
    return found


class _Term(NamedTuple):
    """Which probes show one term: a number moved by `step` from `at`, or each of some `levels`."""

    name: str
    rows: list[int]
    step: float = 1.0
    at: float = 0.0
    levels: list[str] | None = None


def _probes(inputs: Inputs) -> tuple[pd.DataFrame, list[_Term]]:
    """A base row, and copies of it with one cell changed. The base has what fills an empty cell."""
    bound: Any = inputs.bound
    table, encoder = inputs.table[inputs.predictors], bound.encoder
    known = {column.name: column for column in encoder.columns}
    base, changes, terms = {}, [{}], []  # type: ignore[var-annotated]

    def probe(name: str, values: Any) -> list[int]:
        changes.extend({name: value} for value in values)
        return list(range(len(changes) - len(values), len(changes)))

    for name, cells in table.items():
        name = str(name)
        if cells.dtype == "category":
            base[name], *others = cells.cat.categories
            if others:
                terms.append(_Term(name, probe(name, others), levels=[str(v) for v in others]))
        else:
            values = as_numbers(cells.to_frame())
            at = known[name].fill[0] if name in known else float(np.median(values))
            step = float(np.nanstd(values)) or float(encoder.scale[encoder.sources.index(name)])
            base[name] = _like(cells, at)
            terms.append(_Term(name, probe(name, [_like(cells, at + step)]), step, at))
        if name in known and known[name].indicator:
            terms.append(_Term(f"{name} is missing", probe(name, [None])))
    return pd.DataFrame([base | change for change in changes]), terms


def _like(cells: pd.Series, number: float) -> Any:
    """A number as the column holds it: dates and durations are counted in days."""
    if cells.dtype.kind not in "mM":
        return number
    span = pd.Timedelta(round(number * 86_400_000), "ms")
    return span if cells.dtype.kind == "m" else pd.Timestamp(0, unit="s") + span


def _outputs_of(bound: Supervised, n: int) -> tuple[str, list[str]]:
    target = bound.target
    if target.classes and n == len(target.classes) - 1:
        return "class", [str(label) for label in target.classes[1:]]
    return "output", list(target.names) if n == len(target.names) else list(map(str, range(n)))
