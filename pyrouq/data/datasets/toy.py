"""A sample from a known distribution, and that distribution."""

from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np
from scipy.special import entr

from pyrouq.data.frames import numeric_array
from pyrouq.errors import InputError


@dataclass(frozen=True, eq=False)
class Truth:
    """The exact distribution of y given x. What does not apply to a problem is None.

    Attributes
    ----------
    mean, sd
        ``(row,)``, or ``(row, output)``. All of `sd` is aleatoric.
    probs
        ``(row, class)``, with the classes in sorted order.
    correlation
        ``(row,)``, between the errors of two outputs.
    modes
        ``(row, mode)``, where the distribution has several.
    """

    mean: np.ndarray | None = None
    sd: np.ndarray | None = None
    probs: np.ndarray | None = None
    correlation: np.ndarray | None = None
    modes: np.ndarray | None = None

    @property
    def entropy(self) -> np.ndarray | None:
        """``(row,)``: of `probs`, in nats."""
        return None if self.probs is None else entr(self.probs).sum(-1)


@dataclass(frozen=True, eq=False)
class Toy:
    """Rows ``x``, of shape ``(row, feature)``, their targets ``y``, and the truth behind them."""

    x: np.ndarray
    y: np.ndarray
    exact: Callable[[np.ndarray], Truth] = field(repr=False)

    def truth(self, x: Any = None) -> Truth:
        """The distribution of y at these inputs; by default, at the sample's own."""
        values = self.x if x is None else np.atleast_1d(numeric_array(x, "x")).astype(np.float64)
        width = self.x.shape[1]
        if values.shape[1:] not in ((width,), () if width == 1 else None):
            raise InputError(f"x has shape {values.shape}, and this problem needs (row, {width}).")
        return self.exact(values.reshape(len(values), width))

    def __repr__(self) -> str:
        return f"Toy(x: {self.x.shape}, y: {self.y.shape})"


def generator(n: int, seed: int | None) -> np.random.Generator:
    """A private random stream for `n` rows."""
    if not isinstance(n, Integral) or n < 1:
        raise InputError(f"n={n!r}: give a whole number of rows, at least 1.")
    if seed is not None and (not isinstance(seed, Integral) or seed < 0):
        raise InputError(f"seed={seed!r}: give a whole number of at least 0, or None.")
    return np.random.default_rng(seed)
