"""Known noise on the inputs: `x_sd`, read in the user's terms and put on the model's scale."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyrouq.data.frames import listing, numeric_array
from pyrouq.data.inputs import Encoder
from pyrouq.errors import InputError, UnsupportedError


def encoded_sd(encoder: Encoder, x: Any, x_sd: Any) -> Tensor:
    """The sd of each entry of the encoded rows `x`."""
    if not isinstance(x, Tensor) or not x.is_floating_point():
        raise UnsupportedError("x_sd= needs x to be one table or one array of floats.")
    named = isinstance(x_sd, Mapping | pd.Series | pd.DataFrame) and encoder.form == "table"
    sd = _by_name(encoder, x_sd, len(x)) if named else _by_position(encoder, x_sd, x.shape)
    if (sd < 0).any():
        raise InputError(f"x_sd holds {sd.min()}, and an sd cannot be negative.")
    return torch.tensor(sd / encoder.scale, dtype=x.dtype)


def _measured(encoder: Encoder) -> dict[str, int]:
    """Where each of a table's numeric columns is among the features."""
    return {c.name: encoder.sources.index(c.name) for c in encoder.columns if c.kind != "category"}


def _by_name(encoder: Encoder, x_sd: Any, n_rows: int) -> np.ndarray:
    sd, measured = np.zeros((n_rows, len(encoder.names))), _measured(encoder)
    for name, values in x_sd.items():
        if str(name) not in measured:
            raise InputError(
                f"x_sd names {name!r}, which is not among the numeric columns: "
                f"{listing(list(measured))}. Give it as {{column: sd}}."
            )
        sd[:, measured[str(name)]] = _broadcast(values, (n_rows,), f"x_sd[{name!r}]")
    return sd


def _by_position(encoder: Encoder, x_sd: Any, shape: tuple[int, ...]) -> np.ndarray:
    if encoder.form != "table":
        one_column = np.ndim(x_sd) == 1 and shape[1:] == (1,)
        given = np.reshape(x_sd, (-1, 1)) if one_column else x_sd
        whole = shape if one_column or not encoder.shape else (shape[0], *encoder.shape)
        return _broadcast(given, whole, "x_sd").reshape(shape)
    measured = list(_measured(encoder).values())
    given = np.reshape(x_sd, (-1, 1)) if np.ndim(x_sd) == 1 and len(measured) == 1 else x_sd
    sd = np.zeros(shape)
    sd[:, measured] = _broadcast(given, (shape[0], len(measured)), "x_sd")
    return sd


def _broadcast(values: Any, shape: tuple[int, ...], what: str) -> np.ndarray:
    array = numeric_array(values, what).astype(np.float64)
    try:
        return np.broadcast_to(array, shape)
    except ValueError:
        raise InputError(
            f"{what} has shape {array.shape}, which does not broadcast to the numeric inputs' "
            f"{tuple(shape)}. Give one sd, one for each column, or one for each cell."
        ) from None
