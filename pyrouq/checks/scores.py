"""Scores of a prediction against held-out targets, with standard errors."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyrouq.core.settings import check_count, check_probability
from pyrouq.data.frames import row_at
from pyrouq.errors import InputError, UnsupportedError, warn
from pyrouq.prediction import Prediction, integrals
from pyrouq.prediction.decomposition import class_entropy
from pyrouq.prediction.mixture import Mixture
from pyrouq.prediction.prediction import check_prediction
from pyrouq.protocols.component import attempt, cdf_below

Binning = Literal["width", "mass"]
# Scores that are the root of the mean of their rows' terms.
_ROOTS = ("rmse", "sharpness")


class Scores(dict[str, float]):
    """A dict of scores. `se` has the standard error of each, from the spread over rows."""

    se: dict[str, float]

    @classmethod
    def of(cls, terms: Mapping[str, np.ndarray]) -> "Scores":
        """From each score's term for each row."""
        scores = cls()
        scores.se = {}
        for name, values in terms.items():
            scores[name], scores.se[name] = summarise(name, values)
        return scores

    def to_dataframe(self) -> pd.DataFrame:
        return pd.DataFrame({"value": dict(self), "se": self.se})

    def __repr__(self) -> str:
        return self.to_dataframe().to_string(float_format="{:.4g}".format)

    def _repr_html_(self) -> str:
        return self.to_dataframe().to_html(float_format="{:.4g}".format, border=0)


def score(
    pred: Prediction,
    y: Any,
    *,
    level: float = 0.9,
    bins: int = 15,
    metrics: Collection[str] | None = None,
    censored: Any = None,
) -> Scores:
    """Score a prediction on rows that the fit did not see.

    Numbers get ``nll``, ``rmse``, ``crps``, ``coverage_90``, ``width_90``, ``interval_score_90``,
    ``pinball_90`` and ``sharpness``. Classes get ``nll``, ``accuracy``, ``brier``, ``auroc``,
    ``ece``, ``ece_equal_mass``, ``ece_per_class``, ``entropy`` and ``probability_var``. Scores that
    the head cannot give are left out. Several targets are pooled, and also scored apart as
    ``rmse[name]``. The proper scores are those of Gneiting and Raftery (2007).

    Parameters
    ----------
    level
        Of the central interval. It names the keys: 0.95 gives ``coverage_95``.
    bins
        For the calibration errors.
    metrics
        The keys to compute, if not all. ``crps`` is by far the slowest. Numbers get ``entropy``,
        the differential entropy, only when it is named here.
    censored
        As for `uq.fit`; by default, what the prediction was made with. A censored row's ``nll`` is
        that of its tail, and it counts as covered by the share of that tail in the interval. Scores
        that need the exact y are then left out.

    Examples
    --------
    >>> scores = score(Prediction.from_gaussians([0.0, 1.0], sd=1.0), [0.0, 3.0])
    >>> round(scores["rmse"], 3), scores["coverage_90"], scores.se["coverage_90"]
    (1.414, 0.5, 0.5)
    """
    return Scores.of(
        row_terms(check_prediction(pred).with_censoring(censored), y, level, bins, metrics)
    )


def row_terms(
    pred: Prediction,
    y: Any,
    level: float = 0.9,
    bins: int = 15,
    metrics: Collection[str] | None = None,
) -> dict[str, np.ndarray]:
    """Each score's term for each row."""
    values = check_prediction(pred).rows.read(y, votes=True)
    level = check_probability(level)
    check_count(bins, "bins")
    rules = _CLASS_RULES if pred.classes else _numeric_rules(level)
    if (censored := pred.censored_rows(values)) is not None:
        rules, values = _censored_rules(level), torch.stack([values, censored.double()], -1)
    binned = _BINNED_RULES if pred.classes else {}
    if pred.classes:
        values = _shares(values, len(pred.classes))
    wanted = _wanted(metrics, [*rules, *binned])
    if not metrics and pred.classes is None:
        wanted.remove("entropy")

    def chunk(mixture: Mixture, y: Tensor) -> dict[str, Tensor | None]:
        def term(name: str) -> Tensor | None:
            # A score that was asked for by name raises where it is missing.
            return rules[name](mixture, y) if metrics else attempt(lambda: rules[name](mixture, y))

        return {name: term(name) for name in wanted if name in rules}

    found = {k: v.double().numpy() for k, v in pred.chunks.collect(chunk, values).items()}
    if pred.chunks.first.component.chosen and np.isinf(found.get("nll", 0)).any():
        at = int(np.isinf(found["nll"]).argmax())
        warn(
            f"y in {row_at(pred.index, at)} is impossible under the head that was chosen from the "
            "training rows, so nll is infinite. If that value is right, fit with a head that "
            "allows it, such as head=uq.heads.Heteroscedastic()."
        )
    for name in set(wanted) & set(binned):
        whole = partial(binned[name], pred.probs.to_numpy(), values.numpy(), bins)
        if (result := whole() if metrics else attempt(whole)) is not None:
            found[name] = result
    terms = {k: found[k].reshape(len(pred), -1).mean(1) for k in wanted if k in found}
    for name in (k for k in wanted if k in found and found[k].ndim > 1):
        terms |= {f"{name}[{t}]": found[name][:, i] for i, t in enumerate(pred.target.names)}
    return terms


def summarise(name: str, terms: np.ndarray) -> tuple[float, float]:
    """A score and its standard error."""
    mean = float(terms.mean())
    if name.startswith(_ROOTS):
        return mean**0.5, standard_error(terms) / (2 * mean**0.5) if mean else 0.0
    return mean, standard_error(terms)


def standard_error(terms: np.ndarray) -> float:
    if len(terms) < 2 or not np.isfinite(terms).all():
        return float("nan")
    return float(terms.std(ddof=1) / np.sqrt(len(terms)))


def _wanted(metrics: Collection[str] | None, known: list[str]) -> list[str]:
    wanted = [metrics] if isinstance(metrics, str) else list(metrics or known)
    if unknown := [name for name in wanted if name not in known]:
        raise InputError(f"metrics has {unknown[0]!r}; for this prediction choose from {known}.")
    return wanted


def _numeric_rules(level: float) -> Mapping[str, Callable[[Mixture, Tensor], Tensor]]:
    tail, percent = (1 - level) / 2, f"{100 * level:g}"

    def width(m: Mixture, y: Tensor) -> Tensor:
        return m.quantile(1 - tail) - m.quantile(tail)

    def miss(m: Mixture, y: Tensor) -> Tensor:
        return (y - y.clamp(m.quantile(tail), m.quantile(1 - tail))).abs()

    def pinball(m: Mixture, y: Tensor) -> Tensor:
        error = y - m.quantile(level)
        return torch.maximum(level * error, (level - 1) * error)

    return {
        "nll": lambda m, y: -m.log_prob(y),
        "rmse": lambda m, y: (m.mean - y) ** 2,
        "crps": integrals.crps,
        f"coverage_{percent}": lambda m, y: miss(m, y) == 0,
        f"width_{percent}": width,
        f"interval_score_{percent}": lambda m, y: width(m, y) + miss(m, y) / tail,
        f"pinball_{percent}": pinball,
        "sharpness": lambda m, y: m.sd**2,
        "entropy": lambda m, y: integrals.entropy(m),
    }


def _censored_rules(level: float) -> Mapping[str, Callable[[Mixture, Tensor], Tensor]]:
    """Each takes ``(row, 2)``: y, and its code."""
    exact, tail, percent = _numeric_rules(level), (1 - level) / 2, f"{100 * level:g}"

    def coverage(m: Mixture, rows: Tensor) -> Tensor:
        y, censored = rows.unbind(-1)
        start = m.cdf(y).where(censored > 0, 0.0)
        stop = m.average(cdf_below(m.component, y)).where(censored < 0, 1.0)
        least, most = (
            m.average(cdf_below(m.component, m.quantile(tail))),
            m.cdf(m.quantile(1 - tail)),
        )
        shared = (stop.minimum(most) - start.maximum(least)).clamp_min(0)
        inside = exact[f"coverage_{percent}"](m, y).double()
        return inside.where(censored == 0, shared / (stop - start).clamp_min(1e-300))

    return {
        "nll": lambda m, rows: -m.log_prob(*rows.unbind(-1)),
        f"coverage_{percent}": coverage,
        **{name: exact[name] for name in (f"width_{percent}", "sharpness", "entropy")},
    }


def _shares(y: Tensor, n_classes: int) -> Tensor:
    """``(row, class)``: one-hot for a label. Votes are scored as one vote drawn from each row."""
    votes = y if y.ndim > 1 else torch.nn.functional.one_hot(y, n_classes).double()
    if not votes.any(-1).all():
        raise InputError(
            f"y has no votes at position {int(votes.sum(-1).argmin())}: drop that row."
        )
    return votes / votes.sum(-1, keepdim=True)


def _class_nll(m: Mixture, y: Tensor) -> Tensor:
    nll = -y.xlogy(m.probs).sum(-1)
    # A probability that rounds to 0 may still have a finite log.
    return nll if nll.isfinite().all() else nll.where(y.amax(-1) < 1, -m.log_prob(y.argmax(-1)))


def _brier(m: Mixture, y: Tensor) -> Tensor:
    """Summed over classes, but for two classes the usual (p − y)², as in scikit-learn."""
    errors = ((m.probs - y) ** 2 + y * (1 - y)).sum(-1)
    return errors / 2 if y.shape[-1] == 2 else errors


def _probability_var(m: Mixture, y: Tensor) -> Tensor:
    m.component.aleatoric_entropy()  # Raises where the draws have been pooled.
    return m.average((m.component.probs() - m.probs) ** 2).mean(-1)


def _correct(p: Any, y: Any) -> Any:
    return y[np.arange(len(y)), p.argmax(1)]


def bin_of(p: np.ndarray, bins: int, binning: Binning) -> np.ndarray:
    """The bin of each probability. Equal probabilities always share one."""
    edges = np.linspace(0, 1, bins + 1)[1:-1]
    return np.searchsorted(edges if binning == "width" else np.quantile(p, edges), p)


def _ece_terms(p: np.ndarray, happened: np.ndarray, bins: int, binning: Binning) -> np.ndarray:
    """One term a row, whose mean is Σ_b (n_b / n) |frequency_b − probability_b|.

    That is the expected calibration error (Naeini et al. 2015), and the terms' spread gives its
    standard error by the delta method.
    """
    which = bin_of(p, bins, binning)
    return (happened - p) * np.sign(np.bincount(which, happened - p))[which]


def _auroc_terms(p: np.ndarray, y: np.ndarray) -> np.ndarray:
    """One term a row, whose mean is the area under the ROC curve, with ties counted as half.

    With more than two classes it is the mean over those that occur, each against the rest. The
    terms' spread gives the standard error of DeLong et al. (1988).
    """
    each = []
    for k in np.flatnonzero((y.sum(0) > 0) & ((1 - y).sum(0) > 0)):
        own, other = y[:, k] / y[:, k].sum(), (1 - y[:, k]) / (1 - y[:, k]).sum()
        _, rank = np.unique(p[:, k], return_inverse=True)
        owns, others = np.bincount(rank, own), np.bincount(rank, other)
        beats, beaten = (others.cumsum() - others / 2)[rank], (1 - owns.cumsum() + owns / 2)[rank]
        area = own @ beats
        each.append(area + len(y) * (own * (beats - area) + other * (beaten - area)))
    if not each:
        raise UnsupportedError("The AUROC needs rows of two classes, and y has one.")
    return np.mean(each, 0)


_CLASS_RULES: Mapping[str, Callable[[Mixture, Tensor], Tensor]] = {
    "nll": _class_nll,
    "accuracy": lambda m, y: _correct(m.probs, y),
    "brier": _brier,
    "entropy": lambda m, y: class_entropy(m),
    "probability_var": _probability_var,
}

_BINNED_RULES: Mapping[str, Callable[[np.ndarray, np.ndarray, int], np.ndarray]] = {
    "auroc": lambda p, y, bins: _auroc_terms(p, y),
    "ece": lambda p, y, bins: _ece_terms(p.max(1), _correct(p, y), bins, "width"),
    "ece_equal_mass": lambda p, y, bins: _ece_terms(p.max(1), _correct(p, y), bins, "mass"),
    "ece_per_class": lambda p, y, bins: np.mean(
        [_ece_terms(p[:, k], y[:, k], bins, "width") for k in range(p.shape[1])], 0
    ),
}
