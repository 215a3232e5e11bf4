"""Majority vote."""

import torch
from torch import Tensor

from pyrouq.errors import UnsupportedError
from pyrouq.posthoc.learned import derived
from pyrouq.prediction.prediction import Prediction, check_prediction
from pyrouq.protocols import Component


class _Votes(Component):
    reason = "it holds votes, and no probabilities. Use the prediction that was voted on"

    def __init__(self, probs: Tensor) -> None:
        self.votes = torch.nn.functional.one_hot(probs.argmax(-1), probs.shape[-1]).double()

    def probs(self) -> Tensor:
        return self.votes


def vote(pred: Prediction) -> Prediction:
    """Each draw or member votes for its most probable class, with its weight.

    The result's `label` is the winner and its `probs` are the shares of the vote. Those measure
    agreement, and are no calibrated probabilities, so it has no `log_prob`.

    Examples
    --------
    >>> pred = Prediction.from_probs([[[0.6, 0.4]], [[0.6, 0.4]], [[0.0, 1.0]]], ["cat", "dog"])
    >>> pred.label.item(), vote(pred).label.item()
    ('dog', 'cat')
    """
    if check_prediction(pred).classes is None:
        raise UnsupportedError("A vote needs classes, and this prediction is of numbers: use mean.")
    return derived(pred, lambda mixture: _Votes(mixture.component.probs()), pooled=False)
