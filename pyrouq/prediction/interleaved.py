"""A component whose rows come from several others."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pyrouq.protocols import Component


class Interleaved(Component):
    """Each part is a component with the same draws, and the places of its rows in the whole."""

    def __init__(self, parts: Sequence[tuple[Component, np.ndarray]]) -> None:
        self.parts = parts
        self.order = np.concatenate([places for _, places in parts]).argsort()
        self.take_after(parts[0][0])

    def _join(self, method: str, *y: Tensor) -> Tensor:
        return self._in_order(
            [getattr(part, method)(*(v[places] for v in y)) for part, places in self.parts]
        )

    def _in_order(self, values: list[Tensor]) -> Tensor:
        return torch.cat(values, 1)[:, self.order]

    def parameters(self) -> dict[str, Tensor]:
        each = [part.parameters() for part, _ in self.parts]
        return {name: self._in_order([found[name] for found in each]) for name in each[0]}

    def log_prob(self, y: Tensor) -> Tensor:
        return self._join("log_prob", y)

    def cdf(self, y: Tensor) -> Tensor:
        return self._join("cdf", y)

    def sample(self) -> Tensor:
        return self._join("sample")

    def mean(self) -> Tensor:
        return self._join("mean")

    def aleatoric_var(self) -> Tensor:
        return self._join("aleatoric_var")

    def epistemic_var(self) -> Tensor:
        return self._join("epistemic_var")

    def probs(self) -> Tensor:
        return self._join("probs")

    def aleatoric_entropy(self) -> Tensor:
        return self._join("aleatoric_entropy")
