"""How far to rely on a single row's prediction, from the prediction alone."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import xarray as xr
from scipy import special

from pyrouq.errors import InputError
from pyrouq.posthoc.learned import Learned
from pyrouq.prediction import Prediction
from pyrouq.prediction.arguments import check_choice
from pyrouq.prediction.prediction import check_prediction

Part = Literal["total", "aleatoric", "epistemic"]
PARTS = ("total", "aleatoric", "epistemic")


def internal_score(pred: Prediction) -> xr.DataArray:
    """The probability of the predicted class (Hendrycks and Gimpel 2017).

    It is free, and often overconfident: see `uq.checks.reliability` before taking it at its word.

    Examples
    --------
    >>> internal_score(Prediction.from_probs([[0.2, 0.8], [0.6, 0.4]])).values
    array([0.8, 0.6])
    """
    return check_prediction(pred).probs.max("class").rename("internal_score")


def uncertainty(pred: Prediction, part: str) -> xr.DataArray:
    """One part of each row's variance, or for classes of its entropy."""
    check_prediction(pred)
    if check_choice(part, "part", PARTS) == "total":
        return pred.entropy() if pred.classes else pred.sd**2
    return pred.decompose()[f"{part}_{'entropy' if pred.classes else 'var'}"]


def percentile(
    reference: Prediction,
    part: Part = "epistemic",
    family: Literal["empirical", "lognormal", "normal"] = "empirical",
) -> "Percentile":
    """Learn to state a row's uncertainty as a percentile of the training rows'.

    A high one marks a row that the model is unusually unsure of, even where the uncertainty's own
    scale means little, as with dropout (Del Corso et al. 2025, Remark 20).

    Parameters
    ----------
    reference
        The prediction for the training rows.
    family
        Rank among those rows, or a distribution fitted to them, which goes on past their maximum.

    Returns
    -------
    A callable from a `Prediction` to values from 0 to 100, with ``save(path)``.

    Examples
    --------
    >>> rank = percentile(Prediction.from_gaussians([0.0] * 4, [1, 2, 3, 4]), "total")
    >>> rank(Prediction.from_gaussians([0.0], 3.5)).values
    array([75.])
    """
    check_choice(family, "family", ("empirical", "lognormal", "normal"))
    values = np.sort(uncertainty(reference, part).to_numpy().reshape(len(reference), -1), 0)
    if np.isclose(values[0], values[-1], rtol=1e-9, atol=0).any():
        raise InputError(
            f"Every reference row has the same {part} uncertainty, so there is nothing to rank "
            "against. Choose another part, or a method with more than one draw."
        )
    return Percentile(reference.target, part, family, values)


@dataclass(frozen=True, eq=False)
class Percentile(Learned):
    part: str
    family: str
    reference: np.ndarray = field(repr=False)

    def __call__(self, pred: Prediction) -> xr.DataArray:
        found = uncertainty(self._check(pred), self.part)
        pairs = zip(found.to_numpy().reshape(len(pred), -1).T, self.reference.T, strict=True)
        shares = np.stack([self._cdf(values, known) for values, known in pairs], 1)
        return found.copy(data=100 * shares.reshape(found.shape)).rename("percentile")

    def _cdf(self, values: np.ndarray, known: np.ndarray) -> np.ndarray:
        if self.family == "empirical":
            ranks = known.searchsorted(values, "left") + known.searchsorted(values, "right")
            return ranks / (2 * len(known))
        if self.family == "lognormal":
            least = known[known > 0][0] / 2
            values, known = np.log(values.clip(least)), np.log(known.clip(least))
        return special.ndtr((values - known.mean()) / known.std())
