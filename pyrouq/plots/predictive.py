"""Plots of predictions."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from pyrouq.checks.calibration import output_column
from pyrouq.core.settings import check_count
from pyrouq.data.frames import as_array, as_frame, column_names, is_table
from pyrouq.errors import InputError
from pyrouq.plots.canvas import BLUE, GREY, ORANGE, RED, axes, finish, literal, series
from pyrouq.posthoc.augmentation import predictor
from pyrouq.posthoc.reliability import Part, uncertainty
from pyrouq.prediction import Prediction
from pyrouq.prediction.prediction import check_prediction
from pyrouq.protocols.component import attempt


def bands(
    pred: Prediction,
    x: Any,
    *,
    data: tuple[Any, Any] | None = None,
    truth: Callable[[Any], Any] | Any = None,
    level: float = 0.9,
    output: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The mean along one input, its epistemic band, and around that the band for a new y.

    Parameters
    ----------
    x
        The input's value for each row of `pred`, in any order.
    data
        ``(x, y)`` to show as points.
    truth
        The true mean at each `x`, or a function that gives it.

    Examples
    --------
    >>> x = np.linspace(0, 1, 20)
    >>> bands(Prediction.from_gaussians([x, 2 * x], sd=0.1), x).get_ylabel()
    'y'
    """
    column = output_column(check_prediction(pred).target, output)
    along, name = _one_input(pred.rows.aligned(x, "x"), "x")
    order = along.argsort()

    def pick(values: Any) -> np.ndarray:
        return np.asarray(values).reshape(len(pred), -1)[order, column]

    outer, inner = (
        attempt(lambda: pred.interval(level)),
        attempt(lambda: pred.interval(level, "mean")),
    )
    mean = attempt(lambda: pred.mean)
    middle, ax = pred.quantile(0.5) if mean is None else mean, axes(ax)
    percent, grid = f"{100 * level:g}%", along[order]
    if outer is not None:
        label = f"{percent} for y: aleatoric + epistemic"
        ax.fill_between(
            grid, pick(outer[0]), pick(outer[1]), color=ORANGE, alpha=0.35, lw=0, label=label
        )
    if inner is not None and (inner[1] > inner[0]).any():
        label = f"{percent} for the mean: epistemic"
        ax.fill_between(
            grid, pick(inner[0]), pick(inner[1]), color=BLUE, alpha=0.45, lw=0, label=label
        )
    ax.plot(grid, pick(middle), color=BLUE, label="median" if mean is None else "mean")
    if truth is not None:
        values = pred.rows.aligned(truth(x) if callable(truth) else truth, "truth")
        ax.plot(grid, pick(values), "--", color=RED, label="truth")
    if data is not None:
        points, y = _one_input(data[0], "data's x")[0], pred.target.read(data[1]).numpy()
        if len(points) != len(y):
            raise InputError(f"data's x has {len(points)} rows and its y has {len(y)}.")
        y = y.reshape(len(y), -1)[:, column]
        ax.scatter(points, y, s=7, color="black", alpha=0.55, lw=0, label="data")
    return finish(ax, "Prediction", literal(name), literal(pred.target.names[column]), below=True)


def uncertainty_map(
    fit: Any,
    x: Any,
    y: Any = None,
    *,
    part: Part = "epistemic",
    inputs: Sequence[Any] | None = None,
    margin: float = 0.3,
    resolution: int = 60,
    output: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """One part of the uncertainty over the plane of two inputs, with the rows `x` on top.

    Parameters
    ----------
    fit
        A `Fit`, or any function from inputs to a `Prediction`.
    y
        Class labels, to tell the rows apart.
    inputs
        Two columns of `x`, by default its first two numeric ones. The others are held at their
        median or commonest value.
    margin
        How far to go beyond the data, as a share of their range.

    Examples
    --------
    >>> model = lambda x: Prediction.from_gaussians([x[:, 0], x[:, 1]], sd=1.0)
    >>> uncertainty_map(model, np.eye(2)).get_xlabel()
    'x0'
    """
    table = as_frame(x if is_table(x) else as_array(x, "x"), "x")
    numeric = list(table.select_dtypes("number"))
    pair = list(numeric[:2] if inputs is None else inputs)
    if len(set(pair)) != 2 or not set(pair) <= set(numeric):
        raise InputError(f"inputs={inputs!r}: name two of x's numeric columns, {numeric}.")
    ends = table[pair].astype(float).agg(["min", "max"]).to_numpy()
    pad = margin * np.where(ends[1] > ends[0], ends[1] - ends[0], 1)
    steps = np.linspace(ends[0] - pad, ends[1] + pad, check_count(resolution, "resolution", 2))
    across, up = np.meshgrid(*steps.T)
    grid = _typical_row(table).iloc[np.zeros(across.size, int)].reset_index(drop=True)
    grid[pair[0]], grid[pair[1]] = across.ravel(), up.ravel()
    pred = predictor(fit, draws=200, seed=0)(grid if is_table(x) else grid.to_numpy())
    by_output = uncertainty(pred, part).to_numpy().reshape(len(pred), -1)
    values = by_output[:, output_column(pred.target, output)].reshape(across.shape)
    ax = axes(ax)
    shown, unit = (values, "entropy (nats)") if pred.classes else (values**0.5, "sd")
    # Classes have colours of their own, which need a neutral ground.
    colours = "Greys" if pred.classes and y is not None else "cividis"
    mesh = ax.pcolormesh(across, up, shown, cmap=colours, vmin=0, rasterized=True)
    ax.figure.colorbar(mesh, ax=ax, label=f"{part} {unit}")
    points = table[pair].to_numpy(float, na_value=np.nan)
    dots: dict[str, Any] = {"ls": "", "mec": "white", "mew": 0.5}
    if y is None or not pred.classes:
        ax.plot(*points.T, "o", ms=3.5, color="black", **dots)
    else:
        codes = pred.target.read(y).numpy()
        for code, label in enumerate(pred.classes):
            ax.plot(*points[codes == code].T, **series(ax, label, "")[0], **dots)
    names = dict(zip(table.columns, column_names(table, "x"), strict=True))
    xlabel, ylabel = (literal(names[column]) for column in pair)
    return finish(ax, f"{part.capitalize()} uncertainty", xlabel, ylabel)


def split(pred: Prediction, *, output: str | None = None, ax: Axes | None = None) -> Axes:
    """Each row's aleatoric and epistemic parts, stacked, from the surest row to the least sure.

    Examples
    --------
    >>> split(Prediction.from_gaussians([[0.0, 1.0], [1.0, 3.0]], sd=1.0)).get_ylabel()
    'variance of y'
    """
    column = output_column(check_prediction(pred).target, output)
    noise, ignorance = (
        uncertainty(pred, part).to_numpy().reshape(len(pred), -1)[:, column]
        for part in ("aleatoric", "epistemic")
    )
    # Past 200 rows, each step is the mean of its neighbours in this order.
    blocks = np.array_split((noise + ignorance).argsort(), min(len(pred), 200))
    lower, total = (np.array([v[b].mean() for b in blocks]) for v in (noise, noise + ignorance))
    edges, ax = np.r_[0, np.cumsum([len(b) for b in blocks])], axes(ax)
    ax.stairs(total, edges, baseline=lower, fill=True, color=BLUE, label="epistemic (ignorance)")
    ax.stairs(lower, edges, fill=True, color=ORANGE, label="aleatoric (noise)")
    unit = "entropy (nats)" if pred.classes else f"variance of {literal(pred.target.names[column])}"
    cut = 4 * np.quantile(total, 0.9)
    ax.set_ylim(0, min(1.05 * total.max(), cut) or None)
    if total.max() > cut > 0:
        note = f"up to {(noise + ignorance).max():.3g} →  "
        ax.text(0.93, 0.97, note, transform=ax.transAxes, ha="right", va="top", color=GREY)
    return finish(ax, "The split of each row's uncertainty", "rows, surest first", unit)


def _one_input(x: Any, what: str) -> tuple[np.ndarray, str]:
    table = as_frame(x if is_table(x) else as_array(x, what), what)
    if table.shape[1] != 1:
        raise InputError(f"{what} has {table.shape[1]} columns: give the one to plot along.")
    return table.iloc[:, 0].to_numpy(), column_names(table, "x")[0]


def _typical_row(table: pd.DataFrame) -> pd.DataFrame:
    def typical(column: pd.Series) -> pd.Series:
        known = column.dropna() if column.notna().any() else column
        if pd.api.types.is_numeric_dtype(column):
            return known.sort_values().iloc[[len(known) // 2]]
        return column.mode(dropna=bool(column.notna().any())).iloc[:1].rename(column.name)

    return pd.concat([typical(c).reset_index(drop=True) for _, c in table.items()], axis=1)
