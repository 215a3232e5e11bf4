"""A hand-written model with `groups=`: labelled plates, and levels that were not in training."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from pyro import poutine
from torch import Tensor

from pyrouq.core import handlers
from pyrouq.core.isolation import default_dtype, validation
from pyrouq.data.batch import Batch
from pyrouq.data.frames import is_table
from pyrouq.data.groups import Groups, columns_of
from pyrouq.errors import InputError, UnsupportedError
from pyrouq.program.model import BoundProgram
from pyrouq.program.predictive import for_new_rows
from pyrouq.program.running import LEVELS, NEW_LEVELS, draw_levels
from pyrouq.protocols.abilities import HasGroups


def coded(groups: Groups, x: Any) -> dict[Any, Any]:
    """`x` as a dict, with codes in place of each group's labels, and ``n_<group>`` levels."""
    parts, new = columns_of(x), {}
    for name, levels in groups.levels.items():
        parts[name], new[name] = groups.codes(x, name)
        parts[f"n_{name}"] = len(levels) + len(new[name])
    return parts | ({NEW_LEVELS: new} if any(map(len, new.values())) else {})


@dataclass(frozen=True, eq=False)
class Grouped(BoundProgram, HasGroups, stored_as="handwritten.Grouped"):
    """Each group's plate has one entry for each level, whatever size the model gives it.

    Attributes
    ----------
    of_rows
        The groups whose plate also holds the data, with one row for each level, as in the usual
        eight schools. There it is the plate's sites that are looked up for each row.
    """

    groups: Groups = field(default_factory=Groups)
    of_rows: tuple[str, ...] = ()

    def _call(self, *args: Any, sizes: dict[str, int] | None = None) -> Any:
        x = dict(args[0])
        new = x.pop(NEW_LEVELS, {})
        sizes = {n: len(x[n]) if n in self.of_rows else x[f"n_{n}"] for n in self.groups.levels}
        with _Levels(self, x, new):
            return super()._call(x, *args[1:], sizes=sizes)

    def encode(self, x: Any, y: Any = None, **per_row: Any) -> Batch:
        parts = coded(self.groups, x if y is not None else self._with_unknown_groups(x))
        batch = super().encode(parts, y, **per_row)
        if NEW_LEVELS in parts:
            self._check_new_levels(
                batch, [name for name, keys in parts[NEW_LEVELS].items() if len(keys)]
            )
        return batch

    def _with_unknown_groups(self, x: Any) -> Any:
        """With a new level for a group that is left out, which gives its population's level."""
        columns = columns_of(x)
        lacking = [name for name in self.groups.levels if name not in columns]
        per_row = {*self.arguments.per_row} - {*self.arguments.counts}
        sized = (part for name, part in columns.items() if f"x[{name!r}]" in per_row)
        n = len(x) if is_table(x) else len(next(sized, ()))
        if not (lacking and n):
            return x
        own = {name: range(n) if name in self.of_rows else [0] * n for name in lacking}
        return columns | {name: [f"\0unknown {i}" for i in own[name]] for name in lacking}

    def _check_new_levels(self, batch: Batch, names: list[str]) -> None:
        name, draw = names[0], for_new_rows(self.account, self.central_draw)
        if self.account.order == "series":  # It runs on other rows than these.
            return
        draw = {k: v for k, v in draw.items() if k in self.sites}
        cure = (
            f"x[{name!r}] has a level that was not in training. To draw it from its population, "
            f"the model must sample each level's sites inside pyro.plate({name!r}, ...), from "
            "proper priors, and any input that is per level must have an entry for it"
        )
        if not all(any(n in site.dims for site in self.sites.values()) for n in names):
            raise UnsupportedError(f"{cure}.")
        try:
            with poutine.block(), default_dtype(self.dtype), validation(False), self.pinned(draw):
                self._target_distribution(batch)
        except (IndexError, RuntimeError, ValueError) as error:
            raise UnsupportedError(f"{cure}. It failed with: {error}") from error

    def with_plates_found(self, x: Any, y: Any) -> "Grouped":
        """The model once a run has shown which of the groups' plates hold observed data."""
        try:
            nodes = self.example_trace.nodes
        except RuntimeError:
            nodes = replace(self, of_rows=tuple(self.groups.levels)).example_trace.nodes
        data = [s for s in nodes.values() if handlers.is_observed(s) and not handlers.is_factor(s)]
        rows = [s for s in data if s["value"].shape[:1] == (self.batch.n_rows,)]
        plates = {frame.name for site in rows for frame in site["cond_indep_stack"]}
        of_rows = tuple(name for name in self.groups.levels if name in plates)
        found = replace(self, groups=_in_row_order(self.groups, x, of_rows), of_rows=of_rows)
        return replace(found, batch=found.encode(x, y))


class _Levels(handlers.Messenger):
    """Extends fitted values along a group's plate with draws for the new levels.

    They come from the site's own distribution, so from the population as this draw has it.
    """

    def __init__(self, model: Grouped, x: dict[str, Any], new: dict[str, Tensor]) -> None:
        super().__init__()
        self.model, self.x, self.new = model, x, new

    def _pyro_post_sample(self, msg: handlers.Message) -> None:
        if not handlers.is_latent(msg) or LEVELS in msg["infer"]:
            return
        for frame in msg["cond_indep_stack"]:
            if frame.name in self.model.groups.levels and frame.vectorized:
                axis = frame.dim - msg["fn"].event_dim
                msg["value"] = self._extended(frame.name, msg["value"], msg["fn"], axis)

    def _extended(self, name: str, value: Tensor, fn: Any, axis: int) -> Tensor:
        n, new = len(self.model.groups.levels[name]), self.new.get(name, ())
        of_rows = name in self.model.of_rows
        if value.shape[axis] != n or not (of_rows or len(new)):
            return value
        codes = self.x[name] if of_rows else torch.arange(n + len(new))
        fitted = value.index_select(axis, codes.clamp_max(n - 1))
        if not len(new):
            return fitted
        keys = torch.cat([torch.zeros(n, dtype=torch.long), new])[codes]  # type: ignore[list-item]
        is_new = (codes >= n).reshape(-1, *(1,) * (-axis - 1))
        return draw_levels(fn, keys, axis).to(value.dtype).where(is_new, fitted)


def _in_row_order(groups: Groups, x: Any, names: tuple[str, ...]) -> Groups:
    """The groups with these columns' levels in the order of the rows, which each has one of."""
    levels = dict(groups.levels)
    for name in names:
        codes = groups.codes(x, name)[0].tolist()
        if len(codes) != len(levels[name]):
            raise InputError(
                f"The plate {name!r} holds observed data, so it stands for rows, but x[{name!r}] "
                f"repeats its labels. Sample each level's sites in that plate, index them with "
                f"x[{name!r}], and observe y in a plate of its own."
            )
        levels[name] = tuple(levels[name][code] for code in codes)
    return Groups(levels)
