"""A trial of likelihoods on held-out rows, which costs a fraction of a second.

Ridge regression on fixed features predicts each fold of rows from the others. Each family
then gets a few parameters, for how its location and spread follow those predictions. A row is
scored by the probability of its rounding cell, so densities compare with the masses of counts.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import optimize, special, stats

from pyrouq.core.cached import cached_property
from pyrouq.data.batch import Batch
from pyrouq.data.scaling import wild_cells
from pyrouq.data.target import resolution

EXPAND = "expand"
"""The entry of a batch's extras that turns its x into ``(row, feature)``, where x is a table."""

_MOST_ROWS, _MOST_COLUMNS, _MOST_CURVED, _WAVES = 2000, 150, 40, 150
_PENALTIES = np.geomspace(1e-4, 1e4, 9)[:, None]
_FOLDS = 5
_WORST = -50.0  # One row must not decide alone between families that both fail it.

Law = tuple[Any, tuple[Any, ...]]
"""A distribution of scipy.stats, and its arguments for each row."""


class Ridge:
    """Predictions of each fold from the rest, at the penalty with the least leave-one-out error.

    Leave-one-out predictions would give y away to a family that follows them: each is the fit to
    all rows, less a term in the row's own error.
    """

    def __init__(self, design: np.ndarray) -> None:
        self.design = design - design.mean(0)
        values, self.vectors = np.linalg.eigh(self.design.T @ self.design)
        self.scores = self.design @ self.vectors
        self.shrink = 1 / (values.clip(0) + _PENALTIES)
        self.leverage = self.shrink @ self.scores.T**2 + 1 / len(design)
        self.folds = np.array_split(np.random.default_rng(0).permutation(len(design)), _FOLDS)
        self.grams = [self.scores[fold].T @ self.scores[fold] for fold in self.folds]

    def fit(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The predictions, and the weights from all rows."""
        centred, guesses = y - y.mean(), np.full(len(y), y.mean())
        moments = centred @ self.scores
        weights = self.shrink * moments
        errors = (centred - weights @ self.scores.T) / (1 - self.leverage).clip(1e-9)
        best = np.square(errors).sum(1).argmin()
        for fold, gram in zip(self.folds, self.grams, strict=True):
            own, precision = self.scores[fold], np.diag(1 / self.shrink[best]) - gram
            guesses[fold] += own @ np.linalg.solve(precision, moments - centred[fold] @ own)
        return guesses, self.vectors @ weights[best]


class Trial:
    """The held-out log score of each row of `y` under each family.

    Parameters
    ----------
    rows
        Their inputs and censoring. A large table is tried on a sample.
    bounds
        Those of the support. A row on one is scored by a probability under every family.
    flexible
        False for a linear model, which is tried as one.
    offset
        Added to a measurement, and to the log of a count's rate.
    """

    def __init__(
        self,
        rows: Batch,
        y: np.ndarray,
        bounds: tuple[float, float],
        flexible: bool,
        offset: np.ndarray | float = 0.0,
    ) -> None:
        wild = outliers(y, rows)
        tried, x = _sample(rows, wild)
        y, offset = y[tried], np.broadcast_to(offset, y.shape)[tried]
        self.y, self.offset, self.wild = y, offset, wild[tried]
        self.censored = 0 * y if rows.censored is None else rows.censored.numpy()[tried]
        self.low, self.high = y <= bounds[0], y >= bounds[1]
        self.tame = np.where(self.wild, np.median(y), y)
        self.unit = float(np.std(self.tame - offset)) or 1.0
        self.step = max(resolution(self.tame), 0.0 if (y % 1).any() else 1.0)
        self.ridges = _designs(x, (self.tame - offset) / self.unit, flexible)

    def _predicted(self, values: np.ndarray) -> np.ndarray:
        each = [ridge.fit(values)[0] for ridge in self.ridges]
        return min(each, key=lambda found: np.square(found - values).sum())

    @cached_property
    def _mean(self) -> np.ndarray:
        return self._predicted(self.tame - self.offset) + self.offset

    @cached_property
    def _logs(self) -> np.ndarray:
        """``(row, 2)``: two guesses at log y, for effects that multiply and for ones that add."""
        least = np.min(self.tame[self.tame > 0], initial=np.inf) / 2
        logs = self._predicted(np.log(self.tame.clip(least)) - self.offset) + self.offset
        added = np.log(self._mean.clip(max(least, np.median(abs(self.tame - self._mean)))))
        return np.column_stack([logs, added])

    @cached_property
    def _spread(self) -> np.ndarray:
        """``(row, 3)``: what the log of a spread may follow."""
        errors = abs(self.tame - self._mean)
        guesses = self._mean, self.ridges[0].fit(errors / self.unit)[0]
        scores = [special.ndtri(stats.rankdata(g) / (len(g) + 1)) for g in guesses]
        return np.column_stack([np.ones_like(errors), *scores])

    def measurement(self, heavy: bool) -> tuple[np.ndarray, float]:
        """Gaussian or Student-t errors, clipped at the bounds. Also the degrees of freedom."""
        guess = self._mean
        basis = np.column_stack([np.full_like(guess, self.unit), guess - guess.mean()])
        if self.tame.min() >= 0 and self.tame.any() and len(self.ridges) > 1:
            basis = np.column_stack([basis, np.exp(self._logs[:, 0]) - guess])
        error = max(float(np.median(abs(self.tame - guess))), 1e-6 * self.unit)
        basis *= error / self.unit

        def law(p: np.ndarray) -> Law:
            sd = np.hypot(1.5 * error * np.exp(self._spread @ p[:3]), self.step / 12**0.5)
            loc = guess + basis @ p[4:]
            return (stats.t, (2 + np.exp(p[3] + 1), loc, sd)) if heavy else (stats.norm, (loc, sd))

        def edges(family: Any, arguments: Any, scores: np.ndarray, half: float) -> np.ndarray:
            scores = _tails(family, arguments, scores, self.high - 1 * self.low, self.y, -half)
            return _tails(family, arguments, scores, self.censored, self.y, half)

        def terms(p: np.ndarray) -> np.ndarray:
            family, arguments = law(p)
            return edges(family, arguments, family.logpdf(self.y, *arguments), 0)

        best = _best(terms, 4 + basis.shape[1])
        scores = edges(*law(best), self._cells(*law(best)), self.step / 2)
        return scores.clip(_WORST), float(2 + np.exp(best[3] + 1))

    def amount(self, name: str) -> np.ndarray:
        """Gamma, LogNormal or Proportions, with any zeros as a class of their own."""
        logs, some = self._logs, self.y > 0
        if not some.all() and (positive := self.tame > 0).any():  # Zeros say nothing of an amount.
            amounts = np.log(self.tame, where=positive, out=np.full(len(some), np.nan))
            filled = np.nan_to_num(amounts, nan=np.nanmean(amounts))
            logs = np.column_stack([self._predicted(filled), logs[:, 1]])
        error = max(float(np.std(np.log(self.y[some]) - logs[some, 0])), 1e-4)
        basis = min(error, 1) * np.column_stack([logs[:, 0] * 0 + 1, logs - logs.mean(0)])
        basis[:, 2] -= basis[:, 1]

        def law(p: np.ndarray) -> Law:
            centre = np.exp((logs[:, 0] + basis @ p[3:]).clip(-300, 300))
            sd = np.hypot(error * np.exp(self._spread @ p[:3]), self.step / centre / 12**0.5)
            if name == "LogNormal":
                return stats.lognorm, (sd, 0, centre)
            if name == "Gamma":
                return stats.gamma, (sd**-2, 0, centre * sd**2)
            share = special.expit(p[3] + p[4] * odds + odds)
            total = np.exp(self._spread @ p[:3]) / max(error, 0.05) ** 2
            return stats.beta, (share * total, (1 - share) * total)

        if name == "Proportions":
            odds = self._predicted(special.logit(self.tame.clip(1e-4, 1 - 1e-4)))

        def terms(p: np.ndarray) -> np.ndarray:
            family, arguments = law(p)
            scores = family.logpdf(self.y, *arguments)
            return _tails(family, arguments, scores, self.censored, self.y, 0)[some]

        best = law(_best(terms, 6))
        scores = _tails(*best, self._cells(*best), self.censored, self.y, self.step / 2)
        if some.all():
            return scores.clip(_WORST)
        gate = _best(lambda p: self._with_zeros(p, np.where(some, 0, -np.inf)), 2)
        return self._with_zeros(gate, np.where(some, scores, -np.inf)).clip(_WORST)

    def count(self, inflated: bool) -> np.ndarray:
        """NegativeBinomial, with or without extra zeros."""
        logs = self._logs
        basis = np.column_stack([np.ones(len(logs)), logs - logs.mean(0)])
        basis[:, 2] -= basis[:, 1]

        def terms(p: np.ndarray) -> np.ndarray:
            mean, size = np.exp((logs[:, 0] + basis @ p[:3]).clip(-30, 30)), np.exp(1 + 2 * p[3])
            arguments = size, size / (size + mean)
            scores = stats.nbinom.logpmf(self.y, *arguments)
            scores = _tails(stats.nbinom, arguments, scores, self.censored, self.y, 0.5)
            return self._with_zeros(p[4:] - [2, 0], scores) if inflated else scores

        return terms(_best(terms, 4 + 2 * inflated)).clip(_WORST)

    @cached_property
    def _zeros(self) -> np.ndarray:
        return special.logit(self._predicted(1.0 * (self.y == 0)).clip(0.02, 0.98))

    def _with_zeros(self, p: np.ndarray, scores: np.ndarray) -> np.ndarray:
        logit = p[0] + p[1] * self._zeros
        may_be_zero = np.where(self.censored == 0, self.y == 0, self.censored < 0)
        zero = np.where(may_be_zero, special.log_expit(logit), -np.inf)
        return np.logaddexp(zero, special.log_expit(-logit) + scores)

    def _cells(self, family: Any, arguments: Any) -> np.ndarray:
        """The log probability of each row's rounding cell. With no rounding, its log density."""
        density = family.logpdf(self.y, *arguments) + np.log(self.step or 1)
        if not self.step:
            return density
        lower, upper = (family.cdf(self.y + s * self.step / 2, *arguments) for s in (-1, 1))
        return np.where(upper - lower > 1e-10, np.log((upper - lower).clip(1e-10)), density)


def _tails(
    family: Any, arguments: Any, scores: np.ndarray, side: np.ndarray, y: np.ndarray, gap: float
) -> np.ndarray:
    """`scores`, but log P(Y > y + gap) where `side` is 1, and log P(Y ≤ y − gap) where it is −1."""
    for sign, tail in ((-1, family.logcdf), (1, family.logsf)):
        if (rows := side == sign).any():
            own = [a[rows] if np.ndim(a) else a for a in arguments]
            scores[rows] = tail(y[rows] + sign * gap, *own)
    return scores


def outliers(y: np.ndarray, rows: Batch) -> np.ndarray:
    """The wild cells of y, but for a far group that the inputs tell from the rest.

    Such a group is signal. Taken for outliers, it would be missed by its whole distance.
    """
    wild = wild_cells(y)
    if wild.sum() < 2 or EXPAND not in rows.extras:
        return wild
    tried, x = _sample(rows, wild)
    far = wild[tried]
    # One code for missing may fill whole rows, and then predicts itself.
    if np.ptp(y[wild]) == 0 and np.apply_along_axis(wild_cells, 0, x)[far].any(1).all():
        return wild
    guesses = (ridge.fit(1.0 * far)[0][far] for ridge in _designs(x, 1.0 * far, flexible=True))
    if max(map(np.median, guesses)) > 0.5:
        wild[wild] = wild_cells(y[wild])
    return wild


def _sample(rows: Batch, wild: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Positions at random, with the `wild` ones up to half of them, and those rows' features."""
    keys = np.random.default_rng(0).random(len(wild))
    keys[np.flatnonzero(wild)[keys[wild].argsort()[: _MOST_ROWS // 2]]] = -1
    tried = np.sort(keys.argsort()[:_MOST_ROWS])
    return tried, rows.extras[EXPAND](rows.x[tried]).double().numpy()


def clearly_better(scores: np.ndarray, others: np.ndarray) -> bool:
    """By two standard errors, and by enough to matter: 0.01 nats a row, and 3 in all."""
    gains = scores - others
    return bool(gains.mean() > max(2 * gains.std() / len(gains) ** 0.5, 0.01, 3 / len(gains)))


def _best(terms: Callable[[np.ndarray], np.ndarray], n: int) -> np.ndarray:
    """The parameters with the greatest sum of terms, under a weak prior."""

    def loss(p: np.ndarray) -> float:
        values = np.nan_to_num(terms(p), nan=-1e12).clip(-1e12, 1e3)
        return float(p @ p / 20 - values.sum()) / len(values)

    options = {"maxiter": 25, "ftol": 1e-6}
    with np.errstate(all="ignore"):
        return optimize.minimize(loss, np.zeros(n), bounds=[(-6, 6)] * n, options=options).x


def _designs(x: np.ndarray, y: np.ndarray, flexible: bool) -> list[Ridge]:
    """Straight lines; then a curve for each column; then waves, for their interactions."""
    x = x.clip(-6, 6)
    x = x - x.mean(0)
    related = abs(x.T @ (y - y.mean())) / np.linalg.norm(x, axis=0).clip(1e-9)
    x = x[:, np.argsort(-related, kind="stable")[:_MOST_COLUMNS]]
    if not flexible:
        return [Ridge(x)]
    curved = [j for j, column in enumerate(x.T) if len(np.unique(column)) > 2][:_MOST_CURVED]
    knots = np.quantile(x[:, curved], [0.15, 0.4, 0.6, 0.85], 0) if curved else np.empty((0, 0))
    bends = [np.logaddexp(0, 4 * (x[:, curved] - knot)) / 4 for knot in knots]
    additive = Ridge(np.hstack([x, *bends]))
    effects = np.zeros_like(x)
    columns = np.r_[range(x.shape[1]), curved * len(bends)].astype(int)
    np.add.at(effects.T, columns, (additive.design * additive.fit(y)[1]).T)
    matters = effects.std(0) + 0.1 * effects.std(0).mean() + 1e-9
    random = np.random.default_rng(0)
    pace = random.normal(size=(x.shape[1], _WAVES)) * np.geomspace(0.5, 4, _WAVES)
    phases = x * np.sqrt(matters / matters.sum()) @ pace + random.uniform(0, 2 * np.pi, _WAVES)
    waves = np.cos(phases) * np.geomspace(1, 0.15, _WAVES)
    return [additive, Ridge(np.hstack([additive.design, waves]))]
