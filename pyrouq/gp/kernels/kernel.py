"""What every kernel is, and their sums and products."""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from pyrouq.errors import InputError
from pyrouq.gp.hyperparameters import Hyperparameter, Setting, Space, check_settings, log_normal
from pyrouq.runtime.storable import Storable


class Covariance(NamedTuple):
    """A kernel with values for its hyperparameters.

    Attributes
    ----------
    between
        ``(row, other row)`` from two sets of inputs.
    diagonal
        ``(row,)``: the diagonal of ``between(x, x)``.
    nugget
        ``(row,)``: white variance, which a row shares with no other, even at the same input.
    """

    between: Callable[[Tensor, Tensor], Tensor]
    diagonal: Callable[[Tensor], Tensor]
    nugget: Callable[[Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class Kernel(ABC, Storable):
    """A covariance function: `variance` times a shape.

    A subclass has a field for each hyperparameter, and gives `priors`, `between` and, unless it
    is 1, `diagonal`. Both take the hyperparameters as keywords.

    Parameters
    ----------
    variance
        A positive number or a prior, on the scale of the standardised target.
    columns
        The inputs that the kernel acts on, by name or position. All by default.

    Examples
    --------
    >>> class Brownian(Kernel):
    ...     def between(self, a, b):
    ...         return torch.minimum(a, b.T)
    ...     def diagonal(self, x):
    ...         return x[:, 0]
    >>> Brownian(variance=2.0).variance
    2.0
    """

    variance: Setting = field(default=None, kw_only=True)
    columns: Sequence[int | str] | None = field(default=None, kw_only=True)

    lengths: ClassVar[tuple[str, ...]] = ()
    """The hyperparameters that are stated in the units of x."""

    def __post_init__(self) -> None:
        check_settings(self, "variance", *self.priors(Space.plain(1)))

    def priors(self, space: Space) -> dict[str, Any]:
        """The default prior of each hyperparameter but `variance`, at its full shape."""
        return {}

    @abstractmethod
    def between(self, a: Tensor, b: Tensor, **values: Tensor) -> Tensor:
        """k(a, b) / variance, ``(row of a, row of b)``."""

    def diagonal(self, x: Tensor, **values: Tensor) -> Tensor:
        """k(x, x) / variance, ``(row,)``."""
        return x.new_ones(len(x))

    def nugget(self, x: Tensor) -> Tensor:
        """The white part of a row's variance, over `variance`."""
        return x.new_zeros(len(x))

    def bind(self, name: str, space: Space) -> Callable[[], Covariance]:
        """A Pyro program that samples the hyperparameters, at sites whose names start `name`."""
        where = None if self.columns is None else space.positions(self.columns, type(self).__name__)
        index = None if where is None else torch.tensor(where)
        space = space if where is None else space.take(where)
        defaults = {"variance": log_normal(math.log(space.variance), 2.0), **self.priors(space)}
        settings = {key: getattr(self, key) for key in defaults}
        if space.fixed_variance and self.variance is None:
            settings["variance"] = space.variance
        sites = {
            key: Hyperparameter.of(f"{name}.{key}", settings[key], default, space.names)
            for key, default in defaults.items()
        }

        def own(x: Tensor) -> Tensor:
            return x if index is None else x.index_select(-1, index)

        def sample() -> Covariance:
            values = {key: site() for key, site in sites.items()}
            values |= {key: values[key] / space.unit for key in self.lengths}
            variance = values.pop("variance")
            return Covariance(
                lambda a, b: variance * self.between(own(a), own(b), **values),
                lambda x: variance * self.diagonal(own(x), **values),
                lambda x: variance * self.nugget(x),
            )

        return sample

    def __add__(self, other: "Kernel") -> "Sum":
        return Sum.of(self, other)

    def __mul__(self, other: "Kernel") -> "Product":
        return Product.of(self, other)

    __radd__, __rmul__ = __add__, __mul__


@dataclass(frozen=True, eq=False)
class Combination(ABC, Storable):
    """Kernels joined by one operation. The sites of part i start with ``kernel.i``."""

    parts: tuple["AnyKernel", ...]

    @classmethod
    def of(cls, *kernels: "AnyKernel") -> Any:
        for kernel in kernels:
            if not isinstance(kernel, Kernel | Combination):
                raise InputError(
                    f"A kernel combines only with kernels, not with {kernel!r}. For a number, use "
                    "variance=, or uq.kernels.Constant(variance=...)."
                )
        return cls(tuple(p for k in kernels for p in (k.parts if isinstance(k, cls) else (k,))))

    @staticmethod
    @abstractmethod
    def join(first: Covariance, second: Covariance) -> Covariance: ...

    def bind(self, name: str, space: Space) -> Callable[[], Covariance]:
        space = replace(space, fixed_variance=False)
        parts = [part.bind(f"{name}.{i}", space) for i, part in enumerate(self.parts)]
        return lambda: reduce(self.join, [sample() for sample in parts])

    __add__ = __radd__ = Kernel.__add__
    __mul__ = __rmul__ = Kernel.__mul__


@dataclass(frozen=True, eq=False)
class Sum(Combination):
    """The kernel of a sum of independent functions."""

    @staticmethod
    def join(first: Covariance, second: Covariance) -> Covariance:
        return Covariance(
            *(_joined(operator.add, f, g) for f, g in zip(first, second, strict=True))
        )


@dataclass(frozen=True, eq=False)
class Product(Combination):
    """Two inputs are alike only if they are alike under every part."""

    @staticmethod
    def join(first: Covariance, second: Covariance) -> Covariance:
        def nugget(x: Tensor) -> Tensor:
            own, other = first.nugget(x), second.nugget(x)
            return own * (second.diagonal(x) + other) + first.diagonal(x) * other

        return Covariance(
            _joined(operator.mul, first.between, second.between),
            _joined(operator.mul, first.diagonal, second.diagonal),
            nugget,
        )


AnyKernel = Kernel | Combination


def _joined(op: Any, first: Any, second: Any) -> Any:
    return lambda *x: op(first(*x), second(*x))
