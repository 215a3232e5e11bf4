"""Test-time augmentation: average a prediction over plausible versions of each input."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pyrouq.errors import InputError
from pyrouq.posthoc.transforms import Transform
from pyrouq.prediction import Prediction
from pyrouq.prediction.arguments import check_count
from pyrouq.prediction.prediction import check_prediction
from pyrouq.protocols import Component
from pyrouq.runtime.isolation import isolated, resolve_seed


def predictor(fit: Any, **options: Any) -> Callable[[Any], Prediction]:
    """``fit.predict`` with these options, or the user's own function of the same form."""
    if hasattr(fit, "bound"):
        return lambda x: fit.predict(x, **options)
    predict = getattr(fit, "predict", fit)
    if not callable(predict):
        raise InputError("fit must be a Fit, or a function from inputs to a Prediction.")
    return lambda x: check_prediction(predict(x), "The function's result")


def augment(
    fit: Any,
    x: Any,
    transforms: Transform | Sequence[Transform],
    n: int = 16,
    *,
    seed: int | None = 0,
) -> Prediction:
    """Predict from `n` randomly changed copies of `x`, and mix the results (Wang et al. 2019).

    The spread over copies is doubt about the input, so it counts as aleatoric. Epistemic
    uncertainty stays the spread over posterior draws.

    Parameters
    ----------
    fit
        A `Fit`, or any function from inputs to a `Prediction`.
    transforms
        Functions from inputs to inputs, applied in turn: your own, or `uq.posthoc.transforms`.
        `seed` governs those that use torch's generator.

    Examples
    --------
    >>> from pyrouq.posthoc.transforms import noise
    >>> model = lambda x: Prediction.from_gaussians(3 * x, sd=0.01)
    >>> round(float(augment(model, torch.zeros(1), noise(1.0), n=200).sd[0]))
    3
    """
    steps = list(transforms) if isinstance(transforms, Sequence) else [transforms]
    if not steps or not all(map(callable, steps)):
        raise InputError(f"transforms={transforms!r}: give one or more functions of x.")
    seed = resolve_seed(seed)
    predict, copies = predictor(fit, seed=seed), []
    with isolated(seed):
        for _ in range(check_count(n, "n")):
            changed = copy.deepcopy(x)
            for step in steps:
                changed = step(changed)
            copies.append(predict(changed))
    first = copies[0]
    if any((len(p), p.n_draws) != (len(first), first.n_draws) for p in copies):
        raise InputError("The copies of x gave different numbers of rows or draws: keep every row.")
    return Prediction(
        lambda rows: _Averaged([p.chunks.source(rows) for p in copies]),
        first.index,
        first.target,
        first.n_draws,
        first.chunks.weights.log(),
        first.coupled,
        first.chunks.size,
    )


class _Averaged(Component):
    """Under each draw, an equal mixture over the copies."""

    def __init__(self, parts: Sequence[Component]) -> None:
        self.parts = parts
        self.reason, self.caveat = "it is an average over copies", parts[0].caveat
        self.discrete, self.quantile_range = parts[0].discrete, parts[0].quantile_range

    def _each(self, method: str, *args: Tensor) -> Tensor:
        return torch.stack([getattr(part, method)(*args) for part in self.parts])

    def parameters(self) -> dict[str, Tensor]:
        if "probs" in self.parts[0].parameters():
            return {"probs": self.probs()}
        return super().parameters()

    def log_prob(self, y: Tensor) -> Tensor:
        each = self._each("log_prob", y)
        return each.logsumexp(0) - each.new_tensor(len(each)).log()

    def cdf(self, y: Tensor) -> Tensor:
        return self._each("cdf", y).mean(0)

    def sample(self) -> Tensor:
        return self.parts[int(torch.randint(len(self.parts), ()))].sample()

    def mean(self) -> Tensor:
        return self._each("mean").mean(0)

    def aleatoric_var(self) -> Tensor:
        return self._each("aleatoric_var").mean(0) + self._each("mean").var(0, correction=0)

    def epistemic_var(self) -> Tensor:
        return self._each("epistemic_var").mean(0)

    def probs(self) -> Tensor:
        return self._each("probs").mean(0)

    def aleatoric_entropy(self) -> Tensor:
        own_epistemic = torch.special.entr(self._each("probs")).sum(-1) - self._each(
            "aleatoric_entropy"
        )
        return super().aleatoric_entropy() - own_epistemic.mean(0)
