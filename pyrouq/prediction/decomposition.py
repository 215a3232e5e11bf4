"""Aleatoric and epistemic parts, and the summary of each row."""

import torch
from torch import Tensor

from pyrouq.prediction.mixture import Mixture, attempt


def variance_split(mixture: Mixture) -> dict[str, Tensor]:
    """The law of total variance: Var y = E Var(y | θ) + Var E(y | θ)."""
    aleatoric, epistemic = mixture.aleatoric_var, mixture.epistemic_var
    return {
        "aleatoric_var": aleatoric,
        "epistemic_var": epistemic,
        "total_var": aleatoric + epistemic,
    }


def class_entropy(mixture: Mixture) -> Tensor:
    return torch.special.entr(mixture.probs).sum(-1)


def entropy_split(mixture: Mixture) -> dict[str, Tensor]:
    """H(y) = E H(y | θ) + I(y; θ), in nats."""
    total = class_entropy(mixture)
    aleatoric = mixture.average(mixture.component.aleatoric_entropy()).minimum(total)
    return {
        "aleatoric_entropy": aleatoric,
        "epistemic_entropy": total - aleatoric,
        "total_entropy": total,
    }


def numeric_summary(mixture: Mixture, level: float) -> dict[str, Tensor | None]:
    """Whatever the component can give of the mean, sd, interval and split."""
    return {
        "mean": attempt(lambda: mixture.mean),
        "sd": attempt(lambda: mixture.sd),
        "lower": attempt(lambda: mixture.quantile((1 - level) / 2)),
        "upper": attempt(lambda: mixture.quantile((1 + level) / 2)),
        **(attempt(lambda: variance_split(mixture)) or {}),
    }


def class_summary(mixture: Mixture) -> dict[str, Tensor]:
    return {"probs": mixture.probs, **(attempt(lambda: entropy_split(mixture)) or {})}
