"""Columns of text as numbers, dates or labels."""

import re
from collections.abc import Collection

import numpy as np
import pandas as pd

from pyrouq.data.columns import are_codes
from pyrouq.data.dates import looks_like_date, parse_dates
from pyrouq.data.frames import fold, row_at
from pyrouq.data.reader.options import Options
from pyrouq.errors import InputError, notice

_EMPTY = {"", "na", "n/a", "n.a.", "#n/a", "#na", "<na>", "nan", "-nan", "nat", "null", "\\n", "?"}
_DASHES = {"-", "--", "---", "–", "—", "."}
_EMPTY_AMONG_VALUES = {*_DASHES, "none", "nil", "missing", "unknown", "(blank)", "(null)", ".."}
_EXPONENT = r"(?:[eE][-+]?\d+)?"


def _pattern(decimal: str, thousands: str) -> str:
    whole = rf"(?:[1-9]\d{{0,2}}(?:[{thousands} '’]\d{{2,3}})*[{thousands} '’]\d{{3}}|\d+)"
    return rf"[-+]?(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+){_EXPONENT}%?"


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def decimal_marks(table: pd.DataFrame) -> set[str]:
    """The decimal marks that some number in the file leaves no doubt about."""
    marks = set()
    for _, texts in table.items():
        point, comma = _readable(_bare(texts.drop_duplicates().iloc[:1000]))
        if (point | comma).mean() > 0.5:
            marks |= {"."} if (point & ~comma).any() else set()
            marks |= {","} if (comma & ~point).any() else set()
    return marks


def typed(texts: pd.Series, options: Options, marks: Collection[str], delimiter: str) -> pd.Series:
    """Numbers with a few words among them stay text, for the encoder to report if it uses them."""
    what, lower = f"Column {texts.name!r}", texts.str.lower()
    if texts.name in options.categorical:
        return labels(texts, options).astype("category")
    values = texts[~lower.isin(_EMPTY | _EMPTY_AMONG_VALUES)]
    distinct = values.drop_duplicates()
    if distinct.empty or are_codes(distinct):
        return labels(texts, options)
    if distinct.iloc[:200].map(looks_like_date).mean() > 0.5:
        dayfirst = None if options.dates is None else options.dates == "dmy"
        return parse_dates(values, what, dayfirst).reindex(texts.index)
    bare = _bare(_without_unit(values, what))
    point, comma = _readable(bare)
    numeric = point | comma
    if numeric.mean() <= 0.5:
        return labels(texts, options)
    mark = options.decimal or _decimal_mark(bare, point, comma, marks, delimiter, what)
    wrong = numeric & ~(point if mark == "." else comma)
    percent = bare[numeric].str.endswith("%")
    if wrong.any() or percent.nunique() > 1:
        odd = wrong if wrong.any() else percent != percent.mode().iloc[0]
        usual = (
            f"has {mark!r} as its decimal mark" if wrong.any() else "mixes percentages and numbers"
        )
        raise InputError(f"{what} {usual}, but {_cell(values, odd)}. Write them all one way.")
    digits = bare[numeric].str.replace(rf"[ '’%{',' if mark == '.' else '.'}]", "", regex=True)
    digits = digits.str.replace(",", ".") + ("e-2" if percent.all() else "")
    if not numeric.all():
        return values.mask(numeric, digits).reindex(texts.index)
    whole = digits.str.fullmatch(r"[-+]?\d{1,18}").all()
    numbers = np.array(digits.tolist(), dtype=np.int64 if whole else np.float64)
    column = pd.Series(numbers, values.index, name=texts.name)
    return column.astype("Int64" if whole and len(values) < len(texts) else column.dtype).reindex(
        texts.index
    )


def labels(texts: pd.Series, options: Options) -> pd.Series:
    """Text, where labels that differ only in letter case take their most common spelling."""
    signs = texts.eq("+").any()
    texts = texts.mask(texts.str.lower().isin(_EMPTY if signs else _EMPTY | _DASHES))
    if options.keep_case:
        return texts
    counts = texts.value_counts().sort_index().sort_values(ascending=False, kind="stable")
    usual: dict[str, str] = {}
    spelling = {text: usual.setdefault(fold(text), text) for text in counts.index}
    if merged := [text for text in spelling if spelling[text] != text]:
        notice(
            f"Column {texts.name!r}: {merged[0]!r} is read as {spelling[merged[0]]!r}, and so on "
            "for labels that differ only in case. Give --keep-case to tell them apart."
        )
        return texts.map(spelling)
    return texts


def _without_unit(texts: pd.Series, what: str) -> pd.Series:
    """Where every cell is a number, a space and the same unit, as in "412.5 mm"."""
    found = re.fullmatch(r"[-+−]?[\d.,]*\d( [^\d\s%]{1,8})", texts.iloc[0])
    if found is None or not texts.str.endswith(found[1]).all():
        return texts
    numbers = texts.str.removesuffix(found[1])
    if not numbers.str.fullmatch(r"[-+−]?[\d.,]*\d").all():
        return texts
    notice(f"{what} is read as numbers in {found[1].strip()}.")
    return numbers


def _bare(texts: pd.Series) -> pd.Series:
    """Without currency signs, and with a plain minus for each way of writing a negative."""
    if not texts.str.contains(r"[^\d.,a-zA-Z+-]|-$").any():
        return texts
    texts = texts.str.normalize("NFKC").str.replace(r" ?[$€£¥] ?", "", regex=True)
    texts = texts.str.replace("[−–]", "-", regex=True)
    negative = texts.str.replace(r"^\((.*)\)$", r"-\1", regex=True)
    return negative.str.replace(r"^(\d.*)-$", r"-\1", regex=True).str.replace(" %", "%")


def _readable(texts: pd.Series) -> tuple[pd.Series, pd.Series]:
    """Which are numbers with a decimal point, and which with a decimal comma."""
    point, comma = (texts.str.fullmatch(_PATTERNS[mark]).astype(bool) for mark in ".,")
    return point, comma


def _decimal_mark(
    texts: pd.Series,
    point: pd.Series,
    comma: pd.Series,
    marks: Collection[str],
    delimiter: str,
    what: str,
) -> str:
    """The column decides if it can, and then the rest of the file."""
    if (point != comma).any():
        return "." if point.sum() >= comma.sum() else ","
    unclear = point & texts.str.contains("[.,]")
    if len(marks) == 1 or not unclear.any():
        return min(marks, default=".")
    if not marks and delimiter != ";" and not texts[unclear].str.contains(",").any():
        return "."
    sign = re.findall("[.,]", texts[unclear].iloc[0])[0]
    raise InputError(
        f"{what} is ambiguous: {_cell(texts, unclear)}, where {sign!r} may mark decimals or "
        "thousands. Give the decimal mark: --decimal . or --decimal ,"
    )


def _cell(texts: pd.Series, which: pd.Series) -> str:
    at = texts.index.get_loc(which.idxmax())
    return f"{row_at(texts.index, at)} has {texts.iloc[at]!r}"
