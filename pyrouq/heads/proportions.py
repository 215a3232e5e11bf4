"""Targets on the simplex."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from pyrouq.core.cached import cached_property
from pyrouq.core.settings import require_positive
from pyrouq.data.batch import Batch
from pyrouq.data.target import Target, holds_labels
from pyrouq.heads import families
from pyrouq.heads.head import Head, require_rows
from pyrouq.protocols import Component, FromDistribution

_ROUNDING = 0.021


@dataclass(frozen=True, eq=False)
class Proportions(Head, stored_as="heads.Proportions"):
    """y ~ Dirichlet(c(x) softmax f(x)): shares that add up to 1, or for one column, a Beta.

    It needs one output for each column, and one for the concentration c (Ferrari and Cribari-Neto
    2004). Rows that miss 1 by rounding, up to 0.02, are rescaled.

    Parameters
    ----------
    zeros
        What a share of exactly 0 stands for, such as half the detection limit. The density there
        is 0 or infinite, so by default such a row is refused.

    Examples
    --------
    >>> Proportions().bind([[0.2, 0.3, 0.5], [0.1, 0.1, 0.8]]).n_outputs
    4
    """

    zeros: float | None = None

    scaling = "none"

    def __post_init__(self) -> None:
        require_positive(self, "zeros", below=0.5)

    def bind(self, y: Any, standardize: bool = True) -> Self:
        if holds_labels(y):
            return super().bind(y, standardize)
        bound = replace(self, target=Target.of_numbers(y, "none"))
        values = bound.target.read(y)
        needs = "the Proportions head needs shares from 0 to 1 that add up to 1 in each row"
        require_rows(_are_shares(values, bound.n_targets), values, y, needs)
        if self.zeros is None:
            needs = (
                "a share of 0 or 1 has no density. Say what 0 stands for: Proportions(zeros=1e-3)"
            )
            require_rows((values > 0) & (values < 1), values, y, needs)
        return bound

    @property
    def n_outputs(self) -> int:
        return self.n_targets + 1

    @property
    def locations(self) -> Tensor:
        return torch.eye(self.n_targets, self.n_outputs)

    @cached_property
    def _least_spread(self) -> Tensor:
        """A share's variance is at most 1 / 4c, which must not fall below the rounding error's."""
        return 4 * self._columns.noise_floor.min() ** 2

    def distribution(self, outputs: Tensor) -> Any:
        # In float64, since the normaliser is a small difference of large log gammas.
        logits, raw = outputs[..., :-1].double(), outputs[..., -1:].double()
        if self.n_targets == 1:
            logits = torch.cat([logits, torch.zeros_like(logits)], -1)
        total = 1 / ((-raw.clamp(-6, 30) - math.log(10)).exp() + self._least_spread)
        concentration = total * logits.softmax(-1) + 1e-6
        return (
            dist.Dirichlet(concentration)
            if self.n_targets > 1
            else families.Beta(*concentration.unbind(-1))
        )

    def component(self, outputs: Tensor, batch: Batch) -> Component:
        return _Shares(self.distribution(outputs), self)

    def observe(self, outputs: Tensor, batch: Batch) -> None:
        y = None if batch.y is None else self.inside(batch.y)
        pyro.sample("y", self.distribution(outputs), obs=y)

    def inside(self, y: Tensor) -> Tensor:
        """Shares with their zeros replaced, adding up to exactly 1."""
        y = y.double()
        if self.n_targets == 1:
            return y.where(y != 0, self.zeros or 0).where(y != 1, 1 - (self.zeros or 0))
        y = y.where(y != 0, self.zeros or 0)
        return y / y.sum(-1, keepdim=True)


def _are_shares(y: Tensor, columns: int) -> Tensor:
    valid = (y >= 0) & (y <= 1)
    return valid if columns == 1 else valid.all(-1) & ((y.sum(-1) - 1).abs() < _ROUNDING)


class _Shares(FromDistribution):
    def __init__(self, fn: Any, head: Proportions) -> None:
        super().__init__(fn)
        self.head = head

    def log_prob(self, y: Tensor) -> Tensor:
        log_prob = self.fn.log_prob(self.head.inside(y))
        return log_prob.where(_are_shares(y, self.head.n_targets) & log_prob.isfinite(), -torch.inf)
