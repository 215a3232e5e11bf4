"""Dates, as people write them."""

import re

import pandas as pd

from pyrouq.data.frames import row_at
from pyrouq.errors import InputError

_MONTH = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)\.?"
)
_DAY = r"\d{1,2}(?:st|nd|rd|th)?"
_ZONE = r"(?:Z|UTC|GMT|[+-]\d\d:?(?:\d\d)?)"
_TIME = rf"(?:,?[ T]\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)? ?(?:[ap]m)? ?{_ZONE}?)?"
_PLAIN = re.compile(
    rf"(?:\d{{4}}[-/.]\d{{1,2}}[-/.]\d{{1,2}}|(?:1[6-9]|2[01])\d\d-(?:0[1-9]|1[0-2])"
    rf"|(?:[a-z]{{3,9}},? )?(?:{_DAY}\.?[ -]{_MONTH}[ ,-]+(?:\d\d)?"
    rf"|{_MONTH}[ -]{_DAY}[ ,-]+\d\d)\d\d"
    rf"|{_MONTH}[ -]\d{{4}}){_TIME}",
    re.IGNORECASE,
)
_EITHER_WAY = re.compile(rf"(\d{{1,2}})([-/.])(\d{{1,2}})\2((?:\d\d)?\d\d{_TIME})", re.IGNORECASE)


def looks_like_date(text: str) -> bool:
    return bool(_PLAIN.fullmatch(text) or _EITHER_WAY.fullmatch(text))


def parse_dates(texts: pd.Series, what: str, dayfirst: bool | None = None) -> pd.Series:
    """Times in UTC, from text with no empty cells. One with no time zone is taken as it stands.

    Whether 01/02/2024 has its day first is settled by `dayfirst`, or by another cell of the
    column, such as 25/02/2024. It is never guessed.
    """
    texts = texts.astype(str).str.strip()
    parts = {text: m for text in texts.unique() if (m := _EITHER_WAY.fullmatch(text))}
    if dayfirst is None:
        dayfirst = _day_comes_first(texts, parts, what)
    ordered = {text: _month_named(match, dayfirst) for text, match in parts.items()}
    written = texts.map(lambda text: ordered.get(text, text) if looks_like_date(text) else None)
    dates = pd.to_datetime(written, format="mixed", errors="coerce", utc=True)
    if dates.isna().any():
        at = int(dates.isna().argmax())
        raise InputError(
            f"{what} holds dates, but {row_at(texts.index, at)} has {texts.iloc[at]!r}, which is "
            "not one. Write it as YYYY-MM-DD, or leave the cell empty."
        )
    return dates.dt.tz_localize(None)


def _day_comes_first(texts: pd.Series, parts: dict[str, re.Match[str]], what: str) -> bool:
    def where(text: str) -> str:
        return f"{text!r} in {row_at(texts.index, int((texts == text).argmax()))}"

    day_first = [text for text, match in parts.items() if int(match[1]) > 12]
    month_first = [text for text, match in parts.items() if int(match[3]) > 12]
    if day_first and month_first:
        raise InputError(
            f"{what} has the day first ({where(day_first[0])}) and also the month first "
            f"({where(month_first[0])}). Write its dates as YYYY-MM-DD."
        )
    unclear = [text for text, match in parts.items() if int(match[1]) != int(match[3])]
    if unclear and not day_first and not month_first:
        raise InputError(
            f"{what} is ambiguous: {where(unclear[0])} may have the day or the month first. Write "
            "dates as YYYY-MM-DD, or say which: --dates dmy or --dates mdy on the command line, "
            "pd.to_datetime(..., dayfirst=) in Python."
        )
    return bool(day_first)


def _month_named(match: re.Match[str], dayfirst: bool) -> str | None:
    """The date with its month as a word, so that the parser cannot swap day and month."""
    day, month = (match[1], match[3]) if dayfirst else (match[3], match[1])
    if not (1 <= int(month) <= 12 and 1 <= int(day) <= 31):
        return None
    name = "JanFebMarAprMayJunJulAugSepOctNovDec"[3 * int(month) - 3 :][:3]
    # The POSIX rule for two-digit years, since the parser's own moves with today's date.
    century = "" if match[4][:4].isdigit() and len(match[4]) > 3 else "20"
    if century and int(match[4][:2]) >= 69:
        century = "19"
    return f"{day} {name} {century}{match[4]}"
