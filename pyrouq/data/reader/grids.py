"""The cells of a text file or a workbook, as numbered rows of text."""

import csv
import datetime
import io
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Collection
from itertools import islice
from typing import Any

from charset_normalizer import CharsetMatch, from_bytes

from pyrouq.data.frames import fold_name, listing
from pyrouq.data.reader.options import Options
from pyrouq.errors import InputError, notice

Grid = list[tuple[int, list[Any]]]
"""Each row's number, and its cells: text, or in a workbook any value."""

# The accepted encodings, ranked, since the library's own ranking is by likeness to prose.
# Latin-1 stands for Windows-1252 with an unassigned byte.
_RANKS = {
    **{"utf_8": 0, "cp1252": 1, "latin_1": 1},
    **dict.fromkeys(["utf_16", "utf_16_le", "utf_16_be", "utf_32"], 2),
}
# Nothing in a file confirms these, so the user is told.
_UNMARKED = {
    **dict.fromkeys(["cp1252", "latin_1"], "Windows-1252"),
    **{"utf_16_le": "UTF-16-LE", "utf_16_be": "UTF-16-BE"},
}
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\x1a"))


def verbatim(value: Any) -> str:
    """A cell as it was written."""
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return "" if value is None else str(value)


def tidy(value: Any) -> str:
    """As text, without stray spaces or the marks that keep text as text in a spreadsheet."""
    if isinstance(value, datetime.timedelta):
        value = value / datetime.timedelta(days=1)
    if isinstance(value, float):
        text = repr(value).removesuffix(".0")
        # A fourth decimal says that the point in 1.234 does not mark thousands.
        return text + "0" if re.search(r"\.\d{3}$", text) else text
    cell = " ".join(("" if value is None else str(value)).split())
    if not cell.isascii():
        cell = unicodedata.normalize("NFC", cell.translate(_INVISIBLE)).strip()
    if cell.startswith('="') and cell.endswith('"'):
        return cell[2:-1]
    return cell[1:] if re.match(r"'([=+@-]|\d[\d.,/-]*$)", cell) else cell


def text_grid(raw: bytes, options: Options, expected: Collection[str]) -> tuple[Grid, str]:
    """The rows, and the delimiter."""
    text = _decode(raw, options.encoding).replace("\ufeff", "").replace("\x1a", "")
    delimiter = {"tab": "\t", "\\t": "\t"}.get(options.delimiter or "", options.delimiter)
    if hint := re.match(r'"?sep=(.)"?[\r\n]', text, re.IGNORECASE):
        delimiter, text = delimiter or hint[1], text[hint.end() - 1 :]
    delimiter = delimiter or _delimiter(text, expected)
    if len(delimiter) != 1:
        raise InputError(f"--delimiter {delimiter!r}: give one character, or 'tab'.")
    reader, line = _reader(text, delimiter), 1
    grid: Grid = []
    try:
        for cells in reader:
            if reader.line_num > line and _swallows_rows(cells, delimiter, grid):
                raise csv.Error
            grid.append((line, cells))
            line = reader.line_num + 1
    except csv.Error:
        raise InputError(f"Line {line} opens a quote that is not closed on it.") from None
    return grid, delimiter


def workbook_grid(raw: bytes, options: Options, expected: Collection[str]) -> Grid:
    """The rows of the one sheet that holds the table."""
    sheets = _sheets(raw, values=True)
    grids = {name: list(enumerate(map(list, rows), 1)) for name, rows in sheets.items()}
    name = _sheet(grids, options.sheet, expected)
    for (number, cells), written in zip(grids[name], _sheets(raw, False)[name], strict=False):
        blank = [str(given) for cell, given in zip(cells, written, strict=False) if not tidy(cell)]
        if any(formula.startswith("=") and '""' not in formula for formula in blank):
            raise InputError(
                f"Row {number} has a formula with no stored result. Open the workbook in a "
                "spreadsheet and save it again."
            )
    return grids[name]


def _preference(reading: CharsetMatch) -> tuple[bool, int, int]:
    """A table has no NUL in it, and in the right byte order more of it is ASCII."""
    return "\0" in str(reading).rstrip("\0"), _RANKS[reading.encoding], len(reading.output())


def _detected_text(raw: bytes) -> str:
    # The thresholds are out of reach, so that no reading is dropped for being unlike prose.
    readings = from_bytes(
        raw, cp_isolation=[*_RANKS], threshold=1e9, language_threshold=2, preemptive_behaviour=False
    )
    best = min(readings, key=_preference)
    if name := _UNMARKED.get(best.encoding):
        notice(f"The file is not UTF-8, and is read as {name}. Give --encoding if it is not.")
    return raw.decode(name or best.encoding, "replace")


def _decode(raw: bytes, encoding: str | None) -> str:
    try:
        text = raw.decode(encoding) if encoding else _detected_text(raw)
    except LookupError:
        raise InputError(f"--encoding {encoding!r} is unknown: try utf-8 or cp1252.") from None
    except UnicodeError as error:
        raise InputError(f"It is not {encoding} text ({error}). Give --encoding.") from None
    if "\0" in text.rstrip("\0"):
        raise InputError("It is not a table: give CSV, TSV, xlsx or Parquet, or give --encoding.")
    return text.rstrip("\0")


def _reader(text: str, delimiter: str) -> Any:
    lines = io.StringIO(text, newline="")
    trimmed = (line.strip() + "\n" for line in lines) if delimiter == " " else lines
    padded = delimiter == " " or re.search(f'(?m)(^|{re.escape(delimiter)}) +"', text) is not None
    return csv.reader(trimmed, delimiter=delimiter, skipinitialspace=padded)


def _swallows_rows(cells: list[str], delimiter: str, before: Grid) -> bool:
    """Whether a cell of several lines is really whole rows behind a stray quote."""
    width = max((len(row) for _, row in before[-5:]), default=0)
    inner = [line for cell in cells for line in cell.splitlines()[1:]]
    unclosed = len(cells) != width or cells[-1].endswith(("\n", "\r"))
    like_rows = bool(inner) and all(line.count(delimiter) >= width - 1 for line in inner)
    return width > 1 and unclosed and like_rows


def _delimiter(text: str, expected: Collection[str]) -> str:
    """The one that splits most rows into the same number of cells."""
    sample = text[:200_000]
    lines = [line.strip() for line in sample.splitlines() if line.strip()]
    if lines and [fold_name(tidy(lines[0].strip('"')))] == [*map(fold_name, expected)]:
        return next((unused for unused in ";\t|" if unused not in text), ";")  # One column.
    one_name = lines and not re.search("[,;\t|]", lines[0])
    if one_name and all(re.fullmatch(r"[-+]?\d+(,\d+)?|\w+", line) for line in lines[1:]):
        return ";"  # One column, perhaps with decimal commas.

    def agreement(delimiter: str) -> float:
        try:
            widths = [len(row) for row in islice(_reader(sample, delimiter), 500) if any(row)]
        except csv.Error:
            return 0.0
        usual = Counter(width for width in widths if width > 1).most_common(1)
        # A comma also turns up inside cells, where the others seldom do.
        return usual[0][1] / len(widths) * (0.9 if delimiter == "," else 1) if usual else 0.0

    best = max("\t;|,", key=agreement)
    spaced = len(lines) > 1 and re.search(r"(^| )[-+]?\d*\.?\d+ +[-+]?\d*\.?\d+( |$)", lines[-1])
    return " " if not agreement(best) and spaced and agreement(" ") > 0.8 else best


def _sheets(raw: bytes, values: bool) -> dict[str, list[tuple[Any, ...]]]:
    import openpyxl

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # About styles and extensions, which do not matter.
            book = openpyxl.load_workbook(io.BytesIO(raw), read_only=True, data_only=values)
            for sheet in book.worksheets:
                sheet.reset_dimensions()
            shown = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            return {sheet.title: list(sheet.iter_rows(values_only=True)) for sheet in shown}
    except Exception as error:  # From zipfile, the XML parser or openpyxl itself.
        raise InputError(f"It is no readable xlsx workbook ({error}). Save it as CSV.") from None


def _sheet(grids: dict[str, Grid], wanted: str | None, expected: Collection[str]) -> str:
    if wanted is not None:
        for name in grids:
            if fold_name(name) == fold_name(wanted):
                return name
        raise InputError(f"It has no sheet {wanted!r}. Its sheets are {listing(grids)}.")
    filled = [
        name for name, grid in grids.items() if sum(any(map(tidy, row)) for _, row in grid) > 1
    ]
    names = set(map(fold_name, expected))

    def is_table(name: str) -> bool:
        rows = [{fold_name(tidy(cell)) for cell in row} - {""} for _, row in grids[name][:50]]
        return any(names <= row and len(row) > 1 for row in rows)

    found = [name for name in filled if is_table(name)] or filled or list(grids)[:1]
    if len(found) != 1:
        raise InputError(f"It has tables on the sheets {listing(found)}: choose one with --sheet.")
    if len(filled) > 1:
        notice(f"Reading the sheet {found[0]!r}.")
    return found[0]
