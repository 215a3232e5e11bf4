"""What a fit believes about candidate rows, and the greedy choice of a batch among them."""

import math
from collections.abc import Callable
from functools import cached_property

import pandas as pd
import torch
from torch import Tensor

from pyrouq.data.batch import Batch
from pyrouq.errors import InputError
from pyrouq.fitting.evaluation import Draws
from pyrouq.prediction.mixture import Mixture
from pyrouq.prediction.split import entropy_split
from pyrouq.runtime.torch_internals import tensors_in

# The share of a row's variance that choosing it leaves. It is above 0 so that a batch can go on
# past the point where a model with few parameters would be known exactly.
_NUGGET = 1e-4


class Belief:
    """The posterior over the function at some rows, as far as its second moments.

    Attributes
    ----------
    uncertainty
        ``(row,)``: epistemic variance, summed over standardised targets, or epistemic entropy.
    deviations
        ``(row, draw × output)``, scaled so that their products are the covariance between draws.
    own
        ``(row, draw)``: the uncertainty that each draw itself leaves, on the same scale.
    means
        ``(row, draw)``, for one numeric target.
    inputs
        ``(row, input)``, standardised.
    """

    def __init__(self, draws: Draws, batch: Batch) -> None:
        self.draws, self.batch, self.inputs = draws, batch, _as_matrix(batch)
        chunks = draws.prediction(batch, pd.RangeIndex(batch.n_rows)).chunks
        found = chunks.collect(self._of_classes if draws.bound.target.classes else self._of_numbers)
        self.weights, self.means = chunks.weights, found.get("means")
        self.uncertainty, self.own = found["uncertainty"], found["own"]
        self.deviations = found["deviations"]
        self._own_sd = (self.own @ self.weights).sqrt()

    def _of_numbers(self, mixture: Mixture) -> dict[str, Tensor]:
        means = torch.atleast_3d(mixture.means)
        scale = means.new_tensor(self.draws.bound.target.scale)
        own = torch.atleast_3d(mixture.component.epistemic_var()).expand_as(means)
        rows = means.shape[1]
        return {
            "uncertainty": (mixture.epistemic_var.reshape(rows, -1) / scale**2).sum(-1),
            "deviations": _by_row((means - mixture.mean.reshape(rows, -1)) / scale, mixture),
            "own": (own / scale**2).sum(-1).T,
            "means": means[..., 0].T,
        }

    def _of_classes(self, mixture: Mixture) -> dict[str, Tensor]:
        probs, mean = mixture.component.probs(), mixture.probs
        own = torch.special.entr(probs).sum(-1) - mixture.component.aleatoric_entropy()
        return {
            "uncertainty": entropy_split(mixture)["epistemic_entropy"],
            # To second order, the mutual information is Σ Var(p) / 2p over the classes.
            "deviations": _by_row((probs - mean) / (2 * mean).clamp_min(1e-12).sqrt(), mixture),
            "own": own.clamp_min(0).T,
        }

    def variance(self) -> Tensor:
        return self.deviations.square().sum(-1) + self._own_sd**2

    def covariance(self, row: int) -> Tensor:
        """``(row,)``: of every row with this one."""
        between = self.deviations @ self.deviations[row]
        if not self._own_sd[row]:
            return between
        return between + self._own_sd * self._own_sd[row] * self._own_correlation(row)

    @cached_property
    def _own_correlation(self) -> Callable[[int], Tensor]:
        """The model's, under a typical draw. Failing that, near rows are taken to be alike."""
        typical = int(self.own.sum(0).median(0).indices)
        draw = {name: value[typical] for name, value in self.draws.values.items()}
        with self.draws.running():
            return self.draws.bound.own_correlation(draw, self.batch) or self._nearness

    def _nearness(self, row: int) -> Tensor:
        squared = (self.inputs - self.inputs[row]).square().sum(-1)
        return torch.exp(-2 * squared / self.inputs.shape[1])


class Uncertainty:
    """Scores each row by the epistemic uncertainty that it still has."""

    def __init__(self, belief: Belief) -> None:
        self.belief = belief

    def __call__(self, share: Tensor, chosen: list[int]) -> Tensor:
        return self.belief.uncertainty * share


class Improvement:
    """Scores each row by the log of E max(f − best, 0).

    Rows already chosen are believed to come out at their means, which may raise the best value, and
    narrows the other rows about theirs.
    """

    def __init__(self, belief: Belief, maximize: bool, best: float) -> None:
        assert belief.means is not None
        bound, sign = belief.draws.bound, 1 if maximize else -1
        self.best, self.weights = sign * best, belief.weights
        self.mean = sign * belief.means @ belief.weights
        self.deviations = sign * belief.means - self.mean[:, None]
        self.own_sd = belief.own.sqrt() * bound.target.scale[0]
        # A draw with no variance of its own either improves or does not. A little smoothing keeps
        # the rows ranked where none of the draws at hand happens to.
        spread = (self.deviations.square() @ self.weights).sqrt()[:, None]
        self.own_sd = self.own_sd.maximum(0.1 * spread)

    def __call__(self, share: Tensor, chosen: list[int]) -> Tensor:
        best, shrink = max([self.best, *self.mean[chosen].tolist()]), share.sqrt()[:, None]
        sd = (shrink * self.own_sd).clamp_min(1e-100)
        z = (self.mean[:, None] + shrink * self.deviations - best) / sd
        return (sd.log() + _log_improvement(z) + self.weights.log()).logsumexp(-1)


def choose(belief: Belief, score: Uncertainty | Improvement, n: int) -> list[int]:
    """Take the best row, condition on it as in a pivoted Cholesky factorisation, and repeat."""
    first = belief.variance().clamp_min(1e-300)
    left, factor = first.clone(), first.new_zeros(n, len(first))
    free = torch.ones(len(first), dtype=torch.bool)
    chosen: list[int] = []
    for i in range(n):
        scores = score(left / first, chosen)
        row = int(free.nonzero()[scores[free].argmax()])
        chosen.append(row)
        free &= (belief.inputs != belief.inputs[row]).any(-1)
        column = belief.covariance(row) - factor[:i, row] @ factor[:i]
        factor[i] = column / (left[row] + _NUGGET * first[row]).sqrt()
        left = (left - factor[i] ** 2).maximum(1e-12 * first)
    return chosen


def _log_improvement(z: Tensor) -> Tensor:
    """log(φ(z) + z Φ(z)), which far below 0 is log φ(z) − 2 log |z|, and never underflows."""
    log_density = -0.5 * z**2 - 0.5 * math.log(2 * math.pi)
    mills = math.sqrt(math.pi / 2) * torch.special.erfcx(-z / math.sqrt(2))
    below = log_density + torch.where(z > -1e3, torch.log1p(z * mills), -2 * z.abs().log())
    return torch.where(z > 0, (log_density.exp() + z * torch.special.ndtr(z)).log(), below)


def _by_row(deviations: Tensor, mixture: Mixture) -> Tensor:
    return (deviations * mixture.weights.sqrt()[:, None, None]).transpose(0, 1).flatten(1)


def _as_matrix(batch: Batch) -> Tensor:
    n = batch.n_rows
    given = tensors_in((batch.x, batch.groups))
    parts = [t.reshape(n, -1).double() for t in given if n and t.shape[:1] == (n,)]
    if not parts:
        raise InputError("candidates has no rows: give inputs like those of x.")
    inputs = torch.cat(parts, 1)
    return (inputs - inputs.mean(0)) / inputs.std(0, correction=0).clamp_min(1e-100)
