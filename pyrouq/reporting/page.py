"""The report."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from html import escape
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from pyrouq import __version__
from pyrouq.checks import Scores
from pyrouq.checks.comparison import training_target, was_trained_on
from pyrouq.checks.scores import row_terms
from pyrouq.data.frames import counted
from pyrouq.errors import InputError
from pyrouq.fitting import Fit
from pyrouq.fitting.loo import check_fit
from pyrouq.prediction import Prediction
from pyrouq.reporting import findings, markup
from pyrouq.reporting.findings import Finding, or_why_not

_MOST_TARGETS = 6


@dataclass(frozen=True, eq=False)
class Report:
    """A `verdict` in one sentence, the `findings` and `scores` behind it, and the page's `html`."""

    verdict: str
    findings: tuple[Finding, ...]
    scores: Scores
    html: str = field(repr=False)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the page."""
        try:
            Path(path).write_text(self.html, encoding="utf-8")
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}.") from None

    def __repr__(self) -> str:
        return "\n".join([self.verdict, *(f"- {f.status}: {f.message}" for f in self.findings)])

    def _repr_html_(self) -> str:
        # In a frame, so that the page's style stays out of the notebook.
        style = "width:100%;height:42rem;border:0"
        return f'<div><iframe sandbox style="{style}" srcdoc="{escape(self.html)}"></iframe></div>'


def report(
    fit: Fit,
    x: Any,
    y: Any,
    path: str | PathLike[str] | None = None,
    *,
    title: str | None = None,
    notes: Sequence[str] = (),
    **per_row: Any,
) -> Report:
    """Judge a fit on held-out rows, on one HTML page that needs no network.

    The verdict comes first, then convergence, calibration, sharpness against a baseline, the
    split, and what to try next. In a notebook the result shows as the page.

    Parameters
    ----------
    x, y
        Rows that the fit did not see.
    path
        Where to write the page, if anywhere.
    notes
        Sentences to show under the verdict.
    **per_row
        For ``fit.predict``, such as ``offset``.

    Examples
    --------
    >>> import numpy as np, pyrouq as uq
    >>> x, noise = np.random.default_rng(0).normal(size=(2, 200))
    >>> model = uq.BNN(hidden=[], head=uq.heads.Gaussian())
    >>> fit = uq.fit(model, x[:150], (x + noise)[:150], method="laplace", seed=0)
    >>> report(fit, x[150:], (x + noise)[150:]).verdict[:40]
    'On held-out rows the model is calibrated'
    """
    pred = check_fit(fit).predict(x, **per_row)
    y = pred.chunks.aligned(y, "y")
    terms, names = row_terms(pred, y), pred.target.names
    scores = Scores.of(terms)
    notes = [notes] if isinstance(notes, str) else list(notes)
    if pred.classes and (votes := pred.chunks.read(y, votes=True)).ndim > 1:
        y = _one_vote_each(pred, votes)
        terms = row_terms(pred, y)
        notes.append("The checks use one vote, drawn at random, from each row.")
    if len(names) > _MOST_TARGETS:
        notes.append(f"Only the first {_MOST_TARGETS} of {len(names)} targets are checked.")
    found = list(findings.convergence(fit))
    for output in names[:_MOST_TARGETS] if len(names) > 1 else [None]:
        found += or_why_not("Calibration", findings.calibration(pred, y, output))
        found += or_why_not("Calibration", findings.by_region(pred, x, y, output))
        found += or_why_not("Sharpness", findings.sharpness(fit, pred, y, terms, output))
        found += or_why_not("The split", findings.split(pred, output))
    status, verdict = findings.verdict(found, len(pred), was_trained_on(fit, y))
    known = training_target(fit)
    n_train = fit.info.get("streamed_rows") if known is None else len(known)
    about = (
        f"{fit.bound.name}, fitted by {fit.info['method']}"
        + (f" to {counted(n_train, 'row')}" if n_train else "")
        + f" and checked on {counted(len(pred), 'row')}."
    )
    footer = " ".join([*fit.info.get("notices", ()), f"Made by pyrouq {__version__}."])
    title = title or f"Uncertainty report: {', '.join(names[:_MOST_TARGETS])}"
    table = scores.to_dataframe().rename(columns={"se": "standard error"})
    html = markup.page(title, about, (status, verdict), notes, found, table, footer)
    result = Report(verdict, tuple(found), scores, html)
    if path is not None:
        result.save(path)
    return result


def _one_vote_each(pred: Prediction, votes: torch.Tensor) -> Any:
    drawn = torch.multinomial(votes, 1, generator=torch.Generator().manual_seed(0))
    return pred.chunks.labels(drawn[:, 0])
