"""One sparse GP layer: its sites, its marginals at rows, and the guide's Gaussian for it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor

from pyrouq.core.cached import cached_property
from pyrouq.core.storable import Storable
from pyrouq.gp.hyperparameters import Space, log_normal
from pyrouq.gp.inducing import Basis, Grid, InducingPoints, Residual
from pyrouq.gp.kernels import AnyKernel, Covariance, SquaredExponential

GUIDE = "gaussian"
"""The key under which a guide leaves its `Gaussian` in a site's ``infer``."""

_MOST_EXACT_OUTPUTS = 2
_GROUPS = 16


class Marginals(NamedTuple):
    """A layer at some rows: `mean` is ``(row, output)``; `var` and `nugget` broadcast to it."""

    mean: Tensor
    var: Tensor
    nugget: Tensor
    residual: Residual


@dataclass(frozen=True, eq=False)
class Layer(Storable, stored_as="gp.Layer"):
    """f(x) = x skip + k(x, z) L⁻ᵀ v + a residual, with v ~ Normal(0, I) and L Lᵀ = k(z, z).

    Attributes
    ----------
    prefix
        What the names of its sites start with.
    skip
        ``(input, output)``, fixed. The last layer has none.
    default_kernel
        Its kernel, if the user named none.
    """

    prefix: str
    space: Space
    support: InducingPoints | Grid
    n_outputs: int
    skip: Tensor | None = None
    default_kernel: AnyKernel = field(default_factory=SquaredExponential)

    @property
    def site(self) -> str:
        return f"{self.prefix}inducing"

    @cached_property
    def _prior(self) -> Any:
        zeros = torch.zeros(self.n_outputs, self.support.size, dtype=torch.float64)
        return dist.Normal(zeros, 1.0).to_event(2)

    @cached_property
    def _amplitude_prior(self) -> Any:
        return log_normal(torch.zeros(self.n_outputs), 1.5).to_event(1)

    def sample(self, kernel: Callable[[], Covariance], integrate: bool) -> "LayerDraw":
        """Sample the layer's sites. With `integrate`, work from its guide's Gaussian, if any.

        That leaves the expected ELBO as it was, and takes most of the noise out of its gradient.
        """
        covariance = kernel()
        with poutine.trace() as seen:
            values = pyro.sample(self.site, self._prior)
        guide = seen.trace.nodes[self.site]["infer"].get(GUIDE) if integrate else None
        if guide is not None:
            # Swaps the draw's log prior for its mean under the guide.
            swap = 0.5 * (values.square().sum() - guide.mean_square())
            pyro.factor(f"{self.site}_expected_prior", swap)
        basis = self.support.basis(self.site, covariance)
        return LayerDraw(self, covariance, basis, values, self._amplitude(), guide)

    def _amplitude(self) -> Tensor | float:
        """Lets some hidden outputs bend while the rest stay linear, for no further algebra."""
        if self.skip is None or self.n_outputs == 1:
            return 1.0
        return pyro.sample(f"{self.prefix}amplitude", self._amplitude_prior)


@dataclass(frozen=True, eq=False)
class LayerDraw:
    """A layer with values for its sites."""

    layer: Layer
    covariance: Covariance
    basis: Basis
    values: Tensor
    amplitude: Tensor | float
    guide: "Gaussian | None"

    def __call__(self, x: Tensor) -> Marginals:
        basis, residual = self.basis(x)
        var, skip = residual.variance(), self.layer.skip
        if self.guide is None:
            mean = basis @ self.values.T
        elif self.layer.n_outputs <= _MOST_EXACT_OUTPUTS:
            mean, spread = self.guide.moments(basis)
            var = var + spread
        else:
            mean = self.guide.row_draws(basis)
        nugget = self.covariance.nugget(x)[:, None]
        if skip is None:
            return Marginals(mean, var, nugget, residual)
        squared = self.amplitude**2
        return Marginals(
            x @ skip + self.amplitude * mean, squared * var, squared * nugget, residual
        )

    def centred(self, x: Tensor) -> Tensor:
        """``(row, output)``: its mean given its values, less that mean's average at its points."""
        assert isinstance(self.layer.support, InducingPoints)
        at_rows, at_points = (self.basis(rows)[0] for rows in (x, self.layer.support.locations))
        return (at_rows - at_points.mean(0)) @ self.values.T

    def marginals(self, h: Tensor) -> list[Tensor]:
        """The mean, variance and nugget at inputs ``(sample, row, input)``, shaped like them."""
        at = self(h.flatten(0, 1))
        return [t.reshape(*h.shape[:2], -1) for t in (at.mean, at.var, at.nugget)]

    def draw(self, h: Tensor, noise: Tensor) -> Tensor:
        """``(sample, row, output)``: a draw from each row's marginal, by reparameterisation."""
        mean, var, nugget = self.marginals(h)
        return mean + (var + nugget).sqrt() * noise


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
