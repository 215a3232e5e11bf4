"""Several targets with correlated errors."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from pyrouq.data.batch import Batch
from pyrouq.errors import InputError
from pyrouq.heads.head import Head
from pyrouq.heads.noise import noise_sd
from pyrouq.protocols import Component, FromDistribution


@dataclass(frozen=True, eq=False)
class MultivariateGaussian(Head):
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
        return mean, noise_sd(raw_sd, self.floor).unsqueeze(-1) * unit

    def distribution(self, outputs: Tensor) -> Any:
        mean, factor = self._mean_and_factor(outputs)
        return dist.MultivariateNormal(mean, scale_tril=factor)

    def component(self, outputs: Tensor, batch: Batch) -> Component:
        mean, factor = self._mean_and_factor(self.shifted(outputs, batch))
        if batch.y_sd is not None:
            mean, factor = mean.double(), factor.double()
            error = torch.diag_embed(self.on_model_scale(batch.y_sd, mean) ** 2)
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
