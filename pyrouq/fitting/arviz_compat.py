"""The one place where ArviZ 0.x and 1.x are told apart."""

import warnings
from typing import Any

import numpy as np
import xarray as xr


def arviz() -> Any:
    """The module, imported on first use, as that takes a second."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # 0.23 announces 1.0 once a day.
        import arviz as az
    return az


def _is_old() -> bool:
    """1.x has aliases of some old names, so ask the version."""
    return arviz().__version__.startswith("0.")


def container(groups: dict[str, xr.Dataset]) -> Any:
    """An `InferenceData` or a `DataTree`."""
    return arviz().InferenceData(**groups) if _is_old() else xr.DataTree.from_dict(groups)


def plots_every_draw() -> bool:
    """0.x's ``plot_ppc`` does, at some milliseconds each, and 1.x takes a few."""
    return _is_old()


def smoothed_weights(log_likelihood: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """PSIS log weights ``(row, draw)`` that leave each row out, and each row's Pareto k."""
    if _is_old():
        return arviz().psislw(-log_likelihood)
    from arviz_stats.base import array_stats

    # No Pareto tail can be fitted to equal weights. 1.x raises; 0.x leaves them, with k infinite.
    n = log_likelihood.shape[1]
    tail = np.sort(log_likelihood, 1)[:, : int(min(n / 5, 3 * n**0.5))]
    tied = np.ptp(tail, 1) <= 1e-12 * (1 + np.abs(tail[:, 0]))
    log_weights, k = -log_likelihood, np.full(len(log_likelihood), np.inf)
    if not tied.all():  # It negates its argument itself.
        log_weights[~tied], k[~tied] = array_stats.psislw(log_likelihood[~tied])
    return log_weights, np.nan_to_num(k, nan=np.inf, posinf=np.inf)


def power_scaling(groups: dict[str, xr.Dataset]) -> xr.Dataset:
    """How sensitive each variable of the posterior is to a power of ``log_prior``."""
    return (arviz().psens if _is_old() else arviz().psense)(container(groups))
