"""Heads that put a probability on one value: extra zeros, or a bound that y cannot pass.

A probability does not change with y's units as a density does. So these heads work in the user's
units, and the head inside them keeps its own standardised scale.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.nn.functional import softplus

from pyrouq.core.cached import cached_property
from pyrouq.core.handlers import unwrapped
from pyrouq.data.batch import Batch
from pyrouq.data.frames import as_frame
from pyrouq.data.rows import take_rows
from pyrouq.data.target import Target, holds_labels
from pyrouq.errors import InputError, UnsupportedError
from pyrouq.heads.censoring import Tails, log_tails
from pyrouq.heads.families import Average, spread_out
from pyrouq.heads.head import Head, example_distribution
from pyrouq.heads.wrapper import Wrapper
from pyrouq.protocols import Component, FromDistribution
from pyrouq.protocols.component import marginal_cdf


@dataclass(frozen=True, eq=False)
class _InUsersUnits(Wrapper):
    scaling = "none"

    def _around(self, head: Head) -> Self:
        n = head.n_targets
        unscaled = replace(head.target, loc=(0.0,) * n, scale=(1.0,) * n)
        return replace(self, head=head, target=unscaled)

    @cached_property
    def _units(self) -> tuple[Tensor, Tensor]:
        return Target.column_tensor(self.head.target.loc), self.head._columns.unit

    def distribution(self, outputs: Tensor) -> Any:
        return self.component(outputs, Batch()).distribution()


@dataclass(frozen=True, eq=False)
class ZeroInflated(_InUsersUnits, stored_as="heads.ZeroInflated"):
    """y is 0 with probability π(x), and otherwise comes from another head (Lambert 1992).

    Round a head for counts, it adds to that head's own zeros. Round one for amounts or shares, all
    the zeros are its own, and ``log_prob(0)`` is log π. It takes one target, and needs the inner
    head's outputs and then the logit of π. ``pred.draws`` has each draw's ``zero_probability``, π.

    Parameters
    ----------
    head
        Such as `Poisson`, `NegativeBinomial`, `Binomial`, `Gamma`, `LogNormal` or `Proportions`.

    Examples
    --------
    >>> from pyrouq.heads import Gamma
    >>> ZeroInflated(Gamma()).bind([0.0, 2.5, 0.0, 40.0]).n_outputs
    3
    """

    base: float = field(default=0.0, kw_only=True, repr=False)

    @cached_property
    def _counts(self) -> bool:
        return example_distribution(self.head).support.is_discrete

    def bind(self, y: Any, standardize: bool = True) -> Self:
        if holds_labels(y) or as_frame(y, "y").shape[1] > 1:
            raise InputError("The ZeroInflated head needs y to be one column of numbers.")
        others = np.flatnonzero(Target().read(y))
        if not len(others):
            raise InputError("y is 0 in every row, so there is nothing to learn of other values.")
        head = self.head.bind(take_rows(as_frame(y, "y"), others), standardize)
        fn = None if head.target.classes else example_distribution(head)
        if fn is None or getattr(fn.support, "lower_bound", -1) != 0 or head.not_a_likelihood:
            raise UnsupportedError(
                f"ZeroInflated needs a likelihood for values from 0 up, and {type(head).__name__} "
                "is none. Use Poisson, NegativeBinomial, Binomial, Gamma, LogNormal or Proportions."
            )
        return self._around(head)

    def centred(self, rows: Batch, standardize: bool) -> Self:
        assert rows.y is not None
        zeros, others = (self._columns.total(r, rows) + 0.5 for r in (rows.y == 0, rows.y != 0))
        # Counts have zeros of their own, so begin with half of them.
        base = float((zeros / (others + zeros) / (1 + self._counts)).logit()) * standardize
        return replace(super().centred(rows.take(rows.y != 0), standardize), base=base)

    def restrained(self, rows: Batch) -> Self:
        assert rows.y is not None
        return super().restrained(rows.take(rows.y != 0))

    @property
    def n_outputs(self) -> int:
        return self.head.n_outputs + 1

    check_outputs = Head.check_outputs

    def stand_in(self, n: int) -> Any:
        return self.head.stand_in(n).clamp_min(1e-3).ceil() if self._counts else super().stand_in(n)

    def component(self, outputs: Tensor, batch: Batch) -> Component:
        k = self.head.n_outputs
        inner = self.head.component(torch.cat([outputs[..., :k], outputs[..., k + 1 :]], -1), batch)
        scale = self._units[1].to(outputs.dtype)
        return _Inflated(_WithZeros(inner.distribution(), scale, outputs[..., k] + self.base))


class _Inflated(FromDistribution):
    def parameters(self) -> dict[str, Tensor]:
        return {**super().parameters(), "zero_probability": self.fn.logit.sigmoid()}


class _WithZeros(dist.TorchDistribution):
    """0 with probability sigmoid(logit), and otherwise `scale` times a value from `fn`."""

    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(self, fn: Any, scale: Tensor, logit: Tensor) -> None:
        self.fn, self.scale, self.logit, self.counts = fn, scale, logit, fn.support.is_discrete
        super().__init__(fn.batch_shape, validate_args=False)

    @property
    def support(self) -> Any:
        own = self.fn.support
        return own if self.counts or hasattr(own, "upper_bound") else dist.constraints.nonnegative

    def _inside(self, y: Tensor) -> Tensor:
        """y for `fn`. Where it has no density at 0, any value will do that keeps it finite."""
        return y if self.counts else (y / self.scale).where(y > 0, 0.5)

    def log_prob(self, value: Tensor) -> Tensor:
        other = self.fn.log_prob(self._inside(value)) - self.scale.log() - softplus(self.logit)
        zero = -softplus(-self.logit)
        return other.where(value != 0, zero + softplus(other - zero) if self.counts else zero)

    def log_tails(self, y: Tensor) -> Tails:
        below, above = log_tails(self.fn, self._inside(y))
        if not self.counts:
            below, above = below.where(y > 0, -1e3), above.where(y > 0, 0.0)
        zero, other = -softplus(-self.logit), -softplus(self.logit)
        return zero + softplus(other + below - zero), other + above

    def stretched(self, factor: Tensor, average: Average) -> "_WithZeros":
        return _WithZeros(self.fn.stretched(factor, average), self.scale, self.logit)

    def cdf(self, value: Tensor) -> Tensor:
        zero = self.logit.sigmoid()
        return zero + (1 - zero) * marginal_cdf(self.fn, value / self.scale)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        values = self.scale * self.fn.sample(sample_shape)
        return values.where(torch.rand_like(values) >= self.logit.sigmoid(), 0.0)

    @property
    def mean(self) -> Tensor:
        return (-self.logit).sigmoid() * self.scale * self.fn.mean

    @property
    def variance(self) -> Tensor:
        within = self.fn.variance + self.logit.sigmoid() * self.fn.mean**2
        return (-self.logit).sigmoid() * self.scale**2 * within


@dataclass(frozen=True, eq=False)
class Bounded(_InUsersUnits, stored_as="heads.Bounded"):
    """A Gaussian or Student-t head whose values past a bound count as on it (Tobin 1958).

    With no training row on a bound, the likelihood is the inner head's, and only predictions
    change. The automatic choice uses it for measurements that cannot be negative, and for shares.

    Attributes
    ----------
    lower, upper
        For each column, in the user's units. They may be infinite.
    reached
        Whether any training row is on a bound.
    """

    lower: tuple[float, ...] = (0.0,)
    upper: tuple[float, ...] = (math.inf,)
    reached: bool = field(default=True, kw_only=True, repr=False)

    @cached_property
    def _bounds(self) -> tuple[Tensor, Tensor]:
        return Target.column_tensor(self.lower), Target.column_tensor(self.upper)

    def centred(self, rows: Batch, standardize: bool) -> Self:
        assert rows.y is not None
        seen = rows.y.float()  # As a net sees them: 1 − 1e-9 is 1.
        reached = bool(((seen <= self._bounds[0]) | (seen >= self._bounds[1])).any())
        return replace(super().centred(rows, standardize), reached=reached)

    def _unbounded(self, outputs: Tensor, batch: Batch) -> Any:
        fn = unwrapped(self.head.component(outputs, batch).distribution())
        loc, scale = (t.to(outputs.dtype) for t in self._units)
        return _moved(fn, loc + scale * fn.loc, scale * fn.scale)

    def component(self, outputs: Tensor, batch: Batch) -> Component:
        fn = Clipped(self._unbounded(outputs, batch), *self._bounds)
        return FromDistribution(self._columns.joint(fn))

    def observe(self, outputs: Tensor, batch: Batch) -> None:
        if self.reached or batch.y is None:
            return super().observe(outputs, batch)
        pyro.sample("y", self._columns.joint(self._unbounded(outputs, batch)), obs=batch.y)


def _moved(fn: Any, loc: Tensor, scale: Tensor) -> Any:
    """A Normal or a Student-t like `fn`, with this location and scale."""
    return type(fn)(*((fn.df,) if hasattr(fn, "df") else ()), loc, scale)


class Clipped(dist.TorchDistribution):
    """A Normal or a Student-t, with what lies past each bound moved onto it."""

    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(self, fn: Any, lower: Tensor, upper: Tensor) -> None:
        self.fn, self.lower, self.upper = fn, lower.to(fn.loc.dtype), upper.to(fn.loc.dtype)
        super().__init__(fn.batch_shape, validate_args=False)

    @property
    def support(self) -> Any:
        return dist.constraints.interval(self.lower, self.upper)

    def log_prob(self, value: Tensor) -> Tensor:
        density, low, high = self.fn.log_prob(value), value <= self.lower, value >= self.upper
        # Training is traced, and cannot ask. Prediction can, and seldom needs the tails.
        if not torch.is_grad_enabled() and not (low | high).any():
            return density
        if isinstance(self.fn, dist.Normal):  # One tail in place of two, for speed.
            z = (value - self.fn.loc) / self.fn.scale
            tail = torch.special.log_ndtr(z.where(low, -z).double())
            return tail.to(density.dtype).where(low | high, density)
        below, above = log_tails(self.fn, value)
        return below.where(low, above).to(density.dtype).where(low | high, density)

    def log_tails(self, y: Tensor) -> Tails:
        return log_tails(self.fn, y)

    def stretched(self, factor: Tensor, average: Average) -> "Clipped":
        fn = _moved(self.fn, spread_out(self.fn.loc, factor, average), factor * self.fn.scale)
        return Clipped(fn, self.lower, self.upper)

    def cdf(self, value: Tensor) -> Tensor:
        return (
            marginal_cdf(self.fn, value).where(value >= self.lower, 0).where(value < self.upper, 1)
        )

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.fn.sample(sample_shape).clamp(self.lower, self.upper)

    @cached_property
    def _moments(self) -> tuple[Tensor, Tensor]:
        """From those of Z past each bound, where Y = loc + scale × Z.

        Beyond a, a t with ν degrees of freedom and density f has E Z = f(a) (ν + a²) / (ν − 1) and
        E Z² = (a (ν − 1) E Z + ν P(Z > a)) / (ν − 2). The Normal is the limit of large ν.
        """
        fn = self.fn
        r = 1 / fn.df if hasattr(fn, "df") else 0.0
        # About the clipped location, so that no large terms cancel where that is on a bound.
        centre = fn.loc.clamp(self.lower, self.upper)
        inside = centre == fn.loc
        first, second = torch.zeros_like(centre), inside / (1 - 2 * r + 0 * centre)
        for sign, bound in ((-1, self.lower), (1, self.upper)):
            if bound.isinf().all():
                continue
            a = ((bound - fn.loc) / fn.scale).abs().clamp_max(1e30)
            at = fn.loc - fn.scale * a
            mass = marginal_cdf(fn, at)
            mean = fn.log_prob(at).exp() * fn.scale * (1 + r * a**2) / (1 - r)
            square = (a * (1 - r) * mean + mass) / (1 - 2 * r)
            # E (Z − a)₊ and E (Z² − a²)₊, which the bound takes away; or, where the location is
            # past the bound, what reaches back over it.
            excess, past = (mean - a * mass).clamp_min(0), sign * (fn.loc - bound) > 0
            taken = square - a**2 * mass - 2 * sign * (centre - fn.loc) / fn.scale * excess
            first = first - sign * excess
            second = second + (square - 2 * a * mean + a**2 * mass).where(past, -taken)
        return centre + fn.scale * first, fn.scale**2 * (second - first**2).clamp_min(0)

    @property
    def mean(self) -> Tensor:
        return self._moments[0]

    @property
    def variance(self) -> Tensor:
        return self._moments[1]
