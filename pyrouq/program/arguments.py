"""A hand-written model's arguments, as a batch and back."""

from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import pandas as pd
import torch
from pyro import poutine
from torch import Tensor

from pyrouq.core import handlers
from pyrouq.core.isolation import isolated, validation
from pyrouq.core.settings import check_count
from pyrouq.core.storable import Storable
from pyrouq.data.batch import Batch
from pyrouq.data.frames import as_frame, column_names, has_names, is_table, match_columns
from pyrouq.data.rows import with_per_row
from pyrouq.data.tensors import map_parts, parts_of, plain_tensors
from pyrouq.errors import InputError
from pyrouq.program.loops import gathering
from pyrouq.program.signature import Signature, signature_of
from pyrouq.program.statements import restating
from pyrouq.program.table import Table
from pyrouq.protocols.sites import central_value


@dataclass(frozen=True)
class Arguments(Storable, stored_as="handwritten.Arguments"):
    """How the model is called, and which of its inputs have one entry for each row.

    Attributes
    ----------
    arity
        0 for ``model()``, 1 for ``model(x)`` and 2 for ``model(x, y)``.
    per_row
        Names such as ``x['age']``.
    columns
        The column names, where x was a DataFrame that the model takes as a matrix.
    tables
        For "x" or "y", where the model reads its columns by name: whether each holds numbers. A
        batch has such a table as a dict.
    floats, widths
        The inputs that were floats, and the shape of one row of those that were vectors or
        matrices. New rows are made to match.
    signature
        The function's own argument list, where it was fitted with ``args=`` or ``kwargs=``.
    restates
        Whether its statements are restated. Not in a file from before they were.
    loops
        The observed sites that are each gathered from a loop over the rows.
    counts
        The inputs that are the number of rows. A batch has each as so many rows with no columns.
    """

    arity: int
    per_row: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    tables: dict[str, dict[str, bool]] = field(default_factory=dict)
    floats: tuple[str, ...] = ()
    widths: dict[str, tuple[int, ...]] = field(default_factory=dict)
    signature: Signature | None = None
    restates: bool = False
    loops: tuple[str, ...] = ()
    counts: tuple[str, ...] = ()

    @classmethod
    def learn(
        cls, function: Callable[..., Any], x: Any, y: Any, signature: Signature | None = None
    ) -> "Arguments":
        """The rows are as many as y has; with no y, as many as most inputs have."""
        plain = cls(2 if y is not None else int(x is not None), signature=signature, restates=True)
        plain._require_call(function)
        plain = replace(plain, tables=plain._read_by_name(function, x, y))
        given = [plain._tensors(v, torch.float64, w) for w, v in (("x", x), ("y", y))]
        lengths = list(map(_lengths, given, "xy"))
        common = Counter((lengths[1] or lengths[0]).values()).most_common(1)
        n = common[0][0] if common else 0
        if ("x" in plain.tables or list(lengths[0]) == ["x"]) and n not in lengths[0].values():
            raise InputError(
                f"x has {len(x)} rows and y has {n}. Give both the same rows, or put "
                "inputs that are not per row in a dict."
            )
        per_row = tuple(name for found in lengths for name, size in found.items() if size == n)
        parts = {k: v for k, v in parts_of(given[0], "x").items() if isinstance(v, Tensor)}
        rows = {k: tuple(v.shape[1:]) for k, v in parts.items() if k in per_row and v.ndim <= 2}
        named = isinstance(x, pd.DataFrame) and has_names(x) and "x" not in plain.tables
        return replace(
            plain,
            per_row=per_row,
            columns=column_names(x, "x") if named else (),
            floats=tuple(name for name, part in parts.items() if part.is_floating_point()),
            widths={name: width for name, width in rows.items() if width != (n,)},
        )

    def batch(self, x: Any, y: Any, dtype: torch.dtype, **per_row: Any) -> Batch:
        if self.columns and isinstance(x, pd.DataFrame):
            x = x.iloc[:, match_columns(self.columns, column_names(x, "x"), "x")]
        x, y = self._tensors(x, dtype, "x"), self._tensors(y, dtype, "y")
        x = map_parts(lambda part, name: self._as_fitted(part, name, dtype), x, "x")
        found = _lengths(x, "x") | _lengths(y, "y")
        wanted = [name for name in self.per_row if name.startswith("x") or y is not None]
        if missing := [name for name in wanted if name not in found]:
            raise InputError(f"{missing[0]} is missing: give the inputs that the fit was given.")
        if len({found[name] for name in wanted}) > 1:
            sizes = ", ".join(f"{name} has {found[name]}" for name in wanted)
            raise InputError(f"These need one entry for each row, but {sizes}.")

        def only(rows: bool, value: Any, what: str) -> Any:
            return map_parts(lambda v, at: v if (at in self.per_row) == rows else None, value, what)

        lone = "y" in self.per_row
        shared = only(False, x, "x"), None if lone else only(False, y, "y")
        batch = Batch(only(True, x, "x"), y if lone else None, shared=shared)
        if y is not None and not lone:  # `batch.y` is always one tensor.
            batch = batch.with_extras(y=only(True, y, "y"))
        return with_per_row(batch, dtype, **per_row)

    def unpack(self, batch: Batch) -> tuple[Any, ...]:
        """x and y, or as many of them as the model takes."""
        x, y = map(_merged, (batch.x, batch.extras.get("y")), batch.shared)
        if self.counts:
            x = map_parts(lambda part, name: len(part) if name in self.counts else part, x, "x")
        return (x, y if batch.y is None else batch.y)[: self.arity]

    def call(self, function: Callable[..., Any], *given: Any) -> Any:
        """The user's function on x and y, as `unpack` gives them."""
        args, kwargs = self._as_written(*given)
        loops = gathering(self.loops) if self.loops else nullcontext()
        with restating() if self.restates else nullcontext(), loops:
            return function(*args, **kwargs)

    def for_guide(self, function: Callable[..., Any], batch: Batch) -> tuple[Any, ...]:
        """The function's arguments by position, which its guide takes too."""
        args, kwargs = self._as_written(*self.unpack(batch))
        if not kwargs:
            return tuple(args)
        bound = signature_of(function).bind(*args, **kwargs)
        bound.apply_defaults()
        return bound.args

    def from_guide(self, args: tuple[Any, ...], batch: Batch) -> tuple[Any, ...]:
        """Those arguments as x and y. The batch supplies any that can only be given by name."""
        if self.signature is None:
            return args
        by_name = self._as_written(*self.unpack(batch))[1]
        positional = self.signature.positional[: len(args)]
        return self.signature.split(args, {k: v for k, v in by_name.items() if k not in positional})

    def _as_written(self, *given: Any) -> tuple[list[Any], dict[str, Any]]:
        if self.signature is not None:
            return self.signature.spread(*given)
        return [
            Table(v, tuple(self.tables[what])) if what in self.tables and type(v) is dict else v
            for v, what in zip(given, "xy", strict=False)
        ], {}

    def _require_call(self, function: Callable[..., Any]) -> None:
        if self.signature is not None:
            return
        call = ["model()", "model(x)", "model(x, y)"][self.arity]
        try:
            signature_of(function).bind(*[None] * self.arity)
        except TypeError as error:
            raise InputError(
                f"With these data the model is called as {call}, which fails: {error}. Write it as "
                "model(x, y=None), or give its own arguments as args= and kwargs=."
            ) from None
        except ValueError:
            pass  # It has no signature to check.

    def _read_by_name(
        self, function: Callable[..., Any], x: Any, y: Any
    ) -> dict[str, dict[str, bool]]:
        """The tables of which one run asks for a column by its name."""
        given = {"x": x, "y": y}
        frames = {
            k: as_frame(v, k)
            for k, v in given.items()
            if is_table(v) and getattr(v, "ndim", 2) == 2
        }
        tables = {
            what: dict(zip(column_names(frame, what), map(_is_numeric, frame.items()), strict=True))
            for what, frame in frames.items()
            if has_names(frame)
        }
        read: set[str] = set()
        by_name = replace(self, tables=tables)

        def attempt(dtype: torch.dtype) -> None:
            parts = {what: by_name._tensors(given[what], dtype, what) for what in "xy"}
            for what, names in tables.items():
                parts[what] = Table(parts[what], tuple(names), partial(read.add, what))
            with poutine.block(), isolated(0, dtype), handlers.Choose(central_value), restating():
                function(*list(parts.values())[: self.arity])

        for dtype in (torch.float64, torch.float32) if tables else ():
            # The model may fail in any way here, and binding it will say how.
            with suppress(Exception), validation(False), torch.no_grad():
                attempt(dtype)
                break
        return {what: names for what, names in tables.items() if what in read}

    def _tensors(self, value: Any, dtype: torch.dtype, what: str) -> Any:
        if what in self.tables and value is not None:
            frame, names = as_frame(value, what), self.tables[what]
            if not has_names(frame) and frame.shape[1] == len(names):
                frame = frame.set_axis(list(names), axis=1)
            wanted = [name for name, numeric in names.items() if numeric]
            places = match_columns(wanted, column_names(frame, what), what)
            value = {name: frame.iloc[:, at] for name, at in zip(wanted, places, strict=True)}
        return plain_tensors(value, dtype, what, lenient=True)

    def _as_fitted(self, part: Any, name: str, dtype: torch.dtype) -> Any:
        if name in self.counts and part is not None:
            return torch.zeros(check_count(part, name), 0, dtype=dtype)
        if not isinstance(part, Tensor):
            return part
        part, width = part.to(dtype) if name in self.floats else part, self.widths.get(name)
        if width is None or not part.ndim or tuple(part.shape[1:]) == width:
            return part
        if {width, tuple(part.shape[1:])} == {(), (1,)}:
            return part.reshape(-1, *width)
        raise InputError(
            f"{name} has shape {tuple(part.shape)}, and the model was fitted to "
            f"{f'rows of {width[0]} columns' if width else 'one value for each row'}. Give it the "
            "same columns, and a single row as [[...]]."
        )


def _is_numeric(column: tuple[Any, pd.Series]) -> bool:
    kind = pd.api.types.infer_dtype(column[1].to_numpy())
    return kind in ("floating", "integer", "mixed-integer-float", "boolean", "decimal", "empty")


def _lengths(value: Any, what: str) -> dict[str, int]:
    parts = parts_of(value, what).items()
    return {name: len(part) for name, part in parts if isinstance(part, Tensor) and part.ndim}


def _merged(rows: Any, shared: Any) -> Any:
    if isinstance(rows, dict):
        return {key: _merged(part, shared[key]) for key, part in rows.items()}
    if isinstance(rows, tuple | list):
        parts = list(map(_merged, rows, shared))
        return type(rows)(*parts) if hasattr(rows, "_fields") else type(rows)(parts)
    return shared if rows is None else rows
