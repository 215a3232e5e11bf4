"""Evidential heads: the net gives a conjugate prior over the likelihood's parameters.

Each is a Pyro `model` for given raw outputs, with its exact posterior as the `guide`. That pair's
ELBO is the marginal likelihood, which has a closed form, and so that is what training uses.
"""

from dataclasses import dataclass
from numbers import Real
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.nn.functional import softplus

from pyrouq.data.batch import Batch
from pyrouq.errors import InputError
from pyrouq.heads.classes import LabelHead
from pyrouq.heads.head import Head
from pyrouq.protocols import ROW, Component, FromDistribution

_CAVEAT = (
    "An evidential head's split is a heuristic: the likelihood fixes the total, and not its "
    "aleatoric and epistemic parts."
)
_LEAST_EVIDENCE = 1e-3


def _check_regularizer(head: Any) -> None:
    if not (isinstance(head.regularizer, Real) and 0 <= float(head.regularizer) < float("inf")):
        raise InputError(f"regularizer={head.regularizer!r}: give a number of at least 0.")


def _penalised(head: Any) -> str | None:
    name = f"{type(head).__name__}(regularizer={head.regularizer})"
    return f"{name} adds a penalty to the likelihood" if head.regularizer else None


@dataclass(frozen=True, eq=False)
class Evidential(Head, stored_as="heads.Evidential"):
    """σ² ~ InverseGamma(α, β), μ ~ Normal(γ, σ²/ν), y ~ Normal(μ, σ²) (Amini et al. 2020).

    It needs four outputs for each target. y is Student-t with 2α degrees of freedom. Its
    aleatoric variance is β/(α − 1), and its own epistemic variance β/(ν(α − 1)). The data do not
    identify that split, so results carry a caveat.

    Parameters
    ----------
    regularizer
        λ in the penalty λ |y − γ| (2ν + α) on misplaced evidence; 0.01 is usual. Above 0 this is
        no likelihood, and samplers refuse it.

    Examples
    --------
    >>> import torch
    >>> head = Evidential().bind([0.2, 0.9, 1.4])
    >>> sorted(pyro.poutine.trace(head.guide).get_trace(torch.zeros(3, 4), torch.ones(3)).nodes)
    ['_INPUT', '_RETURN', 'mean', 'row', 'variance']
    """

    regularizer: float = 0.0

    scaling = "affine"
    takes = ("offset",)
    has_symmetries = True

    def __post_init__(self) -> None:
        _check_regularizer(self)

    @property
    def n_outputs(self) -> int:
        return 4 * self.n_targets

    @property
    def locations(self) -> Tensor:
        """None, as the evidence is to say by itself what is not known."""
        return torch.empty(0, self.n_outputs)

    @property
    def not_a_likelihood(self) -> str | None:
        return _penalised(self)

    def _evidence(self, outputs: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """γ, ν, α − 1 and β/(α − 1). α − 1 stands alone, since 1 + softplus(−17) is 1."""
        gamma, raw_nu, raw_alpha, raw_sd = self._columns.split(outputs)
        nu, excess = softplus(raw_nu) + _LEAST_EVIDENCE, softplus(raw_alpha) + _LEAST_EVIDENCE
        return gamma, nu, excess, self._columns.noise_sd(raw_sd) ** 2

    def _parameters(self, outputs: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        gamma, nu, excess, aleatoric = self._evidence(outputs)
        return gamma, nu, 1 + excess, aleatoric * excess

    def distribution(self, outputs: Tensor) -> Any:
        gamma, nu, alpha, beta = self._parameters(outputs)
        scale = (beta * (1 + nu) / (nu * alpha)).sqrt()
        return self._columns.joint(dist.StudentT(2 * alpha, gamma, scale))

    def component(self, outputs: Tensor, batch: Batch) -> Component:
        outputs = self._columns.add_offset(outputs, batch)
        _, nu, excess, aleatoric = self._evidence(outputs)
        return _NormalInverseGamma(self.distribution(outputs), nu, 1 + excess, aleatoric)

    def observe(self, outputs: Tensor, batch: Batch) -> None:
        super().observe(outputs, batch)
        if self.regularizer and batch.y is not None:
            gamma, nu, alpha, _ = self._parameters(self._columns.add_offset(outputs, batch))
            misplaced = ((batch.y - gamma).abs() * (2 * nu + alpha)).reshape(len(batch.y), -1)
            pyro.factor("evidence_penalty", -self.regularizer * misplaced.sum(-1))

    def model(self, outputs: Tensor, y: Tensor | None = None) -> Tensor:
        """The generative program for raw outputs ``(row, k)``, on the model's scale."""
        with pyro.plate(ROW, len(outputs)):
            mean, variance = self._sample(*self._parameters(outputs))
            return pyro.sample("y", self._columns.joint(dist.Normal(mean, variance.sqrt())), obs=y)

    def guide(self, outputs: Tensor, y: Tensor) -> None:
        """The exact posterior of `model`'s sites."""
        gamma, nu, alpha, beta = self._parameters(outputs)
        surprise = nu * (y - gamma) ** 2 / (2 * (nu + 1))
        with pyro.plate(ROW, len(outputs)):
            self._sample((nu * gamma + y) / (nu + 1), nu + 1, alpha + 0.5, beta + surprise)

    def _sample(self, gamma: Tensor, nu: Tensor, alpha: Tensor, beta: Tensor) -> tuple[Any, Any]:
        variance = pyro.sample("variance", self._columns.joint(dist.InverseGamma(alpha, beta)))
        mean = pyro.sample("mean", self._columns.joint(dist.Normal(gamma, (variance / nu).sqrt())))
        return mean, variance


class _NormalInverseGamma(FromDistribution):
    caveat = _CAVEAT

    def __init__(self, fn: Any, nu: Tensor, alpha: Tensor, aleatoric: Tensor) -> None:
        super().__init__(fn, aleatoric / nu)
        self.nu, self.alpha, self.aleatoric = nu, alpha, aleatoric

    def parameters(self) -> dict[str, Tensor]:
        return {**super().parameters(), "nu": self.nu, "alpha": self.alpha}

    def aleatoric_var(self) -> Tensor:
        return self.aleatoric


@dataclass(frozen=True, eq=False)
class EvidentialCategorical(LabelHead, stored_as="heads.EvidentialCategorical"):
    """p ~ Dirichlet(1 + exp f(x)), y ~ Categorical(p) (Sensoy et al. 2018).

    It needs one output for each class. The aleatoric entropy is E H(p), in closed form, and the
    rest is epistemic. The data do not identify that split, so results carry a caveat.

    Parameters
    ----------
    classes
        The labels, in the order of the net's outputs.
    regularizer
        The weight of the KL divergence, from a flat Dirichlet, of the evidence for the wrong
        classes. Above 0 this is no likelihood, and samplers refuse it.

    Examples
    --------
    >>> EvidentialCategorical(regularizer=0.1).bind(["a", "b", "c"]).n_outputs
    3
    """

    regularizer: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_regularizer(self)

    @property
    def n_outputs(self) -> int:
        return self.n_classes

    @property
    def locations(self) -> Tensor:
        """None, as the evidence is to say by itself what is not known."""
        return torch.empty(0, self.n_outputs)

    @property
    def not_a_likelihood(self) -> str | None:
        return _penalised(self)

    def distribution(self, outputs: Tensor) -> Any:
        return dist.Categorical(logits=_concentration(outputs).log())

    def component(self, outputs: Tensor, batch: Batch) -> Component:
        return _Dirichlet(self.distribution(outputs), _concentration(outputs))

    def observe(self, outputs: Tensor, batch: Batch) -> None:
        super().observe(outputs, batch)
        if self.regularizer and batch.y is not None:
            wrong = _concentration(outputs.double()).where(~self._is_true(batch.y), 1.0)
            flat = dist.Dirichlet(torch.ones_like(wrong))
            divergence = torch.distributions.kl_divergence(dist.Dirichlet(wrong), flat)
            pyro.factor("evidence_penalty", -self.regularizer * divergence)

    def model(self, outputs: Tensor, y: Tensor | None = None) -> Tensor:
        """The generative program for raw outputs ``(row, class)`` and class codes."""
        with pyro.plate(ROW, len(outputs)):
            probs = pyro.sample("probs", dist.Dirichlet(_concentration(outputs)))
            return pyro.sample("y", dist.Categorical(probs), obs=y)

    def guide(self, outputs: Tensor, y: Tensor) -> None:
        """The exact posterior of `model`'s site."""
        with pyro.plate(ROW, len(outputs)):
            pyro.sample("probs", dist.Dirichlet(_concentration(outputs) + self._is_true(y)))

    def _is_true(self, y: Tensor) -> Tensor:
        return y.unsqueeze(-1) == torch.arange(self.n_classes)


def _concentration(outputs: Tensor) -> Tensor:
    return 1 + outputs.clamp(-30, 20).exp()


class _Dirichlet(FromDistribution):
    caveat = _CAVEAT

    def __init__(self, fn: Any, concentration: Tensor) -> None:
        super().__init__(fn)
        self.concentration = concentration

    def parameters(self) -> dict[str, Tensor]:
        return {**super().parameters(), "concentration": self.concentration}

    def aleatoric_entropy(self) -> Tensor:
        alpha = self.concentration
        return (alpha.sum(-1) + 1).digamma() - (self.probs() * (alpha + 1).digamma()).sum(-1)
