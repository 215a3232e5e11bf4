"""One column of a table: what it holds, and its features."""

import re
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from pyrouq.core.storable import Storable
from pyrouq.data.dates import looks_like_date, parse_dates
from pyrouq.data.frames import counted, empty_cells, fold, fold_name, listing, row_at, show
from pyrouq.data.limits import MAX_CATEGORIES
from pyrouq.data.scaling import median
from pyrouq.errors import InputError, notice, warn

Kind = Literal["number", "date", "duration", "category"]
_EPOCH, _DAY = pd.Timestamp(0, unit="s"), pd.Timedelta(days=1).as_unit("s")
_INFERRED: dict[str, Kind] = {
    **dict.fromkeys(("floating", "integer", "mixed-integer-float", "decimal"), "number"),
    **dict.fromkeys(("datetime64", "datetime", "date", "period"), "date"),
    **dict.fromkeys(("timedelta64", "timedelta"), "duration"),
    **dict.fromkeys(("categorical", "boolean", "interval"), "category"),
}
_NAMES_OF_IDS = re.compile(
    r"(.* )?(id|uid|uuid)|id .*|index|idx|#|no\.?|nr\.?|rownames|rowid|row|unnamed: ?\d+"
    r"|(sample|serial|record|row|case|order|ticket|invoice|account|patient) ?(number|num|no\.?|#)"
)


@dataclass(frozen=True)
class Column(Storable, stored_as="data.Column"):
    """How one column becomes features, before they are standardised.

    Attributes
    ----------
    kind
        A number is one feature, and so is a date or a duration, in days. A category has one 0/1
        feature for each level; of two levels, only the second has one.
    fill
        The features of an empty cell: the training median, or each level's training share.
    indicator
        Whether training had empty cells, and so a last feature marks them.
    zoned
        Whether its dates had a time zone, and so are counted in UTC.
    """

    name: str
    kind: Kind
    levels: tuple[Any, ...] = ()
    fill: tuple[float, ...] = ()
    indicator: bool = False
    zoned: bool = False

    @classmethod
    def learn(
        cls, name: str, cells: pd.Series, weights: np.ndarray | None = None
    ) -> "Column | None":
        """Learn from training cells. None, with a notice, for a column that is left out."""
        what, empty = f"Column {name!r}", empty_cells(cells)
        values = cells[~empty]
        kind = kind_of(values, what) if len(values) else "number"
        if reason := _why_left_out(name, values, kind) if len(values) else "it is empty":
            notice(f"{what} is left out: {reason}.")
            return None
        counts = np.ones(len(values))
        if weights is not None and weights[~empty].any():
            counts = weights[~empty]
        if kind == "category":
            column = cls(name, kind, levels_of(values))
            if len(column.levels) > MAX_CATEGORIES:
                raise InputError(
                    f"{what} has {len(column.levels):,} categories, and the limit is "
                    f"{MAX_CATEGORIES:,}, since each is a feature. Merge the rare ones, drop the "
                    "column, or pass integer codes to a net with an nn.Embedding."
                )
            shares = np.bincount(codes_of(values, column.levels), counts) / counts.sum()
            fill = tuple(shares[column._first :].tolist())
        else:
            column = cls(name, kind, zoned=isinstance(cells.dtype, pd.DatetimeTZDtype))
            fill = (median(column._numbers(values), counts),)
        if empty.any():
            used = "the training shares" if kind == "category" else "the training median"
            notice(
                f"{what} has {counted(empty.sum(), 'empty cell')}: filled with {used}, and marked "
                "by an indicator."
            )
        return replace(column, fill=fill, indicator=bool(empty.any()))

    @property
    def features(self) -> tuple[str, ...]:
        """The names of this column's features."""
        own = [f"{self.name}={level}" for level in self.levels[self._first :]] or [self.name]
        return (*own, f"{self.name} is missing") if self.indicator else tuple(own)

    def encode(self, cells: pd.Series) -> np.ndarray:
        """``(row, feature)`` in float64."""
        values, empty = self.read(cells)
        if self.kind == "category":
            # The last row is for the code −1.
            features = np.vstack([np.eye(len(self.levels))[:, self._first :], self.fill])[values]
        else:
            features = values[:, None]
        return np.column_stack([features, empty]) if self.indicator else features

    def read(self, cells: pd.Series) -> tuple[np.ndarray, np.ndarray]:
        """Each cell's number or its level's code, and whether it is empty.

        An empty cell has the number `fill`. Its code is −1, as is that of an unseen level.
        """
        empty, category = empty_cells(cells), self.kind == "category"
        values = np.full(len(cells), -1 if category else self.fill[0])
        if not empty.all():
            values[~empty] = (self._codes if category else self._numbers)(cells[~empty])
        if empty.any() and not self.indicator:
            warn(
                f"Column {self.name!r} has {counted(empty.sum(), 'empty cell')}, first in "
                f"{row_at(cells.index, int(empty.argmax()))}, and had none in training. Typical "
                "training values stand in, so those rows' uncertainty is understated."
            )
        return values, empty

    def decode(self, features: np.ndarray) -> pd.Series:
        """The cells that `encode` would turn into these features, or the nearest ones."""
        own = features[:, : len(self.fill)]
        if self.kind == "category":
            codes = (own[:, 0] > 0.5).astype(int) if self._first else own.argmax(1)
            cells = pd.Series([self.levels[code] for code in codes])
        elif self.kind == "number":
            cells = pd.Series(own[:, 0])
        else:
            spans = pd.Series(np.rint(own[:, 0] * 86_400_000).astype("timedelta64[ms]"))
            cells = spans + _EPOCH if self.kind == "date" else spans
            cells = cells.dt.tz_localize("UTC") if self.zoned else cells
        return cells.mask(features[:, -1] > 0.5) if self.indicator else cells

    @property
    def _first(self) -> int:
        return int(len(self.levels) == 2)

    def _codes(self, values: pd.Series) -> np.ndarray:
        codes = codes_of(values, self.levels)
        if (unseen := codes < 0).any():
            warn(
                f"Column {self.name!r} has {listing(values[unseen].unique())}, first in "
                f"{row_at(values.index, int(unseen.argmax()))}, which training never saw: it had "
                f"{listing(self.levels)}. An average category stands in, so do not rely on "
                f"{'that row' if unseen.sum() == 1 else f'those {unseen.sum():,} rows'}."
            )
        return codes

    def _numbers(self, values: pd.Series) -> np.ndarray:
        what = f"Column {self.name!r}"
        if isinstance(values.dtype, pd.CategoricalDtype):
            values = values.astype(values.dtype.categories.dtype)
        found = pd.api.types.infer_dtype(values)
        if self.kind == "date":
            if found == "period":
                values = pd.Series(pd.PeriodIndex(values).to_timestamp())
            elif not found.startswith("date"):
                values = parse_dates(values, what)
            numbers = (pd.to_datetime(values, utc=True).dt.tz_localize(None) - _EPOCH) / _DAY
        elif found.startswith("date") or found.startswith("timedelta") != (self.kind == "duration"):
            numbers = pd.Series(np.nan, values.index)
        elif self.kind == "duration":
            numbers = pd.to_timedelta(values) / _DAY
        else:
            numbers = pd.to_numeric(values, errors="coerce")
        array = numbers.to_numpy(np.float64, na_value=np.nan)
        if not np.isfinite(array).all():
            at = int(np.isfinite(array).argmin())
            raise InputError(
                f"{what} has {show(values.iloc[at])} in {row_at(values.index, at)}, but needs a "
                f"finite {self.kind}. Correct it, or leave the cell empty."
            )
        return array


def levels_of(values: pd.Series) -> tuple[Any, ...]:
    """The distinct labels: in a categorical's own order, or else sorted."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        found = values.cat.remove_unused_categories().cat.categories.tolist()
        return tuple(map(_label, found))
    found = [_label(value) for value in values.drop_duplicates().tolist()]
    try:
        return tuple(sorted(found))
    except TypeError:
        return tuple(sorted(found, key=str))


def codes_of(values: pd.Series, levels: tuple[Any, ...]) -> np.ndarray:
    """Each value's position in `levels`, or -1. Failing an exact match, its spelling decides."""
    exact = {level: code for code, level in enumerate(levels)}
    loose: dict[str, int] = {}
    for level, code in exact.items():
        loose[_spelling(level)] = -1 if _spelling(level) in loose else code
    positions, distinct = pd.factorize(values)
    labels = map(_label, distinct.tolist())
    codes = [exact.get(label, loose.get(_spelling(label), -1)) for label in labels]
    return np.array([*codes, -1])[positions]


def _label(value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    return value if isinstance(value, str | int | float) else str(value)


def _spelling(label: Any) -> str:
    return fold(int(label) if isinstance(label, float) and label.is_integer() else label)


# What a column holds, judged from its type, its values and its name.


def kind_of(values: pd.Series, what: str) -> Kind:
    """The kind of a column's filled cells. Text that is all numbers or all dates counts as such."""
    inferred = pd.api.types.infer_dtype(values)
    if inferred in _INFERRED:
        return _INFERRED[inferred]
    if inferred == "complex" or not all(map(pd.api.types.is_scalar, values.iloc[:100])):
        raise InputError(
            f"{what} has {show(values.iloc[0])} in {row_at(values.index, 0)}. A cell needs one "
            "real number, label or date: split the column, or drop it."
        )
    texts = values.astype(str).str.strip()
    some = texts.unique()[:200]
    if sum(map(looks_like_date, some)) > len(some) / 2:
        return "date"
    if are_codes(texts):
        return "category"
    numeric = pd.to_numeric(texts, errors="coerce").notna().to_numpy()
    _refuse_stray_words(texts, numeric, what)
    return "number" if numeric.all() else "category"


def are_codes(texts: pd.Series) -> bool:
    """Digits of one width with leading zeros, as postal codes are."""
    padded = texts.str.fullmatch(r"0\d{2,}").any()
    return bool(padded and texts.str.isdigit().all() and texts.str.len().nunique() == 1)


def _refuse_stray_words(texts: pd.Series, numeric: np.ndarray, what: str) -> None:
    """Refuse a column of numbers with a few words in it, which would pass for categories."""
    if numeric.all():
        return
    words, numbers = texts[~numeric].nunique(), texts[numeric].nunique()
    few_words = numeric.mean() >= 0.9 or (numeric.mean() > 0.5 and words <= 5)
    if few_words or (numbers >= 5 and words <= 3):
        at, others = int(numeric.argmin()), int((~numeric).sum()) - 1
        raise InputError(
            f"{what} holds numbers, but {row_at(texts.index, at)} has {texts.iloc[at]!r}"
            f"{f' (and {others:,} more have text)' * (others > 0)}. Correct it or leave the cell "
            "empty. If the values are labels, say so: astype('category') in Python, --categorical "
            "on the command line."
        )


def _why_left_out(name: str, values: pd.Series, kind: Kind) -> str | None:
    """Why a column would not help with new rows, where that is so."""
    if isinstance(values.dtype, pd.CategoricalDtype) or kind not in ("number", "category"):
        return None
    if kind == "number" and not _named_as_id(name):
        return None
    counts = values.value_counts()
    rows, distinct = len(values), len(counts)
    scattered = (rows >= 5 and distinct > 0.8 * rows) or (distinct > 20 and distinct > rows / 3)
    if kind == "number":
        whole = (pd.to_numeric(values) % 1 == 0).all()
        return "it looks like an identifier (rename it to keep it)" if scattered and whole else None
    keep = "make it categorical to keep it"
    words = np.mean([len(str(text).split()) for text in counts.index[:1000]])
    if words >= 5 and (counts == 1).sum() >= max(2, distinct / 4):
        return f"it looks like free text ({keep})"
    if scattered:
        return f"it looks like an identifier, with {distinct:,} values in {rows:,} rows ({keep})"
    return None


def _named_as_id(name: str) -> bool:
    return bool(_NAMES_OF_IDS.fullmatch(fold_name(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))))
