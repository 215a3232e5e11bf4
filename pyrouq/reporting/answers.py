"""The report's account of what the fit found: its summary, its important inputs, their effects."""

import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from matplotlib.axes import Axes

from pyrouq import checks, plots
from pyrouq.errors import UQWarning
from pyrouq.fitting import Fit
from pyrouq.fitting.unusual import leaks
from pyrouq.prediction import Prediction
from pyrouq.reporting.findings import Finding, if_supported

SUMMARY, IMPORTANCE, EFFECTS = "What the fit found", "Which inputs matter", "Main effects"
_MOST_LINES, _MOST_EFFECTS, _EFFECT_DRAWS = 40, 6, 256
_R_HAT = 1.05


def inputs(fit: Fit, pred: Prediction) -> Iterator[Finding]:
    """A target among the inputs, and held-out rows that are unlike the training rows."""
    for message in leaks(fit.inputs) if fit.has_rows else ():
        yield Finding("The data", "bad", message, "Drop the input that gives the target away.")
    if pred.notice:
        flagged = int(pred.unusual.sum())
        many = flagged >= 5 and flagged > 0.1 * len(pred)
        cure = "Train on rows that are more like those to be predicted." * many
        yield Finding("The data", "caution" if many else "note", pred.notice, cure)


def summary(fit: Fit) -> Iterator[Finding]:
    table = fit.summary()
    if table.empty:
        return
    message = table.attrs["note"]
    table = table.drop(columns="ess_tail", errors="ignore").dropna(axis=1, how="all")
    message += " The 90% credible interval runs from lower to upper." * ("lower" in table)
    if "r_hat" in table and (table.r_hat > _R_HAT).any():
        message += (
            f" Where r_hat is over {_R_HAT}, the chains differ on that line, so its interval is "
            "only a rough range."
        )
    if len(table) > _MOST_LINES:
        message += f" These are {_MOST_LINES} of the {len(table):,} lines of fit.summary()."
        # A column of many levels must not crowd out the others.
        stems = table.index.str.replace(r"\[.*", "", regex=True)
        table = table[table.groupby(stems).cumcount().rank(method="first") <= _MOST_LINES]
    table = table.round({"r_hat": 2, "ess_bulk": 0})
    yield Finding(SUMMARY, "note", message, table=table.rename_axis(None))


def importance_and_effects(
    fit: Fit, x: Any, y: Any, per_row: Mapping[str, Any]
) -> Iterator[Finding]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UQWarning)  # The report has said each in its own place.
        check = checks.importance(fit, x, y, repeats=3, **per_row)
    yield Finding(IMPORTANCE, "note", check.message, draw=partial(plots.importance, check))
    yield from if_supported(EFFECTS, _effects(fit, check))


def _effects(fit: Fit, check: checks.Check) -> Iterator[Finding]:
    fit.require_rows("An effect")
    # The first of each set of related inputs stands for the whole set.
    table = check.table
    ranked = table.assign(worth=table.importance.where(table.together.duplicated(), table.together))
    ranked = ranked.sort_values("worth", ascending=False, kind="stable")
    varied = [name for name, cells in fit.inputs.table.items() if cells.nunique() > 1]
    names = [name for name in ranked.index if name in varied]
    if not names:
        return
    which = f" These are the {_MOST_EFFECTS} most important of {len(names)} inputs."
    message = (
        "Each plot sets one input to each value in turn, and averages the prediction over the "
        "training rows. That describes the model: it is a cause only if nothing that drives both "
        "the input and the target is missing, and it is a guess where there are no rows. Each plot "
        "has its own scale." + which * (len(names) > _MOST_EFFECTS)
    )
    if related := [name for name in names[:_MOST_EFFECTS] if ranked.related[name]]:
        message += (
            f" For {', '.join(related)}, a closely related input is held still, so some of the "
            "rows are unlike the data."
        )
    yield Finding(EFFECTS, "note", message)
    for name in names[:_MOST_EFFECTS]:
        draw = partial(_effect, fit, name)
        yield Finding(EFFECTS, "note", f"The effect of {name}.", draw=draw, captioned=False)


def _effect(fit: Fit, name: str, ax: Axes) -> Axes:
    many = len(fit.evaluator) > _EFFECT_DRAWS and fit.bound.independent_rows
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UQWarning)
        return plots.effect(fit, name, draws=_EFFECT_DRAWS if many else None, ax=ax)
