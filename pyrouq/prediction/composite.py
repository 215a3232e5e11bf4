"""Components made from others: joined along the rows or the draws, or averaged."""

import math
from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pyrouq.data.target import Target
from pyrouq.prediction.footing import as_counts, log_probs_alike
from pyrouq.protocols.component import Component, Composite


class _Joined(Composite):
    """Its parts are whole predictions, and so know their measurement noise."""

    def experimental_var(self) -> Tensor:
        return self.forward("experimental_var")

    def experimental_entropy(self) -> Tensor:
        return self.forward("experimental_entropy")


class JoinedRows(_Joined):
    """Each part is a component with the same draws, and the places of its rows in the whole."""

    def __init__(self, parts: Sequence[tuple[Component, np.ndarray]]) -> None:
        self.parts = parts
        self.order = np.concatenate([places for _, places in parts]).argsort()
        self.copy_attributes(parts[0][0])

    def forward(self, method: str, *y: Tensor) -> Tensor:
        return self._join(
            [getattr(part, method)(*(v[places] for v in y)) for part, places in self.parts]
        )

    def parameters(self) -> dict[str, Tensor]:
        each = [part.parameters() for part, _ in self.parts]
        return {name: self._join([found[name] for found in each]) for name in each[0]}

    def bounds(self, like: Tensor) -> Tensor:
        return self._join([part.bounds(like[places]) for part, places in self.parts])

    def _join(self, values: list[Tensor]) -> Tensor:
        return torch.cat(values, 1)[:, self.order]


class JoinedDraws(_Joined):
    """The draws of several components, one after another. `sizes` are their numbers.

    Beside counts, a measurement is rounded.
    """

    def __init__(self, parts: Sequence[Component], sizes: Sequence[int], target: Target) -> None:
        if len({part.discrete for part in parts}) > 1:
            parts = [part if target.classes else as_counts(part) for part in parts]
        self.chosen = any(part.chosen for part in parts)
        self.parts, self.sizes, self.discrete = parts, sizes, parts[0].discrete
        self.of_classes = target.classes is not None
        self.axes = 2 + (len(target.names) > 1 and not self.of_classes)
        self.caveat = next((part.caveat for part in parts if part.caveat), None)
        self.reason = "it joins several models"
        ranges = [part.quantile_range for part in parts]
        self.quantile_range = max(low for low, _ in ranges), min(high for _, high in ranges)
        self.own_axes = parts[0].own_axes

    def forward(self, method: str, *y: Tensor) -> Tensor:
        """`y` is one draw's values, or has further axes in front, the last of them the draws."""
        axis = y[0].ndim - self.axes if y else -1
        if axis < 0 or (self.of_classes and y[0].is_floating_point()):
            return self._join([getattr(part, method)(*y) for part in self.parts])
        pieces = y[0].split(list(self.sizes), axis) if y[0].shape[axis] > 1 else y * len(self.parts)
        pairs = zip(self.parts, pieces, strict=True)
        return self._join([getattr(part, method)(piece) for part, piece in pairs], axis)

    def log_prob(self, y: Tensor) -> Tensor:
        if y.ndim > 1 or self.of_classes:
            return self.forward("log_prob", y)
        return self._join(log_probs_alike(self.parts, y))

    def sample(self) -> Tensor:
        return torch.cat([part.sample() for part in self.parts])

    def bounds(self, like: Tensor) -> Tensor:
        lower, upper = torch.stack([part.bounds(like) for part in self.parts], 1)
        return torch.stack([lower.amin(0), upper.amax(0)])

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

        return {name: self._join([own[name] for own in each]) for name in filter(shared, each[0])}

    def _join(self, values: Sequence[Tensor], axis: int = 0) -> Tensor:
        pairs = zip(map(Tensor.double, values), self.sizes, strict=True)
        return torch.cat(
            [v.expand(*v.shape[:axis], n, *v.shape[axis + 1 :]) for v, n in pairs], axis
        )


class Average(Composite):
    """An equal mixture within each draw. A subclass says whether its spread is noise or not."""

    axis: int

    @abstractmethod
    def members(self, method: str, *y: Tensor) -> Tensor:
        """The method's result for each member of the mixture, along `axis`."""

    def forward(self, method: str, *y: Tensor) -> Tensor:
        values = self.members(method, *y)
        if method == "log_prob":
            return values.logsumexp(self.axis) - math.log(values.shape[self.axis])
        return self.over(values)

    def over(self, values: Tensor) -> Tensor:
        """The average over the members."""
        return values.mean(self.axis)

    def var_of_means(self) -> Tensor:
        return self.members("mean").var(self.axis, correction=0)

    total_var = Component.total_var


class AverageOverInputs(Average):
    """Over `copies` of each row, which `inner` has one after another.

    The spread between copies is noise in the measurement, so it counts as aleatoric.
    """

    axis = 2

    def __init__(self, inner: Component, copies: int) -> None:
        self.inner, self.copies = inner, copies
        self.copy_attributes(inner)
        self.reason = "it is an average over x_sd; use quantile() or sample()"

    def members(self, method: str, *y: Tensor) -> Tensor:
        values = getattr(self.inner, method)(*(v.repeat_interleave(self.copies, 0) for v in y))
        return values.unflatten(1, (-1, self.copies))

    def parameters(self) -> dict[str, Tensor]:
        if "probs" in self.inner.parameters():
            return {"probs": self.probs()}
        return {"mean": self.mean(), "aleatoric_sd": self.aleatoric_var().sqrt()}

    def sample(self) -> Tensor:
        values = self.members("sample")
        draws, rows = values.shape[:2]
        return values[torch.arange(draws)[:, None], torch.arange(rows), self.choose(draws, rows)]

    def bounds(self, like: Tensor) -> Tensor:
        return self.inner.bounds(like.repeat_interleave(self.copies, 0))[:, :: self.copies]

    def choose(self, draws: int, rows: int) -> Tensor:
        """``(draw, row)``: one of the copies, at random."""
        return torch.randint(self.copies, (draws, rows))

    def aleatoric_var(self) -> Tensor:
        return self.var_of_means() + super().aleatoric_var()

    def experimental_var(self) -> Tensor:
        return self.var_of_means() + self.forward("experimental_var")

    def experimental_entropy(self) -> Tensor:
        return (self.aleatoric_entropy() - self.forward("aleatoric_entropy")).clamp_min(0)

    def aleatoric_entropy(self) -> Tensor:
        total = torch.special.entr(self.members("probs")).sum(-1)
        epistemic = self.over(total - self.members("aleatoric_entropy"))
        return Component.aleatoric_entropy(self) - epistemic
