"""The Pyro program of `StackedGP`, and of a sparse GP, which is a stack of one layer.

A layer's residual is what its inducing values leave unknown at a row. Every method targets the
log-likelihood averaged over the residuals, so that they cannot pass for noise (Hensman et al. 2015,
MCMC for Variationally Sparse Gaussian Processes). The last layer's is integrated out. A hidden
layer's is drawn: afresh under SVI (Salimbeni and Deisenroth 2017, Doubly Stochastic Variational
Inference for Deep Gaussian Processes), and just once under methods that need a fixed density.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import pyro
import torch
from pyro import poutine
from torch import Tensor

from pyrouq.core.cached import cached_property
from pyrouq.core.isolation import validation
from pyrouq.data.batch import Batch
from pyrouq.gp.bound import RESIDUAL_DRAWS, BoundGP
from pyrouq.gp.inducing import Residual
from pyrouq.gp.kernels import AnyKernel, Covariance
from pyrouq.gp.layer import Gaussian, Layer, LayerDraw
from pyrouq.gp.likelihood import Conjugate, is_conjugate
from pyrouq.heads.quadrature import normal_quantiles, sobol
from pyrouq.prediction import rows_per_chunk
from pyrouq.protocols import ROW, Draw
from pyrouq.protocols.kind import ModelKind
from pyrouq.supervised import group_effects

_ROWS_AT_ONCE = 8192
_START_SD = 0.1


@dataclass(frozen=True, eq=False)
class SparseGP(BoundGP, stored_as="gp.SparseGP"):
    """Sparse GP layers in a row, inputs first, with any head. Its guide is `LayerGuide`.

    A training batch has the hidden layers' fixed draws as its extra "residuals".

    Attributes
    ----------
    noise
        A GP of the inputs that is added to the log of the Gaussian head's ``noise_sd``.
    """

    stack: tuple[Layer, ...]
    noise: Layer | None = None

    def program(self, batch: Batch) -> None:
        """The Pyro program. In each layer, with inducing points z and L Lᵀ = k(z, z):

        θ ~ the kernel's priors,  v ~ Normal(0, I)
        g(h) ~ Normal(A v, k(h, h) − A Aᵀ) at each row,  where A = k(h, z) L⁻ᵀ

        A hidden layer maps h to h skip + g(h), starting from h = x. With the last layer's g:

        f = g(h) + trend(x),  and the row adds E log p(y | f) to the log density.

        With a `noise` layer, the noise sd is noise_sd × exp(its A v, centred).
        """
        with self.believing():
            x, trend, (*hidden, last) = self._sample(batch)
            h = x[None]
            for layer, noise in zip(hidden, self._residuals(batch), strict=True):
                h = layer.draw(h, noise)
            mean, var, nugget = last.marginals(h)
            f = self._outputs(x, mean + trend, var, nugget, batch)
            with pyro.plate(ROW, batch.n_rows):
                pyro.factor("y", self.likelihood.expected_log_prob(f, batch).mean(0))

    def mean_at(self, rows: Batch) -> tuple[Tensor, Tensor | float]:
        return self.likelihood.mean_of_y(self.forward(self.for_training(rows)), rows)

    def _sample(self, batch: Batch) -> tuple[Tensor, Tensor, list[LayerDraw]]:
        """Sample any net, each layer's θ and v, and the trend: a mean plus group effects."""
        x = self.sample_features()(batch.x)
        pairs = zip(self.stack, self.sample_kernels, strict=False)
        layers = [layer.sample(kernel, batch.fresh_noise) for layer, kernel in pairs]
        trend = self.sample_mean()(x)
        if self.groups:
            trend = trend + group_effects(self.groups, batch.groups, self.head.n_outputs)
        return x, trend, layers

    def _outputs(
        self, x: Tensor, mean: Tensor, var: Tensor, nugget: Tensor, batch: Batch
    ) -> Tensor:
        """Sample the noise's sites, and join it to f."""
        if self.noise is None:
            return self.likelihood.outputs(mean, var, nugget, batch)
        log_factor = self.noise.sample(self.sample_kernels[-1], integrate=False).centred(x)
        return Conjugate(self.head).outputs(mean, var, nugget, batch, log_factor)

    @property
    def kernels(self) -> list[tuple[Layer, AnyKernel]]:
        """Each layer with its kernel: the stack's, and then any of the noise."""
        given = self.source.kernel
        given = given if isinstance(given, Sequence) else [given] * len(self.stack)
        pairs = [*zip(self.stack, given, strict=True), (self.noise, None)]
        return [(layer, kernel or layer.default_kernel) for layer, kernel in pairs if layer]

    @cached_property
    def sample_kernels(self) -> list[Callable[[], Covariance]]:
        return [kernel.bind(f"{layer.prefix}kernel", layer.space) for layer, kernel in self.kernels]

    def observe(self, outputs: Tensor, batch: Batch) -> None:
        pyro.factor("y", self.likelihood.expected_log_prob(outputs, batch))

    # The hidden layers' residuals.

    def _residuals(self, batch: Batch) -> Sequence[Tensor]:
        """For each hidden layer, standard normal values ``(sample, row or 1, output)``."""
        if not self._widths:
            return ()
        # Read on every path, so that the points are built at binding and not during a prediction.
        width, extras = self._sobol.shape[1], batch.extras
        if batch.fresh_noise:
            noise = torch.randn(1, batch.n_rows, width, dtype=self.dtype)
        elif "residuals" in extras and "residual_draws" not in extras:
            # With both signs, the model cannot use a row's fixed draw as one more input.
            noise = torch.stack([extras["residuals"], -extras["residuals"]])
        else:
            # The same for all rows, so that a subset predicts as the whole does.
            points = self._sobol[: extras.get("residual_draws", 1), None]
            noise = normal_quantiles((points + torch.rand(width, dtype=self.dtype)) % 1)
        return noise.split(self._widths, -1)

    def for_training(self, batch: Batch) -> Batch:
        if not self._widths:
            return batch
        shape, generator = (batch.n_rows, sum(self._widths)), torch.Generator().manual_seed(0)
        return batch.with_extras(
            residuals=torch.randn(shape, generator=generator, dtype=self.dtype)
        )

    @property
    def _widths(self) -> list[int]:
        return [layer.n_outputs for layer in self.stack[:-1]]

    @cached_property
    def _sobol(self) -> Tensor:
        return sobol(RESIDUAL_DRAWS, sum(self._widths))

    # Prediction.

    def forward(self, batch: Batch) -> Tensor:
        """The mean and variance of f, over several draws of the hidden layers' residuals."""
        x, trend, layers = self._sample(batch)
        if batch.extras.get("joint"):
            mean, var, nugget = _joint_draw(x, layers)
        else:
            mean, var, nugget = _last_marginals(x, layers, self._residuals(batch))
        mean = mean + trend
        var = var.mean(0) + (mean - mean.mean(0)).square().mean(0)
        return self._outputs(x, mean.mean(0), var, nugget.mean(0), batch)

    def residual(self, batch: Batch) -> Residual:
        """The last layer's, with the hidden layers at their means."""
        x, _, layers = self._sample(batch)
        return layers[-1](_mean_path(x, layers)).residual

    # Inference.

    @property
    def n_values(self) -> int:
        return max(layer.support.size for layer in self.stack)

    def rows_at_once(self, n_draws: int) -> int:
        """Few draws each take many nodes, so they need small chunks too."""
        return max(self.n_values, rows_per_chunk(max(n_draws, RESIDUAL_DRAWS)))

    @property
    def kind(self) -> ModelKind:
        """One GP soon settles. A net or a hidden layer runs until the ELBO levels off."""
        kind, deep = super().kind, len(self.stack) > 1 or "net" in self.modules
        svi = {
            "steps": None if deep else 1500 if self.batch.n_rows <= 10_000 else 3000,
            "batch_size": 240,
            "learning_rate": 0.01 if self.modules and not self.stochastic_net else 0.04,
            "particles": 1,
            "temperature": 1.0,
        }
        doubt = (
            "At a mode, the spread between groups is overstated, and a new level gets one random "
            "effect with no variance. Use method='svi'."
        )
        doubts = kind.doubts_at_mode + (doubt,) * bool(self.groups)
        return replace(kind, svi_settings=svi, doubts_at_mode=doubts)

    def start(self) -> dict[str, Tensor]:
        values = super().start()
        last = self.stack[-1].site
        return values | {last: self.layer_starts(values)[last].loc}

    def layer_starts(self, values: Draw) -> dict[str, Gaussian]:
        """Narrow, but for the optimum where that is known."""
        found = {
            layer.site: Gaussian(
                values[layer.site], torch.full_like(values[layer.site], _START_SD).log()
            )
            for layer, _ in self.kernels
        }
        if is_conjugate(self.head):
            with poutine.block(), self.points.using({}), self.pinned(values), validation(False):
                found[self.stack[-1].site] = self._optimal_last_layer()
        return found

    @torch.no_grad()
    def _optimal_last_layer(self) -> Gaussian:
        """Its posterior given all else: a Bayesian linear regression (Titsias 2009)."""
        size, n_outputs = self.stack[-1].support.size, self.head.n_outputs
        precision = torch.eye(size, dtype=self.dtype).repeat(n_outputs, 1, 1)
        information = torch.zeros(n_outputs, size, 1, dtype=self.dtype)
        for rows in self.batch.chunks(_ROWS_AT_ONCE):
            assert rows.y is not None
            x, trend, layers = self._sample(rows)
            h = _mean_path(x, layers)
            basis, _ = layers[-1].basis(h)
            offset, noise = Conjugate(self.head).sample_noise()(rows)
            weights = 1 if rows.weights is None else rows.weights[:, None]
            weighted = (
                basis.T * (weights / (noise + layers[-1].covariance.nugget(h)[:, None])).T[:, None]
            )
            precision += weighted @ basis
            information += weighted @ (rows.y.reshape(len(x), -1) - trend - offset).T[..., None]
        # Factorised in reverse order, so that its inverse is the covariance's lower factor.
        upper = torch.linalg.cholesky(precision.flip(-2, -1)).flip(-2, -1)
        root = torch.linalg.solve_triangular(
            upper, torch.eye(size, dtype=self.dtype), upper=True
        ).mT
        return Gaussian.of((root @ (root.mT @ information))[..., 0], root)


def _last_marginals(x: Tensor, layers: list[LayerDraw], noise: Sequence[Tensor]) -> list[Tensor]:
    """The last layer's mean, variance and nugget, for a few samples of `noise` at a time."""
    if not noise:
        return layers[0].marginals(x[None])
    found, at_once = [], max(2, _ROWS_AT_ONCE // len(x))
    for block in zip(*(part.split(at_once) for part in noise), strict=True):
        h = x[None]
        for layer, part in zip(layers[:-1], block, strict=True):
            h = layer.draw(h, part)
        found.append(layers[-1].marginals(h))
    return [torch.cat(parts) for parts in zip(*found, strict=True)]


def _joint_draw(x: Tensor, layers: list[LayerDraw]) -> list[Tensor]:
    """As `_last_marginals`, for one whole function: residuals are drawn jointly over the rows."""
    for layer in layers:
        at = layer(x)
        x = at.mean + layer.amplitude * at.residual.draw(layer.layer.n_outputs)
    return [x[None], torch.zeros_like(x)[None], at.nugget[None]]


def _mean_path(x: Tensor, layers: list[LayerDraw]) -> Tensor:
    """The last layer's inputs, with each hidden layer at its mean."""
    for layer in layers[:-1]:
        x = layer(x).mean
    return x
