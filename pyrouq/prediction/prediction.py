"""Prediction: what every model and method returns, and what every check takes."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from html import escape
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from pyrouq.core.executors import check_executor
from pyrouq.core.isolation import cached_property, isolated, resolve_seed
from pyrouq.core.progress import Progress
from pyrouq.core.settings import check_count, check_probability
from pyrouq.data.batch import Batch
from pyrouq.data.familiar import describe_unusual
from pyrouq.data.rows import with_per_row
from pyrouq.data.target import Target
from pyrouq.errors import InputError, UnsupportedError, warn
from pyrouq.prediction import arrays, decision, integrals
from pyrouq.prediction.chunks import Chunks, rows_per_chunk
from pyrouq.prediction.decomposition import (
    class_entropy,
    entropy_split,
    four_parts,
    label_prob_var,
    variance_split,
)
from pyrouq.prediction.labels import RowLabels
from pyrouq.prediction.mixture import Mixture, choose_draws
from pyrouq.protocols import ROW, Component
from pyrouq.protocols.component import attempt

_SHOWN, _MOST_SCREENED = 5, 10_000


class Prediction:
    """The posterior predictive distribution of each row: a weighted mixture over draws.

    Get one from ``fit.predict(x)``, or from another library's output with `from_gaussians` or
    `from_probs`. Nothing is computed until it is asked for, and then in chunks of rows. Results
    are xarray objects with a ``row`` dim, and an ``output`` dim where there are several targets.

    Examples
    --------
    >>> pred = Prediction.from_gaussians([[0.0], [2.0]], sd=0.5)
    >>> pred.decompose().to_dataframe()  # doctest: +NORMALIZE_WHITESPACE
         aleatoric_var  epistemic_var  total_var
    row
    0             0.25            1.0       1.25
    """

    def __init__(
        self,
        source: Callable[[slice], Component],
        index: pd.Index,
        target: Target,
        n_draws: int,
        log_weights: Tensor | None = None,
        coupled: bool = False,
        rows_at_once: int | None = None,
        sampled: Callable[[slice], Component] | None = None,
        executor: Any = None,
    ) -> None:
        if not len(index):
            raise InputError("There are no rows to predict: give at least one.")
        logits = torch.zeros(n_draws) if log_weights is None else torch.as_tensor(log_weights)
        weights = logits.detach().double().softmax(-1)
        if weights.shape != (n_draws,) or weights.isnan().any():
            raise InputError(f"Give one weight for each of the {n_draws} draws, not all zero.")
        self.index, self.target, self.n_draws, self.coupled = index, target, n_draws, coupled
        size = len(index) if coupled else rows_at_once or rows_per_chunk(n_draws)
        self.rows = RowLabels(index, target)
        self.chunks = Chunks(source, len(index), weights, size, check_executor(executor))
        # Rows may share noise that is right for each alone, and would tie their samples together.
        self._sampled = sampled
        # A fit sets these. One says why each row is unusual, if it is. The other gives
        # ``(sample, row)`` values under chosen draws, where one draw leaves the rows dependent.
        self.screen: Callable[[], np.ndarray | None] = _unscreened
        self.caveat: str | None = None  # What the fit's diagnosis found wrong with the split.
        self.joint_sampler: Callable[[Tensor], Tensor] | None = None
        self.models = torch.zeros(n_draws, dtype=torch.long)  # Which of a stack's each draw is of.
        # The sites behind each draw, where there is no fit to hold them.
        self.sites: Callable[[], xr.Dataset] | None = None
        # From the rows' y to which of them are censored, or None if none is known to be.
        self.censoring: Callable[[Tensor], Tensor | None] = partial(_constant, None)

    @classmethod
    def from_gaussians(
        cls, mean: Any, sd: Any, *, weights: Any = None, index: Any = None
    ) -> "Prediction":
        """A mixture of Gaussians, such as an ensemble's.

        Parameters
        ----------
        mean
            ``(draw, row)`` or ``(draw, row, output)``; ``(row,)`` is a single draw.
        sd
            The noise sd under each draw. It broadcasts to `mean`.
        weights
            One for each draw; equal by default.
        index
            Labels for the rows.
        """
        return cls(*arrays.gaussians(mean, sd, index), arrays.log_of_weights(weights))

    @classmethod
    def from_probs(
        cls, p: Any, classes: Sequence[Any] | None = None, *, weights: Any = None, index: Any = None
    ) -> "Prediction":
        """A mixture of class probabilities.

        `p` is ``(draw, row, class)``; ``(row, class)`` is a single draw, and ``(row,)`` the
        probability of the second of two classes. `classes` are the labels, by default 0, 1, ...
        """
        return cls(*arrays.probabilities(p, classes, index), arrays.log_of_weights(weights))

    def __len__(self) -> int:
        return len(self.index)

    @property
    def classes(self) -> tuple[Any, ...] | None:
        """The labels, in the order of `probs`; None for a numeric target."""
        return self.target.classes

    @property
    def mean(self) -> xr.DataArray:
        """The predictive mean."""
        return self._moment("mean")

    @property
    def sd(self) -> xr.DataArray:
        """The predictive sd, with both kinds of uncertainty in it."""
        return self._moment("sd")

    def quantile(self, q: float | Sequence[float]) -> xr.DataArray:
        """Quantiles of the mixture. Several give a leading ``quantile`` dim."""
        self._needs_numbers("quantiles")
        levels = [check_probability(v, "q") for v in np.ravel(q).tolist() or [q]]
        values = self.chunks.map(lambda m: torch.stack([m.quantile(v) for v in levels], -1))
        if np.ndim(q) == 0:
            return self.rows.labelled(values[..., 0], "quantile")
        dims = ("quantile", ROW, "output")[: values.ndim]
        return self.rows.labelled(values.movedim(-1, 0), "y", *dims).assign_coords(quantile=levels)

    def interval(
        self, level: float = 0.9, of: Literal["y", "mean"] = "y"
    ) -> tuple[xr.DataArray, xr.DataArray]:
        """The central interval ``(lower, upper)`` for a new observation, or for its mean.

        For classes, ``of="mean"`` is the credible interval of each probability, ``(row, class)``.
        """
        tail = (1 - check_probability(level)) / 2
        if of not in ("y", "mean"):
            raise InputError(f"of={of!r}: give 'y' (a new observation) or 'mean' (no noise).")
        if self.classes is not None:
            return self._interval_of_probs(tail, of)
        end = Mixture.quantile if of == "y" else Mixture.quantile_of_mean
        ends = self.chunks.collect(lambda m: {"lower": end(m, tail), "upper": end(m, 1 - tail)})
        lower, upper = self._dataset(ends).values()
        return lower, upper

    def _interval_of_probs(self, tail: float, of: str) -> tuple[xr.DataArray, xr.DataArray]:
        if of == "y":
            raise UnsupportedError(
                "This prediction is of classes, and has no interval for y: use probs or label, or "
                "interval(of='mean') for each probability's."
            )
        ends = self.chunks.map(lambda m: m.quantiles_of_probs([tail, 1 - tail]))
        return (
            self.rows.labelled(ends[..., 0], "lower", ROW, "class"),
            self.rows.labelled(ends[..., 1], "upper", ROW, "class"),
        )

    def cdf(self, y: Any) -> xr.DataArray:
        """P(Y ≤ y). `y` has one value for each row, or is one threshold for all."""
        self._needs_numbers("cdf")
        return self.rows.labelled(self.chunks.map(Mixture.cdf, self._values(y)), "cdf")

    def log_prob(self, y: Any, censored: Any = None) -> xr.DataArray:
        """The log predictive density or probability of each row, joint over its outputs.

        It is −inf for an impossible value. For a `censored` row it is that of the tail.
        """
        values = self._values(y)
        codes = self.with_censoring(censored).censored_rows(values)
        found = self.chunks.map(Mixture.log_prob, values, *(() if codes is None else (codes,)))
        return self.rows.labelled(found, "log_prob")

    def with_censoring(self, censored: Any) -> "Prediction":
        """The same prediction, for scores and checks to treat these rows' y as censored.

        `censored` is 0 for an exact row, 1 (or True) where the truth is above y, and −1 where it is
        below. ``fit.predict(x, censored=...)`` does the same.
        """
        if censored is None:
            return self
        if self.classes is not None or len(self.target.names) > 1:
            raise UnsupportedError("censored= needs y to be one column of numbers. Drop it.")
        given = self.rows.aligned(censored, "censored") if np.ndim(censored) else censored
        rows = with_per_row(Batch(torch.empty(len(self))), torch.float64, censored=given)
        result = copy(self)
        result.censoring = partial(_constant, rows.censored)
        return result

    def censored_rows(self, y: Tensor) -> Tensor | None:
        """The code of each row, or None where all are exact."""
        codes = self.censoring(y)
        return codes if codes is not None and codes.any() else None

    def entropy(self) -> xr.DataArray:
        """The mixture's entropy in nats: differential, for a continuous target."""
        compute = integrals.entropy if self.classes is None else class_entropy
        return self.rows.labelled(self.chunks.map(compute), "entropy")

    def sample(self, n: int = 1, seed: int | None = None) -> xr.DataArray:
        """``(sample, row)`` values of y.

        The rows of one sample share a posterior draw and, in a GP, one whole function.
        """
        n = check_count(n, "n")
        with isolated(resolve_seed(seed)):
            values = self.sample_under(choose_draws(self.chunks.weights, n))
        result = values if self.classes is None else self.rows.labels(values.long())
        return self.rows.labelled(result, "y", *("sample", ROW, "output")[: values.ndim])

    def sample_under(self, draws: Tensor) -> Tensor:
        """``(sample, row)``, unlabelled: a sample under each of these draws, which may repeat."""
        if self.joint_sampler is not None:
            return self.joint_sampler(draws)
        chunks = replace(self.chunks, source=self._sampled) if self._sampled else self.chunks
        return chunks.map(lambda m: m.sample(draws).movedim(0, 1)).movedim(1, 0)

    @property
    def unusual(self) -> xr.DataArray:
        """1 for a row that is unlike the training rows, else 0. The coordinate ``why`` says how.

        About 1% of rows like the training rows are flagged too.
        """
        if self._reasons is None:
            raise UnsupportedError("This prediction has no training inputs to compare rows with.")
        flags = self.rows.labelled((self._reasons != "").astype(int), "unusual")
        return flags.assign_coords(why=(ROW, self._reasons))

    @property
    def notice(self) -> str | None:
        """How many rows are unusual, and in which columns. None if no row is."""
        return None if self._reasons is None else describe_unusual(self._reasons, self.index)

    @cached_property
    def _reasons(self) -> np.ndarray | None:
        return self.screen()

    @property
    def draws(self) -> xr.Dataset:
        """Each draw's parameters, ``(draw, row)``, with its ``weight``. All of it is in memory."""
        found = self.chunks.collect(
            lambda m: {
                name: value.expand(self.n_draws, *value.shape[1:]).movedim(0, 1)
                for name, value in m.component.parameters().items()
            }
        )
        axes = self.chunks.first.component.own_axes
        variables = {k: self.rows.parameter(v, k, axes.get(k, {})) for k, v in found.items()}
        weight = ("draw", self.chunks.weights.numpy().copy())
        draws = xr.Dataset(variables).assign_coords(draw=range(self.n_draws), weight=weight)
        if self.sites is None:
            return draws
        sites = self.sites()
        sites = sites.rename({name: f"{name}_" for name in sites.data_vars if name in draws})
        return draws.merge(sites.drop_vars(set(sites.coords) & set(draws.coords)))

    @property
    def probs(self) -> xr.DataArray:
        """``(row, class)`` probabilities, averaged over draws."""
        return self.rows.labelled(self._class_summary["probs"], "probs", ROW, "class")

    @property
    def label(self) -> xr.DataArray:
        """The most probable class, in the user's own labels."""
        return self.rows.labelled(
            self.rows.labels(self._class_summary["probs"].argmax(-1)), "label"
        )

    @property
    def label_prob_var(self) -> xr.DataArray:
        """The posterior variance of the probability of each row's `label`."""
        _ = self._class_summary  # Refuses numbers.
        return self.rows.labelled(self.chunks.map(label_prob_var), "label_prob_var")

    def decide(self, loss: Any, actions: Sequence[Any] | None = None) -> xr.Dataset:
        """Each row's ``decision`` with the least ``expected_loss`` under the predictive.

        Parameters
        ----------
        loss
            A function ``loss(y, action)``, which for numbers gets an array of y. For classes, it
            may be a cost matrix with a line for each true class and a column for each action; a
            DataFrame is read by its labels.
        actions
            What can be decided. By default, any number, or one of the classes.

        Examples
        --------
        >>> pred = Prediction.from_probs([[0.8, 0.2], [0.99, 0.01]], ["well", "ill"])
        >>> pred.decide([[0, 1], [10, 0]], ["wait", "treat"]).decision.values.tolist()
        ['treat', 'wait']
        >>> stock = Prediction.from_gaussians([100.0], sd=10.0)
        >>> stock.decide(lambda y, a: np.maximum(9 * (y - a), a - y)).decision.values.round()
        array([113.])
        """
        if actions is not None and (np.ndim(actions) != 1 or not len(actions := list(actions))):
            raise InputError(f"actions={actions!r}: give a list of at least one.")
        if self.classes is not None:
            costs = decision.cost_table(loss, self.classes, actions)
            least, at = (self._class_summary["probs"] @ torch.tensor(costs.to_numpy())).min(-1)
            chosen: Any = costs.columns.to_numpy()[at.numpy()]
            return self._dataset({"decision": chosen, "expected_loss": least})
        if not callable(loss):
            raise InputError("This prediction is of numbers: give a function loss(y, action).")
        if len(self.target.names) > 1:
            raise UnsupportedError("decide needs one target. Average the loss over sample().")
        found: dict[str, Any] = self.chunks.collect(
            partial(decision.best_for_numbers, loss, actions)
        )
        if far := int((found.pop("far") > 0.01).sum()):
            warn(
                f"In {far:,} rows the expected loss rests on the farthest tails of y, so it may be "
                "infinite, and the decision arbitrary. Use a loss that grows more slowly."
            )
        if actions is not None:
            found["decision"] = pd.Index(actions).to_numpy()[found["decision"].long().numpy()]
        return self._dataset(found)

    def decompose(self, parts: Literal[2, 4] = 2) -> xr.Dataset:
        """Split each row's uncertainty into noise (aleatoric) and ignorance (epistemic).

        Numbers get ``aleatoric_var + epistemic_var = total_var``, and classes
        ``aleatoric_entropy + epistemic_entropy = total_entropy`` in nats (Depeweg et al. 2018).
        Where the split is only a heuristic, or the diagnosis found the approximation wrong,
        ``attrs["caveat"]`` says so.

        With ``parts=4``, the noise is ``experimental`` (from `y_sd` and `x_sd`) or ``inherent``,
        and the ignorance is between a stack's models (``model``) or within each
        (``approximation``). A part that the prediction cannot see is 0, with a caveat.
        """
        if parts not in (2, 4):
            raise InputError(f"parts={parts!r}: give 2 or 4.")
        result, unseen = self._four_parts() if parts == 4 else (self._two_parts(), [])
        caveats = [self.chunks.first.component.caveat, self.caveat, *unseen]
        caveat = " ".join(filter(None, caveats))
        return result.assign_attrs(caveat=caveat) if caveat else result

    def _four_parts(self) -> tuple[xr.Dataset, list[str]]:
        """And how to get those that it cannot see."""
        split = partial(four_parts, models=self.models, of_classes=self.classes is not None)
        found = self.chunks.collect(split)
        given = "x_sd=" if self.classes else "y_sd= or x_sd="
        cures = (
            f"known measurement noise counts as inherent until {given} is given to predict, for a "
            "BNN or a GP with no later recalibration",
            "it takes several models to see it, joined by the weights of uq.stack",
            "it takes a posterior or an ensemble to see it, and not a single point",
        )
        _, *names, total = found
        pairs, rounding = zip(names, cures, strict=True), 1e-12 * found[total]
        unseen = [f"{n} is 0: {cure}." for n, cure in pairs if (found[n] <= rounding).all()]
        return self._dataset(found), unseen

    def _two_parts(self) -> xr.Dataset:
        if self.classes is None:
            known, compute, kind = self._moments, variance_split, "var"
        else:
            known, compute, kind = self._class_summary, entropy_split, "entropy"
        parts = {name: v for name, v in known.items() if name.endswith(kind)}
        return self._dataset(parts or self.chunks.collect(compute))

    def to_dataframe(self, level: float = 0.9) -> pd.DataFrame:
        """One line for each row: mean, sd, interval and split, or label, probabilities and split.

        Last come the ``median`` of a number, and `unusual`, whose `notice` a terminal or a notebook
        shows. Columns that the head cannot give are left out. With several targets, each column's
        name starts with its target's.
        """
        table = self._table(check_probability(level))
        if self._reasons is not None:
            table["unusual"] = (self._reasons != "").astype(int)
        if self.notice:
            Progress(True).say(self.notice)
        return table

    def _table(self, level: float) -> pd.DataFrame:
        if self.classes is not None:
            return self.rows.frame(self._class_summary)
        summary = self.chunks.collect(lambda m: _numeric_summary(m, level))
        medians = {"median": summary.pop("median")} if "median" in summary else {}
        return self.rows.frame(summary).assign(**_columns(self.rows.frame(medians)))

    def __repr__(self) -> str:
        title, table = self._preview()
        text = table.to_string(float_format="{:.4g}".format)
        return "\n".join(filter(None, [title, text, self._shown_notice]))

    def _repr_html_(self) -> str:
        title, table = self._preview()
        html = table.to_html(float_format="{:.4g}".format, border=0)
        notice = f"<p>{escape(self._shown_notice)}</p>" if self._shown_notice else ""
        return f"<div><p><strong>{escape(title)}</strong></p>{html}{notice}</div>"

    @property
    def _shown_notice(self) -> str | None:
        """It takes a look at every row, which is too slow for the display of very many."""
        return self.notice if len(self) <= _MOST_SCREENED else None

    def _preview(self) -> tuple[str, pd.DataFrame]:
        """A title and the first rows, without computing the others."""
        title = f"Prediction of {', '.join(self.target.names)}: {len(self):,} rows"
        title += f", {self.n_draws:,} draws" if self.n_draws > 1 else ""
        title += "" if self.classes else ", 90% intervals"
        title += f" (first {_SHOWN} shown)" if len(self) > _SHOWN else ""
        shown = self
        if not self.coupled and len(self) > _SHOWN:
            source, log_weights = self.chunks.source, self.chunks.weights.log()
            shown = type(self)(source, self.index[:_SHOWN], self.target, self.n_draws, log_weights)
        return title, shown._table(0.9).head(_SHOWN)

    @cached_property
    def _moments(self) -> dict[str, Tensor]:
        return self.chunks.collect(_numeric_summary)

    @cached_property
    def _class_summary(self) -> dict[str, Tensor]:
        if self.classes is None:
            raise UnsupportedError(
                "This prediction is of numbers, and has no classes: use mean, sd or interval()."
            )
        return self.chunks.collect(
            lambda m: {"probs": m.probs, **(attempt(lambda: entropy_split(m)) or {})}
        )

    def _moment(self, name: str) -> xr.DataArray:
        self._needs_numbers(name)
        value = self._moments.get(name)
        # Asking again for one that is missing raises with the component's reason.
        value = self.chunks.map(lambda m: getattr(m, name)) if value is None else value
        return self.rows.labelled(value, name)

    def _needs_numbers(self, what: str) -> None:
        if self.classes is not None:
            raise UnsupportedError(
                f"This prediction is of classes, and has no {what}: use probs or label."
            )

    def _values(self, y: Any) -> Tensor:
        if y is not None and not isinstance(y, xr.Dataset) and np.ndim(y) == 0:
            y = np.full((len(self), len(self.target.names)), np.asarray(y).item())
        return self.rows.read(y, votes=True)

    def _dataset(self, values: dict[str, Tensor]) -> xr.Dataset:
        return xr.Dataset({name: self.rows.labelled(v, name) for name, v in values.items()})


def _constant(codes: Tensor | None, y: Tensor) -> Tensor | None:
    return codes


def exact_values(pred: Prediction, y: Any, what: str) -> Tensor:
    """The rows' targets, for something that cannot allow for censored ones."""
    values = check_prediction(pred).rows.read(y)
    if pred.censored_rows(values) is not None:
        raise UnsupportedError(
            f"{what} needs exact values of y, and some of these are censored. uq.score and "
            "uq.checks.pit allow for that."
        )
    return values


def check_prediction(pred: Any, name: str = "pred") -> Prediction:
    if not isinstance(pred, Prediction):
        raise InputError(
            f"{name} is a {type(pred).__name__}, not a Prediction. Use fit.predict(x), or wrap "
            "arrays with Prediction.from_gaussians or Prediction.from_probs."
        )
    return pred


def _unscreened() -> None:
    return None


def _columns(table: pd.DataFrame) -> dict[str, np.ndarray]:
    return {str(name): column.to_numpy() for name, column in table.items()}


def _numeric_summary(mixture: Mixture, level: float | None = None) -> dict[str, Tensor | None]:
    """Whatever the component can give of the mean, sd, interval of this `level`, and split."""
    found = {"mean": attempt(lambda: mixture.mean), "sd": attempt(lambda: mixture.sd)}
    if level is not None:
        found["lower"] = attempt(lambda: mixture.quantile((1 - level) / 2))
        found["upper"] = attempt(lambda: mixture.quantile((1 + level) / 2))
        found["median"] = attempt(lambda: mixture.quantile(0.5))
    return {**found, **(attempt(lambda: variance_split(mixture)) or {})}
