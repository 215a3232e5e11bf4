"""From a function and data to a bound model."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import combinations
from typing import Any

import pandas as pd
import torch
from pyro import poutine

from pyrouq.core import handlers
from pyrouq.core.isolation import isolated, validation
from pyrouq.core.settings import check_choice
from pyrouq.data.groups import Groups
from pyrouq.data.rows import require_one_order, row_index
from pyrouq.data.target import Target
from pyrouq.data.tensors import map_parts, parts_of
from pyrouq.errors import InputError, notice
from pyrouq.program.account import Account
from pyrouq.program.arguments import Arguments
from pyrouq.program.grouped import Grouped, coded
from pyrouq.program.loops import with_loops_gathered
from pyrouq.program.miscounts import require_counted_once
from pyrouq.program.model import BoundProgram
from pyrouq.program.signature import Signature
from pyrouq.program.structure import find_structure
from pyrouq.protocols import BoundModel
from pyrouq.protocols.abilities import group_levels
from pyrouq.protocols.sites import central_value


def bind_function(
    function: Callable[..., Any],
    x: Any,
    y: Any,
    target: str | None = None,
    groups: Any = None,
    kind: str | None = None,
    args: Any = None,
    kwargs: Any = None,
    **per_row: Any,
) -> BoundProgram:
    """Run the function to learn its structure, in the precision that suits it.

    That is float64, unless the function is a net or holds float32 tensors of its own.
    """
    if kind is not None:
        check_choice(kind, "kind", ("statistical", "net"))
    signature = None
    if args is not None or kwargs is not None:
        if x is not None or y is not None or groups is not None:
            raise InputError("args= and kwargs= take the place of x, y and groups=: drop those.")
        signature = Signature.learn(function, args, kwargs, target)
        x, y = signature.split(args, kwargs)
    require_one_order(parts_of(x, "x") | parts_of(y, "y") | per_row)
    levels = Groups() if groups is None else Groups.learn(x, groups)
    arguments = Arguments.learn(function, coded(levels, x) if levels else x, y, signature)
    bound: dict[torch.dtype, BoundProgram] = {}
    errors: list[Exception] = []
    for dtype in (torch.float64, torch.float32):
        try:
            bound[dtype] = _bind(function, arguments, x, y, target, kind, dtype, levels, per_row)
        except RuntimeError as error:
            errors.append(error)
        else:
            if bound[dtype].kind.dtype == dtype:
                break
    if not bound:
        # With float32 tensors of its own, the first error is about dtypes and hides the real one.
        cause = errors[-1] if "double" in str(errors[0]).lower() else errors[0]
        given = (parts_of(x, "x") | parts_of(y, "y")).items()
        shapes = ", ".join(f"{k} {tuple(v.shape)}" for k, v in given if hasattr(v, "shape"))
        raise InputError(f"The model fails on its data ({shapes or 'none'}): {cause}") from cause
    found = bound.get(torch.float32) or bound[torch.float64]
    found.check_censoring()
    return found


def _bind(
    function: Callable[..., Any],
    arguments: Arguments,
    x: Any,
    y: Any,
    target: str | None,
    kind: str | None,
    dtype: torch.dtype,
    groups: Groups,
    per_row: dict[str, Any],
) -> BoundProgram:
    empty = arguments.batch(coded(groups, x) if groups else x, y, dtype)
    fields = function, empty, pd.RangeIndex(0), Target(), dtype, arguments, Account(sites={})
    draft = Grouped(*fields, groups).with_plates_found(x, y) if groups else BoundProgram(*fields)
    batch = draft.encode(x, y, **per_row)
    draft = replace(draft, batch=batch, index=row_index((x, y), batch.n_rows))
    if counts := _row_counts(draft, groups):
        arguments = replace(arguments, per_row=(*arguments.per_row, *counts), counts=counts)
        return _bind(function, arguments, x, y, target, kind, dtype, groups, per_row)
    require_counted_once(draft)
    draft = with_loops_gathered(draft)
    structure = draft.read(target)
    if kind is not None:
        structure = replace(structure, is_net=kind == "net")
    if y is not None and not structure.observed:
        raise InputError(
            "The model observes nothing: pass y to a site, as pyro.sample(..., obs=y)."
        )
    if batch.weights is not None and not structure.row_terms:
        raise InputError("weights= needs a likelihood with one term for each row; this has none.")
    if batch.weights is not None:
        of_rows = [name for name in structure.observed if structure[name].has_row_terms]
        if other := [name for name in of_rows if name not in structure.row_terms]:
            raise InputError(
                f"weights= needs the rows as the first axis of {other[0]!r}, one entry for each. "
                "Give it that shape, or weight it in the model with poutine.scale."
            )
    for name in [name for name in structure.row_latents if structure[name].note][:1]:
        notice(f"The site {name!r} is {structure[name].note}.")
    return replace(draft, structure=structure).predicting(structure.target)


def _row_counts(model: BoundProgram, groups: Groups) -> tuple[str, ...]:
    """The fewest whole numbers in x that must follow the rows for the model to run on fewer."""
    n, (shared, of_y) = model.batch.n_rows, model.batch.shared
    levels = {f"x['n_{name}']" for name in groups.levels}
    parts = parts_of(shared, "x").items()
    equal = [name for name, v in parts if type(v) is int and v == n > 1 and name not in levels]
    if not equal or model.arguments.counts:
        return ()
    for names in (names for size in range(3) for names in combinations(equal, size)):
        x = map_parts(lambda v, at, names=names: n - 1 if at in names else v, shared, "x")  # type: ignore[misc]
        fewer = model.batch.take(slice(-1))._replace(shared=(x, of_y))
        # A size that is written into the model fails in any number of ways.
        with suppress(Exception), poutine.block(), isolated(0, model.dtype), validation(False):
            model.trace(handlers.Choose(central_value), {}, fewer).log_prob_sum()
            return names
    return ()


def read_packaged(bound: BoundModel) -> Account:
    """The account of a packaged model's own program, on a few of its rows."""
    batch = bound.example
    data = {k: v for k, v in parts_of(batch.x, "x").items() if v is not None} | {"y": batch.y}
    with poutine.block(), isolated(0, bound.dtype), validation(False), torch.no_grad():
        return find_structure(
            lambda latents, rows: bound.trace(latents, {}, rows),
            batch,
            bound.index,
            None,
            data,
            tuple(data),
            tuple(group_levels(bound)),
        )
