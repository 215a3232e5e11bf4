"""Named tensors as one flat vector."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Layout:
    """The order, shapes and dtypes of the tensors in a flat vector."""

    shapes: dict[str, tuple[int, ...]]
    dtypes: dict[str, torch.dtype]

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> "Layout":
        shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        return cls(shapes, {name: tensor.dtype for name, tensor in tensors.items()})

    @property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes.values()]

    @property
    def size(self) -> int:
        return sum(self.sizes)

    def split(self, flat: Tensor) -> dict[str, Tensor]:
        """``(..., size)`` to ``(..., *shape)`` for each name."""
        parts = zip(self.shapes.items(), flat.split(self.sizes, -1), strict=True)
        lead = flat.shape[:-1]
        return {n: part.reshape(lead + shape).to(self.dtypes[n]) for (n, shape), part in parts}

    def join(self, tensors: Mapping[str, Tensor], dtype: torch.dtype) -> Tensor:
        """One value for each name, to ``(size,)``."""
        parts = [tensors[name].reshape(-1).to(dtype) for name in self.shapes]
        return torch.cat(parts) if parts else torch.zeros(0, dtype=dtype)
