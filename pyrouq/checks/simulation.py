"""Simulation-based calibration: does a method recover what was drawn from the model's own prior?"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from pyro import poutine
from torch import Tensor

from pyrouq.checks.calibration import ecdf_band, shape_of
from pyrouq.checks.experiments import parameters, predictions, run_jobs, seeds_from
from pyrouq.checks.result import ALPHA, Check
from pyrouq.core import handlers
from pyrouq.core.isolation import isolated, validation
from pyrouq.core.settings import check_count, check_probability
from pyrouq.errors import FitError, UnsupportedError, warn
from pyrouq.fitting import bind, fit_bound
from pyrouq.fitting.draws import Draws
from pyrouq.inference.mcmc.sampler import Sampler
from pyrouq.inference.method import Method
from pyrouq.inference.registry import resolve
from pyrouq.protocols import BoundModel
from pyrouq.protocols.abilities import free_scales
from pyrouq.protocols.component import attempt
from pyrouq.supervised import noisy_inputs_of

_PARAMETERS, _PREDICTIONS = 12, 3


def sbc(
    model: Any,
    x: Any = None,
    y: Any = None,
    *,
    method: Any = "auto",
    replicates: int = 100,
    draws: int = 99,
    alpha: float = ALPHA,
    seed: int | None = 0,
    progress: bool = True,
    executor: Any = None,
    **options: Any,
) -> Check:
    """Draw parameters from the prior and data from those, fit, and rank the truth among the draws.

    For an exact posterior the ranks are uniform (Talts et al. 2018). They are taken for parameters
    (not for a net's weights, which have many equal modes), predictions at a few rows, and the
    log-likelihood, which alone exposes a method that ignores the data (Modrák et al. 2023).
    ``details["ranks"]`` has each replicate's, from 0 to 1.

    Parameters
    ----------
    x, y
        The model is bound to these once, so every replicate has the same scales, and so the same
        prior. The values of `y` are then replaced.
    draws
        Each posterior is thinned to this many, as ranks assume independent draws.
    executor
        A `concurrent.futures` executor or a Dask client for the fits. The result is the same.
    **options
        For binding, as in `uq.fit`: ``target``, ``offset``, ``groups``.

    Examples
    --------
    >>> import pyrouq as uq
    >>> x, model = np.linspace(0, 1, 40), uq.BNN(hidden=[], head=uq.heads.Bernoulli())
    >>> sbc(model, x, x > 0.5, method="laplace", replicates=10).table.index[-1]
    'log_likelihood'
    """
    seeds = seeds_from(seed, check_count(replicates, "replicates", 10) + 1)
    alpha = check_probability(alpha, "alpha")
    with isolated(seeds.pop()), poutine.block():
        bound = bind(model, x, y, **options)
        method = resolve(method, bound)
        bound = free_scales(bound) if isinstance(method, Sampler) else bound
    _require_simulable(bound)
    run = partial(_replicate, bound, method, check_count(draws, "draws", 2))
    results = run_jobs(run, seeds, "SBC", progress, executor)
    errors = [result for result in results if isinstance(result, str)]
    if len(errors) > replicates / 2:
        raise FitError(f"{len(errors)} of {replicates} replicates failed. The first: {errors[0]}")
    ranks = pd.DataFrame([result for result in results if not isinstance(result, str)]).dropna(
        axis=1
    )
    curves, records = {}, []
    for name, column in ranks.items():
        curves[name], p_value = ecdf_band(column.to_numpy(), alpha / ranks.shape[1])
        p_value = min(1.0, p_value * ranks.shape[1])
        records.append((p_value, shape_of(column.to_numpy()) if p_value <= alpha else ""))
    table = pd.DataFrame(records, ranks.columns, ["p_value", "fault"])
    worst, failed = table.iloc[table.p_value.argmin()], int((table.fault != "").sum())
    message = f"Ranks are uniform for all {len(table)} quantities over {len(ranks)} replicates."
    if failed:
        message = (
            f"The posterior is miscalibrated for {failed} of {len(table)} quantities over "
            f"{len(ranks)} replicates. For {worst.name} it is {worst.fault}."
        )
    if errors:
        message += f" {len(errors)} more could not be fitted. The first: {errors[0]}"
    ok = not failed and len(errors) <= 0.02 * replicates
    return Check(
        "sbc", ok, message, table, float(worst.p_value), {"ranks": ranks, "curves": curves}
    )


def _replicate(
    bound: BoundModel, method: Method, n_draws: int, seed: int
) -> dict[str, float] | str:
    """The rank of each quantity, or why the fit failed."""
    simulating, fitting = seeds_from(seed, 2)
    truth, simulated = _simulate(bound, simulating)
    if not simulated.batch.y.isfinite().all():  # type: ignore[union-attr]
        return "the prior gave data that are not finite; make it narrower."
    try:
        fit = fit_bound(simulated, method, seed=fitting)
    except FitError as error:
        return str(error)
    if len(fit.evaluator) < 2:
        raise UnsupportedError(f"SBC needs a posterior, and {method.name!r} gives a single point.")
    values = {name: value[None] for name, value in truth.items()}
    actual = _quantities(Draws(simulated, simulated.outputs, values, {}, None, 1, simulating))
    posterior = fit.evaluator.resampled(n_draws).thinned(n_draws)
    rng, ranks = np.random.default_rng(seed), {}
    for name, drawn in _quantities(posterior).items():
        below, tied = (drawn < actual[name]).sum(), (drawn == actual[name]).sum()
        ranks[name] = (below + rng.random() * (tied + 1)) / (len(drawn) + 1)
    return ranks


def _quantities(draws: Draws) -> dict[str, np.ndarray]:
    by_parameters = draws.bound.kind.judged_by == "parameters"
    found = parameters(draws, _PARAMETERS) if by_parameters else {}
    found |= predictions(draws, _PREDICTIONS)
    if (terms := attempt(draws.log_likelihood)) is not None:
        found["log_likelihood"] = terms.sum(-1).flatten().numpy()
    return found


class _Redraw(handlers.Messenger):
    """Gives an observed site a value from its own distribution."""

    def __init__(self, name: str | None) -> None:
        super().__init__()
        self.name = name

    def _pyro_sample(self, msg: handlers.Message) -> None:
        if msg["name"] == self.name and not handlers.is_factor(msg):
            fn, seen = msg["fn"], msg["value"]
            msg["value"] = fn.expand(seen.shape[: seen.ndim - fn.event_dim]).sample().to(seen.dtype)


def _simulate(bound: BoundModel, seed: int) -> tuple[dict[str, Tensor], BoundModel]:
    """Latent values from the prior, and the model with a y that was drawn under them."""
    if noisy_inputs_of(bound):
        raise UnsupportedError("This check draws y alone, and with x_sd= the inputs are data too.")
    name, batch = bound.target_site, bound.batch
    assert batch.y is not None
    with isolated(seed, bound.dtype), poutine.block(), validation(False), torch.no_grad():
        try:
            with _Redraw(name):
                nodes = bound.trace(handlers.Choose(lambda site: None), {}, batch).nodes
        except NotImplementedError:
            raise UnsupportedError("SBC draws from the priors, so none may be improper.") from None
        truth = {site: nodes[site]["value"] for site in bound.sites}
        if handlers.is_factor(nodes[name]):
            y = bound.component(bound.outputs(truth, batch), batch).sample()
            return truth, replace(bound, batch=batch._replace(y=y.to(batch.y.dtype)))
        y = nodes[name]["value"]
        # An exact GP observes its targets as rows.
        y = y.T if y.ndim == 2 and y.shape != batch.y.shape else y
        if y.numel() == batch.y.numel():
            batch = batch._replace(y=y.reshape(batch.y.shape).to(batch.y.dtype))
        again = bound.trace(bound.pinned(truth), {}, batch).nodes[name]
        after, before = map(handlers.site_log_prob, (again, nodes[name]))
        if not torch.allclose(after, before, equal_nan=True):
            raise UnsupportedError(
                f"SBC needs the site {name!r} to observe y as it is given, and y to have no other "
                "use. Transform y before the call, and leave its earlier values out of the model."
            )
    return truth, replace(bound, batch=batch)


def _require_simulable(bound: BoundModel) -> None:
    nodes = bound.example_trace.nodes
    data = [n for n, s in nodes.items() if handlers.is_observed(s) and not handlers.is_factor(s)]
    if bound.batch.y is None or bound.target_site is None or set(data) - {bound.target_site}:
        raise UnsupportedError(
            f"SBC replaces the argument y, which must be the one observed site. This has {data}."
        )
    if bound.not_a_likelihood or not bound.sites:
        reason = bound.not_a_likelihood or "this one has no latent site"
        raise UnsupportedError(f"SBC needs a model that can simulate data, and {reason}.")
    factors = [n for n, s in nodes.items() if handlers.is_observed(s) and n != bound.target_site]
    if extras := [*bound.example_trace.param_nodes, *factors]:
        warn(
            f"The simulation does not draw from {extras[:4]}, which are point sites or factors, so "
            "even an exact method may fail SBC. Give them proper priors."
        )
