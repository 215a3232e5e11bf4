"""Layers: what a model may declare about its net, and how a method steps in as the net runs."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Layer:
    """A linear or convolutional layer.

    Attributes
    ----------
    name
        The module's name in the net.
    weight, bias
        The latent or point site whose value is that tensor. None where it is absent, frozen, or
        a product of several sites, as under a non-centred prior.
    shape
        Of the weight: ``(out, in)`` or ``(out, in / groups, *kernel)``.
    input_shape
        Of the layer's input, without the first axis.
    apply
        ``apply(x, weight, bias)``: the layer's own operation, with its stride and padding.
    convolution
        ``kernel_size``, ``stride``, ``padding``, ``dilation``, ``groups`` and ``padding_mode``.
    shared
        True where the layer runs more than once in a pass, or its weight is tied to another.
    """

    name: str
    kind: Literal["linear", "conv"]
    weight: str | None
    bias: str | None
    shape: tuple[int, ...]
    input_shape: tuple[int, ...]
    apply: Callable[[Tensor, Tensor, Tensor | None], Tensor]
    convolution: dict[str, Any] | None = None
    shared: bool = False

    @property
    def multiplications(self) -> int:
        """About how many one row takes: each weight is used at every place of the input."""
        if self.convolution is None:
            places = math.prod(self.input_shape[:-1])
        else:
            places = math.prod(self.input_shape[1:]) // math.prod(self.convolution["stride"])
        return math.prod(self.shape) * max(places, 1)


@dataclass(frozen=True)
class DropoutLayer:
    """One call of one of the net's own dropout modules, which are off unless a method masks them.

    Attributes
    ----------
    name
        The module's name, with ``#2``, ``#3``, ... for its later calls in a pass.
    rate
        The probability of dropping a unit.
    mask_shape
        A mask of this shape broadcasts against the input, and is the same for every row.
    """

    name: str
    rate: float
    mask_shape: tuple[int, ...]


LayerWrapper = Callable[[Layer, Tensor, Tensor, Tensor | None], Tensor]
"""``wrapper(layer, x, weight, bias)`` gives the layer's output."""

DropoutWrapper = Callable[[DropoutLayer, Tensor], Tensor]
"""``wrapper(dropout, x)`` gives the masked input."""

# Not Pyro effects: those are blocked inside `BoundModel.outputs`.
layer_wrapper: ContextVar[LayerWrapper | None] = ContextVar("layer_wrapper", default=None)
dropout_wrapper: ContextVar[DropoutWrapper | None] = ContextVar("dropout_wrapper", default=None)


@contextmanager
def wrapping(
    layers: LayerWrapper | None = None, dropouts: DropoutWrapper | None = None
) -> Iterator[None]:
    """Inside the block, these run in place of the declared layers and dropout modules."""
    first = layer_wrapper.set(layers or layer_wrapper.get())
    second = dropout_wrapper.set(dropouts or dropout_wrapper.get())
    try:
        yield
    finally:
        dropout_wrapper.reset(second)
        layer_wrapper.reset(first)
