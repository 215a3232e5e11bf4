"""Gaussian processes in a row, each the input of the next."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from pyrouq.errors import InputError
from pyrouq.gp import binding
from pyrouq.gp.hyperparameters import Space
from pyrouq.gp.layer import Layer
from pyrouq.gp.sparse import SparseGP
from pyrouq.gp.support import InducingPoints
from pyrouq.heads import Head
from pyrouq.protocols import Model
from pyrouq.runtime.settings import require_counts

_WIDEST_DEFAULT = 30
_POINTS_PER_INPUT, _MOST_HIDDEN_POINTS, _MOST_LAST_POINTS = 32, 100, 200
_HIDDEN_VARIANCE = 0.3


@dataclass(frozen=True, eq=False)
class StackedGP(Model):
    """A deep Gaussian process: hidden layers bend the inputs, and the last maps them to y.

    Each hidden layer is a fixed linear map of its inputs plus a sparse GP, so the stack starts out
    as a single GP and bends only as far as the data ask. See Salimbeni and Deisenroth (2017),
    Doubly Stochastic Variational Inference for Deep Gaussian Processes.

    Parameters
    ----------
    layers
        How many GPs, the last included. One is a sparse `GP`.
    width
        The outputs of each hidden layer: one number, or one for each. The default is the number of
        inputs, up to 30. A narrower layer starts from the principal components of its inputs.
    inducing
        The number of inducing points in each layer, or rows like those of x. The default is 32 for
        each input, up to 100 in a hidden layer and 200 in the last.
    kernel
        One kernel for all layers, or one for each. Each layer has its own hyperparameters, which
        its outputs share but for an ``amplitude`` each. Inputs keep the names and units of x
        until a layer changes their number: from there on they are of order 1.
    mean
        A function of the inputs that is added to the last layer. See `GP`.
    head, standardize
        As for `GP`.

    Examples
    --------
    >>> import pyrouq as uq, torch
    >>> x = torch.linspace(-1, 1, 50)
    >>> uq.StackedGP(layers=3, width=2, inducing=8).bind(x, x.sign()).sites["1.inducing"].shape
    (2, 8)
    """

    layers: int = 2
    _: KW_ONLY
    width: int | Sequence[int] | None = None
    inducing: Any = None
    kernel: Any = None
    mean: Any = None
    head: Head | None = None
    standardize: bool = True

    def __post_init__(self) -> None:
        require_counts(self, "layers")
        if self.layers is None:
            raise InputError("StackedGP(layers=None): give a whole number of at least 1.")
        binding.check_common(self)
        binding.check_inducing(self.inducing)
        kernels = self._one_each("kernel", self.layers)
        object.__setattr__(self, "kernel", tuple(map(binding.checked_kernel, kernels)))
        if self.width is not None:
            widths = self._one_each("width", self.layers - 1)
            if not all(isinstance(w, Integral) and int(w) > 0 and w is not True for w in widths):
                raise InputError(f"width={self.width!r}: give whole numbers above 0.")
            object.__setattr__(self, "width", tuple(map(int, widths)))

    def _one_each(self, name: str, n: int) -> list[Any]:
        value = getattr(self, name)
        if not isinstance(value, list | tuple):
            return [value] * n
        if len(value) != n:
            raise InputError(
                f"{name} has {len(value)} entries, and layers={self.layers} needs {n}. Give that "
                "many, or one value for all."
            )
        return list(value)

    def bind(self, x: Any, y: Any, **per_row: Any) -> SparseGP:
        """A new bound model for these data."""
        fields = binding.common_fields(self, x, y, per_row)
        space, h = binding.input_space(fields), fields["batch"].x
        support, last = (
            self._points(fields, _MOST_HIDDEN_POINTS),
            self._points(fields, _MOST_LAST_POINTS),
        )
        widths: Any = self.width or [min(h.shape[1], _WIDEST_DEFAULT)] * (self.layers - 1)
        stack = []
        for i, width in enumerate(widths):
            skip = _skip(h, width)
            # Several outputs have an amplitude each. Those that stay linear would drag a shared
            # variance to zero, before the others had learnt to bend.
            hidden = replace(space, variance=_HIDDEN_VARIANCE, fixed_variance=width > 1)
            stack.append(Layer(f"{i}.", hidden, support, width, skip))
            # Hidden values move as they are learnt, so the points among them must be free to.
            support, last = (
                InducingPoints(s.locations @ skip, learnt=True) for s in (support, last)
            )
            h = h @ skip
            if width != len(space.names):
                space = replace(Space.plain(width), spread=binding.spread_of(h))
        stack.append(Layer(f"{len(stack)}.", space, last, fields["head"].n_outputs))
        return binding.sparse(fields, stack)

    def _points(self, fields: dict[str, Any], most: int) -> InducingPoints:
        default = min(most, _POINTS_PER_INPUT * fields["n_features"])
        return binding.inducing_points(fields, default if self.inducing is None else self.inducing)


def _skip(h: Tensor, width: int) -> Tensor:
    """The identity, padded with zeros to widen; the leading principal directions to narrow."""
    if width >= h.shape[1]:
        return torch.eye(h.shape[1], width, dtype=h.dtype)
    centred = h - h.mean(0)
    return torch.linalg.eigh(centred.T @ centred).eigenvectors.flip(-1)[:, :width].contiguous()
