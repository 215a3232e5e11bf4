"""Invert many cdfs at once."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.special import ndtri

EXACT = 1e-9
"""The error that is allowed in a quantile's level, as a share of the nearer tail."""

_SECANT_STEPS = 12
_MAX_STEPS = 400


def invert_cdf(
    cdf: Callable[[Tensor], Tensor],
    q: float | Tensor,
    centre: Tensor,
    spread: Tensor,
    discrete: bool,
    tolerance: float = EXACT,
) -> Tensor:
    """The least y with cdf(y) ≥ q, for each element. `centre` and `spread` are rough guesses.

    Secant steps on Φ⁻¹(cdf(y)), which is a straight line for a Gaussian and nearly so for most
    mixtures, kept inside a bracket that bisection closes where they fail.
    """
    q = torch.as_tensor(q, dtype=centre.dtype, device=centre.device)
    z = ndtri(q)
    spread = spread.clamp_min(0.5) if discrete else spread.where(spread > 0, 1.0)
    y = (centre + z * spread).round() if discrete else centre + z * spread
    lower, upper = torch.full_like(y, -torch.inf), torch.full_like(y, torch.inf)
    answer, done = torch.full_like(y, torch.nan), ~y.isfinite()
    slope, reach = 1 / spread, 4 * spread
    y_before = gap_before = y
    for step in range(_MAX_STEPS):
        p = cdf(y).clamp(0, 1)
        gap = ndtri(p) - z
        below = p < q * (1 - 1e-14)
        lower, upper = y.where(below, lower), upper.where(below, y)
        if step:
            slope = (gap - gap_before) / (y - y_before)
        guess = y - gap / slope
        if discrete:
            hit, closed = torch.zeros_like(done), upper <= lower + 1
            guess = guess.ceil().clamp(lower + 1, upper - 1).where(guess.isfinite(), torch.nan)
        else:
            hit = (p - q).abs() <= tolerance * q.minimum(1 - q) + 4e-16
            hit, closed = hit | ((guess == y) & (gap.abs() < 1e-3)), lower.nextafter(upper) >= upper
        answer = answer.where(done | ~(hit | closed), y.where(hit, upper))
        done = done | hit | closed | p.isnan()
        if done.all():
            break
        bracketed = (upper - lower).isfinite()
        usable = (lower < guess) & (guess < upper) & (bracketed | ((guess - y).abs() <= reach))
        if step >= _SECANT_STEPS and step % 2:
            usable = torch.zeros_like(usable)
        middle = lower / 2 + upper / 2
        if discrete:
            middle = middle.floor()
        elif step >= _SECANT_STEPS:
            middle = _middle_float(lower, upper)
        outward = y + (reach.ceil() if discrete else reach) * (2 * below - 1)
        reach = reach.where(usable, 4 * reach)
        y_before, gap_before = y, gap
        y = y.where(done, guess.where(usable, middle.where(bracketed, outward)))
    return answer


def _middle_float(lower: Tensor, upper: Tensor) -> Tensor:
    """Halfway in the order of floats, so that 64 halvings find even 1e-200, or an atom at 0."""
    ranks = [end.abs().view(torch.int64) * end.sign().long() for end in (lower, upper)]
    middle = (ranks[0] >> 1) + (ranks[1] >> 1) + (ranks[0] & ranks[1] & 1)
    return middle.abs().view(torch.float64) * middle.sign()


def weighted_quantile(values: Tensor, weights: Tensor, q: float) -> Tensor:
    """Along the first axis. With equal weights it is NumPy's "hazen" rule."""
    keep = weights > 0
    ordered, order = values[keep].movedim(0, -1).sort(-1)
    mass = weights[keep][order]
    position = mass.cumsum(-1) - mass / 2
    right = (position < q).sum(-1, keepdim=True)
    ends = torch.cat([right - 1, right], -1).clamp(0, ordered.shape[-1] - 1)
    (p0, p1), (v0, v1) = position.gather(-1, ends).unbind(-1), ordered.gather(-1, ends).unbind(-1)
    return v0 + (v1 - v0) * ((q - p0) / (p1 - p0)).where(p1 > p0, 0.0)
