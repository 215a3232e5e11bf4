"""Reading a `DataLoader` in chunks of rows, still in the user's own form."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from pyrouq.data.frames import as_array, as_frame, is_table
from pyrouq.data.plain import has_parts, map_parts, parts_of
from pyrouq.errors import InputError
from pyrouq.runtime.isolation import isolated

_MOST_ROWS, _MOST_CELLS, _LEAST_ROWS = 20_000, 2**24, 64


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
                yield from (whole.take(slice(i, i + size)) for i in range(0, n, size))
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
