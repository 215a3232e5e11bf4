"""Inputs of several parts, as dicts and tuples are, and their conversion to unscaled tensors."""

from collections.abc import Callable, Mapping
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyrouq.data.frames import as_array, as_frame, is_table, numeric_array
from pyrouq.errors import InputError


def plain_tensors(value: Any, dtype: torch.dtype, what: str = "x", lenient: bool = False) -> Any:
    """Arrays, Series and lists as tensors, with nothing scaled, filled or left out.

    Floats are cast to `dtype`, integers become int64 and bools stay. A dict or tuple stays one,
    and so does a list of arrays. Python scalars and None pass through, as does text inside a
    dict or tuple. A numeric DataFrame becomes one matrix. If `lenient`, NaN is kept, and so is a
    part that is no data at all, such as a module.
    """

    def convert(leaf: Any, where: str) -> Any:
        if leaf is None or (isinstance(leaf, str) and where != what):
            return leaf
        if lenient and where != what and not _is_data(leaf):
            return leaf
        if isinstance(leaf, int | float | np.number | np.bool_):
            return numeric_array(leaf, where).item()
        if isinstance(leaf, Tensor) and leaf.layout != torch.strided:
            numeric_array(leaf.to_sparse_coo().coalesce().values(), where)
            return leaf.detach().to(dtype) if leaf.is_floating_point() else leaf
        leaf, gaps = _labelled(leaf, where), None
        if lenient:
            leaf, gaps = _without_gaps(leaf, where)
        array = numeric_array(leaf, where)
        # One part of a structure may be empty, such as the censored rows of a survival model.
        if array.ndim and not len(array) and where == what:
            raise InputError(f"{where} has no rows.")
        sizes.append(array.size)
        tensor = to_tensor(array, dtype, where)
        return tensor if gaps is None else tensor.to(dtype).masked_fill(gaps, torch.nan)

    sizes: list[int] = []
    converted = map_parts(convert, value, what)
    if sizes and not any(sizes) and has_parts(value):
        raise InputError(f"{what} has no rows.")
    return converted


def has_parts(value: Any) -> bool:
    """Whether `value` holds several inputs, and is not itself one array."""
    if isinstance(value, list):
        return any(getattr(part, "ndim", 0) or isinstance(part, Mapping) for part in value[:1])
    return isinstance(value, Mapping | tuple) and not is_table(value)


def map_parts(function: Callable[[Any, str], Any], value: Any, what: str) -> Any:
    """Apply `function` to each input and its name, and keep the dicts and tuples around them."""
    if not has_parts(value):
        return function(value, what)
    if isinstance(value, Mapping):
        return {key: map_parts(function, part, f"{what}[{key!r}]") for key, part in value.items()}
    parts = [map_parts(function, part, f"{what}[{i}]") for i, part in enumerate(value)]
    return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)


def parts_of(value: Any, what: str) -> dict[str, Any]:
    """Each input in `value` by its name, such as ``x['edges']``."""
    found: dict[str, Any] = {}
    map_parts(lambda part, where: found.setdefault(where, part), value, what)
    return found


def _is_data(value: Any) -> bool:
    arrays = hasattr(value, "__array__") or hasattr(value, "toarray") or is_table(value)
    return arrays or isinstance(value, Number | list | range)


def _without_gaps(value: Any, what: str) -> tuple[Any, Tensor | None]:
    """With 0 in each empty cell, and where those are."""
    array = as_array(value, what)
    if array.dtype.kind not in "fO" or not (gaps := np.asarray(pd.isna(array))).any():
        return value, None
    filled = np.where(gaps, 0.0, array)
    if isinstance(value, pd.DataFrame):
        return pd.DataFrame(filled, value.index, value.columns), torch.tensor(gaps)
    labelled = pd.Series(filled, value.index) if isinstance(value, pd.Series) else filled
    return labelled, torch.tensor(gaps)


def _labelled(value: Any, what: str) -> Any:
    """A table as pandas, whose labels messages can quote."""
    if not is_table(value) or isinstance(value, pd.DataFrame | pd.Series):
        return value
    frame = as_frame(value, what)
    return frame.iloc[:, 0] if getattr(value, "ndim", 2) == 1 and frame.shape[1] == 1 else frame


def to_tensor(array: np.ndarray, dtype: torch.dtype, what: str) -> Tensor:
    """A copy: floats as `dtype`, integers as int64, bools as they are."""
    if array.dtype.kind != "f":
        return torch.from_numpy(array.astype(bool if array.dtype == bool else np.int64, order="C"))
    wide = np.float32 if array.dtype == np.float32 else np.float64
    tensor = torch.from_numpy(array.astype(wide, order="C")).to(dtype)
    if not tensor.isfinite().all():
        row = int((~torch.atleast_1d(tensor).isfinite()).nonzero()[0, 0])
        raise InputError(f"{what} is too large for {dtype} in row {row}: check or rescale it.")
    return tensor
