"""Sequential design, and whole functions drawn from a fit.

Both work for any model. One whose draws leave some variance of their own, as a GP's do, declares
how that is shared among rows, by ``own_correlation`` and ``jointly``.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from numbers import Real
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from pyrouq.core.cached import cached_property
from pyrouq.core.isolation import isolated, resolve_seed
from pyrouq.core.settings import check_count
from pyrouq.core.torch_internals import tensors_in
from pyrouq.data.batch import Batch
from pyrouq.data.rows import row_index
from pyrouq.errors import InputError, UnsupportedError
from pyrouq.fitting.draws import Draws
from pyrouq.fitting.export import function_value
from pyrouq.fitting.state import FitState
from pyrouq.prediction.decomposition import entropy_split
from pyrouq.prediction.mixture import Mixture
from pyrouq.program.predictive import ONE_FUNCTION
from pyrouq.protocols import ROW
from pyrouq.protocols.abilities import HasProcess, UserProgram

# The share of a row's variance that choosing it leaves. It is above 0 so that a batch can go on
# past the point where a model with few parameters would be known exactly.
_NUGGET = 1e-4
_DRAWS = 400
_MOST_JOINT_ROWS = 5_000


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
        if not isinstance(model := self.draws.bound, HasProcess):
            return self._nearness
        typical = int(self.own.sum(0).median(0).indices)
        draw = {name: value[typical] for name, value in self.draws.values.items()}
        with self.draws.running():
            return model.own_correlation(draw, self.batch)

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
    given = tensors_in((batch.x, batch.extras, batch.groups))
    parts = [t.reshape(n, -1).double() for t in given if n and t.shape[:1] == (n,)]
    if not parts:
        raise InputError("candidates has no rows: give inputs like those of x.")
    inputs = torch.cat(parts, 1)
    return (inputs - inputs.mean(0)) / inputs.std(0, correction=0).clamp_min(1e-100)


def suggest(
    fit: FitState,
    candidates: Any,
    n: int = 1,
    *,
    criterion: Literal["uncertainty", "ei"] = "uncertainty",
    maximize: bool = False,
    best: float | None = None,
    positions: bool = False,
    **per_row: Any,
) -> Any:
    """The `n` candidate rows that are most worth measuring next, best first.

    After each pick, the others are judged as if the function were known there, by the covariance of
    the posterior's draws. So a batch spreads out, and never repeats a row.

    Parameters
    ----------
    candidates
        Rows like those of x.
    criterion
        "uncertainty" is the epistemic variance, or for classes the epistemic entropy. "ei" is the
        expected improvement of the noise-free function (Jones, Schonlau and Welch 1998, Efficient
        Global Optimization of Expensive Black-Box Functions).
    maximize, best
        For "ei": whether larger is better, and the value to beat. By default that is the best
        posterior mean among the training rows.
    positions
        Return the rows' positions among the candidates, and not the rows.
    **per_row
        As for `Fit.predict`.

    Returns
    -------
    Rows in the form that `candidates` has. A table keeps its index.

    Examples
    --------
    >>> import pyrouq as uq
    >>> x = np.array([0.0, 0.5, 1.0, 1.5, 2.0, 6.0, 6.5, 7.0, 7.5, 8.0])
    >>> fit = uq.fit(uq.GP(), x, np.sin(x), method="map", seed=0)
    >>> suggest(fit, np.arange(9.0))
    array([4.])
    """
    _check(fit, n, criterion, maximize, best)
    draws = fit.evaluator.thinned(_DRAWS).for_new_rows()
    batch = _encode(fit, candidates, per_row, draws.seed)
    belief = Belief(draws, batch)
    if n > (distinct := len(belief.inputs.unique(dim=0))):
        raise InputError(f"n={n}, but candidates has {distinct} distinct rows. Offer more.")
    if not belief.uncertainty.any():
        raise UnsupportedError(
            "This fit has no epistemic uncertainty to choose by, as a single point has none. Fit "
            "with method='laplace', 'svi' or a sampler."
        )
    if criterion == "ei" and best is None:
        fit.require_rows("criterion='ei' with no best=")
        trained = fit.evaluator.thinned(_DRAWS).prediction(fit.bound.batch, fit.bound.index).mean
        best = float(trained.max() if maximize else trained.min())
    score = Uncertainty(belief) if best is None else Improvement(belief, maximize, best)
    chosen = np.array(choose(belief, score, n))
    return chosen if positions else _take(candidates, chosen)


def sample_functions(
    fit: FitState, x: Any, n: int = 20, *, seed: int | None = None, **per_row: Any
) -> xr.DataArray:
    """Draws of the noise-free function at the rows of `x`, each joint over those rows.

    Returns
    -------
    DataArray
        The mean of y, ``(draw, row)``, or the class probabilities, ``(draw, row, class)``. A model
        that is no GP gives at most as many functions as its posterior has draws.

    Examples
    --------
    >>> import pyrouq as uq
    >>> x = np.linspace(0, 6, 12)
    >>> fit = uq.fit(uq.GP(), x, np.sin(x), method="map", seed=0)
    >>> sample_functions(fit, np.linspace(0, 10, 50), 3).sizes
    Frozen({'draw': 3, 'row': 50})
    """
    check_count(n, "n")
    draws = fit.evaluator.resampled(int(n)).thinned(int(n)).for_new_rows()
    draws = draws if seed is None else replace(draws, seed=resolve_seed(seed))
    batch = _encode(fit, x, per_row, draws.seed)
    index = row_index(x, batch.n_rows)
    values = function_draws(draws, batch, n)
    dims = ("draw", ROW, "class" if fit.bound.target.classes else "output")[: values.ndim]
    return draws.prediction(batch, index).rows.labelled(values, "f", *dims)


def function_draws(draws: Draws, batch: Batch, n: int) -> Tensor:
    """``(draw, row, ...)``: a function for each draw; for a GP, `n` that take the draws in turn."""
    if not isinstance(draws.bound, HasProcess):
        if isinstance(draws.bound, UserProgram):
            batch = batch.with_extras(**{ONE_FUNCTION: True})
        return draws.per_row(batch, function_value).flatten(0, 1)
    if batch.n_rows > _MOST_JOINT_ROWS:
        raise InputError(
            f"x has {batch.n_rows:,} rows, and a GP's joint draw takes time that grows as "
            f"rows³. Give at most {_MOST_JOINT_ROWS:,}."
        )
    cycle = torch.arange(n) % len(draws)
    values = {name: value[cycle] for name, value in draws.values.items()}
    with draws.running():
        return function_value(
            draws.bound.predictive(draws.outputs, values, draws.bound.jointly(batch))
        )


def _check(fit: FitState, n: Any, criterion: Any, maximize: Any, best: Any) -> None:
    check_count(n, "n")
    if criterion not in ("uncertainty", "ei"):
        raise InputError(f"criterion={criterion!r}: give 'uncertainty' or 'ei'.")
    if criterion != "ei" and (maximize or best is not None):
        raise InputError("maximize= and best= belong to criterion='ei': pass that too.")
    if best is not None and not (isinstance(best, Real) and math.isfinite(best)):
        raise InputError(f"best={best!r}: give a finite number, in the target's units.")
    if criterion == "ei" and (fit.bound.target.classes or len(fit.bound.target.names) > 1):
        raise UnsupportedError(
            "Expected improvement needs one numeric target. Use criterion='uncertainty'."
        )


def _encode(fit: FitState, x: Any, per_row: dict[str, Any], seed: int) -> Batch:
    fit.bound.check_prediction()
    with isolated(seed):
        return fit.bound.encode(x, **{k: v for k, v in per_row.items() if v is not None})


def _take(candidates: Any, chosen: np.ndarray) -> Any:
    if isinstance(candidates, pd.DataFrame | pd.Series):
        return candidates.iloc[chosen]
    if isinstance(candidates, dict):
        return {key: _take(value, chosen) for key, value in candidates.items()}
    if isinstance(candidates, tuple) and np.ndim(candidates[0]):
        return tuple(_take(part, chosen) for part in candidates)
    if isinstance(candidates, list | tuple | range):
        return [candidates[i] for i in chosen]
    return candidates[chosen] if np.ndim(candidates) else candidates
