"""Other libraries' values, each taken apart into simpler ones and put together again."""

import datetime
import inspect
from collections import namedtuple
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyro.distributions
import torch
from pyro.distributions.torch_distribution import ExpandedDistribution
from torch import Tensor, nn
from torch.distributions import Distribution

from pyrouq.data.batch import Batch
from pyrouq.data.dates import SEVERAL_ZONES, zone_name
from pyrouq.fitting.storage.migration import OldBatch


class Form(NamedTuple):
    """`split` gives the arguments of `join`, or None for a value that it cannot take apart."""

    takes: type | tuple[type, ...]
    split: Callable[[Any], list[Any] | None]
    join: Callable[..., Any]


def _named(module: Any, name: str, kind: Any) -> Any:
    """A file can name only the classes of one kind in one module."""
    found = getattr(module, name, None)
    if not (isinstance(found, type) and issubclass(found, kind)):
        raise ValueError(f"{name!r} is no {kind.__name__}")
    return found


def _dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(f"{name!r} is no dtype")
    return dtype


def _split_sparse(tensor: Tensor) -> list[Any] | None:
    if tensor.layout == torch.strided:
        return None
    coo = tensor.detach().cpu().to_sparse_coo().coalesce()
    return [coo.indices(), coo.values(), list(coo.shape), tensor.layout == torch.sparse_csr]


def _join_sparse(indices: Tensor, values: Tensor, shape: list[int], csr: bool) -> Tensor:
    coo = torch.sparse_coo_tensor(indices, values, shape, check_invariants=True).coalesce()
    return coo.to_sparse_csr() if csr else coo


def _split_index(index: pd.Index) -> list[Any]:
    """Labels of a type that has no form here are kept as their text."""
    if isinstance(index.dtype, np.dtype) and index.dtype != object:
        return [index.to_numpy(), None, index.name]
    labels = [label if _is_label(label) else str(label) for label in index.tolist()]
    known = str(index.dtype) in ("object", "category", "string", "boolean", "Int64", "Float64")
    return [labels, str(index.dtype) if known else None, index.name]


def _is_label(label: Any) -> bool:
    plain = (str, int, float, np.generic, datetime.date, pd.Timedelta, pd.Period, pd.Interval)
    if isinstance(label, tuple):
        return all(map(_is_label, label))
    return label is None or label is pd.NA or isinstance(label, plain)


def _split_zoned(index: pd.DatetimeIndex) -> list[Any] | None:
    return index.tz and [index.tz_convert(None), _zone(index.tz)]


def _zone(zone: Any) -> str:
    return "UTC" if (name := zone_name(zone)) == SEVERAL_ZONES else name


def _distribution_class(library: str, name: str) -> type:
    if name == "ExpandedDistribution":
        return ExpandedDistribution
    module = pyro.distributions if library == "pyro" else torch.distributions
    return _named(module, name, Distribution)


def _split_distribution(fn: Distribution) -> list[Any] | None:
    """A stock distribution whose constructor's arguments can be read back from it."""
    library, name = type(fn).__module__.split(".")[0], type(fn).__name__
    names = list(inspect.signature(type(fn).__init__).parameters)[1:]
    if names and names[0] in ("args", "kwargs"):
        return None
    aliases = {"base_distribution": "base_dist"}
    given = {n: getattr(fn, aliases.get(n, n), ...) for n in names if n != "validate_args"}
    for alternatives in (
        ("logits", "probs"),
        ("scale_tril", "covariance_matrix", "precision_matrix"),
    ):
        for other in [n for n in alternatives if n in given][1:]:
            del given[other]
    simple = (Tensor, int, float, torch.Size)
    if not all(
        isinstance(v, simple) or (isinstance(v, Distribution) and _split_distribution(v))
        for v in given.values()
    ):
        return None
    try:
        same = type(_distribution_class(library, name)(**given)) is type(fn)
    except (TypeError, ValueError):
        return None
    return [library, name, given] if same else None


def _activation_class(name: str) -> type:
    return _named(nn.modules.activation, name, nn.Module)


def _is_activation(kind: type) -> bool:
    return kind.__module__ == nn.modules.activation.__name__


def _split_activation(module: nn.Module) -> list[Any] | None:
    if not _is_activation(type(module)) or module.state_dict():
        return None
    settings = {name: getattr(module, name) for name in getattr(module, "__constants__", ())}
    return [type(module).__name__, settings]


def _text(value: Any) -> list[Any]:
    return [value.isoformat()]


# The names are part of the file format. A value takes the first form that accepts it.
FORMS: dict[str, Form] = {
    "rows": Form(Batch, lambda batch: [batch._asdict()], lambda fields: Batch(**fields)),
    "batch": Form((), list, lambda fields: OldBatch(**fields)),  # Read, and never written.
    "record": Form(
        tuple,
        lambda v: [v._fields, list(v)] if hasattr(v, "_fields") else None,
        lambda fields, values: namedtuple("Record", fields)(*values),
    ),
    "size": Form(torch.Size, list, lambda *sizes: torch.Size(sizes)),
    "tuple": Form(tuple, list, lambda *parts: parts),
    "set": Form((set, frozenset), list, lambda *parts: frozenset(parts)),
    "range": Form(range, lambda r: [r.start, r.stop, r.step], range),
    "scalar": Form(np.generic, lambda v: [np.asarray(v)], lambda array: array[()]),
    "objects": Form(
        np.ndarray,
        lambda array: [array.ravel().tolist(), array.shape],
        lambda values, shape: np.fromiter(values, object, len(values)).reshape(shape),
    ),
    "dtype": Form(torch.dtype, lambda dtype: [str(dtype).removeprefix("torch.")], _dtype),
    "sparse": Form(Tensor, _split_sparse, _join_sparse),
    "bfloat16": Form(Tensor, lambda tensor: [tensor.float()], Tensor.bfloat16),
    "range_index": Form(
        pd.RangeIndex,
        lambda index: [index.start, index.stop, index.step, index.name],
        lambda start, stop, step, name: pd.RangeIndex(start, stop, step, name=name),
    ),
    "multi_index": Form(
        pd.MultiIndex,
        lambda index: [list(index.levels), list(map(np.asarray, index.codes)), list(index.names)],
        lambda levels, codes, names: pd.MultiIndex(levels, codes, names=names),
    ),
    "zoned_index": Form(
        pd.DatetimeIndex, _split_zoned, lambda utc, zone: utc.tz_localize("UTC").tz_convert(zone)
    ),
    "index": Form(
        pd.Index,
        _split_index,
        lambda labels, dtype, name: pd.Index(labels, dtype, name=name, tupleize_cols=False),
    ),
    "series": Form(
        pd.Series,
        lambda series: [pd.Index(series), series.index],
        lambda values, index: pd.Series(values.array, index, name=values.name),
    ),
    "frame": Form(
        pd.DataFrame,
        lambda frame: [[column for _, column in frame.items()], frame.index, frame.columns],
        lambda columns, index, names: pd.DataFrame(
            {i: column.array for i, column in enumerate(columns)}, index
        ).set_axis(names, axis=1),
    ),
    "na": Form(type(pd.NA), lambda _: [], lambda: pd.NA),
    "time": Form(datetime.datetime, _text, pd.Timestamp),
    "date": Form(datetime.date, _text, datetime.date.fromisoformat),
    "duration": Form(pd.Timedelta, lambda span: [span.to_numpy()], pd.Timedelta),
    "period": Form(pd.Period, lambda period: [str(period), period.freqstr], pd.Period),
    "interval": Form(pd.Interval, lambda v: [v.left, v.right, v.closed], pd.Interval),
    "distribution": Form(
        Distribution,
        _split_distribution,
        lambda library, name, given: _distribution_class(library, name)(**given),
    ),
    "activation_class": Form(
        type, lambda kind: [kind.__name__] if _is_activation(kind) else None, _activation_class
    ),
    "activation": Form(
        nn.Module, _split_activation, lambda name, settings: _activation_class(name)(**settings)
    ),
}
