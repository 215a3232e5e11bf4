"""A GP on the features of a neural network."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from pyrouq.bnn.checks import rows_are_coupled
from pyrouq.errors import DiagnosisWarning, InputError, UnsupportedError, warn
from pyrouq.gp import binding
from pyrouq.gp.bound import BoundGP
from pyrouq.gp.hyperparameters import Space
from pyrouq.gp.kernels.stationary import Radial
from pyrouq.gp.layer import Layer
from pyrouq.gp.modules import PointModule, state_of
from pyrouq.gp.support import Grid, InducingPoints
from pyrouq.heads import Head
from pyrouq.protocols import Model
from pyrouq.runtime.settings import require_counts, require_positive

_PROBE_ROWS = 2000
# Fitting p weights to n rows hides about p / n of the noise variance, and adds as much error.
_ROWS_PER_WEIGHT = 10


@dataclass(frozen=True, eq=False)
class DeepKernel(Model):
    """A GP with the kernel k(net(x), net(x′)), whose net is trained with it.

    See Wilson et al. (2016), Deep Kernel Learning. The net's weights are point sites, so all the
    epistemic uncertainty is the GP's. It is honest only while the net keeps distinct inputs apart,
    which `spectral_norm` and residual connections encourage (van Amersfoort et al. 2021, On Feature
    Collapse and Deep Kernel Learning for Single Forward Pass Uncertainty). With under ten rows for
    each trainable weight, it warns that the intervals may be too narrow.

    Parameters
    ----------
    net
        Any module that returns ``(row, feature)``. It is copied, never changed, and runs in eval
        mode and in float64. Parameters without ``requires_grad`` keep their values.
    kernel, mean
        As for `GP`, but of the features.
    inducing
        A number of inducing points among the features, for a sparse GP.
    grid
        A number of grid points along each feature, for a grid-interpolated (KISS) GP. It suits one
        to three features. With neither this nor `inducing`, the GP is exact.
    spectral_norm
        A bound on the largest singular value of each trained linear or convolutional weight.
    head, standardize
        As for `GP`.

    Examples
    --------
    >>> import pyrouq as uq, torch
    >>> net = nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 2))
    >>> x = torch.linspace(-1, 1, 2000).reshape(400, 5)
    >>> uq.DeepKernel(net, grid=10, spectral_norm=2.0).bind(x, x[:, 0]).sites["inducing"].shape
    (1, 100)
    """

    net: nn.Module
    _: KW_ONLY
    kernel: Any = None
    mean: Any = None
    head: Head | None = None
    inducing: int | None = None
    grid: int | None = None
    spectral_norm: float | None = None
    standardize: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.net, nn.Module):
            raise InputError(f"net={self.net!r}: give an instance of torch.nn.Module.")
        object.__setattr__(self, "kernel", binding.checked_kernel(self.kernel))
        binding.check_common(self)
        binding.check_inducing(self.inducing, rows_allowed=False)
        require_counts(self, "grid", least=5)
        require_positive(self, "spectral_norm")
        if self.grid and self.inducing:
            raise InputError("DeepKernel takes inducing= or grid=, not both.")
        if self.grid and not isinstance(self.kernel, Radial):
            raise UnsupportedError(
                "grid= needs one squared exponential, Matérn or rational quadratic kernel. For "
                "other kernels, and for sums and products, use inducing=."
            )

    def bind(self, x: Any, y: Any, **per_row: Any) -> BoundGP:
        """A new bound model for these data."""
        fields = binding.common_fields(self, x, y, per_row, tabular=False)
        fields["modules"]["net"] = state = state_of(self.net)
        batch = fields["batch"]
        some = torch.linspace(0, batch.n_rows - 1, min(batch.n_rows, _PROBE_ROWS)).round().long()
        module = PointModule("net", self.net, state, self.spectral_norm)
        if rows_are_coupled(module.network, batch):
            binding.probe(module, batch.x)  # A net that cannot run at all gets the plainer message.
            raise UnsupportedError(
                "net's features for one row depend on the other rows, as a graph net's do, so they "
                "define no kernel. Use uq.BNN(net)."
            )
        h = torch.cat([binding.probe(module, batch.take(rows).x) for rows in some.split(250)])
        fields["n_features"] = h.shape[1]
        # An untrained net's features are small and will grow, so they set no scale below 1.
        space = replace(Space.plain(h.shape[1]), spread=binding.spread_of(h).clamp_min(1))
        support = self._support(h) if self.grid or self.inducing else None
        self._warn_of_overfitting(batch.n_rows)
        if support is None:
            return binding.exact(fields, space)
        return binding.sparse(fields, [Layer("", space, support, fields["head"].n_outputs)])

    def _warn_of_overfitting(self, rows: int) -> None:
        weights = sum(p.numel() for p in self.net.parameters() if p.requires_grad)
        if weights * _ROWS_PER_WEIGHT > rows:
            warn(
                f"net has {weights:,} trainable weights for {rows:,} rows. As point estimates they "
                "can fit the noise, and then the intervals are far too narrow. Correct those on "
                "held-out rows with uq.conformalize, freeze more of the net, or use uq.BNN(net).",
                DiagnosisWarning,
            )

    def _support(self, h: Tensor) -> Grid | InducingPoints:
        if self.inducing:
            return replace(InducingPoints.among(h, self.inducing), learnt=True)
        assert self.grid is not None
        grid = Grid(self.grid, h.shape[1])
        if grid.size > binding.MOST_VALUES:
            raise UnsupportedError(
                f"grid={self.grid} along each of the net's {h.shape[1]} features is over "
                f"{binding.MOST_VALUES:,} points. End the net in one to three features, or use "
                "inducing=."
            )
        return grid
