"""CSV, TSV, xlsx and Parquet, as people save them. Nothing here needs torch."""

import gzip
import io
import sys
import zlib
from collections.abc import Collection
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from pyrouq.data.frames import fold_name, match_columns
from pyrouq.data.reader.cells import Dialect, typed
from pyrouq.data.reader.grids import text_grid, tidy, verbatim, workbook_grid
from pyrouq.data.reader.layout import text_table
from pyrouq.data.reader.options import Options
from pyrouq.data.schema import Schema
from pyrouq.errors import InputError

__all__ = ["Options", "Table", "read_table"]


class Table(NamedTuple):
    """A file's values, indexed by line; how they were written; and the columns to copy, as text."""

    values: pd.DataFrame
    schema: Schema
    copied: pd.DataFrame


@dataclass(frozen=True)
class _Request:
    options: Options
    needed: Collection[str]
    only_needed: bool
    schema: Schema
    every_row: bool
    targets: Collection[str]
    copied: Collection[str]


def read_table(
    path: str | PathLike[str],
    options: Options | None = None,
    *,
    needed: Collection[str] = (),
    only_needed: bool = False,
    schema: Schema | None = None,
    every_row: bool = False,
    targets: Collection[str] = (),
    copied: Collection[str] = (),
) -> Table:
    """A file's table. What is ambiguous is refused, and never guessed.

    The kind of file is told from its content, and "-" is standard input.

    Parameters
    ----------
    needed, only_needed
        Columns that must be there, and whether to read no others, so that their faults do no harm.
    schema
        Of the training table. Columns that it knows are read by it, and must agree with it.
    every_row
        Keep empty rows, and last rows that look like totals: each wants a prediction.
    targets
        Columns in which an empty cell costs the row.
    copied
        Columns to give as they were written.
    """
    request = _Request(
        options or Options(), needed, only_needed, schema or Schema(), every_row, targets, copied
    )
    try:
        raw = sys.stdin.buffer.read() if path == "-" else Path(path).expanduser().read_bytes()
        raw = gzip.decompress(raw) if raw.startswith(b"\x1f\x8b") else raw
        return _table(raw, request)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(
            f"Cannot read {path}: {getattr(error, 'strerror', None) or error}."
        ) from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _table(raw: bytes, request: _Request) -> Table:
    options, named = request.options, list(dict.fromkeys([*request.needed, *request.copied]))
    if raw.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError("It is an old or encrypted Excel file. Save it as xlsx or CSV.")
    if raw.startswith(b"PAR1"):
        cells, dialect = _parquet(raw), Dialect()
        # One gap would otherwise make floats of a column of identifiers, and round the long ones.
        given = _parquet(raw, dtype_backend="numpy_nullable") if request.copied else cells
    else:
        sheet = raw.startswith(b"PK\x03\x04")
        grid, delimiter = (
            (workbook_grid(raw, options, named), "") if sheet else text_grid(raw, options, named)
        )
        new = request.schema if request.every_row else None
        cells, given = text_table(grid, options.header, "row" if sheet else "line", named, new)
        dialect = Dialect.of(cells, delimiter)
    copied = given.iloc[:, match_columns(request.copied, given.columns, "The table")]
    cells, options = _chosen(cells, options, request.needed, request.only_needed)
    targets = set(map(fold_name, request.targets))
    read = {
        name: typed(column, options, dialect, request.schema.find(name), fold_name(name) in targets)
        for name, column in ((str(label), column) for label, column in cells.items())
    }
    return Table(
        pd.DataFrame({name: column for name, (column, _) in read.items()}, cells.index),
        Schema(tuple(field for _, field in read.values())),
        copied.astype(object).where(copied.notna(), None).map(verbatim),
    )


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


def _parquet(raw: bytes, **how: Any) -> pd.DataFrame:
    try:
        table = pd.read_parquet(io.BytesIO(raw), **how)
    except (ValueError, OSError) as error:
        raise InputError(f"It is no readable Parquet file ({error}).") from None
    if not len(table):
        raise InputError("It has no rows.")
    table = table.reset_index(drop=not any(table.index.names))
    table.index = pd.RangeIndex(1, len(table) + 1, name="row")
    return table.rename(columns=lambda name: tidy(str(name)))
