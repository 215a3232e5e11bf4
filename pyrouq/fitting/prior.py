"""What a model predicts before it has seen any data."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from pyro import poutine

from pyrouq.bnn import BNN
from pyrouq.core.isolation import isolated, resolve_seed
from pyrouq.core.settings import check_count
from pyrouq.data.frames import as_array, as_frame, is_table
from pyrouq.data.rows import row_index
from pyrouq.data.tensors import has_parts, parts_of
from pyrouq.errors import InputError
from pyrouq.fitting.draws import Draws
from pyrouq.fitting.fit import bind
from pyrouq.fitting.labels import Labeller, check_labels
from pyrouq.fitting.prior_draws import prior_draws
from pyrouq.heads import Gaussian, Heteroscedastic
from pyrouq.prediction import Prediction
from pyrouq.protocols import BoundModel, Model
from pyrouq.protocols.abilities import before_data, free_scales


def prior_predictive(
    model: Model | Callable[..., Any],
    x: Any = None,
    y: Any = None,
    *,
    draws: int = 500,
    seed: int | None = None,
    **options: Any,
) -> Prediction:
    """The distribution of y at each row of `x` under the prior, to look at before any fit.

    Parameters
    ----------
    model, x
        As for `uq.fit`. A packaged model standardises by this `x`, as a fit on it would.
    y
        Only sets the head, the classes and the scale, and for a packaged model may have another
        length than `x`. With none, the target is one number on the standardised scale. A Pyro
        function is called as ``model(x, None)``, and its last site is the target.
    draws, seed
        How many draws to take from the prior, and their seed.
    **options
        ``target``, ``groups``, ``y_sd`` and ``offset``, as for `uq.fit`; or ``args`` and
        ``kwargs``.

    Returns
    -------
    Prediction
        For a Pyro function, its ``draws`` also hold the latent and deterministic sites.

    Examples
    --------
    >>> import pyrouq as uq
    >>> model = uq.BNN(prior=uq.priors.Normal(scale=3.0))
    >>> uq.prior_predictive(model, [0.0, 0.5, 1.0], draws=20, seed=0).draws["mean"].shape
    (20, 3)
    """
    draws, seed = check_count(draws, "draws"), resolve_seed(seed)
    with isolated(seed):
        packaged = isinstance(model, Model)
        bound = (_bind_packaged if packaged else _bind_function)(model, x, y, options)
        bound = free_scales(before_data(bound))
        bound.check_prediction()
        per_row = {name: options[name] for name in ("y_sd", "offset", "trials") if name in options}
        batch = bound.encode(x, **per_row) if packaged else bound.batch
    sampled = prior_draws(bound, draws, seed)
    pred = sampled.prediction(batch, row_index(x, batch.n_rows) if packaged else bound.index)
    pred.sites = None if packaged else partial(_sites, sampled)
    return pred


def _sites(draws: Draws) -> xr.Dataset:
    latent = {k: draws.by_chain(v) for k, v in draws.values.items() if k in draws.bound.sites}
    labeller = Labeller(draws.bound, *check_labels(draws.bound, None, None))
    return labeller.sites(latent | draws.deterministic()).isel(chain=0, drop=True)


def _bind_packaged(model: Any, x: Any, y: Any, options: dict[str, Any]) -> BoundModel:
    if x is None:
        raise InputError("x is missing: give the rows at which to look at the prior.")
    n = len(next(iter(parts_of(x, "x").values())))
    if y is not None:
        if len(y) != n and not has_parts(x) and not {"y_sd", "offset"} & options.keys():
            rows = np.arange(len(y)) * n // len(y)
            x = as_frame(x, "x").iloc[rows] if is_table(x) else as_array(x, "x")[rows]
        return bind(model, x, y, **options)
    head = model.head or (Heteroscedastic() if isinstance(model, BNN) else Gaussian())
    given = model if model.head else replace(model, head=head)
    bound: Any = bind(given, x, head.stand_in(n), **options)
    if bound.target.classes:
        return bound
    # The stand-in must leave no trace, and a head that was never bound has the unit scale.
    return replace(bound, head=head, target=head.target)


def _bind_function(model: Any, x: Any, y: Any, options: dict[str, Any]) -> BoundModel:
    if options.keys() & {"args", "kwargs"}:
        free = bind(model, x, y, **{**options, "target": None})
        name = options.get("target") or (not free.target_site and next(reversed(free.sites), None))
        if name in free.sites:
            model = poutine.condition(model, {name: free.example_trace.nodes[name]["value"]})
            options = {**options, "target": name}
    if y is not None or x is None:
        return bind(model, x, y, **options)
    free = bind(lambda x: model(x, None), x, None, **{**options, "target": None})
    if free.target_site is not None:  # It observes a part of x.
        return bind(model, x, None, **options)
    name = options.get("target") or next(reversed(free.sites), None)
    if name not in free.sites:
        raise InputError(f"target={name!r} is not among the model's sites, {list(free.sites)}.")
    return bind(model, x, free.example_trace.nodes[name]["value"], **options)
