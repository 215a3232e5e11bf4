"""A monotone spline with no branch or search in it, so that it can be compiled."""

import torch
from torch import Tensor

_BINS, _BOUND, _LEAST = 8, 4.0, 1e-3

N_PARAMETERS = 3 * _BINS - 1


def rational_quadratic(x: Tensor, raw: Tensor) -> tuple[Tensor, Tensor]:
    """y and log dy/dx (Durkan et al. 2019, equations 4 and 5), from raw ``(parameter, entry)``.

    It is the identity outside ±4, and everywhere when `raw` is zero.
    """
    widths, heights = (
        2 * _BOUND * (_LEAST + (1 - _BINS * _LEAST) * part.softmax(0))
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
