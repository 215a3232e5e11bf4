"""Dates, as people write them: their order, their century and their time zone."""

import datetime
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pyrouq.data.frames import row_at
from pyrouq.errors import InputError, warn

_MONTH = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)\.?"
)
_DAY = r"\d{1,2}(?:st|nd|rd|th)?"
_CLOCK = r",?[ T]\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)? ?(?:[ap]m)? ?"
_ZONE = r"(?:Z|UTC|GMT|[+-]\d\d:?(?:\d\d)?)"
_TIME = rf"(?:{_CLOCK}{_ZONE}?)?"
_PLAIN = re.compile(
    rf"(?:\d{{4}}[-/.]\d{{1,2}}[-/.]\d{{1,2}}|(?:1[6-9]|2[01])\d\d-(?:0[1-9]|1[0-2])"
    rf"|(?:[a-z]{{3,9}},? )?(?:{_DAY}\.?[ -]{_MONTH}[ ,-]+(?:\d\d|(?P<short>))"
    rf"|{_MONTH}[ -]{_DAY}[ ,-]+\d\d)\d\d"
    rf"|{_MONTH}[ -]\d{{4}}){_TIME}",
    re.IGNORECASE,
)
_NUMERIC = re.compile(rf"(\d{{1,2}})([-/.])(\d{{1,2}})\2((?:\d\d)?\d\d)({_TIME})", re.IGNORECASE)
_ZONED = re.compile(rf"{_CLOCK}({_ZONE})$", re.IGNORECASE)
_FIRST = {"dmy": "the day first", "mdy": "the month first", "ymd": "the year first"}

SEVERAL_ZONES = "several"
"""The zone of times with more than one offset from UTC, which names no place."""

Years = tuple[float, float]


class Dates(NamedTuple):
    """Times, which are zoned if their text was, and the order and forms of its numbers."""

    values: pd.Series
    order: str | None
    zone: str | None
    forms: tuple[str, ...] = ()


def looks_like_date(text: str) -> bool:
    return bool(_PLAIN.fullmatch(text) or _NUMERIC.fullmatch(text))


def parse_dates(texts: pd.Series, what: str) -> pd.Series:
    """The times of `read_dates`, where nothing more is known of them."""
    return read_dates(texts, what).values


def read_dates(
    texts: pd.Series,
    what: str,
    order: str | None = None,
    years: Years | None = None,
    forms: Collection[str] = (),
) -> Dates:
    """Dates from text with no empty cells.

    Whether 01/02/2024 has its day first is settled by `order`, or by another cell of the column,
    such as 25/02/2024. It is never guessed. A two-digit year is taken to be near `years`.
    `forms` are those of the dates that showed `order`, which is in doubt for any other form.
    """
    texts = texts.astype(str).str.strip()
    cells = _Cells(texts, what)
    numeric = {text: match for text in cells.distinct if (match := _NUMERIC.fullmatch(text))}
    if order is None or (order == "ymd" and any(len(m[4]) > 2 for m in numeric.values())):
        order = _order_of(numeric, cells)
    elif forms and (other := {t: m for t, m in numeric.items() if _form(m) not in forms}):
        _doubt_order(other, order, cells)
    pieces = {text: _around_year(text, numeric.get(text), order, cells) for text in cells.distinct}
    short = {int(year): text for text, (_, year, _) in pieces.items() if year}
    full = _with_centuries(short, years or _span(pieces.values()), cells) if short else {}
    written = {t: f"{a}{full[int(year)] if year else ''}{b}" for t, (a, year, b) in pieces.items()}
    dates = pd.to_datetime(texts.map(written), format="mixed", errors="coerce", utc=True)
    if dates.isna().any():
        raise cells.no_date(texts.iloc[int(dates.isna().argmax())])
    zone = _zone_of(cells)
    found = tuple(sorted(set(map(_form, numeric.values()))))
    return Dates(dates if zone else dates.dt.tz_localize(None), order, zone, found)


def zone_name(zone: Any) -> str:
    """A name that pandas takes back: a place, or else a fixed offset such as "UTC+05:30"."""
    if place := getattr(zone, "key", None) or getattr(zone, "zone", None):
        return place
    if (offset := zone.utcoffset(None)) is not None:
        return str(datetime.timezone(offset))
    found = re.search(r"zoneinfo/([\w/+-]+)", repr(zone))  # As dateutil's zones show their files.
    return found[1] if found else SEVERAL_ZONES


class _Cells:
    """A column's text, for messages that name a cell."""

    def __init__(self, texts: pd.Series, what: str) -> None:
        self.texts, self.what, self.distinct = texts, what, texts.unique().tolist()

    def row(self, text: str) -> str:
        return row_at(self.texts.index, int((self.texts == text).argmax()))

    def where(self, text: str) -> str:
        return f"{text!r} in {self.row(text)}"

    def no_date(self, text: str, order: str | None = None) -> InputError:
        serial = re.fullmatch(r"\d{5}([.,]\d+)?", text)
        return InputError(
            f"{self.what} holds dates{f' with {_FIRST[order]}' if order else ''}, but "
            f"{self.row(text)} has {text!r}, which is not one. "
            + "If that is a spreadsheet's count of days, format the cell as a date. " * bool(serial)
            + "Write it as YYYY-MM-DD, or leave the cell empty."
        )


def _order_of(numeric: dict[str, re.Match[str]], cells: _Cells) -> str | None:
    """None where no cell depends on it."""
    day_first = [text for text, match in numeric.items() if int(match[1]) > 12]
    month_first = [text for text, match in numeric.items() if int(match[3]) > 12]
    if day_first and month_first:
        raise InputError(
            f"{cells.what} has the day first ({cells.where(day_first[0])}) and also the month "
            f"first ({cells.where(month_first[0])}). Write its dates as YYYY-MM-DD."
        )
    cure = (
        "Write dates as YYYY-MM-DD, or say which: --dates dmy, mdy or ymd on the command line, "
        "pd.to_datetime(..., format=) in Python."
    )
    if numeric and all(len(m[1]) == len(m[4]) == 2 and _fits(m, "ymd") for m in numeric.values()):
        first, last = ({int(m[i]) for m in numeric.values()} for i in (1, 4))
        if max(first) > 31 or min(first) == 0:
            return "ymd"
        # Days vary more than years do. With dashes, a year first is usual, and takes more proof.
        dashes = next(iter(numeric.values()))[2] == "-"
        if len(first) <= 2 * len(last) if dashes else len(first) < len(last):
            raise InputError(
                f"{cells.what} is ambiguous: {cells.where(next(iter(numeric)))} may have the year "
                f"first or last. {cure}"
            )
    if day_first or month_first:
        return "dmy" if day_first else "mdy"
    if unclear := [text for text, match in numeric.items() if int(match[1]) != int(match[3])]:
        raise InputError(
            f"{cells.what} is ambiguous: {cells.where(unclear[0])} may have the day or the month "
            f"first. {cure}"
        )
    return None


def _form(match: re.Match[str]) -> str:
    """The separator. With dashes a short year is a form of its own, since it often comes first."""
    return "-yy" if match[2] == "-" and len(match[4]) == 2 else match[2]


def _doubt_order(numeric: dict[str, re.Match[str]], order: str, cells: _Cells) -> None:
    """Warn, unless the cells show that order themselves, or will be refused for not having it."""
    with suppress(InputError):
        if _order_of(numeric, cells) in (order, None):
            return
    if all(_fits(match, order) for match in numeric.values()):
        warn(
            f"{cells.what} has {cells.where(next(iter(numeric)))}, which is not written as the "
            f"training dates were. It is read as they were, with {_FIRST[order]}: write it as "
            "YYYY-MM-DD if that is wrong."
        )


def _parts(match: re.Match[str], order: str) -> dict[str, str]:
    return dict(zip(order, match.group(1, 3, 4), strict=True))


def _fits(match: re.Match[str], order: str) -> bool:
    parts = _parts(match, order)
    return 1 <= int(parts["m"]) <= 12 and 1 <= int(parts["d"]) <= 31


def _around_year(
    text: str, numeric: re.Match[str] | None, order: str | None, cells: _Cells
) -> tuple[str, str, str]:
    """The text before a two-digit year, that year or "", and the text after it."""
    if numeric is None:
        if (plain := _PLAIN.fullmatch(text)) is None:
            raise cells.no_date(text)
        at = plain.start("short")
        return (text, "", "") if at < 0 else (text[:at], text[at : at + 2], text[at + 2 :])
    if not _fits(numeric, order or "dmy"):
        raise cells.no_date(text, order)
    parts = _parts(numeric, order or "dmy")
    # With its month as a word, the parser cannot swap day and month.
    month = "JanFebMarAprMayJunJulAugSepOctNovDec"[3 * int(parts["m"]) - 3 :][:3]
    start, year = f"{parts['d']} {month} ", parts["y"]
    return (start, year, numeric[5]) if len(year) <= 2 else (start + year + numeric[5], "", "")


def _span(pieces: Collection[tuple[str, str, str]]) -> Years | None:
    """The first and last of the years that a column writes in full."""
    found = (re.search(r"\d{4}", start) for start, year, _ in pieces if not year)
    years = [int(match[0]) for match in found if match]
    return (min(years), max(years)) if years else None


def _with_centuries(short: dict[int, str], known: Years | None, cells: _Cells) -> dict[int, int]:
    """The full year for each two-digit one, of which `short` holds a cell."""
    if known is None:
        return _on_their_own(short, cells)
    full = {}
    for year, text in short.items():
        away = {y: max(known[0] - y, y - known[1], 0) for y in range(1500 + year, 2300, 100)}
        nearest, second = sorted(away, key=away.__getitem__)[:2]
        if away[second] <= 1.5 * away[nearest]:
            raise InputError(
                f"{cells.what} is ambiguous: {cells.where(text)} may be in {nearest} or in "
                f"{second}. Write the year in full."
            )
        full[year] = nearest
    return full


def _on_their_own(short: dict[int, str], cells: _Cells) -> dict[int, int]:
    """1969 to 2068, as POSIX has it, unless that puts a date decades ahead, as it does births."""
    full = {year: year + (2000 if year < 69 else 1900) for year in short}
    if max(full.values()) <= datetime.date.today().year + 15:
        return full
    ordered = np.array(sorted(short))
    first = int(ordered[np.diff(ordered, prepend=ordered[-1] - 100).argmax()])
    after = {year: (year - first) % 100 for year in short}
    middle = first + max(after.values()) / 2
    start = first + 100 * round((1990 - middle) / 100)
    warn(
        f"{cells.what} has two-digit years, such as {cells.where(short[first])}, which are read as "
        f"{start} to {start + max(after.values())}. Write them in full if that is wrong."
    )
    return {year: start + later for year, later in after.items()}


def _zone_of(cells: _Cells) -> str | None:
    found = {text: _ZONED.search(text) for text in cells.distinct}
    if not (zoned := {match[1].upper(): text for text, match in found.items() if match}):
        return None
    if naive := [text for text, match in found.items() if not match]:
        raise InputError(
            f"{cells.what} has a time zone in {cells.where(next(iter(zoned.values())))}, and none "
            f"in {cells.where(naive[0])}. Give one in every cell, or in none."
        )
    names = {zone_name(pd.Timestamp(f"2000-01-01 00:00 {zone}").tz) for zone in zoned}
    return names.pop() if len(names) == 1 else SEVERAL_ZONES
