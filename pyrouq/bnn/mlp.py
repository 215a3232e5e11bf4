"""The default net and its prior, chosen from the size of the data alone."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import pyro.distributions as dist
from torch import nn


def default_hidden(n_rows: int, n_features: int) -> tuple[int, ...]:
    """The widths of the hidden layers."""
    return (16, 16)


def default_prior(name: str, shape: tuple[int, ...]) -> Any:
    return dist.Normal(0.0, 1.0)


def mlp(widths: Sequence[int], activation: Callable[[], nn.Module]) -> nn.Sequential:
    """Linear layers of these widths, inputs first, with an activation between each two."""
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])
