"""Recalibration: correct a prediction's stated uncertainty by a map learnt on held-out rows.

Each map has a `learn` class method, and is then called on a prediction. They follow in three
groups: for classes, for continuous numbers and for counts.
"""

from dataclasses import dataclass, field
from functools import cache
from typing import Any, Self

import numpy as np
import torch
from scipy import optimize, special
from torch import Tensor
from torch.special import log_ndtr, ndtr, ndtri

from pyrouq.core.cached import cached_property
from pyrouq.core.handlers import unwrapped
from pyrouq.core.isolation import validation
from pyrouq.core.settings import check_choice
from pyrouq.data.target import Target
from pyrouq.errors import InputError, UnsupportedError, warn
from pyrouq.posthoc.learned import Learned, derived
from pyrouq.prediction import Prediction
from pyrouq.prediction.arrays import Probabilities
from pyrouq.prediction.integrals import is_unbounded, sum_over
from pyrouq.prediction.mixture import Mixture, invert_cdf
from pyrouq.prediction.pit import pit_values
from pyrouq.prediction.prediction import exact_values
from pyrouq.protocols import Component, FromDistribution
from pyrouq.protocols.component import Rescaled, attempt

# Past this many sds a float64 cdf has no digits left.
_Z_MAX = 7.5
_GRID = torch.linspace(-4.5, 4.5, 61, dtype=torch.float64)
_FAR = 1e-11  # Nearer than this to 0 or 1, a cdf has too few digits left.
_TAIL = 1e-9


def recalibrate(pred: Prediction, y: Any, method: str | None = None) -> "Recalibrator":
    """Learn a map from predictions to better calibrated ones, on rows that the fit did not see.

    Parameters
    ----------
    method
        For classes: "temperature" (the default; Guo et al. 2017), "platt" or "isotonic". For
        numbers: "scale" (the default) or "isotonic" (Kuleshov et al. 2018). Isotonic maps can
        correct any shape, and need some hundreds of rows. Only "scale" keeps the split. For counts:
        "scale", which acts on their normal scores, and does not keep it.

    Returns
    -------
    A callable from `Prediction` to `Prediction`, with a ``save(path)`` that `uq.load` reads.

    Examples
    --------
    >>> overconfident = Prediction.from_gaussians([0.0] * 4, sd=0.5)
    >>> rescale = recalibrate(overconfident, [-1.0, 1.0, -1.0, 1.0])
    >>> round(float(rescale(overconfident).sd[0]), 2)
    1.0
    """
    values = exact_values(pred, y, "Recalibration")
    methods: dict[str, Any] = {"scale": Scale, "isotonic": QuantileMap}
    kind = "numbers"
    if pred.classes:
        kind = "classes"
        methods = {"temperature": Temperature, "platt": Platt, "isotonic": Isotonic}
    elif pred.chunks.first.component.discrete:
        kind, methods = "counts", {"scale": CountScale}
        if method == "isotonic" and pred.chunks.first.component.chosen:
            warn("y was read as counts, which have no isotonic map: method='scale' is used.")
            method = "scale"
    name = check_choice(method or next(iter(methods)), "method", methods, f"for {kind}, ")
    if len(pred) < 2:
        raise InputError("pred has one row: recalibration needs dozens of held-out rows.")
    return methods[name].learn(pred, values)


class _Pooled(Component):
    """The one draw that is left when a map acts on the whole mixture."""

    def aleatoric_var(self) -> Tensor:
        raise UnsupportedError(
            "A recalibrated prediction has no aleatoric and epistemic split, because the draws "
            "were pooled first. Call decompose() on the original."
        )

    epistemic_var = aleatoric_entropy = aleatoric_var


# Classes.


class _PooledProbabilities(_Pooled, Probabilities):
    pass


class ClassMap(Learned, stored_as="posthoc.ClassMap"):
    """A map of class probabilities, which acts on their average over draws."""

    def __call__(self, pred: Prediction) -> Prediction:
        return derived(
            self._check(pred),
            lambda m: _PooledProbabilities(torch.from_numpy(self.apply(m.probs.numpy()))[None]),
            pooled=True,
        )

    def apply(self, p: np.ndarray) -> np.ndarray:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Temperature(ClassMap, stored_as="posthoc.Temperature"):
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
class Platt(ClassMap, stored_as="posthoc.Platt"):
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
class Isotonic(ClassMap, stored_as="posthoc.Isotonic"):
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


# Continuous numbers.


@dataclass(frozen=True, eq=False)
class Scale(Learned, stored_as="posthoc.Scale"):
    """Stretch each prediction about its mean, by the factor with the best likelihood.

    The mixture keeps its shape, and both parts of the variance grow by factor² (Levi et al. 2022).
    A packaged head for a bounded target is stretched within its bounds, and so only about so much.
    """

    factor: tuple[float, ...]

    @classmethod
    def learn(cls, pred: Prediction, y: Tensor) -> Self:
        first = pred.chunks.first
        if not is_unbounded(first.component) and _stretched_within(first, torch.ones(())) is None:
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
            log_prob = scaled.chunks.map(Mixture.log_prob, y)
            # No factor helps a row that is outside the support at any.
            return -float(log_prob[possible()].clamp_min(-1e100).mean())

        @cache
        def possible() -> Tensor:
            keeps_support = _stretched_within(first, torch.ones(())) is not None
            return pred.chunks.map(Mixture.log_prob, y).isfinite() | (not keeps_support)

        if attempt(lambda: nll(start)) is not None:
            simplex = np.vstack([start, start + 0.1 * np.eye(len(start))])
            options = {"initial_simplex": simplex, "xatol": 1e-4}
            best = optimize.minimize(nll, start, method="Nelder-Mead", options=options)
            start = best.x if best.fun < nll(0 * start) else 0 * start
        return cls(pred.target, tuple(np.exp(start).tolist()))

    def __call__(self, pred: Prediction) -> Prediction:
        factor = Target.column_tensor(self.factor)

        def stretched(m: Mixture) -> Component:
            within = _stretched_within(m, factor)
            return within or Rescaled(m.component, _moments(m)[0] * (1 - factor), factor)

        return derived(self._check(pred), stretched, pooled=False)


def _stretched_within(m: Mixture, factor: Tensor) -> Component | None:
    """The component stretched inside its bounds, where its family can be."""
    outer = m.component
    inner = outer.inner if isinstance(outer, Rescaled) else outer
    if not isinstance(inner, FromDistribution):
        return None
    try:
        with validation(False):
            fn = unwrapped(inner.fn).stretched(factor, m.average).to_event(inner.fn.event_dim)
    except AttributeError:
        return None
    found = FromDistribution(fn)
    return Rescaled(found, outer.loc, outer.scale) if isinstance(outer, Rescaled) else found


@dataclass(frozen=True, eq=False)
class QuantileMap(Learned, stored_as="posthoc.QuantileMap"):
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


class _Mapped(_Pooled):
    """One draw whose cdf is Φ(g(Φ⁻¹(F(y)))). Beyond the outer knots g has slope 1."""

    reason = "it was recalibrated by quantile mapping"

    def __init__(self, base: Mixture, stated: np.ndarray, observed: np.ndarray) -> None:
        self.base = base
        self.stated = [np.r_[knots[0] - 99, knots, knots[-1] + 99] for knots in stated]
        self.observed = np.r_[observed[0] - 99, observed, observed[-1] + 99]

    def bounds(self, like: Tensor) -> Tensor:
        return self.base.component.bounds(like)

    def _normal_scores(self, y: Tensor) -> tuple[np.ndarray, np.ndarray]:
        z = special.ndtri(self.base.cdf(y).numpy()).reshape(len(y), -1)
        pairs = zip(z.T, self.stated, strict=True)
        return z, np.stack([np.interp(v, knots, self.observed) for v, knots in pairs], 1)

    def cdf(self, y: Tensor) -> Tensor:
        return torch.from_numpy(special.ndtr(self._normal_scores(y)[1])).reshape(1, *y.shape)

    def log_prob(self, y: Tensor) -> Tensor:
        if len(self.stated) > 1:
            self._missing("joint density")
        z, knots = self._normal_scores(y)[0][:, 0].clip(-_Z_MAX - 0.5, _Z_MAX + 0.5), self.stated[0]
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


def _moments(m: Mixture) -> tuple[Tensor, Tensor]:
    """The mean and sd, or else those of a Gaussian with the same quartiles."""
    if moments := attempt(lambda: (m.mean, m.sd)):
        return moments
    centre, width = m.robust_location()
    return centre, width / 1.349


# Counts, which cannot be stretched and stay whole numbers.


@dataclass(frozen=True, eq=False)
class CountScale(Learned, stored_as="posthoc.CountScale"):
    """F′(y) = Φ((Φ⁻¹(F(y)) − shift) / factor), with the pair that has the best likelihood.

    A count is a normal score cut at the steps of its cdf, and it is that score that is stretched.
    """

    shift: float
    factor: float

    @classmethod
    def learn(cls, pred: Prediction, y: Tensor) -> Self:
        if y.ndim > 1:
            raise UnsupportedError("Several counts cannot be recalibrated. Use uq.conformalize.")
        steps = pred.chunks.map(
            lambda m, y: torch.stack([_normal_score(m, y - 1), _normal_score(m, y)], -1), y
        )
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


def _normal_score(base: Mixture, y: Tensor) -> Tensor:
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


class _Stretched(_Pooled):
    """One draw with the cdf of a `CountScale`."""

    reason, discrete = "it was recalibrated", True

    def __init__(self, base: Mixture, shift: float, factor: float) -> None:
        self.base, self.shift, self.factor = base, shift, factor

    def bounds(self, like: Tensor) -> Tensor:
        return self.base.component.bounds(like)

    def _normal_score(self, y: Tensor) -> Tensor:
        return (_normal_score(self.base, y) - self.shift) / self.factor

    def cdf(self, y: Tensor) -> Tensor:
        return ndtr(self._normal_score(y))[None]

    def log_prob(self, y: Tensor) -> Tensor:
        log_prob = _log_between(self._normal_score(y - 1), self._normal_score(y))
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
            return ndtr(-self._normal_score(y))

        first = sum_over(beyond, least, most)
        second = sum_over(lambda y: (2 * (y - least) + 1) * beyond(y), least, most)
        return (least + first)[None], (second - first**2)[None]

    def mean(self) -> Tensor:
        return self._moments[0]

    def total_var(self) -> Tensor:
        return self._moments[1]


Recalibrator = Temperature | Platt | Isotonic | Scale | QuantileMap | CountScale
