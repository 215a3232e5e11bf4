"""The same data under several priors: how far do the answers move?"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from pyrouq.checks.result import Check
from pyrouq.core.isolation import resolve_seed
from pyrouq.errors import InputError
from pyrouq.fitting import Fit, fit

_MOST_SHIFT = 0.5  # In half-widths of the narrowest 90% interval, which is about 0.8 of an sd.


def compare_priors(
    models: Mapping[str, Any],
    x: Any,
    y: Any = None,
    *,
    contrasts: Mapping[Any, tuple[Any, Any]] | None = None,
    parameters: Sequence[str] = (),
    at: Any = None,
    seed: int | None = None,
    **options: Any,
) -> Check:
    """Fit the data under each of several priors, and tabulate chosen effects and predictions.

    It fails where a quantity's mean moves by over half of its narrowest 90% interval's half-width.

    Parameters
    ----------
    models
        By name, models that differ in their priors: packaged ones, or Pyro functions.
    contrasts
        ``{column: (a, b)}``: the effect of that column being `a` and not `b`, as `Fit.contrast`.
    parameters
        Names of sites with one value each.
    at
        Rows at which to predict the mean.
    **options
        For `uq.fit`, such as ``method``.

    Returns
    -------
    Check
        Its table has ``mean``, ``lower``, ``upper`` and ``shift`` for each quantity and prior. The
        shift is from the first prior's mean, in those half-widths. The fits are in
        ``details["fits"]``.

    Examples
    --------
    >>> import pyrouq as uq
    >>> x = pd.DataFrame({"dose": np.linspace(0, 10, 50)})
    >>> y = 3 * x.dose + np.random.default_rng(0).normal(size=50)
    >>> priors = {"wide": uq.priors.Normal(3.0), "narrow": uq.priors.Normal(1.0)}
    >>> head = uq.heads.Gaussian()
    >>> models = {name: uq.BNN(hidden=[], head=head, prior=p) for name, p in priors.items()}
    >>> compare_priors(models, x, y, contrasts={"dose": (8, 2)}, method="laplace", seed=0).ok
    True
    """
    if not isinstance(models, Mapping) or len(models) < 2:
        raise InputError("models: give a dict of two or more, as {'wide': ..., 'narrow': ...}.")
    questions: list[Callable[[Fit], pd.DataFrame]] = []
    for column, pair in (contrasts or {}).items():
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise InputError(f"contrasts has {pair!r} for {column!r}: give two values, as (1, 0).")
        questions.append(lambda f, c=column, p=pair: _named(f.contrast(c, *p), f"{c}: "))  # type: ignore[misc]
    names = [parameters] if isinstance(parameters, str) else list(parameters)
    questions += [lambda f: _parameters(f, names)] * bool(names)
    questions += [lambda f: _predictions(f, at)] * (at is not None)
    if not questions:
        raise InputError("Say what to compare: give contrasts=, parameters= or at=.")
    seed, fits, tables = resolve_seed(seed), {}, {}
    for name, model in models.items():
        fits[name] = fit(model, x, y, seed=seed, **options)
        tables[name] = pd.concat([question(fits[name]) for question in questions])
    order = pd.MultiIndex.from_product([tables[name].index, tables], names=["quantity", "prior"])
    table = pd.concat(tables).swaplevel().reindex(order)[["mean", "lower", "upper"]]
    means = table["mean"].groupby("quantity", sort=False)
    width = ((table["upper"] - table["lower"]) / 2).groupby("quantity").transform("min")
    table["shift"] = ((table["mean"] - means.transform("first")) / width).fillna(0.0)
    moves = table["shift"].groupby("quantity", sort=False).agg(np.ptp)
    moved = int((moves > _MOST_SHIFT).sum())
    message = f"None of the {len(moves)} quantities moves much between these priors."
    if moved:
        worst = table.loc[moves.idxmax(), "mean"]
        message = (
            f"{moved} of {len(moves)} quantities depend on the prior, most of all "
            f"{moves.idxmax()}: {worst.min():.3g} under {worst.idxmin()!r}, and {worst.max():.3g} "
            f"under {worst.idxmax()!r}. Report the range, or say why one prior is right."
        )
    return Check("compare_priors", not moved, message, table, None, {"fits": fits})


def _named(table: pd.DataFrame, prefix: str) -> pd.DataFrame:
    labels = (", ".join(map(str, k)) if isinstance(k, tuple) else k for k in table.index)
    return table.set_axis([f"{prefix}{label}" for label in labels])


def _parameters(fitted: Fit, names: list[str]) -> pd.DataFrame:
    posterior, rows = fitted.labelled(fitted.evaluator.resampled(4000)), {}
    single = [str(k) for k, v in posterior.items() if v.size == v.sizes["chain"] * v.sizes["draw"]]
    for name in names:
        if name not in single:
            raise InputError(f"parameters has {name!r}: choose sites of one value, from {single}.")
        draws = posterior[name].values
        rows[name] = [draws.mean(), *np.quantile(draws, [0.05, 0.95])]
    return pd.DataFrame(rows, ["mean", "lower", "upper"]).T


def _predictions(fitted: Fit, at: Any) -> pd.DataFrame:
    pred = fitted.predict(at)
    lower, upper = pred.interval(0.9, of="mean")
    mean = pred.mean if pred.classes is None else pred.probs
    parts = {"mean": mean, "lower": lower, "upper": upper}
    return _named(pd.DataFrame({k: v.to_series() for k, v in parts.items()}), "row ")
