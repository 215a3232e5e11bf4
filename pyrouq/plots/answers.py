"""Plots of what a fit found: effects, importances, and observed against predicted."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from pyrouq import checks
from pyrouq.checks.calibration import output_column
from pyrouq.errors import InputError
from pyrouq.fitting import Fit
from pyrouq.fitting.inputs import tidy
from pyrouq.fitting.loo import check_fit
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
from pyrouq.plots.checks import result_of
from pyrouq.prediction import Prediction
from pyrouq.prediction.prediction import check_prediction
from pyrouq.protocols.component import attempt

_MOST_CURVES, _MOST_TICKS, _MOST_POINTS, _MOST_CLASSES = 6, 300, 1000, 12


def effect(
    fit: Fit,
    column: Any,
    values: Any = None,
    by: Any = None,
    *,
    output: Any = None,
    level: float = 0.9,
    draws: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """`Fit.effect`, with its credible band, and with where the training rows are.

    A number has ticks for the rows along its axis, and a label has its count. `output` picks one
    of several targets, or one of more than two classes.

    Examples
    --------
    >>> import pyrouq as uq
    >>> x = pd.DataFrame({"dose": np.linspace(0, 10, 50)})
    >>> y = 3 * x.dose + np.random.default_rng(0).normal(size=50)
    >>> fit = uq.fit(uq.BNN(hidden=[], head=uq.heads.Gaussian()), x, y, method="laplace", seed=0)
    >>> effect(fit, "dose").get_title()
    'Effect of dose'
    """
    check_fit(fit).require_rows("An effect")
    name = fit.inputs.name_of(column)
    cells, shown = tidy(fit.inputs.table[name]), ""
    labels, counts = cells.dtype == "category", cells.value_counts()
    if labels and values is None and len(counts) > MOST_ROWS:
        values = counts.index[:MOST_ROWS].tolist()
        shown = f"the {MOST_ROWS} commonest of {len(counts):,} levels"
    table, what = _one_output(fit, fit.effect(name, values, by, level=level, draws=draws), output)
    curves = [("", table)]
    if table.index.nlevels > 1:
        keys = table.index.droplevel(-1).to_flat_index()
        prefix = f"{by}: " * (by is not None)
        curves = [(f"{prefix}{key}", table[keys == key]) for key in keys.unique()]
        shown = shown or some_of(_MOST_CURVES, len(curves), "curves")
    curves, at = curves[:_MOST_CURVES], curves[0][1].index.get_level_values(-1)
    ax = axes(ax, len(at) * labels)
    alone = "a point estimate" if table.lower.isna().all() else f"mean, with {level:.0%} interval"
    for i, (label, part) in enumerate(curves):
        style, _ = series(ax, label or None, alone)
        if labels:
            rows = np.arange(len(at)) + 0.6 * ((i + 0.5) / len(curves) - 0.5)
            ax.hlines(rows, part.lower, part.upper, color=style["color"])
            ax.plot(part["mean"].to_numpy(), rows, ls="", **style)
        else:
            part, along = part.iloc[at.argsort()], at.sort_values()
            ax.fill_between(along, part.lower, part.upper, color=style["color"], alpha=0.25, lw=0)
            style["marker"] = "o" * (len(at) < 9)
            ax.plot(along, part["mean"].to_numpy(), **style)
    title = f"Effect of {literal(name, 36)}"
    if labels:
        name_rows(ax, [f"{str(value)[:30]} ({counts[value]:,})" for value in at])
        # Long names leave little room for long numbers.
        ax.locator_params("x", nbins=4, min_n_ticks=3)
        return finish(ax, title, what, "level (rows)", True, shown)
    _rug(ax, cells)
    return finish(ax, title, literal(name), what, True, shown)


def _one_output(fit: Fit, table: pd.DataFrame, output: Any) -> tuple[pd.DataFrame, str]:
    """The lines for `output`, and what they are of."""
    target = fit.bound.target
    choices = list(target.classes or target.names)
    kind = "probability" if target.classes else "mean"
    if output is not None and output not in choices:
        raise InputError(f"output={output!r}: choose from {choices}.")
    if len(choices) > (2 if target.classes else 1):
        if output is None:
            return table, kind
        return table.xs(output, level=-2), f"{kind} of {literal(output, 30)}"
    if output not in (None, choices[-1]):
        flipped = (1 - table).rename(columns={"lower": "upper", "upper": "lower"})
        return flipped, f"{kind} of {literal(output, 30)}"
    return table, f"{kind} of {literal(choices[-1], 30)}"


def _rug(ax: Axes, cells: pd.Series) -> None:
    """Ticks for the rows. Of a few distinct values, each has a bar as tall as its count."""
    counts, low = cells.value_counts(), ax.get_xaxis_transform()
    if len(counts) <= 40:
        at, heights = counts.index, 0.01 + 0.09 * counts.to_numpy() / counts.max()
    else:
        ordered = cells.dropna().sort_values()
        picks = np.linspace(0, len(ordered) - 1, min(len(ordered), _MOST_TICKS)).round().astype(int)
        # Thinning must not empty a stretch of the axis that has rows, as in a long tail.
        stretch = ((ordered - ordered.iloc[0]) / (ordered.iloc[-1] - ordered.iloc[0])).to_numpy()
        picks = np.union1d(picks, np.unique((stretch * _MOST_TICKS).round(), return_index=True)[1])
        at, heights = pd.Index(ordered.iloc[picks]), np.full(len(picks), 0.04)
    bottom, top = ax.get_ylim()
    width = 3 if len(counts) <= 40 else 0.7
    ax.vlines(at, 0, heights, color=GREY, lw=width, alpha=0.6, transform=low, label="training rows")
    ax.set_ylim(bottom - 1.2 * heights.max() * (top - bottom), top)


def importance(
    fit: Any, x: Any = None, y: Any = None, *, ax: Axes | None = None, **options: Any
) -> Axes:
    """What each input adds to the others, and what closely related inputs add together."""
    check = result_of(checks.importance, fit, x, y, **options)
    table = check.table.head(MOST_ROWS)
    ax, at, shared = axes(ax, len(table)), np.arange(len(table)), (table.related != "").to_numpy()
    ax.axvline(0, color=GREY, lw=1)
    ax.hlines(at, table.lower, table.upper, color=BLUE)
    label = f"alone ({check.details['level']:.0%} interval)"
    ax.plot(table.importance.to_numpy(), at, "o", ms=5, color=BLUE, label=label)
    if shared.any():
        together = table.together.to_numpy()[shared]
        ax.plot(together, at[shared], "s", color=ORANGE, mfc="none", label="with related inputs")
    name_rows(ax, table.index)
    xlabel = f"rise in {check.details['score']} when scrambled"
    shown = some_of(len(table), len(check.table), "inputs")
    return finish(ax, "Importance", xlabel, below=True, subtitle=shown)


def observed_predicted(
    pred: Prediction,
    y: Any,
    *,
    output: str | None = None,
    level: float = 0.9,
    ax: Axes | None = None,
) -> Axes:
    """Each row's target against its prediction and interval. Classes get a table of counts.

    Examples
    --------
    >>> observed_predicted(Prediction.from_gaussians([0.0, 1.0], 1.0), [0.5, 3.0]).get_xlabel()
    'predicted median of y'
    """
    values, ax = check_prediction(pred).rows.read(y).numpy(), axes(ax)
    if pred.classes:
        return _confusion(ax, pred, values)
    column = output_column(pred.target, output)
    rows = np.sort(np.random.default_rng(0).permutation(len(pred))[:_MOST_POINTS])

    def pick(found: Any) -> np.ndarray:
        return np.asarray(found).reshape(len(pred), -1)[rows, column]

    # A count's median moves in steps, which would hide the rows behind one another.
    mean = attempt(lambda: pred.mean) if pred.chunks.first.component.discrete else None
    centre, seen = pick(pred.quantile(0.5) if mean is None else mean), pick(values)
    outside = np.zeros(len(rows), bool)
    if ends := attempt(lambda: pred.interval(level)):
        lower, upper = map(pick, ends)
        outside = (seen < lower) | (seen > upper)
        ax.vlines(centre, lower, upper, color=BAND, lw=1.2, zorder=1, label=f"{level:.0%} interval")
    ax.locator_params("x", nbins=6)
    span = [centre.min(), centre.max()]
    ax.plot(span, span, ":", color="black", lw=1, label="observed = predicted")
    ax.plot(centre[~outside], seen[~outside], "o", ms=3, color=BLUE, alpha=0.7, label="observed")
    if outside.any():
        ax.plot(centre[outside], seen[outside], "x", ms=4, color=RED, label="outside its interval")
    name, shown = literal(pred.target.names[column], 30), some_of(len(rows), len(pred), "rows")
    xlabel = f"predicted {'median' if mean is None else 'mean'} of {name}"
    return finish(ax, "Observed against predicted", xlabel, f"observed {name}", True, shown)


def _confusion(ax: Axes, pred: Prediction, codes: np.ndarray) -> Axes:
    classes = pred.classes or ()
    counts = np.zeros((len(classes), len(classes)), int)
    np.add.at(counts, (codes, pred.probs.to_numpy().argmax(1)), 1)
    kept = np.sort(np.argsort(-counts.sum(1), kind="stable")[:_MOST_CLASSES])
    counts, names = counts[np.ix_(kept, kept)], [literal(classes[k], 16) for k in kept]
    ax.pcolormesh(range(len(kept)), range(len(kept)), counts, cmap="Blues", vmin=0)
    for (row, column), count in np.ndenumerate(counts):
        colour = "white" if count > 0.6 * counts.max() else "black"
        ax.text(column, row, f"{count:,}", ha="center", va="center", color=colour)
    slant: dict[str, Any] = {"rotation": 45, "ha": "right"} if len(kept) > 4 else {}
    ax.set_xticks(range(len(kept)), names, **slant)
    ax.set_yticks(range(len(kept)), names)
    shown = some_of(len(kept), len(classes), "classes")
    title = "Observed against predicted: counts of rows"
    return finish(ax, title, "most probable class", "observed class", subtitle=shown)
