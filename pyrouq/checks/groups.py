"""Calibration within groups of rows, where errors that cancel overall come to light."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from pyrouq.checks.calibration import binomial_band, binomial_p, moments_of, shape_of, uniforms
from pyrouq.checks.result import ALPHA, Check
from pyrouq.core.settings import check_count, check_probability
from pyrouq.errors import InputError
from pyrouq.prediction import Prediction
from pyrouq.prediction.prediction import check_prediction

_MOST_GROUPS = 20


def by_group(
    pred: Prediction,
    y: Any,
    by: Any,
    *,
    level: float = 0.9,
    bins: int = 3,
    output: str | None = None,
    alpha: float = ALPHA,
    seed: int = 0,
) -> Check:
    """Is the prediction calibrated within each group, or each region of an input?

    The table sets each group's coverage against `level`, or for classes its accuracy against its
    confidence. Each group's bias and spread are tested too, and ``fault`` names what was found.
    `alpha` is shared over all groups (Bonferroni).

    Parameters
    ----------
    by
        A value for each row, or a table of them whose columns are each tried. Numbers and dates
        are cut into `bins` regions of equal mass. Past 20 labels, the rarest are pooled.

    Examples
    --------
    >>> x = np.linspace(0.1, 2, 300)
    >>> y = x * np.random.default_rng(0).normal(size=300)
    >>> by_group(Prediction.from_gaussians(0 * x, y.std()), y, x).table.fault.tolist()
    ['too wide', '', 'too narrow']
    """
    level, alpha = check_probability(level), check_probability(alpha, "alpha")
    u = uniforms(check_prediction(pred), y, output, seed)
    if pred.classes:
        probs = pred.probs.to_numpy()
        hit, stated = probs.argmax(1) == pred.rows.read(y).numpy(), probs.max(1).clip(0, 1)
    else:
        hit, stated = np.abs(2 * u - 1) <= level, np.full(len(u), level)
    groups = dict(_groups(pred, by, check_count(bins, "bins", 2)))
    # Only the mean of a class's PIT means anything: that the classes come in the wrong shares.
    tests, records = (2 if pred.classes else 3) * len(groups), []
    for rows in groups.values():
        n, expected, observed = len(rows), stated[rows].mean(), hit[rows].mean()
        p_hit = float(binomial_p(hit[rows].sum(), n, expected))
        z = np.abs(moments_of(u[rows])[: 1 if pred.classes else 2])
        p_shape = 2 * special.ndtr(-z.max())
        words = ("overconfident", "underconfident") if pred.classes else ("too narrow", "too wide")
        shape = "biased" if pred.classes else shape_of(u[rows])
        fault = words[int(observed > expected)] if p_hit < p_shape else shape
        p_value = min(1, tests * min(p_hit, p_shape))
        band = binomial_band(n, expected, alpha / tests)
        records.append((n, expected, observed, *band, p_value, fault * int(p_value <= alpha)))
    table = pd.DataFrame(
        records,
        pd.MultiIndex.from_tuples(groups, names=["by", "group"]),
        ["rows", "expected", "observed", "lower", "upper", "p_value", "fault"],
    )
    worst, failed = table.iloc[table.p_value.argmin()], int((table.fault != "").sum())
    message = f"None of the {len(table)} groups is miscalibrated beyond chance."
    if failed:
        own, measure = u[groups[worst.name]], "accuracy" if pred.classes else "coverage"
        evidence = f": {measure} is {worst.observed:.0%}, for a stated {worst.expected:.0%}"
        if worst.lower <= worst.observed <= worst.upper:
            evidence = (
                f": {np.mean(own < 0.5):.0%} of targets are below the median, and "
                f"{np.mean(abs(own - 0.5) < 0.25):.0%} in the central half"
            ) * (not pred.classes)
        message = (
            f"Calibration fails in {failed} of {len(table)} groups. Where {worst.name[0]} is "
            f"{worst.name[1]}, predictions are {worst.fault}{evidence}."
        )
    details = {"measure": "accuracy" if pred.classes else "coverage"}
    return Check("by_group", not failed, message, table, float(worst.p_value), details)


def _groups(pred: Prediction, by: Any, bins: int) -> Iterator[tuple[tuple[str, str], np.ndarray]]:
    by = pred.rows.aligned(pd.DataFrame(by) if isinstance(by, Mapping) else by, "by")
    if np.ndim(by) > 2:
        raise InputError(f"by has shape {np.shape(by)}: give one value for each row, or a table.")
    table = pd.DataFrame(by)
    unnamed = isinstance(table.columns, pd.RangeIndex)
    for i, (name, column) in enumerate(table.items()):
        title = str(name) if not unnamed else f"x{i}" if table.shape[1] > 1 else "the input"
        labels = _labels(column.reset_index(drop=True), bins)
        for label, rows in labels.groupby(labels, observed=True).indices.items():
            yield (title, str(label)), rows
        if labels.isna().any():
            yield (title, "(empty)"), np.flatnonzero(labels.isna())


def _labels(column: pd.Series, bins: int) -> pd.Series:
    dated = pd.api.types.is_datetime64_any_dtype(column)
    if (dated or pd.api.types.is_numeric_dtype(column)) and column.nunique() > 2 * bins:
        regions = np.ceil(column.rank(pct=True).astype(float) * bins)
        ends = column.groupby(regions).agg(["min", "max"])
        for digits in range(3, 18):
            show = str if dated else f"{{:.{digits}g}}".format
            names = [" to ".join(dict.fromkeys(map(show, pair))) for pair in ends.to_numpy()]
            if len(set(names)) == len(names):
                break
        return pd.Series(pd.Categorical(regions, ends.index).rename_categories(names))
    text = column.map(str, na_action="ignore").astype(object)
    return text.where(text.isin(text.value_counts().index[:_MOST_GROUPS]) | text.isna(), "(other)")
