"""Names for sites and their axes, as xarray, ArviZ and netCDF can take them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import numpy as np
import pandas as pd
import xarray as xr

from pyrouq.core import handlers
from pyrouq.errors import InputError
from pyrouq.program.account import GROUP_EFFECT
from pyrouq.program.binding import read_packaged
from pyrouq.program.model import BoundProgram
from pyrouq.program.terms import shape_of
from pyrouq.protocols import ROW, BoundModel, Site
from pyrouq.protocols.abilities import group_levels

_RESERVED = re.compile(r"(chain|draw|sample|row|output|class)_*")

Dims = dict[str, tuple[str, ...]]
Coords = dict[str, pd.Index]


def escape(name: str) -> str:
    """A site's name as a variable's. netCDF cannot take "/", nor ArviZ a variable "draw"."""
    name = name.replace("%", "%25").replace("/", "%2F")
    return name + "_" if _RESERVED.fullmatch(name) else name


def unescape(name: str) -> str:
    return name[:-1] if _RESERVED.fullmatch(name) else unquote(name)


def described_sites(bound: BoundModel) -> dict[str, Site]:
    """Every latent, deterministic and observed site."""
    nodes = bound.example_trace.nodes.values()
    shown = [s for s in nodes if handlers.is_deterministic(s) or handlers.is_observed(s)]
    return {site["name"]: Site.of(site) for site in shown} | bound.sites


def account_table(bound: BoundModel, dims: Dims) -> pd.DataFrame:
    """A line for each site. A packaged model is read as the Pyro program that it is."""
    account = bound.account if isinstance(bound, BoundProgram) else read_packaged(bound)
    sites, nodes, lines = described_sites(bound), bound.example_trace.nodes, {}
    for name, site in (account.sites or {}).items():
        node = nodes[name]
        shape = list(shape_of(node) if name in sites else node["value"].shape)
        if name in sites and handlers.is_factor(node):
            shape.pop()
        if site.axis is not None and site.role != GROUP_EFFECT and bound.batch.n_rows:
            shape[site.axis] = bound.batch.n_rows - site.lag
        known = dims.get(name) or (sites[name].dims if name in sites else ())
        axes = [*known, *[None] * len(shape)][: len(shape)]
        unnamed = {} if site.role == GROUP_EFFECT or site.lag else {site.axis: ROW}
        names = tuple(a or unnamed.get(i, f"{name}_dim_{i}") for i, a in enumerate(axes))
        lines[name] = site.role, names, tuple(shape), site.reads + site.uses, site.note
    columns = ["role", "dims", "shape", "depends_on", "note"]
    return pd.DataFrame.from_dict(lines, "index", columns=columns).rename_axis("site")


def check_labels(
    bound: BoundModel, dims: Mapping[str, Sequence[str]] | None, coords: Mapping[str, Any] | None
) -> tuple[Dims, Coords]:
    """The user's `dims` and `coords`, checked before the fit so that no result is lost to them."""
    named = {k: (v,) if isinstance(v, str) else tuple(v) for k, v in (dims or {}).items()}
    labels = {
        name: pd.Index(values)
        for name, values in (group_levels(bound) | dict(coords or {})).items()
    }
    sites, sizes = described_sites(bound), {name: len(v) for name, v in labels.items()}
    example_rows, rows = bound.example.n_rows, bound.batch.n_rows
    for name in named.keys() - sites.keys():
        raise InputError(f"dims names {name!r}, which is not among the sites {list(sites)}.")
    for name, site in sites.items():
        if len(named.get(name, ())) > len(site.shape):
            raise InputError(
                f"dims gives {name!r} the axes {named[name]}, but its shape is {site.shape}."
            )
        for axis, size in zip(named.get(name, site.dims), site.shape, strict=False):
            if axis in ("chain", "draw") and name in named:
                raise InputError(f"dims gives {name!r} the axis {axis!r}, which ArviZ adds itself.")
            possible = {size, rows} if size == example_rows else {size}
            if axis is not None and sizes.get(axis, size) not in possible:
                raise InputError(
                    f"The axis {axis!r} of {name!r} has {max(possible)} entries, but {sizes[axis]} "
                    "in coords or in another site. Correct the labels, or give it its own name."
                )
            if axis is not None and name in named and len(possible) == 1:
                sizes[axis] = size
    return named, labels


@dataclass(frozen=True)
class Labeller:
    """Makes labelled arrays for one fit."""

    bound: BoundModel
    dims: Dims
    coords: Coords

    @property
    def row_dim(self) -> str:
        """The user's name for the target's first axis, or its plate's, or "row"."""
        target = self.bound.target_site or ""
        site = described_sites(self.bound).get(target)
        return _axis((self.dims.get(target) or (site and site.dims) or (None,))[0] or ROW)

    def sites(self, values: Mapping[str, Any]) -> xr.Dataset:
        """``(chain, draw, ...)`` arrays of sites."""
        sites, row_dim, variables = described_sites(self.bound), self.row_dim, {}
        for name, value in values.items():
            known = self.dims.get(name) or (sites[name].dims if name in sites else ())
            axes = [*known, *[None] * value.ndim][: value.ndim - 2]
            names = [_axis(a) if a else f"{escape(name)}_dim_{i}" for i, a in enumerate(axes)]
            variables[escape(name)] = (("chain", "draw", *names), np.asarray(value))
        return self._dataset(variables, row_dim, None)

    def rows(
        self, values: Mapping[str, Any], lead: bool = True, index: pd.Index | None = None
    ) -> xr.Dataset:
        """Arrays ``([chain, draw,] row[, output or class])``; new rows have their own `index`."""
        target, row_dim = self.bound.target, self.row_dim
        axes = ("chain", "draw") * lead + (row_dim, "class" if target.classes else "output")
        variables = {escape(k): (axes[: v.ndim], np.asarray(v)) for k, v in values.items()}
        return self._dataset(variables, row_dim, index)

    def _dataset(
        self, variables: dict[str, Any], row_dim: str, index: pd.Index | None
    ) -> xr.Dataset:
        # A variable with the name of an axis would be taken for its labels.
        axes = {axis for names, _ in variables.values() for axis in names}
        renamed = {axis: f"{axis}_dim" for axis in axes & variables.keys()}
        data = xr.Dataset(
            {k: (tuple(renamed.get(a, a) for a in axes), v) for k, (axes, v) in variables.items()}
        )
        target = self.bound.target
        labels = {row_dim: self.bound.index, "output": target.names, "class": target.classes or ()}
        labels |= {_axis(name): values for name, values in self.coords.items()}
        labels |= {} if index is None else {row_dim: index}
        labels = {renamed.get(axis, axis): values for axis, values in labels.items()}
        return data.assign_coords(
            {
                axis: _plain(labels[axis]) if len(labels.get(axis, ())) == size else np.arange(size)
                for axis, size in ((str(axis), size) for axis, size in data.sizes.items())
            }
        )


def _axis(name: str) -> str:
    return f"{name}_" if name in ("chain", "draw", "sample") else name.replace("/", "%2F")


def _plain(labels: Any) -> np.ndarray:
    """Labels that netCDF can hold: numbers, dates with no zone, or else text."""
    values = pd.Index(labels, tupleize_cols=False).to_numpy()
    return values if values.dtype.kind in "iufM" else np.array([str(v) for v in values], dtype=str)
