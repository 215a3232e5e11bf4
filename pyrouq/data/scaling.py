"""Centres, spreads and casts that lose no digits."""

import numpy as np
import torch
from torch import Tensor

from pyrouq.errors import InputError


def moments(
    values: np.ndarray, axis: int | tuple[int, ...] = 0, centre: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Mean and sd along `axis` in float64. A constant gets an sd of 1, and so does no harm."""
    values = np.asarray(values, np.float64)
    # Dividing by a power of two is exact, and keeps squares of 1e200 or 1e-200 in range.
    unit = np.ldexp(1.0, np.frexp(np.abs(values).max(axis, keepdims=True))[1] - 1)
    values = values / unit
    loc = values.mean(axis, keepdims=True) * centre
    sd = np.sqrt(np.square(values - loc).mean(axis, keepdims=True))
    varies = (np.ptp(values, axis, keepdims=True) > 1e-15) if centre else sd > 0
    return (loc * unit).squeeze(axis), np.where(varies, sd * unit, 1.0).squeeze(axis)


def to_tensor(array: np.ndarray, dtype: torch.dtype, what: str) -> Tensor:
    """A copy: floats as `dtype`, integers as int64, bools as they are."""
    if array.dtype.kind != "f":
        return torch.from_numpy(array.astype(bool if array.dtype == bool else np.int64, order="C"))
    wide = np.float32 if array.dtype == np.float32 else np.float64
    tensor = torch.from_numpy(array.astype(wide, order="C")).to(dtype)
    if not tensor.isfinite().all():
        row = int((~torch.atleast_1d(tensor).isfinite()).nonzero()[0, 0])
        raise InputError(f"{what} is too large for {dtype} in row {row}: check or rescale it.")
    return tensor
