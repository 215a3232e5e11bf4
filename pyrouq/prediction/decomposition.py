"""The split of predictive uncertainty into aleatoric (noise) and epistemic (ignorance) parts.

With θ a posterior draw, numbers split by the law of total variance, and classes by the mutual
information between y and θ (Depeweg et al. 2018)::

    total     aleatoric       epistemic
    Var y  =  E Var(y | θ)  +  Var E(y | θ)
    H(y)   =  E H(y | θ)    +  I(y; θ)

Each part splits again (Del Corso et al. 2025, equations 6 to 9). Known measurement noise is the
experimental share of the first, and the rest is inherent. With m the model that a draw is of, the
second is Var E(y | m) or I(y; m) between the models, and the approximation within each.
"""

import torch
from torch import Tensor

from pyrouq.core.cached import cached_property
from pyrouq.protocols.component import Component, attempt


class Moments:
    """Expectations over weighted draws. Results are ``(row,)``, or have a further axis."""

    def __init__(self, component: Component, weights: Tensor) -> None:
        self.component, self.weights = component, weights

    def average(self, values: Tensor) -> Tensor:
        """E over draws, which are the first axis."""
        return torch.tensordot(self.weights, self._for_each_draw(values), 1)

    def _for_each_draw(self, values: Tensor) -> Tensor:
        return values.double().expand(len(self.weights), *values.shape[1:])

    @cached_property
    def means(self) -> Tensor:
        """``(draw, row)``: E(y | θ)."""
        return self._for_each_draw(self.component.mean())

    @cached_property
    def mean(self) -> Tensor:
        # Centred on one draw, so that equal draws have an epistemic variance of exactly zero.
        return self.means[0] + self.average(self.means - self.means[0])

    @cached_property
    def aleatoric_var(self) -> Tensor:
        """E Var(y | θ)."""
        return self.average(self.component.aleatoric_var())

    @cached_property
    def epistemic_var(self) -> Tensor:
        """Var E(y | θ), and any that a draw has within itself, as a GP's function does."""
        return self._var_of_means + self.average(self.component.epistemic_var())

    @cached_property
    def _var_of_means(self) -> Tensor:
        return self.average((self.means - self.mean).square_())

    @cached_property
    def sd(self) -> Tensor:
        variance = attempt(lambda: self.aleatoric_var + self.epistemic_var)
        if variance is None:
            variance = self.average(self.component.total_var()) + self._var_of_means
        return variance.sqrt()

    @cached_property
    def probs(self) -> Tensor:
        return self.average(self.component.probs())


def variance_split(moments: Moments) -> dict[str, Tensor]:
    aleatoric, epistemic = moments.aleatoric_var, moments.epistemic_var
    return {
        "aleatoric_var": aleatoric,
        "epistemic_var": epistemic,
        "total_var": aleatoric + epistemic,
    }


def class_entropy(moments: Moments) -> Tensor:
    """H(y), in nats."""
    return torch.special.entr(moments.probs).sum(-1)


def entropy_split(moments: Moments) -> dict[str, Tensor]:
    total = class_entropy(moments)
    aleatoric = moments.average(moments.component.aleatoric_entropy()).minimum(total)
    return {
        "aleatoric_entropy": aleatoric,
        "epistemic_entropy": total - aleatoric,
        "total_entropy": total,
    }


def four_parts(moments: Moments, models: Tensor, of_classes: bool) -> dict[str, Tensor]:
    """`models` ``(draw,)`` numbers the model that each draw is of, from 0."""
    component, kind = moments.component, "entropy" if of_classes else "var"
    aleatoric, epistemic, total = (entropy_split if of_classes else variance_split)(
        moments
    ).values()
    known = component.experimental_entropy() if of_classes else component.experimental_var()
    experimental, between = moments.average(known).minimum(aleatoric), torch.zeros_like(total)
    for model in models.unique() if models.any() else ():
        weights = moments.weights * (models == model)
        own = Moments(component, weights / weights.sum())
        gap = total - class_entropy(own) if of_classes else (own.mean - moments.mean).square()
        between = between + weights.sum() * gap
    between = between.clamp_min(0).minimum(epistemic)
    return {
        f"inherent_{kind}": aleatoric - experimental,
        f"experimental_{kind}": experimental,
        f"model_{kind}": between,
        f"approximation_{kind}": epistemic - between,
        f"total_{kind}": total,
    }


def label_prob_var(moments: Moments) -> Tensor:
    """Var p(the predicted class). What a draw itself leaves unsure is taken to be a Dirichlet."""
    probs, label = moments.component.probs().double(), moments.probs.argmax(-1)
    p = probs[:, torch.arange(len(label)), label]
    own = p * (1 - p) / (own_concentration(moments.component) + 1)
    return moments.average((p - moments.average(p)).square() + own)


def own_concentration(component: Component) -> Tensor:
    """``(draw, row)``: how sure one draw is of its class probabilities p; infinite if certain.

    It is the α of the Dirichlet(α p) with the draw's aleatoric entropy, which is
    ψ(α + 1) − Σ p ψ(α p + 1). That is exact for an evidential head, and a close match for a GP.
    """
    probs, entropy = component.probs().double(), component.aleatoric_entropy().double()
    unsure = torch.special.entr(probs).sum(-1) - entropy > 1e-9
    result = torch.full(unsure.shape, torch.inf, dtype=torch.float64)
    p, wanted = probs.expand(*unsure.shape, -1)[unsure], entropy.expand_as(unsure)[unsure]
    log_alpha, step = torch.full_like(wanted, 8.0), 8.0
    for _ in range(20):
        alpha = log_alpha.exp()
        found = (alpha + 1).digamma() - (p * (alpha[:, None] * p + 1).digamma()).sum(-1)
        log_alpha, step = log_alpha + step * (wanted - found).sign(), step / 2
    result[unsure] = log_alpha.exp()
    return result


def shared_size(values: Tensor, weights: Tensor) -> Tensor:
    """``(draw, ...)``: the root mean square over the last axis, of what the draws agree on.

    Each draw is projected on the posterior mean. Its own root mean square would count the
    posterior's doubt too, and never reach zero; this is negative where a draw opposes the rest.
    """
    mean = torch.tensordot(weights, values, 1)
    return (values * mean).mean(-1) / mean.square().mean(-1).sqrt().clamp_min(1e-300)
