"""Probabilities beside densities. Their logs compare only once a density is summed over a cell.

A whole number's cell is what rounds to it. The cell of a bound with a probability, as 0 has for
rainfall, is all that lies past it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from pyrouq.core.cached import cached_property
from pyrouq.prediction.integrals import family_of
from pyrouq.prediction.mixture import Mixture
from pyrouq.prediction.prediction import Prediction
from pyrouq.protocols.component import (
    Component,
    Composite,
    attempt,
    cdf_below,
    censored_log_prob,
)

_LEAST_MASS = 1e-9  # A smaller difference of two cdfs has too few digits.
_REACH = 8


class Rounded(Composite):
    """A measurement, rounded to the nearest whole number."""

    def __init__(self, inner: Component) -> None:
        self.inner = inner
        self.copy_attributes(inner)
        self.discrete = True

    def forward(self, method: str, *y: Tensor) -> Tensor:
        return getattr(self.inner, method)(*y)

    def cdf(self, y: Tensor) -> Tensor:
        return self.inner.cdf(y.floor() + 0.5)

    def log_prob(self, y: Tensor) -> Tensor:
        density, mass = self.inner.log_prob(y), self.cdf(y) - self.cdf(y - 1)
        mass, whole = mass.clamp_min(0), y == y.round()
        if mass.ndim > density.ndim:
            if getattr(family_of(self.inner), "event_shape", ()):
                self._missing("joint probability of rounded targets that depend on one another")
            found, least, whole = mass.log().sum(-1), mass.amin(-1), whole.all(-1)
        else:
            found, least = mass.log(), mass
        return found.where(least > _LEAST_MASS, density.maximum(found)).where(whole, -torch.inf)

    def sample(self) -> Tensor:
        return self.inner.sample().round()

    @cached_property
    def _moments(self) -> tuple[Tensor, Tensor]:
        """Sheppard's correction, or a sum where a draw is narrower than a cell."""
        mean, variance = self.inner.mean(), self.inner.total_var()
        if (wide := variance >= 1).all():
            return mean, variance + 1 / 12
        first, second, centre = torch.zeros_like(mean), torch.zeros_like(mean), mean.round()
        for step in range(_REACH):
            above, below = 1 - self._at(centre + step), self._at(centre - step - 1)
            first, second = first + above - below, second + (2 * step + 1) * (above + below)
        return mean.where(wide, centre + first), (variance + 1 / 12).where(wide, second - first**2)

    def _at(self, y: Tensor) -> Tensor:
        """The cdf at a value for each draw, by way of the few that each row has."""
        found, left = torch.zeros_like(y), self.inner.total_var().expand_as(y) < 1
        while left.any():
            least = y.where(left, torch.inf).amin(0).nan_to_num(posinf=0.0)
            found, left = found.where(y != least, self.cdf(least)), left & (y > least)
        return found

    def mean(self) -> Tensor:
        return self._moments[0] if attempt(self.inner.total_var) is not None else self.inner.mean()

    def total_var(self) -> Tensor:
        return self._moments[1]

    def epistemic_var(self) -> Tensor:
        return self.inner.epistemic_var().minimum(self.total_var())

    def aleatoric_var(self) -> Tensor:
        return self.total_var() - self.epistemic_var()

    def experimental_var(self) -> Tensor:
        return self.inner.experimental_var().minimum(self.aleatoric_var())

    def bounds(self, like: Tensor) -> Tensor:
        return self.inner.bounds(like).round()


def as_counts(component: Component) -> Component:
    return component if component.discrete else Rounded(component)


def bound_at(component: Component, y: Tensor) -> Tensor:
    """``(row,)``: −1 where y is 0 and that has a probability, 1 where it is such a 1, or else 0."""
    side = (y == 1).double() - (y == 0).double()
    if y.ndim > 1 or component.discrete or not side.any():
        return torch.zeros(len(y), dtype=torch.float64)
    mass = attempt(lambda: component.cdf(y) - cdf_below(component, y))
    return 0 * side if mass is None else side * (mass > _LEAST_MASS).any(0)


def cells_beside(sides: Sequence[Tensor]) -> list[Tensor]:
    """From each one's `bound_at`, the codes that censor it where only another has a probability."""
    shared = torch.stack(list(sides)).sum(0).sign()
    return [shared.where(own == 0, 0.0) for own in sides]


def log_probs_alike(parts: Sequence[Component], y: Tensor) -> list[Tensor]:
    """Each one's ``(draw, row)``, all of them probabilities at a bound where any is."""
    codes = cells_beside([bound_at(part, y) for part in parts])
    return [censored_log_prob(part, y, own) for part, own in zip(parts, codes, strict=True)]


def gives_probabilities(pred: Prediction) -> bool:
    return bool(pred.classes) or pred.chunks.first.component.discrete


def comparable_log_probs(
    preds: Sequence[Prediction], y: Tensor, log_weights: Sequence[Tensor] | None = None
) -> list[Tensor | None]:
    """``(row,)`` for each prediction that must be summed over cells to compare with the others.

    None where its own log score serves. `log_weights` ``(row, draw)`` replace the draws' own.
    """
    counts = list(map(gives_probabilities, preds))
    zero = torch.zeros(len(y), dtype=torch.float64)
    cells = [zero] * len(preds)
    if not any(counts) and y.ndim == 1 and ((y == 0) | (y == 1)).any():
        cells = cells_beside(
            [p.chunks.map(lambda m, y: bound_at(m.component, y), y) for p in preds]
        )

    def chunk(m: Mixture, y: Tensor, codes: Tensor, log_weights: Tensor) -> Tensor:
        component = as_counts(m.component) if any(counts) else m.component
        return (censored_log_prob(component, y.double(), codes) + log_weights.T).logsumexp(0)

    found: list[Tensor | None] = []
    for i, (pred, codes) in enumerate(zip(preds, cells, strict=True)):
        if counts[i] or not (any(counts) or codes.any()):
            found.append(None)
            continue
        own = pred.censored_rows(y.double())
        codes = codes if own is None else codes.where(own == 0, own)
        weights = log_weights[i] if log_weights else pred.chunks.weights.log().expand(len(y), -1)
        found.append(pred.chunks.map(chunk, y, codes, weights))
    return found
