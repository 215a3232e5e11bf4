"""Recalibration of numeric predictions."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np
import torch
from scipy import optimize, special
from torch import Tensor

from pyrouq.data.target import Target
from pyrouq.errors import InputError, UnsupportedError, warn
from pyrouq.posthoc.class_maps import NO_SPLIT
from pyrouq.posthoc.learned import Learned, derived
from pyrouq.prediction import Prediction
from pyrouq.prediction.integrals import is_unbounded
from pyrouq.prediction.mixture import Mixture, attempt
from pyrouq.prediction.pit import pit_values
from pyrouq.protocols import Component
from pyrouq.protocols.component import Rescaled

# Past this many sds a float64 cdf has no digits left.
_Z_MAX = 7.5
_GRID = torch.linspace(-4.5, 4.5, 61, dtype=torch.float64)


@dataclass(frozen=True, eq=False)
class Scale(Learned):
    """Stretch each prediction about its mean, by the factor with the best likelihood.

    The mixture keeps its shape, and both parts of the variance grow by factor² (Levi et al. 2022).
    """

    factor: tuple[float, ...]

    @classmethod
    def learn(cls, pred: Prediction, y: Tensor) -> Self:
        if not is_unbounded(pred.chunks.first.component):
            warn(
                "This target has a bounded range, which method='scale' moves along with the rest "
                "of the distribution. method='isotonic' keeps it."
            )
        z = pred.chunks.map(lambda m, y: (y - _moments(m)[0]) / _moments(m)[1], y)
        start = np.atleast_1d((z**2).mean(0).log().numpy() / 2)
        if not np.isfinite(start).all():
            raise InputError("pred has no spread to scale, or no error to learn from.")

        def nll(log_factor: np.ndarray) -> float:
            scaled = cls(pred.target, tuple(np.exp(log_factor).tolist()))(pred)
            return -float(scaled.chunks.map(Mixture.log_prob, y).clamp_min(-1e100).mean())

        if attempt(lambda: nll(start)) is not None:
            simplex = np.vstack([start, start + 0.1 * np.eye(len(start))])
            options = {"initial_simplex": simplex, "xatol": 1e-4}
            best = optimize.minimize(nll, start, method="Nelder-Mead", options=options)
            start = best.x if best.fun < nll(0 * start) else 0 * start
        return cls(pred.target, tuple(np.exp(start).tolist()))

    def __call__(self, pred: Prediction) -> Prediction:
        factor = Target.column_tensor(self.factor)
        return derived(
            self._check(pred),
            lambda m: Rescaled(m.component, _moments(m)[0] * (1 - factor), factor),
            pooled=False,
        )


@dataclass(frozen=True, eq=False)
class QuantileMap(Learned):
    """F′ = R ∘ F, with R the calibration rows' distribution of F(y) (Kuleshov et al. 2018).

    R is piecewise linear between normal scores, so the result has a density and keeps its tails.
    An unbounded target is scaled first, or a badly overconfident F(y) would round to 0 and 1.
    """

    scale: Scale | None
    stated: np.ndarray = field(repr=False)
    observed: np.ndarray = field(repr=False)

    @classmethod
    def learn(cls, pred: Prediction, y: Tensor) -> Self:
        scale = Scale.learn(pred, y) if is_unbounded(pred.chunks.first.component) else None
        n, pit = len(y), pit_values(scale(pred) if scale else pred, y)
        z = np.sort(special.ndtri(pit.reshape(n, -1)).clip(-_Z_MAX, _Z_MAX), 0)
        edge = special.ndtri(n / (n + 1))
        wanted = special.ndtr(np.linspace(-edge, edge, round(n ** (1 / 3)) + 2))
        ranks = np.unique(np.round(wanted * (n + 1)).astype(int))
        # Tied knots would make the map a step, which has no density.
        stated = z[ranks - 1].T + 1e-6 * np.arange(len(ranks))
        return cls(pred.target, scale, stated, special.ndtri(ranks / (n + 1)))

    def __call__(self, pred: Prediction) -> Prediction:
        pred = self.scale(pred) if self.scale else self._check(pred)
        return derived(pred, lambda m: _Mapped(m, self.stated, self.observed), pooled=True)


class _Mapped(Component):
    """One draw whose cdf is Φ(g(Φ⁻¹(F(y)))). Beyond the outer knots g has slope 1."""

    reason = "it was recalibrated by quantile mapping"

    def __init__(self, base: Mixture, stated: np.ndarray, observed: np.ndarray) -> None:
        self.base = base
        self.stated = [np.r_[knots[0] - 99, knots, knots[-1] + 99] for knots in stated]
        self.observed = np.r_[observed[0] - 99, observed, observed[-1] + 99]

    def _scores(self, y: Tensor) -> tuple[np.ndarray, np.ndarray]:
        z = special.ndtri(self.base.cdf(y).numpy()).reshape(len(y), -1)
        pairs = zip(z.T, self.stated, strict=True)
        return z, np.stack([np.interp(v, knots, self.observed) for v, knots in pairs], 1)

    def cdf(self, y: Tensor) -> Tensor:
        return torch.from_numpy(special.ndtr(self._scores(y)[1])).reshape(1, *y.shape)

    def log_prob(self, y: Tensor) -> Tensor:
        if len(self.stated) > 1:
            self._missing("joint density")
        z, knots = self._scores(y)[0][:, 0].clip(-_Z_MAX - 0.5, _Z_MAX + 0.5), self.stated[0]
        slope = (np.diff(self.observed) / np.diff(knots))[np.searchsorted(knots, z) - 1]
        ratio = np.log(slope) + (z**2 - np.interp(z, knots, self.observed) ** 2) / 2
        return (self.base.log_prob(y) + torch.from_numpy(ratio))[None]

    def quantile(self, q: float) -> Tensor:
        scores = [np.interp(special.ndtri(q), self.observed, knots) for knots in self.stated]
        ends = [self.base.quantile(special.ndtr(np.clip(z, -_Z_MAX, _Z_MAX))) for z in scores]
        if len(ends) == 1:
            return ends[0][None]
        return torch.stack([end[:, i] for i, end in enumerate(ends)], -1)[None]

    @cached_property
    def _on_grid(self) -> Tensor:
        return torch.cat([self.quantile(q) for q in torch.special.ndtr(_GRID).tolist()])

    def _expect(self, values: Tensor) -> Tensor:
        return torch.tensordot((-(_GRID**2) / 2).softmax(0), values, 1)[None]

    def mean(self) -> Tensor:
        _ = self.base.mean
        return self._expect(self._on_grid)

    def total_var(self) -> Tensor:
        _ = self.base.sd
        return self._expect((self._on_grid - self.mean()) ** 2)

    def sample(self) -> Tensor:
        grid = self._on_grid
        place = (torch.randn_like(grid[:1]) - _GRID[0]) / (_GRID[1] - _GRID[0])
        left = place.floor().clamp(0, len(grid) - 2).long()
        return grid.gather(0, left).lerp(grid.gather(0, left + 1), (place - left).clamp(0, 1))

    def aleatoric_var(self) -> Tensor:
        raise UnsupportedError(NO_SPLIT)

    epistemic_var = aleatoric_var


def _moments(m: Mixture) -> tuple[Tensor, Tensor]:
    """The mean and sd, or else those of a Gaussian with the same quartiles."""
    if moments := attempt(lambda: (m.mean, m.sd)):
        return moments
    centre, width = m.robust_location()
    return centre, width / 1.349
