"""The C++ function being written: its tensors as formulas, its loops, and the table of rules."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyrouq.core.cached import cached_property
from pyrouq.core.torch_internals import named_arguments

# Booleans are as wide as floats, so that loops which mix the two are vectorised.
C_TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.int64: "i64",
    torch.int32: "int",
    torch.bool: "int",
}
POSITION = "position"
"""The buffer that holds 0, 1, 2, ..., and so needs no memory."""

_WORTH_VECTORISING = 16
_MAX_OPERANDS = 24
_MAX_SCRATCH = 2**28
_FAULT_BYTES = 64  # At the start of the scratch memory.
_LONG_PROGRAM = 1500
_ELEMENT = re.compile(r"\b([abc]\d+)\[([^\[\]]*?)(\d+)\]")


class NotLowered(Exception):
    """The graph needs something that the code generator does not have."""


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor that is either a strided view of a buffer, or a formula not yet evaluated.

    Attributes
    ----------
    meta
        A tensor on torch's meta device: the shape, and for a buffer the strides and offset.
    buffer
        The C name of the buffer, or None for a formula.
    formula, operands
        C code for one element, with ``{0}``, ``{1}``, ... for the operands' elements. All
        operands have this value's shape.
    """

    meta: Tensor
    dtype: torch.dtype
    buffer: str | None = None
    formula: str = ""
    operands: tuple["Value", ...] = ()

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.meta.shape)

    @property
    def c_type(self) -> str:
        return c_type(self.dtype)

    def leaves(self) -> Iterator["Value"]:
        """The views of buffers that it reads."""
        if self.buffer is not None:
            yield self
        for operand in self.operands:
            yield from operand.leaves()

    def varying_axes(self) -> set[int]:
        """The axes along which it is not merely broadcast."""
        strides = [leaf.meta.stride() for leaf in self.leaves()]
        return {d for d, n in enumerate(self.shape) if n > 1 and any(s[d] for s in strides)}

    def viewed(self, view: Callable[[Tensor], Tensor]) -> "Value":
        """Apply a view, such as a transpose or a slice. A formula passes it on to its operands."""
        operands = tuple(operand.viewed(view) for operand in self.operands)
        meta = view(self.meta if self.buffer else dense_meta(self.shape))
        return Value(meta, self.dtype, self.buffer, self.formula, operands)

    def expanded(self, shape: Sequence[int]) -> "Value":
        return self if self.shape == tuple(shape) else self.viewed(lambda t: t.expand(shape))

    def element(self, index: Callable[[Tensor], str]) -> str:
        """C code for one element, where ``index(meta)`` is its offset in a view's buffer."""
        if self.buffer == POSITION:
            return f"i64({index(self.meta)})"
        if self.buffer is not None:
            return f"{self.buffer}[{index(self.meta)}]"
        return self.formula.format(*(operand.element(index) for operand in self.operands))


def c_type(dtype: torch.dtype) -> str:
    if dtype not in C_TYPES:
        raise NotLowered(f"tensors of type {dtype}")
    return C_TYPES[dtype]


def dense_meta(shape: Sequence[int], order: Sequence[int] | None = None) -> Tensor:
    """A dense meta tensor whose axes lie in memory in this order, outermost first."""
    return _dense_meta(tuple(shape), tuple(range(len(shape)) if order is None else order))


@lru_cache(1024)
def _dense_meta(shape: tuple[int, ...], order: tuple[int, ...]) -> Tensor:
    return torch.empty_permuted(shape, order, device="meta")


def broadcast_shape(values: Sequence[Value]) -> tuple[int, ...]:
    shapes = {value.shape for value in values}
    return shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)


def constant(number: float, dtype: torch.dtype, shape: Sequence[int] = ()) -> Value:
    if dtype == torch.bool or not isinstance(number, float):
        text = str(int(bool(number) if dtype == torch.bool else number))
    elif math.isnan(number):
        text = "NOT_A_NUMBER"
    else:
        text = repr(number).replace("inf", "INF")
    return Value(dense_meta(shape), dtype, formula=f"{c_type(dtype)}({text})")


def positions(shape: Sequence[int], axis: int) -> Value:
    """Each element's index along one axis."""
    strides = [int(d == axis % len(shape)) for d in range(len(shape))]
    return Value(torch.empty_strided(shape, strides, device="meta"), torch.int64, POSITION)


def cast(value: Value | float, dtype: torch.dtype) -> Value:
    if not isinstance(value, Value):
        return constant(value, dtype)
    if value.dtype == dtype:
        return value
    formula = "int({0} != 0)" if dtype == torch.bool else c_type(dtype) + "({0})"
    return Value(dense_meta(value.shape), dtype, formula=formula, operands=(value,))


@dataclass
class _Loop:
    size: int
    axis: int  # The innermost of the axes that it covers: that gives a view's stride.


class Code:
    """Statements, in order, and the buffers that they use."""

    def __init__(self) -> None:
        self.statements: list[str] = []
        self._buffers: dict[str, tuple[str, int]] = {}
        self._literals: list[str] = []
        self._checked: set[tuple[Value, str]] = set()
        self._depth = 0

    def literal(self, tensor: Tensor) -> Value:
        """A tensor whose values are written into the code."""
        numbers = [constant(n, tensor.dtype).formula for n in tensor.flatten().tolist()]
        if len(set(numbers)) <= 1:
            return constant(
                tensor.flatten()[0].item() if numbers else 0, tensor.dtype, tensor.shape
            )
        name, kind = f"c{len(self._literals)}", c_type(tensor.dtype)
        self._literals.append(f"static {kind} const {name}[] = {{{', '.join(numbers)}}};")
        return Value(dense_meta(tensor.shape), tensor.dtype, name)

    def check(self, statement: str, value: Value) -> None:
        """Write a test of each element, which notes a fault where torch would raise."""
        if (value, statement) not in self._checked and 0 not in value.shape:
            self._checked.add((value, statement))
            self.for_each(statement, _distinct(value))

    @contextmanager
    def loop(self, length: int, reverse: bool) -> Iterator[str]:
        """Repeat what is written inside, and give the name of the counter.

        It all becomes one statement, so that none of its buffers is taken for another.
        """
        first, t = len(self.statements), f"t{self._depth}"
        self._depth += 1
        yield t
        self._depth -= 1
        steps = f"{length - 1}; {t} >= 0; {t}--" if reverse else f"0; {t} < {length}; {t}++"
        body = "\n".join(self.statements[first:])
        self.statements[first:] = [f"for (int {t} = {steps}) {{\n{body}\n}}"]

    def allocate(
        self, shape: Sequence[int], dtype: torch.dtype, order: Sequence[int] | None = None
    ) -> Value:
        """A new buffer, by default with a short last axis moved out of the way of a long one."""
        name = f"b{len(self._buffers)}"
        size = math.prod(shape) * max(dtype.itemsize, 4)
        self._buffers[name] = (c_type(dtype), -(-max(size, 1) // 64) * 64)
        order = _long_axis_last(shape, range(len(shape))) if order is None else order
        return Value(dense_meta(shape, order), dtype, name)

    def formula(self, formula: str, dtype: torch.dtype, *operands: Value) -> Value:
        """Combine operands elementwise, with broadcasting. No code is written yet."""
        shape = broadcast_shape(operands)
        wide = [operand.expanded(shape) for operand in operands]
        varying = set().union(*(operand.varying_axes() for operand in wide))
        for i, operand in enumerate(wide):
            repeated = operand.varying_axes() < varying  # So it would be evaluated many times.
            if repeated or sum(1 for _ in operand.leaves()) > _MAX_OPERANDS:
                wide[i] = self.materialize(operand)
        return Value(dense_meta(shape), dtype, formula=formula, operands=tuple(wide))

    def materialize(self, value: Value) -> Value:
        """Evaluate a formula into a buffer, if reading it again would repeat work."""
        if value.buffer is not None or not any(value.leaves()):
            return value
        return self.copy(_distinct(value)).expanded(value.shape)

    def copy(self, value: Value, order: Sequence[int] | None = None) -> Value:
        """The value in a new dense buffer, by default laid out as its operands are."""
        result = self.allocate(value.shape, value.dtype, _order(value) if order is None else order)
        self.assign(result, value)
        return result

    def in_memory(self, value: Value) -> Value:
        """The value as a view of real memory."""
        value = self.materialize(value)
        return value if value.buffer and value.buffer != POSITION else self.copy(value)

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
        whole = Value(dense_meta(values[0].shape), values[0].dtype, None, statement, values)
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
        if size > _MAX_SCRATCH:
            raise NotLowered("tensors this large")
        # Parts keep long programs, such as unrolled time series, quick to compile.
        parts = self._rolled_up(offsets) or [
            self.statements[i : i + 150] for i in range(0, len(self.statements), 150)
        ]
        named = {name for part in parts for line in part for name in re.findall(r"\bb\d+", line)}
        lines = [*(f"#define {d}" for d in declarations), *self._literals]
        lines += [
            f"#define {b} (({self._buffers[b][0]}*)(scratch + {at}))"
            for b, at in offsets.items()
            if b in named
        ]
        signature = "(char* const* __restrict p, char* __restrict scratch, bool add)"
        for i, part in enumerate(parts):
            lines += [f"static __attribute__((noinline)) void part{i}{signature} {{", *part, "}"]
        calls = " ".join(f"part{i}(p, scratch, add);" for i in range(len(parts)))
        single = any(kind == "float" for kind, _ in self._buffers.values())
        calls = "FlushToZero flushing; " * single + calls
        return "\n".join([*lines, f"static void kernel{signature} {{ {calls} }}"]), size

    def _rolled_up(self, offsets: dict[str, int]) -> list[list[str]] | None:
        """A long Python loop repeats a few statements, at other places in memory.

        Each is then compiled once, and a table says which to run next, and where.
        """
        if len(self.statements) < _LONG_PROGRAM:
            return None
        cases, table, places = dict[str, int](), list[int](), list[int]()

        def from_table(element: re.Match[str]) -> str:
            name, steps, first = element.groups()
            place = f"at[{len(places) + 1}]"
            if name[0] != "b":
                places.append(int(first))
                return f"{name}[{steps}{place}]"
            kind = self._buffers[name][0]
            places.append(offsets[name] // (4 if kind in ("float", "int") else 8) + int(first))
            return f"(({kind}*)scratch + {place})[{steps}0]"

        for statement in self.statements:
            places.clear()
            text = _ELEMENT.sub(from_table, statement) + f" at += {len(places) + 1};"
            table += [cases.setdefault(text, len(cases)), *places]
        if len(cases) > len(self.statements) / 3:
            return None
        head = f"static const int table[] = {{{', '.join(map(str, table))}, -1}};"
        lines = [f"case {i}: {text} break;" for text, i in cases.items()]
        return [[head, "for (const int* at = table; *at >= 0;) switch (*at) {", *lines, "}"]]

    def _place_buffers(self) -> tuple[dict[str, int], int]:
        """Reuse the memory of buffers that are done with, to keep the working set in cache."""
        used = [dict.fromkeys(re.findall(r"\bb\d+\b", line)) for line in self.statements]
        last_use = {name: i for i, names in enumerate(used) for name in names}
        offsets: dict[str, int] = {}
        free, end = defaultdict(list), _FAULT_BYTES  # type: ignore[var-annotated]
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


def _distinct(value: Value) -> Value:
    """Without the copies that broadcasting makes."""
    varying = value.varying_axes()
    if all(size == 1 or d in varying for d, size in enumerate(value.shape)):
        return value
    first = tuple(slice(None if d in varying else 1) for d in range(len(value.shape)))
    return value.viewed(lambda t: t[first])


def _long_axis_last(shape: Sequence[int], order: Sequence[int]) -> list[int]:
    axes = sorted(order, key=lambda d: shape[d] > 1)
    longest = max(axes, key=lambda d: shape[d], default=0)
    if axes and shape[axes[-1]] < _WORTH_VECTORISING and shape[longest] >= 2 * _WORTH_VECTORISING:
        return [d for d in axes if d != longest] + [longest]
    return axes


def _order(value: Value) -> list[int]:
    """Loop order, outermost first: that of the largest operand, with a long run innermost."""
    axes = list(range(len(value.shape)))
    largest = max(value.leaves(), key=lambda leaf: len(leaf.varying_axes()), default=None)
    # Of a square matrix made from a column and a row, neither has more say.
    square = len(axes) > 1 and value.shape[-1] == value.shape[-2] > 1
    if largest is not None and not (square and len(largest.varying_axes()) < 2):
        axes.sort(key=lambda d: -(largest.meta.stride()[d] or math.inf))
    loops = _merged(value, axes)
    if loops and loops[-1].size < _WORTH_VECTORISING:
        return _long_axis_last(value.shape, axes)
    return axes


def _merged(value: Value, axes: Sequence[int]) -> list[_Loop]:
    """One loop for each run of axes that every operand steps through evenly."""
    strides = [leaf.meta.stride() for leaf in value.leaves()]
    loops: list[_Loop] = []
    for d in axes:
        size = value.shape[d]
        if size > 1 and loops and all(s[loops[-1].axis] == s[d] * size for s in strides):
            loops[-1] = _Loop(loops[-1].size * size, d)
        elif size > 1:
            loops.append(_Loop(size, d))
    return loops


def _indexer(loops: Sequence[_Loop]) -> Callable[[Tensor], str]:
    def index(meta: Tensor) -> str:
        strides = [(k, meta.stride(loop.axis)) for k, loop in enumerate(loops)]
        terms = [f"i{k} * {stride}LL" for k, stride in strides if stride]
        return " + ".join([*terms, str(meta.storage_offset())])

    return index


@dataclass(frozen=True)
class Call:
    """One node of the graph, with values in place of its tensor arguments."""

    code: Code
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    example: Any  # The result's shape and dtype.
    first_example: Any  # Those of the first argument, with the strides that torch gave it.

    def __getitem__(self, name: str) -> Any:
        """An argument by its name in torch's schema; None where this overload has no such one."""
        return self._named.get(name)

    @cached_property
    def _named(self) -> dict[str, Any]:
        return named_arguments(self.op, self.args, self.kwargs)

    @property
    def first(self) -> Value:
        return self.args[0]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.example.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.example.dtype


Rule = Callable[[Call], Any]
RULES: dict[str, Rule] = {}


def lowers(names: str) -> Callable[[Rule], Rule]:
    """Register a rule for these ATen operations."""

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register
