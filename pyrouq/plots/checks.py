"""Plots of the checks.

Each takes the arguments of the check of its name, or that check's result. Curves on the same axes
are drawn over each other, under their `label`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from pyrouq import checks
from pyrouq.checks import Check
from pyrouq.errors import InputError
from pyrouq.plots.canvas import (
    BAND,
    BLUE,
    GREY,
    MOST_ROWS,
    ORANGE,
    RED,
    axes,
    finish,
    literal,
    name_rows,
    series,
    some_of,
)
from pyrouq.prediction import Prediction

_EXPECTED = "range for a calibrated model"


def calibration(pred: Prediction, y: Any, **options: Any) -> Axes:
    """`coverage` for numbers, and `reliability` for classes.

    Examples
    --------
    >>> calibration(Prediction.from_probs([0.2, 0.9]), [0, 1], label="mine").get_title()
    'Reliability diagram'
    """
    return (reliability if getattr(pred, "classes", None) else coverage)(pred, y, **options)


def coverage(
    pred: Any, y: Any = None, *, label: Any = None, ax: Axes | None = None, **options: Any
) -> Axes:
    """The share of targets inside each interval. Below the band, intervals are too narrow."""
    table, ax = result_of(checks.coverage, pred, y, **options).table, axes(ax)
    _against_diagonal(ax, table, label)
    return finish(ax, "Coverage", "level of the interval", "share of targets inside it")


def reliability(
    pred: Any, y: Any = None, *, label: Any = None, ax: Axes | None = None, **options: Any
) -> Axes:
    """Observed frequency against stated probability."""
    check, ax = result_of(checks.reliability, pred, y, **options), axes(ax)
    table, of_class = check.table, check.details["class"]
    style, first = series(ax, label, "observed")
    # Each curve has its own bins, and so its own bars.
    bars = {"color": BAND, "label": _EXPECTED} if first else {"color": style["color"], "alpha": 0.2}
    ax.vlines(table.expected, table.lower, table.upper, lw=7, zorder=1, **bars)
    ax.plot([0, 1], [0, 1], ":", color=GREY, lw=1)
    ax.plot(table.expected, table.observed, **style)
    what = "the predicted class" if of_class is None else literal(of_class)
    return finish(ax, "Reliability diagram", f"stated probability of {what}", "observed frequency")


def pit(
    pred: Any, y: Any = None, *, label: Any = None, ax: Axes | None = None, **options: Any
) -> Axes:
    """How the distribution of F(y) departs from uniform. A calibrated model stays in the band."""
    return _pit_plot(result_of(checks.pit, pred, y, **options), "PIT", label, ax)


def loo_pit(fit: Any, *, label: Any = None, ax: Axes | None = None, **options: Any) -> Axes:
    """As `pit`, on the training rows, each left out in turn."""
    return _pit_plot(result_of(checks.loo_pit, fit, **options), "LOO-PIT", label, ax)


def qq(
    pred: Any, y: Any = None, *, label: Any = None, ax: Axes | None = None, **options: Any
) -> Axes:
    """Sorted normalised errors against a standard normal's. Steep ends are heavy tails."""
    table, ax = result_of(checks.qq, pred, y, **options).table, axes(ax)
    _against_diagonal(ax, table, label, ls="")
    return finish(ax, "Q-Q plot of normalised errors", "normal quantile", "normalised error")


def error_detection(
    pred: Any,
    y: Any = None,
    by: Any = "total",
    *,
    label: Any = None,
    ax: Axes | None = None,
    **options: Any,
) -> Axes:
    """The ROC curve of uncertainty as a detector of errors."""
    return _roc(result_of(checks.error_detection, pred, y, by, **options), "errors", label, ax)


def ood_detection(
    familiar: Any,
    unfamiliar: Any = None,
    by: str = "epistemic",
    *,
    label: Any = None,
    ax: Axes | None = None,
    **options: Any,
) -> Axes:
    """The ROC curve of uncertainty as a detector of out-of-distribution rows."""
    check = result_of(checks.ood_detection, familiar, unfamiliar, by, **options)
    return _roc(check, "unfamiliar rows", label, ax)


def risk_coverage(
    pred: Any,
    y: Any = None,
    by: Any = "total",
    *,
    label: Any = None,
    ax: Axes | None = None,
    **options: Any,
) -> Axes:
    """The error that remains as the least sure rows are set aside."""
    check, ax = result_of(checks.risk_coverage, pred, y, by, **options), axes(ax)
    table, (style, first) = check.table, series(ax, label, "by uncertainty")
    if first:
        ax.axhline(table.risk.iloc[-1], ls=":", color=GREY, label="at random")
        ax.plot(table.kept, table.best, "--", color=GREY, label="best possible")
    ax.plot(table.kept, table.risk, markevery=0.1, **style)
    return finish(ax, "Risk against coverage", "share of rows kept", check.details["measure"])


def by_group(
    pred: Any, y: Any = None, by: Any = None, *, ax: Axes | None = None, **options: Any
) -> Axes:
    """Each group's coverage or accuracy. Of many columns, the least calibrated are shown."""
    check = result_of(checks.by_group, pred, y, by, **options)
    columns = check.table.p_value.groupby("by", sort=False).min().sort_values(kind="stable")
    table = check.table.loc[columns.index]
    table = table[table.p_value.rank(method="first").le(6) | (np.arange(len(table)) < MOST_ROWS)]
    ax, at, failed = axes(ax, len(table)), np.arange(len(table)), (table.fault != "").to_numpy()
    ax.hlines(at, table.lower, table.upper, color=BAND, lw=9, label="range for a calibrated model")
    ax.plot(table.expected, at, "|", color=GREY, ms=9, label="stated")
    ax.plot(table.observed[~failed], at[~failed], "o", color=BLUE, label="observed")
    if failed.any():
        ax.plot(table.observed[failed], at[failed], "X", ms=8, color=RED, label="miscalibrated")
    name_rows(ax, [f"{name}: {group}" for name, group in table.index])
    shown = some_of(len(table), len(check.table), "groups")
    shown += ", worst columns first" * bool(shown and failed.any())
    return finish(ax, "Calibration by group", check.details["measure"], below=True, subtitle=shown)


def baseline(
    pred: Any, y: Any = None, y_train: Any = None, *, ax: Axes | None = None, **options: Any
) -> Axes:
    """The model's scores as shares of those of a baseline that ignores the inputs."""
    table = result_of(checks.baseline, pred, y, y_train, **options).table
    table = table.rename({"accuracy": "error rate"})
    table.loc[table.index == "error rate"] = 1 - table.loc[table.index == "error rate"]
    ax, share = axes(ax, len(table)), (table.model / table.baseline).replace(np.inf, np.nan)
    bars = ax.barh(range(len(table)), share, 0.6, color=BLUE, label="model")
    ax.bar_label(bars, fmt="%.2f", padding=3, bbox={"fc": "white", "ec": "none", "pad": 0.5})
    ax.axvline(1, ls="--", color=GREY, label="baseline")
    ax.margins(x=0.12)
    name_rows(ax, table.index)
    return finish(
        ax, "Against the baseline", "share of the baseline's (less is better)", below=True
    )


def sampler_agreement(check: Check, *, ax: Axes | None = None) -> Axes:
    """A fit's epistemic sds against the sampler's. Below the band, the fit is too sure."""
    sds, ax = _given(check, "sampler_agreement").details["sds"], axes(ax)
    sds = sds[sds.sampler > 0].assign(fit=lambda table: table.fit.clip(table.sampler / 1000))
    ends = np.array([sds.sampler.min() / 1.3, sds.sampler.max() * 1.3])
    ax.fill_between(ends, ends / 2, ends * 2, color=BAND, label="within a factor of 2")
    ax.plot(ends, ends, ":", color=GREY, lw=1)
    for place, rows in sds.groupby("place", sort=False):
        ax.plot(rows.sampler, rows.fit, ls="", alpha=0.7, **series(ax, place, "")[0])
    ax.set(xscale="log", yscale="log")
    return finish(ax, "Agreement with the sampler", "sampler's epistemic sd", "fit's epistemic sd")


def sbc(check: Check, *, most: int = 4, ax: Axes | None = None) -> Axes:
    """The rank distributions of `uq.checks.sbc`, for the `most` least uniform quantities.

    A curve that rises, falls through zero and comes back means a posterior that is too narrow.
    """
    table, ax = _given(check, "sbc").table, axes(ax)
    for name in table.sort_values("p_value", kind="stable").index[:most]:
        _ecdf_difference(ax, check.details["curves"][name], name, "range for a correct method")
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
    table = check.table.nlargest(MOST_ROWS, "prior")
    ax, at = axes(ax, len(table)), np.arange(len(table))
    ax.plot(table.prior, at, "o", color=ORANGE, label="prior")
    ax.plot(table.likelihood, at, "s", color=BLUE, mfc="none", label="likelihood")
    ax.axvline(check.details["threshold"], ls="--", color=GREY, label="threshold")
    ax.set_xlim(left=0)
    name_rows(ax, table.index)
    shown = some_of(len(table), len(check.table), "quantities")
    return finish(ax, "Power-scaling sensitivity", "sensitivity", below=True, subtitle=shown)


def sobol(fit: Any, x: Any = None, *, ax: Axes | None = None, **options: Any) -> Axes:
    """The largest Sobol indices, each with its posterior interval."""
    check = result_of(checks.sobol, fit, x, **options)
    table = check.table.head(MOST_ROWS)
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
    shown = some_of(len(table), len(check.table), "inputs")
    return finish(ax, "Sobol sensitivity", xlabel, below=True, subtitle=shown)


def result_of(check: Callable[..., Check], first: Any, *args: Any, **options: Any) -> Check:
    """Run a check, unless `first` is already its result."""
    if not isinstance(first, Check):
        return check(first, *args, **options)
    if first.name != check.__name__:
        raise InputError(f"That is the result of {first.name}: plot it with uq.plots.{first.name}.")
    return first


def _given(check: Any, name: str) -> Check:
    if not isinstance(check, Check) or check.name != name:
        raise InputError(f"Give the result of uq.checks.{name}, which refits the model.")
    return check


def _against_diagonal(ax: Axes, table: Any, label: Any, **more: Any) -> None:
    style, first = series(ax, label, "observed")
    if first:
        ax.fill_between(table.expected, table.lower, table.upper, color=BAND, label=_EXPECTED)
        ax.plot(table.expected, table.expected, ":", color=GREY, lw=1)
    ax.plot(table.expected, table.observed, **style, **more)


def _ecdf_difference(ax: Axes, table: Any, label: Any, band: str = _EXPECTED) -> None:
    """An ECDF minus the uniform one, which magnifies what a diagonal would hide."""
    grid = np.r_[0, table.expected, 1]
    observed, lower, upper = (
        np.r_[0, table[name], 1] - grid for name in ("observed", "lower", "upper")
    )
    style, first = series(ax, label, "observed")
    if first:
        ax.fill_between(grid, lower, upper, color=BAND, label=band)
        ax.axhline(0, ls=":", color=GREY, lw=1)
    ax.plot(grid, observed, **style)


def _pit_plot(check: Check, title: str, label: Any, ax: Axes | None) -> Axes:
    _ecdf_difference(ax := axes(ax), check.table, label)
    return finish(ax, title, "predicted quantile", "share below it, minus expected", below=True)


def _roc(check: Check, what: str, label: Any, ax: Axes | None) -> Axes:
    style, first = series(ax := axes(ax), label, "uncertainty")
    style["label"] += f" (AUROC {check.details['auroc']:.2f})"
    if first:
        ax.plot([0, 1], [0, 1], ":", color=GREY, label="chance")
    ax.plot(check.table.false_alarms, check.table.detections, markevery=0.1, **style)
    return finish(
        ax, f"Detecting {what}", "share of other rows flagged", f"share of {what} flagged"
    )
