"""The report as one HTML page. Every string is escaped here, and nothing is loaded from outside."""

import base64
import io
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from html import escape
from os import PathLike
from typing import Any

import matplotlib
import pandas as pd
import torch
from matplotlib.figure import Figure

from pyrouq import __version__
from pyrouq.checks import Scores
from pyrouq.checks.comparison import as_measured, training_target, was_trained_on
from pyrouq.checks.scores import row_terms
from pyrouq.core.atomic import write_file
from pyrouq.data.frames import counted
from pyrouq.errors import InputError
from pyrouq.fitting import Fit
from pyrouq.fitting.loo import check_fit
from pyrouq.fitting.paragraph import paragraph
from pyrouq.prediction import Prediction
from pyrouq.reporting import answers, findings
from pyrouq.reporting.findings import Finding, Status, if_supported

_MOST_DRAWS = 1024
_MOST_TARGETS = 6


@dataclass(frozen=True, eq=False)
class Report:
    """A `verdict` in one sentence, the `findings` and `scores` behind it, and the page's `html`.

    `methods` is the fit's methods paragraph.
    """

    verdict: str
    findings: tuple[Finding, ...]
    scores: Scores
    html: str = field(repr=False)
    methods: str = field(default="", repr=False)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the page."""
        try:
            write_file(path, self.html.encode())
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

    The verdict comes first, then convergence, calibration, sharpness against a baseline,
    observed against predicted, the split, the summary, importances, main effects, what to try
    next, the scores, and a methods paragraph. In a notebook the result shows as the page.

    Parameters
    ----------
    x, y
        Rows that the fit did not see.
    path
        Where to write the page, if anywhere.
    notes
        Sentences to show under the verdict.
    **per_row
        For ``fit.predict``, such as ``offset``. After a fit with ``x_sd``, the rows are taken to be
        measured as the training rows were, unless they have their own.

    Examples
    --------
    >>> import numpy as np, pyrouq as uq
    >>> x, noise = np.random.default_rng(0).normal(size=(2, 200))
    >>> model = uq.BNN(hidden=[], head=uq.heads.Gaussian())
    >>> fit = uq.fit(model, x[:150], (x + noise)[:150], method="laplace", seed=0)
    >>> report(fit, x[150:], (x + noise)[150:]).verdict[:40]
    'On held-out rows the model is calibrated'
    """
    per_row = as_measured(check_fit(fit), per_row)
    thinned: dict[str, Any] = {"draws": _MOST_DRAWS} if len(fit.evaluator) > _MOST_DRAWS else {}
    pred = fit.predict(x, **thinned | per_row)
    y = pred.rows.aligned(y, "y")
    terms, names = row_terms(pred, y), pred.target.names
    scores = Scores.of(terms)
    notes = [notes] if isinstance(notes, str) else list(notes)
    if pred.classes and (votes := pred.rows.read(y, votes=True)).ndim > 1:
        y = _one_vote_each(pred, votes)
        terms = row_terms(pred, y)
        notes.append("The checks use one vote, drawn at random, from each row.")
    if len(names) > _MOST_TARGETS:
        notes.append(f"Only the first {_MOST_TARGETS} of {len(names)} targets are checked.")
    found = [*answers.inputs(fit, pred), *findings.convergence(fit)]
    for output in names[:_MOST_TARGETS] if len(names) > 1 else [None]:
        found += if_supported("Calibration", findings.calibration(pred, y, terms, output))
        found += if_supported("Calibration", findings.by_region(pred, x, y, output))
        found += if_supported("Sharpness", findings.sharpness(fit, pred, y, terms, output))
        found += if_supported("Observed against predicted", findings.accuracy(pred, y, output))
        found += if_supported("The split", findings.split(pred, output))
    in_sample = was_trained_on(fit, y)
    status, verdict, cure = findings.verdict(found, len(pred), in_sample)
    found = findings.without_passes(found, len(pred), in_sample)
    found += if_supported(answers.SUMMARY, answers.summary(fit))
    explained = answers.importance_and_effects(fit, x, y, per_row)
    found += if_supported(answers.IMPORTANCE, explained, InputError)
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
    methods = paragraph(fit, fit.diagnose())
    html = _page(title, about, (status, verdict, cure), notes, found, table, methods, footer)
    result = Report(verdict, tuple(found), scores, html, methods)
    if path is not None:
        result.save(path)
    return result


def _one_vote_each(pred: Prediction, votes: torch.Tensor) -> Any:
    drawn = torch.multinomial(votes, 1, generator=torch.Generator().manual_seed(0))
    return pred.rows.labels(drawn[:, 0])


# The HTML.


_WORDS = {"good": "Passed", "caution": "Caution", "bad": "Problem", "note": "Note"}
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c1c1c; background: white;
       max-width: 62rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.5rem; margin-bottom: 0 }
h2 { font-size: 1.2rem; margin-top: 2.2rem; border-bottom: 1px solid #ddd }
.good { --tone: #00694d } .caution { --tone: #8a5a00 } .bad { --tone: #b03a00 }
.note { --tone: #555 }
.verdict { font-size: 1.3rem; padding: .9rem 1.1rem; background: #f5f5f5;
           border-left: 6px solid var(--tone) }
b { color: var(--tone) }
.about, footer { color: #555 } footer { margin-top: 3rem; font-size: .85rem }
.grid { display: grid; gap: .5rem 2rem; align-items: start;
        grid-template-columns: repeat(auto-fill, minmax(min(26rem, 100%), 1fr)) }
img { width: 100% }
table { border-collapse: collapse; margin: .6rem 0; font-variant-numeric: tabular-nums }
th, td { padding: .15rem .9rem; text-align: right; border-bottom: 1px solid #eee }
tbody th { text-align: left; font-weight: normal; padding-left: 0 }
"""


def _page(
    title: str,
    about: str,
    verdict: tuple[Status, str, str],
    notes: Sequence[str],
    findings: Sequence[Finding],
    scores: pd.DataFrame,
    methods: str,
    footer: str,
) -> str:
    problems = [f for f in findings if f.status == "bad"] + [
        f for f in findings if f.status == "caution"
    ]
    cures = [verdict[2], *(f.cure for f in [*problems, *findings])]
    cures = list(dict.fromkeys(filter(None, cures))) or [
        "Nothing here needs fixing. These checks say nothing of rows unlike these."
        if verdict[0] == "good"
        else "Read the cautions above."
    ]
    text, _, sources = methods.partition("\n\n")
    references = "".join(f"<li>{escape(line)}</li>" for line in sources.splitlines())
    sections = [
        f"<h2>{escape(topic)}</h2>{_section([f for f in findings if f.topic == topic])}"
        for topic in dict.fromkeys(f.topic for f in findings)
    ]
    return "\n".join(
        [
            '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">',
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>{escape(title)}</title><style>{_STYLE}</style></head><body>",
            f'<h1>{escape(title)}</h1><p class="about">{escape(about)}</p>',
            f'<p class="verdict {verdict[0]}">{escape(verdict[1])}</p>',
            *map(_sentence, problems[:3]),
            *(f'<p class="about">{escape(note)}</p>' for note in notes),
            *sections,
            f"<h2>What to try next</h2><ol>{''.join(f'<li>{escape(c)}</li>' for c in cures)}</ol>",
            f"<h2>Scores</h2>{_table(scores)}",
            f'<h2>Methods</h2><p>{escape(text)}</p><ul class="about">{references}</ul>',
            f"<footer>{escape(footer)}</footer></body></html>\n",
        ]
    )


def _section(findings: Sequence[Finding]) -> str:
    plain = "".join(_sentence(f) for f in findings if f.draw is None and f.table is None)
    cells, alone = [], sum(f.draw is not None for f in findings) == 1
    for finding in findings:
        picture = _picture(finding.draw, finding.message) if finding.draw else ""
        if finding.table is not None and finding.topic == answers.SUMMARY:
            plain += _sentence(finding) + _table(finding.table)
        elif not finding.captioned:
            cells.append(picture)
        elif finding.table is not None:
            cells += [_sentence(finding) + _table(finding.table), picture]
        elif picture and alone:
            cells += [_sentence(finding), picture]
        elif picture:
            cells.append(_sentence(finding) + picture)
    return f'{plain}<div class="grid">{"".join(f"<div>{c}</div>" for c in cells if c)}</div>'


def _sentence(finding: Finding) -> str:
    label = f"<b>{_WORDS[finding.status]}.</b>"
    return f'<p class="{finding.status}">{label} {escape(finding.message)}</p>'


def _table(table: pd.DataFrame) -> str:
    return table.to_html(float_format=_number, border=0, escape=True, na_rep="–")


def _number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


def _picture(draw: Callable[..., Any], description: str) -> str:
    """An SVG whose text stays text, so that the browser's fonts cover every script."""
    settings: Any = {"svg.fonttype": "none", "svg.hashsalt": "pyrouq", "text.usetex": False}
    buffer = io.BytesIO()
    with matplotlib.rc_context(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(5.6, 3.8), layout="constrained")
        ax = draw(ax=figure.add_subplot())
        if ax.yaxis_inverted():  # A list of named rows.
            figure.set_figheight(1.7 + 0.2 * (len(ax.get_yticks()) + ax.get_title().count("\n")))
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    source = f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    return f'<img alt="{escape(description)}" src="{source}">'
