"""What exact and sparse GPs share once they are bound to their data."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from pyro import poutine
from torch import Tensor, nn

from pyrouq.core import handlers
from pyrouq.core.cached import cached_property
from pyrouq.core.isolation import default_dtype, isolated, validation
from pyrouq.core.torch_internals import tensors_in
from pyrouq.data.batch import Batch
from pyrouq.gp import means
from pyrouq.gp.guide import LayerGuide
from pyrouq.gp.inducing import Residual
from pyrouq.gp.kernels import Covariance
from pyrouq.gp.layer import Gaussian
from pyrouq.gp.likelihood import Conjugate, Quadrature, is_conjugate, likelihood_for
from pyrouq.gp.modules import UserModule, overfitting
from pyrouq.protocols import Component, Draw, Outputs
from pyrouq.protocols.abilities import HasGuide, HasProcess
from pyrouq.protocols.kind import NET, ModelKind
from pyrouq.protocols.sites import central_value
from pyrouq.supervised import Supervised

RESIDUAL_DRAWS = 256
"""A prediction draws the hidden layers' residuals at least this often, over all its draws."""


@dataclass(frozen=True, eq=False)
class BoundGP(Supervised, HasProcess, HasGuide):
    """Encoded inputs, then any net, then a GP with its mean, then a head.

    Attributes
    ----------
    modules
        The parameters and buffers of the user's "net" and "mean", as they were at binding.
    n_features
        How many inputs the GP has.
    stochastic_net
        Whether the net's weights are latent sites, and not point sites.
    """

    modules: dict[str, dict[str, Tensor]]
    n_features: int
    stochastic_net: bool = field(default=False, kw_only=True)

    @property
    @abstractmethod
    def n_values(self) -> int:
        """The side of the largest matrix that one draw factorises."""

    @property
    @abstractmethod
    def sample_kernels(self) -> list[Callable[[], Covariance]]:
        """For each layer, the Pyro program that samples its kernel."""

    @abstractmethod
    def residual(self, batch: Batch) -> Residual:
        """The Pyro program up to what one draw leaves unknown about the function."""

    # The parts of the program.

    @cached_property
    def likelihood(self) -> Conjugate | Quadrature:
        return likelihood_for(self.head)

    @cached_property
    def sample_features(self) -> Callable[[], Callable[[Any], Tensor]]:
        if "net" not in self.modules:
            return lambda: lambda x: x
        net, bound = self.source.net, self.source.spectral_norm
        return UserModule("net", net, self.modules["net"], bound, self.stochastic_net).sample

    @cached_property
    def sample_mean(self) -> Callable[[], means.Function]:
        mean = self.source.mean
        if isinstance(mean, nn.Module):
            return UserModule("mean", mean, self.modules["mean"]).sample
        # Only the Gaussian head's target is centred: a log rate or a logit needs a level.
        mean = mean or (means.Zero() if is_conjugate(self.head) else means.Constant())
        return mean.bind("mean", self.n_features, self.head.n_outputs)

    def component(self, outputs: Tensor, batch: Batch) -> Component:
        return self.likelihood.component(outputs, batch)

    def for_training(self, batch: Batch) -> Batch:
        """Encoded rows, with whatever else `program` needs for each."""
        return batch

    def call_with(self, outputs: Outputs | None, points: Draw, x: Any, y: Any) -> Tensor:
        """With `y`, this is the training program, which is no product of predictive densities."""
        if y is None or outputs is not None:
            return super().call_with(outputs, points, x, y)
        with default_dtype(self.dtype), self.holding(points):
            self.program(self.for_training(self.encode(x, y)))
        return self.target.read(y)

    # Inference.

    def guide(self) -> Callable[[Batch], Any] | None:
        with isolated(0, self.dtype):
            centre = self.near_prior_medians(jitter=0.0)
            return LayerGuide(self.example_trace, centre, self.layer_starts(centre))

    @property
    def kind(self) -> ModelKind:
        """Many modes, as in a net. But its own guide does not overfit, so no row is held out."""
        rows, cure = self.batch.n_rows, "Use method='svi'"
        doubts = overfitting(self.source.net, rows, cure) if self.stochastic_net else []
        return replace(
            NET,
            preferred_method="svi",
            overfits=False,
            svi_tolerance_per_row=0.01,
            doubts_at_mode=tuple(doubts),
        )

    def layer_starts(self, values: Draw) -> dict[str, Gaussian]:
        """Where the guide's Gaussian for each layer's values starts, given the other sites."""
        return {}

    def start(self) -> dict[str, Tensor]:
        return self.near_prior_medians(jitter=0.15)

    def near_prior_medians(self, jitter: float) -> dict[str, Tensor]:
        """Each site within `jitter` of its prior's median, in probability, and the noise lower.

        From a high noise level, a GP often settles on the mode that calls everything noise.
        """

        noise = self._noise_sites

        def choose(site: handlers.Message) -> Tensor:
            fn, level = site["fn"], 0.15 if site["name"] in noise else 0.5
            levels = level * (1 + 2 * jitter * (2 * torch.rand(fn.shape()) - 1))
            try:
                return handlers.unwrapped(fn).icdf(levels)
            except NotImplementedError:
                return central_value(site, jitter)

        with poutine.block(), isolated(dtype=self.dtype), validation(False), torch.no_grad():
            nodes = self.trace(handlers.Choose(choose), {}, self.example).nodes
        return {name: nodes[name]["value"] for name in self.sites}

    @cached_property
    def _noise_sites(self) -> list[str]:
        """The head's first positive site, which is its noise level."""
        with poutine.block(), isolated(0, self.dtype), poutine.trace() as seen:
            self.head.own_outputs()
        own = filter(handlers.is_latent, seen.trace.nodes.values())
        supports = {site["name"]: handlers.elementwise(site["fn"].support) for site in own}
        return [name for name, support in supports.items() if hasattr(support, "lower_bound")][:1]

    # Prediction.

    @property
    def predicts_rows_apart(self) -> bool:
        return True

    def predictive(self, outputs: Outputs, draws: Draw, batch: Batch, rows: int = 0) -> Component:
        n_draws = len(tensors_in(draws)[0]) if draws else 1
        batch = batch.with_extras(residual_draws=max(1, RESIDUAL_DRAWS // n_draws))
        # However few the rows, each draw holds a square matrix of its own.
        rows = max(rows or batch.n_rows, self.n_values)
        rows = rows**2 // self.n_values if batch.extras.get("joint") else rows
        return super().predictive(outputs, draws, batch, rows)

    def jointly(self, batch: Batch) -> Batch:
        return batch.with_extras(joint=True)

    def own_correlation(self, draw: Draw, batch: Batch) -> Callable[[int], Tensor]:
        with poutine.block(), self.points.using(draw), self.pinned(draw):
            return self.residual(batch).correlation

    def own_variance_of_sum(self, draw: Draw, batch: Batch, sds: Tensor) -> Tensor:
        """``(k,)``: of a sum over rows, whose terms have that correlation and ``(row, k)`` sds."""
        with poutine.block(), self.points.using(draw), self.pinned(draw):
            return self.residual(batch).variance_of_sum(sds)
