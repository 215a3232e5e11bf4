"""Inputs that were measured with known noise: errors in variables (Carroll et al. 2006).

With z a row's exact inputs, x its true noisy ones and w their measurements::

    x ~ Normal(a + B z, L Lᵀ)        w ~ Normal(x, x_sd)        y ~ the model at (x, z)

The first two give the density of w, and a Gaussian for x given w. The model is averaged over that
Gaussian: in closed form where it is linear and Gaussian itself, and otherwise by a latent site for
the training rows, and by quadrature in predictions.
"""

import math
from dataclasses import dataclass
from itertools import combinations
from typing import Any, NamedTuple

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from pyrouq.core.storable import Storable
from pyrouq.data.batch import Batch
from pyrouq.data.encoder import Encoder
from pyrouq.errors import InputError, UnsupportedError
from pyrouq.heads.quadrature import normal_nodes
from pyrouq.prediction.composite import AverageOverInputs
from pyrouq.protocols import ROW, BoundModel, Component, Draw, FromDistribution, Outputs

UNIT = "unit"
"""The extra that numbers the training rows, so that each finds its own latent values."""

_MOST_COLUMNS = 8
_NODES_PER_COLUMN, _REACH = 64, 4.5


class _Given(NamedTuple):
    """x given w is Normal(mean, root rootᵀ), ``(row, d)`` and ``(row, d, d)``, and log p(w | z)."""

    mean: Tensor
    root: Tensor
    log_prob: Tensor

    def at(self, noise: Tensor) -> Tensor:
        return self.mean + (self.root * noise[:, None, :]).sum(-1)


@dataclass(frozen=True, eq=False)
class NoisyInputs(Storable, stored_as="NoisyInputs"):
    """Which inputs are noisy, and the scale on which their distribution has its priors.

    Attributes
    ----------
    noisy, exact
        ``(width, d)`` and ``(width, k)`` of 0 and 1, which pick those columns of the encoded rows.
    loc, scale
        ``(width,)``: the columns' means and sds.
    integrated
        Whether the model is linear and Gaussian, and so needs no latent values for the rows.
    """

    noisy: Tensor
    exact: Tensor
    loc: Tensor
    scale: Tensor
    n_rows: int
    integrated: bool = False

    @classmethod
    def learn(cls, encoder: Encoder, batch: Batch, sd: Tensor) -> "NoisyInputs":
        """From the training rows, and the sd of each of their entries."""
        x = batch.x
        if x.ndim != 2 or encoder.coded or batch.groups:
            raise UnsupportedError(
                "x_sd= in a fit learns the true inputs' distribution given the other columns, and "
                "cannot for images, sequences, groups= or a category of very many levels. Write "
                "the measurement into a Pyro model."
            )
        is_noisy, scale = (sd > 0).any(0), x.std(0).nan_to_num()
        if is_noisy.sum() > _MOST_COLUMNS:
            raise UnsupportedError(
                f"x_sd= in a fit can average over {_MOST_COLUMNS} noisy columns at most. Name "
                "those whose noise matters, as x_sd={column: sd}."
            )
        for at in is_noisy.nonzero()[:, 0].tolist():
            name = encoder.sources[at] if encoder.sources else f"x{at}"
            if any(column.indicator for column in encoder.columns if column.name == name):
                raise UnsupportedError(
                    f"{name!r} has empty cells, whose fill is no measurement. Drop those rows, or "
                    "leave the column out of x_sd=."
                )
            if sd[:, at].median() >= scale[at]:
                raise InputError(
                    f"x_sd for {name!r} is as large as the column's own sd, so nothing of it would "
                    "be signal. Give an sd in the column's units, as x_sd={column: sd}."
                )
        eye = torch.eye(x.shape[1], dtype=x.dtype)
        picks = eye[:, is_noisy], eye[:, ~is_noisy]
        return cls(*picks, x.mean(0), scale.where(scale > 0, 1.0), len(x))

    def check_new(self, sd: Tensor) -> None:
        if (sd @ self.exact).any():
            raise UnsupportedError(
                "x_sd gives noise to a column that was fitted as exact, so the distribution of its "
                "true values is not known. Name only the fit's noisy columns, as {column: sd}."
            )

    # The Pyro program.

    def program(self, model: BoundModel, batch: Batch) -> None:
        """All of it, for a model of independent rows."""
        if self.integrated:
            given = self._given(self._sample_population(), batch)
            nodes, _ = self._nodes()
            shifts = (given.root[:, None] * nodes[:, None, :]).sum(-1)
            copies = batch.take(torch.arange(batch.n_rows).repeat_interleave(len(nodes)))
            each = model.forward(self._at(copies, (given.mean[:, None] + shifts).flatten(0, 1)))
            each = each.unflatten(0, (-1, len(nodes)))
            outputs, log_prob = each.mean(1), given.log_prob
            spread = (each - outputs[:, None])[..., 0].square().mean(1) + 1e-12
            known = 0 if batch.y_sd is None else batch.y_sd.reshape(-1).square()
            rows = batch._replace(y_sd=(spread * model.target.scale[0] ** 2 + known).sqrt())
        else:
            rows, log_prob = self.sample_true(batch)
            outputs = model.forward(rows)
        with pyro.plate(ROW, batch.n_rows):
            model.observe(outputs, rows)
            pyro.factor("x_measured", log_prob)

    def sample_true(self, batch: Batch) -> tuple[Batch, Tensor]:
        """Training rows with their true inputs, and the log density of each one's measurements."""
        given = self._given(self._sample_population(), batch)
        raw = pyro.sample("x_true_raw", self._normal(self.n_rows, self.noisy.shape[1]))
        return self._at(batch, given.at(raw[batch.extras[UNIT]])), given.log_prob

    def _sample_population(self) -> Draw:
        """a, B, L's diagonal, and L below that."""
        d, k = self.noisy.shape[1], self.exact.shape[1]
        priors = {
            "x_true_mean": self._normal(d),
            "x_true_slope": self._normal(k, d),
            "x_true_sd": dist.HalfNormal(self.loc.new_ones(d)).to_event(1),
            "x_true_mixing": self._normal(d * (d - 1) // 2),
        }
        return {name: pyro.sample(name, fn) for name, fn in priors.items() if all(fn.event_shape)}

    def _normal(self, *shape: int) -> Any:
        return dist.Normal(self.loc.new_zeros(shape), 1.0).to_event(len(shape))

    def _given(self, values: Draw, batch: Batch) -> _Given:
        """One measurement at a time, by Potter's square-root update, which allows an sd of 0."""
        n, d = batch.n_rows, self.noisy.shape[1]
        x, eye = (batch.x - self.loc) / self.scale, torch.eye(d, dtype=self.loc.dtype)
        w, sd = x @ self.noisy, (batch.extras["x_sd"] / self.scale) @ self.noisy
        mean, root = values["x_true_mean"].expand(n, d), eye * values["x_true_sd"]
        if "x_true_slope" in values:
            mean = mean + x @ self.exact @ values["x_true_slope"]
        for at, (j, i) in enumerate(combinations(range(d), 2)):
            root = root + values["x_true_mixing"][at] * eye[i, :, None] * eye[j]
        root, log_prob = root.expand(n, d, d), x.new_zeros(n)
        for j in range(d):
            own = root[:, j, None, :]
            total = own.square().sum((1, 2)) + sd[:, j].square()
            gain, error = (root * own).sum(-1) / total[:, None], w[:, j] - mean[:, j]
            log_prob = log_prob - 0.5 * (error.square() / total + (2 * math.pi * total).log())
            mean = mean + gain * error[:, None]
            root = root - (gain / (1 + sd[:, j] / total.sqrt())[:, None])[..., None] * own
        return _Given(mean, root, log_prob)

    def _at(self, batch: Batch, true: Tensor) -> Batch:
        """The rows with these standardised values, and without what was cached from the others."""
        is_noisy = self.noisy.sum(1)
        x = batch.x * (1 - is_noisy) + (true @ self.noisy.T) * self.scale + self.loc * is_noisy
        extras = {k: v for k, v in batch.extras.items() if k not in ("x_sd", "features")}
        return batch._replace(x=x, extras=extras)

    # Prediction.

    @property
    def copies(self) -> int:
        """Of each row, in a prediction."""
        return len(self._nodes()[0])

    def _nodes(self) -> tuple[Tensor, Tensor]:
        """``(node, d)`` with their weights. They reach into the tails, where a density may rest."""
        d = self.noisy.shape[1]
        if self.integrated:
            nodes = torch.cat([torch.eye(d), -torch.eye(d)]).to(self.loc.dtype) * d**0.5
            return nodes, torch.full((2 * d,), 0.5 / d, dtype=torch.float64)
        if d == 1:
            nodes = torch.linspace(-_REACH, _REACH, _NODES_PER_COLUMN, dtype=torch.float64)[:, None]
            return nodes.to(self.loc.dtype), (-0.5 * nodes[:, 0] ** 2).softmax(0)
        widening = 1 + 1 / d
        nodes = widening * normal_nodes(_NODES_PER_COLUMN * min(d, 4), d)
        weights = (-0.5 * (1 - widening**-2) * nodes.square().sum(1)).softmax(0)
        root = torch.linalg.cholesky(nodes.T * weights @ nodes)
        return (nodes @ root.inverse().T).to(self.loc.dtype), weights

    def at_random(self, draw: Draw, batch: Batch) -> Batch:
        """The rows with true inputs, drawn given their measurements."""
        given = self._given(draw, batch)
        return self._at(batch, given.at(torch.randn_like(given.mean)))

    def predictive(
        self, model: BoundModel, outputs: Outputs, draws: Draw, batch: Batch, rows: int
    ) -> Component:
        """y given the measurements: each draw is averaged over its own x given w."""
        nodes, weights = self._nodes()
        n, count = batch.n_rows, len(nodes)
        copies = batch.take(torch.arange(n).repeat_interleave(count))
        noise = nodes.repeat(n, 1)

        def at_true_inputs(draw: Draw, _: Batch) -> Tensor:
            return outputs(draw, self._at(copies, self._given(draw, copies).at(noise)))

        plain = copies._replace(extras={k: v for k, v in copies.extras.items() if k != "x_sd"})
        average = _Weighted(model.predictive(at_true_inputs, draws, plain, rows * count), weights)
        return _Convolved(average) if self.integrated else average


class _Weighted(AverageOverInputs):
    def __init__(self, inner: Component, weights: Tensor) -> None:
        super().__init__(inner, len(weights))
        self.weights = weights

    def over(self, values: Tensor) -> Tensor:
        return values.double().movedim(self.axis, -1) @ self.weights

    def log_prob(self, y: Tensor) -> Tensor:
        return (self.members("log_prob", y) + self.weights.log()).logsumexp(self.axis)

    def var_of_means(self) -> Tensor:
        means = self.members("mean")
        return self.over((means - self.over(means).unsqueeze(self.axis)).square())

    def choose(self, draws: int, rows: int) -> Tensor:
        return torch.multinomial(self.weights, draws * rows, True).view(draws, rows)


class _Convolved(FromDistribution):
    """A linear Gaussian model over Gaussian inputs is the Gaussian with the average's moments."""

    def __init__(self, average: Component) -> None:
        sd = average.aleatoric_var().sqrt()
        super().__init__(dist.Normal(average.mean(), sd, validate_args=False))
        self.average = average

    def experimental_var(self) -> Tensor:
        return self.average.experimental_var()
