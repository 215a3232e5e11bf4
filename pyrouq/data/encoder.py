"""Predictors, and any known noise on them, as tensors on the model's scale."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyrouq.core.storable import Storable
from pyrouq.data.columns import Column
from pyrouq.data.frames import (
    as_array,
    as_frame,
    column_names,
    counted,
    has_names,
    is_table,
    listing,
    match_columns,
    numeric_array,
)
from pyrouq.data.limits import require_room_for_table
from pyrouq.data.scaling import mention_wild, moments, wild_cells
from pyrouq.data.tensors import has_parts, map_parts, parts_of, plain_tensors, to_tensor
from pyrouq.errors import InputError, UnsupportedError

MOST_INDICATORS = 32  # Past this many levels, a look-up is faster than a product with 0s and 1s.
_LEFT_OUT = "It is fitted as it is, but has no say in the column's scale."


@dataclass(frozen=True, eq=False)
class Encoder(Storable, stored_as="data.Encoder"):
    """Turns predictors into what a packaged model takes, the same way at fitting and prediction.

    Attributes
    ----------
    names, sources
        For each feature of a ``(row, feature)`` result, its name and the column that it came from.
    loc, scale
        The result is (features − loc) / scale.
    form
        A "table" is read by its `columns`. A "matrix" is a bare array, flattened to floats. An
        "array" keeps its shape and its integers. "parts" are a dict or tuple of inputs.
    given
        The names of all of a training table's columns, with those that were left out.
    shape
        Of one training row of a matrix or an array.
    parts
        An encoder for each input of a dict or tuple, by a name such as ``x['edges']``.
    coded
        The categories that have one place in the result, and not one for each level. It holds the
        level's code, or the number of levels for an empty or unseen one. `expand` gives the
        features that the codes stand for.
    """

    names: tuple[str, ...] = ()
    loc: np.ndarray = field(default_factory=lambda: np.zeros(()))
    scale: np.ndarray = field(default_factory=lambda: np.ones(()))
    sources: tuple[str, ...] = ()
    form: Literal["table", "matrix", "array", "parts"] = "array"
    columns: tuple[Column, ...] = ()
    given: tuple[str, ...] = ()
    shape: tuple[int, ...] = ()
    parts: dict[str, "Encoder"] = field(default_factory=dict)
    coded: tuple[str, ...] = ()

    @classmethod
    def learn(
        cls,
        x: Any,
        *,
        standardize: bool = True,
        tabular: bool = True,
        weights: np.ndarray | None = None,
    ) -> "Encoder":
        """Learn from training rows. With `tabular`, the result is one ``(row, feature)`` matrix.

        A row counts `weights` times in the centres and scales, and a wild cell not at all.
        """
        if is_table(x) or (tabular and isinstance(x, Mapping)):
            return _of_table(as_frame(x, "x"), standardize, weights)
        if not tabular:
            if has_parts(x):
                return _of_parts(x, standardize)
            return _of_array(x, standardize, "x", weights)
        array = as_array(x, "x")
        if array.dtype.kind not in "biufc":
            return _of_table(as_frame(array, "x"), standardize, weights)
        return _of_matrix(_with_rows(numeric_array(array, "x"), "x"), standardize, weights)

    def __call__(self, x: Any, dtype: torch.dtype, what: str = "x") -> Any:
        if self.form == "parts":
            if (found := parts_of(x, what)).keys() != self.parts.keys():
                raise InputError(
                    f"{what} holds {', '.join(found)}, but in training it held "
                    f"{', '.join(self.parts)}."
                )
            return map_parts(lambda part, name: self.parts[name](part, dtype, name), x, what)
        if self.form == "array" and not self._scales:
            return self._as_is(x, dtype, what)
        if self.form != "table":
            return to_tensor((self._array(x, what) - self.loc) / self.scale, dtype, what)
        cells = self._cells(x, what)
        require_room_for_table(len(cells[0]), self.width)
        pairs = zip(self.columns, cells, strict=True)
        return torch.cat([to_tensor(self._column(*pair), dtype, what) for pair in pairs], 1)

    def with_codes(self) -> "Encoder":
        """The same, with a code in place of the features of each category of many levels."""
        wide = (c.name for c in self.columns if len(c.levels) > MOST_INDICATORS)
        return replace(self, coded=tuple(wide))

    @property
    def width(self) -> int:
        """The second axis of an encoded table."""
        return len(self.names) - sum(len(c.levels) - 1 for c in self.columns if self._codes(c))

    def places(self) -> dict[str, slice]:
        """Where each column is in an encoded table."""
        places, end = {}, 0
        for column in self.columns:
            start, end = end, end + (1 if self._codes(column) else len(column.fill))
            end += column.indicator
            places[column.name] = slice(start, end)
        return places

    def expand(self, x: Tensor) -> Tensor:
        """An encoded table as ``(row, feature)``, with 0/1 features in place of the codes."""
        if not self.coded:
            return x
        parts = []
        for column, place in zip(self.columns, self.places().values(), strict=True):
            own, n = x[:, place], len(column.levels)
            if self._codes(column):
                code = own[:, :1].round().clamp(0, n)
                fill, loc = (
                    x.new_tensor(v[:n]) for v in (column.fill, self.loc[self.span(column)])
                )
                parts.append((code == torch.arange(n)).to(x.dtype) + (code == n) * fill - loc)
            parts.append(own[:, int(self._codes(column)) :])
        return torch.cat(parts, 1)

    def span(self, column: Column) -> slice:
        """Where a column's features are among all."""
        first = self.sources.index(column.name)
        return slice(first, first + len(column.fill) + column.indicator)

    def decode(self, features: Tensor) -> pd.DataFrame:
        """Encoded ``(row, feature)`` values as a table in the user's units and labels."""
        values = as_array(features, "features").astype(np.float64)
        if self.form != "table":
            return pd.DataFrame(values * self.scale + self.loc, columns=list(self.names))
        pairs = zip(self.columns, self.places().values(), strict=True)
        return pd.DataFrame({c.name: self._decoded(c, values[:, place]) for c, place in pairs})

    def _codes(self, column: Column) -> bool:
        return column.name in self.coded

    def _column(self, column: Column, cells: pd.Series) -> np.ndarray:
        span = self.span(column)
        if self._codes(column):
            codes, empty = column.read(cells)
            marks = [empty - self.loc[span][-1]] * column.indicator
            return np.column_stack([codes % (len(column.levels) + 1.0), *marks])
        values = column.encode(cells)
        values -= self.loc[span]
        values /= self.scale[span]
        return values

    def _decoded(self, column: Column, values: np.ndarray) -> pd.Series:
        span = self.span(column)
        if not self._codes(column):
            return column.decode(values * self.scale[span] + self.loc[span])
        labels = [*column.levels, np.nan]
        codes = np.rint(values[:, 0]).clip(0, len(column.levels)).astype(int)
        return pd.Series([labels[code] for code in codes])

    @property
    def _scales(self) -> bool:
        return bool(np.any(self.loc != 0) or np.any(self.scale != 1))

    def _as_is(self, x: Any, dtype: torch.dtype, what: str) -> Any:
        if isinstance(x, str) or (0 in getattr(x, "shape", ()) and what != "x"):
            return x if isinstance(x, str) else to_tensor(as_array(x, what), dtype, what)
        return plain_tensors(as_array(x, what) if isinstance(x, list) else x, dtype, what)

    def _cells(self, x: Any, what: str) -> list[pd.Series]:
        """The cells of each of `columns`, found by name or else by position."""
        frame = _with_rows(as_frame(x, what), what)
        used = [column.name for column in self.columns]
        names = column_names(frame, "x")
        if not has_names(frame):
            names = next((tuple(n) for n in (self.given, used) if len(n) == len(names)), ())
            if not names:
                raise _wrong_width(what, frame.shape, len(self.given), self.given)
        cells = [frame.iloc[:, at] for at in match_columns(used, names, what)]
        if not is_table(x) and not isinstance(x, Mapping):
            numeric_array(frame.select_dtypes("number"), what)
        return cells

    def _array(self, x: Any, what: str) -> np.ndarray:
        if is_table(x) or isinstance(x, Mapping):
            frame = as_frame(x, what)
            names = column_names(frame, "x")
            if self.names and set(self.names) <= set(names):
                frame = frame.iloc[:, match_columns(self.names, names, what)]
            x = frame
        array = _with_rows(np.atleast_1d(numeric_array(x, what)), what).astype(np.float64)
        found = array.shape[1:]
        if self.form == "matrix" or len(self.shape) <= 1:
            flat = (int(np.prod(self.shape)),)
            if (found or (1,)) not in (self.shape, flat):
                raise _wrong_width(what, array.shape, flat[0], ())
            return array.reshape(len(array), *(flat if self.form == "matrix" else self.shape))
        if len(found) != len(self.shape) or (self.loc.ndim and found[0] != self.shape[0]):
            raise InputError(f"A row of {what} has shape {found}, but in training {self.shape}.")
        return array


# Learning an encoder from each form of x.


def _of_table(frame: pd.DataFrame, standardize: bool, weights: np.ndarray | None = None) -> Encoder:
    given = column_names(_with_rows(frame, "x"), "x")
    match_columns(given, given, "x")
    named = zip(given, (cells for _, cells in frame.items()), strict=True)
    learnt = [(Column.learn(name, cells, weights), cells) for name, cells in named]
    kept = [(column, cells) for column, cells in learnt if column is not None]
    if not kept:
        raise InputError(
            "x has no column to predict from"
            + f": {listing(given)} look like identifiers or free text, or are empty" * bool(given)
            + ". Add a predictor, or make one of them categorical."
        )
    names = tuple(name for column, _ in kept for name in column.features)
    loc, scale = np.zeros(len(names)), np.ones(len(names))
    start = 0
    for column, cells in kept if standardize else ():
        # 0/1 features are only centred: scaling would make a rare category a huge input.
        values, empty = column.read(cells)
        if column.kind == "category":
            loc[start : start + len(column.fill)] = column.fill
        else:
            # The cells that stand in for empty ones would hide a gap, or make one.
            filled = ~empty * (1.0 if weights is None else weights)
            wild = wild_cells(values, filled)
            mention_wild(values, wild, f"Column {column.name!r}", cells.index, _LEFT_OUT, filled)
            counts = ~wild * (1.0 if weights is None else weights)
            loc[start], scale[start] = moments(values, weights=counts)
        start += len(column.fill) + column.indicator
        if column.indicator:
            loc[start - 1] = np.average(empty, weights=weights)
    sources = tuple(column.name for column, _ in kept for _ in column.features)
    return Encoder(names, loc, scale, sources, "table", tuple(c for c, _ in kept), given)


def _of_matrix(array: np.ndarray, standardize: bool, weights: np.ndarray | None) -> Encoder:
    if not array.size:
        raise InputError(f"x has shape {array.shape}, with no column to predict from.")
    flat = array.reshape(len(array), -1)
    names = _numbered(flat.shape[1])
    loc, scale = np.zeros(len(names)), np.ones(len(names))
    if standardize:
        # Pixels share one scale, or a corner that is nearly always blank would dominate.
        loc[:], scale[:] = _moments_of(flat, 0 if array.ndim <= 2 else (0, 1), weights)
    return Encoder(names, loc, scale, names, "matrix", shape=array.shape[1:])


def _of_array(x: Any, standardize: bool, what: str, weights: np.ndarray | None = None) -> Encoder:
    if _is_setting(x) or _is_sparse(x):
        return Encoder()
    array = numeric_array(x, what)
    shape = array.shape[1:]
    names = _numbered(int(np.prod(shape))) if array.ndim <= 2 else ()
    if not standardize or array.dtype.kind != "f" or not array.size:
        return Encoder(names, sources=names, shape=shape)
    # An axis after the rows is known to hold features in a matrix, and channels in an image.
    channels = array.ndim == 2 or (array.ndim >= 4 and shape[0] <= 4)
    axes = tuple(a for a in range(array.ndim) if a != 1 or not channels)
    loc, scale = _moments_of(array, axes, weights, what)
    aligned = loc.shape + (1,) * (array.ndim - 2) * channels
    return Encoder(names, loc.reshape(aligned), scale.reshape(aligned), names, shape=shape)


def _moments_of(
    array: np.ndarray, axis: int | tuple[int, ...], weights: np.ndarray | None, what: str = "x"
) -> tuple[np.ndarray, np.ndarray]:
    """Robust for the columns of a matrix, whose wild cells are named."""
    weights = weights if weights is None or len(weights) == len(array) else None
    columns = array.reshape(len(array), -1).T if axis in (0, (0,)) else ()
    for name, values in zip(_numbered(len(columns)), columns, strict=True):
        label = f"Column {name!r} of {what}"
        wild = wild_cells(values.astype(float), weights)
        mention_wild(values, wild, label, pd.RangeIndex(len(array)), _LEFT_OUT, weights)
    return moments(array, axis, weights=weights, robust=True)


def _of_parts(x: Any, standardize: bool) -> Encoder:
    parts, rows = {}, None
    for name, part in parts_of(x, "x").items():
        if is_table(part):
            parts[name] = _of_table(as_frame(part, name), standardize)
            rows = rows or len(part)
        elif _is_setting(part) or _is_sparse(part):
            parts[name] = Encoder()
        else:
            array = numeric_array(part, name)
            rows = rows or len(array)
            # Edge weights, an adjacency matrix and a mask would lose their meaning if scaled.
            features = len(array) == rows and array.shape != (rows, rows)
            scaled = standardize and features and not np.isin(array, (0, 1)).all()
            parts[name] = _of_array(array, scaled, name)
    return Encoder(form="parts", parts=parts)


def _is_setting(x: Any) -> bool:
    return x is None or isinstance(x, int | float | str) or getattr(x, "ndim", 1) == 0


def _is_sparse(x: Any) -> bool:
    return isinstance(x, Tensor) and x.layout != torch.strided


def _numbered(n: int) -> tuple[str, ...]:
    return ("x",) if n == 1 else tuple(f"x{i}" for i in range(n))


def _with_rows(values: Any, what: str) -> Any:
    if not values.ndim or not len(values):
        raise InputError(f"{what} has no rows.")
    return values


def _wrong_width(
    what: str, shape: tuple[int, ...], width: int, names: tuple[str, ...]
) -> Exception:
    one_row = f" For a single row, pass shape (1, {width})." * (shape in ((width,), (width, 1)))
    return InputError(
        f"{what} has shape {shape}, but the model was fitted to {counted(width, 'column')}"
        f"{f' ({listing(names)})' * bool(names)}.{one_row}"
    )


# Known noise on the inputs, `x_sd`.


def encoded_sd(encoder: Encoder, x: Any, x_sd: Any) -> Tensor:
    """The sd of each entry of the encoded rows `x`."""
    if not isinstance(x, Tensor) or not x.is_floating_point():
        raise UnsupportedError("x_sd= needs x to be one table or one array of floats.")
    named = isinstance(x_sd, Mapping | pd.Series | pd.DataFrame) and encoder.form == "table"
    sd = _sd_by_name(encoder, x_sd, len(x)) if named else _sd_by_position(encoder, x_sd, x.shape)
    if (sd < 0).any():
        raise InputError(f"x_sd holds {sd.min()}, and an sd cannot be negative.")
    if encoder.form != "table":
        return torch.tensor(sd / encoder.scale, dtype=x.dtype)
    for name, place in _numeric_features(encoder).items():
        sd[:, place] /= encoder.scale[encoder.sources.index(name)]
    return torch.tensor(sd, dtype=x.dtype)


def _numeric_features(encoder: Encoder) -> dict[str, int]:
    """Where each of a table's numeric columns is in the encoded table."""
    places = encoder.places()
    return {c.name: places[c.name].start for c in encoder.columns if c.kind != "category"}


def _sd_by_name(encoder: Encoder, x_sd: Any, n_rows: int) -> np.ndarray:
    sd, measured = np.zeros((n_rows, encoder.width)), _numeric_features(encoder)
    for name, values in x_sd.items():
        if str(name) not in measured:
            raise InputError(
                f"x_sd names {name!r}, which is not among the numeric columns: "
                f"{listing(list(measured))}. Give it as {{column: sd}}."
            )
        sd[:, measured[str(name)]] = _broadcast(values, (n_rows,), f"x_sd[{name!r}]")
    return sd


def _sd_by_position(encoder: Encoder, x_sd: Any, shape: tuple[int, ...]) -> np.ndarray:
    if encoder.form != "table":
        one_column = np.ndim(x_sd) == 1 and shape[1:] == (1,)
        given = np.reshape(x_sd, (-1, 1)) if one_column else x_sd
        whole = shape if one_column or not encoder.shape else (shape[0], *encoder.shape)
        return _broadcast(given, whole, "x_sd").reshape(shape)
    measured = list(_numeric_features(encoder).values())
    given = np.reshape(x_sd, (-1, 1)) if np.ndim(x_sd) == 1 and len(measured) == 1 else x_sd
    sd = np.zeros(shape)
    sd[:, measured] = _broadcast(given, (shape[0], len(measured)), "x_sd")
    return sd


def _broadcast(values: Any, shape: tuple[int, ...], what: str) -> np.ndarray:
    array = numeric_array(values, what).astype(np.float64)
    try:
        return np.broadcast_to(array, shape)
    except ValueError:
        raise InputError(
            f"{what} has shape {array.shape}, which does not broadcast to the numeric inputs' "
            f"{tuple(shape)}. Give one sd, one for each column, or one for each cell."
        ) from None
