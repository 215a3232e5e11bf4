"""Heads for class labels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import pyro
import pyro.distributions as dist
from torch import Tensor

from pyrouq.data.batch import Batch
from pyrouq.data.target import Target
from pyrouq.heads.head import Head


@dataclass(frozen=True, eq=False)
class Categorical(Head):
    """y ~ Categorical(softmax f(x))."""

    classes: Sequence[Any] | None = None

    def bind(self, y: Any, standardize: bool = True) -> Self:
        return replace(self, target=Target.of_classes(y, self.classes))

    @property
    def n_outputs(self) -> int:
        return len(self.target.classes or ())

    def distribution(self, outputs: Tensor) -> Any:
        return dist.Categorical(logits=outputs)


@dataclass(frozen=True, eq=False)
class Bernoulli(Categorical):
    """Two classes from one logit, that of the second class."""

    @property
    def n_outputs(self) -> int:
        return 1

    def distribution(self, outputs: Tensor) -> Any:
        return dist.Bernoulli(logits=outputs.squeeze(-1))

    def observe(self, outputs: Tensor, batch: Batch) -> None:
        y = None if batch.y is None else batch.y.to(outputs.dtype)
        pyro.sample("y", self.distribution(outputs), obs=y)
