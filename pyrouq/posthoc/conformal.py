"""Split conformal prediction: intervals and sets with a finite-sample guarantee."""

import math
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr

from pyrouq.core.isolation import resolve_seed
from pyrouq.core.settings import check_choice, check_probability
from pyrouq.errors import InputError, warn
from pyrouq.posthoc.learned import Learned
from pyrouq.prediction import Prediction
from pyrouq.prediction.prediction import exact_values
from pyrouq.protocols import ROW

_INTERVALS, _SETS = ("normalized", "absolute", "cqr"), ("lac", "aps")
_ROUNDING = 4 * np.finfo(np.float64).eps


def conformalize(
    pred: Prediction,
    y: Any,
    level: float = 0.9,
    method: str | None = None,
    *,
    groups: Any = None,
    by_class: bool = False,
    randomize: bool = True,
    seed: int | None = 0,
) -> "ConformalIntervals | ConformalSets":
    """Learn intervals or class sets that hold y with probability at least `level`.

    That holds for any model, on average over new rows that are exchangeable with these, which the
    fit must not have seen (Vovk et al. 2005). Several targets are each covered on their own. With
    too few rows the bound is infinite, with a warning. Intervals are cut to the range that the head
    allows, such as 0 and up for counts, unless one of these y is outside it.

    Parameters
    ----------
    method
        For numbers: "normalized" (mean ± c × sd, the default), "absolute" (mean ± c) or "cqr"
        (the model's interval, moved out by c; Romano et al. 2019). For classes: "lac" (the
        default, and the smallest sets; Sadinle et al. 2019) or "aps" (Romano et al. 2020).
    groups
        A label for each row. The guarantee then holds within each group, and the result needs
        ``groups=`` too.
    by_class
        Make the guarantee hold for each true class.
    randomize, seed
        "aps" keeps the last class of a set at random, for exact coverage. With False it always
        keeps it, so sets are larger and never empty.

    Returns
    -------
    A callable from a `Prediction` to ``(lower, upper)``, or to a ``(row, class)`` mask. It has a
    ``save(path)`` that `uq.load` reads.

    Examples
    --------
    >>> held_out = Prediction.from_gaussians(np.zeros(9), sd=0.1)
    >>> bounds = conformalize(held_out, np.arange(9.0), level=0.8, method="absolute")
    >>> [float(end[0]) for end in bounds(held_out)]
    [-7.0, 7.0]
    """
    values = exact_values(pred, y, "Conformal prediction").numpy()
    level, seed = check_probability(level), resolve_seed(seed)
    codes, found = (np.zeros(len(pred), int), None) if groups is None else _factorize(pred, groups)
    names = [f" in the group {label!r}" for label in found] if found else [""]
    short: list[str] = []

    def threshold(scores: np.ndarray, place: str) -> np.ndarray:
        rank = math.ceil(round((len(scores) + 1) * level, 9))
        if rank <= len(scores):
            return np.sort(scores, 0)[rank - 1]
        short.append(f"{len(scores)}{place}")
        return np.full(scores.shape[1:], np.inf)

    result: ConformalIntervals | ConformalSets
    if pred.classes is None:
        method = check_choice(method or _INTERVALS[0], "method", _INTERVALS, "for numbers, ")
        check_choice(by_class, "by_class", [False], "for numbers use groups=, and ")
        lower, upper, unit = _base_interval(pred, method, level)
        scores = np.maximum(lower - values, values - upper) / unit
        limits = [threshold(scores[codes == g], name) for g, name in enumerate(names)]
        within = bool((values.clip(*_support(pred)) == values).all())
        result = ConformalIntervals(pred.target, method, level, np.array(limits), found, within)
    else:
        method = check_choice(method or _SETS[0], "method", _SETS, "for classes, ")
        jitter = np.random.RandomState(seed % 2**32).random(len(pred))
        scores = _class_scores(pred.probs.to_numpy(), method, jitter)[np.arange(len(pred)), values]
        cells = [(values == k, f" of the class {c!r}") for k, c in enumerate(pred.classes)]
        cells = cells if by_class else [(np.True_, "")]
        table = [
            [threshold(scores[rows & (codes == g)], cell + name) for rows, cell in cells]
            for g, name in enumerate(names)
        ]
        result = ConformalSets(pred.target, method, level, np.array(table), found, randomize, seed)
    if short:
        warn(
            f"level={level:g} needs at least {math.ceil(round(level / (1 - level), 9))} "
            f"calibration rows, and there are {', '.join(short[:5])}"
            f"{' and more such' * (len(short) > 5)}. The bound there is infinite: add rows, or "
            "lower the level."
        )
    return result


@dataclass(frozen=True, eq=False)
class Conformal(Learned, stored_as="posthoc.Conformal"):
    """`thresholds` has one entry for each group, and within that for each output or class."""

    method: str
    level: float
    thresholds: np.ndarray
    groups: tuple[Any, ...] | None

    def _limits(self, pred: Prediction, groups: Any) -> np.ndarray:
        self._check(pred)
        if (groups is None) != (self.groups is None):
            raise InputError(
                "Pass groups= both to uq.conformalize and to its result, or to neither."
            )
        if groups is None:
            return self.thresholds
        codes, found = _factorize(pred, groups)
        known = pd.Index(self.groups).get_indexer(pd.Index(found))
        if (known < 0).any():
            new = found[int(np.argmin(known))]
            warn(f"The group {new!r} had no calibration rows, so its bound is infinite.")
        return np.concatenate([self.thresholds, np.full_like(self.thresholds[:1], np.inf)])[
            known[codes]
        ]


@dataclass(frozen=True, eq=False)
class ConformalIntervals(Conformal, stored_as="posthoc.ConformalIntervals"):
    within_support: bool = False

    def __call__(self, pred: Prediction, groups: Any = None) -> tuple[xr.DataArray, xr.DataArray]:
        limits = self._limits(pred, groups)
        lower, upper, unit = _base_interval(pred, self.method, self.level)
        # CQR may pull the ends of a narrow interval past each other.
        margin = np.maximum(limits * unit, (lower - upper) / 2)

        def end(base: np.ndarray) -> np.ndarray:
            # A y whose score ties with the threshold is inside, and rounding must not put it out.
            found = base + margin
            left_out = (np.nextafter(found, np.inf) - base) / unit <= limits
            return found + np.where(left_out, _ROUNDING * (np.abs(base) + np.abs(margin)), 0)

        ends = np.stack([0.0 - end(-lower), end(upper)])
        ends = ends.clip(*_support(pred)) if self.within_support else ends
        return pred.rows.labelled(ends[0], "lower"), pred.rows.labelled(ends[1], "upper")


@dataclass(frozen=True, eq=False)
class ConformalSets(Conformal, stored_as="posthoc.ConformalSets"):
    randomize: bool = True
    seed: int = 0

    def __call__(self, pred: Prediction, groups: Any = None) -> xr.DataArray:
        limits, p = self._limits(pred, groups), pred.probs.to_numpy()
        # The same query gets the same sets, and rows that come one at a time get fresh numbers.
        rng = np.random.default_rng([self.seed, zlib.crc32(p.round(6).tobytes())])
        jitter = rng.random(len(p)) if self.randomize else np.ones(len(p))
        inside = _class_scores(p, self.method, jitter) <= limits
        return pred.rows.labelled(inside, "in_set", ROW, "class")


def _base_interval(pred: Prediction, method: str, level: float) -> tuple[Any, Any, Any]:
    """The interval before it is widened, and the unit that it is widened in."""
    if method == "cqr":
        lower, upper = pred.interval(level)
        return lower.to_numpy(), upper.to_numpy(), 1.0
    mean = pred.mean.to_numpy()
    return mean, mean, pred.sd.to_numpy().clip(1e-150) if method == "normalized" else 1.0


def _support(pred: Prediction) -> np.ndarray:
    """``(2, row)``, with an ``output`` axis for several targets: the least and greatest y."""
    like = torch.zeros(len(pred), len(pred.target.names), dtype=torch.float64).squeeze(1)
    ends = pred.chunks.map(lambda m, like: m.component.bounds(like).movedim(0, -1), like)
    return ends.movedim(-1, 0).numpy()


def _class_scores(p: np.ndarray, method: str, jitter: np.ndarray) -> np.ndarray:
    """``(row, class)``: how strange each class would be."""
    if method == "lac":
        return 1 - p
    order = np.argsort(-p, 1, kind="stable")
    ordered = np.take_along_axis(p, order, 1)
    scores = ordered.cumsum(1) - jitter[:, None] * ordered
    return np.take_along_axis(scores, order.argsort(1), 1)


def _factorize(pred: Prediction, groups: Any) -> tuple[np.ndarray, tuple[Any, ...]]:
    labels = pred.rows.aligned(groups, "groups")
    if np.ndim(labels) != 1:
        raise InputError(f"groups has shape {np.shape(labels)}: give one label for each row.")
    codes, found = pd.factorize(pd.Series(labels))
    if (codes < 0).any():
        raise InputError(f"groups is empty at position {np.argmin(codes)}: give that row a label.")
    return codes, tuple(found.tolist())
