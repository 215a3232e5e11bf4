"""What a column of a table holds, judged from its type, its values and its name."""

import re
from collections.abc import Callable
from typing import Literal

import numpy as np
import pandas as pd

from pyrouq.data.dates import looks_like_date
from pyrouq.data.frames import fold_name, row_at, show
from pyrouq.errors import InputError

Kind = Literal["number", "date", "duration", "category"]

_INFERRED: dict[str, Kind] = {
    **dict.fromkeys(("floating", "integer", "mixed-integer-float", "decimal"), "number"),
    **dict.fromkeys(("datetime64", "datetime", "date", "period"), "date"),
    **dict.fromkeys(("timedelta64", "timedelta"), "duration"),
    **dict.fromkeys(("categorical", "boolean", "interval"), "category"),
}
_NAMES_OF_IDS = re.compile(
    r"(.* )?(id|uid|uuid)|id .*|index|idx|#|no\.?|nr\.?|rownames|rowid|row|unnamed: ?\d+"
    r"|(sample|serial|record|row|case|order|ticket|invoice|account|patient) ?(number|num|no\.?|#)"
)


def kind_of(values: pd.Series, what: str) -> Kind:
    """The kind of a column's filled cells. Text that is all numbers or all dates counts as such."""
    inferred = pd.api.types.infer_dtype(values)
    if inferred in _INFERRED:
        return _INFERRED[inferred]
    if inferred == "complex" or not all(map(pd.api.types.is_scalar, values.iloc[:100])):
        raise InputError(
            f"{what} has {show(values.iloc[0])} in {row_at(values.index, 0)}. A cell needs one "
            "real number, label or date: split the column, or drop it."
        )
    texts = values.astype(str).str.strip()
    if _mostly(texts.unique()[:200], looks_like_date):
        return "date"
    if are_codes(texts):
        return "category"
    numeric = pd.to_numeric(texts, errors="coerce").notna().to_numpy()
    refuse_stray_words(texts, numeric, what)
    return "number" if numeric.all() else "category"


def refuse_stray_words(texts: pd.Series, numeric: np.ndarray, what: str) -> None:
    """Refuse a column of numbers with a few words in it, which would pass for categories."""
    if numeric.all():
        return
    words, numbers = texts[~numeric].nunique(), texts[numeric].nunique()
    few_words = numeric.mean() >= 0.9 or (numeric.mean() > 0.5 and words <= 5)
    if few_words or (numbers >= 5 and words <= 3):
        at, others = int(numeric.argmin()), int((~numeric).sum()) - 1
        raise InputError(
            f"{what} holds numbers, but {row_at(texts.index, at)} has {texts.iloc[at]!r}"
            f"{f' (and {others:,} more have text)' * (others > 0)}. Correct it or leave the cell "
            "empty. If the values are labels, say so: astype('category') in Python, --categorical "
            "on the command line."
        )


def why_left_out(name: str, values: pd.Series, kind: Kind) -> str | None:
    """Why a column would not help with new rows, where that is so."""
    if isinstance(values.dtype, pd.CategoricalDtype) or kind not in ("number", "category"):
        return None
    if kind == "number" and not _named_as_id(name):
        return None
    counts = values.value_counts()
    rows, distinct = len(values), len(counts)
    scattered = (rows >= 5 and distinct > 0.8 * rows) or (distinct > 20 and distinct > rows / 3)
    if kind == "number":
        whole = (pd.to_numeric(values) % 1 == 0).all()
        return "it looks like an identifier (rename it to keep it)" if scattered and whole else None
    keep = "make it categorical to keep it"
    words = np.mean([len(str(text).split()) for text in counts.index[:1000]])
    if words >= 5 and (counts == 1).sum() >= max(2, distinct / 4):
        return f"it looks like free text ({keep})"
    if scattered:
        return f"it looks like an identifier, with {distinct:,} values in {rows:,} rows ({keep})"
    return None


def _named_as_id(name: str) -> bool:
    return bool(_NAMES_OF_IDS.fullmatch(fold_name(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))))


def are_codes(texts: pd.Series) -> bool:
    """Digits of one width with leading zeros, as postal codes are."""
    padded = texts.str.fullmatch(r"0\d{2,}").any()
    return bool(padded and texts.str.isdigit().all() and texts.str.len().nunique() == 1)


def _mostly(texts: np.ndarray, test: Callable[[str], bool]) -> bool:
    return sum(map(test, texts)) > len(texts) / 2
