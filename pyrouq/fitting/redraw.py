"""Fresh draws from an approximation: evenly spread, and as many as a tolerance calls for."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from numbers import Real

import numpy as np
import torch
from torch import Tensor

from pyrouq.core.isolation import isolated
from pyrouq.core.settings import check_count
from pyrouq.data.limits import MAX_DRAWN_VALUES, require_room_for_draws
from pyrouq.errors import InputError, UnsupportedError, warn
from pyrouq.fitting.draws import Draws
from pyrouq.fitting.state import FitState
from pyrouq.prediction import Prediction
from pyrouq.program.reformulated import recovered

_SAMPLINGS = ("random", "sobol", "lhs")
_REPLICATES, _FIRST, _MOST = 16, 8, 2**16


def redrawn(
    fit: FitState,
    predict: Callable[[Draws], Prediction],
    source: Draws,
    draws: int | None,
    sampling: str | None,
    tolerance: float | None,
) -> Prediction:
    """``predict`` of new draws, made with `source`'s seed. With a tolerance, `draws` is the most.

    The error is measured between independent replicates, so it shows what Sobol points gain.
    """
    if sampling not in (None, *_SAMPLINGS):
        raise InputError(f"sampling={sampling!r}: give one of {', '.join(map(repr, _SAMPLINGS))}.")
    if tolerance is not None and not (isinstance(tolerance, Real) and 0 < float(tolerance) < 1):
        raise InputError(f"tolerance={tolerance!r}: give a number between 0 and 1, such as 0.01.")
    draws = None if draws is None else check_count(draws, "draws")
    with isolated(source.seed, fit.bound.dtype):
        push = fit.method.pushforward(fit.form, fit.draws)
    if push is None:
        raise UnsupportedError(
            f"sampling= and tolerance= make new draws, and a fit by {fit.info['method']!r} has "
            "only those it kept. They work for Laplace, SWAG, dropout, and SVI with uq.guides."
        )

    def fresh(count: int, replicate: int) -> dict[str, Tensor]:
        require_room_for_draws(count, push.size)
        rng = np.random.default_rng([source.seed, replicate])
        with isolated(source.seed, fit.bound.dtype), torch.no_grad():
            values = push.draw(normal_points(count, push.size, sampling, rng).to(fit.bound.dtype))
            return recovered(fit.form, values, fit.draws.points)

    if tolerance is None:
        return predict(replace(source, values=fresh(draws or 1024, 0)))
    most, count = draws or min(_MOST, MAX_DRAWN_VALUES // (4 * push.size)), _FIRST
    count = max(1, min(count, most // _REPLICATES))
    while True:
        parts = [fresh(count, replicate) for replicate in range(_REPLICATES)]
        error = _error([predict(replace(source, values=part)) for part in parts])
        if error <= tolerance or 2 * count * _REPLICATES > most:
            break
        count *= 2
    if error > tolerance:
        warn(
            f"With {count * _REPLICATES:,} draws the Monte Carlo error is still {error:.2g}, over "
            f"tolerance={tolerance}. Raise draws=, or the tolerance."
        )
    values = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    return predict(replace(source, values=values))


def normal_points(count: int, size: int, sampling: str | None, rng: np.random.Generator) -> Tensor:
    """``(count, size)`` standard normals: independent, scrambled Sobol, or a Latin hypercube."""
    from scipy.stats import qmc

    if sampling in (None, "random"):
        return torch.from_numpy(rng.standard_normal((count, size)))
    if sampling == "sobol" and size > qmc.Sobol.MAXDIM:
        raise UnsupportedError(
            f"Sobol points go up to {qmc.Sobol.MAXDIM:,} dimensions, and this posterior has "
            f"{size:,}. Use sampling='lhs'."
        )
    engine = (qmc.Sobol if sampling == "sobol" else qmc.LatinHypercube)(size, seed=rng)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # A power of two is best; any count is fair.
        uniform = torch.from_numpy(engine.random(count))
    return torch.special.ndtri(uniform.clamp(1e-10, 1 - 1e-10))


def _error(replicates: list[Prediction]) -> float:
    """The largest standard error: of a probability, or of a mean or an sd as a share of the sd."""
    if replicates[0].classes is not None:
        values = np.stack([pred.probs.values for pred in replicates])
    else:
        values = np.stack([[pred.mean.values, pred.sd.values] for pred in replicates])
        values = values / values[:, 1].mean(0)
    return float(values.std(0, ddof=1).max() / len(values) ** 0.5)
