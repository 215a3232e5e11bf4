"""A normalizing flow made of coupling layers.

Pyro's own do not serve. Its splines index by a boolean mask, which cannot be compiled, and its
couplings give their nets other weights than those that saved fits hold.
"""

from dataclasses import dataclass
from typing import Literal

import pyro
import torch
from torch import Tensor

from pyrouq.core.settings import require_counts, require_one_of
from pyrouq.inference.guides.family import (
    Family,
    Sample,
    Start,
    loc_and_log_scale,
    standard_normal,
    zero_param,
)
from pyrouq.inference.guides.gaussian import equal_mixture

_SPLINES_UP_TO = 20  # Latent values.
_BINS, _BOUND, _MIN_BIN = 8, 4.0, 1e-3
_SPLINE_PARAMETERS = 3 * _BINS - 1


@dataclass(frozen=True)
class Flow(Family, stored_as="guides.Flow"):
    """z = μ + σ f(ε), where each layer of f transforms one half of the vector, given the other.

    f starts as the identity, and its size grows only in proportion to the number of sites. Where
    `uq.SVI` has found several modes, ε is a mixture with a component at each.

    Parameters
    ----------
    kind
        "affine" layers shift and stretch (Dinh et al. 2017). "spline" layers first pass each entry
        through a monotone spline, which can split a mode in two (Durkan et al. 2019). By default,
        splines for up to 20 latent values.
    layers, hidden
        How many layers, and the width of the net in each.

    Examples
    --------
    >>> Flow().n_parameters(5000) < 10**6
    True
    """

    kind: Literal["affine", "spline"] | None = None
    layers: int = 2
    hidden: int = 16

    name = "flow"
    multimodal = True

    def __post_init__(self) -> None:
        require_one_of(self, "kind", [None, "affine", "spline"])
        require_counts(self, "layers", least=2)
        require_counts(self, "hidden")

    def push(self, noise: Tensor, start: Start) -> Sample:
        centre = start.centres.mean(0)
        between = ((start.centres - centre) ** 2).mean(0)
        unit, sd = ((part**2 + between).sqrt() for part in (start.unit, start.sd))
        loc, log_scale = loc_and_log_scale(centre, unit, sd)
        dim = len(loc)
        if len(start.centres) > 1:  # From one normal, training would collapse onto one mode.
            narrow = (start.sd / sd).log().expand_as(start.centres)
            noise, log_q, _ = equal_mixture(noise, (start.centres - centre) / sd, narrow)
        else:
            log_q = standard_normal(noise).log_prob(noise)
        halves, log_q = list(noise.split((dim + 1) // 2)), log_q - log_scale.sum()
        for layer in range(self.layers):
            moved = (layer + 1) % len(halves)
            given = halves[1 - moved] if dim > 1 else torch.ones_like(noise)
            halves[moved], log_det = self._couple(f"layer{layer}", halves[moved], given, dim)
            log_q = log_q - log_det
        return Sample(loc + log_scale.exp() * torch.cat(halves), log_q)

    def _couple(self, name: str, x: Tensor, given: Tensor, dim: int) -> tuple[Tensor, Tensor]:
        """`x` transformed by a net of `given`, and the log determinant of the Jacobian."""
        count, width = self._per_entry(dim), self.hidden
        first = pyro.param(f"guide.{name}.first", lambda: x.new_empty(width, len(given)).normal_())
        bias = pyro.param(f"guide.{name}.bias", lambda: x.new_empty(width).normal_())
        hidden = torch.tanh((first * given).sum(1) / len(given) ** 0.5 + bias)
        last = zero_param(f"{name}.last", x, width, count * len(x))
        offset = zero_param(f"{name}.offset", last[0])
        raw = ((hidden[:, None] * last).sum(0) / width**0.5 + offset).view(count, len(x))
        log_det = stretch = 3 * torch.tanh(raw[1] / 6)
        if count > 2:
            x, spline_log_det = rational_quadratic_spline(x, raw[2:] / 2)
            log_det = stretch + spline_log_det
        return raw[0] + stretch.exp() * x, log_det.sum()

    def n_noise(self, start: Start) -> int:
        return len(start.unit) + (len(start.centres) > 1)

    def _per_entry(self, dim: int) -> int:
        """The net's outputs for each entry: a shift, a log scale, and any spline's parameters."""
        kind = self.kind or ("spline" if dim <= _SPLINES_UP_TO else "affine")
        return 2 + _SPLINE_PARAMETERS * (kind == "spline")

    def n_parameters(self, dim: int) -> int:
        half, width = (dim + 1) // 2, self.hidden
        return 2 * dim + self.layers * (width + half * (width + (width + 1) * self._per_entry(dim)))


def rational_quadratic_spline(x: Tensor, raw: Tensor) -> tuple[Tensor, Tensor]:
    """y and log dy/dx (Durkan et al. 2019, equations 4 and 5), from raw ``(parameter, entry)``.

    It is the identity outside ±4, and everywhere when `raw` is zero.
    """
    widths, heights = (
        2 * _BOUND * (_MIN_BIN + (1 - _BINS * _MIN_BIN) * part.softmax(0))
        for part in (raw[:_BINS], raw[_BINS : 2 * _BINS])
    )
    ends = torch.ones_like(raw[:1])
    slopes = torch.cat([ends, (5 * torch.tanh(raw[2 * _BINS :] / 5)).exp(), ends])
    # Each bin adds the part of its height that lies left of x, so no bin has to be looked up.
    position = (x - (widths.cumsum(0) - widths - _BOUND)) / widths
    t = position.clamp(0, 1)
    s, left, right, middle = heights / widths, slopes[:-1], slopes[1:], t * (1 - t)
    below = s + (left + right - 2 * s) * middle
    y = (heights * (s * t**2 + left * middle) / below).sum(0) - _BOUND
    slope = s**2 * (right * t**2 + 2 * s * middle + left * (1 - t) ** 2) / below**2
    log_slope = torch.where((position >= 0) & (position < 1), slope.log(), 0.0).sum(0)
    return y + (x - x.clamp(-_BOUND, _BOUND)), log_slope
