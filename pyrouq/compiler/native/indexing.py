"""Rules for views, concatenation and indexing."""

from collections.abc import Sequence
from typing import Any

import torch

from pyrouq.compiler.native.codegen import (
    POSITION,
    Call,
    Code,
    NotLowered,
    Value,
    broadcast_shape,
    cast,
    constant,
    dense_meta,
    lowers,
    positions,
)

aten = torch.ops.aten


@lowers("t transpose permute expand squeeze unsqueeze select slice diagonal")
def _view(call: Call) -> Value:
    return call.first.viewed(lambda t: call.op(t, *call.args[1:], **call.kwargs))


@lowers("split split_with_sizes unbind")
def _views(call: Call) -> list[Value]:
    whole, arguments = call.code.materialize(call.first), call.args[1:]
    return [
        whole.viewed(lambda t, i=i: call.op(t, *arguments, **call.kwargs)[i])  # type: ignore[misc]
        for i in range(len(call.example))
    ]


@lowers("view _unsafe_view reshape")
def _reshape(call: Call) -> Value:
    try:
        return call.first.viewed(lambda t: t.view(call.shape))
    except (RuntimeError, ValueError):  # Its layout differs from the one that torch had.
        in_row_order = call.code.copy(call.first, range(len(call.first.shape)))
        return in_row_order.viewed(lambda t: t.view(call.shape))


@lowers("cat")
def _concatenate(call: Call) -> Value:
    parts, axis = [part for part in call.args[0] if 0 not in part.shape], call["dim"]
    if len(parts) == 1:
        return cast(parts[0], call.dtype)
    result, start = call.code.allocate(call.shape, call.dtype), 0
    for part in parts:
        meta = result.meta.narrow(axis, start, part.shape[axis])
        call.code.assign(Value(meta, result.dtype, result.buffer), part)
        start += part.shape[axis]
    return result


def _scattered(call: Call, base: Value, part: Value) -> Value:
    """`base`, with `part` in the view that the operation's name starts with."""
    view = getattr(aten, call.op.overloadpacket.__name__.split("_")[0])
    result = call.code.allocate(call.shape, call.dtype)
    call.code.assign(result, base)
    call.code.assign(result.viewed(lambda t: view(t, *call.args[2:], **call.kwargs)), part)
    return result


@lowers("select_backward slice_backward diagonal_backward")
def _view_gradient(call: Call) -> Value:
    return _scattered(call, constant(0, call.dtype), call.first)


@lowers("select_scatter slice_scatter diagonal_scatter")
def _view_scatter(call: Call) -> Value:
    return _scattered(call, call.first, call.args[1])


@lowers("constant_pad_nd")
def _pad(call: Call) -> Value:
    result = call.code.allocate(call.shape, call.dtype)
    call.code.assign(result, constant(call["value"], call.dtype))
    source, target = call.first.meta, result.meta
    cuts: list[tuple[int, int, int]] = []
    for i, before in enumerate(call["pad"][::2]):
        axis, after = -1 - i, call["pad"][2 * i + 1]
        size = source.shape[axis] + min(before, 0) + min(after, 0)  # Negative padding cuts.
        cuts.append((axis, max(-before, 0), size))
        target = target.narrow(axis, max(before, 0), size)
    part = call.first
    for cut in cuts:
        part = part.viewed(lambda t, cut=cut: t.narrow(*cut))  # type: ignore[misc]
    call.code.assign(Value(target, result.dtype, result.buffer), part)
    return result


def _counts(index: Value, size: int) -> bool:
    """Whether it is the position along one axis, and so in range as it stands."""
    steps = zip(index.shape, index.meta.stride(), strict=True)
    last = index.meta.storage_offset() + sum((n - 1) * stride for n, stride in steps)
    return index.buffer == POSITION and last < size


def _indexed(source: Value, indices: Sequence[Value]) -> Value:
    """source[i, j, ...] for same-shaped indices, one for each axis. It can be assigned to."""
    shape = indices[0].shape
    steps = zip(source.shape, source.meta.stride(), strict=True)
    place = [
        f"{{{k}}} * {stride}" if _counts(index, size) else f"wrap({{{k}}}, {size}) * {stride}"
        for k, (index, (size, stride)) in enumerate(zip(indices, steps, strict=True), 1)
    ]
    origin = source.viewed(lambda t: t.as_strided(shape, [0] * len(shape)))
    formula = "(&{0})[" + " + ".join(place) + "]"
    return Value(dense_meta(shape), source.dtype, formula=formula, operands=(origin, *indices))


def _checked(code: Code, index: Value, size: int, negative: bool, raises: str) -> Value:
    """The index, after a test that it is in range, which may count from the end."""
    index = code.materialize(index)
    code.check(f"check_index(scratch, {{0}}, {-size * negative}, {size}, {raises});", index)
    return cast(index, torch.int64)


def _along(call: Call) -> list[Value]:
    """Indices that take `index` along one axis, and keep their place along the others."""
    axis, ndim = call["dim"], len(call["index"].shape)
    if not ndim or not call.first.shape:
        raise NotLowered("a gather or scatter with no axes")
    index = _checked(call.code, call["index"], call.first.shape[axis], False, "RUNTIME_ERROR")
    return [index if d == axis % ndim else positions(index.shape, d) for d in range(ndim)]


def _advanced(call: Call, indices: Sequence[Any]) -> list[Value]:
    """An index for each axis of the first argument, from NumPy-style indexing by integers."""
    axes, sizes = [d for d, index in enumerate(indices) if index is not None], call.first.shape
    if not sizes or 0 in sizes or any(indices[d].dtype == torch.bool for d in axes):
        raise NotLowered("this kind of indexing")
    negative = call.op.overloadpacket.__name__ not in ("index_select", "embedding")
    others = [d for d in range(len(sizes)) if d not in axes]
    # The indices' own axes take their place if they are neighbours, and otherwise come first.
    lead = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    middle, rest = broadcast_shape([indices[d] for d in axes]), [sizes[d] for d in others]
    shape, trailing = (*rest[:lead], *middle, *rest[lead:]), (..., *[None] * (len(rest) - lead))
    found = {d: positions(shape, i + len(middle) * (i >= lead)) for i, d in enumerate(others)}
    for d in axes:
        index = _checked(call.code, indices[d], sizes[d], negative, "INDEX_ERROR")
        found[d] = index.viewed(lambda t: t[trailing]).expanded(shape)
    return [found[d] for d in range(len(sizes))]


def _take(call: Call, indices: Sequence[Any]) -> Value:
    return _indexed(call.code.in_memory(call.first), _advanced(call, indices))


def _put(call: Call, indices: Sequence[Value], values: Value, add: bool) -> Value:
    result = call.code.copy(call.first)
    target = _indexed(result, indices)
    spare = (0,) * max(len(values.shape) - len(target.shape), 0)  # Leading axes of size 1.
    values = values.viewed(lambda t: t[spare]).expanded(target.shape)
    statement = (
        ("{0} |= {1};" if call.dtype == torch.bool else "{0} += {1};") if add else "{0} = {1};"
    )
    # Of several writes to one place, the last must stay.
    call.code.for_each(statement, target, values, ordered=not add)
    return result


def _on_axis(call: Call) -> list[Any]:
    index = call["index"] if call["index"].shape else call["index"].viewed(lambda t: t[None])
    return [None] * (call["dim"] % max(len(call.first.shape), 1)) + [index]


@lowers("index _unsafe_index")
def _index(call: Call) -> Value:
    return _take(call, call["indices"])


@lowers("index_select")
def _index_select(call: Call) -> Value:
    return _take(call, _on_axis(call)).expanded(call.shape)


@lowers("embedding")
def _embedding(call: Call) -> Value:
    return _take(call, [call["indices"]])


@lowers("gather")
def _gather(call: Call) -> Value:
    return _indexed(call.code.in_memory(call.first), _along(call))


@lowers("flip")
def _flip(call: Call) -> Value:
    if not call.shape:
        return call.first
    indices = [positions(call.shape, d) for d in range(len(call.shape))]
    for d in call["dims"]:
        indices[d] = call.code.formula("(-1 - {0})", torch.int64, indices[d])
    return _indexed(call.code.in_memory(call.first), indices)


@lowers("index_put _index_put_impl _unsafe_index_put")
def _index_put(call: Call) -> Value:
    indices = _advanced(call, call["indices"])
    return _put(call, indices, call["values"], call["accumulate"])


def _cut(values: Value, index: Value) -> Value:
    """A scatter takes as much of its values as it has indices."""
    return values.viewed(lambda t: t[tuple(map(slice, index.shape[: t.ndim]))])


@lowers("scatter_add")
def _scatter_add(call: Call) -> Value:
    return _put(call, _along(call), _cut(call["src"], call["index"]), add=True)


@lowers("scatter")
def _scatter(call: Call) -> Value:
    if call["reduce"] is not None:
        raise NotLowered("a scatter that reduces")
    values = _cut(cast(call.args[3], call.dtype), call["index"])
    return _put(call, _along(call), values, add=False)


@lowers("as_strided as_strided_scatter")
def _by_strides(call: Call) -> Value:
    """The gradient of ``x[i] = y`` addresses memory directly, so lay it out as torch did."""
    example = call.first_example
    order = sorted(range(example.ndim), key=lambda d: -example.stride(d))
    if example.storage_offset() or not example.permute(order).is_contiguous():
        raise NotLowered("a strided view of a view")
    whole = call.code.copy(call.first, order)
    part = whole.viewed(
        lambda t: t.as_strided(call["size"], call["stride"], call["storage_offset"])
    )
    if call["src"] is None:
        return part
    call.code.assign(part, call["src"])
    return whole
