"""Hyperparameters: each is a fixed value, a Pyro prior, or None for a default prior."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from pyrouq.core import handlers
from pyrouq.core.cached import cached_property
from pyrouq.core.storable import Storable
from pyrouq.data.frames import listing
from pyrouq.errors import InputError

Setting = Any
"""A number, a sequence of numbers, a Pyro distribution, or None."""


@dataclass(frozen=True, eq=False)
class Space(Storable, stored_as="gp.Space"):
    """The inputs of one GP, as far as its kernel and mean need to know them.

    Attributes
    ----------
    names
        One for each input.
    unit
        The user's units in one unit of each input. Lengths are stated in the user's units.
    spread
        The sd of each input, in the user's units. Default priors on lengths follow it.
    variance
        Where the default prior on a kernel's variance is centred.
    fixed_variance
        Whether a lone kernel's variance is that number by default, and has no prior.
    """

    names: tuple[str, ...]
    unit: Tensor
    spread: Tensor
    variance: float = 1.0
    fixed_variance: bool = False

    @classmethod
    def plain(cls, width: int) -> "Space":
        """Inputs that have no units and are of order 1, as a hidden layer's are."""
        ones = torch.ones(width, dtype=torch.float64)
        return cls(tuple(map(str, range(width))), ones, ones)

    @cached_property
    def log_spread(self) -> Tensor:
        return self.spread.log()

    def positions(self, columns: Any, owner: str) -> list[int]:
        """Where the columns that are given by name or by position lie among the inputs.

        A column of categories stands for all of its inputs, which are named ``column=level``.
        """
        found = []
        for column in [columns] if np.ndim(columns) == 0 else columns:
            if isinstance(column, str) and column in self.names:
                found.append(self.names.index(column))
            elif levels := [i for i, n in enumerate(self.names) if n.startswith(f"{column}=")]:
                found += levels
            elif isinstance(column, int | np.integer) and 0 <= column < len(self.names):
                found.append(int(column))
            else:
                raise InputError(
                    f"{owner}(columns=) has {column!r}, which is not an input. Give positions "
                    f"below {len(self.names)}, or names from {list(self.names)}."
                )
        if not found:
            raise InputError(f"{owner}(columns=) is empty: name an input, or leave it out for all.")
        return found

    def take(self, positions: list[int]) -> "Space":
        names = tuple(self.names[i] for i in positions)
        return replace(self, names=names, unit=self.unit[positions], spread=self.spread[positions])


@dataclass(frozen=True, eq=False)
class Hyperparameter:
    """A setting sized for the data. Calling it gives its value, from its site if it has a prior."""

    name: str
    value: Any

    @classmethod
    def of(
        cls, name: str, setting: Setting, default: Any, inputs: tuple[str, ...] = ()
    ) -> "Hyperparameter":
        """`default` is a prior of the full shape. A setting has that shape, or is one for all."""
        value: Any = default if setting is None else setting
        has_prior = isinstance(value, torch.distributions.Distribution)
        value = _in_double(value) if has_prior else torch.as_tensor(value, dtype=torch.float64)
        shape = value.batch_shape + value.event_shape if has_prior else value.shape
        if shape not in ((), (1,), default.batch_shape):
            each = f", for {listing(inputs)}" if inputs and default.batch_shape else ""
            raise InputError(
                f"{name} has shape {tuple(shape)}, but needs one value for all, or shape "
                f"{tuple(default.batch_shape)}{each}."
            )
        return cls(name, value.to_event() if has_prior else value)

    def __call__(self) -> Tensor:
        if isinstance(self.value, Tensor):
            return self.value
        return pyro.sample(self.name, self.value)


def column_sds(x: Tensor) -> Tensor:
    """Each column's sd, or 1 where it is constant."""
    sd = x.std(0, correction=0)
    return sd.where(sd > 1e-12 * x.abs().amax(0), 1.0)


def _in_double(part: Any) -> Any:
    """A copy of a prior with float64 parameters, since its site takes their precision."""
    if isinstance(part, Tensor):
        return part.double() if part.is_floating_point() else part
    if not isinstance(part, torch.distributions.Distribution):
        return part
    twin = copy.copy(part)
    vars(twin).update({name: _in_double(value) for name, value in vars(part).items()})
    return twin


def log_normal(log_median: Tensor | float, sd: float = 1.0) -> Any:
    log_median = torch.as_tensor(log_median, dtype=torch.float64)
    return dist.LogNormal(log_median, torch.full_like(log_median, sd))


def check_settings(owner: Any, *names: str, positive: bool = True) -> None:
    """Each named attribute is None, finite numbers or a Pyro prior, and positive if it must be."""
    for name in names:
        value = getattr(owner, name)
        if value is not None and not _is_valid(value, positive):
            kind = ("positive numbers", "LogNormal") if positive else ("finite numbers", "Normal")
            raise InputError(
                f"{type(owner).__name__}({name}={value!r}): {name} takes {kind[0]}, or a prior on "
                f"them from pyro.distributions, such as {kind[1]}(0.0, 1.0)."
            )


def _is_valid(value: Setting, positive: bool) -> bool:
    if isinstance(value, torch.distributions.Distribution):
        support: Any = handlers.elementwise(value.support)
        lower = torch.as_tensor(getattr(support, "lower_bound", -torch.inf))
        in_range = not positive or bool((lower >= 0).all())
        return hasattr(value, "to_event") and not support.is_discrete and in_range
    try:
        numbers = torch.as_tensor(value, dtype=torch.float64)
    except (TypeError, ValueError):
        return False
    return bool(numbers.isfinite().all() and (not positive or (numbers > 0).all()))
