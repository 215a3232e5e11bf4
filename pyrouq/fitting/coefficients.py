"""A linear model's coefficients, by column and level, in the user's units.

They are read off the model's own predictions at a few rows that differ in one column each, so they
hold whatever the prior, the method and the layout of the weights.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from pyrouq.core.handlers import unwrapped
from pyrouq.core.vectorize import map_draws
from pyrouq.data.batch import Batch
from pyrouq.data.familiar import as_numbers
from pyrouq.fitting.draws import Draws
from pyrouq.fitting.inputs import Inputs
from pyrouq.protocols import Component
from pyrouq.protocols.component import attempt
from pyrouq.supervised import Supervised


def _log_median(component: Component) -> Tensor:
    """Of a log-normal, whose mean is not linear where its spread changes."""
    fn = unwrapped(component.distribution())
    try:
        return fn.icdf(torch.tensor(0.5, dtype=torch.float64)).log()
    except NotImplementedError:
        return component.mean().log()


def _log_odds(component: Component) -> Tensor:
    logs = component.probs().log()
    return logs[..., 1:] - logs[..., :1]


def _cumulative_log_odds(component: Component) -> Tensor:
    probs = component.probs()
    return probs[..., 1:].sum(-1).log() - probs[..., 0].log()


_LINKS: dict[str, Callable[[Component], Tensor]] = {
    "the mean of {y}": lambda c: c.mean(),
    "the log of the median of {y}": lambda c: _log_median(c),
    "the log of the mean of {y}": lambda c: c.mean().log(),
    "the log-odds of the mean of {y}": lambda c: c.mean().logit(),
    "the log-odds against {first}": _log_odds,
    "the log-odds of a class above {first}": _cumulative_log_odds,
    "the median of {y}": lambda c: c.quantile(0.5),
}


class Coefficients(NamedTuple):
    """`values` are ``(draw, [level,] [output])`` by name, and add up to `link`.

    `unit` is the change in `link` for one unit of the model's raw output.
    """

    values: dict[str, xr.DataArray]
    link: str
    unit: Tensor


def coefficients(inputs: Inputs, draws: Draws) -> Coefficients:
    """Each is the change for one unit of a number, or for a level against the first level."""
    bound = inputs.bound
    assert isinstance(bound, Supervised)
    rows, terms = _probes(inputs)
    batch = inputs.changed(np.zeros(len(rows), int), {k: v.to_numpy() for k, v in rows.items()})
    if batch.offset is not None:
        batch = batch._replace(offset=torch.zeros_like(batch.offset))
    # The intercept is that of an average group.
    zeros = {f"{name}_raw" for name in bound.groups.levels}
    draws = replace(draws, values={k: v * (k not in zeros) for k, v in draws.values.items()})
    with draws.running():
        raw = map_draws(lambda draw: draws.outputs(draw, batch), draws.values).double()
        link, eta, unit = _linear_predictor(bound, raw, batch)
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
    classes = bound.target.classes or ("",)
    words = link.format(y=" and ".join(bound.target.names), first=repr(classes[0]))
    return Coefficients({"Intercept": labelled(intercept), **found}, words, unit)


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


def _linear_predictor(bound: Supervised, raw: Tensor, batch: Batch) -> tuple[str, Tensor, Tensor]:
    """The first link that is affine in the head's raw outputs, and its ``(draw, row, k)`` values.

    Where there is none, as for a mixture, they are the raw outputs themselves.
    """
    n = bound.head.n_outputs

    def at(outputs: Tensor, link: Callable[[Component], Tensor]) -> Tensor | None:
        component = bound.predictive(lambda draw, _: draw["raw"], {"raw": outputs}, batch)
        return attempt(lambda: torch.atleast_3d(link(component)))

    line = raw[:1].repeat(4, 1, 1)
    line[:, :, :n] = torch.tensor([-0.2, 0.3, 0.8, 0.3])[:, None, None] * torch.linspace(1, 2, n)
    line[3, :, : len(bound.target.names)] += 1.0
    for name, link in _LINKS.items():
        if (found := at(line, link)) is None:
            continue
        low, middle, high, moved = found[:, 0]
        straight = (high + low - 2 * middle).abs() < 1e-5 * (high - low).abs()
        if straight.all() and (eta := at(raw, link)) is not None:
            return name, eta, (moved - middle).abs().max()
    return "the head's raw outputs, on the standardised scale", raw[..., :n], torch.tensor(1.0)


def _outputs_of(bound: Supervised, n: int) -> tuple[str, list[str]]:
    target = bound.target
    if target.classes and n == len(target.classes) - 1:
        return "class", [str(label) for label in target.classes[1:]]
    return "output", list(target.names) if n == len(target.names) else list(map(str, range(n)))
