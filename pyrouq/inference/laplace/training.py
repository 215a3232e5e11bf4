"""Training a net together with its prior precision and its noise.

At its mode a flexible net has too little noise: it has fitted each row, and takes its small
residuals at face value, which in turn rewards fitting them closer. The marginal likelihood charges
for that through its determinant. To first order, that is the same as averaging each row's
log-likelihood over the posterior of its outputs, as restricted maximum likelihood does.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from pyrouq.compiler import Density, compile_gradient
from pyrouq.compiler.shifted import Shifted, with_offsets
from pyrouq.core.vectorize import map_draws
from pyrouq.data.batch import Batch
from pyrouq.errors import FitError, notice
from pyrouq.inference.holdout import (
    Holdout,
    Trial,
    first_good,
    output_scores,
    past_the_best,
    reweightable,
)
from pyrouq.inference.laplace.evidence import Evidence, ScaledPrior
from pyrouq.inference.laplace.linearized import Linearized
from pyrouq.inference.method import Run, balanced_normal
from pyrouq.inference.nets import training_chunks
from pyrouq.inference.optimize import adam, default_batch_size
from pyrouq.protocols.abilities import layers_of

_SCORED_ROWS, _MOST_LOSS = 100, 0.1  # The second is in nats a row.
_FACTORS = (27.0, 9.0, 3.0, 1.0, 0.3, 0.1)
_STEPS, _EVIDENCE_ROUNDS, _FIRST_SPREAD = 500, 7, 0.3
_MOST_OUTPUTS, _DRAWS, _DENSE_WHILE_TRAINING = 6, 400, 1000


@dataclass(frozen=True, eq=False)
class _Averaged(Shifted, ScaledPrior):
    """A scaled prior, with each row's log-likelihood averaged over its sigma points."""


def evidence_at(density: ScaledPrior, z: Tensor, form: str) -> Evidence:
    if not z.isfinite().all():
        raise FitError("The weights at the mode are not finite. Scale the data.")
    held = replace(density, fixed=density.points(z), kernels={})
    return Evidence(Linearized(held, z[: density.n_latent].clone()), form)


class Trainer:
    """Alternates between the weights and the posterior spread of each row's outputs.

    Attributes
    ----------
    density
        Its `factor` is what gets tuned.
    """

    def __init__(
        self, plain: Density, form: str, run: Run, steps: int | None, batch_size: int | None
    ) -> None:
        model = reweightable(plain).model if plain.model.independent_rows else plain.model
        self.density = trained = ScaledPrior(model, plain.compile, kernels=plain.kernels)
        large = plain.n_latent > _DENSE_WHILE_TRAINING and layers_of(model)
        self.form, self.run = "kronecker" if large and form == "full" else form, run
        batch_size = batch_size or default_batch_size(model.batch.n_rows)
        epoch = model.batch.n_rows // (batch_size or max(model.batch.n_rows, 1))
        self.steps = steps or int(np.clip(15 * epoch, _STEPS, 3000))
        self.first, self.offsets = trained.start(1)[0], None
        self.width = evidence_at(trained, self.first, form).net.width
        shaped = layers_of(model) and model.independent_rows and not model.target.classes
        if shaped and 1 < self.width <= _MOST_OUTPUTS:
            self.offsets = self.first.new_zeros(model.batch.n_rows, 2 * self.width**2)
            spread = with_offsets(model, self.offsets)
            trained = _Averaged(spread, plain.compile, kernels=plain.kernels, factor=trained.factor)
        self.gradient = compile_gradient(trained, 10 * self.steps, batch_size)
        self.evaluations, self.losses = 0, np.zeros(0)

    def as_given(self) -> Tensor:
        """With the prior left alone."""
        return self._rounds(None, 1.0, 4 if self.offsets is not None else 3)

    def by_evidence(self) -> Tensor:
        """Set the factor to the marginal likelihood's best after each round (Immer et al. 2021)."""
        z = self._rounds(None, 1.0, 1)
        for _ in range(_EVIDENCE_ROUNDS):
            z = self._rounds(z, self._evidence(z).best(noise=False)[0], 1)
        return z

    def by_holdout(self) -> Tensor:
        """Weaken the prior until the held-out score falls, and then train on all the rows."""
        holdout = Holdout.split(self.density.model)

        def trial(factor: float) -> Trial[tuple[Tensor, float]]:
            z = self._rounds(None, factor, 3)
            return Trial((z, factor), _predictive_scores(self._evidence(z), holdout.rows))

        z, factor = first_good(holdout.search(_FACTORS, trial, past_the_best)).result
        return self._rounds(z, factor, 2)

    def _evidence(self, z: Tensor) -> Evidence:
        return evidence_at(self.density, z, self.form)

    def _rounds(self, z: Tensor | None, factor: float, rounds: int) -> Tensor:
        """From `z`, or from the beginning."""
        self.density.factor.fill_(factor)
        for _ in range(rounds):
            if self.offsets is not None and z is None:
                # A wide spread keeps the net from giving up on hard rows before it has a mean.
                axes = _FIRST_SPREAD * self.width**0.5 * torch.eye(self.width)
                self.offsets.copy_(torch.cat([axes, -axes]).flatten())
            elif self.offsets is not None and z is not None:
                self.offsets.copy_(_sigma_points(self._evidence(z)))
            before = self.losses[:0] if z is None else self.losses
            modes = adam(
                self.gradient, (self.first if z is None else z)[None], self.run, self.steps
            )
            z, self.losses = modes.z[0], np.concatenate([before, modes.losses[:, 0]])
            self.evaluations += modes.evaluations
        assert z is not None
        return z


def strengthen_prior(evidence: Evidence) -> None:
    """Strengthen the prior until a classifier is again about as sure of its rows as it was.

    Rows that are fitted perfectly have almost no curvature, so the evidence takes a very wide
    prior, and the draws' logits then swamp the net's own.
    """
    model = evidence.net.model
    every = -(-model.batch.n_rows // _SCORED_ROWS) if model.independent_rows else 1
    rows = model.batch.take(slice(None, None, every))
    own = output_scores(model, evidence.outputs[None, ::every], rows).mean()
    for _ in range(30):
        if _predictive_scores(evidence, rows).mean() > own - _MOST_LOSS:
            return
        evidence.net.density.factor.mul_(2)  # type: ignore[attr-defined]
        notice(
            "The evidence's own prior blurred the net's classes, so Laplace took a stronger one."
        )


def _predictive_scores(evidence: Evidence, rows: Batch) -> Tensor:
    """Each row's log density under the linearised predictive."""
    net = evidence.net
    draws = net.constrain(evidence.gaussian().push(balanced_normal(_DRAWS, len(net.mode))))
    with torch.no_grad():
        outputs = map_draws(lambda draw: net(draw, rows), draws, _DRAWS // 10)
    return output_scores(net.model, outputs, rows)


def _sigma_points(evidence: Evidence) -> Tensor:
    """For each row, 2k offsets with the covariance of its k outputs under the approximation."""
    net = evidence.net
    shifts = evidence.gaussian().push(balanced_normal(_DRAWS, len(net.mode))[: _DRAWS // 2])
    shifts, points = shifts - net.mode, []
    for batch in training_chunks(net.model, net.rows_at_once(len(net.mode))):
        changes = net.jacobian(batch)[1] @ shifts.T
        values, vectors = torch.linalg.eigh(changes @ changes.mT / len(shifts))
        root = (net.width * values.clamp_min(0)).sqrt()[..., None] * vectors.mT
        points.append(torch.cat([root, -root], 1).flatten(1))
    return torch.cat(points)
