"""Recalibration of counts, which cannot be stretched and stay whole numbers."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from scipy import optimize, special
from torch import Tensor
from torch.special import log_ndtr, ndtr, ndtri

from pyrouq.errors import InputError, UnsupportedError
from pyrouq.posthoc.class_maps import NO_SPLIT
from pyrouq.posthoc.learned import Learned, derived
from pyrouq.prediction import Prediction
from pyrouq.prediction.integrals import sum_over
from pyrouq.prediction.mixture import Mixture
from pyrouq.prediction.quantiles import invert_cdf
from pyrouq.protocols import Component

_FAR = 1e-11  # Nearer than this to 0 or 1, a cdf has too few digits left.
_TAIL = 1e-9


@dataclass(frozen=True, eq=False)
class CountScale(Learned):
    """F′(y) = Φ((Φ⁻¹(F(y)) − shift) / factor), with the pair that has the best likelihood.

    A count is a normal score cut at the steps of its cdf, and it is that score that is stretched.
    """

    shift: float
    factor: float

    @classmethod
    def learn(cls, pred: Prediction, y: Tensor) -> Self:
        if y.ndim > 1:
            raise UnsupportedError("Several counts cannot be recalibrated. Use uq.conformalize.")
        steps = pred.chunks.map(lambda m, y: torch.stack([_score(m, y - 1), _score(m, y)], -1), y)
        if not (possible := (steps[:, 0] < steps[:, 1]) & (y == y.round())).all():
            at = int(possible.int().argmin())
            raise InputError(
                f"y is {y[at]:g} at position {at}, which pred cannot give. Correct it."
            )

        def nll(point: np.ndarray) -> float:
            scores = (steps - point[0]) / np.exp(point[1])
            # A standard normal prior, as rows that all fall in one step would take a factor of 0.
            return point @ point / 2 - float(_log_between(*scores.T).sum())

        options = {"initial_simplex": 0.3 * np.eye(3, 2, -1), "xatol": 1e-4}
        best = optimize.minimize(nll, np.zeros(2), method="Nelder-Mead", options=options).x
        return cls(pred.target, float(best[0]), float(np.exp(best[1])))

    def __call__(self, pred: Prediction) -> Prediction:
        if not self._check(pred).chunks.first.component.discrete:
            raise InputError("This was learnt for counts, but pred is of a continuous target.")
        return derived(pred, lambda m: _Stretched(m, self.shift, self.factor), pooled=True)


def _score(base: Mixture, y: Tensor) -> Tensor:
    """Φ⁻¹(F(y)). Far out, a tail is summed as a geometric series from its first two terms."""
    y = y.floor()
    p = base.cdf(y)
    scores = ndtri(p)
    for sign, far, nearest in ((1, p < _FAR, y), (-1, p > 1 - _FAR, y + 1)):
        if far.any():
            first, second = base.log_prob(nearest), base.log_prob(nearest - sign)
            ratio = (second - first).exp().nan_to_num(0.0).clamp_max(1 - 1e-9)
            tail = special.ndtri_exp((first - (-ratio).log1p()).clamp_max(0).numpy())
            scores = scores.where(~far, sign * torch.from_numpy(tail))
    return scores


def _log_between(lower: Tensor, upper: Tensor) -> Tensor:
    """log(Φ(upper) − Φ(lower)), in the tail where that keeps its digits."""
    near, far = log_ndtr(upper.where(lower < 0, -lower)), log_ndtr(lower.where(lower < 0, -upper))
    return (near + (-(far - near).expm1()).log()).where(lower < upper, -torch.inf)


class _Stretched(Component):
    """One draw with the cdf of a `CountScale`."""

    reason, discrete = "it was recalibrated", True

    def __init__(self, base: Mixture, shift: float, factor: float) -> None:
        self.base, self.shift, self.factor = base, shift, factor

    def _score(self, y: Tensor) -> Tensor:
        return (_score(self.base, y) - self.shift) / self.factor

    def cdf(self, y: Tensor) -> Tensor:
        return ndtr(self._score(y))[None]

    def log_prob(self, y: Tensor) -> Tensor:
        log_prob = _log_between(self._score(y - 1), self._score(y))
        return log_prob.where(y == y.round(), -torch.inf)[None]

    def quantile(self, q: float | Tensor) -> Tensor:
        centre, spread = self.base.location
        rough = centre + self.shift * spread, self.factor * spread
        return invert_cdf(lambda y: self.cdf(y)[0], q, *rough, discrete=True)[None]

    def sample(self) -> Tensor:
        return self.quantile(torch.rand_like(self.base.location[0]).clamp(_TAIL, 1 - _TAIL))

    @cached_property
    def _moments(self) -> tuple[Tensor, Tensor]:
        """For K = Y − least: E K = Σ P(K > k), and E K² = Σ (2k + 1) P(K > k)."""
        least, most = self.quantile(_TAIL)[0], self.quantile(1 - _TAIL)[0]

        def beyond(y: Tensor) -> Tensor:
            return ndtr(-self._score(y))

        first = sum_over(beyond, least, most)
        second = sum_over(lambda y: (2 * (y - least) + 1) * beyond(y), least, most)
        return (least + first)[None], (second - first**2)[None]

    def mean(self) -> Tensor:
        return self._moments[0]

    def total_var(self) -> Tensor:
        return self._moments[1]

    def aleatoric_var(self) -> Tensor:
        raise UnsupportedError(NO_SPLIT)

    epistemic_var = aleatoric_var
