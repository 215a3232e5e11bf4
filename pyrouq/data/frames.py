"""The many containers of data, seen as either a table or an array."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from pyrouq.errors import InputError


def is_table(value: Any) -> bool:
    """Whether `value` has labelled columns: pandas, xarray, Arrow, Polars or a record array."""
    if isinstance(value, np.ndarray):
        return value.dtype.names is not None
    if _is_xarray(value):
        return getattr(value, "ndim", 1) in (1, 2)
    return isinstance(value, pd.DataFrame | pd.Series) or hasattr(value, "to_pandas")


def as_frame(value: Any, what: str) -> pd.DataFrame:
    """Rows and columns. Columns that had no names are numbered from 0."""
    if isinstance(value, pd.DataFrame):
        return value
    if _is_xarray(value) and is_table(value):
        return _from_xarray(value, what)
    if hasattr(value, "to_pandas") and is_table(value):
        return pd.DataFrame(value.to_pandas())
    if isinstance(value, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
        return pd.Series(value).to_frame()
    if isinstance(value, Mapping):
        return _from_columns(value, what)
    array = np.atleast_1d(as_array(value, what))
    if array.ndim > 2:
        raise InputError(f"{what} has shape {array.shape}, but needs (row,) or (row, column).")
    return pd.DataFrame(array).infer_objects()


def as_array(value: Any, what: str) -> np.ndarray:
    """A NumPy array, which may share memory with `value`."""
    if value is None or isinstance(value, str):
        raise InputError(f"{what} is {value!r}, but needs to be an array or a table of values.")
    if hasattr(value, "detach"):
        tensor = value.detach().cpu().to_dense()
        narrow = tensor.is_floating_point() and tensor.element_size() < 4
        return (tensor.float() if narrow else tensor).numpy()
    if hasattr(value, "toarray"):
        return value.toarray()
    if np.ma.is_masked(value):
        return np.ma.filled(value.astype(np.float64), np.nan)
    try:
        try:
            array = np.asarray(value)
        except (RuntimeError, TypeError):
            array = np.asarray(_without_tensors(value, what))
    except ValueError:
        raise InputError(f"{what} has rows of different lengths: make them equal.") from None
    if array.ndim == 0 and array.dtype == object:
        raise InputError(f"{what} is a {type(value).__name__}, but needs to be an array or table.")
    if array.dtype.kind == "U" and isinstance(value, list | tuple):
        # NumPy would turn the numbers of a mixed list, and NaN, into text.
        return np.asarray(value, dtype=object)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def numeric_array(value: Any, what: str) -> np.ndarray:
    """Finite floats, integers or bools. Anything else is refused, with its place."""
    index = value.index if isinstance(value, pd.DataFrame | pd.Series) else None
    columns = value.columns if isinstance(value, pd.DataFrame) else None
    array = as_array(value, what)

    def refuse(where: Any, problem: str) -> InputError:
        shown = array[tuple(where)]
        return InputError(f"{what} is {show(shown)}{_place(where, index, columns)}: {problem}.")

    if array.dtype.kind not in "biuf" and array.size:
        real = np.vectorize(_is_real, otypes=[bool])(array) & (array.dtype.kind == "O")
        if not real.all():
            where = np.argwhere(~real)[0]
            if pd.isna(array[tuple(where)]) is True:
                raise refuse(where, "drop or fill that row")
            raise refuse(where, "it needs real numbers, so correct or encode that")
        whole = all(isinstance(v, Integral) for v in array.flat)
        array = array.astype(np.int64 if whole else np.float64)
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise refuse(np.argwhere(~np.isfinite(array))[0], "drop or fill that row")
    return array


def column_names(frame: pd.DataFrame, stem: str) -> tuple[str, ...]:
    """Names as text. Numbered columns are ``x0, x1, ...``, and a lone one is ``x``."""
    if frame.shape[1] == 1 and not has_names(frame):
        return (stem,)
    return tuple(f"{stem}{c}" if isinstance(c, Integral) else str(c) for c in frame.columns)


def has_names(frame: pd.DataFrame) -> bool:
    """False for the column numbers that pandas gives by default."""
    return list(frame.columns) != list(range(frame.shape[1]))


def match_columns(wanted: Iterable[str], present: Iterable[str], what: str) -> list[int]:
    """The position of each wanted name. Failing an exact match, case and spaces are ignored."""
    wanted, present = list(wanted), list(present)
    exact: dict[str, list[int]] = {}
    loose: dict[str, list[int]] = {}
    for position, name in enumerate(present):
        exact.setdefault(name, []).append(position)
        if name not in wanted:
            loose.setdefault(fold_name(name), []).append(position)
    found = [exact.get(name) or loose.get(fold_name(name), []) for name in wanted]
    if absent := [name for name, at in zip(wanted, found, strict=True) if not at]:
        raise InputError(
            f"{what} has no column {listing(absent)}. Its columns are {listing(present, 30)}."
        )
    if twice := [name for name, at in zip(wanted, found, strict=True) if len(at) > 1]:
        raise InputError(f"{what} has more than one column named {twice[0]!r}: rename or drop one.")
    return [at[0] for at in found]


def empty_cells(column: pd.Series) -> np.ndarray:
    """Which cells are NA, or hold nothing but spaces."""
    empty = column.isna().to_numpy()
    if column.dtype.kind == "O":
        distinct = column[~empty].astype(str).unique()
        if blanks := [text for text in distinct if not text.strip()]:
            return empty | column.isin(blanks).to_numpy()
    return empty


def fold(text: Any) -> str:
    """Text without its letter case and stray spaces."""
    return " ".join(str(text).split()).casefold()


def fold_name(name: str) -> str:
    """As `fold`, and an underscore counts as a space."""
    return fold(name.replace("_", " "))


def show(value: Any) -> str:
    """A value or a row label as a message should print it."""
    if isinstance(value, tuple):
        return f"({', '.join(map(show, value))})"
    return repr(str(value)) if isinstance(value, str) else str(value)


def row_at(index: pd.Index, position: int) -> str:
    """Such as "row 7"; or "line 9", for a table that was read from a file."""
    return f"{'line' if index.name == 'line' else 'row'} {show(index[position])}"


def listing(values: Iterable[Any], most: int = 8) -> str:
    """The first few values, and how many more there are."""
    values = list(values)
    more = f" and {len(values) - most:,} more" if len(values) > most else ""
    return ", ".join(map(show, values[:most])) + more


def counted(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'' if n == 1 else 's'}"


def _without_tensors(values: Any, what: str) -> Any:
    """Nested lists with their tensors as arrays, since NumPy refuses one that requires grad."""
    if hasattr(values, "detach"):
        return as_array(values, what)
    nested = isinstance(values, list | tuple)
    return [_without_tensors(value, what) for value in values] if nested else values


def _is_real(value: Any) -> bool:
    return hasattr(value, "__float__") and not isinstance(value, str | complex)


def _is_xarray(value: Any) -> bool:
    return type(value).__module__.startswith("xarray") and hasattr(value, "coords")


def _place(where: Any, index: pd.Index | None, columns: pd.Index | None) -> str:
    if not len(where):
        return ""
    row = f" in row {where[0]}" if index is None else f" in {row_at(index, where[0])}"
    if len(where) == 2:
        return f"{row}, column {where[1] if columns is None else show(columns[where[1]])}"
    return row + f", at {show(tuple(where[1:]))}" * (len(where) > 2)


def _from_xarray(value: Any, what: str) -> pd.DataFrame:
    if not hasattr(value, "data_vars"):
        return pd.DataFrame(value.to_pandas())
    dims = {variable.dims for variable in value.data_vars.values()}
    if len(dims) != 1 or len(next(iter(dims))) != 1:
        raise InputError(
            f"{what} is a Dataset whose variables do not all lie along one dimension. Pass "
            f"{what}.to_dataframe(), or stack its dimensions into one."
        )
    return pd.DataFrame({name: array.to_pandas() for name, array in value.data_vars.items()})


def _from_columns(columns: Mapping[Any, Any], what: str) -> pd.DataFrame:
    frames = {}
    for name, values in columns.items():
        frame = as_frame([values] if isinstance(values, str) else values, f"{what}[{name!r}]")
        if frame.shape[1] != 1:
            raise InputError(f"{what}[{name!r}] has {frame.shape[1]} columns, but needs one.")
        frames[name] = frame.iloc[:, 0]
    if len({len(column) for column in frames.values()}) > 1:
        lengths = ", ".join(f"{name!r} has {len(column)}" for name, column in frames.items())
        raise InputError(f"The columns of {what} need the same number of rows, but {lengths}.")
    return pd.DataFrame({name: column.reset_index(drop=True) for name, column in frames.items()})
