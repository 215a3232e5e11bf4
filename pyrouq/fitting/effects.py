"""What an input does: the mean with that input set to a value, averaged over the training rows.

The average is taken within each posterior draw, so an interval is that of the average itself.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pyro.distributions as dist
import torch
from torch import Tensor

from pyrouq.core.cached import cached_property
from pyrouq.core.isolation import validation
from pyrouq.core.settings import check_count, check_probability
from pyrouq.data.batch import Batch, row_chunks
from pyrouq.data.columns import codes_of
from pyrouq.data.frames import listing, show
from pyrouq.errors import InputError, warn
from pyrouq.fitting.draws import Draws, resample
from pyrouq.fitting.inputs import Inputs, tidy
from pyrouq.fitting.state import FitState
from pyrouq.gp.bound import BoundGP
from pyrouq.prediction.decomposition import own_concentration
from pyrouq.prediction.mixture import Mixture
from pyrouq.protocols import Component, FromDistribution
from pyrouq.protocols.abilities import Conditioned, HasProcess
from pyrouq.protocols.component import attempt

_VALUES, _MOST_GROUPS = 20, 6
# Draws × rows × values that are worked out in full. A GP's cost far more each.
_FULL_WORK, _FULL_PROCESS_WORK = 4_000_000, 500_000
_EXACT_GP_DRAWS, _SPARSE_GP_DRAWS = 32, 400
_OWN_DRAWS, _OWN_ROWS = 3, 2_000
_AVERAGED_ROWS = 200
FEW_DRAWS = 8


def effect(
    fit: FitState,
    column: Any,
    values: Any = None,
    by: Any = None,
    *,
    level: float = 0.9,
    draws: int | None = None,
) -> pd.DataFrame:
    """The mean with `column` set to each value, averaged over the training rows.

    It describes the model, and is a causal effect only if no confounder is missing from x. For two
    classes the mean is the second's probability. More classes, or several targets, add a level to
    the index. A head of quantiles gives its median. `uq.plots.effect` draws it.

    Parameters
    ----------
    values
        By default each label, or up to 20 values across the training range. They are evenly
        spaced, but that half follow the rows where a long tail would leave most within two steps.
    by
        Another column, to average within each of its groups. Numbers are cut into thirds.
    level
        Of the credible interval.
    draws
        Use at most this many posterior draws.

    Returns
    -------
    DataFrame
        ``mean``, ``lower`` and ``upper`` for each value, in the target's units.

    Examples
    --------
    >>> import pyrouq as uq
    >>> x = pd.DataFrame({"dose": np.linspace(0, 10, 50)})
    >>> y = 3 * x.dose + np.random.default_rng(0).normal(size=50)
    >>> fit = uq.fit(uq.BNN(hidden=[], head=uq.heads.Gaussian()), x, y, method="laplace", seed=0)
    >>> fit.effect("dose", [2, 8])["mean"].round().tolist()
    [6.0, 24.0]
    """
    question = _Question.of(fit, column, draws, "effect")
    index = question.checked(values)
    return question.table(index, torch.eye(len(index), dtype=torch.float64), index, by, level)


def contrast(
    fit: FitState,
    column: Any,
    a: Any,
    b: Any,
    by: Any = None,
    *,
    level: float = 0.9,
    draws: int | None = None,
) -> pd.DataFrame:
    """The `effect` of the value `a` minus that of `b`, differenced within each draw.

    The other arguments and the columns are those of `effect`.

    Examples
    --------
    >>> import pyrouq as uq
    >>> x = pd.DataFrame({"arm": ["drug", "placebo"] * 50})
    >>> y = 5.0 * (x.arm == "drug") + np.random.default_rng(0).normal(size=100)
    >>> fit = uq.fit(uq.BNN(hidden=[], head=uq.heads.Gaussian()), x, y, method="laplace", seed=0)
    >>> contrast(fit, "arm", "drug", "placebo")["mean"].round().to_dict()
    {'drug - placebo': 5.0}
    """
    question = _Question.of(fit, column, draws, "contrast")
    signs = torch.tensor([[1.0, -1.0]], dtype=torch.float64)
    label = pd.Index([f"{a} - {b}"], name=question.column)
    return question.table(question.checked([a, b]), signs, label, by, level)


def expected(component: Component) -> Tensor:
    """``(draw, row, k)``: class probabilities, or means, or failing those medians."""
    for value in (component.probs, component.mean):
        if (found := attempt(value)) is not None:
            return torch.atleast_3d(found.double())
    return torch.atleast_3d(median_of(component).double())


def median_of(component: Component) -> Tensor:
    """``(draw, row)``. A head of quantiles gives it from the levels on either side."""
    if "level" not in (axes := component.own_axes.get("quantile", {})):
        return component.quantile(0.5)
    levels, quantiles = np.asarray(axes["level"]), component.parameters()["quantile"]
    shares = [np.interp(0.5, levels, one) for one in np.eye(len(levels))]
    return quantiles @ quantiles.new_tensor(shares)


def components(draws: Draws, batch: Batch) -> Iterator[tuple[slice, Component]]:
    """Each chunk of the rows, with its component."""
    chunks = draws.prediction(batch, pd.RangeIndex(batch.n_rows)).chunks
    for rows in row_chunks(batch.n_rows, chunks.size):
        yield rows, chunks.source(rows)


def row_weights(inputs: Inputs) -> Tensor:
    """``(row,)``: each training row's share of them all."""
    given = inputs.bound.batch.weights
    counts = torch.ones(len(inputs.bound.index)) if given is None else given
    return counts.double() / counts.double().sum()


def rows_to_average(
    inputs: Inputs, draws: Draws, size: Callable[[Component], Tensor]
) -> tuple[np.ndarray, Tensor]:
    """A few training rows, and shares with which they stand for all in an average.

    They are drawn in proportion to the `size` of their terms under a few draws, so the few rows
    that make most of a skewed average are not missed.
    """
    weights = row_weights(inputs)
    rows = np.arange(len(weights))
    if len(rows) <= _AVERAGED_ROWS or draws.keeps_rows_together:
        return rows, weights
    parts = components(draws.thinned(FEW_DRAWS), inputs.changed(rows, {}))
    sizes = torch.cat([torch.atleast_3d(size(c)).double().abs().mean(0) for _, c in parts])
    sizes = (sizes / sizes.mean(0)).nan_to_num(1.0).mean(1).clamp_min(0.01)
    chosen = resample(_AVERAGED_ROWS, (weights * sizes).log())
    return chosen.numpy(), weights @ sizes / (len(chosen) * sizes[chosen])


@dataclass(frozen=True)
class _Question:
    """One column of a fit, and equally weighted draws to ask about it with."""

    inputs: Inputs
    column: str
    draws: Draws

    @classmethod
    def of(cls, fit: FitState, column: Any, most: int | None, what: str) -> "_Question":
        fit.require_rows(f"An {what}" if what == "effect" else f"A {what}")
        fit.bound.check_prediction()
        name, draws = fit.inputs.name_of(column), fit.evaluator.resampled(1000)
        if most is None and isinstance(fit.bound, HasProcess):
            most = _EXACT_GP_DRAWS if isinstance(fit.bound, Conditioned) else _SPARSE_GP_DRAWS
        draws = draws if most is None else draws.thinned(check_count(most, "draws"))
        return cls(fit.inputs, name, draws.for_new_rows())

    def checked(self, values: Any) -> pd.Index:
        """The values to try, as the column holds them."""
        cells, name = tidy(self.inputs.table[self.column]), self.column
        if values is None:
            return pd.Index(_default_values(cells), name=name)
        given = pd.Series(list(values) if np.ndim(values) else [values])
        if not len(given) or given.isna().any():
            raise InputError(f"Give {name!r} one or more values to take, none of them empty.")
        if cells.dtype == "category":
            codes = codes_of(given, tuple(cells.cat.categories))
            if (codes < 0).any():
                raise InputError(
                    f"{name!r} has no level {show(given[codes < 0].iloc[0])}: choose from "
                    f"{listing(cells.cat.categories, 20)}."
                )
            return cells.cat.categories[codes].rename(name)
        read: Any = {"M": pd.to_datetime, "m": pd.to_timedelta}.get(cells.dtype.kind, pd.to_numeric)
        try:
            return pd.Index(read(given), name=name)
        except (TypeError, ValueError):
            raise InputError(
                f"{name!r} holds values such as {show(cells.dropna().iloc[0])}, and cannot be set "
                f"to {listing(given)}."
            ) from None

    def table(
        self, values: pd.Index, signs: Tensor, index: pd.Index, by: Any, level: float
    ) -> pd.DataFrame:
        """A line for each row of `signs`, which combines the averages at the `values`."""
        tail = (1 - check_probability(level)) / 2
        if by is None:
            result = self._lines(np.arange(len(self.inputs.table)), values, signs, index, tail)
        else:
            name = self.inputs.name_of(by)
            if name == self.column:
                raise InputError(f"by={by!r} is the column that is set: name another.")
            groups = _groups(tidy(self.inputs.table[name]))
            parts = {k: self._lines(rows, values, signs, index, tail) for k, rows in groups.items()}
            result = pd.concat(parts, names=[name])
        if len(self.draws) == 1 and (result.lower == result.upper).all():
            warn("This fit is a single point, so it gives no interval. Try method='laplace'.")
            result[["lower", "upper"]] = np.nan
        return result

    def _lines(
        self, rows: np.ndarray, values: pd.Index, signs: Tensor, index: pd.Index, tail: float
    ) -> pd.DataFrame:
        target = self.draws.bound.target
        with validation(False), torch.no_grad():
            means = torch.einsum("cv,dvk->dck", signs, self._averages(rows, values))
            own = torch.stack([self._own_variance(rows, values, line) for line in signs])
        spread = FromDistribution(dist.Normal(means, 1.0, validate_args=False), own)
        mixture = Mixture(spread, means.new_full((len(means),), 1 / len(means)))
        ends = [mixture.mean, mixture.quantile_of_mean(tail), mixture.quantile_of_mean(1 - tail)]
        found = torch.stack(ends, -1)
        if target.classes:
            found = found.clamp(float(signs.min().clamp_max(0)), 1)
        labels = target.classes or target.names
        if len(labels) == 1 or len(target.classes or ()) == 2:
            return pd.DataFrame(found[:, -1].numpy(), index, ["mean", "lower", "upper"])
        names = ["class" if target.classes else "output", index.name]
        index = pd.MultiIndex.from_product([labels, index], names=names)
        return pd.DataFrame(
            found.transpose(0, 1).flatten(0, 1).numpy(), index, ["mean", "lower", "upper"]
        )

    def _averages(self, rows: np.ndarray, values: pd.Index) -> Tensor:
        """``(draw, value, k)``.

        Where that is much work, all the draws and values meet on a sample of the rows. All the rows
        then correct it twice: for each draw at one value, and for each value under a few draws.
        That is exact where the column's effect adds to the others', as in a linear model.
        """
        draws, bound = self.draws, self.draws.bound
        work = _FULL_PROCESS_WORK if isinstance(bound, HasProcess) else _FULL_WORK
        share = work / (len(draws) * len(rows) * len(values))
        whole = draws.keeps_rows_together or isinstance(bound, Conditioned) or len(values) < 4
        if share >= 1 or whole:
            return self._over(draws, rows, values)
        sample = np.random.default_rng(0).permutation(rows)[: max(100, int(share * len(rows) / 2))]
        few = torch.arange(0, len(draws), max(1, min(int(5 / share), len(draws) // 8)))
        middle = slice(len(values) // 2, len(values) // 2 + 1)
        rough = self._over(draws, sample, values)
        rough = rough + self._over(draws, rows, values[middle]) - rough[:, middle]
        return rough + (self._over(_some(draws, few), rows, values) - rough[few]).mean(0)

    def _over(self, draws: Draws, rows: np.ndarray, values: Sequence[Any] | pd.Index) -> Tensor:
        shares, totals = self._shares(rows), []
        for value in values:
            parts = components(draws, self.inputs.changed(rows, {self.column: value}))
            total = sum(expected(component).mT @ shares[own] for own, component in parts)
            totals.append(torch.as_tensor(total).expand(len(draws), -1))
        return torch.stack(totals, 1)

    def _shares(self, rows: np.ndarray) -> Tensor:
        weights = row_weights(self.inputs)[rows]
        return weights / weights.sum()

    def _own_variance(self, rows: np.ndarray, values: pd.Index, signs: Tensor) -> Tensor:
        """``(k,)``: what one draw leaves unknown of this sum of averages, as in a GP."""
        bound, used = self.draws.bound, signs.nonzero()[:, 0]
        rows = np.sort(np.random.default_rng(0).permutation(rows)[:_OWN_ROWS])
        if not self._leaves_variance:
            return torch.zeros(len(bound.target.classes or bound.target.names)).double()
        settings = {self.column: values[used.numpy()].repeat(len(rows)).to_numpy()}
        batch = self.inputs.changed(np.tile(rows, len(used)), settings)
        shares = torch.outer(signs[used], self._shares(rows)).flatten()[:, None]
        typical, variances = self.draws.thinned(_OWN_DRAWS), []
        sds = torch.cat([_own_sd(component) for _, component in components(typical, batch)], 1)
        for i, terms in enumerate(shares * sds):
            if isinstance(bound, BoundGP):
                draw = {name: value[i] for name, value in typical.values.items()}
                with typical.running():
                    variances.append(bound.own_variance_of_sum(draw, batch, terms))
            else:  # An evidential head does not say how its rows are correlated: assume the worst.
                variances.append(terms.abs().sum(0).square())
        return torch.stack(variances).mean(0)

    @cached_property
    def _leaves_variance(self) -> bool:
        if isinstance(self.draws.bound, HasProcess):
            return True
        batch = self.inputs.changed(np.arange(len(self.inputs.table)), {})
        batch = batch if self.draws.keeps_rows_together else batch.take(slice(8))
        return bool(_own_sd(next(components(self.draws.thinned(1), batch))[1]).any())


def _own_sd(component: Component) -> Tensor:
    """``(draw, row, k)``: how unsure one draw itself is of `expected`."""
    if (probs := attempt(component.probs)) is not None:
        return (probs * (1 - probs) / (own_concentration(component)[..., None] + 1)).sqrt()
    variance = attempt(component.epistemic_var)
    return 0 * expected(component) if variance is None else torch.atleast_3d(variance).sqrt()


def _some(draws: Draws, which: Tensor) -> Draws:
    return replace(draws, values={k: v[which] for k, v in draws.values.items()}, chains=1)


def _default_values(cells: pd.Series) -> Any:
    if cells.dtype == "category":
        return cells.cat.categories
    distinct = cells.dropna().drop_duplicates().sort_values()
    if len(distinct) <= _VALUES:
        return distinct.to_numpy()
    grid = _evenly(cells, _VALUES)
    if cells.quantile(0.75) - cells.quantile(0.25) < 2 * (grid[1] - grid[0]):
        levels = (np.arange(_VALUES // 2) + 0.5) / (_VALUES // 2)
        grid = pd.concat([_evenly(cells, _VALUES // 2), cells.quantile(levels, "nearest")])
    grid = grid.round().astype(cells.dtype) if cells.dtype.kind in "iu" else tidy(grid, cells)
    return grid.drop_duplicates().sort_values()


def _evenly(cells: pd.Series, n: int) -> pd.Series:
    return pd.Series([cells.min() + (cells.max() - cells.min()) * t for t in np.linspace(0, 1, n)])


def _groups(cells: pd.Series) -> dict[Any, np.ndarray]:
    """The rows of each label or value, or of each third of a column of many numbers."""
    if cells.dtype == "category" or cells.nunique() <= _MOST_GROUPS:
        return dict(cells.groupby(cells, observed=True).indices)
    thirds = cells.groupby(np.ceil(3 * cells.rank(pct=True))).indices.values()
    ends = [(cells.iloc[rows].min(), cells.iloc[rows].max()) for rows in thirds]
    text: Callable[[Any], str] = str
    if cells.dtype.kind in "iuf":  # With as many digits as tell the thirds apart.
        size = cells.abs().max() / (cells.max() - cells.min())
        text = f"{{:.{4 + max(0, int(np.log10(size)))}g}}".format
    names = [f"{text(low)} to {text(high)}" for low, high in ends]
    return dict(zip(names, thirds, strict=True))
