"""``pyrouq fit``."""

import sys
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

import pyrouq as uq
from pyrouq.cli.models import Recipe, recipe
from pyrouq.cli.tables import columns, hold_out, per_row_columns, per_row_values, reading_options
from pyrouq.data.columns import kind_of
from pyrouq.data.frames import counted, fold_name, numeric_array
from pyrouq.data.reader import read_table
from pyrouq.errors import InputError, notice


def run(arguments: Namespace) -> None:
    if arguments.seed < 0:
        raise InputError(f"--seed {arguments.seed}: give a whole number from 0 up.")
    _refuse_two_roles(arguments)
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
    note += " The report counts each row once, whatever its weight." * bool(arguments.weights)
    chosen = recipe(arguments.model, arguments.head)
    arguments.out.mkdir(parents=True, exist_ok=True)

    fit = _fit(chosen, train, arguments)
    saved = _fit(chosen, table, arguments) if refit else fit
    saved.save(arguments.out / "fit.nc")
    page = arguments.out / "report.html"
    page.unlink(missing_ok=True)  # An earlier report must not stand beside the new fit.
    x, y, per_row = _split(chosen, held, arguments)
    per_row.pop("weights", None)
    title = f"{', '.join(arguments.target)} in {Path(arguments.table).name}"
    report = uq.report(fit, x, y, page, title=title, notes=[note], **per_row)
    print(report.verdict, note, "", report.scores, "", fit.diagnose(), sep="\n")
    print(f"\nWrote {arguments.out / 'fit.nc'} and {page}")


def _refuse_two_roles(arguments: Namespace) -> None:
    flags = {f"--{k.replace('_', '-')}": [v] for k, v in per_row_columns(arguments).items()}
    flags |= {"--groups": arguments.groups}
    for other, taken in {"--target": arguments.target, "--drop": arguments.drop}.items():
        for flag, names in flags.items():
            if both := [name for name in names if fold_name(name) in map(fold_name, taken)]:
                raise InputError(f"{both[0]!r} is given to both {flag} and {other}: choose one.")


def _rows_with_target(path: str, arguments: Namespace) -> pd.DataFrame:
    options, per_row = reading_options(arguments), per_row_columns(arguments)
    options = replace(options, categorical=(*options.categorical, *arguments.groups))
    table = read_table(path, options, needed=[*arguments.target, *per_row.values()])
    targets = columns(table, arguments.target, path)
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
    per_row_values(table[~empty], per_row)
    return table[~empty]


def _split(
    chosen: Recipe, table: pd.DataFrame, arguments: Namespace
) -> tuple[Any, Any, dict[str, Any]]:
    """x, y, and the per-row arguments, whose columns are no predictors."""
    y, per_row = columns(table, arguments.target), per_row_values(table, per_row_columns(arguments))
    x = chosen.inputs(table.drop(columns=[*y, *(column.name for column in per_row.values())]))
    return x, y if y.shape[1] > 1 else y.iloc[:, 0], per_row


def _fit(chosen: Recipe, table: pd.DataFrame, arguments: Namespace) -> Any:
    x, y, per_row = _split(chosen, table, arguments)
    method, groups = chosen.method(arguments.method), list(columns(table, arguments.groups)) or None
    fit = uq.fit(chosen.model, x, y, method=method, seed=arguments.seed, groups=groups, **per_row)
    if not sys.stderr.isatty():  # A terminal has had them, with the progress bar.
        for message in fit.info["notices"]:
            notice(message)
    fit.info.update(prepared=chosen.prepare is not None, keep_case=arguments.keep_case)
    fit.info["per_row_columns"] = {name: column.name for name, column in per_row.items()}
    labelled = [name for name, column in table.items() if column.dtype == "category"]
    fit.info["categorical"] = [name for name in labelled if name not in pd.DataFrame(y)]
    return fit
