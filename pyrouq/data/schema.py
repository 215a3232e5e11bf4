"""What the training columns were, so that new rows are read in the same way or refused."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from pyrouq.core.storable import Storable
from pyrouq.data.columns import Kind, kind_of
from pyrouq.data.dates import SEVERAL_ZONES, Dates, Years, read_dates, zone_name
from pyrouq.data.frames import (
    as_array,
    as_frame,
    column_names,
    empty_cells,
    fold_name,
    has_names,
    is_table,
    listing,
    row_at,
    show,
)
from pyrouq.errors import InputError, notice, warn

_EPOCH, _DAY = pd.Timestamp(0, unit="s"), pd.Timedelta(days=1).as_unit("s")

EMPTY = {"", "na", "n/a", "n.a.", "#n/a", "#na", "<na>", "nan", "-nan", "nat", "null", "\\n", "?"}
DASHES = {"-", "--", "---", "–", "—", "."}
"""Ways to write an empty cell, in lower case."""


@dataclass(frozen=True)
class Field(Storable, stored_as="data.Field"):
    """One training column.

    Attributes
    ----------
    kind
        None where it was empty.
    low, high
        Its range. Durations are in days, and dates in days since 1970, in UTC if they are zoned.
    whole
        Whether its numbers were integers.
    decimal, unit
        The decimal mark that its text had, and what every cell had besides: "%", "$" or "mm".
    order, zone
        Of dates: "dmy", "mdy" or "ymd" where the text showed it, and the time zone if any.
    labels
        Spellings that are known to be labels, so that one such as "NA" is no empty cell.
    forms
        How the dates that showed `order` were punctuated.
    """

    label: str | int
    kind: Kind | None = None
    low: float | None = None
    high: float | None = None
    whole: bool = False
    decimal: str | None = None
    unit: str = ""
    order: str | None = None
    zone: str | None = None
    labels: tuple[str, ...] = ()
    forms: tuple[str, ...] = ()

    @classmethod
    def learn(cls, label: Any, cells: pd.Series, kind: Kind | None = None) -> "Field":
        """From a column's cells. Those that make no column are for an encoder to refuse."""
        own = cls(int(label) if isinstance(label, Integral) else str(label))
        if not len(values := cells[~empty_cells(cells)]):
            return own
        try:
            kind = kind or kind_of(values, own._what)
        except InputError:
            return own
        if kind == "category":
            texts = (label for label in values.unique() if isinstance(label, str))
            marks = tuple(str(text) for text in texts if text.lower() in EMPTY | DASHES)
            return replace(own, kind=kind, labels=marks)
        if kind == "date":
            return own.with_dates(own._dates(values))
        if kind == "duration":
            return own.with_range(kind, pd.to_timedelta(values) / _DAY)
        numbers = pd.to_numeric(values)
        return replace(own.with_range(kind, numbers), whole=numbers.dtype.kind in "iu")

    def with_range(self, kind: Kind, values: pd.Series) -> "Field":
        numbers = _days(values) if kind == "date" else values
        return replace(self, kind=kind, low=float(numbers.min()), high=float(numbers.max()))

    def with_dates(self, dates: Dates) -> "Field":
        written = replace(self, order=dates.order, zone=dates.zone, forms=dates.forms)
        return written.with_range("date", dates.values)

    @property
    def years(self) -> Years | None:
        """The first and last year of its dates."""
        if self.kind != "date" or self.low is None or self.high is None:
            return None
        low, high = (np.datetime64(int(np.floor(day)), "D") for day in (self.low, self.high))
        return low.astype(object).year, high.astype(object).year

    def is_near(self, values: Any) -> bool:
        """Whether all are within the range, or no further from it than it is wide."""
        if self.low is None or self.high is None:
            return True
        width = (self.high - self.low) or abs(self.high)
        return bool(np.all((values >= self.low - width) & (values <= self.high + width)))

    def read_dates(self, cells: pd.Series) -> pd.Series:
        """New cells of a column of dates, in its order, its century and its zone."""
        filled = ~empty_cells(cells)
        if not filled.any():
            return cells
        values = self.in_zone(self._dates(cells[filled]).values)
        placed = values.set_axis(np.flatnonzero(filled)).reindex(range(len(cells)))
        return placed.set_axis(cells.index)

    def in_zone(self, times: pd.Series) -> pd.Series:
        """Times with no zone are in the training zone. Other mixtures have no one reading."""
        if (times.dt.tz is None) == (self.zone is None):
            return times
        first = f"{self._what} has {show(times.iloc[0])} in {row_at(times.index, 0)}"
        if self.zone is None:
            raise InputError(
                f"{first}, and the training times had no zone. Give these as times on the same "
                "clock, with no zone: in Python, .dt.tz_convert(that zone).dt.tz_localize(None)."
            )
        if self.zone == SEVERAL_ZONES:
            raise InputError(f"{first}, with no zone, and the training times had several. Add it.")
        zoned = times.dt.tz_localize(self.zone, ambiguous="NaT", nonexistent="NaT")
        if zoned.isna().any():
            at = int(zoned.isna().argmax())
            raise InputError(
                f"{self._what} has {show(times.iloc[at])} in {row_at(times.index, at)}, which the "
                f"clocks of {self.zone} skipped or showed twice. Add its offset from UTC."
            )
        said = f"{first}, with no zone. It is read in {self.zone}, as the training times were."
        if (
            self.zone[:4] in ("UTC+", "UTC-")
            and not _days(zoned).between(self.low, self.high).all()
        ):
            warn(f"{said} Add the offset if the clocks have changed since.")
        else:
            notice(said)
        return zoned

    @property
    def _what(self) -> str:
        return f"Column {self.label!r}"

    def _dates(self, values: pd.Series) -> Dates:
        # Arrow's times cannot say which of them a zone's clocks skipped.
        if values.dtype.kind != "M" or isinstance(values.dtype, pd.ArrowDtype):
            values = values.astype(object)
            found = pd.api.types.infer_dtype(values)
            if found == "period":
                values = pd.Series(pd.PeriodIndex(values).to_timestamp(), values.index)
            elif found.startswith("date") and len({getattr(v, "tzinfo", 0) for v in values}) == 1:
                values = pd.to_datetime(values)
            else:
                return read_dates(values, self._what, self.order, self.years, self.forms)
        zone = values.dt.tz
        return Dates(values, None, None if zone is None else zone_name(zone))


def _days(times: pd.Series) -> pd.Series:
    return (pd.to_datetime(times, utc=True).dt.tz_localize(None) - _EPOCH) / _DAY


@dataclass(frozen=True)
class Schema(Storable, stored_as="data.Schema"):
    """The columns of x. It is empty where x was no table, and in a file from before schemas.

    Attributes
    ----------
    parts
        For each table in a dict or tuple of inputs, by its key or position.
    targets
        The labels of y's columns, where it had several.
    source
        Where x was made from a file, the file's columns. They include the per-row arguments, and
        differ from `fields` altogether if the user's own code prepared x.
    """

    fields: tuple[Field, ...] = ()
    parts: dict[Any, "Schema"] = field(default_factory=dict)
    targets: tuple[str, ...] = ()
    source: "Schema | None" = None

    @classmethod
    def learn(cls, x: Any, y: Any = None, groups: Any = None, tabular: bool = False) -> "Schema":
        """With `tabular`, a dict or an array of text is a table too. `groups` hold labels."""
        targets = column_names(as_frame(y, "y"), "y") if is_table(y) else ()
        own = cls(targets=targets if len(targets) > 1 else ())
        named = list(groups) if isinstance(groups, list | tuple) else [groups]
        labels = [name for name in named if isinstance(name, str)]
        if is_table(x) or (tabular and (isinstance(x, Mapping) or _holds_text(x))):
            kinds: dict[Any, Kind] = dict.fromkeys(labels, "category")
            columns = as_frame(x, "x").items()
            return replace(own, fields=tuple(Field.learn(k, v, kinds.get(k)) for k, v in columns))
        parts = {key: cls.learn(part) for key, part in _entries(x) if key not in labels}
        return replace(own, parts={k: part for k, part in parts.items() if part != cls()})

    def find(self, name: Any) -> Field | None:
        """The field of this label: exactly, or else ignoring case and spaces."""
        exact = [f for f in self.fields if str(f.label) == str(name)]
        found = exact or [f for f in self.fields if fold_name(str(f.label)) == fold_name(str(name))]
        return found[0] if len(found) == 1 else None

    def conform(self, x: Any) -> Any:
        """New rows, with their columns in the training order and their dates read as in training.

        What is missing or of the wrong kind is left for the model's encoder to name.
        """
        if self.parts and (given := dict(_entries(x))):
            given |= {k: part.conform(given[k]) for k, part in self.parts.items() if k in given}
            if isinstance(x, Mapping):
                return given
            return type(x)(*given.values()) if hasattr(x, "_fields") else tuple(given.values())
        dated = any(f.kind == "date" for f in self.fields)
        if x is None or not self.fields or not (dated or _has_columns(x)):
            return x
        given_frame = as_frame(x, "x")
        frame = self._in_order(given_frame) if _has_columns(x) else given_frame
        by_position = not has_names(frame) and frame.shape[1] == len(self.fields)
        for at, label in enumerate(frame.columns if dated else ()):
            own = self.fields[at] if by_position else self.find(label)
            exact = by_position or (own and (own.label == label or own.label not in frame))
            if own and own.kind == "date" and exact:
                frame = _with_column(frame, at, own.read_dates(frame.iloc[:, at]))
        return x if frame is given_frame else frame

    def per_row(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Per-row arguments, where a table with a column for each target has them in order."""
        return {
            name: self._by_target(value, name) if name != "x_sd" and _has_columns(value) else value
            for name, value in given.items()
        }

    def read_from(self, file: "Schema", prepared: bool) -> "Schema":
        """With the formats of the file that x came from. The ranges stay those of x."""
        read = {} if prepared else {f.label: f for f in file.fields}
        fields = tuple(
            replace(read[f.label], low=f.low, high=f.high) if f.label in read else f
            for f in self.fields
        )
        return replace(self, fields=fields, source=file)

    def _in_order(self, frame: pd.DataFrame) -> pd.DataFrame:
        wanted = [f.label for f in self.fields]
        found = [int(c) if isinstance(c, Integral) else str(c) for c in frame.columns]
        if found == wanted or len(set(found)) < len(found):
            return frame
        # Columns 0, 1, 2 may be mere positions, and then one too many is a mistake.
        if set(wanted) <= set(found) and (has_names(frame) or wanted != found[: len(wanted)]):
            places = {label: at for at, label in enumerate(found)}
            return frame.iloc[:, [places[label] for label in wanted]]
        if not has_names(frame) and set(wanted) & set(found) and len(found) == len(wanted):
            warn(
                f"x has the columns {listing(found)}, and training had {listing(wanted)}. They are "
                "matched by position: pass x.to_numpy() if that is meant."
            )
        return frame

    def _by_target(self, table: Any, what: str) -> Any:
        frame = as_frame(table, what)
        if frame.shape[1] != len(self.targets):
            return table
        wanted, found = ([*map(fold_name, n)] for n in (self.targets, column_names(frame, "y")))
        if sorted(wanted) == sorted(found):
            return frame.iloc[:, [found.index(name) for name in wanted]]
        # Such as "height_sd" in the place of the target "weight".
        about = [[n for n in wanted if f" {n} " in f" {label} "] for label in found]
        if any(names and own not in names for own, names in zip(wanted, about, strict=True)):
            raise InputError(
                f"{what} has the columns {listing(frame.columns)}, and the targets are "
                f"{listing(self.targets)}. Give it the targets' names, or their order."
            )
        return table


def _entries(x: Any) -> Iterable[tuple[Any, Any]]:
    return x.items() if isinstance(x, Mapping) else enumerate(x) if isinstance(x, tuple) else ()


def _has_columns(x: Any) -> bool:
    return is_table(x) and (getattr(x, "ndim", 2) == 2 or isinstance(x, np.ndarray))


def _holds_text(x: Any) -> bool:
    return as_array(x, "x").dtype.kind not in "biufc"


def _with_column(frame: pd.DataFrame, at: int, cells: pd.Series) -> pd.DataFrame:
    frame = frame.copy(deep=False)
    frame.isetitem(at, cells.array)
    return frame
