"""A GP on the features of a neural network."""

from dataclasses import KW_ONLY, dataclass, replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from pyrouq.bnn.checks import rows_are_coupled
from pyrouq.core.settings import require_counts, require_one_of, require_positive
from pyrouq.errors import DiagnosisWarning, InputError, UnsupportedError, warn
from pyrouq.gp.bound import BoundGP
from pyrouq.gp.hyperparameters import Space, column_sds
from pyrouq.gp.inducing import Grid, InducingPoints
from pyrouq.gp.kernels import Radial
from pyrouq.gp.layer import Layer
from pyrouq.gp.models import (
    MOST_VALUES,
    bind_exact,
    bind_sparse,
    check_common,
    check_inducing,
    checked_kernel,
    common_fields,
    probe,
)
from pyrouq.gp.modules import UserModule, overfitting, state_of, trainable_weights
from pyrouq.heads import Head
from pyrouq.protocols import Model

_PROBE_ROWS = 2000
_WEIGHTS_PER_ROW = 10


@dataclass(frozen=True, eq=False)
class DeepKernel(Model, stored_as="gp.DeepKernel"):
    """A GP with the kernel k(net(x), net(x′)), whose net is trained with it.

    See Wilson et al. (2016), Deep Kernel Learning. The net's weights have a posterior too, since as
    point estimates they fit the noise. Far from the data, the uncertainty is honest only while the
    net keeps distinct inputs apart, which `spectral_norm` and residual connections encourage (van
    Amersfoort et al. 2021, On Feature Collapse and Deep Kernel Learning for Single Forward Pass
    Uncertainty).

    Parameters
    ----------
    net
        Any module that returns ``(row, feature)``. It is copied, never changed, and runs in eval
        mode and in float64. Parameters without ``requires_grad`` keep their values. One number
        for each row reaches it as ``(row, 1)``.
    kernel, mean
        As for `GP`, but of the features.
    inducing
        A number of inducing points among the features, for a sparse GP.
    grid
        A number of grid points along each feature, for a grid-interpolated (KISS) GP. It suits one
        to three features. With neither this nor `inducing`, the GP is exact.
    spectral_norm
        A bound on the largest singular value of each trained linear or convolutional weight.
    stochastic
        Each trainable tensor has a normal prior about its given values, whose sd is inferred. With
        False they are point sites, which is safe from about ten rows for each weight.
    head, standardize, beliefs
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
    stochastic: bool = True
    standardize: bool = True
    beliefs: Any = ()

    def __post_init__(self) -> None:
        if not isinstance(self.net, nn.Module):
            raise InputError(f"net={self.net!r}: give an instance of torch.nn.Module.")
        object.__setattr__(self, "kernel", checked_kernel(self.kernel))
        check_common(self)
        check_inducing(self.inducing, rows_allowed=False)
        require_counts(self, "grid", least=5)
        require_positive(self, "spectral_norm")
        require_one_of(self, "stochastic", (True, False))
        if self.grid and self.inducing:
            raise InputError("DeepKernel takes inducing= or grid=, not both.")
        if self.grid and not isinstance(self.kernel, Radial):
            raise UnsupportedError(
                "grid= needs one squared exponential, Matérn or rational quadratic kernel. For "
                "other kernels, and for sums and products, use inducing=."
            )

    def bind(self, x: Any, y: Any, **per_row: Any) -> BoundGP:
        """A new bound model for these data."""
        fields = common_fields(self, x, y, per_row, tabular=self._is_one_column(x))
        fields["stochastic_net"] = self.stochastic and trainable_weights(self.net) > 0
        fields["modules"]["net"] = state = state_of(self.net)
        batch = fields["batch"]
        some = torch.linspace(0, batch.n_rows - 1, min(batch.n_rows, _PROBE_ROWS)).round().long()
        module = UserModule("net", self.net, state, self.spectral_norm)
        if rows_are_coupled(module.network, batch):
            probe(module, batch.x)  # A net that cannot run at all gets the plainer message.
            raise UnsupportedError(
                "net's features for one row depend on the other rows, as a graph net's do, so they "
                "define no kernel. Use uq.BNN(net)."
            )
        h = torch.cat([probe(module, batch.take(rows).x) for rows in some.split(250)])
        fields["n_features"] = h.shape[1]
        # An untrained net's features are small and will grow, so they set no scale below 1.
        space = replace(Space.plain(h.shape[1]), spread=column_sds(h).clamp_min(1))
        support = self._support(h) if self.grid or self.inducing else None
        for doubt in self._doubts(batch.n_rows):
            warn(doubt, DiagnosisWarning)
        if support is None:
            return bind_exact(fields, space)
        return bind_sparse(fields, [Layer("", space, support, fields["head"].n_outputs)])

    def _is_one_column(self, x: Any) -> bool:
        """One number for each row reaches the net as ``(row, 1)``, unless the net looks it up."""
        listed = isinstance(x, list | tuple | range) and all(isinstance(v, Real) for v in x)
        looks_up = any(isinstance(part, nn.Embedding) for part in self.net.modules())
        return (listed or getattr(x, "ndim", None) == 1) and not looks_up

    def _doubts(self, rows: int) -> list[str]:
        if not self.stochastic:
            return overfitting(self.net, rows, "Drop stochastic=False")
        weights = trainable_weights(self.net)
        if not (self.grid or self.inducing) or weights <= _WEIGHTS_PER_ROW * rows:
            return []
        return [
            f"net has {weights:,} trainable weights for {rows:,} rows. Behind so many, a sparse GP "
            "may call everything noise. Leave out inducing= and grid=, or freeze more of the net."
        ]

    def _support(self, h: Tensor) -> Grid | InducingPoints:
        if self.inducing:
            return replace(InducingPoints.among(h, self.inducing), learnt=True)
        assert self.grid is not None
        grid = Grid(self.grid, h.shape[1])
        if grid.size > MOST_VALUES:
            raise UnsupportedError(
                f"grid={self.grid} along each of the net's {h.shape[1]} features is over "
                f"{MOST_VALUES:,} points. End the net in one to three features, or use "
                "inducing=."
            )
        return grid
