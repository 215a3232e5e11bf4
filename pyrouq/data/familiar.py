"""Is a row like the training rows? By each value's range, and by how the values go together.

Each test's limit is set from the training rows, each left out in turn, so that together the tests
flag about 1% of new rows from the same source.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import combinations

import numpy as np
import pandas as pd
import torch
from scipy import special

from pyrouq.core.storable import Storable
from pyrouq.data.batch import row_chunks
from pyrouq.data.frames import counted, row_at

# The share of ordinary rows that each test flags. Some rows fail several.
_RANGE_RATE, _RESIDUAL_RATE, _DISTANCE_RATE = 0.004, 0.005, 0.005
_LEAST_ROWS, _MOST_ROWS, _MOST_NEIGHBOURS = 20, 20_000, 1_000
_MOST_COLUMNS, _MOST_LEVELS, _MOST_PAIRED = 200, 12, 30
_NEAREST = 3
# Two labels that never met in training are odd together if chance would give this many meetings.
_EXPECTED_MEETINGS = 10
_SCORES = np.linspace(-2.5, 2.5, 21)
_ROWS_AT_ONCE = 2_000

Flags = Iterator[tuple[int, str]]
"""The position of each row that fails a test, and why."""


@dataclass(frozen=True, eq=False)
class Familiar(Storable, stored_as="data.Familiar"):
    """What the training inputs were like. Labels come as pandas categoricals.

    Attributes
    ----------
    numbers, labels
        The names of the columns of each kind. With neither, only whole rows are compared.
    ranges, limits
        ``(2, number)``: the least and greatest values, and those beyond which one is unusual.
    quantiles
        ``(score, number)``: they turn a value into its normal score.
    common
        For each column of labels, the codes that have a 0/1 feature.
    strangers
        Pairs of those features that were never 1 together.
    centre, precision
        Of the normal scores and the 0/1 features. They predict each number from the other columns.
    neighbours
        Some training rows, less `loc` and over `scale`. A fit without its rows has none.
    """

    numbers: tuple[str, ...]
    labels: tuple[str, ...]
    loc: np.ndarray
    scale: np.ndarray
    ranges: np.ndarray = field(default_factory=lambda: np.zeros((2, 0)))
    limits: np.ndarray = field(default_factory=lambda: np.zeros((2, 0)))
    quantiles: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))
    common: tuple[tuple[int, ...], ...] = ()
    strangers: tuple[tuple[int, int], ...] = ()
    centre: np.ndarray | None = None
    precision: np.ndarray | None = None
    residual_limit: float = 0.0
    neighbours: np.ndarray | None = None
    distance_limit: float = 0.0

    @classmethod
    def learn(cls, table: pd.DataFrame) -> "Familiar":
        """From the training rows. Very many columns, such as pixels, are compared as a whole."""
        order = np.random.default_rng(0).permutation(len(table))
        labels = tuple(table.select_dtypes("category"))
        if table.shape[1] > _MOST_COLUMNS and not labels:
            some = table.iloc[order[:_MOST_NEIGHBOURS]]
            values = as_numbers(some)
            sd = np.nanstd(values, 0) if table.attrs.get("units") else np.ones(values.shape[1])
            whole = cls((), (), np.nanmean(values, 0), np.where(sd > 0, sd, 1))
            return whole._with_distances(some)
        numbers = tuple(c for c in table if c not in labels and table[c].notna().any())
        values, some = as_numbers(table[list(numbers)]), table.iloc[order[:_MOST_ROWS]]
        sd = np.nanstd(values, 0)
        known = cls(
            numbers,
            labels,
            np.nanmean(values, 0),
            np.where(sd > 0, sd, 1),
            np.stack([np.nanmin(values, 0), np.nanmax(values, 0)]),
            np.array([_limits(v, _RANGE_RATE / 2 / len(numbers)) for v in values.T])
            .reshape(-1, 2)
            .T,
            np.nanquantile(values, special.ndtr(_SCORES), 0).reshape(len(_SCORES), -1),
            tuple(_common_codes(table[name]) for name in labels),
        )
        return known._with_strangers(table)._with_residuals(some)._with_distances(some)

    def reasons(self, table: pd.DataFrame) -> np.ndarray:
        """For each row, why it is unusual, or an empty string."""
        found = np.full(len(table), "", object)
        for rows in row_chunks(len(table), _ROWS_AT_ONCE):
            part = table.iloc[rows]
            # The plainest reason comes last, and stays.
            for test in (self._far, self._never_together, self._out_of_line, self._out_of_range):
                for row, reason in test(part):
                    found[rows.start + row] = reason
        return found

    # A value beyond its column's range.

    def _out_of_range(self, table: pd.DataFrame) -> Flags:
        values = as_numbers(table[list(self.numbers)])
        outside = (values < self.limits[0]) | (values > self.limits[1])
        for row in np.flatnonzero(outside.any(1)).tolist():
            said = [self._beyond(table, row, at) for at in np.flatnonzero(outside[row])[:3]]
            yield row, ", and ".join(said)

    def _beyond(self, table: pd.DataFrame, row: int, at: int) -> str:
        column = table[self.numbers[at]]
        if column.dtype.kind in "mM":
            return f"{column.name!r} is {column.iloc[row]}, outside its training range"
        least, most = self.ranges[:, at]
        # Decoded values carry a little rounding, which would show as 1e-08 for 0.
        step = 10.0 ** (math.floor(math.log10(self.scale[at])) - 3)
        value, least, most = (
            np.round(v / step) * step + 0 for v in (column.iloc[row], least, most)
        )
        return f"{column.name!r} is {value:.7g}, where training had {least:.7g} to {most:.7g}"

    # A number that the other columns do not predict.

    def _scores(self, table: pd.DataFrame) -> np.ndarray:
        """``(row, feature)``: normal scores, NaN where empty, and then the 0/1 features."""
        scores = as_numbers(table[list(self.numbers)])
        for column, knots in zip(scores.T, self.quantiles.T, strict=True):
            distinct, which = np.unique(knots, return_inverse=True)
            mass = np.exp(-(_SCORES**2) / 2)
            levels = np.bincount(which, mass * _SCORES) / np.bincount(which, mass)
            column[:] = np.interp(column, distinct, levels)
        return np.hstack([scores, self._indicators(table)])

    def _centred(self, table: pd.DataFrame) -> np.ndarray:
        """An empty cell gets the score that the other columns predict, and so never stands out."""
        assert self.precision is not None
        z = self._scores(table) - self.centre
        empty, z = np.isnan(z), np.nan_to_num(z)
        for _ in range(3):
            for j in np.flatnonzero(empty.any(0)):
                z[empty[:, j], j] -= z[empty[:, j]] @ self.precision[j] / self.precision[j, j]
        return z

    def _with_residuals(self, table: pd.DataFrame) -> "Familiar":
        z, n, p = self._scores(table), len(table), len(self.numbers)
        if not p or z.shape[1] < 2 or n < max(_LEAST_ROWS, 2 * z.shape[1]):
            return self
        centre = np.nan_to_num(pd.DataFrame(z).mean().to_numpy())
        known, filled = self, np.nan_to_num(z - centre)
        for _ in range(4 if np.isnan(z).any() else 1):
            precision = np.linalg.inv(filled.T @ filled / n + 1e-3 * np.eye(len(centre)))
            known = replace(self, centre=centre, precision=precision)
            filled = known._centred(table)
        pulled = filled @ precision
        residuals = (pulled / np.sqrt(precision.diagonal()))[:, :p]
        # Each row's leverage in each column's regression gives its residual had it been left out.
        leverage = ((1 + (pulled * filled).sum(1))[:, None] - residuals**2) / n
        free = (1 - leverage).clip(0.01)
        left_out = np.abs(residuals) / free / np.sqrt((1 - residuals**2 / free / n).clip(0.05))
        return replace(known, residual_limit=_exceeded(left_out.max(1), _RESIDUAL_RATE))

    def _out_of_line(self, table: pd.DataFrame) -> Flags:
        if self.precision is None:
            return
        z, names = self._centred(table), self._feature_columns
        sizes = np.abs(z @ self.precision / np.sqrt(self.precision.diagonal()))
        sizes = sizes[:, : len(self.numbers)]
        for row in np.flatnonzero(sizes.max(1) > max(self.residual_limit, 1e-6)).tolist():
            own = sizes[row].argmax()
            pull = np.abs(self.precision[own] * z[row]) * (np.arange(len(names)) != own)
            yield row, _odd_together(names[own], names[pull.argmax()])

    # Two labels that never met.

    def _indicators(self, table: pd.DataFrame) -> np.ndarray:
        pairs = zip(self.labels, self.common, strict=True)
        each = [table[name].cat.codes.to_numpy()[:, None] == list(codes) for name, codes in pairs]
        return np.hstack([np.zeros((len(table), 0)), *each])

    @property
    def _feature_columns(self) -> list[str]:
        pairs = zip(self.labels, self.common, strict=True)
        return [*self.numbers, *(name for name, codes in pairs for _ in codes)]

    def _with_strangers(self, table: pd.DataFrame) -> "Familiar":
        ones, owners = self._indicators(table), self._feature_columns[len(self.numbers) :]
        met, rows = ones.T @ ones, ones.sum(0)
        strangers = tuple(
            (a, b)
            for a, b in combinations(range(min(len(owners), _MOST_PAIRED * _MOST_LEVELS)), 2)
            if owners[a] != owners[b]
            and not met[a, b]
            and rows[a] * rows[b] >= _EXPECTED_MEETINGS * len(table)
        )
        return replace(self, strangers=strangers)

    def _never_together(self, table: pd.DataFrame) -> Flags:
        ones, owners = self._indicators(table), self._feature_columns[len(self.numbers) :]
        for a, b in self.strangers:
            for row in np.flatnonzero(ones[:, a] * ones[:, b]).tolist():
                yield row, _odd_together(owners[a], owners[b])

    # A row with no training row near it, as in a gap or a hollow.

    def _places(self, table: pd.DataFrame) -> np.ndarray:
        numbers = table[list(self.numbers)] if self.numbers or self.labels else table
        scaled = np.nan_to_num((as_numbers(numbers) - self.loc) / self.scale).clip(-1e6, 1e6)
        return np.hstack([scaled, self._indicators(table)])

    def _nearest(self, places: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        distances = torch.cdist(torch.tensor(places), torch.tensor(self.neighbours))
        nearest = distances.topk(k, largest=False)
        return nearest.values.numpy(), nearest.indices.numpy()

    def _with_distances(self, table: pd.DataFrame) -> "Familiar":
        places = self._places(table.iloc[: 5 * _MOST_NEIGHBOURS])
        if len(places) < _LEAST_ROWS or not places.shape[1]:
            return self
        known = replace(self, neighbours=places[:_MOST_NEIGHBOURS])
        found, _ = known._nearest(places, _NEAREST + 1)
        is_neighbour = np.arange(len(places)) < _MOST_NEIGHBOURS
        distances = np.where(is_neighbour, found[:, 1:].mean(1), found[:, :-1].mean(1))
        return replace(known, distance_limit=_exceeded(distances, _DISTANCE_RATE))

    def _far(self, table: pd.DataFrame) -> Flags:
        if self.neighbours is None:
            return
        places, names = self._places(table), self._feature_columns
        distances, nearest = self._nearest(places, _NEAREST)
        for row in np.flatnonzero(distances.mean(1) > self.distance_limit + 1e-4).tolist():
            gaps = np.square(places[row] - self.neighbours[nearest[row]]).mean(0)
            most = dict.fromkeys(names[j] for j in np.argsort(-gaps) if names)
            where = " and ".join(map(repr, list(most)[:2]))
            yield row, "no training row is near it" + f", chiefly in {where}" * bool(where)


def as_numbers(table: pd.DataFrame) -> np.ndarray:
    """``(row, column)`` floats, NaN where empty. Dates and durations are in days."""
    values = np.empty(table.shape)
    for i, (_, column) in enumerate(table.items()):
        if column.dtype.kind == "M":
            column = column - pd.Timestamp(0, unit="s", tz=column.dt.tz)
        days = column / pd.Timedelta(days=1) if column.dtype.kind == "m" else column
        values[:, i] = days.to_numpy(np.float64, na_value=np.nan)
    return values


def describe_unusual(reasons: np.ndarray, index: pd.Index) -> str | None:
    """A notice with the first few reasons, or None where there are none."""
    flagged = np.flatnonzero(reasons != "")
    if not len(flagged):
        return None
    # Values out of range are named first: they are the likeliest to be mistakes.
    first = sorted(flagged[:10_000], key=lambda row: "training had" not in reasons[row])[:3]
    examples = " ".join(f"In {row_at(index, row)}, {reasons[row]}." for row in first)
    return (
        f"{len(flagged):,} of {counted(len(reasons), 'row')} "
        f"{'is' if len(flagged) == 1 else 'are'} unlike the training rows (about 1% would be "
        f"usual), so the model may not hold there. {examples}"
    )


def _odd_together(first: str, second: str) -> str:
    return f"{first!r} and {second!r} do not go together as they did in training"


def _common_codes(labels: pd.Series) -> tuple[int, ...]:
    counts = labels.cat.codes[labels.notna()].value_counts()
    return tuple(counts.index[counts >= 5][:_MOST_LEVELS].tolist())


def _limits(values: np.ndarray, rate: float) -> tuple[float, float]:
    """A little beyond the range, by how thin each tail is, and never across zero."""
    values = values[~np.isnan(values)]
    least, most = values.min(), values.max()
    slack = 1e-5 * (most - least or abs(most))
    lower, upper = min(-_exceeded(-values, rate), least), max(_exceeded(values, rate), most)
    lower = max(lower, 0) if least >= -slack else lower
    upper = min(upper, 0) if most <= slack else upper
    return lower - slack, upper + slack


def _exceeded(scores: np.ndarray, rate: float) -> float:
    """The value that this share of new scores exceed. Too few scores get an exponential tail."""
    ordered, n = np.sort(scores), len(scores)
    if rate * (n + 1) >= 5 or n < 2:
        return float(ordered[min(n, math.ceil((1 - rate) * (n + 1))) - 1])
    k = min(n - 1, 10)
    start = ordered[-k - 1]
    return float(start + (ordered[-k:] - start).mean() * math.log((k + 1) / (n + 1) / rate))
