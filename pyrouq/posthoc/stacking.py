"""Combine predictors: a stack of several fits, or a majority vote of one fit's draws."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from os import PathLike
from typing import Any

import numpy as np
import torch
from scipy import special
from torch import Tensor

from pyrouq.core.storable import Storable
from pyrouq.data.pairing import same_targets
from pyrouq.errors import InputError, UnsupportedError, warn
from pyrouq.fitting import Fit, fit
from pyrouq.posthoc.learned import derived, describe, same_target
from pyrouq.prediction import rows_per_chunk
from pyrouq.prediction.composite import JoinedDraws
from pyrouq.prediction.footing import comparable_log_probs
from pyrouq.prediction.prediction import Prediction, check_prediction
from pyrouq.protocols import Component

_META_CAVEAT = (
    "The split is the meta-model's own: it sees each fit's mean and spread, and whatever it cannot "
    "explain by them counts as aleatoric."
)


@dataclass(frozen=True, eq=False, repr=False)
class Stack(Storable, stored_as="posthoc.Stack"):
    """Fits and how they are joined. `uq.stack` makes one, and takes them in place of fits too.

    Attributes
    ----------
    weights
        Of each fit in the mixture, or None with a meta-model.
    meta
        The fitted meta-model.
    """

    fits: tuple["Fit | Stack", ...]
    weights: np.ndarray | None
    meta: Fit | None = None

    def predict(self, x: Any = None, **options: Any) -> Prediction:
        """As `Fit.predict`, whose options go to each fit."""
        if x is None and not _same_rows(self.fits):
            raise InputError("The fits were trained on different rows, so predict needs an x.")
        preds = [part.predict(x, **options) for part in self.fits]
        if self.meta is None:
            return _mix(preds, self.weights)  # type: ignore[arg-type]
        inner = self.meta.predict(_features(preds), seed=options.get("seed"))

        def source(rows: slice) -> Component:
            component = inner.chunks.source(rows)
            component.caveat = _META_CAVEAT
            return component

        weights, size = inner.chunks.weights.log(), inner.chunks.size
        index = preds[0].index
        pred = Prediction(source, index, inner.target, inner.n_draws, weights, inner.coupled, size)
        pred.screen, pred.censoring = preds[0].screen, preds[0].censoring
        pred.joint_sampler = inner.joint_sampler
        return pred

    def save(self, path: str | PathLike[str], *, data: bool = True) -> None:
        """Write one netCDF file with every fit, which `uq.load` opens. `data` is as for a fit."""
        from pyrouq.fitting.storage import save

        save(self, path, data=data)

    def __repr__(self) -> str:
        how = "a meta-model" if self.weights is None else f"weights {self.weights.round(3)}"
        return f"<Stack of {len(self.fits)} fits, by {how}>"


def stack(
    fits: Sequence[Fit | Stack],
    x: Any = None,
    y: Any = None,
    *,
    weights: str | Sequence[float] | None = None,
    meta: Any = None,
    method: Any = "auto",
    seed: int | None = None,
    **per_row: Any,
) -> Stack:
    """Join fits of different models, methods or hyperparameters into one predictor.

    Disagreement between the fits counts as epistemic uncertainty, by their weights.

    Parameters
    ----------
    fits
        Fits or stacks, all of the same target.
    x, y
        Rows that none of them was trained on.
    weights
        "equal", numbers, or those under which the mixture has the most log density (Yao et al.
        2018): on x and y ("holdout"), or on each training row left out in turn ("loo"). By default
        "holdout" where y is given, and otherwise "equal".
    meta, method, seed
        In place of weights, a model such as ``uq.BNN(hidden=())``, and how to fit it. It learns y
        from each fit's predictive mean and log sd, or log probabilities (Wolpert 1992).
    **per_row
        ``y_sd`` and ``offset`` for the rows of x.

    Examples
    --------
    >>> import pyrouq as uq, torch
    >>> x = torch.linspace(-1, 1, 20)
    >>> fits = [uq.fit(uq.BNN(hidden=[n]), x, x**2, method=uq.MAP(20), seed=0) for n in (2, 4)]
    >>> stack(fits, weights=[3, 1])
    <Stack of 2 fits, by weights [0.75 0.25]>
    """
    parts = _checked(fits)
    if (x is None) != (y is None) or (y is None and meta is not None):
        raise InputError("Give both x and y: rows that none of the fits was trained on.")
    if weights is None:
        weights = "equal" if y is None else "holdout"
    elif meta is not None:
        raise InputError("Give weights= or meta=, and not both.")
    by_holdout = isinstance(weights, str) and weights == "holdout"
    if by_holdout != (y is not None):
        raise InputError(
            "x and y go with weights='holdout' or meta=, which cannot do without them."
        )
    if meta is None and method != "auto":
        raise InputError("method= says how to fit the meta-model: give meta= too, or leave it out.")
    if per_row and not by_holdout:
        raise InputError(f"{min(per_row)}= is no option of stack, or needs the rows x and y.")
    if not by_holdout:
        return Stack(parts, _weights(parts, weights))
    preds = [part.predict(x, **per_row) for part in parts]
    y = preds[0].rows.aligned(y, "y")
    values, numbers = preds[0].target.read(y), preds[0].classes is None  # Labels can recur.
    if numbers and any(same_targets(leaf.bound.observed, values) for leaf in leaves(parts)):
        warn("A fit was trained on this y, so the stack will favour overfitting. Give new rows.")
    if meta is not None:
        return Stack(parts, None, _meta_fit(meta, preds, y, method, seed))
    pairs = zip(preds, comparable_log_probs(preds, values), strict=True)
    each = [pred.log_prob(y).values if cells is None else cells for pred, cells in pairs]
    return Stack(parts, best_weights(np.stack(each)))


def _checked(fits: Any) -> tuple[Fit | Stack, ...]:
    parts = tuple(fits) if isinstance(fits, list | tuple) else ()
    if not parts or not all(isinstance(part, Fit | Stack) for part in parts):
        raise InputError("fits must be a list of results of uq.fit or uq.stack, with at least one.")
    targets = [leaves([part])[0].bound.target for part in parts]
    for i, target in enumerate(targets):
        if not same_target(target, targets[0]):
            raise InputError(
                f"fits[{i}] predicts {describe(target)} and fits[0] {describe(targets[0])}. Stack "
                "fits of one target, with the same classes or columns in the same order."
            )
    return parts


def _mix(preds: Sequence[Prediction], weights: Sequence[float]) -> Prediction:
    """Σ weight × prediction. Each draw keeps its own share of its prediction's weight."""
    kept = [(pred, weight) for pred, weight in zip(preds, weights, strict=True) if weight > 0]
    shares = torch.cat([weight * pred.chunks.weights for pred, weight in kept])
    sizes, first = [pred.n_draws for pred, _ in kept], preds[0]

    def source(rows: slice) -> Component:
        return JoinedDraws([pred.chunks.source(rows) for pred, _ in kept], sizes, first.target)

    coupled = any(pred.coupled for pred, _ in kept)
    at_once = min(rows_per_chunk(len(shares)), *(pred.chunks.size for pred, _ in kept))
    mixed = Prediction(
        source, first.index, first.target, len(shares), shares.log(), coupled, at_once
    )
    mixed.screen, mixed.censoring = first.screen, first.censoring
    firsts = np.cumsum([0, *sizes])  # No prediction has more models than draws.
    mixed.models = torch.cat([pred.models + firsts[i] for i, (pred, _) in enumerate(kept)])
    if any(pred.joint_sampler for pred, _ in kept):
        mixed.joint_sampler = partial(_each_samples_its_own, [pred for pred, _ in kept])
    return mixed


def _each_samples_its_own(preds: Sequence[Prediction], draws: Tensor) -> Tensor:
    """``(sample, row)``, under draws that are numbered through all the predictions."""
    start, places, values = 0, [], []
    for pred in preds:
        own = ((draws >= start) & (draws < start + pred.n_draws)).nonzero()[:, 0]
        if len(own):
            places.append(own)
            values.append(pred.sample_under(draws[own] - start).double())
        start += pred.n_draws
    return torch.cat(values)[torch.cat(places).argsort()]


def _weights(parts: Sequence[Fit | Stack], weights: Any) -> np.ndarray:
    if isinstance(weights, str) and weights in ("equal", "loo"):
        equal = np.full(len(parts), 1 / len(parts))
        if weights == "equal":
            return equal
        log_density, repeats = _left_out(parts), next(iter(leaves(parts))).bound.batch.weights
        return best_weights(log_density, None if repeats is None else repeats.numpy())
    try:
        given = np.asarray(weights, float)
    except (TypeError, ValueError):
        given = np.zeros(0)
    if given.shape != (len(parts),) or not ((given >= 0).all() and 0 < given.sum() < np.inf):
        raise InputError(
            f"weights={weights!r}: give 'equal', 'holdout', 'loo', or {len(parts)} numbers that "
            "are not negative and not all zero."
        )
    return given / given.sum()


def best_weights(log_density: np.ndarray, repeats: np.ndarray | None = None) -> np.ndarray:
    """argmax Σ_row log Σ_fit w p over the simplex, from ``(fit, row)``, by EM."""
    usable = np.isfinite(log_density.max(0))
    if not usable.any():
        raise InputError("No fit gives any of these rows a density. Check that y is their target.")
    density = special.softmax(log_density[:, usable], 0)
    weights = np.full(len(density), 1 / len(density))
    repeats = None if repeats is None else repeats[-len(usable) :][usable]
    for _ in range(20_000):
        slope = np.average(density / (weights @ density), 1, repeats)
        weights = weights * slope
        if slope.max() < 1 + 1e-7:  # That bounds what is left to gain, in nats a row.
            break
    return weights / weights.sum()


def _left_out(parts: Sequence[Fit | Stack]) -> np.ndarray:
    """``(fit, row)``: the log density of each training row, had it been left out."""
    from pyrouq.fitting.loo import comparable, leave_one_out

    if not _same_rows(parts):
        raise InputError(
            "weights='loo' needs fits of the same rows in the same order. Give x and y."
        )
    loos = []
    for i, part in enumerate(parts):
        for leaf in leaves([part]):
            loos.append(leave_one_out(leaf))
            loos[-1].doubt(f"fits[{i}]")
    each = iter(comparable(loos))

    def joined(part: Fit | Stack, i: int) -> np.ndarray:
        if isinstance(part, Fit):
            return next(each)
        if part.weights is None:
            raise InputError(f"fits[{i}] has a meta-model, and so no LOO density. Give x and y.")
        return special.logsumexp([joined(own, i) for own in part.fits], 0, part.weights[:, None])

    return np.stack([joined(part, i) for i, part in enumerate(parts)])


def _meta_fit(meta: Any, preds: Sequence[Prediction], y: Any, method: Any, seed: int | None) -> Fit:
    if classes := preds[0].classes:
        seen = preds[0].target.read(y).unique().tolist()
        if lacking := [label for code, label in enumerate(classes) if code not in seen]:
            raise InputError(
                f"y has no row of the class {lacking[0]!r}, so a meta-model could never predict "
                "it. Hold out rows of every class, or leave out meta=."
            )
    y = y.reset_index(drop=True) if hasattr(y, "reset_index") else y
    return fit(meta, _features(preds), y, method=method, seed=seed)


def _features(preds: Sequence[Prediction]) -> np.ndarray:
    if preds[0].classes is not None:
        return np.log(np.column_stack([pred.probs.values for pred in preds]).clip(1e-6))
    return np.column_stack([v for p in preds for v in (p.mean.values, np.log(p.sd.values))])


def leaves(parts: Sequence[Fit | Stack]) -> list[Fit]:
    return [leaf for p in parts for leaf in ([p] if isinstance(p, Fit) else leaves(p.fits))]


def _same_rows(parts: Sequence[Fit | Stack]) -> bool:
    """Whether all were trained on the same targets, in the same order."""
    first, *others = (leaf.bound.observed for leaf in leaves(parts))
    return all(y is first or same_targets(first, y) for y in others)


def vote(pred: Prediction) -> Prediction:
    """Each draw or member votes for its most probable class, with its weight.

    The result's `label` is the winner and its `probs` are the shares of the vote. Those measure
    agreement, and are no calibrated probabilities, so it has no `log_prob`.

    Examples
    --------
    >>> pred = Prediction.from_probs([[[0.6, 0.4]], [[0.6, 0.4]], [[0.0, 1.0]]], ["cat", "dog"])
    >>> pred.label.item(), vote(pred).label.item()
    ('dog', 'cat')
    """
    if check_prediction(pred).classes is None:
        raise UnsupportedError("A vote needs classes, and this prediction is of numbers: use mean.")
    return derived(pred, lambda mixture: _Votes(mixture.component.probs()), pooled=False)


class _Votes(Component):
    reason = "it holds votes, and no probabilities. Use the prediction that was voted on"

    def __init__(self, probs: Tensor) -> None:
        self.votes = torch.nn.functional.one_hot(probs.argmax(-1), probs.shape[-1]).double()

    def probs(self) -> Tensor:
        return self.votes
