"""Columns of text as numbers, dates or labels.

One path serves training rows and new ones. It is handed the column's `Field` where training has
made one, and otherwise finds the same things out from the cells.
"""

import re
import unicodedata
from dataclasses import dataclass

import numpy as np
import pandas as pd

from pyrouq.data.columns import are_codes
from pyrouq.data.dates import looks_like_date, read_dates
from pyrouq.data.frames import fold, row_at
from pyrouq.data.limits import MAX_CATEGORIES
from pyrouq.data.reader.grids import tidy
from pyrouq.data.reader.options import Options
from pyrouq.data.schema import DASHES, EMPTY, Field
from pyrouq.errors import InputError, notice, warn

_EMPTY_AMONG_VALUES = {
    *(*EMPTY, *DASHES),
    *("none", "nil", "missing", "unknown", "(blank)", "(null)", ".."),
}
_EXPONENT = r"(?:[eE][-+]?\d+)?"
_SIGNS = ("", "%", "$", "€", "£", "¥")
_UNIT = r"(?<=\d) ([^\d\s%]{1,8})$"
# Full-width and small characters only: all of NFKC would make 102 of 10².
_NARROW = {c: unicodedata.normalize("NFKC", chr(c)) for c in range(0xFE50, 0xFFE7)}


def _pattern(decimal: str, thousands: str) -> str:
    whole = rf"(?:[1-9]\d{{0,2}}(?:[{thousands} '’]\d{{2,3}})*[{thousands} '’]\d{{3}}|\d+)"
    return rf"[-+]?(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+){_EXPONENT}"


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}


@dataclass(frozen=True)
class Dialect:
    """What a file as a whole shows.

    Attributes
    ----------
    delimiter
        "" where the file stores numbers as numbers.
    marks, empties
        The decimal marks that some number leaves no doubt about, and the words among its numbers.
    """

    delimiter: str = ""
    marks: frozenset[str] = frozenset()
    empties: frozenset[str] = frozenset()

    @classmethod
    def of(cls, table: pd.DataFrame, delimiter: str) -> "Dialect":
        marks, empties = set(), set()
        for _, column in table.items():
            texts = column.drop_duplicates().iloc[:1000]
            empty = texts.str.lower().isin(_EMPTY_AMONG_VALUES)
            point, comma = _readable(_split(texts[~empty])[0])
            if len(point) and (point | comma).mean() > 0.5:
                marks |= {"."} if (point & ~comma).any() else set()
                marks |= {","} if (comma & ~point).any() else set()
                empties |= set(texts[empty])
        return cls(delimiter, frozenset(marks), frozenset(empties))


def typed(
    cells: pd.Series, options: Options, dialect: Dialect, known: Field | None, target: bool
) -> tuple[pd.Series, Field]:
    """A column's values, and how they were written.

    Numbers with a few words among them stay text, for the encoder to report if it uses them.
    """
    name, categorical = str(cells.name), cells.name in options.categorical
    if pd.api.types.infer_dtype(cells) != "string":  # Parquet's columns keep their types.
        stored = cells.astype("category") if categorical else cells
        return _as_stored(stored, known), Field.learn(name, stored)
    texts = cells if dialect.delimiter else cells.fillna("").map(tidy).astype(str)
    values = texts[~texts.str.lower().isin(_EMPTY_AMONG_VALUES)]
    known = known if known and known.kind in ("number", "date", "category") else None
    kind = "category" if categorical else known.kind if known else _kind(values)
    if kind == "category":
        column, field = _labels(texts, options, dialect, known, target)
        return column.astype("category") if categorical else column, field
    if values.empty:
        return pd.Series(np.nan, texts.index, name=name), Field(name)
    if kind == "number":
        column, field = _numbers(values, options, dialect, known)
        if column.dtype == np.int64 and len(values) < len(texts):
            column = column.astype("Int64")
    else:
        seen = known or Field(name)
        order, forms = (options.dates, ()) if options.dates else (seen.order, seen.forms)
        dates = read_dates(values, f"Column {name!r}", order, seen.years, forms)
        field = Field(name).with_dates(dates)
        column = known.in_zone(dates.values) if known else dates.values
    return column.reindex(texts.index), field


def _kind(values: pd.Series) -> str:
    distinct = values.drop_duplicates()
    if distinct.empty or are_codes(distinct):
        return "category"
    if distinct.iloc[:200].map(looks_like_date).mean() > 0.5:
        return "date"
    bare, units = _split(values)
    numeric = np.logical_or(*_readable(bare))
    # "3 days" and "2 weeks" are labels.
    worded = ~units.isin(_SIGNS)
    numeric &= ~worded | (units.nunique() == 1 and numeric.all())
    return "number" if numeric.mean() > 0.5 else "category"


def _as_stored(column: pd.Series, known: Field | None) -> pd.Series:
    if known and known.kind == "date":
        return known.read_dates(column)
    floats = known and known.kind == "number" and not known.whole and column.dtype.kind in "iu"
    return column.astype(np.float64) if floats else column


# Labels.


def _labels(
    texts: pd.Series, options: Options, dialect: Dialect, known: Field | None, target: bool
) -> tuple[pd.Series, Field]:
    """Text, where labels that differ only in letter case take their most common spelling."""
    distinct = texts.unique().tolist()
    marks = {text for text in distinct if text.lower() in EMPTY | DASHES}
    if options.na is None and known is not None:
        marks -= set(known.labels)
    else:
        marks -= _labels_among(marks, texts, options, dialect, target)
    texts = texts.mask(texts.isin(marks))
    counts = texts.value_counts().sort_index().sort_values(ascending=False, kind="stable")
    labels = list(known.labels) if known else counts.index.tolist()
    if not options.keep_case:
        usual = {fold(label): label for label in reversed(labels)}
        spelling = {text: usual.get(fold(text), text) for text in counts.index}
        if merged := [text for text in spelling if spelling[text] != text]:
            notice(
                f"Column {texts.name!r}: {merged[0]!r} is read as {spelling[merged[0]]!r}, and so "
                "on for labels that differ only in case. Give --keep-case to tell them apart."
            )
            texts, labels = texts.map(spelling), [text for text in labels if text not in merged]
    if len(labels) > MAX_CATEGORIES:
        labels = [label for label in labels if label.lower() in EMPTY | DASHES]
    return texts, Field(str(texts.name), "category" if labels else None, labels=tuple(labels))


def _labels_among(
    marks: set[str], texts: pd.Series, options: Options, dialect: Dialect, target: bool
) -> set[str]:
    """Which of the usual marks of an empty cell are labels here, as NA is beside EU."""
    others = [text for text in texts.unique() if text not in marks]
    found = {"-"} if "+" in others else set()
    words = {mark for mark in marks if mark.isalpha()}
    if options.na is not None:
        return found | words if options.na == "label" else found
    codes = all(re.fullmatch("[A-Z]{1,5}", text) for text in others)
    codes &= any(len(text) > 1 for text in others)
    for word in sorted(words) if others else ():
        # No program writes an empty cell as "Na" or "Nan".
        is_label = (word.istitle() and word != "Null") or (word == "NA" and codes)
        among_numbers = word in dialect.empties
        if is_label:
            found.add(word)
        elif among_numbers:
            continue
        tell = warn if target and is_label == among_numbers else notice
        reading, flag = ("a label", "empty") if is_label else ("an empty cell", "label")
        tell(
            f"Column {texts.name!r}: {_cell(texts, texts == word)}, which is read as {reading}. "
            f"Give --na {flag} if it is not."
        )
    return found


# Numbers.


def _numbers(
    values: pd.Series, options: Options, dialect: Dialect, known: Field | None
) -> tuple[pd.Series, Field]:
    name = str(values.name)
    what, (bare, units) = f"Column {name!r}", _split(values)
    point, comma = _readable(bare)
    numeric = point | comma
    if known is None and units[numeric].nunique() > 1:
        numeric &= units.isin(_SIGNS)
    if known is not None and not numeric.all():
        at = int(numeric.argmin())
        raise InputError(
            f"{what} has {values.iloc[at]!r} in {row_at(values.index, at)}, and had numbers in "
            "training. Correct it, or leave the cell empty."
        )
    texts, bare, units = values[numeric], bare[numeric], units[numeric]
    mark = options.decimal or _decimal_mark(texts, bare, dialect, known)
    if (wrong := ~(comma if mark == "," else point)[numeric]).any():
        raise InputError(
            f"{what} has {mark!r} as its decimal mark, but {_cell(texts, wrong)}. Write them all "
            "one way."
        )
    unit = _unit(texts, units, known)
    digits = _digits(bare, mark)
    if unit == "%" if known is None else _are_percentages(texts, digits, unit, dialect, known):
        plain = ~digits.str.contains("[eE]")
        digits = (digits + "e-2").where(plain, (digits.astype(float) / 100).map(repr))
    if not numeric.all():
        return values.mask(numeric, digits), Field(name)
    whole = bool(digits.str.fullmatch(r"[-+]?\d{1,18}").all()) and (known is None or known.whole)
    numbers = np.array(digits.tolist(), dtype=np.int64 if whole else np.float64)
    column = pd.Series(numbers, values.index, name=name)
    # How a workbook stores a number says nothing of how its owner writes one.
    written = mark if dialect.delimiter or bare.str.contains(",").any() else None
    return column, Field(name, whole=whole, decimal=written, unit=unit).with_range("number", column)


def _split(texts: pd.Series) -> tuple[pd.Series, pd.Series]:
    """Each number, with a plain minus for any way of writing one, and its unit, sign or ""."""
    if not texts.str.contains(r"[^\d.,a-zA-Z+-]|-$").any():
        return texts, pd.Series("", texts.index, dtype=texts.dtype)
    texts = texts.astype(object).str.translate(_NARROW)  # Arrow's patterns cannot look behind.
    words = texts.str.findall(_UNIT).str.join("")
    texts = texts.str.replace(_UNIT, "", regex=True)
    units = (texts.str.findall("[$€£¥%]").str.join("") + " " + words).str.strip()
    texts = texts.str.replace(r" ?[$€£¥%] ?", "", regex=True).str.replace("[−–]", "-", regex=True)
    negative = texts.str.replace(r"^\((.*)\)$", r"-\1", regex=True)
    return negative.str.replace(r"^(\d.*)-$", r"-\1", regex=True), units


def _readable(texts: pd.Series) -> tuple[pd.Series, pd.Series]:
    """Which are numbers with a decimal point, and which with a decimal comma."""
    point, comma = (texts.str.fullmatch(_PATTERNS[mark]).astype(bool) for mark in ".,")
    return point, comma


def _digits(texts: pd.Series, mark: str | None) -> pd.Series:
    ungrouped = texts.str.replace(f"[ '’{'.' if mark == ',' else ','}]", "", regex=True)
    return ungrouped.str.replace(",", ".")


def _decimal_mark(
    texts: pd.Series, bare: pd.Series, dialect: Dialect, known: Field | None
) -> str | None:
    """The column decides if it can, then training, then the rest of the file. None if unknown."""
    point, comma = _readable(bare)
    if (point != comma).any():
        return "." if point.sum() >= comma.sum() else ","
    unclear, marks = bare.str.contains("[.,]"), set(dialect.marks)
    if known and known.decimal and unclear.any():
        near = {m for m in ".," if known.is_near(_digits(bare, m).astype(float) * _scale(known))}
        # The new file may be in another dialect. Its other columns, or the range, would show it.
        disputed = near if len(near) == 1 else marks
        marks = {known.decimal} if known.decimal in disputed or not disputed else {".", ","}
    if len(marks) == 1 or not unclear.any():
        return marks.pop() if len(marks) == 1 else None
    if not marks and dialect.delimiter != ";" and not bare[unclear].str.contains(",").any():
        return "."
    sign = re.findall("[.,]", bare[unclear].iloc[0])[0]
    raise InputError(
        f"Column {texts.name!r} is ambiguous: {_cell(texts, unclear)}, where {sign!r} may mark "
        "decimals or thousands. Give the decimal mark: --decimal . or --decimal ,"
    )


def _scale(known: Field) -> float:
    return 0.01 if known.unit == "%" else 1.0


def _unit(texts: pd.Series, units: pd.Series, known: Field | None) -> str:
    """The column's one unit. Some cells may leave it out, unless it is a percent sign."""
    what, given = f"Column {texts.name!r}", units[units != ""]
    if given.empty:
        return ""
    unit = str(given.mode().iloc[0])
    if (given == "%").any() and units.nunique() > 1:
        odd = _cell(texts, units != units.mode().iloc[0])
        raise InputError(f"{what} mixes percentages and numbers, as {odd}. Write them all one way.")
    usual = known.unit if known and known.unit else unit
    if (other := (units != "") & (units != usual)).any():
        raise InputError(
            f"{what} {'is' if known is None else 'was trained'} in {usual}, but "
            f"{_cell(texts, other)}. Convert it to {usual}."
        )
    if known is None and unit not in _SIGNS:
        notice(f"{what} is read as numbers in {unit}.")
    elif known and not known.unit and unit != "%":
        warn(f"{what} had no unit in training, and is taken to have been in {unit}, as it is here.")
    return unit


def _are_percentages(
    texts: pd.Series, digits: pd.Series, unit: str, dialect: Dialect, known: Field
) -> bool:
    """Whether to divide by 100. If only one table has the sign, the training range must tell."""
    if (unit == "%") == (known.unit == "%"):
        return unit == "%"
    numbers = digits.astype(float)
    plain, percent = known.is_near(numbers), known.is_near(numbers / 100)
    # A workbook stores 12% as 0.12.
    if plain != percent or not numbers.any() or (plain and not unit and not dialect.delimiter):
        return not plain
    had = "percentages" if known.unit == "%" else "numbers with no percent sign"
    raise InputError(
        f"Column {texts.name!r} had {had} in training, but {_cell(texts, numbers != 0)}, which may "
        "or may not be hundredths. Write it as in training."
    )


def _cell(texts: pd.Series, which: pd.Series) -> str:
    at = int(which.argmax())
    return f"{row_at(texts.index, at)} has {texts.iloc[at]!r}"
