"""Finding the header and the body among titles, blank rows and footers."""

import math
import re
from collections.abc import Collection
from typing import Any, NamedTuple

import pandas as pd

from pyrouq.data.dates import looks_like_date
from pyrouq.data.frames import fold, fold_name
from pyrouq.data.reader.grids import Grid, tidy
from pyrouq.data.schema import Schema
from pyrouq.errors import InputError, notice, warn

_NUMBER = re.compile(r"[-+−(]?[$€£]?[\d.,' ]*\d[\d.,]*(e[-+]?\d+)?\)? ?[%€]?", re.IGNORECASE)
_SUMMARY = re.compile(r"(grand |sub)?(totals?|sum|average|mean)( .*)?:?", re.IGNORECASE)


class Body(NamedTuple):
    """A table's cells, indexed by their place in the file: as tidy text, and as they were."""

    texts: pd.DataFrame
    given: pd.DataFrame


def text_table(
    grid: Grid, header: int | None, unit: str, needed: Collection[str], new: Schema | None
) -> Body:
    """`unit` is "line" or "row". Of rows to predict by the schema `new`, none is left out."""
    tidied = [(number, [tidy(cell) for cell in cells]) for number, cells in grid]
    rows = [(number, cells) for number, cells in tidied if any(cells) and not _is_fence(cells)]
    if not rows:
        raise InputError("It is empty.")
    if header is not None:
        at = sum(number < header for number, _ in rows)
    elif new is None or (at := _naming(rows, needed)) < 0:
        at = _header_at(rows, unit)
    if at >= len(rows):
        raise InputError("It has no rows under its header.")
    (top, names), body = rows[at], rows[at + 1 :]
    if at and header is None:
        notice(f"The header is taken to be {unit} {top}, and what is above it is skipped.")
    folded = list(map(fold, names))
    repeats = {
        n for n, cells in body if cells[:1] == names[:1] and list(map(fold, cells)) == folded
    }
    if new and len(names) == 1 and (own := new.find(names[0])) and own.kind == "category":
        repeats = set()  # A label may be the same word as its column's name.
    filled = [row for row in body if row[0] not in repeats]
    body = _without_footer(filled, names, unit, new)
    if unit == "line":
        _check_widths(body, names)
    if new is not None:
        end = filled[len(body)][0] if len(body) < len(filled) else math.inf
        below = [row for row in tidied if top < row[0] < end]
        body = sorted(body + _empty_rows(below, body, len(names), unit))
    if not body:
        raise InputError("It has no rows under its header.")
    width = max(len(names), *(len(cells) for _, cells in body))
    names, given = names + [""] * (width - len(names)), dict(grid)
    used = [i for i in range(width) if names[i] or any(any(row[i : i + 1]) for _, row in body)]
    index = pd.Index([number for number, _ in body], name=unit)

    def table(cells: list[list[Any]], dtype: type) -> pd.DataFrame:
        whole = pd.DataFrame([row + [""] * (width - len(row)) for row in cells], index, dtype=dtype)
        return whole[used].set_axis([names[i] or f"Unnamed: {i}" for i in used], axis=1)

    return Body(table([row for _, row in body], str), table([given[n] for n in index], object))


def _is_fence(cells: list[str]) -> bool:
    """As around a table that was pasted from Markdown."""
    return cells[0].startswith("```") and not any(cells[1:])


def _naming(rows: Grid, needed: Collection[str]) -> int:
    """The fullest of the first rows that name every needed column, or -1."""
    names = set(map(fold_name, needed))
    found = [at for at, (_, row) in enumerate(rows[:200]) if names <= set(map(fold_name, row))]
    return max(found if names else [], key=lambda at: _filled(rows[at][1]), default=-1)


def _empty_rows(rows: Grid, body: Grid, width: int, unit: str) -> Grid:
    """Rows of empty cells. A bare line is one only amid a sheet or a single column."""
    last = body[-1][0] if body else 0
    return [
        (number, [])
        for number, cells in rows
        if not any(cells)
        and (number < last if unit == "row" or (width == 1 and not cells) else len(cells) >= width)
    ]


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _values(cells: list[str]) -> list[int]:
    """Where a row has numbers or dates."""
    return [i for i, c in enumerate(cells) if _NUMBER.fullmatch(c) or looks_like_date(c)]


def _header_at(rows: Grid, unit: str) -> int:
    head = [cells for _, cells in rows[:200]]
    width = max(map(_filled, head))
    has_values = any(map(_values, head))
    for at, (cells, below) in enumerate(zip(head, [*head[1:], []], strict=True)):
        unnamed_index = cells[:1] == [""] and all(cells[1:]) and len(cells) == width
        if _filled(cells) <= width / 2 and not (unnamed_index and _values(below)):
            continue
        titled = _filled(below) > _filled(cells) and has_values and not _values(below)
        if titled or (cells[0].startswith("#") and len(cells[0]) > 1 and not _values(below)):
            continue
        numbered = [cell for cell in cells if cell] == list(map(str, range(_filled(cells))))
        values = _values(cells)
        if values and not numbered and len(values) >= len(_values(below)):
            if not _values(below) and below:
                continue  # Such as "Exported, 2024-05-01".
            raise InputError(
                f"{unit.capitalize()} {rows[at][0]} looks like data, and no header comes before "
                f"it. Add a row of column names, or give --header {rows[at][0]} if it is one."
            )
        return at
    return 0


def _without_footer(body: Grid, names: list[str], unit: str, new: Schema | None) -> Grid:
    """Notes and totals under a table are no rows of it. A `new` row is one if it can be."""
    while len(body) > 1 and _filled(names) > 1:
        (number, cells), (previous, _) = body[-1], body[-2]
        first = next(cell for cell in cells if cell)
        position = cells.index(first)
        above = {fold(row[position]) for _, row in body[-200:-1] if position < len(row)}
        note = _filled(cells) == 1 and not _values(cells) and len(first) > 4
        note &= number > previous + 1 or len(first.split()) > 2 or ":" in first
        summary = _SUMMARY.fullmatch(first) and not above & {"min", "max", "median"}
        if fold(first) in above or not (note or summary):
            break
        place = f"{unit.capitalize()} {number} ({first[:40]!r})"
        if new is not None:
            known = new.find(names[position]) if position < len(names) else None
            no_row = (known and known.kind in ("number", "date")) or len(cells) < len(names)
            if not (no_row or (note and number > previous + 1)):
                notice(f"{place} may be a footer. It is predicted, as any row is.")
                break
        notice(f"{place} is taken for a footer, and skipped.")
        body = body[:-1]
    return body


def _check_widths(body: Grid, names: list[str]) -> None:
    for number, cells in body:
        if any(cells[len(names) :]):
            raise InputError(
                f"Line {number} has {len(cells)} cells and the header has {len(names)}. Put quotes "
                "around a value that holds the delimiter, or add the missing column name."
            )
    named = max(i for i, name in enumerate(names) if name) + 1
    if short := [(number, len(cells)) for number, cells in body if len(cells) < named]:
        warn(
            f"Line {short[0][0]} has {short[0][1]} cells and the header has {named}"
            f"{f', as do {len(short) - 1} more' * (len(short) > 1)}. The last cells are taken to "
            "be empty: check that no value was lost."
        )
