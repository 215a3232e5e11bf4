"""The probability integral transform: where each y fell in its own predictive distribution."""

import numpy as np
import torch
from torch import Tensor

from pyrouq.core.isolation import resolve_seed
from pyrouq.errors import UnsupportedError
from pyrouq.prediction.mixture import Mixture
from pyrouq.prediction.prediction import Prediction
from pyrouq.protocols import Component
from pyrouq.protocols.component import cdf_below


def pit_values(pred: Prediction, y: Tensor, seed: int | None = 0) -> np.ndarray:
    """Uniform on (0, 1) where the prediction is calibrated.

    A count gets a random place within its own step of the cdf (Czado et al. 2009), and a censored
    row a random place within its tail.
    """

    def chunk(mixture: Mixture, y: Tensor, jitter: Tensor, *censored: Tensor) -> Tensor:
        try:
            each = jittered_cdf(mixture.component, y, jitter, *censored)
            return mixture.average(each).clamp(0, 1)
        except UnsupportedError:
            n = len(mixture.samples) + 1
            below, up_to = (mixture.samples < y).sum(0), (mixture.samples <= y).sum(0) + 1
            return _between(below.double() / n, up_to.double() / n, jitter, *censored)

    censored = pred.censored_rows(y)
    given = (y, jitter_for(y, seed)) + (() if censored is None else (censored,))
    return pred.chunks.map(chunk, *given).numpy()


def jitter_for(y: Tensor, seed: int | None) -> Tensor:
    # A stream of its own, in case y was simulated from a generator with the same seed.
    return torch.from_numpy(np.random.default_rng([resolve_seed(seed), 7919]).random(y.shape))


def jittered_cdf(
    component: Component, y: Tensor, jitter: Tensor, censored: Tensor | None = None
) -> Tensor:
    """``(draw, row)``: a point between P(Y < y) and P(Y ≤ y). Classes go in their own order."""
    if not y.is_floating_point():
        probs, rows = component.probs(), torch.arange(len(y))
        return probs.cumsum(-1)[:, rows, y] - (1 - jitter) * probs[:, rows, y]
    upper = component.cdf(y)
    steps = component.discrete or bool(((y == 0) | (y == 1)).any())  # Bounds may have a mass.
    return _between(cdf_below(component, y) if steps else upper, upper, jitter, censored)


def _between(
    lower: Tensor, upper: Tensor, jitter: Tensor, censored: Tensor | None = None
) -> Tensor:
    if censored is not None:
        exact, above = censored == 0, censored > 0
        lower, upper = lower.where(exact, upper * above), upper.where(exact, lower.where(~above, 1))
    return upper.lerp(lower, 1 - jitter)
