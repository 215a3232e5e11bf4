"""Whole functions from the prior and the posterior, along one column."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes

from pyrouq.beliefs import require_one_mean
from pyrouq.core.isolation import isolated, resolve_seed
from pyrouq.core.settings import check_count
from pyrouq.data.batch import Batch
from pyrouq.errors import InputError
from pyrouq.fitting import Fit, bind
from pyrouq.fitting.coefficients import link_of
from pyrouq.fitting.design import function_draws
from pyrouq.fitting.draws import Draws
from pyrouq.fitting.inputs import Inputs, tidy
from pyrouq.fitting.prior_draws import prior_draws
from pyrouq.plots.canvas import BLUE, ORANGE, RED, axes, finish, literal
from pyrouq.protocols import BoundModel
from pyrouq.protocols.abilities import before_data, free_scales
from pyrouq.supervised import Supervised

_POINTS, _MARGIN = 120, 0.1


def functions(
    model: Any,
    x: Any = None,
    y: Any = None,
    *,
    column: Any = 0,
    draws: int = 25,
    seed: int | None = None,
    ax: Axes | None = None,
    **options: Any,
) -> Axes:
    """Draws of the mean along one column, beside the data: the prior's, and a fit's posterior's.

    The other columns are held at their medians, or at their commonest levels. Beliefs are marked,
    and are hollow if they are about other values of those. With ``offset=`` or ``trials=``, all is
    for an offset of 0 and for one trial.

    Parameters
    ----------
    model
        A model, with `x` and `y`; or a fit, which has its own.
    column
        A column of numbers or dates, by name or position.
    **options
        For binding a model, as for `uq.fit`.
    """
    n, seed = check_count(draws, "draws"), resolve_seed(seed)
    if isinstance(model, Fit):
        if x is not None or y is not None or options:
            raise InputError(
                "A fit has its own rows: give only column=, as functions(fit, column=0)."
            )
        model.require_rows("This plot")
        bound, sources = model.bound, {"posterior": model.evaluator.resampled(n).thinned(n)}
    else:
        with isolated(seed):
            bound, sources = free_scales(bind(model, x, y, **options)), {}
    bound.check_prediction()
    require_one_mean(bound.target, "This plot")
    prior = prior_draws(before_data(bound), n, seed)
    sources = {"prior": replace(prior, points=model.draws.points) if sources else prior, **sources}
    inputs = Inputs.of(bound)
    name = inputs.name_of(column)
    cells, beliefs = inputs.table[name], bound.beliefs if isinstance(bound, Supervised) else None
    if cells.dtype == "category":
        raise InputError(f"{name!r} holds labels: choose a column of numbers, or use fit.effect.")
    believed = inputs.table[:0] if beliefs is None else inputs.read(beliefs.rows)
    low, high = pd.concat([cells, believed[name]]).agg(["min", "max"])
    grid = pd.Series(np.linspace(-_MARGIN, 1 + _MARGIN, _POINTS)) * (high - low) + low
    held = {key: _typical(tidy(values)) for key, values in inputs.table.items() if key != name}
    batch = inputs.changed(np.zeros(_POINTS, int), held | {name: grid.to_numpy()})
    batch, observed, per = _neutral(bound, batch)
    ax, classes = axes(ax), bound.target.classes

    def curves(source: Draws) -> np.ndarray:
        values = function_draws(source.for_new_rows(), batch, n).numpy()
        return values[..., 1] if classes else values

    drawn = {label: curves(source) for label, source in sources.items()}
    for (label, values), colour in zip(drawn.items(), (ORANGE, BLUE), strict=False):
        ax.plot(grid, values.T, color=colour, lw=0.8, alpha=0.45)[0].set_label(label)
    ax.plot(cells, observed, ".", color="black", ms=4, alpha=0.7, label="data")
    if beliefs is not None:
        mean, sd = beliefs.mean.numpy(), beliefs.sd.numpy()
        here = np.ones(len(believed), bool)
        for key, value in held.items():
            here &= (tidy(believed[key], inputs.table[key]) == value).to_numpy()
        for own, face, label in ((here, RED, "± 2 sd"), (~here, "white", "at other inputs")):
            if own.any():
                style: dict[str, Any] = {"color": RED, "mfc": face, "label": f"belief, {label}"}
                ax.errorbar(believed[name][own], mean[own], 2 * sd[own], fmt="D", ms=5, **style)
    # A wide prior is cut off, or the data would shrink to a line.
    reach = 1.5 * np.ptp(observed) or 1.0
    bottom, top = ax.get_ylim()
    ax.set_ylim(max(bottom, observed.min() - reach), min(top, observed.max() + reach))
    target = f"P({classes[1]})" if classes else bound.target.names[0]
    title = " and ".join(drawn).capitalize() + " functions"
    where = ", ".join(f"{k} = {f'{v:.4g}' if isinstance(v, float) else v}" for k, v in held.items())
    where = where if len(where) < 45 else "typical values of the other columns"
    subtitle = literal(f"at {where}") * bool(held)
    return finish(ax, title, literal(name), literal(target) + per, True, subtitle)


def _neutral(bound: BoundModel, batch: Batch) -> tuple[Batch, np.ndarray, str]:
    """The rows and the observed values as a belief has them, and words for that."""
    observed, own, words = np.asarray(bound.observed, dtype=float), bound.batch, ""
    if own.trials is not None and batch.trials is not None:
        batch, words = batch._replace(trials=torch.ones_like(batch.trials)), " per trial"
        observed = observed / own.trials.numpy().clip(1)
    if own.offset is not None and batch.offset is not None and isinstance(bound, Supervised):
        batch, words = batch._replace(offset=0 * batch.offset), f"{words}, at offset 0"
        link, offset = link_of(bound.head).words, own.offset.numpy().ravel()
        if link.startswith("the log of"):
            observed = observed / np.exp(offset)
        elif link.startswith(("the mean", "the median")):
            observed = observed - offset
    return batch, observed, words


def _typical(cells: pd.Series) -> Any:
    return cells.mode().iloc[0] if cells.dtype == "category" else cells.quantile(0.5, "nearest")
