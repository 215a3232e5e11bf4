"""Sequential design, and whole functions drawn from a fit.

Both work for any model. One whose draws leave some variance of their own, as a GP's do, declares
how that is shared among rows, by ``own_correlation`` and ``jointly``.
"""

import math
from dataclasses import replace
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
import torch
import xarray as xr

from pyrouq.data.batch import Batch
from pyrouq.data.rows import row_index
from pyrouq.errors import InputError, UnsupportedError
from pyrouq.fitting.acquisition import Belief, Improvement, Uncertainty, choose
from pyrouq.fitting.export import function_value
from pyrouq.protocols import ROW
from pyrouq.runtime.isolation import isolated, resolve_seed

if TYPE_CHECKING:
    from pyrouq.fitting.result import Fit

_DRAWS = 400
_MOST_JOINT_ROWS = 5_000


def suggest(
    fit: "Fit",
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
        trained = fit.predict(draws=_DRAWS).mean
        best = float(trained.max() if maximize else trained.min())
    score = Uncertainty(belief) if best is None else Improvement(belief, maximize, best)
    chosen = np.array(choose(belief, score, n))
    return chosen if positions else _take(candidates, chosen)


def sample_functions(
    fit: "Fit", x: Any, n: int = 20, *, seed: int | None = None, **per_row: Any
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
    _check_count(n)
    draws = fit.evaluator.resampled(int(n)).thinned(int(n)).for_new_rows()
    draws = draws if seed is None else replace(draws, seed=resolve_seed(seed))
    batch = _encode(fit, x, per_row, draws.seed)
    index = row_index(x, batch.n_rows)
    if (joint := fit.bound.jointly(batch)) is not None:
        if batch.n_rows > _MOST_JOINT_ROWS:
            raise InputError(
                f"x has {batch.n_rows:,} rows, and a GP's joint draw takes time that grows as "
                f"rows³. Give at most {_MOST_JOINT_ROWS:,}."
            )
        cycle = torch.arange(n) % len(draws)
        draws = replace(draws, values={k: v[cycle] for k, v in draws.values.items()}, chains=1)
        with draws.running():
            values = function_value(draws.bound.predictive(draws.outputs, draws.values, joint))
    else:
        values = draws.per_row(batch, function_value).flatten(0, 1)
    dims = ("draw", ROW, "class" if fit.bound.target.classes else "output")[: values.ndim]
    return draws.prediction(batch, index).chunks.labelled(values, "f", *dims)


def _check_count(n: Any) -> None:
    if not isinstance(n, Integral) or isinstance(n, bool) or n < 1:
        raise InputError(f"n={n!r}: give a whole number of at least 1.")


def _check(fit: "Fit", n: Any, criterion: Any, maximize: Any, best: Any) -> None:
    _check_count(n)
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


def _encode(fit: "Fit", x: Any, per_row: dict[str, Any], seed: int) -> Batch:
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
