"""The decision with the least expected loss under the predictive (Berger 1985, chapter 4)."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import special
from torch import Tensor

from pyrouq.data.frames import numeric_array
from pyrouq.errors import InputError
from pyrouq.prediction.mixture import Mixture
from pyrouq.protocols.component import attempt

Loss = Callable[[np.ndarray, Any], Any]

# Expectations are sums over the values of y at these normal scores.
_SCORES = np.linspace(-6, 6, 4001)
_MASS = special.softmax(-(_SCORES**2) / 2)
_KNOTS, _CELLS = special.ndtr(np.linspace(-6, 6, 17)), 16
_FAR = np.abs(_SCORES) > 5
_HALVINGS, _BEND = 16, 2e-3
_WIDENINGS, _ZOOMS = 30, 6


def cost_table(costs: Any, classes: Sequence[Any], actions: Any) -> pd.DataFrame:
    """A line for each true class, in their order, and a column for each action."""
    if callable(costs):
        actions = list(classes) if actions is None else actions
        costs = [[costs(label, action) for action in actions] for label in classes]
    elif isinstance(costs, pd.DataFrame):
        if len(costs) != len(classes) or set(costs.index) != set(classes) or actions is not None:
            raise InputError(
                f"A table of costs has the true classes {list(classes)} as its index, and the "
                "actions as its columns, in place of actions=."
            )
        lines = [list(costs.index).index(label) for label in classes]  # 1 stands for True.
        costs, actions = costs.iloc[lines], list(costs.columns)
    values = numeric_array(costs, "loss").astype(np.float64)
    actions = list(classes) if actions is None else actions
    if values.shape != (len(classes), len(actions)):
        raise InputError(
            f"loss has shape {values.shape}: give a line for each of the {len(classes)} true "
            f"classes, and a column for each of the {len(actions)} actions. Name other actions "
            "than the classes with actions=."
        )
    return pd.DataFrame(values, columns=pd.Index(actions))


def best_for_numbers(loss: Loss, actions: Any, mixture: Mixture) -> dict[str, Tensor]:
    """For each row, the best number or the position of the best action, and its expected loss.

    ``far`` is the share of that loss which comes from beyond the outermost millionth of y.
    """
    found = []
    for y in _values_of_y(mixture):
        if actions is None:
            best = choice = _minimum(loss, y)
        else:
            choice = int(np.argmin([_MASS @ _losses(loss, y, action) for action in actions]))
            best = actions[choice]
        terms = _MASS * _losses(loss, y, best)
        found.append((choice, terms.sum(), abs(terms[_FAR]).sum() / (abs(terms).sum() or 1)))
    return dict(zip(("decision", "expected_loss", "far"), torch.tensor(found).T, strict=True))


def _values_of_y(mixture: Mixture) -> np.ndarray:
    """``(row, score)``: from the cdf on a grid, or from samples where there is no cdf."""
    if attempt(lambda: mixture.cdf(mixture.location[0].round())) is None:
        levels = special.ndtr(_SCORES)
        return np.quantile(mixture.samples.numpy(), levels, 0, method="inverted_cdf").T
    knots = torch.stack([mixture.quantile(q, 1e-3) for q in _KNOTS.tolist()]).cummax(0).values
    # The point just under each knot keeps an atom there from being spread over a cell.
    shares = torch.linspace(0, 1 - 1e-9, _CELLS + 1, dtype=torch.float64)[:, None]
    grid = (knots[:-1, None] + shares * knots.diff(dim=0)[:, None]).flatten(0, 1)
    grid = torch.cat([grid, knots[-1:]])
    grid = grid.floor() if mixture.component.discrete else grid
    grid, scores = _refined(mixture, grid)
    pairs = zip(scores.numpy().T, grid.numpy().T, strict=True)
    values = np.stack([np.interp(_SCORES, at, y) for at, y in pairs])
    return np.ceil(values) if mixture.component.discrete else values


def _refined(mixture: Mixture, grid: Tensor) -> tuple[Tensor, Tensor]:
    """The grid and its normal scores, with cells halved where those bend, as at a mode's edge."""

    def scores_of(points: Tensor) -> Tensor:
        return torch.special.ndtri(torch.stack([mixture.cdf(y) for y in points])).clamp(-8, 8)

    discrete, scores = mixture.component.discrete, scores_of(grid).cummax(0).values
    finest = 1.0 if discrete else 1e-9 * (grid[-1] - grid[0])
    for _ in range(_HALVINGS):
        width, rise = grid.diff(dim=0), scores.diff(dim=0)
        slope = rise / width.clamp_min(1e-200)
        turn = slope.diff(dim=0, prepend=slope[:1], append=slope[-1:]).abs()
        bend = (width * turn[:-1].maximum(turn[1:])).minimum(rise) * (width > finest)
        worst, cells = (bend * (-scores[1:].square() / 4).exp()).topk(_CELLS, 0)
        if worst.max() < _BEND:
            break
        middles = grid.gather(0, cells) + width.gather(0, cells) / 2
        middles = middles.floor() if discrete else middles
        grid, order = torch.cat([grid, middles]).sort(dim=0)
        scores = torch.cat([scores, scores_of(middles)]).gather(0, order).cummax(0).values
    return grid, scores


def _losses(loss: Loss, y: np.ndarray, action: Any) -> np.ndarray:
    try:
        values = np.asarray(loss(y, action), np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"loss(y, {action!r}) failed: {error} It gets an array of y, so write it with "
            "np.where and np.maximum, in place of if and max."
        ) from error
    if values.shape not in ((), y.shape) or np.isnan(values).any():
        raise InputError(
            f"loss(y, {action!r}) must give one number, and no NaN, for each entry of the array y. "
            "Limit the decisions with actions= if some have no loss."
        )
    return np.broadcast_to(values, y.shape)


def _minimum(loss: Loss, y: np.ndarray) -> float:
    """A search over the values of y, and beyond them while the loss falls; then ever finer ones."""

    def best_of(tried: np.ndarray) -> int:
        risk = np.array([_MASS @ _losses(loss, y, action) for action in tried])
        ties = np.flatnonzero(risk == risk.min())
        return ties[np.abs(ties - len(tried) // 2).argmin()]

    tried = np.unique(y[::40])
    for _ in range(_WIDENINGS):
        if 0 < (at := best_of(tried)) < len(tried) - 1:
            break
        reach = np.ptp(tried) or 1.0
        tried = np.r_[tried[0] - reach, tried, tried[-1] + reach]
    else:
        raise InputError("The expected loss falls without end. Limit the decisions with actions=.")
    for _ in range(_ZOOMS):
        low, best, high = tried[at - 1 : at + 2]
        tried = np.r_[np.linspace(low, best, 6), np.linspace(best, high, 6)[1:]]
        at = 1 + best_of(tried[1:-1])
    return float(tried[at])
