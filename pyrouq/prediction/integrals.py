"""Integrals over y of a mixture's cdf or density: the CRPS and the entropy."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.special import ndtr

from pyrouq.core.handlers import elementwise, unwrapped
from pyrouq.errors import UnsupportedError
from pyrouq.prediction.mixture import Mixture
from pyrouq.protocols import Component
from pyrouq.protocols.component import Rescaled, attempt

_TAIL = 1e-5
_ROUGH = 0.2  # Quantiles that only place the nodes need not be exact.
_PAIRWISE_DRAWS = 128
_MAX_NODES = 512


def crps(mixture: Mixture, y: Tensor) -> Tensor:
    """∫ (F(t) − 1[y ≤ t])² dt (Gneiting and Raftery 2007)."""
    if len(mixture.weights) <= _PAIRWISE_DRAWS and _is_gaussian(mixture.component):
        return _gaussian_crps(mixture, y)
    try:
        mixture.cdf(y)
    except UnsupportedError:
        return _sample_crps(mixture.samples, y)
    lower, upper = mixture.quantile(_TAIL, _ROUGH), mixture.quantile(1 - _TAIL, _ROUGH)
    inside = y.clamp(lower, upper)
    left = _integrate(mixture, lambda t: mixture.cdf(t) ** 2, lower, inside)
    right = _integrate(mixture, lambda t: (1 - mixture.cdf(t)) ** 2, inside, upper)
    return left + right + (y - inside).abs()


def _gaussian_crps(mixture: Mixture, y: Tensor) -> Tensor:
    """E|Y − y| − ½ E|Y − Y'|, in closed form (Grimit et al. 2006)."""
    means = mixture.means
    variances = mixture.component.aleatoric_var() + mixture.component.epistemic_var()
    variances = variances.expand_as(means)
    total = mixture.average(_mean_absolute(means - y, variances))
    for weight, mean, variance in zip(mixture.weights, means, variances, strict=True):
        total -= weight / 2 * mixture.average(_mean_absolute(means - mean, variances + variance))
    return total


def _mean_absolute(mean: Tensor, variance: Tensor) -> Tensor:
    z = mean / variance.sqrt()
    return (2 * variance / math.pi).sqrt() * (-(z**2) / 2).exp() + mean * (2 * ndtr(z) - 1)


def _sample_crps(samples: Tensor, y: Tensor) -> Tensor:
    n = len(samples)
    ranks = (2 * torch.arange(n, dtype=samples.dtype) - n + 1) / n**2
    return (samples - y).abs().mean(0) - torch.tensordot(ranks, samples.sort(0).values - y, 1)


def entropy(mixture: Mixture) -> Tensor:
    """−∫ p log p: by quadrature for one target, and by Monte Carlo for several."""
    lower, upper = mixture.quantile(1e-7), mixture.quantile(1 - 1e-7)
    if lower.ndim > 1:
        return -sum(map(mixture.log_prob, mixture.samples[:1000])) / torch.tensor(1000)
    stop = upper + mixture.component.discrete
    return _integrate(mixture, lambda t: torch.special.entr(mixture.log_prob(t).exp()), lower, stop)


def _integrate(
    mixture: Mixture, f: Callable[[Tensor], Tensor], start: Tensor, stop: Tensor
) -> Tensor:
    """∫ f from `start` to `stop`; for counts, the sum from `start` to `stop` − 1.

    Clenshaw-Curtis nodes, doubled until the answer settles, in u = asinh((t − centre) / spread):
    dense in the bulk, and sparse in tails however long.
    """
    if mixture.component.discrete:
        return sum_over(f, start, stop)
    centre, spread = mixture.robust_location(_ROUGH)
    a, b = ((start - centre) / spread).asinh(), ((stop - centre) / spread).asinh()

    def term(j: int, n: int) -> Tensor:
        u = (a + b) / 2 + (b - a) / 2 * math.cos(math.pi * j / n)
        return f(centre + spread * u.sinh()) * spread * u.cosh() * (b - a) / 2

    n, terms = 8, [term(j, 8) for j in range(9)]
    total = torch.tensordot(_clenshaw_curtis(n), torch.stack(terms), 1)
    while n < _MAX_NODES:
        n *= 2
        terms = [term(j, n) if j % 2 else terms[j // 2] for j in range(n + 1)]
        stacked = torch.stack(terms)
        before, total = total, torch.tensordot(_clenshaw_curtis(n), stacked, 1)
        size = torch.tensordot(_clenshaw_curtis(n), stacked.abs(), 1)
        if ((total - before).abs() <= 1e-3 * size).all():
            break
    return total


@cache
def _clenshaw_curtis(n: int) -> Tensor:
    j, k = np.arange(n + 1), np.arange(1, n // 2 + 1)[:, None]
    series = np.where(k == n // 2, 1, 2) / (4 * k**2 - 1) * np.cos(2 * np.pi * j * k / n)
    return torch.from_numpy(np.where(j % n == 0, 1, 2) / n * (1 - series.sum(0)))


def sum_over(f: Callable[[Tensor], Tensor], start: Tensor, stop: Tensor) -> Tensor:
    """Exact up to `_MAX_NODES` terms, and by the midpoint rule past that."""
    length = stop - start
    n = int(length.nan_to_num(0).max().clamp_max(_MAX_NODES).ceil())
    stride, total = (length / max(n, 1)).clamp_min(1), torch.zeros_like(length)
    for j in range(n):
        total += (stride * f((start + (j + 0.5) * stride).floor())).where(j * stride < length, 0.0)
    return total


def is_unbounded(component: Component) -> bool:
    """Whether y may be any real number, as far as the component says."""
    fn = family_of(component)
    support = None if fn is None else elementwise(fn.support)
    return not component.discrete and support in (None, torch.distributions.constraints.real)


def _is_gaussian(component: Component) -> bool:
    fn = family_of(component)
    return (
        isinstance(fn, torch.distributions.Normal) and attempt(component.aleatoric_var) is not None
    )


def family_of(component: Component) -> Any:
    """The Pyro distribution under any rescaling, or None."""
    while isinstance(component, Rescaled):
        component = component.inner
    return unwrapped(attempt(component.distribution))
