"""The head that a target gets when the user names none.

The values give the support, and so a few heads to choose among. The plainest of them stands unless
another is clearly better in a `Trial` on held-out training rows.
"""

import math
import re
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyro.distributions as dist
import torch
from scipy import special
from torch import Tensor

from pyrouq.data.batch import Batch
from pyrouq.data.scaling import mention_wild, wild_cells
from pyrouq.data.target import Target, holds_integers, holds_labels
from pyrouq.errors import InputError, is_on_command_line, notice, warn
from pyrouq.heads.amounts import Gamma, LogNormal
from pyrouq.heads.atoms import Bounded, ZeroInflated
from pyrouq.heads.classes import Categorical, Ordinal, ordered_levels
from pyrouq.heads.columns import Columns
from pyrouq.heads.counts import Binomial, NegativeBinomial
from pyrouq.heads.gaussian import Heteroscedastic
from pyrouq.heads.head import Head
from pyrouq.heads.proportions import Proportions
from pyrouq.heads.tails import StudentT
from pyrouq.heads.trial import Trial, clearly_better, outliers
from pyrouq.protocols import Component, FromDistribution
from pyrouq.protocols.component import Rescaled

_MOST_CODES = 20
_LEAST_ROWS = 20
_NEAR = 2  # A bound within this many sds of the values is in a prediction's reach.
_SURE_COUNTS, _LARGEST_COUNTS = 100, 1000  # Medians.
_HEAVY_DF = 5
_UNBOUNDED = (-math.inf, math.inf)


def _argument(*names: str) -> str:
    """How the user asks for one of these heads."""
    if is_on_command_line():
        flags = (re.sub(r"(?<=[a-z])(?=[A-Z])", "-", name).strip("()").lower() for name in names)
        return "--head " + " or ".join(flags)
    return "head=uq.heads." + " or ".join(names)


def check_head(head: Any) -> None:
    """Refuse what is neither None nor a head."""
    if isinstance(head, type) and issubclass(head, Head):
        raise InputError(f"head is the class {head.__name__}: write {head.__name__}().")
    if head is not None and not isinstance(head, Head):
        raise InputError(f"head={head!r}: give one of uq.heads, such as uq.heads.Gaussian().")


def fixed_head(y: Any, own_net: bool = False) -> Head:
    """The head by y's type alone, for a user's net, whose outputs are set, or with no scaling."""
    if y is None:
        raise InputError("y is missing: this model needs a target to size and scale itself.")
    if holds_labels(y):
        return Categorical()
    if own_net and holds_integers(y):
        raise InputError(
            "y holds integers, which may be classes, counts or measurements, and the net's outputs "
            "do not say which. Pass head=uq.heads.Categorical(), Poisson() or Heteroscedastic()."
        )
    if holds_integers(y) and _is_binary(np.asarray(y, float)):
        return _binary()
    return Heteroscedastic()


def _is_binary(values: np.ndarray) -> bool:
    return values.size == len(values) and set(np.unique(values).tolist()) == {0, 1}


def _binary() -> Head:
    notice(
        "y holds only 0 and 1, so it is read as classes, with the Categorical head. For a mean "
        f"and an sd, pass {_argument('Binomial()')}."
    )
    return Categorical(classes=(0, 1))


class _Choice(NamedTuple):
    """`name` is the head as it is written, and `reading` what y is then taken for."""

    name: str
    reading: str
    bounds: tuple[float, float] = _UNBOUNDED


_HEADS: dict[str, Head] = {
    "Heteroscedastic()": Heteroscedastic(),
    "StudentT()": StudentT(),
    "Gamma()": Gamma(),
    "LogNormal()": LogNormal(),
    "Proportions()": Proportions(),
    "NegativeBinomial()": NegativeBinomial(),
}
_HEADS |= {f"ZeroInflated({name})": ZeroInflated(head) for name, head in list(_HEADS.items())[2:]}
_MEASURES = ("Heteroscedastic()", "StudentT()")


def choose_head(y: Any, rows: Batch, flexible: bool, had_gaps: bool) -> Head:
    """The head for these training rows, with a notice of it.

    `rows` has the inputs and the per-row arguments.
    """
    if ordered_levels(y):
        notice(
            "y is an ordered categorical, so it has the Ordinal head. To ignore the order, pass "
            f"{_argument('Categorical()')}."
        )
        return Ordinal()
    if holds_labels(y):
        return Categorical()
    target = Target.of_numbers(y, "none")
    rows = rows._replace(y=target.read(y).reshape(-1, len(target.names)))
    rows = rows.counted()
    assert rows.y is not None
    values, integers = rows.y.numpy(), holds_integers(y)
    binary = _is_binary(values) and rows.y_sd is None is rows.offset is rows.censored
    if rows.trials is not None or (binary and not (integers or had_gaps)):
        notice(
            "y is read as successes in trials, with the Binomial head. For classes, pass "
            f"{_argument('Categorical()')}."
        )
        return Binomial()
    if _is_binary(values) and (binary or integers):
        return _binary()
    sums_to_one = np.allclose(values.sum(1), 1, rtol=0, atol=0.011) and len(values) >= _LEAST_ROWS
    if sums_to_one and ((values > 0) & (values < 1)).all() and rows.y_sd is None is rows.offset:
        return _announced([_Choice("Proportions()", "shares of a whole")], "", False)
    choices = [_choose(rows, column, flexible) for column in range(len(target.names))]
    # Several targets share one head, and extra zeros are for one target.
    if len(choices) > 1 and (len(set(choices)) > 1 or choices[0].name[0] in "ZP"):
        choices = [_measurements(_bounds(column)) for column in values.T]
    if (values % 1 != 0).any():
        return _announced(choices, "", False)
    distinct, counts = np.unique(values, return_counts=True)
    # Counts thin out towards their largest value, and class codes do not.
    codes = len(distinct) <= _MOST_CODES and distinct.tolist() == list(range(len(distinct)))
    others = (
        f" It holds integers. For classes, pass {_argument('Categorical()')}; for ordered ones, "
        f"{_argument('Ordinal()')}; for counts, {_argument('Poisson()', 'NegativeBinomial()')}."
    )
    return _announced(choices, others, integers and codes and 3 * counts[-1] > counts.mean())


def _announced(choices: list[_Choice], others: str, doubtful: bool) -> Head:
    name, reading = choices[0].name, choices[0].reading
    lower, upper = zip(*(choice.bounds for choice in choices), strict=True)
    bounded = bool(np.isfinite([lower, upper]).any())
    if name == _MEASURES[0] and not (bounded or others):
        return Heteroscedastic()
    limits = "from 0 to 1" if np.isfinite(upper).all() else "at 0 or above"
    limits = limits if len(set(lower)) == 1 == len(set(upper)) else "in each column's range"
    plain = name == _MEASURES[0] and not bounded
    (warn if doubtful else notice)(
        f"y is read as {reading}, with the {name.replace('()', '')} head"
        f"{f', and predictions are kept {limits}' * bounded}."
        f"{f' For plain Gaussian errors, pass {_argument(_MEASURES[0])}.' * (not plain)}{others}"
    )
    return Bounded(_HEADS[name], lower, upper) if bounded else _HEADS[name]


def _measurements(bounds: tuple[float, float], heavy: bool = False) -> _Choice:
    return _Choice(_MEASURES[heavy], "measurements" + " with outliers" * heavy, bounds)


def _bounds(y: np.ndarray, censored: np.ndarray | int = 0) -> tuple[float, float]:
    """0 and 1, where the values keep within them, come near them, and seem held back by them.

    The limit of a censored row is no bound: the truth is past it.
    """
    tame = y[~wild_cells(y)]
    reach = _NEAR * tame.std()
    # A bounded head works in the user's units, which must suit float32.
    if len(y) < _LEAST_ROWS or _passes_zero(y, censored) or not 1e-12 < reach < 1e12:
        return _UNBOUNDED
    share = y.max() <= 1 and tame.max() + reach > 1 and np.max(censored) <= 0
    # Values whose own tail ends short of 0 may be positive by chance, and the next one negative.
    missing = special.ndtr(-tame.mean() / tame.std())
    held = tame.min() < reach and (y.min() == 0 or missing > min(0.01, 3 / len(y)))
    return 0.0 if share or held else -math.inf, 1.0 if share else math.inf


def _passes_zero(y: np.ndarray, censored: np.ndarray | int) -> bool:
    return bool(((y < 0) | ((y == 0) & (censored < 0))).any())


def _choose(rows: Batch, column: int, flexible: bool) -> _Choice:
    assert rows.y is not None
    y, offset = rows.y[:, column].numpy(), rows.offset
    if offset is not None:
        offset = offset if offset.ndim == 1 else offset[:, column]
    censored = np.zeros(len(y)) if rows.censored is None else rows.censored.numpy()
    bounds, middle = _bounds(y, censored), np.median(y)
    least = -math.inf if _passes_zero(y, censored) else y.min()
    if rows.y_sd is not None:  # Only Gaussian errors add up with it. They may also pass a bound.
        return _measurements(bounds if bounds[0] < least <= y.max() < bounds[1] else _UNBOUNDED)
    counts = least >= 0 and not (y % 1).any() and middle < _LARGEST_COUNTS and y.max() > least
    counts = counts and (offset is None or offset.abs().max() < 25)
    as_counts = _Choice("NegativeBinomial()", "counts")
    exact = y[censored == 0]
    if len(exact) < _LEAST_ROWS or np.ptp(exact) == 0 or abs(y).max() > 1e100:
        small = least < 3 and len(np.unique(y)) < len(y)
        return as_counts if counts and small else _measurements(bounds)

    trial = Trial(rows, y, bounds, flexible, 0.0 if offset is None else offset.numpy())
    measurement = _measurements(bounds)
    scores = {measurement: trial.measurement(heavy=False)[0]}
    heavy, df = trial.measurement(heavy=True)
    # The trial's own misfit makes tails look somewhat heavier than they are.
    if trial.wild.any() or (df < _HEAVY_DF and clearly_better(heavy, scores[measurement])):
        measurement = _measurements(bounds, heavy=True)
        scores = {measurement: heavy}
    plainest = measurement
    if counts:
        scores[as_counts] = trial.count(inflated=False)
        if least == 0 and clearly_better(extra := trial.count(inflated=True), scores[as_counts]):
            del scores[as_counts]
            as_counts = _Choice("ZeroInflated(NegativeBinomial())", "counts with extra zeros")
            scores[as_counts] = extra
        plainest = as_counts if middle < _SURE_COUNTS else plainest
    if least >= 0 and offset is None and not (counts and middle < _SURE_COUNTS and least == 0):
        names = ["Gamma", "LogNormal"] if bounds[1] > 1 else ["Proportions"] * bool(y.max() < 1)
        for name in names if least > 0 or bounds[0] == 0 else ():
            reading = "shares" if name == "Proportions" else "positive amounts"
            choice = _Choice(f"{name}()", reading)
            if least == 0:
                choice = _Choice(f"ZeroInflated({name}())", f"zeros and {reading}")
            scores[choice] = trial.amount(name)
    better = [choice for choice in scores if clearly_better(scores[choice], scores[plainest])]
    return max(better, key=lambda choice: scores[choice].sum(), default=plainest)


def mention_wild_targets(index: pd.Index, head: Head, rows: Batch) -> None:
    """Name each column's wild cells, with what the bound `head` does about them."""
    assert rows.y is not None
    outcome = (
        "The head's heavy tails allow for it."
        if head.robust
        else f"It may widen every interval, which {_argument('StudentT()')} would prevent."
    )
    for name, column in zip(head.target.names, rows.y.reshape(len(index), -1).T, strict=True):
        what, values = "y" if name == "y" else f"The target {name!r}", column.numpy()
        wild = wild_cells(values)
        if wild.any() and np.ptp(values[wild]):  # One value may be a code, whatever predicts it.
            wild = outliers(values, rows)
        mention_wild(values, wild, what, index, outcome)


def measured(
    component: Component, target: Target, y_sd: Tensor | None, offset: Tensor | None
) -> Component:
    """y plus an offset and a Gaussian error, for a head that was fitted with neither.

    With an error, each draw is the Gaussian with the sum's mean and variance. So it is for a count
    whose offset is no whole number.
    """
    columns, zero = Columns(target), torch.zeros((), dtype=torch.float64)
    error, shift = (zero if v is None else columns.on_model_scale(v, zero) for v in (y_sd, offset))
    if not error.any() and not (component.discrete and (shift % 1).any()):
        return Rescaled(component, shift, zero + 1) if shift.any() else component
    sd = (component.total_var() + error**2).sqrt()
    return FromDistribution(columns.joint(dist.Normal(component.mean() + shift, sd)))
