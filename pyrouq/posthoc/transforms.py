"""Ready random changes to inputs, for `augment`. They keep the type and shape of what they get."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample

from pyrouq.core.settings import check_probability
from pyrouq.errors import InputError

Transform = Callable[[Any], Any]

__all__ = ["noise", "pixel_drop", "rotation", "zoom"]


def noise(sd: Any) -> Transform:
    """Add Gaussian noise, in the inputs' units. In a table, only float columns change.

    `sd` is one number, or one for each column; for a table, it may be a dict by column name.

    Examples
    --------
    >>> noise({"age": 0.5})(pd.DataFrame({"age": [30], "sex": ["f"]})).sex.item()
    'f'
    """
    named = isinstance(sd, dict | pd.Series)
    size = torch.tensor(np.array(list(dict(sd).values()) if named else sd, dtype=np.float64))
    if not (size.isfinite() & (size >= 0)).all():
        raise InputError(f"sd={sd!r}: give numbers that are at least 0.")

    def change(x: Tensor) -> Tensor:
        if size.ndim and size.shape != x.shape[-size.ndim :]:
            raise InputError(f"sd has shape {tuple(size.shape)}, and x {tuple(x.shape)}.")
        return x + size.to(x.dtype) * torch.randn_like(x)

    return lambda x: _apply(change, x, list(dict(sd)) if named else None)


def pixel_drop(rate: float = 0.05, fill: float = 0.0) -> Transform:
    """Set each pixel to `fill` with probability `rate`, in all its channels at once.

    Examples
    --------
    >>> pixel_drop(0.1)(np.ones((2, 3, 8, 8))).shape
    (2, 3, 8, 8)
    """
    check_probability(rate, "rate")

    def change(x: Tensor) -> Tensor:
        return x.where(torch.rand_like(x[:, :1] if x.ndim == 4 else x) >= rate, fill)

    return lambda x: _apply(change, x)


def rotation(degrees: float = 10.0) -> Transform:
    """Turn each image about its centre by up to `degrees` either way.

    Examples
    --------
    >>> rotation(15)(torch.ones(2, 8, 8)).shape
    torch.Size([2, 8, 8])
    """
    if not isinstance(degrees, Real) or not 0 < degrees <= 180:
        raise InputError(f"degrees={degrees!r}: give a number above 0, up to 180.")
    return lambda x: _apply(lambda images: _warp(images, math.radians(degrees), 0.0), x)


def zoom(amount: float = 0.1) -> Transform:
    """Magnify each image about its centre by a factor from 1 − `amount` to 1 + `amount`.

    Examples
    --------
    >>> zoom(0.2)(torch.ones(2, 8, 8)).shape
    torch.Size([2, 8, 8])
    """
    check_probability(amount, "amount")
    return lambda x: _apply(lambda images: _warp(images, 0.0, amount), x)


def _warp(x: Tensor, max_angle: float, max_zoom: float) -> Tensor:
    if x.ndim not in (3, 4):
        raise InputError(
            f"x has shape {tuple(x.shape)}, but zoom and rotation need images: (row, height, "
            "width) or (row, channel, height, width)."
        )
    images = x if x.ndim == 4 else x[:, None]
    turn, grow = 2 * torch.rand(2, len(x), dtype=x.dtype) - 1
    cos, sin = (f(max_angle * turn) / (1 + max_zoom * grow) for f in (torch.cos, torch.sin))
    # The grid runs from −1 to 1 on both axes, so a turn must allow for an image's proportions.
    aspect, zero = x.shape[-2] / x.shape[-1], torch.zeros_like(cos)
    matrix = torch.stack([cos, -sin * aspect, zero, sin / aspect, cos, zero], 1).view(-1, 2, 3)
    grid = affine_grid(matrix, list(images.shape), align_corners=False)
    return grid_sample(images, grid, padding_mode="border", align_corners=False).view(x.shape)


def _apply(change: Callable[[Tensor], Tensor], x: Any, columns: list[Any] | None = None) -> Any:
    if isinstance(x, Tensor):
        return change(x if x.is_floating_point() else x.float())
    if not isinstance(x, pd.DataFrame):
        values = change(torch.from_numpy(np.array(x, dtype=np.float64))).numpy()
        return pd.Series(values, x.index, name=x.name) if isinstance(x, pd.Series) else values
    columns = columns or list(x.select_dtypes("floating"))
    if not columns or not set(columns) <= set(x.select_dtypes("number")):
        raise InputError(
            f"x's numeric columns are {list(x.select_dtypes('number'))}: name those to change, "
            "as in noise({'column': sd})."
        )
    result = x.copy()
    result[columns] = _apply(change, x[columns].to_numpy(np.float64, na_value=np.nan))
    return result
