"""Columns whose levels are members of a population: schools, patients, sites."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyrouq.core.storable import Storable
from pyrouq.data.columns import codes_of, levels_of
from pyrouq.data.frames import as_frame, empty_cells, is_table, listing, row_at
from pyrouq.errors import InputError


@dataclass(frozen=True)
class Groups(Storable, stored_as="data.Groups"):
    """For each grouping column, the levels seen in training, in the order of their codes."""

    levels: dict[str, tuple[Any, ...]] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.levels)

    @classmethod
    def learn(cls, x: Any, names: Any) -> "Groups":
        """`names` is a column of `x`, or a list of them."""
        listed = list(names) if isinstance(names, list | tuple) else [names]
        if not all(isinstance(name, str) for name in listed):
            raise InputError(
                "groups= takes the name of a column of x, or a list of names. Put the labels in x, "
                "as a column of a DataFrame or an entry of a dict."
            )
        return cls({name: levels_of(_labels_in(x, name)) for name in listed})

    def codes(self, x: Any, name: str) -> tuple[Tensor, Tensor]:
        """Each row's code, and a key for each new level. New levels take the codes after the old.

        A key depends on the label alone, whatever other rows there are.
        """
        labels, known = _labels_in(x, name), self.levels[name]
        codes = codes_of(labels, known)
        among_new, new = pd.factorize(labels[codes < 0])
        codes[codes < 0] = len(known) + among_new
        keys = [zlib.crc32(str(label).encode()) for label in new]
        return torch.tensor(codes, dtype=torch.long), torch.tensor(keys, dtype=torch.long)


def split_groups(groups: Groups, x: Any) -> tuple[Any, dict[str, dict[str, Tensor]] | None]:
    """`x` without its grouping columns, and for each of those the rows' codes.

    Where a level is new, the rows also get its key, and the others −1.
    """
    if not groups:
        return x, None
    coded = {name: groups.codes(x, name) for name in groups.levels}
    any_new = any(len(keys) for _, keys in coded.values())
    rows = {}
    for name, (codes, keys) in coded.items():
        n = len(groups.levels[name])
        rows[name] = {"code": codes.clamp_max(n - 1)}
        if any_new:
            rows[name]["key"] = torch.cat([torch.full((n,), -1), keys])[codes]
    if is_table(x):
        return as_frame(x, "x").drop(columns=pd.Index(groups.levels)), rows
    return {key: part for key, part in columns_of(x).items() if key not in groups.levels}, rows


def keyed_uniforms(keys: Tensor, shape: tuple[int, ...]) -> Tensor:
    """``(key, *shape)`` uniforms. Equal keys get equal ones, whichever other keys are present.

    (a + b × key) mod 1, for uniform a and b, is exactly independent between any two keys.
    """
    a, b = torch.rand(2, *shape, dtype=torch.float64)
    return ((a + b * keys.reshape(-1, *(1,) * len(shape))) % 1).clamp(1e-7, 1 - 1e-7)


def columns_of(x: Any) -> dict[Any, Any]:
    """A table's columns, or a dict's entries, by name."""
    if is_table(x):
        return dict(as_frame(x, "x").items())
    return dict(x) if isinstance(x, Mapping) else {}


def _labels_in(x: Any, name: str) -> pd.Series:
    columns = columns_of(x)
    if name not in columns:
        found = f"its columns are {listing(columns)}" if columns else "it has no named columns"
        raise InputError(
            f"groups={name!r} must be a column of x, and {found}. Give a table or dict."
        )
    frame = as_frame(columns[name], f"x[{name!r}]")
    if frame.shape[1] != 1:
        raise InputError(f"x[{name!r}] has shape {frame.shape}: a group needs one label a row.")
    if (empty := empty_cells(frame.iloc[:, 0])).any():
        raise InputError(
            f"x[{name!r}] is empty in {row_at(frame.index, int(np.argmax(empty)))}. Give that row "
            "a label: a new one, if its group is unknown."
        )
    return frame.iloc[:, 0]
