"""The C++ function being written: its loops and its scratch memory."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pyrouq.density.native.values import NotLowered, Value, blank, c_type

_WORTH_VECTORISING = 16
_MOST_OPERANDS = 24
_MOST_SCRATCH = 2**28


@dataclass
class _Loop:
    size: int
    axis: int  # The innermost of the axes that it covers: that gives a window's stride.


class Code:
    """Statements, in order, and the buffers that they use."""

    def __init__(self) -> None:
        self.statements: list[str] = []
        self._buffers: dict[str, tuple[str, int]] = {}

    def allocate(
        self, shape: Sequence[int], dtype: torch.dtype, order: Sequence[int] | None = None
    ) -> Value:
        """A new buffer, by default with a short last axis moved out of the way of a long one."""
        name = f"b{len(self._buffers)}"
        size = math.prod(shape) * max(dtype.itemsize, 4)
        self._buffers[name] = (c_type(dtype), -(-max(size, 1) // 64) * 64)
        order = _long_axis_last(shape, range(len(shape))) if order is None else order
        return Value(blank(shape, order), dtype, name)

    def formula(self, formula: str, dtype: torch.dtype, *operands: Value) -> Value:
        """Combine operands elementwise, with broadcasting. No code is written yet."""
        shape = torch.broadcast_shapes(*(operand.shape for operand in operands))
        wide = [operand.expanded(shape) for operand in operands]
        varying = set().union(*(operand.varying_axes() for operand in wide))
        for i, operand in enumerate(wide):
            repeated = operand.varying_axes() < varying  # So it would be worked out many times.
            if repeated or sum(1 for _ in operand.leaves()) > _MOST_OPERANDS:
                wide[i] = self.settle(operand)
        return Value(blank(shape), dtype, formula=formula, operands=tuple(wide))

    def settle(self, value: Value) -> Value:
        """Work a formula out once, if reading it again would repeat work."""
        if value.buffer is not None or not any(value.leaves()):
            return value
        varying = value.varying_axes()
        first = tuple(slice(None if d in varying else 1) for d in range(len(value.shape)))
        return self.copy(value.viewed(lambda w: w[first])).expanded(value.shape)

    def copy(self, value: Value, order: Sequence[int] | None = None) -> Value:
        """The value in a new dense buffer, by default laid out as its operands are."""
        result = self.allocate(value.shape, value.dtype, _order(value) if order is None else order)
        self.assign(result, value)
        return result

    def in_memory(self, value: Value) -> Value:
        """The value as a window on real memory."""
        value = self.settle(value)
        return value if value.buffer and value.buffer[0] != "p" else self.copy(value)

    def assign(self, target: Value, value: Value) -> None:
        self.for_each("{0} = {1};", target, value.expanded(target.shape), independent=True)

    def for_each(
        self,
        statement: str,
        *values: Value,
        independent: bool = False,
        ordered: bool = False,
        when: str = "",
    ) -> None:
        """Write `statement` in a loop over the elements of same-shaped values.

        `independent` promises that iterations touch different elements. With `ordered`, the axes
        keep their order. `when` is an ``if`` to put before the loop.
        """
        whole = Value(blank(values[0].shape), values[0].dtype, None, statement, values)
        if 0 in whole.shape:
            return
        axes = list(range(len(whole.shape))) if ordered else _order(whole)
        loops = _merged(whole, axes)
        headers = [f"for (int i{k} = 0; i{k} < {n.size}; i{k}++) " for k, n in enumerate(loops)]
        if independent and loops and loops[-1].size >= 4:
            headers[-1] = "SIMD " + headers[-1]
        self.statements.append(when + "".join(headers) + whole.element(_indexer(loops)))

    def render(self, declarations: list[str]) -> tuple[str, int]:
        """The function's source, and the bytes of scratch memory that it needs."""
        offsets, size = self._place_buffers()
        if size > _MOST_SCRATCH:
            raise NotLowered("tensors this large")
        # Parts keep long programs, such as unrolled time series, within the compiler's stride.
        parts = [self.statements[i : i + 150] for i in range(0, len(self.statements), 150)]
        lines = [f"#define {d}" for d in declarations]
        lines += [
            f"#define {b} (({self._buffers[b][0]}*)(scratch + {at}))" for b, at in offsets.items()
        ]
        signature = "(char* const* __restrict p, char* __restrict scratch, bool add)"
        for i, part in enumerate(parts):
            lines += [f"static __attribute__((noinline)) void part{i}{signature} {{", *part, "}"]
        calls = " ".join(f"part{i}(p, scratch, add);" for i in range(len(parts)))
        return "\n".join([*lines, f"static void kernel{signature} {{ {calls} }}"]), size

    def _place_buffers(self) -> tuple[dict[str, int], int]:
        """Reuse the memory of buffers that are done with, to keep the working set in cache."""
        used = [dict.fromkeys(re.findall(r"\bb\d+\b", line)) for line in self.statements]
        last_use = {name: i for i, names in enumerate(used) for name in names}
        offsets: dict[str, int] = {}
        free, end = defaultdict(list), 0  # type: ignore[var-annotated]
        for i, names in enumerate(used):
            for name in names:
                size = self._buffers[name][1]
                if name not in offsets and free[size]:
                    offsets[name] = free[size].pop()
                elif name not in offsets:
                    offsets[name], end = end, end + size
            for name in names:
                if last_use[name] == i:
                    free[self._buffers[name][1]].append(offsets[name])
        return offsets, end


def _long_axis_last(shape: Sequence[int], order: Sequence[int]) -> list[int]:
    axes = sorted(order, key=lambda d: shape[d] > 1)
    longest = max(axes, key=lambda d: shape[d], default=0)
    if axes and shape[axes[-1]] < _WORTH_VECTORISING and shape[longest] >= 2 * _WORTH_VECTORISING:
        return [d for d in axes if d != longest] + [longest]
    return axes


def _order(value: Value) -> list[int]:
    """Loop order, outermost first: that of the fullest operand, with a long run innermost."""
    axes = list(range(len(value.shape)))
    fullest = max(value.leaves(), key=lambda leaf: len(leaf.varying_axes()), default=None)
    if fullest is not None:
        axes.sort(key=lambda d: -(fullest.window.stride()[d] or math.inf))
    loops = _merged(value, axes)
    if loops and loops[-1].size < _WORTH_VECTORISING:
        return _long_axis_last(value.shape, axes)
    return axes


def _merged(value: Value, axes: Sequence[int]) -> list[_Loop]:
    """One loop for each run of axes that every operand steps through evenly."""
    strides = [leaf.window.stride() for leaf in value.leaves()]
    loops: list[_Loop] = []
    for d in axes:
        size = value.shape[d]
        if size > 1 and loops and all(s[loops[-1].axis] == s[d] * size for s in strides):
            loops[-1] = _Loop(loops[-1].size * size, d)
        elif size > 1:
            loops.append(_Loop(size, d))
    return loops


def _indexer(loops: Sequence[_Loop]) -> Callable[[Tensor], str]:
    def index(window: Tensor) -> str:
        strides = [(k, window.stride(loop.axis)) for k, loop in enumerate(loops)]
        terms = [f"i{k} * {stride}LL" for k, stride in strides if stride]
        return " + ".join([*terms, str(window.storage_offset())])

    return index
