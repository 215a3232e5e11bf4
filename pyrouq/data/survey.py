"""One pass over rows that need not fit in memory: their number, a checksum and a sample."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pyrouq.data.limits import MAX_CATEGORIES
from pyrouq.data.loader import Rows

_LANDMARK = -1.0


@dataclass(frozen=True)
class Survey:
    """A uniform sample of the rows, which is those with the least random keys, in their order.

    It also has the landmarks: a row for each label and for each extreme of the target and of any
    integers. A model that is sized and checked on the sample then suits the other rows too.

    Attributes
    ----------
    keys, places
        For each sampled row, its key and its number in its own pass.
    """

    sample: Rows
    keys: np.ndarray
    places: np.ndarray
    n_rows: int
    checksum: int

    @classmethod
    def of(cls, chunks: Iterable[Rows], seed: Sequence[int]) -> "Survey | None":
        """None where there are no rows."""
        random, landmarks, survey = np.random.default_rng(seed), _Landmarks(), None
        for chunk in chunks:
            n, first = chunk.n_rows, survey.n_rows if survey else 0
            keys = random.random(n)
            keys[list(landmarks.among(chunk))] = _LANDMARK
            new = cls(chunk, keys, first + np.arange(n), n, _checksum(chunk))
            survey = cls.merged([survey, new] if survey else [new])
        return survey

    @classmethod
    def merged(cls, surveys: Sequence["Survey"]) -> "Survey":
        """The survey of all their rows together."""
        keys = np.concatenate([survey.keys for survey in surveys])
        room = surveys[0].sample.room + int((keys == _LANDMARK).sum())
        bound = np.partition(keys, room)[room] if len(keys) > room else np.inf
        return cls(
            Rows.joined([survey.sample.take(survey.keys < bound) for survey in surveys]),
            keys[keys < bound],
            np.concatenate([survey.places for survey in surveys])[keys < bound],
            sum(survey.n_rows for survey in surveys),
            sum(survey.checksum for survey in surveys) % 2**64,
        )

    def is_ordered(self, columns: np.ndarray) -> bool:
        """Whether any of the sample's ``(row, column)`` values drifts as the pass goes on."""
        drawn = self.keys != _LANDMARK
        values = columns[drawn][np.argsort(self.places[drawn])].astype(np.float64)
        means = np.array([tenth.mean(0) for tenth in np.array_split(values, 10)])
        # An analysis of variance. In a random order, F is over 8 once in 10¹¹ times.
        return bool((means.var(0, ddof=1) * len(values) / 10 > 8 * values.var(0) + 1e-12).any())


class _Landmarks:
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


def _checksum(rows: Rows) -> int:
    return sum(int(pd.util.hash_array(values.ravel()).sum()) for _, values in _columns(rows))
