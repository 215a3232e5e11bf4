"""One Gaussian process, exact or sparse."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from pyrouq.errors import InputError
from pyrouq.gp import binding
from pyrouq.gp.bound import BoundGP
from pyrouq.gp.layer import Layer
from pyrouq.heads import Head
from pyrouq.protocols import Model
from pyrouq.runtime.settings import require_one_of


@dataclass(frozen=True, eq=False)
class GP(Model):
    """A Gaussian process.

    Without `inducing` it is exact: the function is integrated out, and a method infers only the
    hyperparameters (Rasmussen and Williams 2006, Gaussian Processes for Machine Learning). With
    it, the function is carried by its whitened values at a few points, so that it trains on
    minibatches and takes any head (Hensman et al. 2015, MCMC for Variationally Sparse Gaussian
    Processes).

    Parameters
    ----------
    kernel
        One of `uq.kernels`, or sums and products of them. The default is a squared exponential
        with a lengthscale for each input. All of a head's outputs share it.
    mean
        One of `uq.means`, or a module. The default is zero under the Gaussian head, whose target
        is centred, and an unknown constant under the others.
    head
        One of `uq.heads`. With none: `Gaussian` for numbers, `Categorical` for labels.
    inducing
        A number of points, which start at k-means centres and are then optimised; or rows like
        those of x, which stay where they are.
    objective
        For an exact GP. "marginal_likelihood" and "loo" (the leave-one-out log predictive density)
        leave out the priors, and are maximised with ``method="map"``.
    standardize
        Whether inputs and targets are standardised. Lengths are in the units of x either way.

    Examples
    --------
    >>> import pyrouq as uq, torch
    >>> x = torch.linspace(0, 5, 20)
    >>> list(uq.GP(uq.kernels.Matern52(variance=1.0)).bind(x, x.sin()).sites)
    ['noise_sd', 'kernel.lengthscale']
    """

    kernel: Any = None
    _: KW_ONLY
    mean: Any = None
    head: Head | None = None
    inducing: Any = None
    objective: str = "posterior"
    standardize: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "kernel", binding.checked_kernel(self.kernel))
        binding.check_common(self)
        binding.check_inducing(self.inducing)
        require_one_of(self, "objective", ("posterior", "marginal_likelihood", "loo"))
        if self.objective != "posterior" and self.inducing is not None:
            raise InputError(f"objective={self.objective!r} is for an exact GP: drop inducing=.")

    def bind(self, x: Any, y: Any, **per_row: Any) -> BoundGP:
        """A new bound model for these data."""
        fields = binding.common_fields(self, x, y, per_row)
        space = binding.input_space(fields)
        if self.inducing is None:
            return binding.exact(fields, space, self.objective)
        support = binding.inducing_points(fields, self.inducing)
        return binding.sparse(fields, [Layer("", space, support, fields["head"].n_outputs)])
