"""Run the checks, and say what they add up to."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import pandas as pd

from pyrouq import checks, plots
from pyrouq.checks import Check
from pyrouq.checks.calibration import output_column
from pyrouq.checks.comparison import against_marginal, training_target
from pyrouq.checks.result import ALPHA
from pyrouq.data.frames import as_frame, counted, is_table
from pyrouq.data.tensors import has_parts
from pyrouq.errors import InputError, UnsupportedError
from pyrouq.fitting import Fit
from pyrouq.prediction import Prediction

Status = Literal["good", "caution", "bad", "note"]

_FEW_ROWS = 30
# With many rows every model fails a test. An error under this is real, but seldom matters.
_SLIGHT = 0.03
_MOST_COLUMNS = 50
_WORSE = 1.1  # A score this many times the baseline's is worth a caution.


@dataclass(frozen=True)
class Finding:
    """One thing that the report found, with its plot, its table and what to try."""

    topic: str
    status: Status
    message: str
    cure: str = ""
    draw: Callable[..., Any] | None = field(default=None, repr=False, compare=False)
    table: pd.DataFrame | None = field(default=None, repr=False, compare=False)
    captioned: bool = field(default=True, repr=False, compare=False)


def convergence(fit: Fit) -> Iterator[Finding]:
    diagnosis = fit.diagnose()
    for problem in diagnosis.problems:
        yield Finding("Convergence", "bad", problem, "Fix the fit first: see Convergence, above.")
    table = pd.DataFrame({"value": diagnosis.table}, dtype=object)
    draw = None if fit.losses is None else partial(plots.losses, fit)
    if diagnosis.ok:
        yield Finding("Convergence", "good", "No problem was found in the fit.", "", draw, table)
    else:
        yield Finding("Convergence", "note", "The figures behind this:", "", draw, table)
    for note in diagnosis.notes:
        yield Finding("Convergence", "note", note)


def calibration(
    pred: Prediction, y: Any, terms: Mapping[str, np.ndarray], output: str | None
) -> Iterator[Finding]:
    if pred.classes:
        cure = "Recalibrate the probabilities on held-out rows, with uq.recalibrate(pred, y)."
        check = checks.reliability(pred, y)
        found = _from_check(check, "Calibration", cure, output)
        named = check.details["class"]
        named = "the predicted class" if named is None else f"the class '{named}'"
        why = (
            f" That is the mean gap in this plot's {counted(len(check.table), 'bin')} of equal "
            f"mass, for {named}. The ece among the "
            f"scores, {terms['ece'].mean():.1%}, is for the predicted class in 15 bins of equal "
            "width. Chance alone keeps both above zero."
        )
        yield replace(found, message=found.message + why)
        return
    cure = "For intervals with guaranteed coverage, use uq.conformalize(pred, y) on held-out rows."
    shape, clear = _other_heads(pred, y, output)
    cure = shape if clear else cure
    check = checks.coverage(pred, y, output=output)
    found = _from_check(check, "Calibration", cure, output)
    scored = terms.get("coverage_90" + ("" if output is None else f"[{output}]"))
    stated = check.table.observed[np.isclose(check.table.expected, 0.9)]
    if scored is not None and len(stated) and abs(scored.mean() - stated.item()) > 5e-4:
        why = (
            " A target on the end of an interval, as a whole number often is, counts here in part "
            "and at random, as does a censored one, so that a correct model would show 90%. "
            f"Without that randomisation, the 90% intervals hold {scored.mean():.1%}: the figure "
            "among the scores."
        )
        found = replace(found, message=found.message + why)
    yield found
    yield _from_check(checks.pit(pred, y, output=output), "Calibration", cure, output)
    yield _from_check(checks.qq(pred, y, output=output), "Calibration", shape, output, "caution")


def _other_heads(pred: Prediction, y: Any, output: str | None) -> tuple[str, bool]:
    """Which heads to try, and whether the present one is clearly of the wrong kind."""
    values = pred.rows.read(y).numpy().reshape(len(pred), -1)[:, output_column(pred.target, output)]
    if pred.chunks.first.component.discrete:
        return (
            "Try another head for counts: uq.heads.NegativeBinomial() allows more spread than "
            "Poisson(), and ZeroInflated(...) round either allows more zeros."
        ), False
    if values.min() >= 0 and not (values % 1).any() and np.median(values) < 100:
        return (
            "The target is whole numbers from 0 up, and this head is for measurements. If they are "
            "counts, use uq.heads.NegativeBinomial() or uq.heads.Poisson()."
        ), True
    positive = ", or for a positive target Gamma() or LogNormal()" * bool(values.min() > 0)
    return (
        f"Try a head of another shape, such as uq.heads.StudentT() or Mixture(){positive}.",
        False,
    )


def by_region(pred: Prediction, x: Any, y: Any, output: str | None) -> Iterator[Finding]:
    """By each input that can be grouped, and by the prediction itself."""
    table = pd.DataFrame(index=range(len(pred)))
    if is_table(x) or (not has_parts(x) and np.ndim(x) in (1, 2)):
        table = as_frame(x, "x").reset_index(drop=True).iloc[:, :_MOST_COLUMNS]
        table = table.rename(columns=lambda name: f"x{name}" if isinstance(name, int) else name)
    if pred.classes:
        table["the predicted class"] = pred.label.to_numpy()
    else:
        median = pred.quantile(0.5)
        table["the prediction"] = (
            median if output is None else median.sel(output=output)
        ).to_numpy()
    check = checks.by_group(pred, y, table.set_axis(pred.index), output=output)
    cure = (
        "Where calibration differs between groups, try a more flexible model, with noise that "
        "depends on the inputs, or uq.conformalize(pred, y, groups=...)."
    )
    yield _from_check(check, "Calibration", cure, output, "caution")


def sharpness(
    fit: Fit, pred: Prediction, y: Any, terms: Mapping[str, np.ndarray], output: str | None
) -> Iterator[Finding]:
    known = training_target(fit)
    limits = fit.bound.batch.censored is not None and fit.bound.batch.censored.any()
    if known is None or limits or (pred.classes and known.ndim > 1):
        known = pred.rows.read(y)
    check = against_marginal(pred, y, terms, known.numpy(), output, ALPHA)
    cure = "To beat the baseline, look for more telling inputs, more rows or a more flexible model."
    yield _from_check(check, "Sharpness", cure, output, table=check.table)
    yield from _worse_than_baseline(check, output)


def _worse_than_baseline(check: Check, output: str | None) -> Iterator[Finding]:
    """The baseline's test is of one score, and another may tell a different story."""
    words = {"rmse": "RMSE", "nll": "log loss", "interval_score_90": "90% interval score"}
    for name, (model, baseline) in check.table.iloc[1:].iterrows():
        if name in words and not model <= _WORSE * baseline:
            message = (
                f"The model's {words[name]} is {model:.3g}, worse than the baseline's "
                f"{baseline:.3g}: some predictions are far out."
            )
            cure = "Look at the rows with the largest errors, and at pred.unusual."
            if name == "rmse":
                cure += " Where a long tail inflates the predicted mean, use the median."
            yield Finding("Sharpness", "caution", _about(output) + message, cure)


def accuracy(pred: Prediction, y: Any, output: str | None) -> Iterator[Finding]:
    message = "Each held-out row's target, against its prediction and its 90% interval."
    if pred.classes:
        right = (pred.probs.to_numpy().argmax(1) == pred.rows.read(y).numpy()).sum()
        message = f"The most probable class is right in {right:,} of {len(pred):,} rows."
    elif pred.censored_rows(pred.rows.read(y)) is not None:
        message += " A censored row is drawn at its limit."
    draw = partial(plots.observed_predicted, pred, y, output=output)
    yield Finding("Observed against predicted", "note", _about(output) + message, draw=draw)


def split(pred: Prediction, output: str | None) -> Iterator[Finding]:
    parts = pred.decompose()
    chosen = parts if output is None else parts.sel(output=output)
    _, epistemic, total = (part.to_numpy() for part in chosen.values())
    share = float(np.median(epistemic / np.where(total > 0, total, 1)))
    message = (
        f"In a typical row, {share:.0%} of the {'entropy' if pred.classes else 'variance'} is "
        f"epistemic, which more data would reduce, and {1 - share:.0%} is aleatoric: noise that "
        "these inputs do not explain. No held-out score can confirm a split; "
        "uq.checks.disentanglement tests it by experiment."
    )
    cure = "Most of the uncertainty is epistemic, so more rows should help." * (share > 0.5)
    status: Status = "note"
    if not epistemic.any():
        status, cure = "caution", "For an epistemic part, fit with method='laplace' or 'nuts'."
        message = "This fit has no epistemic part, so it cannot tell when a row is unfamiliar."
    draw = partial(plots.split, pred, output=output)
    yield Finding("The split", status, _about(output) + message, cure, draw)
    if caveat := parts.attrs.get("caveat"):
        yield Finding("The split", "caution", f"The split is a heuristic: {caveat}")


def if_supported(
    topic: str, findings: Iterator[Finding], refusal: type[InputError] = UnsupportedError
) -> Iterator[Finding]:
    """The findings, as far as the model and the rows allow."""
    try:
        yield from findings
    except refusal as error:
        yield Finding(topic, "note", f"Not checked. {error}")


def verdict(findings: list[Finding], n_rows: int, in_sample: bool) -> tuple[Status, str, str]:
    """One sentence for the whole, and what to do where no finding says so."""

    def any_is(topic: str, status: Status) -> bool:
        return any((f.topic, f.status) == (topic, status) for f in findings)

    if any_is("The data", "bad"):
        return "bad", "Do not rely on this fit: an input gives the target away.", ""
    if any_is("Convergence", "bad"):
        return "bad", "Do not rely on this fit yet: it fails its convergence checks.", ""
    refit = "uq.checks.cross_validate, which predicts every row from a fit without it."
    if in_sample:
        cure = f"Judge the model on rows that it has not seen, or use {refit}"
        return "caution", "No verdict: these are the training rows, which flatter any model.", cure
    useless, useful = any_is("Sharpness", "bad"), any_is("Sharpness", "good")
    baseline = "a baseline that ignores the inputs"
    if any_is("Calibration", "bad"):
        worth = f", and is no better than {baseline}" * useless
        return "bad", f"Do not take this uncertainty at face value: it is miscalibrated{worth}.", ""
    if n_rows < _FEW_ROWS:
        words = f"No verdict: {n_rows} held-out rows are too few to judge calibration."
        return "caution", words, f"Hold out {_FEW_ROWS} rows or more, or use {refit}"
    rough = any_is("Calibration", "caution")
    if not rough and not any_is("Calibration", "good"):
        cure = "For a verdict, fit a head with a whole distribution."
        return "caution", "No verdict: this head's calibration could not be checked.", cure
    calibrated = "roughly calibrated" if rough else "calibrated"
    if useless:
        return "caution", f"The model is {calibrated}, but no better than {baseline}.", ""
    worth = f", and better than {baseline}" * useful
    if any_is("Sharpness", "caution") and useful:
        worth = f", and better than {baseline} by one score and worse by another"
    if any(f.status == "caution" for f in findings):
        words = f"On held-out rows the model is {calibrated}{worth}, but see the cautions below."
        return "caution", words, ""
    return "good", f"On held-out rows the model is calibrated{worth}.", ""


def without_passes(findings: list[Finding], n_rows: int, in_sample: bool) -> list[Finding]:
    """On the training rows no test is passed, and on a few rows no test of calibration is."""
    unproven = {"Calibration", "Sharpness"} if in_sample else {"Calibration"}
    if not in_sample and n_rows >= _FEW_ROWS:
        return findings
    why = (
        "The training rows cannot confirm this. "
        if in_sample
        else "So few rows cannot confirm this. "
    )
    return [
        replace(f, status="note", message=why + f.message)
        if f.status == "good" and f.topic in unproven
        else f
        for f in findings
    ]


def _from_check(
    check: Check,
    topic: str,
    cure: str,
    output: str | None,
    at_worst: Status = "bad",
    table: pd.DataFrame | None = None,
) -> Finding:
    status: Status = "caution" if check.details.get("gap", 1) < _SLIGHT else at_worst
    message, draw = _about(output) + check.message, partial(getattr(plots, check.name), check)
    return Finding(
        topic, "good" if check.ok else status, message, cure * (not check.ok), draw, table
    )


def _about(output: str | None) -> str:
    return "" if output is None else f"{output}: "
