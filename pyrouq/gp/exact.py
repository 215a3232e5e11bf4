"""The exact GP: the function is integrated out, and only hyperparameters are sampled.

See Rasmussen and Williams (2006), Gaussian Processes for Machine Learning, sections 2.2 and 5.4.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor

from pyrouq.core.cached import cached_property
from pyrouq.data.batch import Batch
from pyrouq.data.groups import Groups
from pyrouq.gp import means
from pyrouq.gp.bound import BoundGP
from pyrouq.gp.hyperparameters import Space
from pyrouq.gp.inducing import Residual
from pyrouq.gp.kernels import Covariance
from pyrouq.gp.likelihood import Conjugate, Noise
from pyrouq.gp.marginal import Marginal
from pyrouq.noisy_inputs import UNIT
from pyrouq.protocols import Component, Draw, Outputs
from pyrouq.protocols.abilities import Conditioned
from pyrouq.protocols.kind import STATISTICAL, ModelKind
from pyrouq.protocols.model import BELIEFS

_JITTER = 1e-11
_LEAST_WEIGHT = 1e-8
_FLOATS_IN_A_CHUNK = 2**22
_FEW_ROWS = 100
_MOST_ROWS = {"nuts": 250, "laplace": 500}


class _PriorDraw(NamedTuple):
    """One draw of the hyperparameters."""

    features: Callable[[Batch], Tensor]
    covariance: Covariance
    mean: means.Function
    noise: Noise

    def at(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """The rows' features, and their prior mean and noise variance, each ``(row, target)``."""
        x = self.features(batch)
        offset, noise = self.noise(batch)
        return x, self.mean(x) + offset, noise + self.covariance.nugget(x)[:, None]

    def given(self, rows: Batch, values: Tensor, sd: Tensor) -> tuple["_PriorDraw", Tensor]:
        """The GP given that f(rows) + Normal(0, sd) came to `values`, and their log density."""
        (z, mean, _), kernel = self.at(rows), self.covariance
        root = torch.linalg.cholesky(kernel.between(z, z) + sd.square().diag_embed())
        errors = torch.linalg.solve_triangular(root, values[:, None] - mean, upper=False)

        def explained(x: Tensor) -> Tensor:
            return torch.linalg.solve_triangular(root, kernel.between(z, x), upper=False).T

        covariance = Covariance(
            lambda a, b: kernel.between(a, b) - explained(a) @ explained(b).T,
            lambda x: kernel.diagonal(x) - explained(x).square().sum(-1),
            kernel.nugget,
        )
        terms = -0.5 * (errors[:, 0] ** 2 + math.log(2 * math.pi)) - root.diagonal().log()
        after = self._replace(
            covariance=covariance, mean=lambda x: self.mean(x) + explained(x) @ errors
        )
        return after, terms.sum()


class _Evidence:
    """The training rows under one draw: y ~ Normal(mean, K + noise / weight), for each target."""

    def __init__(self, prior: _PriorDraw, batch: Batch) -> None:
        assert batch.y is not None
        self.x, self.mean, self.noise = prior.at(batch)
        self.y = batch.y.reshape(batch.n_rows, -1)
        weights = self.y.new_ones(len(self.y)) if batch.weights is None else batch.weights
        self.weights = weights.clamp_min(_LEAST_WEIGHT)[:, None]
        # Without the jitter, repeated rows of a noise-free function would make K singular.
        jitter = _JITTER * prior.covariance.diagonal(self.x)[:, None]
        self.added = self.noise / self.weights + jitter
        gram = prior.covariance.between(self.x, self.x)
        self.covariances = [gram + added.diag_embed() for added in self.added.T]
        self.roots = [torch.linalg.cholesky(covariance) for covariance in self.covariances]

    def whiten(self, target: int, columns: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self.roots[target], columns, upper=False)

    def whitened_errors(self, target: int) -> Tensor:
        return self.whiten(target, (self.y - self.mean)[:, target, None])

    def repeats(self) -> Tensor:
        """What turns a row with noise / w into w copies of that row."""
        log_noise = math.log(2 * math.pi) + self.noise.log()
        return -0.5 * ((self.weights - 1) * log_noise + self.weights.log()).sum()

    def leave_one_out(self) -> Tensor:
        """Outputs for a single copy of each row, given all the other rows."""
        errors, variances = [], []
        for target in range(len(self.roots)):
            inverse = self.whiten(target, self.y.new_ones(len(self.y)).diag_embed())
            variances.append(1 / inverse.square().sum(0)[:, None])
            errors.append(variances[-1] * (inverse.T @ self.whitened_errors(target)))
        mean, var = self.y - torch.cat(errors, -1), torch.cat(variances, -1) - self.added
        return Conjugate.pack(mean, var, self.noise)

    def without(self, rows: Tensor, prior: _PriorDraw, batch: Batch) -> Tensor:
        """Outputs at each row of `batch`, given all the training rows but its own among `rows`."""
        x, mean, noise = prior.at(batch)
        cross, shifts, explained = prior.covariance.between(self.x, x), [], []
        for target in range(len(self.roots)):
            # Once whitened, to leave a row out is to project out its own direction.
            own = self.whiten(target, torch.eye(len(self.x), dtype=x.dtype))
            own, whole = (own / own.norm(dim=0))[:, rows], self.whiten(target, cross)
            rest = whole - own * (own * whole).sum(0)
            shifts.append(rest.T @ self.whitened_errors(target))
            explained.append(rest.square().sum(0)[:, None])
        var = prior.covariance.diagonal(x)[:, None] - torch.cat(explained, -1)
        return Conjugate.pack(mean + torch.cat(shifts, -1), var.clamp_min(0), noise)


@dataclass(frozen=True, eq=False)
class ExactGP(BoundGP, Conditioned, stored_as="gp.ExactGP"):
    """A GP with Gaussian noise, whose outputs are conditioned on the training rows."""

    space: Space
    objective: str = "posterior"
    conditioned: bool = True

    @cached_property
    def sample_kernels(self) -> list[Callable[[], Covariance]]:
        return [self.source.kernel.bind("kernel", self.space)]

    def _sample_prior(self, weighed: bool = False) -> _PriorDraw:
        """Given any beliefs. With `weighed`, their density under θ joins θ's prior."""
        prior = self._sample_hyperparameters()
        if self.beliefs is None:
            return prior
        believed, sd = self.beliefs.standardised(self.target)
        prior, log_density = prior.given(self.beliefs.rows, believed, sd)
        if weighed:
            pyro.factor(BELIEFS, log_density, has_rsample=True)
        return prior

    def _sample_hyperparameters(self) -> _PriorDraw:
        with poutine.mask(mask=self.objective == "posterior"):
            noise = Conjugate(self.head).sample_noise()
            net, covariance = self.sample_features(), self.sample_kernels[0]()
            mean = self.sample_mean()
            if not self.groups:
                return _PriorDraw(lambda batch: net(batch.x), covariance, mean, noise)
            return _PriorDraw(
                lambda batch: _with_levels(net(batch.x), self.groups, batch),
                _with_effects(covariance, self.groups, self.n_features),
                lambda x: mean(x[:, : self.n_features]),
                noise,
            )

    def program(self, batch: Batch) -> None:
        """θ ~ its priors, and y ~ Normal(m(x), k(x, x) + σ² I)."""
        if self.noisy_inputs:
            batch, log_prob = self.noisy_inputs.sample_true(batch)
            pyro.factor("x_measured", log_prob.sum())
        evidence = _Evidence(self._sample_prior(weighed=True), batch)
        if self.objective == "loo":
            left_out = self.component(evidence.leave_one_out(), batch).distribution()
            pyro.factor("y", (evidence.weights[:, 0] * left_out.log_prob(batch.y)).sum())
            return
        covariances, roots = (
            torch.stack(each) if len(each) > 1 else each[0]
            for each in (evidence.covariances, evidence.roots)
        )
        mean, y = (t.T.reshape(roots.shape[:-1]) for t in (evidence.mean, evidence.y))
        pyro.sample("y", Marginal.of(mean, covariances, roots).to_event(), obs=y)
        if batch.weights is not None:
            pyro.factor("y_weights", evidence.repeats())

    def _conditional(self, batch: Batch) -> tuple[Tensor, list[Residual], Tensor]:
        """The mean of f, its residual for each target, and the noise variance."""
        prior = self._sample_prior()
        x, mean, noise = prior.at(batch)
        targets = range(mean.shape[1])
        if not self.conditioned:
            unexplained = Residual(prior.covariance, x, x.new_zeros(len(x), 1))
            return mean, [unexplained for _ in targets], noise
        evidence = _Evidence(prior, self._true_rows())
        cross = prior.covariance.between(evidence.x, x)
        left = [Residual(prior.covariance, x, evidence.whiten(t, cross).T) for t in targets]
        shifts = [left[t].explained @ evidence.whitened_errors(t) for t in targets]
        return mean + torch.cat(shifts, -1), left, noise

    def _true_rows(self) -> Batch:
        return self.noisy_inputs.sample_true(self.batch)[0] if self.noisy_inputs else self.batch

    def forward(self, batch: Batch) -> Tensor:
        mean, left, noise = self._conditional(batch)
        if batch.extras.get("joint"):
            mean = mean + torch.cat([part.draw(1) for part in left], -1)
            return Conjugate.pack(mean, torch.zeros_like(mean), noise)
        return Conjugate.pack(mean, torch.cat([part.variance() for part in left], -1), noise)

    def residual(self, batch: Batch) -> Residual:
        return self._conditional(batch)[1][0]

    def left_out(self, draws: Draw) -> Component:
        """p(yᵢ | y₋ᵢ, θ) for each draw and training row, in the target's units."""

        def outputs(draw: Draw, batch: Batch) -> Tensor:
            with poutine.block(), self.points.using(draw), self.pinned(draw):
                prior = self._sample_prior()
                evidence = _Evidence(prior, self._true_rows())
                if self.noisy_inputs:  # A row's own true inputs have seen its y, so are not used.
                    return evidence.without(batch.extras[UNIT], prior, batch)
                return evidence.leave_one_out()

        return self.predictive(outputs, draws, self.batch)

    def log_likelihood(self, outputs: Outputs, draws: Draw, batch: Batch) -> Tensor:
        """Of each row given the others, which is what PSIS-LOO needs where rows are coupled."""
        assert self.observed is not None
        return self.left_out(draws).log_prob(self.observed)

    def before_data(self) -> Self:
        return replace(self, conditioned=False)

    @property
    def n_values(self) -> int:
        return self.batch.n_rows

    def rows_at_once(self, n_draws: int) -> int:
        """Enough to repay factorising the training rows again for each chunk."""
        return max(self.n_values, _FLOATS_IN_A_CHUNK // max(n_draws, self.n_values))

    @cached_property
    def example(self) -> Batch:
        return self.batch.take(slice(64))

    @property
    def independent_rows(self) -> bool:
        return False

    @property
    def not_a_likelihood(self) -> str | None:
        if self.objective == "posterior":
            return None
        return f"GP(objective={self.objective!r}) leaves out the priors, and only has a maximum"

    @property
    def kind(self) -> ModelKind:
        """Each draw costs a factorisation of the training rows, to fit and again to predict."""
        if self.stochastic_net:
            return replace(super().kind, svi_settings={"learning_rate": 0.04, "draws": 200})
        method = next((name for name, most in _MOST_ROWS.items() if self.n_values <= most), "map")
        sampled = self.objective == "posterior" and not self.modules
        if self.noisy_inputs:  # Each draw is predicted at many values of each row's inputs.
            return replace(STATISTICAL, preferred_method="nuts", nuts_draws=400)
        kind = STATISTICAL
        if self.n_values > _FEW_ROWS:  # These give the few hyperparameters an ESS of about 1,000.
            kind = replace(kind, nuts_draws=400, nuts_warmup=100)
        return replace(kind, preferred_method=method if sampled else "map")

    def guide(self) -> Callable[[Batch], Any] | None:
        """General guides serve where all the sites are hyperparameters."""
        return super().guide() if self.stochastic_net else None


def _with_levels(x: Tensor, groups: Groups, batch: Batch) -> Tensor:
    """`x` and one more column for each group: its code for a known level, below 0 for a new one."""
    columns = [x]
    for rows in (batch.groups[name] for name in groups.levels):
        code, key = rows["code"], rows.get("key")
        columns.append((code if key is None else code.where(key < 0, -1 - key))[:, None].to(x))
    return torch.cat(columns, -1)


def _with_effects(covariance: Covariance, groups: Groups, n_inputs: int) -> Covariance:
    """The covariance of f plus the effects, on inputs from `_with_levels`.

    Effects of sd τ ~ HalfNormal(1) add τ² to the covariance of any two rows of one level. So a
    level that was not in training has that variance left, and all its rows share it.
    """
    prior = dist.HalfNormal(torch.ones(1, dtype=torch.float64)).to_event(1)
    variances = [pyro.sample(f"{name}_scale", prior).square() for name in groups.levels]

    def between(a: Tensor, b: Tensor) -> Tensor:
        shared = (v * (a[:, i, None] == b[:, i]) for i, v in enumerate(variances, n_inputs))
        return sum(shared, covariance.between(a[:, :n_inputs], b[:, :n_inputs]))

    return Covariance(
        between,
        lambda x: sum(variances, covariance.diagonal(x[:, :n_inputs])),
        lambda x: covariance.nugget(x[:, :n_inputs]),
    )
