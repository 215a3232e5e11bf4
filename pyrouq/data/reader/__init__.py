"""CSV, TSV, xlsx and Parquet, as people save them. Nothing here needs torch."""

import gzip
import io
import sys
import zlib
from collections.abc import Collection
from dataclasses import replace
from os import PathLike
from pathlib import Path

import pandas as pd

from pyrouq.data.frames import fold_name, match_columns
from pyrouq.data.reader.cells import decimal_marks, typed
from pyrouq.data.reader.grids import text_grid, tidy, workbook_grid
from pyrouq.data.reader.layout import text_table
from pyrouq.data.reader.options import Options
from pyrouq.errors import InputError

__all__ = ["Options", "read_table"]


def read_table(
    path: str | PathLike[str],
    options: Options | None = None,
    *,
    needed: Collection[str] = (),
    only_needed: bool = False,
) -> pd.DataFrame:
    """A file's table, indexed by line. What is ambiguous is refused, and never guessed.

    The kind of file is told from its content, and "-" is standard input. The columns in `needed`
    must be there. With `only_needed` no others are read, so that their faults do no harm.
    """
    try:
        raw = sys.stdin.buffer.read() if path == "-" else Path(path).expanduser().read_bytes()
        raw = gzip.decompress(raw) if raw.startswith(b"\x1f\x8b") else raw
        return _table(raw, options or Options(), needed, only_needed)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(
            f"Cannot read {path}: {getattr(error, 'strerror', None) or error}."
        ) from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _table(raw: bytes, options: Options, needed: Collection[str], only: bool) -> pd.DataFrame:
    if raw.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError("It is an old or encrypted Excel file. Save it as xlsx or CSV.")
    if raw.startswith(b"PAR1"):
        table, options = _chosen(_parquet(raw), options, needed, only)
        return pd.DataFrame({name: _as_stored(column, options) for name, column in table.items()})
    if raw.startswith(b"PK\x03\x04"):
        texts, delimiter = (
            text_table(workbook_grid(raw, options, needed), options.header, "row"),
            "",
        )
    else:
        grid, delimiter = text_grid(raw, options)
        texts = text_table(grid, options.header, "line")
    marks = decimal_marks(texts)
    texts, options = _chosen(texts, options, needed, only)
    columns = {name: typed(column, options, marks, delimiter) for name, column in texts.items()}
    return pd.DataFrame(columns, texts.index)


def _chosen(
    table: pd.DataFrame, options: Options, needed: Collection[str], only: bool
) -> tuple[pd.DataFrame, Options]:
    """The columns to read, and the options with names spelt as the table has them."""
    names = list(table.columns)

    def find(wanted: Collection[str]) -> tuple[str, ...]:
        return tuple(names[at] for at in match_columns(wanted, names, "The table"))

    wanted, dropped = find(needed), set(map(fold_name, find(options.drop)))
    kept = find(
        dict.fromkeys(wanted if only else (n for n in names if fold_name(n) not in dropped))
    )
    return table[list(kept)], replace(options, categorical=find(options.categorical))


def _parquet(raw: bytes) -> pd.DataFrame:
    try:
        table = pd.read_parquet(io.BytesIO(raw))
    except (ValueError, OSError) as error:
        raise InputError(f"It is no readable Parquet file ({error}).") from None
    if not len(table):
        raise InputError("It has no rows.")
    table = table.reset_index(drop=not any(table.index.names))
    table.index = pd.RangeIndex(1, len(table) + 1, name="row")
    return table.rename(columns=lambda name: tidy(str(name)))


def _as_stored(column: pd.Series, options: Options) -> pd.Series:
    """A Parquet column keeps its type. Text gets the same care as in any other file."""
    if pd.api.types.infer_dtype(column) == "string":
        column = typed(column.fillna("").map(tidy).astype(str), options, (), "")
    return column.astype("category") if column.name in options.categorical else column
