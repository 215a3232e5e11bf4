"""What stays unknown about a GP once some of its values are given."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pyrouq.gp.kernels.kernel import Covariance

_LEAST_VARIANCE = 1e-14


@dataclass(frozen=True, eq=False)
class Remainder:
    """A zero-mean Gaussian at the rows of `x`, with covariance k(x, x) − A Aᵀ.

    Attributes
    ----------
    explained
        A = k(x, z) L⁻ᵀ, ``(row, given value)``, where L Lᵀ is the covariance of the given values:
        the observations of an exact GP, or the inducing values of a sparse one.
    """

    covariance: Covariance
    x: Tensor
    explained: Tensor

    def variance(self) -> Tensor:
        """``(row, 1)``, and positive whatever the rounding."""
        variance = self.covariance.diagonal(self.x) - self.explained.square().sum(-1)
        return variance.clamp_min(_LEAST_VARIANCE)[:, None]

    def columns(self, rows: slice) -> Tensor:
        """The covariance of every row with these."""
        prior = self.covariance.between(self.x, self.x[rows])
        return prior - self.explained @ self.explained[rows].T

    def correlation(self, row: int) -> Tensor:
        """``(row,)``: the correlation of every row with this one."""
        sd = self.variance()[:, 0].sqrt()
        return (self.columns(slice(row, row + 1))[:, 0] / (sd * sd[row])).clamp(-1, 1)

    def draw(self, n_outputs: int) -> Tensor:
        """``(row, output)``: a draw that is joint over the rows."""
        jitter = 1e-9 * self.covariance.diagonal(self.x) + _LEAST_VARIANCE
        root = torch.linalg.cholesky(self.columns(slice(None)) + jitter.diag_embed())
        return root @ torch.randn(len(self.x), n_outputs, dtype=self.x.dtype)


@dataclass(frozen=True)
class Residuals:
    """How a GP is to draw its remainders at prediction. It travels in `Batch.shared`.

    Attributes
    ----------
    samples
        How many draws of the hidden layers' remainders to average, for each posterior draw.
    joint
        Draw every remainder jointly over the rows, so that the outputs are one function.
    """

    samples: int = 1
    joint: bool = False

    @classmethod
    def of(cls, shared: object) -> "Residuals":
        return shared if isinstance(shared, cls) else cls()


def spread(variance: Tensor) -> Tensor:
    """A variance as an output, which is squared where it is used, so any real value is valid.

    A log would serve too, but its tangent, which Laplace predicts with, turns a tiny variance that
    changes fast into a huge one.
    """
    return variance.clamp_min(_LEAST_VARIANCE).sqrt()
