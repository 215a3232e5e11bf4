"""Several predictions of the same rows as one mixture."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from pyrouq.data.target import Target
from pyrouq.errors import InputError
from pyrouq.posthoc.learned import describe, same_target
from pyrouq.prediction import Prediction, rows_per_chunk
from pyrouq.protocols import Component


class Joined(Component):
    """The draws of several components, one after another. `sizes` are their numbers."""

    def __init__(self, parts: Sequence[Component], sizes: Sequence[int], target: Target) -> None:
        if len({part.discrete for part in parts}) > 1:
            raise InputError(
                "Some of the fits give probabilities of counts and others densities, which cannot "
                "be mixed or compared. Stack fits of one kind."
            )
        self.parts, self.sizes, self.discrete = parts, sizes, parts[0].discrete
        self.of_classes = target.classes is not None
        self.axes = 2 + (len(target.names) > 1 and not self.of_classes)
        self.caveat = next((part.caveat for part in parts if part.caveat), None)
        self.reason = "it joins several models"
        ranges = [part.quantile_range for part in parts]
        self.quantile_range = max(low for low, _ in ranges), min(high for _, high in ranges)
        self.own_axes = parts[0].own_axes

    def _each(self, compute: Callable[[Component], Tensor], axis: int = 0) -> Tensor:
        return self._together([compute(part) for part in self.parts], axis)

    def _together(self, values: Sequence[Tensor], axis: int = 0) -> Tensor:
        pairs = zip(map(Tensor.double, values), self.sizes, strict=True)
        return torch.cat(
            [v.expand(*v.shape[:axis], n, *v.shape[axis + 1 :]) for v, n in pairs], axis
        )

    def _at(self, method: str, y: Tensor) -> Tensor:
        """`y` is one draw's values, or has further axes in front, the last of them the draws."""
        if (axis := y.ndim - self.axes) < 0 or (self.of_classes and y.is_floating_point()):
            return self._each(lambda part: getattr(part, method)(y))
        pieces = iter(
            y.split(list(self.sizes), axis) if y.shape[axis] > 1 else [y] * len(self.parts)
        )
        return self._each(lambda part: getattr(part, method)(next(pieces)), axis)

    def log_prob(self, y: Tensor) -> Tensor:
        return self._at("log_prob", y)

    def cdf(self, y: Tensor) -> Tensor:
        return self._at("cdf", y)

    def sample(self) -> Tensor:
        return torch.cat([part.sample() for part in self.parts])

    def mean(self) -> Tensor:
        return self._each(lambda part: part.mean())

    def aleatoric_var(self) -> Tensor:
        return self._each(lambda part: part.aleatoric_var())

    def epistemic_var(self) -> Tensor:
        return self._each(lambda part: part.epistemic_var())

    def total_var(self) -> Tensor:
        return self._each(lambda part: part.total_var())

    def probs(self) -> Tensor:
        return self._each(lambda part: part.probs())

    def aleatoric_entropy(self) -> Tensor:
        return self._each(lambda part: part.aleatoric_entropy())

    def parameters(self) -> dict[str, Tensor]:
        """Those that all the parts have, with the same axes."""
        each = [part.parameters() for part in self.parts]

        def shared(name: str) -> bool:
            return all(
                name in own
                and own[name].shape[2:] == each[0][name].shape[2:]
                and part.own_axes.get(name) == self.own_axes.get(name)
                for part, own in zip(self.parts, each, strict=True)
            )

        return {
            name: self._together([own[name] for own in each]) for name in filter(shared, each[0])
        }


def require_same_target(targets: Sequence[Target]) -> None:
    first = targets[0]
    for i, target in enumerate(targets):
        if not same_target(target, first):
            raise InputError(
                f"fits[{i}] predicts {describe(target)} and fits[0] {describe(first)}. Stack "
                "fits of one target, with the same classes or columns in the same order."
            )


def join(preds: Sequence[Prediction], weights: Sequence[float]) -> Prediction:
    """Σ weight × prediction. Each draw keeps its own share of its prediction's weight."""
    kept = [(pred, weight) for pred, weight in zip(preds, weights, strict=True) if weight > 0]
    shares = torch.cat([weight * pred.chunks.weights for pred, weight in kept])
    sizes, first = [pred.n_draws for pred, _ in kept], preds[0]

    def source(rows: slice) -> Component:
        return Joined([pred.chunks.source(rows) for pred, _ in kept], sizes, first.target)

    coupled = any(pred.coupled for pred, _ in kept)
    at_once = min(rows_per_chunk(len(shares)), *(pred.chunks.size for pred, _ in kept))
    return Prediction(
        source, first.index, first.target, len(shares), shares.log(), coupled, at_once
    )
