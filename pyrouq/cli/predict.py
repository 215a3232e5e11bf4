"""``pyrouq predict``."""

from argparse import Namespace
from dataclasses import replace
from typing import Any

import pandas as pd

import pyrouq as uq
from pyrouq.cli.models import Recipe, recipe
from pyrouq.cli.tables import columns, per_row_columns, per_row_values, reading_options, write_csv
from pyrouq.data.frames import fold_name
from pyrouq.data.reader import read_table
from pyrouq.errors import InputError
from pyrouq.protocols.abilities import group_levels
from pyrouq.supervised import Supervised


def run(arguments: Namespace) -> None:
    path = arguments.fit / "fit.nc" if arguments.fit.is_dir() else arguments.fit
    _refuse_to_overwrite(arguments, path)
    chosen = recipe(arguments.model) if arguments.model else Recipe(None)
    fit = uq.load(path, chosen.model)
    if not isinstance(fit, uq.Fit):
        raise InputError(f"{path} holds a {type(fit).__name__}, and predict needs a fit.")
    if fit.info.get("prepared") and chosen.prepare is None:
        raise InputError(f"{path} was fitted with a prepare(table): give its file as --model.")
    used, labels = ([], []) if chosen.prepare else _columns(fit)
    fitted = fit.info.get("per_row_columns", {})
    named = {k: v for k, v in fitted.items() if k == "offset"} | per_row_columns(arguments)
    if fit.bound.batch.offset is not None and "offset" not in named:
        raise InputError(f"{path} was fitted with an offset: name its column with --offset.")
    read = set(map(fold_name, [*used, *named.values()]))
    # Labels and kept columns are read as text, so that a code such as 007 stays as it is.
    kept = [name for name in arguments.keep if fold_name(name) not in read]
    as_text = [*fit.info.get("categorical", ()), *labels] + ([] if chosen.prepare else kept)
    # An encoder matches labels to the training ones itself, exact spellings first.
    keep_case = arguments.keep_case or fit.info.get("keep_case", False) or any(labels)
    options = replace(reading_options(arguments), categorical=tuple(as_text), keep_case=keep_case)
    needed = [*used, *named.values(), *arguments.keep]
    table = read_table(arguments.table, options, needed=needed, only_needed=bool(used))
    copied = columns(table, arguments.keep, arguments.table)
    others = [*fit.bound.target.names, *fitted.values(), *named.values()]
    no_inputs = set(map(fold_name, others)) - set(map(fold_name, used))
    inputs = chosen.inputs(table[[name for name in table if fold_name(name) not in no_inputs]])
    pred = fit.predict(inputs, seed=arguments.seed, **per_row_values(table, named))
    result = pred.to_dataframe(arguments.level)
    parts = [part.reset_index(drop=True) for part in (copied, result)]
    write_csv(pd.concat(parts, axis=1), arguments.out)


def _refuse_to_overwrite(arguments: Namespace, fit: Any) -> None:
    out = arguments.out
    if out is not None and out.suffix.lower() in (".xlsx", ".xls", ".parquet", ".nc"):
        raise InputError(f"--out {out}: predictions are written as CSV, so name a .csv file.")
    if out is not None and out.resolve() in (fit.resolve(), type(out)(arguments.table).resolve()):
        raise InputError(f"--out {out} is also an input: name another file.")


def _columns(fit: Any) -> tuple[list[str], list[str]]:
    """The columns that the fit reads, where it knows them, and those of them with text labels."""
    bound = fit.bound
    groups = list(group_levels(bound))
    if not isinstance(bound, Supervised):
        names = list(bound.arguments.columns)
        return names + [name for name in groups if names and name not in names], []
    encoded = bound.encoder.columns
    labels = [c.name for c in encoded if any(isinstance(level, str) for level in c.levels)]
    return [c.name for c in encoded] + groups * bool(encoded), labels
