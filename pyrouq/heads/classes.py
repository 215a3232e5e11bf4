"""Heads for class labels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from pyrouq.data.batch import Batch
from pyrouq.data.target import Target
from pyrouq.errors import InputError
from pyrouq.heads.head import Head
from pyrouq.runtime.settings import require_one_of


@dataclass(frozen=True, eq=False)
class LabelHead(Head):
    """A head whose target is one column of labels."""

    classes: Sequence[Any] | None = None

    def __post_init__(self) -> None:
        if self.classes is None:
            return
        if isinstance(self.classes, str | set) or not hasattr(self.classes, "__len__"):
            raise InputError(f"classes={self.classes!r}: list the labels, in the outputs' order.")
        labels = self.classes.tolist() if hasattr(self.classes, "tolist") else self.classes
        object.__setattr__(self, "classes", tuple(labels))

    def bind(self, y: Any, standardize: bool = True) -> Self:
        return replace(self, target=Target.of_classes(y, self.classes))

    @property
    def n_classes(self) -> int:
        return len(self.target.classes or ())

    def stand_in(self, n: int) -> Any:
        if self.classes is None:
            raise InputError(
                f"The {type(self).__name__} head needs y=, or classes=, for its labels."
            )
        return [self.classes[0]] * n

    def check_outputs(self, outputs: Tensor) -> None:
        if outputs.shape[-1] != self.n_outputs:
            one = outputs.shape[-1] == 1 and self.n_classes == 2
            raise InputError(
                f"net returns {outputs.shape[-1]} output(s) a row, and the {type(self).__name__} "
                f"head needs {self.n_outputs} for {self.n_classes} classes. "
                + ("Use head=uq.heads.Bernoulli()." if one else _CURE)
            )


_CURE = "Resize the last layer or, if y lacks some classes, list them all with classes=."


@dataclass(frozen=True, eq=False)
class Categorical(LabelHead):
    """y ~ Categorical(softmax f(x)). It needs one output for each class.

    Parameters
    ----------
    classes
        The labels, in the order of the net's outputs. By default, those in y, sorted.
    outputs
        "probs" for a net that ends in its own softmax.

    Examples
    --------
    >>> Categorical(classes=["low", "mid", "high"]).bind(["low", "high"]).n_outputs
    3
    """

    outputs: Literal["logits", "probs"] = "logits"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_one_of(self, "outputs", ("logits", "probs"))

    @property
    def n_outputs(self) -> int:
        return self.n_classes

    def extend(self, outputs: Tensor) -> Tensor:
        # Logits from here on, since a linearised probability could leave [0, 1].
        return outputs if self.outputs == "logits" else _log(outputs)

    def distribution(self, outputs: Tensor) -> Any:
        return dist.Categorical(logits=outputs)

    def check_outputs(self, outputs: Tensor) -> None:
        super().check_outputs(outputs)
        probs = bool((outputs >= 0).all() and ((outputs.sum(-1) - 1).abs() < 1e-4).all())
        if self.outputs == "probs" and not probs:
            raise InputError(_NOT_PROBS)
        if self.outputs == "logits" and probs:
            raise InputError(
                "net returns probabilities, and a second softmax would flatten them. Use "
                "head=uq.heads.Categorical(outputs='probs'), or drop the net's softmax."
            )


_NOT_PROBS = "The head has outputs='probs', but net does not return probabilities: drop it."


@dataclass(frozen=True, eq=False)
class Bernoulli(Categorical):
    """Two classes from one output: the logit, or the probability, of the second.

    An `offset` is added to the logit. The settings are those of `Categorical`.

    Examples
    --------
    >>> Bernoulli().bind(["no", "yes", "no"]).target.classes
    ('no', 'yes')
    """

    takes = ("offset",)

    def bind(self, y: Any, standardize: bool = True) -> Self:
        bound = super().bind(y, standardize)
        if bound.n_classes != 2:
            raise InputError(
                f"y has {bound.n_classes} classes, and the Bernoulli head takes two. Use "
                "head=uq.heads.Categorical()."
            )
        return bound

    def stand_in(self, n: int) -> Any:
        return [(self.classes or (False, True))[i % 2] for i in range(n)]

    @property
    def n_outputs(self) -> int:
        return 1

    def extend(self, outputs: Tensor) -> Tensor:
        return outputs if self.outputs == "logits" else _log(outputs) - _log(1 - outputs)

    def distribution(self, outputs: Tensor) -> Any:
        return dist.Bernoulli(logits=outputs.squeeze(-1))

    def observe(self, outputs: Tensor, batch: Batch) -> None:
        y = None if batch.y is None else batch.y.to(outputs.dtype)
        pyro.sample("y", self.component(outputs, batch).distribution(), obs=y)

    def check_outputs(self, outputs: Tensor) -> None:
        LabelHead.check_outputs(self, outputs)
        if self.outputs == "probs" and not ((outputs >= 0) & (outputs <= 1)).all():
            raise InputError(_NOT_PROBS)
        if self.outputs == "logits" and _ends_in_sigmoid(outputs):
            raise InputError(
                "net ends in a sigmoid, and a second one would flatten its probabilities. Use "
                "head=uq.heads.Bernoulli(outputs='probs'), or drop the net's sigmoid."
            )


def _log(probs: Tensor) -> Tensor:
    return probs.clamp_min(torch.finfo(probs.dtype).tiny).log()


def _ends_in_sigmoid(outputs: Tensor) -> bool:
    step = outputs.grad_fn
    while step is not None and any(word in step.name() for word in ("queeze", "View", "Select")):
        step = step.next_functions[0][0]
    return step is not None and step.name().startswith("SigmoidBackward")
