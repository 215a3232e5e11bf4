"""How many draws an approximation keeps, and the normal noise behind them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pyrouq.data.limits import require_room_for_draws

_VALUES_KEPT = 20_000_000


class Pushforward(NamedTuple):
    """A posterior as a function from ``(draw, size)`` standard normals to ``(draw, ...)`` sites."""

    size: int
    draw: Callable[[Tensor], dict[str, Tensor]]


def draw_count(asked: int | None, values: int) -> int:
    """By default 1,000, or as few as 32 where each draw has very many values."""
    count = asked or min(1000, max(32, _VALUES_KEPT // max(values, 1) // 2 * 2))
    require_room_for_draws(count, max(values, 1))
    return count


def balanced_normal(draws: int, size: int) -> Tensor:
    """``(draw, size)`` in pairs ±ε, so that the mean of anything linear in them has no error.

    Where there are enough pairs, their covariance is made exactly I, so nor has its variance.
    """
    half = torch.randn(-(-draws // 2), size)
    if len(half) >= size:
        basis, triangle = torch.linalg.qr(half)
        half = basis * triangle.diagonal().sign() * len(half) ** 0.5
    # In this order, an even thinning keeps both of a pair.
    return torch.cat([half, -half])[:draws]
