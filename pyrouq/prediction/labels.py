"""Between a prediction's tensors and the user's labelled data: targets in, results out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from torch import Tensor

from pyrouq.core.isolation import cached_property
from pyrouq.data.frames import as_frame
from pyrouq.data.pairing import in_order_of
from pyrouq.data.target import Target
from pyrouq.errors import InputError
from pyrouq.protocols import ROW


@dataclass(frozen=True, eq=False)
class RowLabels:
    """The index of the predicted rows, and their target's names or classes."""

    index: pd.Index
    target: Target

    def read(self, y: Any, votes: bool = False) -> Tensor:
        """One checked target for each row: float64 values, class codes or, if allowed, `votes`."""
        y = self.aligned(y, "y")
        if isinstance(y, pd.DataFrame) and set(y.columns) == set(self.target.names):
            y = y[list(self.target.names)].copy()
        if np.ndim(y) > 2:
            raise InputError(f"y has shape {np.shape(y)}: give (row,) or (row, output).")
        values = self.target.read(y)
        if self.target.classes and values.ndim > 1 and not votes:
            raise InputError(
                "y holds votes for each class, and this needs one label a row: draw one vote at "
                "random from each row."
            )
        return values

    def aligned(self, values: Any, name: str) -> Any:
        """`values`, with one entry for each row and in the rows' order."""
        if isinstance(values, xr.DataArray) and values.ndim in (1, 2):
            values = values.to_pandas()
        if isinstance(values, xr.Dataset):
            values = as_frame(values, name)
        if isinstance(values, Tensor):
            values = values.detach().cpu().numpy()
        if values is None or np.ndim(values) == 0:
            raise InputError(f"{name} is {values!r}: give one value for each predicted row.")
        if len(values) != len(self.index):
            raise InputError(
                f"{name} has {len(values)} rows and the prediction has {len(self.index)}: give "
                "the values for the rows that were predicted."
            )
        return in_order_of(self.index, values, name)

    def labels(self, codes: Tensor) -> np.ndarray:
        """Class codes as the user's own labels."""
        return pd.Index(self.target.classes).to_numpy()[codes.numpy()]

    def labelled(self, values: Any, name: str, *dims: str) -> xr.DataArray:
        """`values` with coordinates. With no `dims`, ``(row,)`` or ``(row, output)``."""
        array = np.array(values.numpy() if isinstance(values, Tensor) else values)
        dims = dims or (ROW, "output")[: array.ndim]
        result = xr.DataArray(array, self._row_coordinates, dims, name)
        labels = {"output": self.target.names, "class": self.target.classes}
        return result.assign_coords({d: list(v) for d, v in labels.items() if v and d in dims})

    def parameter(
        self, value: Tensor, name: str, own_axes: Mapping[str, Sequence[Any] | None]
    ) -> xr.DataArray:
        """``(row, draw, ...)`` as ``(draw, row, ...)``. The next axis may be the target's."""
        shape, classes = value.shape[2 : value.ndim - len(own_axes)], self.target.classes
        dims = [f"{name}_dim_{i}" for i in range(len(shape))]
        if shape and shape[0] == len(classes or self.target.names) > 1:
            dims[0] = "class" if classes else "output"
        array = self.labelled(value.movedim(1, 0), name, "draw", ROW, *dims, *own_axes)
        return array.assign_coords({k: list(v) for k, v in own_axes.items() if v is not None})

    def frame(self, summary: Mapping[str, Tensor]) -> pd.DataFrame:
        """A column for each value and target, with ``probs`` as the label and a column a class."""
        values = dict(summary)
        columns: dict[str, Any] = {}
        if classes := self.target.classes:
            probs = values.pop("probs")
            columns["label"] = self.labels(probs.argmax(-1))
            columns |= {f"prob_{label}": probs[:, i].numpy() for i, label in enumerate(classes)}
        for i, target in enumerate(self.target.names):
            for name, value in values.items():
                key, column = (f"{target}_{name}", value[:, i]) if value.ndim > 1 else (name, value)
                columns[key] = column.numpy()
        return pd.DataFrame(columns, self.index)

    @cached_property
    def _row_coordinates(self) -> xr.Coordinates:
        if isinstance(self.index, pd.MultiIndex):
            return xr.Coordinates.from_pandas_multiindex(self.index, ROW)
        return xr.Coordinates({ROW: self.index.rename(ROW)})
