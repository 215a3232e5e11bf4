"""Rows of encoded data."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from pyrouq.core.torch_internals import map_tensors, tensors_in


class Batch(NamedTuple):
    """Rows as a model's program takes them: tensors, on the model's scale.

    Every tensor has rows as its first axis, except in `shared`, which holds the inputs that are
    not per row, and in the `x` of a model whose rows are coupled. `fresh_noise` is True
    where the method averages over calls, as SVI does, so that the program may draw random numbers.
    `groups` holds each row's level of each grouping column.
    """

    x: Any = None
    y: Tensor | None = None
    weights: Tensor | None = None
    y_sd: Tensor | None = None
    offset: Tensor | None = None
    shared: Any = None
    fresh_noise: bool = False
    groups: Any = None

    @property
    def n_rows(self) -> int:
        return next((len(t) for t in tensors_in((self.y, self.x)) if t.ndim), 0)

    def take(self, rows: slice | Tensor) -> "Batch":
        """Some of the rows, with everything that belongs to them."""
        return map_tensors(lambda t: t[rows], self._replace(shared=None))._replace(
            shared=self.shared
        )

    def chunks(self, size: int | None) -> Iterator["Batch"]:
        """The rows in order, `size` at a time. None keeps coupled rows together, as one chunk."""
        return iter([self]) if size is None else map(self.take, row_chunks(self.n_rows, size))


def row_chunks(n_rows: int, size: int) -> list[slice]:
    """Consecutive slices of `size` rows, the last of which may be shorter."""
    return [slice(start, min(start + size, n_rows)) for start in range(0, n_rows, size)]
