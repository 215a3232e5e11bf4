"""What a fit found: the quantities that are worth reading, in the user's units and labels."""

import warnings
from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from pyro import poutine
from torch import Tensor

from pyrouq.bnn.model import BoundBNN
from pyrouq.core.handlers import MODULE
from pyrouq.core.isolation import isolated, validation
from pyrouq.core.settings import check_probability
from pyrouq.data.batch import Batch
from pyrouq.errors import UnsupportedError
from pyrouq.fitting.arviz_compat import arviz
from pyrouq.fitting.coefficients import average_slopes, coefficients, link_of
from pyrouq.fitting.draws import Draws, resample
from pyrouq.fitting.effects import FEW_DRAWS, components, expected, row_weights, rows_to_average
from pyrouq.fitting.labels import escape, unescape
from pyrouq.fitting.state import FitState
from pyrouq.gp.bound import BoundGP
from pyrouq.gp.units import in_users_units
from pyrouq.heads.head import example_distribution
from pyrouq.prediction.decomposition import shared_size
from pyrouq.protocols import Component
from pyrouq.protocols.abilities import beside_modules
from pyrouq.protocols.component import attempt
from pyrouq.supervised import Supervised

_ROWS, _MANY_ROWS, _RELEVANCE_WORK, _MOST_RELEVANCES = 200, 4_000, 2_000_000, 100
_MOST_ENTRIES, _FEW_ROWS, _SHOWN_ROWS = 200, 30, 5

Quantities = dict[str, xr.DataArray]
"""Each has the draws as its first axis, ``draw``."""


def summary(fit: FitState, found: xr.Dataset, level: float) -> pd.DataFrame:
    """A line for each entry of the fit's `quantities`."""
    tail = (1 - check_probability(level)) / 2
    names = [label for name, values in found.items() for label in _labels(str(name), values)]
    shape = (found.sizes["chain"], found.sizes["draw"])
    each = [v.to_numpy().reshape(*shape, -1) for v in found.values()]
    values = np.concatenate([np.zeros((*shape, 0)), *each], -1)
    flat = values.reshape(shape[0] * shape[1], -1)
    table = pd.DataFrame({"mean": flat.mean(0)}, pd.Index(names, name="quantity"))
    table[["sd", "lower", "upper"]] = np.nan
    if len(flat) > 1 and names:
        table["sd"] = flat.std(0, ddof=1)
        table["lower"], table["upper"] = np.quantile(flat, [tail, 1 - tail], 0)
    if fit.draws.kind == "chains" and fit.draws.log_weights is None and names:
        table = table.assign(**_mixing(values))
    for name, value in _points(fit):
        table.loc[name, "mean"] = value
    table.attrs["note"] = found.attrs["note"]
    return table


def quantities(fit: FitState) -> xr.Dataset:
    """The draws behind `summary`, ``(chain, draw, ...)``."""
    bound, draws = fit.bound, fit.evaluator.resampled(max(1000, len(fit.evaluator)))
    with validation(False), torch.no_grad():
        if isinstance(bound, BoundGP):
            found, note = _of_process(fit, bound, draws)
        elif isinstance(bound, BoundBNN) and bound.is_linear:
            found, note = _of_linear(fit, bound, draws)
        elif isinstance(bound, BoundBNN) or (_is_net(bound) and bound.observed is not None):
            found, note = _of_net(fit, draws)
        else:
            sites = fit.posterior if draws is fit.evaluator else fit.labelled(draws)
            return _of_program(fit, sites)
    shape = (draws.chains, len(draws) // draws.chains)
    variables = {
        escape(name): xr.DataArray(
            np.asarray(v, np.float64).reshape(*shape, *v.shape[1:]),
            {escape(str(axis)): v[axis].to_numpy() for axis in v.dims[1:]},
            ["chain", "draw", *(escape(str(axis)) for axis in v.dims[1:])],
        )
        for name, v in found.items()
    }
    return xr.Dataset(
        variables, {"chain": range(shape[0]), "draw": range(shape[1])}, {"note": note}
    )


# Each kind of model.


def _of_linear(fit: FitState, bound: Supervised, draws: Draws) -> tuple[Quantities, str]:
    link = link_of(bound.head)
    found = coefficients(fit.inputs, draws, link)
    note = (
        f"The coefficients add up to {link.words}. Each is for one unit of its column, or for a "
        "level against the first level."
    )
    groups = _group_sds(bound, draws, link.unit)
    if fit.has_rows and _has_unasked_link(bound, link.words):
        slopes = average_slopes(fit.inputs, draws)
        found = slopes | {f"{name} (link)": values for name, values in (found | groups).items()}
        groups = {}
        note = (
            f"A column's own line is the change in the mean of {bound.target.names[0]} for one "
            "unit of it, or for a level against the first level, averaged over the training rows. "
            f"The lines marked (link) are the model's coefficients, which add up to {link.words}."
        )
    rest = groups | _noise(fit, draws)
    return found | {f"{k}_" if k in found else k: v for k, v in rest.items()}, note


def _has_unasked_link(bound: Supervised, words: str) -> bool:
    """Whether a measurement was given a head on the log scale, which the user did not choose."""
    numeric = bound.target.classes is None and len(bound.target.names) == 1
    counts = numeric and example_distribution(bound.head).support.is_discrete
    return bound.chose_head and numeric and not counts and words.startswith("the log")


def _of_process(fit: FitState, bound: BoundGP, draws: Draws) -> tuple[Quantities, str]:
    link = link_of(bound.head)
    found = {
        name: _array(values, axis, labels)
        for name, values, axis, labels in in_users_units(
            bound, draws.values, link.origin, link.unit
        )
    }
    note = (
        "Lengths are in the units of each input, and variances in the squared units of "
        + link.words
        + ", over each target's own variance" * (len(bound.target.names) > 1)
        + "."
    )
    return found | _group_sds(bound, draws, link.unit) | _noise(fit, draws), note


def _of_net(fit: FitState, draws: Draws) -> tuple[Quantities, str]:
    bound, found = fit.bound, _noise(fit, draws)
    if isinstance(bound, Supervised):
        found |= _group_sds(bound, draws, link_of(bound.head).unit)
    elif beside_modules(bound):
        found |= _beside_modules(fit, draws)
    else:  # Beside its weights, a hand-written net may have a few numbers that mean something.
        lone = [k for k, site in bound.sites.items() if not site.shape and not site.per_row]
        found |= {name: _array(draws.values[name]) for name in lone}
    note = "A net's weights mean nothing alone."
    if not fit.has_rows:
        return found, f"{note} Its relevances need the training rows, which this fit has not kept."
    draws, what = draws.for_new_rows(), "probabilities" if bound.target.classes else "mean"
    if 0 < len(fit.inputs.predictors) <= _MOST_RELEVANCES:
        note += (
            f" An input's relevance is the sd that it alone gives the predicted {what}, with the "
            "other inputs held still. An interval that includes 0 leaves any effect in doubt."
        )
        return found | {"relevance": _relevance(fit, draws)}, note
    values = torch.cat([expected(c) for _, c in components(draws, _some_rows(fit, draws))], 1)
    shown = _array(values[:, :_SHOWN_ROWS, -1], "example", range(min(_SHOWN_ROWS, values.shape[1])))
    return found | {"f_mean": shown}, f"{note} f_mean is the predicted {what} of a few rows."


def _beside_modules(fit: FitState, draws: Draws) -> Quantities:
    """The sites of a program that are none of its `random_module`s'."""
    nodes, sites = fit.bound.example_trace.nodes, fit.labelled(draws)
    own = [k for k in sites if MODULE not in nodes[unescape(str(k))]["infer"]]
    found = {}
    for name in (k for k in own if not _is_large(fit, str(k), sites[k])):
        axes = {unescape(str(axis)): sites[name][axis].to_numpy() for axis in sites[name].dims[2:]}
        values = sites[name].to_numpy().reshape(len(draws), *sites[name].shape[2:])
        found[unescape(str(name))] = xr.DataArray(values, axes, ["draw", *axes])
    return found


def _of_program(fit: FitState, sites: xr.Dataset) -> xr.Dataset:
    """Every site, but for those with a value for each of many rows, and very large ones."""
    large = [str(k) for k, v in sites.items() if _is_large(fit, str(k), v)]
    kept = sites[[name for name in sites if name not in large] or list(sites)]
    left = [unescape(name) for name in large if name not in kept]
    note = "These are the model's own sites."
    note += f" fit.posterior has the larger ones too: {', '.join(left)}." * bool(left)
    shape = fit.draws.shape if fit.draws.log_weights is None else (1, sites.sizes["draw"])
    kept = kept.assign_coords(chain=range(shape[0]), draw=range(shape[1]))
    return kept.astype(np.float64).assign_attrs(note=note)


def _is_large(fit: FitState, name: str, values: xr.DataArray) -> bool:
    n, site = len(fit.bound.index), fit.bound.sites.get(unescape(name))
    per_row = n in values.shape[2:] if site is None else site.per_row
    return values[0, 0].size > _MOST_ENTRIES or (n > _FEW_ROWS and per_row)


def _is_net(bound: Any) -> bool:
    return bool(bound.kind.judged_by == "predictions")


def _points(fit: Any) -> Iterator[tuple[str, float]]:
    """A hand-written statistical model's `pyro.param` sites."""
    if isinstance(fit.bound, Supervised) or (_is_net(fit.bound) and not beside_modules(fit.bound)):
        return
    for name, value in (fit.points if fit.draws.points else {}).items():
        if value.size <= _MOST_ENTRIES:
            labels = _labels(name, xr.DataArray(np.asarray(value)[None, None]))
            yield from zip(labels, np.ravel(value).tolist(), strict=True)


# What several kinds share.


def _noise(fit: FitState, draws: Draws) -> Quantities:
    """The head's own sites. Noise that changes from row to row is given as its root mean square."""
    bound, found = fit.bound, {}
    target, names = bound.target, bound.target.names
    if isinstance(bound, Supervised):
        with isolated(0, bound.dtype), poutine.block(), poutine.trace() as seen:
            bound.head.own_outputs()
        for name in (name for name in seen.trace.nodes if name in draws.values):
            values = draws.values[name].double().reshape(len(draws), -1)
            values = values * link_of(bound.head).unit if name in bound.head.in_units else values
            labels = names if values.shape[1] == len(names) else range(values.shape[1])
            found[name] = _array(values, "output" if labels is names else f"{name}_dim", labels)
    if "noise_sd" in found or target.classes or not fit.has_rows or _is_exact(bound):
        return found
    fresh = draws.for_new_rows()

    def variance(component: Component) -> Tensor:
        if component.discrete:
            raise UnsupportedError("Counts have no noise apart from their mean.")
        return torch.atleast_3d(component.aleatoric_var()).double()

    def root_mean_square() -> Tensor:
        rows, shares = rows_to_average(fit.inputs, fresh, variance)
        parts = components(fresh, fit.inputs.changed(rows, {}))
        each = torch.cat([variance(c).expand(len(draws), -1, -1) for _, c in parts], 1)
        return (each.mT @ shares).sqrt()

    noise = attempt(root_mean_square)
    return found if noise is None else {"noise_sd": _array(noise, "output", names)} | found


def _is_exact(bound: Any) -> bool:
    return isinstance(bound, BoundGP) and not bound.independent_rows


def _group_sds(bound: Supervised, draws: Draws, unit: Tensor) -> Quantities:
    """The sd between the groups of each grouping column, for the head's leading output."""
    n = len(bound.target.names)
    return {
        f"{name}_sd": _array(
            unit * draws.values[f"{name}_scale"][:, :n], "output", bound.target.names
        )
        for name in bound.groups.levels
    }


def _relevance(fit: FitState, draws: Draws) -> xr.DataArray:
    """By the change in the prediction when one column takes another row's value (Jansen 1999).

    All the draws meet on a sample of the rows, and a few draws on many rows correct its size.
    """
    inputs, rng = fit.inputs, np.random.default_rng(0)
    names, weights, few = inputs.predictors, row_weights(inputs), draws.thinned(FEW_DRAWS)
    most = int(np.clip(_RELEVANCE_WORK / len(draws) / len(names), 40, 2 * _ROWS))

    def changes(draws: Draws, rows: np.ndarray, donors: np.ndarray) -> Iterator[Tensor]:
        """``(draw, output, row)`` for each column."""

        def predicted(values: dict[str, Any]) -> Tensor:
            parts = components(draws, inputs.changed(rows, values))
            return torch.cat([expected(c).expand(len(draws), -1, -1) for _, c in parts], 1)

        before = predicted({})
        for name in names:
            change = (predicted({name: inputs.table[name].iloc[donors].to_numpy()}) - before).mT
            yield change.flatten(1)[:, None] if fit.bound.target.classes else change

    def size(change: Tensor) -> Tensor:
        return shared_size(change, change.new_full((len(change),), 1 / len(change))) / 2**0.5

    if draws.keeps_rows_together:
        rows = np.arange(len(weights))
        sizes = [size(change) for change in changes(draws, rows, rng.permutation(rows))]
    else:
        many = max(most, _MANY_ROWS * min(len(names), 20) // len(names))
        rows = rng.permutation(resample(many, weights.log()).numpy())
        donors = rng.permutation(rows)
        sample = rows[:most], donors[:most]
        each = changes(draws, *sample), changes(few, *sample), changes(few, rows, donors)
        sizes = [
            size(change) * (size(full).mean(0) / size(rough).mean(0)).nan_to_num(1.0, 1.0)
            for change, rough, full in zip(*each, strict=True)
        ]
    found = xr.DataArray(
        torch.stack(sizes, 1).numpy(), {"input": names}, ["draw", "input", "output"]
    )
    several = found.sizes["output"] > 1
    return found.assign_coords(output=list(fit.bound.target.names)) if several else found[..., 0]


def _some_rows(fit: FitState, draws: Draws) -> Batch:
    """Evenly spread training rows, with no known measurement error."""
    n = len(fit.bound.index)
    step = 1 if draws.keeps_rows_together else -(-n // _ROWS)
    return fit.inputs.changed(np.arange(0, n, step), {})


def _array(values: Tensor, axis: str = "", labels: Any = ()) -> xr.DataArray:
    """``(draw,)`` where there is one value, and otherwise ``(draw, axis)``."""
    flat = values.reshape(len(values), -1).numpy()
    if flat.shape[1] == 1:
        return xr.DataArray(flat[:, 0], dims=["draw"])
    return xr.DataArray(flat, {axis: list(labels)}, ["draw", axis])


def _labels(name: str, values: xr.DataArray) -> list[str]:
    """``name[label, ...]`` for each entry, as ArviZ writes it."""
    axes = [map(str, values[axis].to_numpy()) for axis in values.dims[2:]]
    return [unescape(name) + f"[{', '.join(at)}]" * bool(at) for at in product(*axes)]


def _mixing(values: np.ndarray) -> dict[str, np.ndarray]:
    """From ``(chain, draw, quantity)``."""
    az, data = arviz(), xr.Dataset({"v": (("chain", "draw", "k"), values)})
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")  # A constant has no R-hat.
        r_hat = az.rhat(data)["v"].values if len(values) > 1 else np.nan
        tail = az.ess(data, method="tail", prob=(0.05, 0.95))["v"].values
        return {"r_hat": r_hat, "ess_bulk": az.ess(data)["v"].values, "ess_tail": tail}
