"""Choose a setting, such as a prior's scale or a dropout rate, for held-out calibration."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from pyrouq.core.settings import check_probability
from pyrouq.errors import InputError, warn
from pyrouq.posthoc.augmentation import predictor
from pyrouq.prediction import Prediction
from pyrouq.prediction.pit import pit_values
from pyrouq.protocols.component import attempt


@dataclass(frozen=True, eq=False)
class Tuning:
    """The chosen `value`, its `fit`, and a `table` of every value tried."""

    value: Any
    fit: Any = field(repr=False)
    table: pd.DataFrame


def tune(
    fit_with: Callable[[Any], Any], values: Iterable[Any], x: Any, y: Any, *, level: float = 0.9
) -> Tuning:
    """Fit once for each value, and choose the one whose held-out coverage is nearest `level`.

    Among values that are within a standard error of the nearest, the best NLL wins, since a vague
    model can be as well calibrated as a good one. For classes, accuracy stands in for coverage
    and mean confidence for `level`. The rows are used up: score the result on others.

    Parameters
    ----------
    fit_with
        From a value to a `Fit`, as in ``lambda p: uq.fit(model, x, y, method=uq.Dropout(p))``.
    x, y
        Held-out rows.

    Examples
    --------
    >>> y = np.random.default_rng(0).normal(0, 2, size=200)
    >>> with_sd = lambda sd: lambda x: Prediction.from_gaussians(x, sd)
    >>> tune(with_sd, [1, 2, 4], np.zeros(200), y).value
    2
    """
    level, values = check_probability(level), list(values)
    if len(values) < 2:
        raise InputError(f"values={values!r}: give at least two to choose from.")
    fits, records = [], []
    for value in values:
        fits.append(fit_with(value))
        records.append(_measure(predictor(fits[-1], seed=0)(x), y, level))
    table = pd.DataFrame(records, pd.Index(values, name="value", tupleize_cols=False))
    gap = (table.observed - table.expected).abs().to_numpy()
    near = gap <= gap.min() + table.se.to_numpy()
    best = int(np.lexsort((gap, table.nll.fillna(0), ~near))[0])
    if gap[best] > 3 * table.se.iloc[best]:
        row = table.iloc[best]
        warn(
            f"No value is calibrated: the nearest, {values[best]!r}, gives {row.observed:.0%} for "
            f"a stated {row.expected:.0%}. Try a wider range, or uq.conformalize."
        )
    return Tuning(values[best], fits[best], table)


def _measure(pred: Prediction, y: Any, level: float) -> dict[str, float]:
    values = pred.rows.read(y)
    if pred.classes:
        probs = pred.probs.to_numpy()
        hit, stated = probs.argmax(1) == values.numpy(), probs.max(1).mean()
    else:
        hit, stated = np.abs(2 * pit_values(pred, values) - 1) <= level, level
    log_prob = attempt(lambda: pred.log_prob(y))
    return {
        "expected": stated,
        "observed": hit.mean(),
        "se": (stated * (1 - stated) / len(pred)) ** 0.5,
        "nll": np.nan if log_prob is None else -log_prob.to_numpy().mean(),
    }
