"""Kernels with no lengthscale."""

from dataclasses import dataclass

from torch import Tensor

from pyrouq.gp.kernels.kernel import Kernel


@dataclass(frozen=True, eq=False)
class Constant(Kernel):
    """k = variance: an unknown level, common to all rows.

    Examples
    --------
    >>> Constant(variance=4.0).variance
    4.0
    """

    def between(self, a: Tensor, b: Tensor, **values: Tensor) -> Tensor:
        return a.new_ones(len(a), len(b))


@dataclass(frozen=True, eq=False)
class Linear(Kernel):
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
class White(Kernel):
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
