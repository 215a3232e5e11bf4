"""One sparse GP: whitened values, a kernel that all its outputs share, and a linear skip."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor

from pyrouq.gp.gaussian import Gaussian
from pyrouq.gp.hyperparameters import Space, log_normal
from pyrouq.gp.kernels.kernel import Covariance
from pyrouq.gp.remainder import Remainder
from pyrouq.gp.support import Basis, Grid, InducingPoints
from pyrouq.runtime.storable import Storable

GUIDE = "gaussian"
"""The key under which a guide leaves its `Gaussian` in a site's ``infer``."""

_MOST_EXACT_OUTPUTS = 2


class Marginals(NamedTuple):
    """A layer at some rows: `mean` is ``(row, output)``; `var` and `nugget` broadcast to it."""

    mean: Tensor
    var: Tensor
    nugget: Tensor
    remainder: Remainder


@dataclass(frozen=True, eq=False)
class Layer(Storable):
    """f(x) = x skip + k(x, z) L⁻ᵀ v + a remainder, with v ~ Normal(0, I) and L Lᵀ = k(z, z).

    Attributes
    ----------
    prefix
        What the names of its sites start with.
    skip
        ``(input, output)``, fixed. The last layer has none.
    """

    prefix: str
    space: Space
    support: InducingPoints | Grid
    n_outputs: int
    skip: Tensor | None = None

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
    guide: Gaussian | None

    def __call__(self, x: Tensor) -> Marginals:
        basis, remainder = self.basis(x)
        var, skip = remainder.variance(), self.layer.skip
        if self.guide is None:
            mean = basis @ self.values.T
        elif self.layer.n_outputs <= _MOST_EXACT_OUTPUTS:
            mean, spread = self.guide.moments(basis)
            var = var + spread
        else:
            mean = self.guide.row_draws(basis)
        nugget = self.covariance.nugget(x)[:, None]
        if skip is None:
            return Marginals(mean, var, nugget, remainder)
        squared = self.amplitude**2
        return Marginals(
            x @ skip + self.amplitude * mean, squared * var, squared * nugget, remainder
        )
