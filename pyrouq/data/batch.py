"""Rows of encoded data."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from pyrouq.core.torch_internals import map_tensors, tensors_in


class Batch(NamedTuple):
    """Rows as a model's program takes them: tensors, on the model's scale.

    Every tensor has rows as its first axis, except in `shared`, and in the `x` of a model whose
    rows are coupled.

    Attributes
    ----------
    x, shared
        The inputs that have an entry for each row, and those that have not, such as a graph.
    fresh_noise
        True where the method averages over calls, as SVI does, so that the program may draw random
        numbers.
    groups
        Each row's level of each grouping column.
    extras
        Whatever else a model or a method needs with these rows, under a name of its choice, such
        as cached features. A tensor follows its rows into minibatches and compiled code. Any other
        value holds for all the rows.
    censored
        0 where y is exact, 1 where the truth is above it, and −1 where the truth is below it.
    trials
        How many trials each row's successes are out of.
    """

    x: Any = None
    y: Tensor | None = None
    weights: Tensor | None = None
    y_sd: Tensor | None = None
    offset: Tensor | None = None
    shared: Any = None
    fresh_noise: bool = False
    groups: Any = None
    extras: Mapping[str, Any] = {}
    censored: Tensor | None = None
    trials: Tensor | None = None

    @property
    def n_rows(self) -> int:
        return next((len(t) for t in tensors_in((self.y, self.x, self.extras)) if t.ndim), 0)

    def take(self, rows: slice | Tensor) -> "Batch":
        """Some of the rows, with everything that belongs to them."""
        return map_tensors(lambda t: t[rows], self._replace(shared=None))._replace(
            shared=self.shared
        )

    def chunks(self, size: int | None) -> Iterator["Batch"]:
        """The rows in order, `size` at a time. None keeps coupled rows together, as one chunk."""
        return iter([self]) if size is None else map(self.take, row_chunks(self.n_rows, size))

    def counted(self) -> "Batch":
        """Without the rows of weight 0."""
        return self if self.weights is None else self.take(self.weights > 0)

    def with_extras(self, **values: Any) -> "Batch":
        return self._replace(extras={**self.extras, **values})


def row_chunks(n_rows: int, size: int) -> list[slice]:
    """Consecutive slices of `size` rows, the last of which may be shorter."""
    return [slice(start, min(start + size, n_rows)) for start in range(0, n_rows, size)]
