"""Minibatches, from rows in memory or from rows that need not fit in it.

A `Loader` reads the user's `DataLoader` in chunks of `Rows`. A `Survey` of the first pass counts
them and keeps a reservoir sample, to which the model is bound. A `Stream` then gives the methods
endless minibatches, reading the rows again on every pass.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from pyrouq.core.executors import Ranks
from pyrouq.core.isolation import isolated
from pyrouq.core.torch_internals import tree_map
from pyrouq.data.batch import Batch, row_chunks
from pyrouq.data.frames import as_array, as_frame, is_table
from pyrouq.data.limits import MAX_CATEGORIES
from pyrouq.data.tensors import has_parts, map_parts, parts_of
from pyrouq.errors import InputError

Minibatches = Iterator[tuple[Batch, Tensor]]
"""Rows, and the numbers ``(minibatch, row)`` of those that make up the next few minibatches."""

_MOST_ROWS, _MOST_CELLS, _LEAST_ROWS = 20_000, 2**24, 64
_ROWS_AT_ONCE, _SHUFFLES_AT_ONCE = 2**15, 32
_ALWAYS_KEPT = -1.0  # A key below any random one.


class Rows(NamedTuple):
    """Predictors and targets, whose every part is an array or a table with the same rows."""

    x: Any
    y: Any

    @classmethod
    def of(cls, x: Any, y: Any) -> "Rows":
        rows = cls(_tidy(x, "x"), _tidy(y, "y"))
        sizes = {name: part.shape[:1] for name, part in rows.parts.items()}
        if len(set(sizes.values())) != 1 or () in sizes.values():
            found = ", ".join(f"{name} {part.shape}" for name, part in rows.parts.items())
            raise InputError(
                f"Every input needs one entry for each row, but the shapes are {found or 'none'}. "
                "A DataLoader must give (x, y) in batches."
            )
        return rows

    @classmethod
    def joined(cls, pieces: Sequence["Rows"]) -> "Rows":
        if len(pieces) == 1:
            return pieces[0]
        parts = [piece.parts for piece in pieces]
        shapes = {tuple((k, v.shape[1:]) for k, v in one.items()) for one in parts}
        if len(shapes) > 1:
            first, second = map(dict, sorted(shapes)[:2])
            raise InputError(
                f"A row has the shapes {first} in one batch or shard, and {second} in another. "
                "Pad them all to one shape."
            )

        def join(first: Any, name: str) -> Any:
            concatenate = pd.concat if is_table(first) else np.concatenate
            return first if first is None else concatenate([one[name] for one in parts])

        return cls(map_parts(join, pieces[0].x, "x"), map_parts(join, pieces[0].y, "y"))

    @property
    def parts(self) -> dict[str, Any]:
        found = parts_of(self.x, "x") | parts_of(self.y, "y")
        return {name: part for name, part in found.items() if part is not None}

    @property
    def n_rows(self) -> int:
        return len(next(iter(self.parts.values())))

    @property
    def room(self) -> int:
        """How many such rows to hold at once."""
        cells = sum(int(np.prod(part.shape[1:])) for part in self.parts.values())
        return min(_MOST_ROWS, max(_LEAST_ROWS, _MOST_CELLS // max(cells, 1)))

    def take(self, rows: np.ndarray | slice) -> "Rows":
        def some(part: Any, _: str) -> Any:
            return part if part is None else part.iloc[rows] if is_table(part) else part[rows]

        return Rows(map_parts(some, self.x, "x"), map_parts(some, self.y, "y"))


class Loader:
    """Passes over the user's `DataLoader`, which sees nothing of the fit's dtype or random stream.

    Attributes
    ----------
    batch_size
        The rows in its first batch, once that has been read.
    """

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader, self.dtype, self.batch_size = loader, torch.get_default_dtype(), 0

    def chunks(self, seed: int) -> Iterator[Rows]:
        """One pass, with its batches joined or cut to about as many rows as there is room for."""
        if set_epoch := getattr(getattr(self.loader, "sampler", None), "set_epoch", None):
            set_epoch(seed % 2**31)  # Without it, a DistributedSampler never shuffles afresh.
        seeds, chunks = np.random.default_rng(seed), self._chunks()
        while True:
            with isolated(int(seeds.integers(2**62)), self.dtype):
                chunk = next(chunks, None)
            if chunk is None:
                return
            yield chunk

    @property
    def copies(self) -> int:
        """How many workers have a copy of the dataset to iterate, and may each give every row."""
        iterable = isinstance(getattr(self.loader, "dataset", None), IterableDataset)
        return getattr(self.loader, "num_workers", 1) if iterable else 1

    def with_one_worker(self) -> "Loader":
        same = "batch_size", "collate_fn", "drop_last", "worker_init_fn", "multiprocessing_context"
        given: Any = self.loader
        settings = {name: getattr(given, name) for name in same}
        single = copy.copy(self)
        single.loader = DataLoader(given.dataset, num_workers=1, **settings)
        return single

    def _chunks(self) -> Iterator[Rows]:
        held: list[Rows] = []
        n = room = 0
        for item in self.loader:
            rows = _rows_in(item)
            # A copy: a dataset may reuse its buffer, and a worker's tensor holds a file open.
            held.append(rows.take(np.arange(rows.n_rows)))
            n, room = n + rows.n_rows, room or rows.room
            self.batch_size = self.batch_size or n
            if n >= room:
                whole, size = Rows.joined(held), -(-n // (n // room))
                yield from map(whole.take, row_chunks(n, size))
                held, n = [], 0
        if n:
            yield Rows.joined(held)


def _rows_in(item: Any) -> Rows:
    if not isinstance(item, list | tuple):
        return Rows.of(item, None)
    if len(item) not in (1, 2):
        raise InputError(
            f"The DataLoader gives {len(item)} things at a time, and it must give (x, y). Put "
            "several inputs in one dict, as x."
        )
    return Rows.of(*(*item, None)[:2])


def _tidy(value: Any, what: str) -> Any:
    def plain(part: Any, name: str) -> Any:
        if part is None or isinstance(part, pd.Series):
            return part
        return as_frame(part, name) if is_table(part) else as_array(part, name)

    # A DataLoader collates text into a tuple, which is one column and no set of inputs.
    if isinstance(value, tuple | list) and value and isinstance(value[0], str):
        return np.array(value, dtype=object)
    if isinstance(value, dict):
        return {key: _tidy(part, f"{what}[{key!r}]") for key, part in value.items()}
    return map_parts(plain, value, what) if has_parts(value) else plain(value, what)


@dataclass(frozen=True)
class Survey:
    """A uniform sample of the rows, which is those with the least random keys, in their order.

    It also has a row for each label, and for each extreme of the target and of any integers. A
    model that is sized and checked on the sample then suits the other rows too.

    Attributes
    ----------
    keys, places
        For each sampled row, its key and its number in its own pass.
    checksum, cell_checksum
        Of the rows in any order, and of their cells in any order, which is what a checkpoint holds.
    """

    sample: Rows
    keys: np.ndarray
    places: np.ndarray
    n_rows: int
    checksum: int
    cell_checksum: int

    @classmethod
    def of(cls, chunks: Iterable[Rows], seed: Sequence[int]) -> "Survey | None":
        """None where there are no rows."""
        random, new_values, survey = np.random.default_rng(seed), _NewValues(), None
        for chunk in chunks:
            n, first = chunk.n_rows, survey.n_rows if survey else 0
            keys = random.random(n)
            keys[list(new_values.among(chunk))] = _ALWAYS_KEPT
            new = cls(chunk, keys, first + np.arange(n), n, *_checksums(chunk))
            survey = cls.merged([survey, new] if survey else [new])
        return survey

    @classmethod
    def merged(cls, surveys: Sequence["Survey"]) -> "Survey":
        """The survey of all their rows together."""
        keys = np.concatenate([survey.keys for survey in surveys])
        room = surveys[0].sample.room + int((keys == _ALWAYS_KEPT).sum())
        bound = np.partition(keys, room)[room] if len(keys) > room else np.inf
        return cls(
            Rows.joined([survey.sample.take(survey.keys < bound) for survey in surveys]),
            keys[keys < bound],
            np.concatenate([survey.places for survey in surveys])[keys < bound],
            sum(survey.n_rows for survey in surveys),
            sum(survey.checksum for survey in surveys) % 2**64,
            sum(survey.cell_checksum for survey in surveys) % 2**64,
        )

    def is_ordered(self, columns: np.ndarray) -> bool:
        """Whether any of the sample's ``(row, column)`` values drifts as the pass goes on."""
        drawn = self.keys != _ALWAYS_KEPT
        values = columns[drawn][np.argsort(self.places[drawn])].astype(np.float64)
        means = np.array([tenth.mean(0) for tenth in np.array_split(values, 10)])
        # An analysis of variance. In a random order, F is over 8 once in 10¹¹ times.
        return bool((means.var(0, ddof=1) * len(values) / 10 > 8 * values.var(0) + 1e-12).any())


class _NewValues:
    """Finds the rows that hold a label or an extreme that no earlier chunk had."""

    def __init__(self) -> None:
        self.labels: dict[str, set[Any] | None] = {}
        self.greatest: dict[tuple[str, int], float] = {}

    def among(self, chunk: Rows) -> Iterator[int]:
        for name, values in _columns(chunk):
            values = values.reshape(len(values), -1)
            if values.dtype.kind in "biuOU" and values.shape[1] == 1:
                yield from self._new_labels(name, values[:, 0])
            if values.dtype.kind in ("iuf" if name.startswith("y") else "iu"):
                yield from self._new_extremes(name, values)
            if values.dtype.kind == "f" and name.startswith("y"):  # One fraction spoils counts.
                yield from self._new_extremes(f"{name} is whole", values == values.round())

    def _new_labels(self, name: str, values: np.ndarray) -> list[int]:
        if (known := self.labels.setdefault(name, set())) is None:
            return []
        firsts = pd.Series(values).astype("string").fillna("").drop_duplicates()
        new = firsts[~firsts.isin(known)]
        many = len(known) + len(new) > MAX_CATEGORIES  # Then they are numbers, or identifiers.
        self.labels[name] = None if many else known | set(new)
        return [] if many else new.index.tolist()

    def _new_extremes(self, name: str, values: np.ndarray) -> Iterator[int]:
        for sign, ends in ((1, values.max(1)), (-1, values.min(1))):
            row = int((sign * ends.astype(np.float64)).argmax())
            if sign * float(ends[row]) > self.greatest.get((name, sign), -np.inf):
                self.greatest[name, sign] = sign * float(ends[row])
                yield row


def _columns(rows: Rows) -> Iterator[tuple[str, np.ndarray]]:
    for name, part in rows.parts.items():
        if isinstance(part, pd.DataFrame):
            yield from ((f"{name}.{key}", np.asarray(column)) for key, column in part.items())
        else:
            yield name, np.asarray(part)


def _checksums(rows: Rows) -> tuple[int, int]:
    """Sums of a hash of each row, which depends on where each value is in it, and of each cell."""
    of_rows, of_cells = np.zeros(rows.n_rows, np.uint64), 0
    for _, values in _columns(rows):
        cells = pd.util.hash_array(values.ravel()).reshape(rows.n_rows, -1)
        places = pd.util.hash_array(np.arange(1, cells.shape[1] + 1)) | np.uint64(1)
        of_rows = pd.util.hash_array(3 * of_rows + (cells * places).sum(1))
        of_cells += int(cells.sum())
    return int(of_rows.sum()), of_cells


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
    at_once = max(1, min(_SHUFFLES_AT_ONCE, _ROWS_AT_ONCE // n))
    while True:
        orders = [torch.randperm(n, generator=generator) for _ in range(at_once)]
        order = torch.stack(orders)[:, : n // size * size].reshape(-1, size)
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
