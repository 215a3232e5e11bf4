"""Finding the header and the body among titles, blank rows and footers."""

import re

import pandas as pd

from pyrouq.data.dates import looks_like_date
from pyrouq.data.frames import fold
from pyrouq.data.reader.grids import Grid
from pyrouq.errors import InputError, notice, warn

_NUMBER = re.compile(r"[-+−(]?[$€£]?[\d.,' ]*\d[\d.,]*(e[-+]?\d+)?\)? ?[%€]?", re.IGNORECASE)
_SUMMARY = re.compile(r"(grand |sub)?(totals?|sum|average|mean)( .*)?:?", re.IGNORECASE)


def text_table(grid: Grid, header: int | None, unit: str) -> pd.DataFrame:
    """The body as text, indexed by its place in the file. `unit` is "line" or "row"."""
    rows = [(number, cells) for number, cells in grid if any(cells) and cells[0][:3] != "```"]
    if not rows:
        raise InputError("It is empty.")
    at = _header_at(rows, unit) if header is None else sum(number < header for number, _ in rows)
    if at >= len(rows) - 1:
        raise InputError("It has no rows under its header.")
    (top, names), body = rows[at], rows[at + 1 :]
    if at and header is None:
        notice(f"The header is taken to be {unit} {top}, and what is above it is skipped.")
    folded = list(map(fold, names))
    repeats = {
        n for n, cells in body if cells[:1] == names[:1] and list(map(fold, cells)) == folded
    }
    body = _without_footer([row for row in body if row[0] not in repeats], names, unit)
    if not body:
        raise InputError("It has no rows under its header.")
    width = max(len(names), *(len(cells) for _, cells in body))
    if unit == "line":
        _check_widths(body, names)
    cells = [row + [""] * (width - len(row)) for _, row in body]
    table = pd.DataFrame(cells, pd.Index([number for number, _ in body], name=unit), dtype=str)
    names = names + [""] * (width - len(names))
    used = [i for i in range(width) if names[i] or table[i].ne("").any()]
    return table[used].set_axis([names[i] or f"Unnamed: {i}" for i in used], axis=1)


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


def _without_footer(body: Grid, names: list[str], unit: str) -> Grid:
    """Notes and totals under a table are no rows of it."""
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
        notice(f"{unit.capitalize()} {number} ({first[:40]!r}) is taken for a footer, and skipped.")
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
