"""Calibration and detection curves.

Each takes the arguments of the check of its name, or that check's result. Calls on the same axes
are drawn over each other, under their `label`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from pyrouq import checks
from pyrouq.checks import Check
from pyrouq.errors import InputError
from pyrouq.plots.canvas import BAND, GREY, axes, finish, literal, series
from pyrouq.prediction import Prediction

_EXPECTED = "range for a calibrated model"


def result_of(check: Callable[..., Check], first: Any, *args: Any, **options: Any) -> Check:
    """Run a check, unless `first` is already its result."""
    if not isinstance(first, Check):
        return check(first, *args, **options)
    if first.name != check.__name__:
        raise InputError(f"That is the result of {first.name}: plot it with uq.plots.{first.name}.")
    return first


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
    return _departure(result_of(checks.pit, pred, y, **options), "PIT", label, ax)


def loo_pit(fit: Any, *, label: Any = None, ax: Axes | None = None, **options: Any) -> Axes:
    """As `pit`, on the training rows, each left out in turn."""
    return _departure(result_of(checks.loo_pit, fit, **options), "LOO-PIT", label, ax)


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


def _against_diagonal(ax: Axes, table: Any, label: Any, **more: Any) -> None:
    style, first = series(ax, label, "observed")
    if first:
        ax.fill_between(table.expected, table.lower, table.upper, color=BAND, label=_EXPECTED)
        ax.plot(table.expected, table.expected, ":", color=GREY, lw=1)
    ax.plot(table.expected, table.observed, **style, **more)


def departure(ax: Axes, table: Any, label: Any, band: str = _EXPECTED) -> None:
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


def _departure(check: Check, title: str, label: Any, ax: Axes | None) -> Axes:
    departure(ax := axes(ax), check.table, label)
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
