"""Endless minibatches, from rows in memory or from rows that are read again on every pass."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import count

import torch
from torch import Tensor

from pyrouq.data.batch import Batch
from pyrouq.runtime.ranks import Ranks
from pyrouq.runtime.torch_internals import tree_map

_ROWS_AT_ONCE = 2**15

Minibatches = Iterator[tuple[Batch, Tensor]]
"""Rows, and the numbers ``(minibatch, row)`` of those that make up the next few minibatches."""


@dataclass(frozen=True, eq=False)
class Stream:
    """Training rows that one process does not hold all at once.

    Attributes
    ----------
    source
        This rank's encoded rows, or a function from a seed to one pass over them, in chunks.
    shards
        How many rows each rank has.
    batch_size
        The rows that a rank takes in a step, unless the method says otherwise.
    checksum
        Of all the rows, whatever their order.
    """

    source: Batch | Callable[[int], Iterable[Batch]]
    shards: tuple[int, ...]
    batch_size: int
    checksum: int = 0
    ranks: Ranks = Ranks()  # noqa: RUF009 - it is frozen

    @property
    def n_rows(self) -> int:
        return sum(self.shards)

    @property
    def stands_for(self) -> int:
        """The rows that this rank's minibatch stands for, so that the mean over ranks is right.

        Every rank adds the whole prior, which their mean then holds once.
        """
        return self.shards[self.ranks.own] * self.ranks.count

    def minibatches(self, size: int, seed: int, taken: int) -> Minibatches:
        """Rows in memory go on exactly from `taken`. Others begin a new pass."""
        if isinstance(self.source, Batch):
            return shuffled(self.source, size, seed, taken)
        return _streamed(self.source, size, seed + taken)


def shuffled(batch: Batch, size: int, seed: int, taken: int = 0) -> Minibatches:
    """One shuffle of the rows after another, less the first `taken` minibatches."""
    generator, n = torch.Generator().manual_seed(seed), batch.n_rows
    while True:
        order = torch.randperm(n, generator=generator)[: n // size * size].view(-1, size)
        if taken < len(order):
            for rows in order[taken:].split(max(1, _ROWS_AT_ONCE // size)):
                yield batch, rows
        taken = max(0, taken - len(order))


def _streamed(read: Callable[[int], Iterable[Batch]], size: int, seed: int) -> Minibatches:
    """Each chunk is shuffled. Rows that do not fill a minibatch join the next chunk."""
    generator, left = torch.Generator().manual_seed(seed), None
    for number in count():
        for chunk in read(seed + number):
            if left is not None:
                chunk = tree_map(_join, left, chunk)
            order = torch.randperm(chunk.n_rows, generator=generator)
            used = chunk.n_rows // size * size
            left = chunk.take(order[used:])
            if used:
                yield chunk, order[:used].view(-1, size)


def _join(first: object, second: object) -> object:
    both = isinstance(first, Tensor) and isinstance(second, Tensor)
    return torch.cat([first, second]) if both else second  # type: ignore[list-item]
