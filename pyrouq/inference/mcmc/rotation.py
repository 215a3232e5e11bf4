"""Axes for each weight matrix along which its gradient is about uncorrelated.

The curvature of a layer is close to a Kronecker product of E[G Gᵀ] and E[Gᵀ G], where G is its
gradient. In their eigenvectors' basis it is nearly diagonal, so a diagonal mass suits it (George
et al. 2018; Vyas et al. 2025). On precise data, the weights' own axes make for a narrow ravine.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

_LONGEST_SIDE = 64  # Along a longer side, the products would rival the cost of the gradient.
_MOST_MATRICES = 8


@dataclass(frozen=True)
class Rotation:
    """The layout of one chain's axes, as a flat vector of square matrices, and of their moments.

    Attributes
    ----------
    shapes
        Of the consecutive parts of z. Those of two dimensions are turned.
    """

    shapes: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, shapes: Mapping[str, tuple[int, ...]]) -> "Rotation":
        small = [len(s) == 2 and prod(s) <= _LONGEST_SIDE**2 * 4 for s in shapes.values()]
        if not 0 < sum(small) <= _MOST_MATRICES:
            return cls(((sum(map(prod, shapes.values())),),))
        pairs = zip(shapes.values(), small, strict=True)
        return cls(tuple(shape if turned else (prod(shape),) for shape, turned in pairs))

    def identity(self) -> Tensor:
        """The weights' own axes. One last entry keeps it from being empty."""
        eyes = [torch.eye(n).flatten() for shape in self.shapes for n in _turned(shape) if n]
        return torch.cat([*eyes, torch.zeros(1)])

    def into(self, axes: Tensor, vector: Tensor) -> Tensor:
        """Uᵀ X V for each matrix X of `vector`."""
        return self._sandwich(axes, vector, lambda side: side)

    def back(self, axes: Tensor, vector: Tensor) -> Tensor:
        """U X Vᵀ."""
        return self._sandwich(axes, vector, lambda side: side.T)

    def moments(self, gradient: Tensor) -> Tensor:
        """G Gᵀ and Gᵀ G, laid out as the axes are."""
        found = []
        for shape, matrix in zip(self.shapes, self._parts(gradient), strict=True):
            rows, columns = _turned(shape)
            found += [(matrix @ matrix.T).flatten()] if rows else []
            found += [(matrix.T @ matrix).flatten()] if columns else []
        return torch.cat([*found, gradient[:1] * 0])

    def realign(self, axes: Tensor, moments: Tensor) -> Tensor:
        """Turn the axes in place to diagonalise moments measured along them. Gives that turn."""
        turns = self.identity().to(axes)
        for axis, moment, turn in zip(*map(self._squares, (axes, moments, turns)), strict=True):
            if moment.isfinite().all():
                values, vectors = torch.linalg.eigh(moment.double())
                turn.copy_(vectors)
                axis.copy_(axis @ turn)
                moment.copy_(values.diag())
        return turns

    def _parts(self, vector: Tensor) -> list[Tensor]:
        parts = vector.split([prod(shape) for shape in self.shapes])
        return [part.view(shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def _squares(self, flat: Tensor) -> Iterator[Tensor]:
        sides = [n for shape in self.shapes for n in _turned(shape) if n]
        parts = flat.split([*(n * n for n in sides), 1])
        return (part.view(n, n) for part, n in zip(parts, sides, strict=False))

    def _sandwich(self, axes: Tensor, vector: Tensor, way: Callable[[Tensor], Tensor]) -> Tensor:
        squares, results = self._squares(axes), []
        for shape, part in zip(self.shapes, self._parts(vector), strict=True):
            rows, columns = _turned(shape)
            part = way(next(squares)).T @ part if rows else part
            results.append((part @ way(next(squares)) if columns else part).flatten())
        return torch.cat(results)


def _turned(shape: tuple[int, ...]) -> tuple[int, int]:
    """The lengths of a part's two sides, with 0 for one that keeps its axes."""
    rows, columns = (n * (1 < n <= _LONGEST_SIDE) for n in shape) if len(shape) == 2 else (0, 0)
    return rows, columns
