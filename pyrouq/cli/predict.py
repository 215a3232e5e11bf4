"""``pyrouq predict``."""

import sys
from argparse import Namespace
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

import pyrouq as uq
from pyrouq.cli.models import Recipe, file_schema, recipe, used_columns
from pyrouq.cli.tables import per_row_columns, per_row_values, reading_options, write_csv
from pyrouq.core.atomic import require_writable
from pyrouq.data.frames import fold_name
from pyrouq.data.reader import read_table
from pyrouq.errors import InputError, notice
from pyrouq.posthoc.stacking import Stack, leaves


def run(arguments: Namespace) -> None:
    path = arguments.fit / "fit.nc" if arguments.fit.is_dir() else arguments.fit
    _refuse_to_overwrite(arguments, path)
    if arguments.out is not None:
        require_writable(arguments.out)
    chosen = recipe(arguments.model) if arguments.model else Recipe(None)
    predictor = uq.load(path, chosen.model)
    if not isinstance(predictor, uq.Fit | Stack):
        raise InputError(
            f"{path} holds a {type(predictor).__name__}, and predict needs a fit or a stack."
        )
    fits = leaves([predictor])
    fit = max(fits, key=lambda one: len(used_columns(one.bound)) if len(fits) > 1 else 0)
    if fit.info.get("prepared") and chosen.prepare is None:
        raise InputError(f"{path} was fitted with a prepare(table): give its file as --model.")
    each = [[] if chosen.prepare else used_columns(one.bound) for one in fits]
    used = list(dict.fromkeys(name for names in each for name in names)) if all(each) else []
    fitted = fit.info.get("per_row_columns", {})
    named = {k: v for k, v in fitted.items() if k in ("offset", "trials")} | per_row_columns(
        arguments
    )
    if fit.bound.batch.offset is not None and "offset" not in named:
        raise InputError(f"{path} was fitted with an offset: name its column with --offset.")
    options = reading_options(arguments)
    options = replace(
        options,
        categorical=tuple(n for n in fit.info.get("categorical", ()) if n in used or not used),
        # An encoder matches labels to the training ones itself, exact spellings first.
        keep_case=options.keep_case or fit.info.get("keep_case", False) or not chosen.prepare,
    )
    table, _, copied = read_table(
        arguments.table,
        options,
        needed=[*used, *named.values()],
        only_needed=bool(used),
        schema=file_schema(fit.bound),
        every_row=True,
        copied=arguments.keep,
    )
    others = [*fit.bound.target.names, *fitted.values(), *named.values()]
    no_inputs = set(map(fold_name, others)) - set(map(fold_name, used))
    inputs = chosen.inputs(table[[name for name in table if fold_name(name) not in no_inputs]])
    pred = predictor.predict(inputs, seed=arguments.seed, **per_row_values(table, named))
    result = pred.to_dataframe(arguments.level).assign(**_asked_for(pred, arguments))
    if pred.notice and not sys.stderr.isatty():  # A terminal has had it.
        notice(pred.notice)
    parts = [part.reset_index(drop=True) for part in (_named_apart(copied, result), result)]
    write_csv(pd.concat(parts, axis=1), arguments.out)


def _named_apart(copied: pd.DataFrame, result: pd.DataFrame) -> pd.DataFrame:
    """With two columns called "label", a reader would take the kept one for the prediction."""
    for name in copied.columns.intersection(result.columns):
        new = f"kept_{name}"
        while new in copied or new in result:
            new = f"kept_{new}"
        notice(f"The predictions have a column {name!r} too, so the kept one is called {new!r}.")
        copied = copied.rename(columns={name: new})
    return copied


def _asked_for(pred: Any, arguments: Namespace) -> dict[str, np.ndarray]:
    """The columns of ``--quantiles`` and ``--above``."""
    if pred.classes and (arguments.quantiles or arguments.above):
        raise InputError(
            "--quantiles and --above are for numbers, and this fit is of classes. Each class's "
            "probability is in the output already."
        )
    if not np.isfinite(arguments.above).all():
        raise InputError("--above takes finite numbers, in the target's units.")
    found = {f"quantile_{q:g}": pred.quantile(q) for q in arguments.quantiles}
    found |= {f"prob_above_{v:.15g}": 1 - pred.cdf(v) for v in arguments.above}
    names = pred.target.names
    return {
        f"{target}_{name}" if len(names) > 1 else name: values.values.reshape(len(pred), -1)[:, i]
        for name, values in found.items()
        for i, target in enumerate(names)
    }


def _refuse_to_overwrite(arguments: Namespace, fit: Any) -> None:
    out = arguments.out
    if out is not None and out.suffix.lower() in (".xlsx", ".xls", ".parquet", ".nc"):
        raise InputError(f"--out {out}: predictions are written as CSV, so name a .csv file.")
    if out is not None and out.resolve() in (fit.resolve(), type(out)(arguments.table).resolve()):
        raise InputError(f"--out {out} is also an input: name another file.")
