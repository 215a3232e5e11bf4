"""How much do the conclusions owe to the prior?"""

import warnings
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from torch import Tensor

from pyrouq.checks.experiments import parameters, predictions
from pyrouq.checks.result import Check
from pyrouq.compiler.density import split_log_density
from pyrouq.core import handlers
from pyrouq.errors import InputError, UnsupportedError
from pyrouq.fitting import Fit
from pyrouq.fitting.arviz_compat import power_scaling
from pyrouq.fitting.draws import Draws
from pyrouq.fitting.loo import posterior_draws
from pyrouq.fitting.reformulation import form_of
from pyrouq.protocols.abilities import UserProgram


def prior_sensitivity(
    fit: Fit, *, priors: Collection[str] | None = None, threshold: float = 0.05
) -> Check:
    """Raise the prior, then the likelihood, to a power near 1, and see what moves, with no refit.

    A quantity that is sensitive to both shows a conflict between prior and data. One that is
    sensitive to the prior alone is not informed by the data. It uses ArviZ's measure of
    Kallioinen et al. (2023), on parameters, or for a net on its predictions at some training rows.

    Parameters
    ----------
    priors
        The sites and the prior's factors that are scaled, by default all. In a hierarchical model,
        name only the top level: scaling the rest would change the model's structure.

    Examples
    --------
    >>> import numpy as np, pyrouq as uq
    >>> x, noise = np.random.default_rng(0).normal(size=(2, 200))
    >>> model = uq.BNN(hidden=[], head=uq.heads.Gaussian())
    >>> fit = uq.fit(model, x[:150], (x + noise)[:150], method="laplace", seed=0)
    >>> prior_sensitivity(fit).ok
    True
    """
    draws = posterior_draws(fit, "Power-scaling", "Refit with other priors, and use uq.compare")
    if "handled" in fit.info:  # Sites that were summed out belong to the likelihood.
        form = form_of(fit.bound, fit.info["handled"])
        draws = replace(draws, bound=form, outputs=form.outputs)
    log_priors = draws.log_prior()
    names = [priors] if isinstance(priors, str) else list(priors or log_priors)
    if unknown := [name for name in names if name not in log_priors]:
        raise InputError(f"priors has {unknown[0]!r}: choose from {list(log_priors)}.")
    by_parameters = fit.bound.kind.judged_by == "parameters"
    found = parameters(draws, 200) if by_parameters else predictions(draws, 20)
    found = {name: values for name, values in found.items() if np.ptp(values) > 0}
    if not found:
        raise UnsupportedError("Nothing varies in this posterior, so nothing can be sensitive.")
    likelihood = _log_likelihood(draws)
    values = np.stack(list(found.values()), 1)
    prior = sum(log_priors[name] for name in names)
    table = pd.DataFrame(
        {"prior": _sensitivity(values, prior), "likelihood": _sensitivity(values, likelihood)},
        list(found),
    )
    weak = np.where(table.likelihood > threshold, "prior-data conflict", "the prior dominates")
    table["diagnosis"] = np.where(table.prior > threshold, weak, "")
    flagged, worst = int((table.diagnosis != "").sum()), table.iloc[table.prior.argmax()]
    message = f"None of the {len(table)} quantities is sensitive to the prior."
    if flagged:
        message = (
            f"{flagged} of {len(table)} quantities are sensitive to the prior, most of all "
            f"{worst.name} ({worst.prior:.2f}; {worst.diagnosis}). Make sure that the prior says "
            "what you believe."
        )
    if fit.draws.kind == "approximation":
        message += " The draws are from an approximation, so this is only a rough guide."
    return Check("prior_sensitivity", not flagged, message, table, None, {"threshold": threshold})


def _log_likelihood(draws: Draws) -> Tensor:
    """``(chain, draw)``: of all the rows, weighted as they were in the fit."""
    bound, weights = draws.bound, draws.bound.batch.weights
    written = isinstance(bound, UserProgram) and draws.outputs == bound.outputs
    if bound.independent_rows and not written:
        return (draws.log_likelihood() * (1 if weights is None else weights)).sum(-1)

    def total(trace: Any) -> dict[str, Tensor]:
        sites = list(filter(handlers.is_observed, trace.nodes.values()))
        others = {*bound.prior_terms, *(s["name"] for s in sites if bound.is_row_term(s))}
        joint = [handlers.site_log_prob(s).sum() for s in sites if s["name"] not in others]
        return {"": sum(joint, split_log_density(trace, bound.is_row_term, weights)[1])}

    return draws.traced(total)[""]


def _sensitivity(values: np.ndarray, log_density: Tensor | int) -> np.ndarray:
    """Of each column of ``(draw, quantity)``, to scaling this part of the density."""
    scaled = np.asarray(log_density, dtype=np.float64).reshape(1, -1)
    if np.ptp(scaled) < 1e-9:
        return np.zeros(values.shape[1])
    coords = {"chain": [0], "draw": np.arange(len(values))}
    groups = {
        "posterior": xr.Dataset({"v": (("chain", "draw", "quantity"), values[None])}, coords),
        "log_prior": xr.Dataset({"v": (("chain", "draw"), scaled)}, coords),
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return np.asarray(power_scaling(groups)["v"])
