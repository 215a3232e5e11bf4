"""One or more sparse GP layers in a row, with any head.

Every method targets the log-likelihood averaged over the layers' remainders (Hensman et al. 2015,
MCMC for Variationally Sparse Gaussian Processes). The last layer's is integrated. A hidden layer's
is drawn: afresh under SVI (Salimbeni and Deisenroth 2017, Doubly Stochastic Variational Inference
for Deep Gaussian Processes), and once and for all under methods that need a fixed density.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import pyro
import torch
from pyro import poutine
from torch import Tensor

from pyrouq.bnn.model import group_effects
from pyrouq.core.isolation import validation
from pyrouq.data.batch import Batch
from pyrouq.gp.bound import RESIDUAL_DRAWS, BoundGP
from pyrouq.gp.inducing import Remainder
from pyrouq.gp.kernels import Covariance
from pyrouq.gp.layer import Gaussian, Layer, LayerDraw, Marginals
from pyrouq.gp.likelihood import Conjugate, is_conjugate
from pyrouq.heads.quadrature import normal_quantiles, sobol
from pyrouq.prediction import rows_per_chunk
from pyrouq.protocols import ROW, Draw
from pyrouq.protocols.kind import ModelKind

_ROWS_AT_ONCE = 8192
_START_SD = 0.1


@dataclass(frozen=True, eq=False)
class SparseGP(BoundGP, stored_as="gp.SparseGP"):
    """Layers, inputs first."""

    stack: tuple[Layer, ...]

    @cached_property
    def sample_kernels(self) -> list[Callable[[], Covariance]]:
        given = self.source.kernel
        kernels = given if isinstance(given, Sequence) else [given] * len(self.stack)
        pairs = zip(kernels, self.stack, strict=True)
        return [kernel.bind(f"{layer.prefix}kernel", layer.space) for kernel, layer in pairs]

    @property
    def _widths(self) -> list[int]:
        return [layer.n_outputs for layer in self.stack[:-1]]

    def _sample(self, batch: Batch) -> tuple[Tensor, Tensor, list[LayerDraw]]:
        """The rows' features, the mean function and group effects at them, and the layers."""
        x = self.sample_features()(batch.x)
        pairs = zip(self.stack, self.sample_kernels, strict=True)
        layers = [layer.sample(kernel, batch.fresh_noise) for layer, kernel in pairs]
        trend = self.sample_mean()(x)
        if self.groups:
            trend = trend + group_effects(self.groups, batch.groups, self.head.n_outputs)
        return x, trend, layers

    # Remainders of the hidden layers.

    def for_training(self, batch: Batch) -> Batch:
        if not self._widths:
            return batch
        shape, generator = (batch.n_rows, sum(self._widths)), torch.Generator().manual_seed(0)
        return batch.with_extras(
            residuals=torch.randn(shape, generator=generator, dtype=self.dtype)
        )

    def _hidden_noise(self, batch: Batch) -> Tensor:
        """Standard normal values, ``(sample, row or 1, hidden unit)``."""
        width = self._sobol.shape[1]
        if batch.fresh_noise:
            return torch.randn(1, batch.n_rows, width, dtype=self.dtype)
        if "residuals" in batch.extras and "residual_draws" not in batch.extras:
            # With both signs, the model cannot use a row's fixed draw as one more input.
            return torch.stack([batch.extras["residuals"], -batch.extras["residuals"]])
        # The same for all rows, so that a subset predicts as the whole does.
        points = self._sobol[: batch.extras.get("residual_draws", 1), None]
        return normal_quantiles((points + torch.rand(width, dtype=self.dtype)) % 1)

    @cached_property
    def _sobol(self) -> Tensor:
        return sobol(RESIDUAL_DRAWS, sum(self._widths))

    def _through(self, x: Tensor, layers: list[LayerDraw], noise: Tensor) -> list[Tensor]:
        """The last layer's mean, variance and nugget, each ``(sample, row, ·)``."""
        h = x[None]
        for layer, part in zip(layers[:-1], noise.split(self._widths, -1), strict=True):
            mean, var, nugget = _at(layer, h)
            h = mean + (var + nugget).sqrt() * part
        return _at(layers[-1], h)

    def _latent(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        x, trend, layers = self._sample(batch)
        if batch.extras.get("joint"):
            for layer in layers:
                at = layer(x)
                x = at.mean + layer.amplitude * at.remainder.draw(layer.layer.n_outputs)
            return (x + trend)[None], torch.zeros_like(x)[None], at.nugget[None]
        if len(layers) == 1:
            mean, var, nugget = _at(layers[0], x[None])
        else:
            blocks = self._hidden_noise(batch).split(max(2, _ROWS_AT_ONCE // len(x)))
            parts = zip(*(self._through(x, layers, block) for block in blocks), strict=True)
            mean, var, nugget = map(torch.cat, parts)
        return mean + trend, var, nugget

    # The program.

    def program(self, batch: Batch) -> None:
        outputs = self.likelihood.outputs(*self._latent(batch), batch)
        with pyro.plate(ROW, batch.n_rows):
            pyro.factor("y", self.likelihood.expected_log_prob(outputs, batch).mean(0))

    def forward(self, batch: Batch) -> Tensor:
        """Several draws of the hidden remainders are summed up by their mean and variance."""
        mean, var, nugget = self._latent(batch)
        var = var.mean(0) + (mean - mean.mean(0)).square().mean(0)
        return self.likelihood.outputs(mean.mean(0), var, nugget.mean(0), batch)

    def observe(self, outputs: Tensor, batch: Batch) -> None:
        pyro.factor("y", self.likelihood.expected_log_prob(outputs, batch))

    def remainder(self, batch: Batch) -> Remainder:
        """The last layer's, with the hidden layers at their means."""
        x, _, layers = self._sample(batch)
        return layers[-1](_mean_path(x, layers)).remainder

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
            for layer in self.stack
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
        pull = torch.zeros(n_outputs, size, 1, dtype=self.dtype)
        for first in range(0, self.batch.n_rows, _ROWS_AT_ONCE):
            rows = self.batch.take(slice(first, first + _ROWS_AT_ONCE))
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
            pull += weighted @ (rows.y.reshape(len(x), -1) - trend - offset).T[..., None]
        # Factorised in reverse order, so that its inverse is the covariance's lower factor.
        upper = torch.linalg.cholesky(precision.flip(-2, -1)).flip(-2, -1)
        root = torch.linalg.solve_triangular(
            upper, torch.eye(size, dtype=self.dtype), upper=True
        ).mT
        return Gaussian.of((root @ (root.mT @ pull))[..., 0], root)


def _at(layer: LayerDraw, h: Tensor) -> list[Tensor]:
    marginals: Marginals = layer(h.flatten(0, 1))
    return [t.reshape(*h.shape[:2], -1) for t in (marginals.mean, marginals.var, marginals.nugget)]


def _mean_path(x: Tensor, layers: list[LayerDraw]) -> Tensor:
    """The last layer's inputs, with no remainder in the hidden ones."""
    for layer in layers[:-1]:
        x = layer(x).mean
    return x
