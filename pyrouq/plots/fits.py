"""Plots of a fit as a whole. For traces and posteriors of parameters, use ArviZ."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from pyrouq.checks.calibration import output_column
from pyrouq.errors import UnsupportedError
from pyrouq.fitting import Fit
from pyrouq.fitting.export import groups
from pyrouq.fitting.loo import check_fit
from pyrouq.plots.canvas import BLUE, ORANGE, axes, finish, literal, name_rows, series

_SOURCES = {"prior_predictive": ORANGE, "posterior_predictive": BLUE}


def prior_posterior(fit: Fit, *, output: str | None = None, ax: Axes | None = None) -> Axes:
    """The training targets against data sets simulated from the prior and from the posterior.

    Bands hold 90% of the simulated data sets at each point. The prior's should be wide, without
    being absurd, and the posterior's should hold the data (Gabry et al. 2019).
    """
    check_fit(fit).require_rows("This plot")
    target = fit.bound.target
    found = groups(fit, names=[*_SOURCES, "observed_data"])
    if "posterior_predictive" not in found:
        raise UnsupportedError("This model has no target for each row to simulate.")
    column, n = output_column(target, output), len(fit.bound.index)

    def data_sets(group: str) -> np.ndarray:
        (values,) = found[group].values()
        return values.to_numpy().reshape(-1, n, len(target.names))[..., column]

    observed, ax = data_sets("observed_data")[0], axes(ax, 2 * len(target.classes or ()))
    pad = 0.5 * np.ptp(observed) or 1.0
    grid = np.linspace(observed.min() - pad, observed.max() + pad, 300)
    at = np.arange(len(target.classes or ()))

    def summary(y: np.ndarray) -> np.ndarray:
        if target.classes:
            return np.bincount(y.astype(int), minlength=len(at)) / n
        return np.sort(y).searchsorted(grid, "right") / n

    for shift, (group, colour) in zip((-0.15, 0.15), _SOURCES.items(), strict=True):
        if group in found:
            lower, upper = np.quantile([summary(y) for y in data_sets(group)], [0.05, 0.95], 0)
            style: dict[str, Any] = {
                "color": colour,
                "alpha": 0.45,
                "label": group.replace("_", " "),
            }
            if target.classes:
                ax.hlines(at + shift, lower, upper, lw=8, **style)
            else:
                ax.fill_between(grid, lower, upper, lw=0, **style)
    title = "Prior and posterior predictive"
    if target.classes:
        ax.plot(summary(observed), at, "|", ms=22, mew=2, color="black", label="data")
        name_rows(ax, target.classes)
        return finish(ax, title, "share of rows", below=True)
    ax.plot(grid, summary(observed), color="black", lw=1.2, label="data")
    return finish(ax, title, literal(target.names[column]), "share of rows below")


def losses(fit: Fit, *, label: Any = None, ax: Axes | None = None) -> Axes:
    """An optimiser's loss. The view leaves out the first steep fall, to show the end."""
    if check_fit(fit).losses is None:
        raise UnsupportedError(
            f"{fit.info['method']!r} has no loss: use az.plot_trace(fit.idata) for a sampler."
        )
    values = np.asarray(fit.losses, dtype=float)
    style, first = series(ax := axes(ax), label, fit.info["method"])
    lines = ax.plot(values, color=style["color"], lw=1)
    lines[0].set(label=style["label"], gid=style["gid"])
    late = values[len(values) // 20 :]
    late = late[np.isfinite(late)]
    if late.size and (span := np.ptp(late)) > 0:
        ends = [late.min() - 0.1 * span, late.max() + 0.5 * span, *(() if first else ax.get_ylim())]
        ax.set_ylim(min(ends), max(ends))
    return finish(ax, "Training loss", "checkpoint", "loss")
