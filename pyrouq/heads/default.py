"""The head that a target gets when the user names none."""

from typing import Any

import numpy as np

from pyrouq.data.target import holds_integers, holds_labels
from pyrouq.errors import InputError, notice, warn
from pyrouq.heads.classes import Categorical
from pyrouq.heads.gaussian import Heteroscedastic
from pyrouq.heads.head import Head

_MOST_CODES = 20


def check_head(head: Any) -> None:
    """Refuse what is neither None nor a head."""
    if isinstance(head, type) and issubclass(head, Head):
        raise InputError(f"head is the class {head.__name__}: write {head.__name__}().")
    if head is not None and not isinstance(head, Head):
        raise InputError(f"head={head!r}: give one of uq.heads, such as uq.heads.Gaussian().")


def default_head(y: Any, integers_are_ambiguous: bool = False) -> Head:
    """`Categorical` for labels and for 0 and 1, and `Heteroscedastic` for other numbers."""
    if y is None:
        raise InputError("y is missing: this model needs a target to size and scale itself.")
    if holds_labels(y):
        return Categorical()
    if not holds_integers(y):
        return Heteroscedastic()
    if integers_are_ambiguous:
        raise InputError(
            "y holds integers, which may be classes, counts or measurements, and the net's outputs "
            "do not say which. Pass head=uq.heads.Categorical(), Poisson() or Heteroscedastic()."
        )
    values = np.unique(np.asarray(y, dtype=float))
    values = values[np.isfinite(values)].tolist()
    if values == [0, 1] and np.size(y) == len(y):
        notice("y holds only 0 and 1, so it is read as classes, with the Categorical head.")
        return Categorical()
    codes = len(values) <= _MOST_CODES and values == list(range(len(values)))
    (warn if codes else notice)(
        "y holds integers, read as measurements with the Heteroscedastic head. For classes, pass "
        "head=uq.heads.Categorical(); for counts, Poisson() or NegativeBinomial()."
    )
    return Heteroscedastic()
