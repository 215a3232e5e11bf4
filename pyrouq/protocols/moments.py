"""The mean and the variance of a distribution that has no formula for them, from its values."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch import distributions as td

from pyrouq.core.handlers import unwrapped
from pyrouq.core.isolation import isolated

# Its own `mean` and `variance` are those of directions, and not of the numbers that it gives.
CIRCULAR = (td.VonMises,)

_SCORES = np.linspace(-7, 7, 57)
_SAMPLES, _LEAST_SAMPLES, _VALUES_AT_ONCE = 2**17, 64, 2**22
_TAIL = 1e-3


def numerical_moments(fn: Any) -> tuple[Tensor | None, Tensor | None]:
    """Each is None where it seems to be infinite, or the distribution cannot be sampled.

    With an inverse cdf they are integrals over normal scores, the same for every draw and row.
    Otherwise they are by Monte Carlo.
    """
    base = unwrapped(fn)
    try:
        return _by_quantiles(base)
    except NotImplementedError:
        pass
    try:
        mean, variance = _by_sampling(base)
    except NotImplementedError:
        return None, None
    order = _finite_order(base)
    return mean if order > 1 else None, variance if order > 2 else None


def _by_quantiles(fn: Any) -> tuple[Tensor | None, Tensor | None]:
    """A moment that the outermost nodes add much to has not converged."""
    if fn.event_shape:
        raise NotImplementedError
    scores = torch.tensor(_SCORES)
    weights = (-0.5 * scores**2).softmax(0).tolist()
    levels = torch.special.ndtr(scores)
    median = fn.icdf(levels[len(levels) // 2].expand(fn.batch_shape))
    sums, tails = [0 * median] * 3, [0 * median] * 2
    for i, (level, weight) in enumerate(zip(levels, weights, strict=True)):
        gap = fn.icdf(level.expand(fn.batch_shape)) - median
        terms = weight * gap.abs(), weight * gap.square(), weight * gap
        sums = [total + term for total, term in zip(sums, terms, strict=True)]
        if i in (0, len(levels) - 1):
            tails = [total + term for total, term in zip(tails, terms, strict=False)]
    finite = [
        bool((t <= _TAIL * s).all() and s.isfinite().all())
        for t, s in zip(tails, sums[:2], strict=True)
    ]
    return median + sums[2] if finite[0] else None, sums[1] - sums[2] ** 2 if finite[1] else None


def _by_sampling(fn: Any) -> tuple[Tensor, Tensor]:
    """Draws come first, and share the samples: each takes fewer where they are many."""
    draws = fn.batch_shape[0] if len(fn.batch_shape) > 1 else 1
    count = max(_LEAST_SAMPLES, _SAMPLES // draws)
    at_once = max(1, min(count, _VALUES_AT_ONCE // math.prod(fn.batch_shape + fn.event_shape)))
    rounds = -(-count // at_once)
    with isolated(0):
        origin = fn.sample().double()
        first = second = torch.zeros_like(origin)
        for _ in range(rounds):
            gaps = fn.sample((at_once,)) - origin
            first, second = first + gaps.sum(0), second + gaps.square().sum(0)
    n = rounds * at_once
    mean, variance = origin + first / n, (second - first**2 / n) / (n - 1)
    if draws == 1:
        return mean, variance
    # Each draw's mean has Monte Carlo error, which must not pass for epistemic variance.
    kept = (1 - variance.mean(0) / n / mean.var(0)).nan_to_num(0.0).clamp_min(0).sqrt()
    return mean.mean(0).lerp(mean, kept), variance


def _finite_order(fn: Any) -> float:
    """Moments of a lower order exist. Samples cannot show that, but the tails' source may."""
    bounds = [getattr(fn.support, name, None) for name in ("lower_bound", "upper_bound")]
    if None not in bounds:
        return math.inf
    if isinstance(fn, td.TransformedDistribution):
        order = _finite_order(unwrapped(fn.base_dist))
        grows = any(isinstance(t, td.ExpTransform) for t in fn.transforms)
        return 0 if grows and order < math.inf else order
    if isinstance(fn, td.StudentT):
        return float(fn.df.min())
    if hasattr(fn, "stability"):
        return math.inf if fn.stability.min() == 2 else float(fn.stability.min())
    return 1 if isinstance(fn, td.Cauchy | td.HalfCauchy) else math.inf
