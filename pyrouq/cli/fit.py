"""``pyrouq fit``."""

import os
import sys
import tempfile
import warnings
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

import pyrouq as uq
from pyrouq.cli.models import Recipe, recipe, used_columns
from pyrouq.cli.tables import columns, hold_out, per_row_columns, per_row_values, reading_options
from pyrouq.core.atomic import replacing, require_writable
from pyrouq.data.columns import kind_of
from pyrouq.data.frames import counted, fold_name, numeric_array
from pyrouq.data.reader import read_table
from pyrouq.data.schema import Schema
from pyrouq.errors import InputError, listening, notice


def run(arguments: Namespace) -> None:
    if arguments.seed < 0:
        raise InputError(f"--seed {arguments.seed}: give a whole number from 0 up.")
    _refuse_two_roles(arguments)
    table, schema = _rows_with_target(arguments.table, arguments)
    chosen = recipe(arguments.model, arguments.head)
    if arguments.test:
        train, held = table, _test_rows(chosen, table, schema, arguments)
        note = (
            f"Fitted to {counted(len(train), 'row')}, and checked on {Path(arguments.test).name}."
        )
    else:
        train, held = hold_out(table, arguments.holdout, arguments.seed)
        note = f"{len(held):,} of {len(table):,} rows were held out at random for this report."
    refit = arguments.refit and not arguments.test
    note += " fit.nc is a second fit, to all rows." if refit else " fit.nc has not seen those rows."
    note += " The report counts each row once, whatever its weight." * bool(arguments.weights)
    x, y, per_row = _split(chosen, held, arguments)
    per_row.pop("weights", None)
    arguments.out.mkdir(parents=True, exist_ok=True)
    file, page = arguments.out / "fit.nc", arguments.out / "report.html"
    require_writable(file)
    require_writable(page)

    saved = fit = _fit(chosen, train, arguments)
    title = f"{', '.join(arguments.target)} in {Path(arguments.table).name}"
    try:
        saved = _fit(chosen, table, arguments) if refit else fit
        report = uq.report(fit, x, y, title=title, notes=[note], **per_row)
    except (Exception, KeyboardInterrupt):
        kept = _keep(_with_formats(saved, schema, chosen), arguments.out / "unchecked.nc")
        notice(f"There is no report. {kept} Earlier results are unchanged.")
        raise
    saved = _with_formats(saved, schema, chosen)
    try:
        # Both are whole on the disk before either takes the place of an earlier one.
        with replacing(page) as new_page:
            new_page.write_bytes(report.html.encode())
            saved.save(file)
    except (OSError, InputError) as error:
        raise OSError(f"{str(error).rstrip('.')}. {_keep(saved)}") from error
    except KeyboardInterrupt:
        notice(_keep(saved))
        raise
    print(report.verdict, note, "", report.scores, "", fit.diagnose(), sep="\n")
    print(f"\nWrote {file} and {page}")


def _keep(fit: Any, spare: Path | None = None) -> str:
    """Save to `spare`, or else under the temporary or the home folder, and say where."""
    if spare is not None:
        with suppress(OSError, InputError):
            fit.save(spare)
            return f"The fit is kept as {spare}."
    for parent in (None, os.path.expanduser("~")):
        with suppress(OSError):
            folder = Path(tempfile.mkdtemp(prefix="pyrouq-", dir=parent))
            try:
                fit.save(folder / "fit.nc")
            except OSError:
                folder.rmdir()
            else:
                return f"The fit is kept as {folder / 'fit.nc'}."
    return "The fit is lost: neither the temporary folder nor the home folder could hold it."


def _refuse_two_roles(arguments: Namespace) -> None:
    flags = {f"--{k.replace('_', '-')}": [v] for k, v in per_row_columns(arguments).items()}
    flags |= {"--groups": arguments.groups}
    for other, taken in {"--target": arguments.target, "--drop": arguments.drop}.items():
        for flag, names in flags.items():
            if both := [name for name in names if fold_name(name) in map(fold_name, taken)]:
                raise InputError(f"{both[0]!r} is given to both {flag} and {other}: choose one.")


def _test_rows(
    chosen: Recipe, train: pd.DataFrame, schema: Schema, arguments: Namespace
) -> pd.DataFrame:
    """The table of ``--test``, read as the training table was, and tried on the unfitted model."""
    from pyrouq.fitting.fit import bind

    x, y, per_row = _split(chosen, train, arguments)
    groups = list(columns(train, arguments.groups)) or None
    with _rehearsal():
        bound = bind(chosen.model, x, y, groups=groups, **per_row)
    used = [] if chosen.prepare else used_columns(bound)
    held, _ = _rows_with_target(arguments.test, arguments, schema, used)
    x, y, per_row = _split(chosen, held, arguments)
    try:
        with _rehearsal():
            bound.encode(x, y, **per_row)
    except InputError as error:
        raise InputError(f"{arguments.test}: {error}") from None
    return held


@contextmanager
def _rehearsal() -> Iterator[None]:
    """What is said here is said again by the fit and the report."""
    from pyrouq.core.isolation import isolated

    with isolated(0), listening(lambda _: None), warnings.catch_warnings(action="ignore"):
        yield


def _rows_with_target(
    path: str, arguments: Namespace, schema: Schema | None = None, used: Sequence[str] = ()
) -> tuple[pd.DataFrame, Schema]:
    options, per_row = reading_options(arguments), per_row_columns(arguments)
    options = replace(options, categorical=(*options.categorical, *arguments.groups))
    if used:
        read = set(map(fold_name, [*used, *arguments.target]))
        labels = tuple(name for name in options.categorical if fold_name(name) in read)
        options = replace(options, categorical=labels, drop=())
    table, schema, _ = read_table(
        path,
        options,
        needed=[*arguments.target, *per_row.values(), *used],
        only_needed=bool(used),
        schema=schema,
        targets=[*arguments.target, *arguments.groups],
    )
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
    # A gap has made floats of 0s and 1s, which are still classes.
    binary = [name for name in targets if set(targets.loc[~empty, name]) == {0, 1}]
    floats = [name for name in binary if targets[name].dtype.kind == "f"]
    return table[~empty].astype(dict.fromkeys(floats, int)), schema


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


def _with_formats(fit: Any, file: Schema, chosen: Recipe) -> Any:
    """The fit, knowing how its file was written. It keeps nothing of the columns left out."""
    read = [*used_columns(fit.bound), *fit.info["per_row_columns"].values()]
    used = Schema(tuple(f for f in file.fields if chosen.prepare or f.label in read))
    schema = fit.bound.schema.read_from(used, prepared=chosen.prepare is not None)
    return replace(fit, bound=replace(fit.bound, schema=schema))
