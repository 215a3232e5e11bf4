"""Covariance functions. They combine with ``+`` and ``*``.

Each hyperparameter takes a number, which fixes it, or a Pyro prior. Left out, it gets a weak prior
that follows the spread of the data. Lengths (`lengthscale`, `period`) are in the units of x, as
you gave it. Variances are on the scale of the standardised target.

The formulas are those of Rasmussen and Williams (2006), Gaussian Processes for Machine Learning,
chapter 4.

Examples
--------
>>> import pyro.distributions as dist
>>> from pyrouq.gp import kernels
>>> trend = kernels.SquaredExponential(lengthscale=dist.LogNormal(3.0, 1.0))
>>> kernel = trend + kernels.Periodic(period=1.0) * kernels.Matern32(variance=1.0)
>>> [type(part).__name__ for part in kernel.parts]
['SquaredExponential', 'Product']
"""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from numbers import Integral
from typing import Any, ClassVar, NamedTuple

import torch
from pyro import poutine
from torch import Tensor

from pyrouq.core import handlers
from pyrouq.core.isolation import isolated
from pyrouq.core.settings import require_each
from pyrouq.core.storable import Storable
from pyrouq.errors import InputError, notice
from pyrouq.gp.hyperparameters import (
    Hyperparameter,
    Setting,
    Space,
    check_settings,
    column_sds,
    log_normal,
)

__all__ = [
    "Constant",
    "Kernel",
    "Linear",
    "Matern12",
    "Matern32",
    "Matern52",
    "Periodic",
    "RationalQuadratic",
    "SquaredExponential",
    "White",
]

_FEW_INPUTS = 2
_BLOCK = 128  # Rows, of which a diagonal that is found from `between` takes all pairs.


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

    A subclass has a field for each hyperparameter, and gives `priors` and `between`. It may give
    `diagonal` too, for speed. Both take the hyperparameters as keywords.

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

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # A parent's diagonal is that of the parent's `between`.
        if "between" in vars(cls) and "diagonal" not in vars(cls):
            cls.diagonal = Kernel.diagonal  # type: ignore[method-assign]

    def __post_init__(self) -> None:
        check_settings(self, "variance", *self.priors(Space.plain(1)))
        require_each(self, "columns", _is_column, "a column's name or position")

    def priors(self, space: Space) -> dict[str, Any]:
        """The default prior of each hyperparameter but `variance`, at its full shape."""
        return {}

    @abstractmethod
    def between(self, a: Tensor, b: Tensor, **values: Tensor) -> Tensor:
        """k(a, b) / variance, ``(row of a, row of b)``."""

    def diagonal(self, x: Tensor, **values: Tensor) -> Tensor:
        """k(x, x) / variance, ``(row,)``."""
        return torch.cat(
            [self.between(rows, rows, **values).diagonal() for rows in x.split(_BLOCK)]
        )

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

    def gram(self, names: tuple[str, ...], unit: Tensor, x: Tensor) -> Callable[[Tensor], Tensor]:
        """From rows like `x` to their covariance, with each hyperparameter at its prior's median.

        `unit` holds the user's units in one unit of each of the inputs `names`.
        """

        def median(site: handlers.Message) -> Tensor:
            value = site["fn"].sample((2001,)).median(0).values
            held = ", ".join(f"{v:.3g}" for v in value.flatten())
            notice(f"{site['name']} is not fixed, so it is held at its prior's median, {held}.")
            return value

        space = Space(names, unit, unit * column_sds(x), fixed_variance=True)
        with poutine.block(), isolated(0, torch.float64), handlers.Choose(median):
            covariance = self.bind("kernel", space)()
        return lambda rows: covariance.between(rows, rows) + covariance.nugget(rows).diag()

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

    gram = Kernel.gram
    __add__ = __radd__ = Kernel.__add__
    __mul__ = __rmul__ = Kernel.__mul__


@dataclass(frozen=True, eq=False)
class Sum(Combination, stored_as="gp.Sum"):
    """The kernel of a sum of independent functions."""

    @staticmethod
    def join(first: Covariance, second: Covariance) -> Covariance:
        return Covariance(
            *(_joined(operator.add, f, g) for f, g in zip(first, second, strict=True))
        )


@dataclass(frozen=True, eq=False)
class Product(Combination, stored_as="gp.Product"):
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


@dataclass(frozen=True, eq=False)
class Constant(Kernel, stored_as="gp.Constant"):
    """k = variance: an unknown level, common to all rows.

    Examples
    --------
    >>> Constant(variance=4.0).variance
    4.0
    """

    def between(self, a: Tensor, b: Tensor, **values: Tensor) -> Tensor:
        return a.new_ones(len(a), len(b))

    def diagonal(self, x: Tensor, **values: Tensor) -> Tensor:
        return x.new_ones(len(x))


@dataclass(frozen=True, eq=False)
class Linear(Kernel, stored_as="gp.Linear"):
    """k = variance · xᵀx′, on the standardised inputs: a line with an unknown slope.

    Examples
    --------
    >>> line = Constant() + Linear(columns=["dose"])
    """

    def between(self, a: Tensor, b: Tensor, **values: Tensor) -> Tensor:
        return a @ b.T

    def diagonal(self, x: Tensor, **values: Tensor) -> Tensor:
        return x.square().sum(-1)


@dataclass(frozen=True, eq=False)
class White(Kernel, stored_as="gp.White"):
    """k = variance for a row with itself, and 0 for any two rows.

    Under the Gaussian head it adds to the noise, and is reported as aleatoric. Times another
    kernel, it gives noise that changes with x.

    Examples
    --------
    >>> noise_that_grows = White() * Linear(variance=1.0)
    """

    def between(self, a: Tensor, b: Tensor, **values: Tensor) -> Tensor:
        return a.new_zeros(len(a), len(b))

    def diagonal(self, x: Tensor, **values: Tensor) -> Tensor:
        return x.new_zeros(len(x))

    def nugget(self, x: Tensor) -> Tensor:
        return x.new_ones(len(x))


@dataclass(frozen=True, eq=False)
class Radial(Kernel):
    """A function of r² = Σᵢ ((xᵢ − x′ᵢ) / lengthscaleᵢ)²."""

    lengthscale: Setting = None

    lengths: ClassVar[tuple[str, ...]] = ("lengthscale",)

    smooth: ClassVar[bool] = True
    """False where the kernel has a corner at r = 0, which magnifies any rounding in r²."""

    def priors(self, space: Space) -> dict[str, Any]:
        # Distances between rows grow as the root of the number of inputs.
        return {"lengthscale": log_normal(space.log_spread + math.log(len(space.names) / 2) / 2)}

    @abstractmethod
    def profile(self, r2: Tensor, **values: Tensor) -> Tensor:
        """The correlation at squared distance `r2`."""

    def between(self, a: Tensor, b: Tensor, **values: Tensor) -> Tensor:
        # Centred first, so that an offset in the inputs costs no digits.
        centre, lengthscale = b.detach().mean(0), values["lengthscale"]
        a, b = (a - centre) / lengthscale, (b - centre) / lengthscale
        if a.shape[-1] <= _FEW_INPUTS or not self.smooth:
            r2 = sum((a[:, i, None] - b[:, i]).square() for i in range(a.shape[-1]))
        else:
            r2 = _squared_distances(a, b)
        return self.profile(r2, **values)  # type: ignore[arg-type]

    def diagonal(self, x: Tensor, **values: Tensor) -> Tensor:
        return x.new_ones(len(x))


@dataclass(frozen=True, eq=False)
class SquaredExponential(Radial, stored_as="gp.SquaredExponential"):
    """k = variance · exp(−r²/2): infinitely smooth functions.

    r is the distance with each input divided by its `lengthscale`, which is in the units of x. By
    default each input has its own. One number, or a prior on one number, serves them all.

    Examples
    --------
    >>> SquaredExponential(lengthscale=[1.0, 50.0], variance=1.0).lengthscale
    [1.0, 50.0]
    """

    def profile(self, r2: Tensor, **values: Tensor) -> Tensor:
        return torch.exp(-0.5 * r2)


@dataclass(frozen=True, eq=False)
class Matern12(Radial, stored_as="gp.Matern12"):
    """k = variance · exp(−r): continuous but rough functions. See `SquaredExponential` for r.

    Examples
    --------
    >>> rough = Matern12(lengthscale=2.0)
    """

    smooth: ClassVar[bool] = False

    def profile(self, r2: Tensor, **values: Tensor) -> Tensor:
        return torch.exp(-_root(r2))


@dataclass(frozen=True, eq=False)
class Matern32(Radial, stored_as="gp.Matern32"):
    """k = variance · (1 + √3 r) exp(−√3 r): once differentiable. See `SquaredExponential` for r.

    Examples
    --------
    >>> kernel = Matern32(columns=["east", "north"])
    """

    def profile(self, r2: Tensor, **values: Tensor) -> Tensor:
        s = _root(3 * r2)
        return (1 + s) * torch.exp(-s)


@dataclass(frozen=True, eq=False)
class Matern52(Radial, stored_as="gp.Matern52"):
    """k = variance · (1 + √5 r + 5r²/3) exp(−√5 r): twice differentiable.

    See `SquaredExponential` for r.

    Examples
    --------
    >>> kernel = Matern52()
    """

    def profile(self, r2: Tensor, **values: Tensor) -> Tensor:
        s = _root(5 * r2)
        return (1 + s + s.square() / 3) * torch.exp(-s)


@dataclass(frozen=True, eq=False)
class RationalQuadratic(Radial, stored_as="gp.RationalQuadratic"):
    """k = variance · (1 + r² / 2α)^−α: a mixture of lengthscales, the wider the smaller α is.

    See `SquaredExponential` for r.

    Examples
    --------
    >>> kernel = RationalQuadratic(alpha=0.5)
    """

    alpha: Setting = None

    def priors(self, space: Space) -> dict[str, Any]:
        return {**super().priors(space), "alpha": log_normal(0.0)}

    def profile(self, r2: Tensor, **values: Tensor) -> Tensor:
        alpha = values["alpha"]
        return torch.exp(-alpha * torch.log1p(r2 / (2 * alpha)))


@dataclass(frozen=True, eq=False)
class Periodic(Kernel, stored_as="gp.Periodic"):
    """k = variance · exp(−2 Σᵢ sin²(π (xᵢ − x′ᵢ) / periodᵢ) / smoothnessᵢ²).

    Parameters
    ----------
    period
        In the units of x. Its posterior has many modes, so fix it, or give it a narrow prior.
    smoothness
        The lengthscale within one cycle, in radians. Large values give a plain sine wave.

    Examples
    --------
    >>> yearly = Periodic(period=1.0)
    """

    period: Setting = None
    smoothness: Setting = None

    lengths: ClassVar[tuple[str, ...]] = ("period",)

    def priors(self, space: Space) -> dict[str, Any]:
        return {
            "period": log_normal(space.log_spread),
            "smoothness": log_normal(torch.zeros_like(space.spread)),
        }

    def between(self, a: Tensor, b: Tensor, **values: Tensor) -> Tensor:
        centre = b.detach().mean(0)

        def on_circle(x: Tensor) -> Tensor:
            angle = 2 * math.pi * (x - centre) / values["period"]
            return torch.cat([f(angle) / values["smoothness"] for f in (torch.cos, torch.sin)], -1)

        # A chord is 2 sin(angle / 2) long, so this takes a sine for each row, not for each pair.
        return torch.exp(-0.5 * _squared_distances(on_circle(a), on_circle(b)))

    def diagonal(self, x: Tensor, **values: Tensor) -> Tensor:
        return x.new_ones(len(x))


def _is_column(column: Any) -> bool:
    return isinstance(column, str) or (isinstance(column, Integral) and int(column) >= 0)


def _joined(op: Any, first: Any, second: Any) -> Any:
    return lambda *x: op(first(*x), second(*x))


def _squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """|a|² − 2 aᵀb + |b|² as one matrix product. It may round to just below 0."""
    a2, b2 = a.square().sum(-1, keepdim=True), b.square().sum(-1, keepdim=True)
    left = torch.cat([a, a2, torch.ones_like(a2)], -1)
    return left @ torch.cat([-2 * b, torch.ones_like(b2), b2], -1).T


def _root(r2: Tensor) -> Tensor:
    """A square root whose gradient is finite at 0."""
    return r2.clamp_min(1e-30).sqrt()
