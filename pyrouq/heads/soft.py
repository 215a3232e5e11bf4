"""Classification from several votes on each row."""

from dataclasses import dataclass, replace
from typing import Any, Self

import pandas as pd
import pyro.distributions as dist
import torch
from torch import Tensor

from pyrouq.data.frames import as_frame, has_names
from pyrouq.data.target import Target, holds_labels
from pyrouq.errors import InputError
from pyrouq.heads.classes import LabelHead
from pyrouq.heads.support import require_rows


@dataclass(frozen=True)
class Votes(Target):
    """Classes whose values are ``(row, class)`` counts or frequencies, or else plain labels."""

    def read(self, y: Any) -> Tensor:
        table, classes = as_frame(y, "y"), self.classes or ()
        if table.shape[1] > 1:
            columns = Target(tuple(map(str, classes)))
            votes = columns.read(table)
        elif holds_labels(table) or table.iloc[:, 0].isin(classes).all() or len(classes) > 2:
            return super().read(y)
        else:
            share = Target().read(table)
            votes = torch.stack([1 - share, share], -1)
        needs = "SoftLabels needs counts or frequencies of at least 0, and a lone column at most 1"
        require_rows(votes >= 0, votes, y, needs)
        return votes

    def encode(self, y: Any, dtype: torch.dtype) -> Tensor:
        values = self.read(y)
        return values.to(dtype) if values.is_floating_point() else values


@dataclass(frozen=True, eq=False)
class SoftLabels(LabelHead):
    """log p(y) = Σₖ yₖ log softmax(f(x))ₖ, where y counts the votes for each class.

    `y` has a column for each class, or is one column: the frequency of the second of two. A row
    of counts weighs as many labels as it holds, and a row of frequencies as one (Peterson et al.
    2019). It needs one output for each class. Predictions are of the next vote: probabilities, a
    label and an entropy split.

    Parameters
    ----------
    classes
        A label for each column. By default, the columns' names, or 0, 1, 2, ...

    Examples
    --------
    >>> import pandas as pd
    >>> SoftLabels().bind(pd.DataFrame({"ill": [3, 0], "well": [2, 5]})).target.classes
    ('ill', 'well')
    """

    def bind(self, y: Any, standardize: bool = True) -> Self:
        if holds_labels(y):
            raise InputError(
                "y holds labels, not votes for each class: use uq.heads.Categorical()."
            )
        table = as_frame(y, "y")
        named = table.shape[1] > 1 and has_names(table)
        classes = self.classes or (table.columns if named else range(max(table.shape[1], 2)))
        return replace(self, target=Votes(classes=tuple(pd.Index(classes).tolist())))

    @property
    def n_outputs(self) -> int:
        return self.n_classes

    def distribution(self, outputs: Tensor) -> Any:
        return _Voted(logits=outputs, validate_args=False)


class _LabelsOrVotes(dist.constraints.Constraint):
    is_discrete = True

    def check(self, value: Tensor) -> Tensor:
        return (value >= 0).all(-1) if value.is_floating_point() else value >= 0


class _Voted(dist.Categorical):
    """One vote, whose `log_prob` also takes a row of votes."""

    support = _LabelsOrVotes()

    def log_prob(self, value: Tensor) -> Tensor:
        if value.is_floating_point():
            return (value * self.logits).sum(-1)
        return super().log_prob(value)
