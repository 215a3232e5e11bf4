"""Tensors as the code generator sees them: formulas over strided windows on buffers."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# Truth values are as wide as floats, so that loops which mix the two are vectorised.
C_TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.int64: "i64",
    torch.int32: "int",
    torch.bool: "int",
}
POSITION = "position"
"""The buffer that holds 0, 1, 2, ..., and so needs no memory."""


class NotLowered(Exception):
    """The graph needs something that the code generator does not have."""


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor that is either a window on a buffer, or a formula that is not worked out yet.

    Attributes
    ----------
    window
        A tensor with no data, which carries the shape, and for a buffer the strides and offset.
    buffer
        The C name of the buffer, or None for a formula.
    formula, operands
        C code for one element, with ``{0}``, ``{1}``, ... for the operands' elements. All
        operands have this value's shape.
    """

    window: Tensor
    dtype: torch.dtype
    buffer: str | None = None
    formula: str = ""
    operands: tuple["Value", ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.window.shape)

    @property
    def c_type(self) -> str:
        return c_type(self.dtype)

    def leaves(self) -> Iterator["Value"]:
        """The windows that it reads."""
        if self.buffer is not None:
            yield self
        for operand in self.operands:
            yield from operand.leaves()

    def varying_axes(self) -> set[int]:
        """The axes along which it is not merely broadcast."""
        strides = [leaf.window.stride() for leaf in self.leaves()]
        return {d for d, n in enumerate(self.shape) if n > 1 and any(s[d] for s in strides)}

    def viewed(self, view: Callable[[Tensor], Tensor]) -> "Value":
        """Apply a view, such as a transpose or a slice. A formula passes it on to its operands."""
        operands = tuple(operand.viewed(view) for operand in self.operands)
        window = view(self.window if self.buffer else blank(self.shape))
        return Value(window, self.dtype, self.buffer, self.formula, operands)

    def expanded(self, shape: Sequence[int]) -> "Value":
        return self if self.shape == tuple(shape) else self.viewed(lambda w: w.expand(shape))

    def element(self, index: Callable[[Tensor], str]) -> str:
        """C code for one element, where ``index(window)`` is its place in a window's buffer."""
        if self.buffer == POSITION:
            return f"i64({index(self.window)})"
        if self.buffer is not None:
            return f"{self.buffer}[{index(self.window)}]"
        return self.formula.format(*(operand.element(index) for operand in self.operands))


def c_type(dtype: torch.dtype) -> str:
    if dtype not in C_TYPES:
        raise NotLowered(f"tensors of type {dtype}")
    return C_TYPES[dtype]


def blank(shape: Sequence[int], order: Sequence[int] | None = None) -> Tensor:
    """A dense window whose axes lie in memory in this order, outermost first."""
    order = range(len(shape)) if order is None else order
    return torch.empty_permuted(tuple(shape), tuple(order), device="meta")


def constant(number: float, dtype: torch.dtype, shape: Sequence[int] = ()) -> Value:
    if dtype == torch.bool or not isinstance(number, float):
        text = str(int(bool(number) if dtype == torch.bool else number))
    elif math.isnan(number):
        text = "NOT_A_NUMBER"
    else:
        text = repr(number).replace("inf", "INF")
    return Value(blank(shape), dtype, formula=f"{c_type(dtype)}({text})")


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
    return Value(blank(value.shape), dtype, formula=formula, operands=(value,))
