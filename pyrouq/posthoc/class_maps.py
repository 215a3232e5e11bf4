"""Recalibration of class probabilities. Each map acts on the average over draws."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from scipy import optimize, special
from torch import Tensor

from pyrouq.errors import UnsupportedError, warn
from pyrouq.posthoc.learned import Learned, derived
from pyrouq.prediction import Prediction
from pyrouq.prediction.arrays import Probabilities

NO_SPLIT = (
    "A recalibrated prediction has no aleatoric and epistemic split, because the draws were "
    "pooled first. Call decompose() on the original."
)


class _Pooled(Probabilities):
    def aleatoric_entropy(self) -> Tensor:
        raise UnsupportedError(NO_SPLIT)


class ClassMap(Learned):
    def __call__(self, pred: Prediction) -> Prediction:
        return derived(
            self._check(pred),
            lambda m: _Pooled(torch.from_numpy(self.apply(m.probs.numpy()))[None]),
            pooled=True,
        )

    def apply(self, p: np.ndarray) -> np.ndarray:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Temperature(ClassMap):
    """p ∝ p^(1/T) (Guo et al. 2017). The most probable class does not change."""

    temperature: float

    @classmethod
    def learn(cls, pred: Prediction, y: Tensor) -> Self:
        log_p, rows, codes = _log(pred.probs.to_numpy()), np.arange(len(y)), y.numpy()
        if (log_p.argmax(1) == codes).all():
            warn(
                "Every calibration row is classified rightly, so the best temperature would be 0, "
                "which claims certainty. It is left at 1: use more rows."
            )
            return cls(pred.target, 1.0)

        def nll(log_t: float) -> float:
            return -special.log_softmax(log_p / np.exp(log_t), 1)[rows, codes].mean()

        best = optimize.minimize_scalar(nll, bounds=(-7, 7), options={"xatol": 1e-9})
        return cls(pred.target, float(np.exp(best.x)) if best.fun < nll(0) else 1.0)

    def apply(self, p: np.ndarray) -> np.ndarray:
        return special.softmax(_log(p) / self.temperature, 1)


@dataclass(frozen=True, eq=False)
class Platt(ClassMap):
    """p ∝ sigmoid(slope × logit p + intercept), each class against the rest (Platt 1999)."""

    slope: np.ndarray
    intercept: np.ndarray

    @classmethod
    def learn(cls, pred: Prediction, y: Tensor) -> Self:
        logits = _logit(pred.probs.to_numpy())
        fitted = [_sigmoid_fit(logits[:, k], y.numpy() == k) for k in range(logits.shape[1])]
        return cls(pred.target, *np.array(fitted).T.copy())

    def apply(self, p: np.ndarray) -> np.ndarray:
        return special.softmax(special.log_expit(self.slope * _logit(p) + self.intercept), 1)


@dataclass(frozen=True, eq=False)
class Isotonic(ClassMap):
    """A rising map for each class against the rest (Zadrozny and Elkan 2002).

    One imaginary row is spread over all classes, so that no probability is exactly 0.
    """

    stated: tuple[np.ndarray, ...] = field(repr=False)
    observed: tuple[np.ndarray, ...] = field(repr=False)
    n_rows: int

    @classmethod
    def learn(cls, pred: Prediction, y: Tensor) -> Self:
        from sklearn.isotonic import IsotonicRegression

        knots = []
        for k, p in enumerate(pred.probs.to_numpy().T):
            happened = y.numpy() == k
            if happened.any() and not happened.all():
                rising = IsotonicRegression().fit(p, happened.astype(float))
                knots.append((rising.X_thresholds_, rising.y_thresholds_))
            else:
                knots.append((np.array([0.0, 1.0]),) * 2)
        stated, observed = zip(*knots, strict=True)
        return cls(pred.target, stated, observed, len(y))

    def apply(self, p: np.ndarray) -> np.ndarray:
        columns = zip(p.T, self.stated, self.observed, strict=True)
        mapped = np.stack([np.interp(*column) for column in columns], 1)
        mapped = np.where(mapped.any(1, keepdims=True), mapped, p)
        return (self.n_rows * mapped / mapped.sum(1, keepdims=True) + 1 / p.shape[1]) / (
            self.n_rows + 1
        )


def _log(p: np.ndarray) -> np.ndarray:
    """An exact 0, as a forest gives, counts as 1e-12 or the row's least other probability."""
    least = np.where(p > 0, p, 1).min(1, keepdims=True)
    return np.log(np.where(p > 0, p, np.minimum(least, 1e-12)))


def _logit(p: np.ndarray) -> np.ndarray:
    """1 − p for the top class is summed from the others, where subtraction would give 0."""
    log_p = _log(p)
    top = np.arange(p.shape[1]) == p.argmax(1)[:, None]
    others = special.logsumexp(np.where(top, -np.inf, log_p), 1, keepdims=True)
    return log_p - np.where(top, others, np.log1p(-np.minimum(p, 0.5)))


def _sigmoid_fit(logit: np.ndarray, happened: np.ndarray) -> tuple[float, float]:
    """Platt's softened targets keep the slope finite where the classes separate."""
    yes, no = happened.sum(), (~happened).sum()
    if not yes or not no:
        return 1.0, 0.0
    target, size = np.where(happened, (yes + 1) / (yes + 2), 1 / (no + 2)), logit.std() or 1.0
    design = np.stack([logit / size, np.ones_like(logit)], 1)

    def loss(ab: np.ndarray) -> tuple[float, np.ndarray]:
        f = design @ ab
        return (np.logaddexp(0, f) - target * f).sum(), (special.expit(f) - target) @ design

    slope, intercept = optimize.minimize(loss, np.zeros(2), jac=True).x
    return slope / size, intercept
