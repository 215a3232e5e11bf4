"""The probability integral transform: where each y fell in its own predictive distribution."""

import numpy as np
import torch
from torch import Tensor

from pyrouq.core.isolation import resolve_seed
from pyrouq.errors import UnsupportedError
from pyrouq.prediction.mixture import Mixture
from pyrouq.prediction.prediction import Prediction
from pyrouq.protocols import Component


def pit_values(pred: Prediction, y: Tensor, seed: int | None = 0) -> np.ndarray:
    """Uniform on (0, 1) where the prediction is calibrated.

    A count gets a random place within its own step of the cdf (Czado et al. 2009).
    """

    def chunk(mixture: Mixture, y: Tensor, jitter: Tensor) -> Tensor:
        try:
            return mixture.average(jittered_cdf(mixture.component, y, jitter)).clamp(0, 1)
        except UnsupportedError:
            below, tied = (mixture.samples < y).sum(0), (mixture.samples == y).sum(0)
            return (below + jitter * (tied + 1)) / (len(mixture.samples) + 1)

    return pred.chunks.map(chunk, y, jitter_for(y, seed)).numpy()


def jitter_for(y: Tensor, seed: int | None) -> Tensor:
    # A stream of its own, in case y was simulated from a generator with the same seed.
    return torch.from_numpy(np.random.default_rng([resolve_seed(seed), 7919]).random(y.shape))


def jittered_cdf(component: Component, y: Tensor, jitter: Tensor) -> Tensor:
    """``(draw, row)``: a point between P(Y < y) and P(Y ≤ y). Classes go in their own order."""
    if not y.is_floating_point():
        probs, rows = component.probs(), torch.arange(len(y))
        return probs.cumsum(-1)[:, rows, y] - (1 - jitter) * probs[:, rows, y]
    upper = component.cdf(y)
    return upper.lerp(component.cdf(y - 1), 1 - jitter) if component.discrete else upper
