"""A model's inputs as a table in the user's units and labels, and changed rows as a batch."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyrouq.core.cached import cached_property
from pyrouq.data.batch import Batch
from pyrouq.data.columns import codes_of
from pyrouq.data.frames import match_columns
from pyrouq.data.tensors import map_parts, parts_of
from pyrouq.errors import UnsupportedError
from pyrouq.protocols import BoundModel
from pyrouq.protocols.abilities import group_levels
from pyrouq.supervised import Supervised


@dataclass(frozen=True, eq=False)
class Inputs(ABC):
    """The inputs that have a value for each row. Labels are pandas categoricals."""

    bound: BoundModel

    @staticmethod
    def of(bound: BoundModel) -> "Inputs":
        is_table = isinstance(bound, Supervised) and bound.encoder.form == "table"
        return _Table(bound) if is_table else _Tensors(bound)

    @abstractmethod
    def read(self, batch: Batch) -> pd.DataFrame:
        """The rows of a batch. It has no columns where the inputs are none, or are images."""

    @abstractmethod
    def changed(self, rows: np.ndarray, values: Mapping[str, Any]) -> Batch:
        """These training rows as new ones, with each named column set to a value, or one a row."""

    @cached_property
    def table(self) -> pd.DataFrame:
        """The training rows."""
        return self.read(self.bound.batch)

    @property
    def predictors(self) -> list[str]:
        """The columns that are no grouping columns."""
        return [name for name in self.table if name not in group_levels(self.bound)]

    def name_of(self, column: Any) -> str:
        """The column that the user means, by name or by position."""
        names = list(self.table)
        if not names:
            raise UnsupportedError(
                "This model's inputs are no columns of values, one for each row, so none can be "
                "set. Predict rows of your own, and compare their pred.draws."
            )
        if isinstance(column, int | np.integer):
            numbered = f"x{column}" in names or not 0 <= column < len(names)
            column = f"x{column}" if numbered else names[column]
        return names[match_columns([str(column)], names, "x")[0]]


class _Table(Inputs):
    """Through a packaged model's encoder, both ways."""

    bound: Supervised

    def read(self, batch: Batch) -> pd.DataFrame:
        table = self.bound.encoder.decode(batch.x)
        for column in self.bound.encoder.columns:
            if column.kind == "category":
                table[column.name] = _labels(
                    codes_of(table[column.name], column.levels), column.levels
                )
        for name, levels in group_levels(self.bound).items():
            table[name] = _labels(batch.groups[name]["code"].numpy(), levels)
        return table

    def changed(self, rows: np.ndarray, values: Mapping[str, Any]) -> Batch:
        table = self.table.iloc[rows].reset_index(drop=True).assign(**values)
        given = {name: getattr(self.bound.batch, name) for name in ("offset", "trials")}
        return self.bound.encode(table, **{k: v[rows] for k, v in given.items() if v is not None})


class _Place(NamedTuple):
    """Where a column lies in a batch: user's units = loc + scale × the tensor's."""

    part: str
    position: int
    loc: float
    scale: float


class _Tensors(Inputs):
    """The vectors and matrices of a hand-written model's x, or of a net's."""

    @cached_property
    def _places(self) -> dict[str, _Place]:
        return dict(self._find_places())

    def _find_places(self) -> Iterator[tuple[str, _Place]]:
        bound, n = self.bound, len(self.bound.index)
        for part, values in parts_of(bound.batch.x, "x").items():
            dense = isinstance(values, Tensor) and values.layout == torch.strided
            if not dense or values.ndim not in (1, 2) or len(values) != n:
                continue
            width, stem = values[0].numel(), part.removeprefix("x['").removesuffix("']")
            names: Any = getattr(getattr(bound, "arguments", None), "columns", ())
            loc, scale = np.zeros(width), np.ones(width)
            if isinstance(bound, Supervised):
                encoder = bound.encoder.parts.get(part, bound.encoder)
                names = encoder.names if part == "x" or encoder.form == "table" else ()
                loc, scale = loc + encoder.loc, scale * encoder.scale
            elif part != "x":
                names = ()
            if len(names) != width:
                pattern = "x{1}" if part == "x" else "{0}[{1}]"
                names = [stem] if width == 1 else [pattern.format(stem, j) for j in range(width)]
            for j, name in enumerate(names):
                yield name, _Place(part, j, loc[j], scale[j])

    def read(self, batch: Batch) -> pd.DataFrame:
        parts, groups, columns = parts_of(batch.x, "x"), group_levels(self.bound), {}
        for name, (part, j, loc, scale) in self._places.items():
            values: Any = parts[part].reshape(len(parts[part]), -1)[:, j].numpy()
            if name in groups:
                values = _labels(np.where(values < len(groups[name]), values, -1), groups[name])
            elif values.dtype.kind == "f":
                values = loc + scale * values.astype(np.float64)
            columns[name] = values
        return pd.DataFrame(columns)

    def changed(self, rows: np.ndarray, values: Mapping[str, Any]) -> Batch:
        bound = self.bound
        batch = bound.batch.take(torch.tensor(rows))._replace(y=None, weights=None)
        batch = batch._replace(y_sd=None, censored=None)
        parts = parts_of(batch.x, "x")
        for name, value in values.items():
            part, j, loc, scale = self._places[name]
            given = pd.Series(value, pd.RangeIndex(len(rows)))
            levels = group_levels(bound).get(name)
            numbers = given.to_numpy(np.float64) if levels is None else codes_of(given, levels)
            new, old = torch.tensor((numbers - loc) / scale), parts[part]
            keeps_type = old.is_floating_point() or bool((new == new.to(old.dtype)).all())
            matrix = old.reshape(len(old), -1).to(
                old.dtype if keeps_type else bound.dtype, copy=True
            )
            matrix[:, j] = new
            parts[part] = matrix.reshape(old.shape)
        x = map_parts(lambda _, name: parts[name], batch.x, "x")
        extras = {k: v for k, v in batch.extras.items() if k not in ("y", "x_sd")}
        batch = batch._replace(x=x, extras=extras)
        return bound.prepared(batch) if isinstance(bound, Supervised) else batch


def _labels(codes: np.ndarray, levels: tuple[Any, ...]) -> pd.Categorical:
    return pd.Categorical.from_codes(codes, pd.Index(levels))


def tidy(column: pd.Series, like: pd.Series | None = None) -> pd.Series:
    """Numbers without the rounding error that standardising them, or `like`, in float32 left."""
    like = column if like is None else like
    if column.dtype.kind == "M":
        return column.dt.round("min" if like.max() - like.min() > pd.Timedelta(days=9) else "s")
    if column.dtype.kind != "f" or not like.std() > 0:
        return column
    return column.round(4 - int(np.floor(np.log10(like.std())))) + 0.0
