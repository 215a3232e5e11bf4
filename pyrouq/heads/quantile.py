"""Quantile regression."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from numbers import Real
from typing import Any, ClassVar

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.nn.functional import softplus

from pyrouq.core.cached import cached_property
from pyrouq.core.handlers import unwrapped
from pyrouq.data.batch import Batch
from pyrouq.errors import InputError
from pyrouq.heads.head import Head
from pyrouq.protocols import Component


@dataclass(frozen=True, eq=False)
class Quantile(Head, stored_as="heads.Quantile"):
    """Quantiles of y, trained by the pinball loss (Koenker and Bassett 1978). They never cross.

    It needs one output for each level and target: the middle quantile, and gaps that a softplus
    keeps positive. The loss is no likelihood, so samplers refuse this head. Its predictions have
    quantiles, intervals and a cdf, linear between the levels, and no density, mean or variance.

    Parameters
    ----------
    levels
        Two or more probabilities. A quantile outside their range is refused.

    Examples
    --------
    >>> Quantile([0.1, 0.5, 0.9]).bind([0.2, 0.9, 1.4]).n_outputs
    3
    """

    levels: Sequence[float] = (0.025, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.975)

    scaling = "affine"
    takes = ("offset",)
    in_units = ("loss_scale",)
    robust = True

    def __post_init__(self) -> None:
        given = list(self.levels) if hasattr(self.levels, "__iter__") else []
        levels = sorted(float(q) for q in given if isinstance(q, Real) and 0 < float(q) < 1)
        if len(levels) < max(2, len(given)) or any(a == b for a, b in pairwise(levels)):
            raise InputError(
                f"levels={self.levels!r}: give two or more different numbers between 0 and 1."
            )
        object.__setattr__(self, "levels", tuple(levels))

    @property
    def n_outputs(self) -> int:
        return len(self.levels) * self.n_targets

    @property
    def not_a_likelihood(self) -> str:
        return "the Quantile head's pinball loss is no density of y"

    def own_outputs(self) -> Tensor:
        # The loss has the units of y, so it takes a scale to weigh it against the prior.
        prior = dist.HalfNormal(1.0).expand([self.n_targets]).to_event(1)
        return pyro.sample("loss_scale", prior).log()

    @cached_property
    def _constants(self) -> tuple[Tensor, Tensor]:
        """The levels, and ``(gap, level)`` steps that lead out from the middle quantile.

        Gaps of 1 give the quantiles of a standard Normal.
        """
        levels = torch.tensor(self.levels, dtype=torch.float64)
        level, gap = torch.arange(len(levels)), torch.arange(len(levels) - 1).unsqueeze(-1)
        signs = (gap < level).double() - (gap < len(levels) // 2).double()
        return levels, signs * torch.special.ndtri(levels).diff().unsqueeze(-1)

    def distribution(self, outputs: Tensor) -> Any:
        middle, *gaps, log_scale = self._columns.split(outputs)
        levels, steps = (t.to(outputs.dtype) for t in self._constants)
        quantiles = middle.unsqueeze(-1) + (softplus(torch.stack(gaps, -1)) + 1e-6) @ steps
        scale = log_scale.clamp(-30, 30).exp() + self._columns.noise_floor.to(outputs.dtype) / 4
        return self._columns.joint(_Pinball(levels, quantiles, scale))

    def component(self, outputs: Tensor, batch: Batch) -> Component:
        return _Quantiles(self.distribution(self._columns.add_offset(outputs, batch)), self.levels)


class _Pinball(dist.TorchDistribution):
    """Its "log density" is the mean pinball loss, negated, as in an asymmetric Laplace.

    Its cdf joins the quantiles with straight lines, and goes on in exponential tails.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = dist.constraints.real

    def __init__(self, levels: Tensor, quantiles: Tensor, scale: Tensor) -> None:
        self.levels, self.quantiles, self.scale = levels, quantiles, scale
        super().__init__(quantiles.shape[:-1], validate_args=False)

    def log_prob(self, value: Tensor) -> Tensor:
        error = value.unsqueeze(-1) - self.quantiles
        loss = torch.maximum(self.levels * error, (self.levels - 1) * error)
        return -loss.mean(-1) / self.scale - self.scale.log()

    def cdf(self, value: Tensor) -> Tensor:
        q, p, y = self.quantiles, self.levels, value
        slopes = p.diff() / q.diff()
        passed = ((y.unsqueeze(-1) - q[..., :-1]) / q.diff()).clamp(0, 1)
        inside = p[0] + (p.diff() * passed).sum(-1)
        below = p[0] * ((y - q[..., 0]) * slopes[..., 0] / p[0]).exp()
        above = 1 - (1 - p[-1]) * ((q[..., -1] - y) * slopes[..., -1] / (1 - p[-1])).exp()
        return below.where(y < q[..., 0], above.where(y > q[..., -1], inside))

    def icdf(self, value: Tensor) -> Tensor:
        q, p, u = self.quantiles, self.levels, value
        runs = q.diff() / p.diff()
        passed = ((u.unsqueeze(-1) - p[:-1]) / p.diff()).clamp(0, 1)
        inside = q[..., 0] + (q.diff() * passed).sum(-1)
        below = p[0] * runs[..., 0] * (u / p[0]).clamp_max(1).log()
        above = (1 - p[-1]) * runs[..., -1] * ((1 - u) / (1 - p[-1])).clamp_max(1).log()
        return inside + below - above

    def sample(self, sample_shape: Any = ()) -> Tensor:
        uniform = torch.rand((*sample_shape, *self.batch_shape), dtype=self.quantiles.dtype)
        return self.icdf(uniform.clamp_min(1e-12))


class _Quantiles(Component):
    reason = "the Quantile head learns quantiles only; use quantile(0.5) or interval()"

    def __init__(self, fn: Any, levels: Sequence[float]) -> None:
        self.fn, self.quantile_range = fn, (levels[0], levels[-1])
        self.own_axes = {"quantile": {"level": levels}}

    def distribution(self) -> Any:
        return self.fn

    def parameters(self) -> dict[str, Tensor]:
        quantiles = unwrapped(self.fn).quantiles
        return {"middle_quantile": quantiles[..., quantiles.shape[-1] // 2], "quantile": quantiles}

    def cdf(self, y: Tensor) -> Tensor:
        return unwrapped(self.fn).cdf(y)
