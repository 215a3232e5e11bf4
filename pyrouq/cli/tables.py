"""Tables into and out of the commands."""

import csv
import re
import sys
from argparse import Namespace
from collections.abc import Iterable, Mapping
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pyrouq.core.atomic import write_file
from pyrouq.data.columns import kind_of
from pyrouq.data.frames import match_columns, numeric_array, row_at
from pyrouq.data.reader import Options
from pyrouq.errors import InputError

# A signed number, a telephone number or a lone sign calls no function.
_HARMLESS = re.compile(r"[-+][-+\d .,%()/:]*(?:[eE][-+]?\d+)?")

_PER_ROW = ("weights", "offset", "y_sd", "censored", "trials")


def reading_options(arguments: Namespace) -> Options:
    given: dict[str, Any] = {f.name: getattr(arguments, f.name, f.default) for f in fields(Options)}
    given |= {name: tuple(value) for name, value in given.items() if isinstance(value, list)}
    return Options(**given)


def per_row_columns(arguments: Namespace) -> dict[str, str]:
    """The column that each of the flags for a per-row argument names."""
    named = {name: vars(arguments).get(name) for name in _PER_ROW}
    return {name: column for name, column in named.items() if column is not None}


def columns(table: pd.DataFrame, names: Iterable[str], what: str = "The table") -> pd.DataFrame:
    """The columns that the user named, whatever their case and spacing."""
    return table.iloc[:, match_columns(names, table.columns, what)]


def per_row_values(table: pd.DataFrame, named: Mapping[str, str]) -> dict[str, pd.Series]:
    """Those columns as arguments of `uq.fit` or `predict`. Each needs a number in every row."""
    values = {name: columns(table, [column]).iloc[:, 0] for name, column in named.items()}
    for name, column in values.items():
        what = f"Column {column.name!r} (--{name.replace('_', '-')})"
        if column.notna().any():
            kind_of(column.dropna(), what)  # It finds a stray word among numbers.
        if (negative := numeric_array(column, what) < 0).any() and name not in (
            "offset",
            "censored",
        ):
            raise InputError(
                f"{what} is negative in {row_at(table.index, int(negative.argmax()))}."
            )
    return values


def hold_out(table: pd.DataFrame, share: float, seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Training and held-out rows. Training gets every label, and an empty cell of each column."""
    order = np.random.default_rng(seed).permutation(len(table))
    shuffled, needed = table.iloc[order], np.zeros(len(table), bool)
    for _, column in shuffled.items():
        few_labels = column.dtype.kind in "Ob" and column.nunique() <= len(table) / 2
        needed |= ~(column if few_labels else column.isna()).duplicated().to_numpy()
    held = np.zeros(len(table), bool)
    held[order[~needed][: max(2, round(share * len(table)))]] = True
    if held.sum() < 2 or (~held).sum() < 2:
        raise InputError(
            f"{len(table):,} rows with a target are too few to fit some and hold out "
            f"{share:.0%} for the report. Add rows, change --holdout, or give --test."
        )
    return table[~held], table[held]


def write_csv(table: pd.DataFrame, path: Path | None) -> None:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    safe = table.apply(lambda cells: cells.map(_as_text) if cells.dtype.kind == "O" else cells)
    write = partial(safe.rename(columns=_as_text).to_csv, index=False, lineterminator="\n")
    if "\r" in (text := write()):  # It is not quoted of itself, and would start a row.
        text = write(quoting=csv.QUOTE_NONNUMERIC)
    if path is None:
        sys.stdout.write(text)
        return
    # Without the byte-order mark, Excel takes UTF-8 for the local code page.
    write_file(path, text.encode("ascii" if text.isascii() else "utf-8-sig"))


def _as_text(value: Any) -> Any:
    risky = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if risky and not _HARMLESS.fullmatch(value) else value
