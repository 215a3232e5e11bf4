"""Mean functions: what a GP returns to, far from its data.

They act on the standardised inputs and give the standardised target. Each coefficient takes a
number, which fixes it, or a Pyro prior. An `nn.Module` serves as a mean too: its trainable weights
become point sites.

Examples
--------
>>> import pyrouq as uq
>>> model = uq.GP(mean=uq.means.Polynomial(degree=2))
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations_with_replacement
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from pyrouq.core.settings import require_counts
from pyrouq.core.storable import Storable
from pyrouq.gp.hyperparameters import Hyperparameter, Setting, check_settings

__all__ = ["Constant", "Linear", "Mean", "Polynomial", "Zero"]

Function = Callable[[Tensor], Tensor]
"""From inputs ``(row, input)`` to values ``(row, output)``."""


@dataclass(frozen=True, eq=False)
class Mean(ABC, Storable):
    """The base of all mean functions. Subclass it, and write `bind`.

    A mean function takes the standardised inputs, ``(row, input)``, and gives the head's outputs on
    the standardised scale, ``(row, output)``. Both are float64. A fit with a mean of your own is
    loaded with ``uq.load(path, model=...)``.

    Examples
    --------
    >>> import pyro, pyrouq as uq
    >>> class Wave(uq.means.Mean):
    ...     def bind(self, name, n_inputs, n_outputs):
    ...         def sample():
    ...             height = pyro.sample(f"{name}.height", dist.Normal(0.0, 1.0))
    ...             return lambda x: height * x[:, :1].sin().expand(-1, n_outputs)
    ...         return sample
    >>> "mean.height" in uq.GP(mean=Wave()).bind([0.1, 0.5, 0.7], [0.3, 0.8, 0.2]).sites
    True
    """

    @abstractmethod
    def bind(self, name: str, n_inputs: int, n_outputs: int) -> Callable[[], Function]:
        """A Pyro program with no arguments that samples the coefficients, and returns m(x).

        `bind` runs once, and the program runs for every draw. Its sites' names must start with
        `name`, and each must be one event: call ``to_event()`` on a prior with a shape.
        """


@dataclass(frozen=True, eq=False)
class Zero(Mean, stored_as="means.Zero"):
    """m(x) = 0, which for a standardised target is the mean of its training values.

    Examples
    --------
    >>> Zero()
    Zero()
    """

    def bind(self, name: str, n_inputs: int, n_outputs: int) -> Callable[[], Function]:
        return lambda: lambda x: x.new_zeros(len(x), n_outputs)


@dataclass(frozen=True, eq=False)
class Constant(Mean, stored_as="means.Constant"):
    """m(x) = value. The default prior is Normal(0, 5), for each output.

    Examples
    --------
    >>> Constant(value=-2.0)
    Constant(value=-2.0)
    """

    value: Setting = None

    def __post_init__(self) -> None:
        check_settings(self, "value", positive=False)

    def bind(self, name: str, n_inputs: int, n_outputs: int) -> Callable[[], Function]:
        site = Hyperparameter.of(f"{name}.value", self.value, _normal(5.0, n_outputs))

        def sample() -> Function:
            value = site()
            return lambda x: value.expand(len(x), n_outputs)

        return sample


@dataclass(frozen=True, eq=False)
class Polynomial(Mean, stored_as="means.Polynomial"):
    """m(x) = intercept + Σ weight · monomial, over all products of up to `degree` inputs.

    Parameters
    ----------
    weight
        ``(monomial,)``, or ``(monomial, output)`` for several outputs. The monomials run from the
        lowest degree up: x₁, x₂, x₁², x₁x₂, x₂². A prior on one number is given to each weight.
        The default is Normal(0, 1).
    intercept
        The default is Normal(0, 5).

    Examples
    --------
    >>> parabola = Polynomial(degree=2, weight=[0.0, 1.0], intercept=0.0)
    """

    degree: int = 2
    weight: Setting = None
    intercept: Setting = None

    def __post_init__(self) -> None:
        require_counts(self, "degree")
        check_settings(self, "weight", "intercept", positive=False)

    def bind(self, name: str, n_inputs: int, n_outputs: int) -> Callable[[], Function]:
        # Input 0 stands for a factor of 1, which gives the terms of lower degree.
        factors = list(combinations_with_replacement(range(n_inputs + 1), self.degree))[1:]
        columns = torch.tensor(factors).T.contiguous()
        shape = (len(factors), n_outputs) if n_outputs > 1 else (len(factors),)
        prior = self.weight
        if isinstance(prior, dist.Distribution) and not prior.shape():
            prior = prior.expand(shape)
        weight = Hyperparameter.of(f"{name}.weight", prior, _normal(1.0, *shape))
        intercept = Hyperparameter.of(f"{name}.intercept", self.intercept, _normal(5.0, n_outputs))

        def monomials(x: Tensor) -> Tensor:
            padded = torch.cat([x.new_ones(len(x), 1), x], -1)
            terms = padded.index_select(-1, columns[0])
            for column in columns[1:]:
                terms = terms * padded.index_select(-1, column)
            return terms

        def sample() -> Function:
            slopes, level = weight().expand(shape).reshape(-1, n_outputs), intercept()
            return lambda x: monomials(x) @ slopes + level

        return sample


@dataclass(frozen=True, eq=False)
class Linear(Mean, stored_as="means.Linear"):
    """m(x) = intercept + xᵀ weight: a `Polynomial` of degree 1.

    Examples
    --------
    >>> trend = Linear(weight=dist.Normal(0.0, 0.5))
    """

    weight: Setting = None
    intercept: Setting = None

    def __post_init__(self) -> None:
        check_settings(self, "weight", "intercept", positive=False)

    def bind(self, name: str, n_inputs: int, n_outputs: int) -> Callable[[], Function]:
        return Polynomial(1, self.weight, self.intercept).bind(name, n_inputs, n_outputs)


def _normal(sd: float, *shape: int) -> Any:
    return dist.Normal(torch.zeros(shape, dtype=torch.float64), torch.full(shape, sd).double())
