"""The default net and its prior, chosen from the size of the data alone."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import pyro.distributions as dist
from torch import nn


def default_hidden(n_rows: int, n_features: int) -> tuple[int, ...]:
    """The widths of the hidden layers. For the same cost, depth gains more than width does."""
    if n_rows < 500:
        return (16, 16)
    return (16, 16, 16) if n_rows < 10_000 else (32, 32, 32)


def default_prior(name: str, shape: tuple[int, ...]) -> Any:
    """N(0, 1), narrowed where a unit sums so many inputs that it would always be saturated.

    The first layer narrows faster, as among many columns most say little.
    """
    if len(shape) < 2:
        return dist.Normal(0.0, 1.0)
    inputs = shape[1]
    sd = max(8 / inputs, math.sqrt(2 / inputs)) if name == "0.weight" else math.sqrt(16 / inputs)
    return dist.Normal(0.0, min(sd, 1.0))


def mlp(widths: Sequence[int], activation: Callable[[], nn.Module]) -> nn.Sequential:
    """Linear layers of these widths, inputs first, with an activation between each two."""
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])
