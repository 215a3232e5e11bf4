"""How a prediction shows in a terminal and in a notebook."""

from html import escape
from typing import TYPE_CHECKING

import pandas as pd

if TYPE_CHECKING:
    from pyrouq.prediction.prediction import Prediction

_SHOWN = 5


def as_text(pred: "Prediction") -> str:
    return f"{_title(pred)}\n{_head(pred).to_string(float_format='{:.4g}'.format)}"


def as_html(pred: "Prediction") -> str:
    table = _head(pred).to_html(float_format="{:.4g}".format, border=0)
    return f"<div><p><strong>{escape(_title(pred))}</strong></p>{table}</div>"


def _title(pred: "Prediction") -> str:
    title = f"Prediction of {', '.join(pred.target.names)}: {len(pred):,} rows"
    title += f", {pred.n_draws:,} draws" if pred.n_draws > 1 else ""
    title += "" if pred.classes else ", 90% intervals"
    return title + (f" (first {_SHOWN} shown)" if len(pred) > _SHOWN else "")


def _head(pred: "Prediction") -> pd.DataFrame:
    """The first rows, without working out the others."""
    if pred.coupled or len(pred) <= _SHOWN:
        return pred.to_dataframe().head(_SHOWN)
    source, log_weights = pred.chunks.source, pred.chunks.weights.log()
    head = type(pred)(source, pred.index[:_SHOWN], pred.target, pred.n_draws, log_weights)
    return head.to_dataframe()
