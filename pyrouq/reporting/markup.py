"""Findings as HTML. Every string is escaped here, and the page loads nothing from outside."""

import base64
import io
import warnings
from collections.abc import Callable, Sequence
from html import escape
from typing import Any

import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from pyrouq.reporting.findings import Finding, Status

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


def page(
    title: str,
    about: str,
    verdict: tuple[Status, str],
    notes: Sequence[str],
    findings: Sequence[Finding],
    scores: pd.DataFrame,
    footer: str,
) -> str:
    doubts = [f for f in findings if f.status == "bad"] + [
        f for f in findings if f.status == "caution"
    ]
    cures = list(dict.fromkeys(f.cure for f in [*doubts, *findings] if f.cure))
    cures = cures or ["Nothing here needs mending. These checks say nothing of rows unlike these."]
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
            *map(_sentence, doubts[:3]),
            *(f'<p class="about">{escape(note)}</p>' for note in notes),
            *sections,
            f"<h2>What to try next</h2><ol>{''.join(f'<li>{escape(c)}</li>' for c in cures)}</ol>",
            f"<h2>Scores</h2>{_table(scores)}",
            f"<footer>{escape(footer)}</footer></body></html>\n",
        ]
    )


def _section(findings: Sequence[Finding]) -> str:
    plain = "".join(_sentence(f) for f in findings if f.draw is None and f.table is None)
    cells, alone = [], sum(f.draw is not None for f in findings) == 1
    for finding in findings:
        picture = _picture(finding.draw, finding.message) if finding.draw else ""
        if finding.table is not None:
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
    return table.to_html(float_format="{:.4g}".format, border=0, escape=True, na_rep="–")


def _picture(draw: Callable[..., Any], description: str) -> str:
    """An SVG whose text stays text, so that the browser's fonts cover every script."""
    settings: Any = {"svg.fonttype": "none", "svg.hashsalt": "pyrouq", "text.usetex": False}
    buffer = io.BytesIO()
    with matplotlib.rc_context(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(5.6, 3.8), layout="constrained")
        ax = draw(ax=figure.add_subplot())
        if ax.yaxis_inverted():  # A list of named rows.
            figure.set_figheight(1.7 + 0.2 * len(ax.get_yticks()))
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    source = f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    return f'<img alt="{escape(description)}" src="{source}">'
