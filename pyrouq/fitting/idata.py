"""A fit as a notebook wants it in ArviZ: small, labelled, and with the target under its name."""

from dataclasses import replace
from typing import Any, TypeVar

import xarray as xr

from pyrouq.errors import UnsupportedError, warn
from pyrouq.fitting import export
from pyrouq.fitting.arviz_compat import container, plots_every_draw
from pyrouq.fitting.labels import escape
from pyrouq.fitting.left_out import left_out_group
from pyrouq.fitting.state import FitState
from pyrouq.supervised import Supervised

_MOST_VALUES, _MOST_PLOTTED, _LEAST_DRAWS = 20_000_000, 1_100, 100

State = TypeVar("State", bound=FitState)


def idata(fit: FitState, quantities: xr.Dataset) -> Any:
    """`quantities` is the posterior. The groups with a value for each row hold the target alone."""
    groups = export.light_groups(fit) | {"posterior": quantities}
    if fit.has_rows:
        groups |= {name: _renamed(fit, group) for name, group in _of_rows(_thinned(fit)).items()}
    return container(groups)


def _of_rows(fit: FitState) -> dict[str, xr.Dataset]:
    bound, groups = fit.bound, export.groups(fit, None, ["posterior_predictive", "observed_data"])
    if bound.observed is not None:
        target = escape(bound.target_site or "y")
        groups = {name: group[[target]] for name, group in groups.items() if target in group}
    # On points or members, LOO would return the training likelihood.
    if fit.draws.kind in ("chains", "approximation") and not bound.not_a_likelihood:
        draws = fit.evaluator.resampled(max(1000, len(fit.evaluator)))
        try:
            groups["log_likelihood"], doubt = left_out_group(draws, fit.labeller)
        except UnsupportedError:
            return groups
        if doubt:
            warn(doubt)
    return groups


def _thinned(fit: State) -> State:
    """With as many draws as ArviZ plots in seconds, and as fit in memory for each row."""
    draws, rows = len(fit.evaluator), len(fit.bound.index)
    for_plots = -(-draws // _MOST_PLOTTED) if plots_every_draw() else 1
    step = max(for_plots, min(-(-draws * rows // _MOST_VALUES), draws // _LEAST_DRAWS))
    if step <= 1 or fit.draws.log_weights is not None:
        return fit
    if step > for_plots and draws // step < _MOST_PLOTTED // 2:
        warn(
            f"With {rows:,} rows, fit.idata keeps one draw in {step} for each row, so ArviZ's loo "
            "is less exact than uq.compare. fit.to_arviz() has all the draws."
        )
    samples = {name: values[:, ::step] for name, values in fit.draws.samples.items()}
    return replace(fit, draws=replace(fit.draws, samples=samples, stats={}))


def _renamed(fit: FitState, group: xr.Dataset) -> xr.Dataset:
    """A packaged model's site is always "y"."""
    names = fit.bound.target.names
    if not isinstance(fit.bound, Supervised) or len(names) > 1:
        return group
    return group.rename({"y": escape(names[0])})
