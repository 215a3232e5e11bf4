"""Gaussian noise: constant, changing with the input, or correlated between targets."""

from abc import abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, Self

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from pyrouq.core.cached import cached_property
from pyrouq.core.handlers import unwrapped
from pyrouq.core.settings import require_one_of, require_positive
from pyrouq.data.batch import Batch
from pyrouq.data.target import Target
from pyrouq.errors import InputError, UnsupportedError
from pyrouq.heads.head import Head
from pyrouq.protocols import Component, FromDistribution


@dataclass(frozen=True, eq=False)
class _Normal(Head):
    """y ~ Normal(mean + offset, √(sd² + y_sd²))."""

    scaling = "affine"
    takes = ("y_sd", "offset")

    @abstractmethod
    def mean_and_sd(self, outputs: Tensor) -> tuple[Tensor, Tensor]: ...

    def distribution(self, outputs: Tensor) -> Any:
        return self._columns.joint(dist.Normal(*self.mean_and_sd(outputs)))

    def component(self, outputs: Tensor, batch: Batch) -> Component:
        fn = self.distribution(self._columns.add_offset(outputs, batch))
        if batch.y_sd is None:
            return FromDistribution(fn)
        normal = self._normal(fn, "y_sd=")
        error = self._columns.on_model_scale(batch.y_sd, normal.scale)
        measured = dist.Normal(normal.loc, torch.sqrt(normal.scale**2 + error**2))
        return FromDistribution(self._columns.joint(measured))

    def _normal(self, fn: Any, needed_by: str) -> Any:
        """`fn` as a Normal, which a subclass's `distribution` need not be."""
        if not isinstance(normal := unwrapped(fn), torch.distributions.Normal):
            raise UnsupportedError(
                f"{needed_by} needs a Normal distribution, and the {type(self).__name__} head "
                f"gives a {type(normal).__name__}. Drop it."
            )
        return normal


@dataclass(frozen=True, eq=False)
class Gaussian(_Normal, stored_as="heads.Gaussian"):
    """y ~ Normal(f(x), σ), with one σ for all rows. It needs one output for each target.

    Parameters
    ----------
    noise_sd
        A number is the known σ, in the target's units. A Pyro distribution is the prior of the
        site ``noise_sd``, on the standardised scale; by default, half-normal and as wide as y.
        An inferred σ has the target's rounding error added in quadrature.
    multiplicative
        Add noise in proportion to the mean: the variance is σ² + (r f(x))², with a site
        ``relative_sd`` for r.

    Examples
    --------
    >>> import torch
    >>> head = Gaussian(noise_sd=0.5).bind([1.0, 2.0, 4.0], standardize=False)
    >>> head.distribution(head.extend(torch.zeros(2, 1))).stddev
    tensor([0.5000, 0.5000])
    """

    noise_sd: Any = None
    multiplicative: bool = False
    spread: tuple[float, ...] = field(default=(1.0,), kw_only=True, repr=False)

    def __post_init__(self) -> None:
        require_one_of(self, "multiplicative", (True, False))
        if not isinstance(self.noise_sd, dist.Distribution):
            require_positive(self, "noise_sd")
        elif getattr(self.noise_sd.support, "lower_bound", -1) < 0:
            raise InputError("The prior on noise_sd allows values below 0: try HalfNormal(1.0).")

    def centred(self, rows: Batch, standardize: bool) -> Self:
        left = Target.of_numbers(self._columns.less_offset(rows), weights=rows.weights)
        spread = (1.0,) if standardize else left.scale
        return replace(super().centred(rows, standardize), spread=spread)

    @property
    def n_outputs(self) -> int:
        return self.n_targets

    @property
    def _known(self) -> bool:
        return self.noise_sd is not None and not isinstance(self.noise_sd, dist.Distribution)

    @cached_property
    def _constants(self) -> tuple[Tensor, ...]:
        """The width of σ's prior, the known σ, and the user's 0, all on the model's scale."""
        known = self.noise_sd if self._known else 1.0
        zero = -Target.column_tensor(self.target.loc) / self._columns.unit
        return Target.column_tensor(self.spread), known / self._columns.unit, zero

    def own_outputs(self) -> Tensor | None:
        priors = {}
        if not self._known:
            width = self._constants[0].to(torch.get_default_dtype())
            priors["noise_sd"] = self.noise_sd or dist.HalfNormal(width)
        if self.multiplicative:
            priors["relative_sd"] = dist.HalfNormal(0.5)
        own = [pyro.sample(n, p.expand([self.n_targets]).to_event(1)) for n, p in priors.items()]
        return (torch.cat(own) if len(own) > 1 else own[0]).log() if own else None

    def mean_and_sd(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        mean, *logs = self._columns.split(outputs)
        _, known, zero = (t.to(mean.dtype) for t in self._constants)
        variances = [(2 * log.clamp(-30, 30)).exp() for log in logs]
        floor = self._columns.noise_floor
        variance = known**2 if self._known else variances[0] + floor.to(mean.dtype) ** 2
        if self.multiplicative:
            variance = variance + variances[-1] * (mean - zero) ** 2
        return mean, variance.sqrt()


@dataclass(frozen=True, eq=False)
class Heteroscedastic(_Normal, stored_as="heads.Heteroscedastic"):
    """y ~ Normal(μ(x), σ(x)), with σ kept above the target's rounding error.

    It needs two outputs for each target: all the means, then all the raw sds (Nix and Weigend
    1994). An optimiser can explain a poor mean away with a large σ. The two options guard against
    that. They change gradients and no values, so they are no likelihood, and samplers refuse them.

    Parameters
    ----------
    beta
        Weight each row's gradient by σ^(2β), scaled to average 1: the β-NLL of Seitzer et al.
        (2022). 0 is the likelihood, and 1 trains the mean by least squares.
    faithful
        Train the mean by least squares, and let σ's gradient reach only the last linear layer
        (Stirn et al. 2023).

    Examples
    --------
    >>> Heteroscedastic(beta=0.5).bind([1.0, 2.5, 4.0]).n_outputs
    2
    """

    beta: float = 0.0
    faithful: bool = False

    def __post_init__(self) -> None:
        require_one_of(self, "faithful", (True, False))
        if not (isinstance(self.beta, int | float) and 0 <= self.beta <= 1):
            raise InputError(f"Heteroscedastic(beta={self.beta!r}): beta must be from 0 to 1.")
        if self.beta and self.faithful:
            raise InputError("beta= and faithful= are two cures for one fault: choose one.")

    @property
    def n_outputs(self) -> int:
        return 2 * self.n_targets

    @property
    def n_leading(self) -> int | None:
        return self.n_targets if self.faithful else None

    @property
    def not_a_likelihood(self) -> str | None:
        option = "faithful=True" if self.faithful else f"beta={self.beta}" if self.beta else None
        return option and f"Heteroscedastic({option}) reweights the likelihood's gradients"

    def mean_and_sd(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        mean, raw_sd = self._columns.split(outputs)
        return mean, self._columns.noise_sd(raw_sd)

    def observe(self, outputs: Tensor, batch: Batch) -> None:
        if not (self.beta or self.faithful):
            return super().observe(outputs, batch)
        normal = self._normal(self.component(outputs, batch).distribution(), "beta= or faithful=")
        mean, sd = normal.loc, normal.scale
        weight = sd.detach() ** (2 if self.faithful else 2 * self.beta)
        # Unnormalised, a small σ would shrink the data's pull against the prior's.
        weight = weight / weight.mean(-2 if self.n_targets > 1 else -1, keepdim=True)
        mean = _with_gradient_times(weight, mean)
        sd = sd if self.faithful else _with_gradient_times(weight, sd)
        pyro.sample("y", self._columns.joint(dist.Normal(mean, sd)), obs=batch.y)


def _with_gradient_times(weight: Tensor, value: Tensor) -> Tensor:
    return value.detach() + weight * (value - value.detach())


@dataclass(frozen=True, eq=False)
class MultivariateGaussian(Head, stored_as="heads.MultivariateGaussian"):
    """y ~ Normal(μ(x), L(x) L(x)ᵀ), with a covariance that changes with the input (Williams 1996).

    For d targets it needs d means, d raw sds s, and the d(d − 1)/2 entries below the diagonal of
    a unit triangular U, with L = diag(s) U. ``pred.draws`` has each draw's ``correlation``.

    Examples
    --------
    >>> MultivariateGaussian().bind([[0.1, 1.0], [0.5, 0.3], [0.2, 0.9]]).n_outputs
    5
    """

    scaling = "affine"
    takes = ("y_sd", "offset")

    @property
    def n_outputs(self) -> int:
        if self.n_targets < 2:
            raise InputError(
                "y has one column, so no correlations: use uq.heads.Heteroscedastic()."
            )
        return self.n_targets * (self.n_targets + 3) // 2

    @cached_property
    def _below(self) -> Tensor:
        """Spreads the entries below the diagonal over a flattened matrix."""
        d = self.n_targets
        rows, columns = torch.tril_indices(d, d, -1)
        return torch.nn.functional.one_hot(rows * d + columns, d * d).double()

    def _mean_and_factor(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        d = self.n_targets
        mean, raw_sd, below = outputs[..., :d], outputs[..., d : 2 * d], outputs[..., 2 * d :]
        unit = (below @ self._below.to(below.dtype)).unflatten(-1, (d, d)) + torch.eye(d).to(below)
        return mean, self._columns.noise_sd(raw_sd).unsqueeze(-1) * unit

    def distribution(self, outputs: Tensor) -> Any:
        mean, factor = self._mean_and_factor(outputs)
        return dist.MultivariateNormal(mean, scale_tril=factor)

    def component(self, outputs: Tensor, batch: Batch) -> Component:
        mean, factor = self._mean_and_factor(self._columns.add_offset(outputs, batch))
        if batch.y_sd is not None:
            mean, factor = mean.double(), factor.double()
            error = torch.diag_embed(self._columns.on_model_scale(batch.y_sd, mean) ** 2)
            factor = torch.linalg.cholesky(factor @ factor.mT + error)
        return _Correlated(dist.MultivariateNormal(mean, scale_tril=factor))


class _Correlated(FromDistribution):
    def __init__(self, fn: Any) -> None:
        super().__init__(fn)
        self.own_axes = {"correlation": {"other_output": None}}

    def parameters(self) -> dict[str, Tensor]:
        sd = self.fn.stddev
        correlation = self.fn.covariance_matrix / (sd.unsqueeze(-1) * sd.unsqueeze(-2))
        return {**super().parameters(), "correlation": correlation}
