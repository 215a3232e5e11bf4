"""A calibration penalty in training, around any head."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import pyro
import torch
from torch import Tensor

from pyrouq.core.handlers import unwrapped
from pyrouq.core.settings import require_positive
from pyrouq.data.batch import Batch
from pyrouq.errors import UnsupportedError
from pyrouq.heads.head import example_distribution
from pyrouq.heads.wrapper import Wrapper
from pyrouq.protocols import Component

_TERMS = 5


@dataclass(frozen=True, eq=False)
class Penalized(Wrapper, stored_as="heads.Penalized"):
    """Another head, trained with a penalty against miscalibration.

    For numbers it is the Cramér-von Mises distance of the batch's F(y) from uniform. For classes it
    is on confidence (Pereyra et al. 2017): a penalty on their calibration error would be nil for a
    net that fits every row, and is met by predicting a constant. It is no likelihood, so samplers
    refuse it. Check the result on held-out rows.

    Parameters
    ----------
    head
        The head to train. It makes the predictions.
    strength
        The weight of the penalty against one row's log-likelihood. By default 100 for numbers,
        where probabilities that are off by 0.1 then cost a nat a row, and 0.3 for classes.

    Examples
    --------
    >>> from pyrouq.heads import Categorical
    >>> Penalized(Categorical()).bind(["a", "b", "c"]).strength
    0.3
    """

    strength: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.strength is not None:
            require_positive(self, "strength")

    def observe(self, outputs: Tensor, batch: Batch) -> None:
        self.head.observe(outputs, batch)
        if batch.y is not None:
            penalty = self._penalty(self.component(outputs, batch), batch.y) * (self.strength or 0)
            pyro.factor("y_penalty", -penalty.expand(outputs.shape[:-1]))

    def _penalty(self, component: Component, y: Tensor) -> Tensor:
        if self.target.classes:
            p = component.probs()
            return (p * (p + 1e-30).log()).sum(-1)
        # The distance as a cosine series, which needs no sort.
        u = unwrapped(component.distribution()).cdf(y).reshape(len(y), -1)
        terms = [(math.pi * j * u).cos().mean(0) / (math.pi * j) for j in range(1, _TERMS + 1)]
        return 2 * torch.stack(terms).square().sum()

    def bind(self, y: Any, standardize: bool = True) -> Self:
        bound = super().bind(y, standardize)
        if bound.target.classes:
            return replace(bound, strength=self.strength or 0.3)
        fn = unwrapped(example_distribution(bound.head))
        try:
            fn.cdf(torch.ones(fn.batch_shape))
        except NotImplementedError:
            raise UnsupportedError(
                f"The {type(self.head).__name__} head has no differentiable cdf to penalise. Use "
                "uq.conformalize or uq.recalibrate after the fit."
            ) from None
        return replace(bound, strength=self.strength or 100.0)

    @property
    def not_a_likelihood(self) -> str:
        return "the calibration penalty is no density of y"
