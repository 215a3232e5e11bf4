"""The predictive mixture over draws, on plain tensors: its density, cdf, quantiles and samples."""

from collections.abc import Callable
from contextlib import suppress

import pyro.distributions as dist
import torch
from scipy import special
from torch import Tensor
from torch.special import ndtri

from pyrouq.core.cached import cached_property
from pyrouq.core.isolation import isolated
from pyrouq.errors import UnsupportedError
from pyrouq.prediction.decomposition import Moments, own_concentration
from pyrouq.protocols import Component, FromDistribution
from pyrouq.protocols.component import attempt, censored_log_prob, just_below

EXACT = 1e-9
"""The error that is allowed in a quantile's level, as a share of the nearer tail."""
_STEPS_BEFORE_ATOMS, _SECANT_STEPS = 4, 12
_MAX_STEPS = 400
_SAMPLES = 4000
_VALUES_AT_ONCE = 2**21


class Mixture(Moments):
    """Σ_d w_d p(y | draw d) for some rows. Results are ``(row,)`` or ``(row, output)``."""

    def __init__(self, component: Component, weights: Tensor) -> None:
        super().__init__(component, weights)
        self._quantiles: dict[tuple[float, float], Tensor] = {}

    def log_prob(self, y: Tensor, censored: Tensor | None = None) -> Tensor:
        each = censored_log_prob(self.component, y, censored)
        return (each + self.weights.log()[:, None]).logsumexp(0)

    def cdf(self, y: Tensor) -> Tensor:
        return self.average(self.component.cdf(y)).clamp(0, 1)

    def quantile(self, q: float, tolerance: float = EXACT) -> Tensor:
        """Exact where there is a cdf, and otherwise from samples."""
        least, most = self.component.quantile_range
        if not least - 1e-9 <= q <= most + 1e-9:
            raise UnsupportedError(
                f"This prediction has quantiles from {least:g} to {most:g} only, and not {q:g}. "
                "Ask for a narrower interval, or fit the head with wider levels."
            )
        if (q, tolerance) not in self._quantiles:
            if len(self._quantiles) >= 16:
                self._quantiles.clear()
            self._quantiles[q, tolerance] = self._solve(q, tolerance) + 0  # Not −0.
        return self._quantiles[q, tolerance]

    def _solve(self, q: float, tolerance: float) -> Tensor:
        if len(self.weights) == 1:
            with suppress(UnsupportedError):
                return self.component.quantile(q)[0]
        try:
            return invert_cdf(self.cdf, q, *self.location, self.component.discrete, tolerance)
        except UnsupportedError:
            return self.samples.kthvalue(max(1, round(q * len(self.samples))), 0).values

    def quantile_of_mean(self, q: float) -> Tensor:
        """A draw's own epistemic variance, such as a GP's, is taken to be Gaussian."""
        own = self.component.epistemic_var()
        if not own.any():
            return weighted_quantile(self.means, self.weights, q)
        sd = own.sqrt().clamp_min(1e-150)
        return Mixture(FromDistribution(dist.Normal(self.means, sd)), self.weights).quantile(q)

    def quantiles_of_probs(self, levels: list[float]) -> Tensor:
        """``(row, class, level)``. What a draw itself leaves unsure is taken to be a Dirichlet."""
        probs = self._for_each_draw(self.component.probs())
        weights, strength = self.weights, own_concentration(self.component)
        if strength.isfinite().any():
            strength = strength.clamp_max(1e9)[..., None]
            a, b = (strength * probs).clamp_min(1e-12), (strength * (1 - probs)).clamp_min(1e-12)
            if len(weights) == 1:
                ends = special.betaincinv(a[0, ..., None].numpy(), b[0, ..., None].numpy(), levels)
                return torch.from_numpy(ends)
            copies = -(-_SAMPLES // len(weights))
            with isolated(0):
                probs = dist.Beta(a, b).sample((copies,)).flatten(0, 1)
            weights = weights.repeat(copies) / copies
        return torch.stack([weighted_quantile(probs, weights, q) for q in levels], -1)

    @cached_property
    def location(self) -> tuple[Tensor, Tensor]:
        """A rough centre and spread, even where there are no moments."""
        if moments := attempt(lambda: (self.mean, self.sd)):
            return moments
        with isolated(0):
            samples = attempt(lambda: self.sample(choose_draws(self.weights, 64)).double())
        if samples is None:
            return self.mean, self.epistemic_var.sqrt()
        centre = samples.median(0).values
        return centre, 1.5 * (samples - centre).abs().median(0).values

    def robust_location(self, tolerance: float = EXACT) -> tuple[Tensor, Tensor]:
        """The middle and the width of the central half, which one wild draw does not move."""
        lower, upper = self.quantile(0.25, tolerance), self.quantile(0.75, tolerance)
        return (lower + upper) / 2, (upper - lower).where(upper > lower, self.location[1] + 1e-300)

    @cached_property
    def samples(self) -> Tensor:
        """A fixed Monte Carlo sample, for what has no closed form."""
        with isolated(0):
            return self.sample(choose_draws(self.weights, _SAMPLES)).double()

    def sample(self, draws: Tensor) -> Tensor:
        """``(sample, row)``: one y for each row under each of these draws, which may repeat."""
        ordered, order = draws.sort()
        repeat = torch.empty_like(draws)
        repeat[order] = torch.arange(len(draws)) - torch.searchsorted(ordered, ordered)
        first = self.component.sample()
        result = first[draws]
        fn = attempt(self.component.distribution) if repeat.any() else None
        block = 1 if fn is None else max(1, _VALUES_AT_ONCE // first.numel())
        needed = int(repeat.max()) + 1
        for start in range(1, needed, block):
            size = min(block, needed - start)
            values = self.component.sample()[None] if fn is None else fn.sample((size,))
            here = (repeat >= start) & (repeat < start + size)
            result[here] = values[repeat[here] - start, draws[here]].to(result.dtype)
        return result


def choose_draws(weights: Tensor, n: int) -> Tensor:
    """Systematic resampling, shuffled: each draw is used as evenly as its weight allows."""
    positions = (torch.arange(n) + torch.rand((), dtype=torch.float64)) / n
    chosen = torch.searchsorted(weights.cumsum(0), positions).clamp_max(len(weights) - 1)
    return chosen[torch.randperm(n)]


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
    z, zero = ndtri(q), centre.new_zeros(())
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
            hit, closed = (
                torch.zeros_like(done),
                upper <= (lower + 1).maximum(lower.nextafter(upper)),
            )
            guess = guess.ceil().clamp(lower + 1, upper - 1).where(guess.isfinite(), torch.nan)
        else:
            hit = (p - q).abs() <= tolerance * q.minimum(1 - q) + 4e-16
            hit, closed = hit | ((guess == y) & (gap.abs() < 1e-3)), lower.nextafter(upper) >= upper
            if step >= _STEPS_BEFORE_ATOMS:
                for atom in (zero, zero + 1):  # Bisection would take 64 steps to close on a jump.
                    under = just_below(atom)
                    closed = closed | ((upper == atom) & (lower == under))
                    guess = guess.where((upper != atom) | (lower > under), under)
                    guess = guess.where((lower >= atom) | (upper <= atom) | upper.isinf(), atom)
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
