"""A full-rank Gaussian over a layer's whitened values, and the draws and moments it implies."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_GROUPS = 16


class Gaussian(NamedTuple):
    """v = loc + scale · (I + lower) ε for each output, with ε ~ Normal(0, I).

    With each row of the factor measured in its own `scale`, one learning rate suits the values
    that the data pin down and those that they leave alone.

    Attributes
    ----------
    loc, log_scale
        ``(output, value)``.
    lower
        ``(output, value, value)``, zero on and above the diagonal; or None, for a diagonal one.
    """

    loc: Tensor
    log_scale: Tensor
    lower: Tensor | None = None

    @classmethod
    def of(cls, loc: Tensor, scale_tril: Tensor) -> "Gaussian":
        scale = scale_tril.diagonal(dim1=-2, dim2=-1)
        return cls(loc, scale.log(), (scale_tril / scale[..., None]).tril(-1))

    def sample(self) -> tuple[Tensor, Tensor]:
        """One draw ``(output, value)``, and its log density."""
        noise = torch.randn(*self.loc.shape, 1, dtype=self.loc.dtype)
        constant = 0.5 * noise.numel() * math.log(2 * math.pi)
        log_density = -0.5 * noise.square().sum() - self.log_scale.sum() - constant
        return self._draws(noise)[..., 0], log_density

    def _draws(self, noise: Tensor) -> Tensor:
        noise = noise if self.lower is None else noise + self.lower @ noise
        return self.loc[..., None] + self.log_scale.exp()[..., None] * noise

    def mean_square(self) -> Tensor:
        """E |v|², over all outputs."""
        spread = 1 if self.lower is None else 1 + self.lower.square().sum(-1)
        return (self.loc.square() + (2 * self.log_scale).exp() * spread).sum()

    def moments(self, basis: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the variance of ``basis @ v``, each ``(row, output)``."""
        scale = self.log_scale.exp()
        if self.lower is None:
            return basis @ self.loc.T, basis.square() @ scale.square().T
        roots = scale[..., None] * self.lower + scale.diag_embed()
        variances = [(basis @ root).square().sum(-1) for root in roots]
        return basis @ self.loc.T, torch.stack(variances, -1)

    def row_draws(self, basis: Tensor) -> Tensor:
        """``basis @ v``, ``(row, output)``, with a separate draw of v for each group of rows.

        It removes most of the noise that one shared draw adds to a gradient. A draw for each row
        would cost a product of rows × values² for each output, and this costs next to nothing.
        """
        rows, size = basis.shape
        values = self._draws(torch.randn(*self.loc.shape, _GROUPS, dtype=basis.dtype))
        if rows % _GROUPS:
            basis = torch.cat([basis, basis.new_zeros(-rows % _GROUPS, size)])
        return (basis.reshape(_GROUPS, -1, size) @ values.permute(2, 1, 0)).flatten(0, 1)[:rows]
