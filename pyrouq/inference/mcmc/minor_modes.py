"""Chains that settle in a mode with next to no mass, as those of an ODE's rates often do.

Such a chain would get as many draws as any other, so it is run again from where the others are.
Modes of like mass are left alone, for R-hat to report.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from pyrouq.compiler import GradientKernel
from pyrouq.errors import notice
from pyrouq.inference.mcmc.sampler import Samples

_DRAWS_PER_UNKNOWN, _LEAST_SHARE = 10, 0.05
_NEGLIGIBLE = 10.0  # In nats, which leaves room for the error of so few draws.


def in_minor_mode(
    z: np.ndarray, log_prob: np.ndarray, slopes: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """``(chain,)`` of bool: many draws are below all of the best chain's, and hold no mass.

    A low density alone is no fault, as the wide end of a funnel shows. The draws' covariance
    bounds a mode's volume from above, and that of the density's `slopes` from below (Stam's
    inequality). The best mode gets the lower, as a thin, curved one is far smaller than its spread.
    """

    def log_size(values: np.ndarray) -> float:
        return np.linalg.slogdet(np.atleast_2d(np.cov(values.T)))[1] / 2

    best = int(log_prob.mean(1).argmax())
    low = log_prob < log_prob[best].min()
    found = low.sum(1) >= max(_DRAWS_PER_UNKNOWN * z.shape[2], _LEAST_SHARE * z.shape[1])
    if not found.any():
        return found
    least = log_prob[best].mean() + min(log_size(z[best]), -log_size(slopes(z[best])))
    for chain in np.flatnonzero(found).tolist():
        most = log_prob[chain, low[chain]].mean() + log_size(z[chain, low[chain]])
        found[chain] = most < least - _NEGLIGIBLE
    return found


def out_of_minor_modes(
    first: Samples, gradient: GradientKernel, again: Callable[[Tensor], Samples]
) -> Samples:
    """With each such chain replaced by one of ``again(starts)``."""
    if first.interrupted or "lp" not in first.stats:
        return first

    def slopes(z: np.ndarray) -> np.ndarray:
        at = gradient.bind(torch.from_numpy(z).to(first.z).contiguous())
        at.evaluate()
        return at.grad.double().numpy()

    minor = in_minor_mode(first.z.double().numpy(), first.stats["lp"], slopes)
    if not (count := int(minor.sum())):
        return first
    pool = first.z[first.stats["lp"].mean(1).argmax()]
    second = again(pool[torch.linspace(0, len(pool) - 1, count).long()])
    if second.interrupted:
        return first
    z, stats = first.z.clone(), {name: values.copy() for name, values in first.stats.items()}
    z[minor] = second.z
    for name, values in stats.items():
        values[minor] = second.stats[name]
    notice(
        f"{count} of {len(minor)} chains settled in a mode with next to no mass, so NUTS ran "
        "them again from the best one's draws. With several modes, there may be one that no chain "
        "found: try more chains, or other values of init=."
    )
    return replace(first, z=z, stats=stats, evaluations=first.evaluations + second.evaluations)
