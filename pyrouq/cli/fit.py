"""``pyrouq fit``."""

import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import pandas as pd

import pyrouq as uq
from pyrouq.cli.models import Recipe, recipe
from pyrouq.cli.tables import hold_out, reading_options
from pyrouq.data.frames import counted, match_columns, numeric_array
from pyrouq.data.kinds import kind_of
from pyrouq.data.reader import read_table
from pyrouq.errors import InputError, notice


def run(arguments: Namespace) -> None:
    if arguments.seed < 0:
        raise InputError(f"--seed {arguments.seed}: give a whole number from 0 up.")
    table = _rows_with_target(arguments.table, arguments)
    if arguments.test:
        train, held = table, _rows_with_target(arguments.test, arguments)
        note = (
            f"Fitted to {counted(len(train), 'row')}, and checked on {Path(arguments.test).name}."
        )
    else:
        train, held = hold_out(table, arguments.holdout, arguments.seed)
        note = f"{len(held):,} of {len(table):,} rows were held out at random for this report."
    refit = arguments.refit and not arguments.test
    note += " fit.nc is a second fit, to all rows." if refit else " fit.nc has not seen those rows."
    chosen = recipe(arguments.model, arguments.head)
    arguments.out.mkdir(parents=True, exist_ok=True)

    fit = _fit(chosen, train, arguments)
    saved = _fit(chosen, table, arguments) if refit else fit
    saved.save(arguments.out / "fit.nc")
    page = arguments.out / "report.html"
    page.unlink(missing_ok=True)  # An earlier report must not stand beside the new fit.
    x, y = _split(chosen, held, arguments.target)
    title = f"{', '.join(arguments.target)} in {Path(arguments.table).name}"
    report = uq.report(fit, x, y, page, title=title, notes=[note])
    print(report.verdict, note, "", report.scores, "", fit.diagnose(), sep="\n")
    print(f"\nWrote {arguments.out / 'fit.nc'} and {page}")


def _rows_with_target(path: str, arguments: Namespace) -> pd.DataFrame:
    table = read_table(path, reading_options(arguments), needed=arguments.target)
    targets = table.iloc[:, match_columns(arguments.target, table.columns, path)]
    empty = targets.isna().any(axis=1)
    if empty.all():
        raise InputError(f"{path}: no row has a value for {', '.join(map(repr, targets))}.")
    if empty.any():
        notice(f"Dropped {counted(empty.sum(), 'row')} of {len(table):,} with no target.")
    # A bad cell is reported now, and not after the fit if its row happens to be held out.
    for name, column in table[~empty].items():
        if column.notna().any():
            kind_of(column.dropna(), f"{path}: Column {name!r}")
        if column.dtype.kind == "f":
            numeric_array(column.dropna(), f"{path}: Column {name!r}")
    return table[~empty]


def _split(chosen: Recipe, table: pd.DataFrame, targets: list[str]) -> tuple[Any, Any]:
    y = table.iloc[:, match_columns(targets, table.columns, "The table")]
    return chosen.inputs(table.drop(columns=y.columns)), y if len(targets) > 1 else y.iloc[:, 0]


def _fit(chosen: Recipe, table: pd.DataFrame, arguments: Namespace) -> Any:
    x, y = _split(chosen, table, arguments.target)
    fit = uq.fit(chosen.model, x, y, method=chosen.method(arguments.method), seed=arguments.seed)
    if not sys.stderr.isatty():  # A terminal has had them, with the progress bar.
        for message in fit.info["notices"]:
            notice(message)
    fit.info.update(prepared=chosen.prepare is not None, keep_case=arguments.keep_case)
    labelled = [name for name, column in table.items() if column.dtype == "category"]
    fit.info["categorical"] = [name for name in labelled if name not in pd.DataFrame(y)]
    return fit
