"""A calibration penalty in training, around any head."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import pyro
import torch
from torch import Tensor

from pyrouq.data.batch import Batch
from pyrouq.errors import InputError, UnsupportedError
from pyrouq.heads.head import Head
from pyrouq.protocols import Component
from pyrouq.runtime.handlers import unwrapped
from pyrouq.runtime.settings import require_one_of, require_positive

_WAVES = 6


@dataclass(frozen=True, eq=False)
class Penalized(Head):
    """Another head, trained with a penalty on miscalibration or on confidence.

    The penalty is no likelihood, so samplers refuse it. It acts on the training rows: check the
    result on held-out ones.

    Parameters
    ----------
    head
        The head to train. It makes the predictions.
    kind
        "calibration" is a smooth squared calibration error of the batch: for classes a kernel
        measure after Kumar et al. (2018), and for numbers the Cramér-von Mises distance of F(y)
        from uniform. "confidence" rewards entropy (Pereyra et al. 2017), which still works where a
        net fits its training rows perfectly.
    strength
        The weight of the penalty against one row's log-likelihood. By default 100 for
        "calibration", where a gap of 0.1 then costs about a nat a row, and 0.2 for "confidence".

    Examples
    --------
    >>> from pyrouq.heads import Categorical
    >>> Penalized(Categorical(), "confidence").bind(["a", "b", "c"]).n_outputs
    3
    """

    head: Head
    kind: Literal["calibration", "confidence"] = "calibration"
    strength: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.head, Head):
            raise InputError(f"head={self.head!r}: give a head, such as uq.heads.Categorical().")
        require_one_of(self, "kind", ("calibration", "confidence"))
        if self.strength is None:
            object.__setattr__(self, "strength", 100.0 if self.kind == "calibration" else 0.2)
        require_positive(self, "strength")

    def observe(self, outputs: Tensor, batch: Batch) -> None:
        self.head.observe(outputs, batch)
        if batch.y is not None:
            penalty = self._penalty(self.component(outputs, batch), batch.y) * (self.strength or 0)
            pyro.factor("y_penalty", -penalty.expand(outputs.shape[:-1]))

    def _penalty(self, component: Component, y: Tensor) -> Tensor:
        if not self.target.classes:
            fn = component.distribution()
            if self.kind == "confidence":
                return -fn.entropy()
            u = unwrapped(fn).cdf(y).reshape(len(y), -1)
            terms = [_wave(u, j).mean(0) / (math.pi * j) for j in range(1, _WAVES)]
            return 2 * torch.stack(terms).square().sum()
        p = component.probs()
        if self.kind == "confidence":
            return (p * (p + 1e-30).log()).sum(-1)
        seen = y if y.ndim > 1 else (y[:, None] == torch.arange(p.shape[-1])).to(p.dtype)
        gaps = seen - p * seen.sum(-1, keepdim=True)
        return torch.stack([(gaps * _wave(p, j)).mean(0) for j in range(_WAVES)]).square().sum()

    def bind(self, y: Any, standardize: bool = True) -> Self:
        bound = self._around(self.head.bind(y, standardize))
        if not bound.target.classes:
            bound._check_numeric()
        return bound

    def _check_numeric(self) -> None:
        fn = self.head.example()
        try:
            fn.entropy() if self.kind == "confidence" else unwrapped(fn).cdf(fn.mean)
        except NotImplementedError:
            raise UnsupportedError(
                f"The {type(self.head).__name__} head has no differentiable form of the "
                f"{self.kind} penalty. Use uq.conformalize or uq.recalibrate after the fit."
            ) from None
        if self.kind == "confidence" and (self.strength or 0) >= 1:
            raise InputError(
                f"strength={self.strength}: for numbers it must be under 1, or the noise grows "
                "without limit."
            )

    @property
    def not_a_likelihood(self) -> str:
        return f"the {self.kind} penalty is no density of y"

    # The rest is the inner head's.

    def _around(self, head: Head) -> Self:
        return replace(self, head=head, target=head.target)

    def centred(self, y: Tensor, offset: Tensor | None, standardize: bool) -> Self:
        return self._around(self.head.centred(y, offset, standardize))

    @property
    def n_outputs(self) -> int:
        return self.head.n_outputs

    @property
    def n_leading(self) -> int | None:
        return self.head.n_leading

    @property
    def has_symmetries(self) -> bool:  # type: ignore[override]
        return self.head.has_symmetries

    def distribution(self, outputs: Tensor) -> Any:
        return self.head.distribution(outputs)

    def extend(self, outputs: Tensor) -> Tensor:
        return self.head.extend(outputs)

    def own_outputs(self) -> Tensor | None:
        return self.head.own_outputs()

    def component(self, outputs: Tensor, batch: Batch) -> Component:
        return self.head.component(outputs, batch)

    def check_outputs(self, outputs: Tensor) -> None:
        self.head.check_outputs(outputs)

    def check_per_row(self, batch: Batch) -> None:
        self.head.check_per_row(batch)


def _wave(u: Tensor, j: int) -> Tensor:
    """Cosines on [0, 1] stand in for bins, which have no gradient."""
    return torch.cos(math.pi * j * u)
