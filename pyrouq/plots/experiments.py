"""Pictures of the checks that compare groups, refit the model or vary its inputs."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from pyrouq import checks
from pyrouq.checks import Check
from pyrouq.errors import InputError
from pyrouq.plots.canvas import BAND, BLUE, GREY, ORANGE, RED, axes, finish, name_rows
from pyrouq.plots.curves import departure, result_of

_MOST_ROWS = 18


def by_group(
    pred: Any, y: Any = None, by: Any = None, *, ax: Axes | None = None, **options: Any
) -> Axes:
    """Each group's coverage or accuracy. Of many columns, the least calibrated are shown."""
    check = result_of(checks.by_group, pred, y, by, **options)
    columns = check.table.p_value.groupby("by", sort=False).min().sort_values(kind="stable")
    table = check.table.loc[columns.index]
    table = table[table.p_value.rank(method="first").le(6) | (np.arange(len(table)) < _MOST_ROWS)]
    ax, at, failed = axes(ax, len(table)), np.arange(len(table)), (table.fault != "").to_numpy()
    ax.hlines(at, table.lower, table.upper, color=BAND, lw=9, label="range for a calibrated model")
    ax.plot(table.expected, at, "|", color=GREY, ms=9, label="stated")
    ax.plot(table.observed[~failed], at[~failed], "o", color=BLUE, label="observed")
    if failed.any():
        ax.plot(table.observed[failed], at[failed], "X", ms=8, color=RED, label="miscalibrated")
    name_rows(ax, [f"{name}: {group}" for name, group in table.index])
    return finish(ax, "Calibration by group", check.details["measure"], below=True)


def baseline(
    pred: Any, y: Any = None, y_train: Any = None, *, ax: Axes | None = None, **options: Any
) -> Axes:
    """The model's scores as shares of those of a baseline that ignores the inputs."""
    table = result_of(checks.baseline, pred, y, y_train, **options).table
    table = table.rename({"accuracy": "error rate"})
    table.loc[table.index == "error rate"] = 1 - table.loc[table.index == "error rate"]
    ax, share = axes(ax, len(table)), (table.model / table.baseline).replace(np.inf, np.nan)
    bars = ax.barh(range(len(table)), share, 0.6, color=BLUE, label="model")
    ax.bar_label(bars, fmt="%.2f", padding=3)
    ax.axvline(1, ls="--", color=GREY, label="baseline")
    ax.margins(x=0.12)
    name_rows(ax, table.index)
    return finish(
        ax, "Against the baseline", "share of the baseline's (less is better)", below=True
    )


def sbc(check: Check, *, most: int = 4, ax: Axes | None = None) -> Axes:
    """The rank distributions of `uq.checks.sbc`, for the `most` least uniform quantities.

    A curve that rises, falls through zero and comes back means a posterior that is too narrow.
    """
    table, ax = _given(check, "sbc").table, axes(ax)
    for name in table.sort_values("p_value", kind="stable").index[:most]:
        departure(ax, check.details["curves"][name], name, "range for a correct method")
    title = "Simulation-based calibration"
    return finish(ax, title, "rank of the true value", "share below it, minus expected", below=True)


def disentanglement(check: Check, *, ax: Axes | None = None) -> Axes:
    """How each part moved in each experiment of `uq.checks.disentanglement`."""
    table = _given(check, "disentanglement").table.iloc[1:]
    ax, at = axes(ax, 2 * len(table)), np.arange(len(table))
    for shift, part, colour, hatch in (
        (-0.19, "aleatoric", ORANGE, "//"),
        (0.19, "epistemic", BLUE, ""),
    ):
        ratio = table[f"{part}_ratio"].clip(1e-3, 1e6)
        ax.barh(
            at + shift, ratio - 1, 0.36, left=1, color=colour, hatch=hatch, ec="white", label=part
        )
    ax.axvline(1, color=GREY, lw=1)
    ax.set_xscale("log", base=2)
    ax.xaxis.set_major_formatter("×{x:g}")
    name_rows(ax, [f"{name} ({row.outcome})" for name, row in table.iterrows()])
    return finish(ax, "Does each part move as it should?", "change from the plain fit", below=True)


def prior_sensitivity(fit: Any, *, ax: Axes | None = None, **options: Any) -> Axes:
    """How far each quantity moves when the prior, or the likelihood, is raised to a power."""
    check = result_of(checks.prior_sensitivity, fit, **options)
    table = check.table.nlargest(_MOST_ROWS, "prior")
    ax, at = axes(ax, len(table)), np.arange(len(table))
    ax.plot(table.prior, at, "o", color=ORANGE, label="prior")
    ax.plot(table.likelihood, at, "s", color=BLUE, mfc="none", label="likelihood")
    ax.axvline(check.details["threshold"], ls="--", color=GREY, label="threshold")
    ax.set_xlim(left=0)
    name_rows(ax, table.index)
    return finish(ax, "Power-scaling sensitivity", "sensitivity", below=True)


def sobol(fit: Any, x: Any = None, *, ax: Axes | None = None, **options: Any) -> Axes:
    """The largest Sobol indices, each with its posterior interval."""
    check = result_of(checks.sobol, fit, x, **options)
    table = check.table.head(_MOST_ROWS)
    ax, at = axes(ax, len(table) * 3 // 2), np.arange(len(table))
    for shift, kind, colour, marker, label in (
        (-0.15, "total", BLUE, "o", "with interactions"),
        (0.15, "first", ORANGE, "s", "alone"),
    ):
        ax.hlines(at + shift, table[f"{kind}_lower"], table[f"{kind}_upper"], color=colour)
        ax.plot(table[kind], at + shift, marker, ms=5, color=colour, label=label)
    name_rows(ax, table.index)
    ax.set_xlim(left=-0.02)
    xlabel = f"share of the prediction's variance ({check.details['level']:.0%} intervals)"
    return finish(ax, "Sobol sensitivity", xlabel, below=True)


def _given(check: Any, name: str) -> Check:
    if not isinstance(check, Check) or check.name != name:
        raise InputError(f"Give the result of uq.checks.{name}, which refits the model.")
    return check
