"""Leave-one-out weights of a fit, by Pareto-smoothed importance sampling (Vehtari et al. 2017)."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import special

from pyrouq.errors import InputError, UnsupportedError, warn
from pyrouq.fitting.arviz_compat import smoothed_weights
from pyrouq.fitting.draws import Draws
from pyrouq.fitting.left_out import left_out_terms
from pyrouq.fitting.result import Fit
from pyrouq.prediction import Prediction
from pyrouq.prediction.footing import comparable_log_probs, gives_probabilities
from pyrouq.protocols.abilities import Conditioned
from pyrouq.protocols.component import attempt

_LEAST_DRAWS = 50


class Loo(NamedTuple):
    """`log_weights` ``(draw, row)`` turn `draws` into the posterior without each row.

    `counts` has how often each row occurs: its weight, or 0 where it is masked.
    """

    draws: Draws
    log_weights: np.ndarray
    log_density: np.ndarray
    pareto_k: np.ndarray
    counts: np.ndarray

    @property
    def unreliable(self) -> int:
        """How many rows have weights too uneven to trust (Vehtari et al. 2024)."""
        return int((~(self.pareto_k <= min(0.7, 1 - 1 / np.log10(len(self.draws))))).sum())

    def prediction(self) -> Prediction:
        """Of the training rows, under draws that `log_weights` have yet to weigh."""
        bound, draws = self.draws.bound, self.draws
        if not isinstance(bound, Conditioned):
            return draws.prediction(bound.batch, bound.index)
        with draws.running():
            component = bound.left_out(draws.values)
        return Prediction(lambda _: component, bound.index, bound.target, len(draws), coupled=True)

    def doubt(self, name: str) -> None:
        if self.unreliable:
            warn(
                f"LOO is unreliable for {name}: Pareto k is too high in {self.unreliable:,} of "
                f"{len(self.pareto_k):,} rows, up to {np.nanmax(self.pareto_k):.2f}, so it is "
                "likely to flatter the fit. Use held-out rows, or refit on folds of the training "
                "rows: uq.compare(fits, x, y, folds=5), or uq.checks.cross_validate(model, x, y)."
            )


def check_fit(fit: Any, name: str = "fit") -> Fit:
    if not isinstance(fit, Fit):
        raise InputError(f"{name} is a {type(fit).__name__}: give the result of uq.fit.")
    return fit


def posterior_draws(fit: Fit, what: str, instead: str) -> Draws:
    """Equally weighted draws, where they are of a posterior and so can be reweighted."""
    check_fit(fit).require_rows(what)
    reason = fit.bound.not_a_likelihood
    if fit.draws.kind not in ("chains", "approximation") or len(fit.evaluator) < _LEAST_DRAWS:
        reason = f"{fit.info['method']!r} gave no sample of {_LEAST_DRAWS} or more from one"
    if reason:
        raise UnsupportedError(f"{what} needs a posterior, and {reason}. {instead}.")
    return fit.evaluator.resampled(max(1000, len(fit.evaluator)))


def leave_one_out(fit: Fit, summed: bool = True) -> Loo:
    """Without `summed`, the weights are for the draws of shared discrete sites too."""
    draws = posterior_draws(fit, "LOO", "Use held-out rows")
    terms = left_out_terms(draws, summed)
    log_likelihood = terms.log_prob.numpy()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # High k is reported by `Loo.doubt`.
        log_weights, k = _psis(terms.removed.numpy().T)
    log_weights = special.log_softmax(log_weights.T, 0)
    log_density = special.logsumexp(log_weights + log_likelihood, 0)
    return Loo(draws.without_row_effects(), log_weights, log_density, k, terms.counts.numpy())


def comparable(loos: Sequence[Loo]) -> list[np.ndarray]:
    """Each `log_density`, summed over a row's cell where another fit gives it a probability."""
    own = [loo.log_density for loo in loos]
    ones = [loo.draws.thinned(1) for loo in loos if loo.draws.bound.observed is not None]
    quick = attempt(lambda: [one.prediction(one.bound.batch, one.bound.index) for one in ones])
    if not quick:
        return own
    targets: list[Any] = [one.bound.observed for one in ones]
    mixed = len(set(map(gives_probabilities, quick))) > 1
    if len(quick) < len(own) or len({*map(len, own), *map(len, quick), *map(len, targets)}) > 1:
        if mixed:
            raise InputError(
                "Some fits give probabilities and others densities, of different rows, so their "
                "LOO scores cannot be compared. Give held-out rows."
            )
        return own
    y = targets[0].double()
    for other in targets:  # Standardising moves a 0 or a count in its last digits.
        y = y.round() if mixed else y.where((other != 0) & (other != 1), other)
    if all(found is None for found in comparable_log_probs(quick, y)):
        return own
    log_weights = [torch.from_numpy(loo.log_weights.T) for loo in loos]
    cells = comparable_log_probs([loo.prediction() for loo in loos], y, log_weights)
    return [old if new is None else new.numpy() for old, new in zip(own, cells, strict=True)]


def _psis(log_likelihood: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Smoothed log weights ``(row, draw)``, and k. A row that no draw moves keeps even ones."""
    log_weights, k = np.zeros_like(log_likelihood), np.zeros(len(log_likelihood))
    varies = np.ptp(log_likelihood, 1) > 1e-9
    if varies.any():
        log_weights[varies], k[varies] = smoothed_weights(log_likelihood[varies])
    return log_weights, k
