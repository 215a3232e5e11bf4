"""Group effects: each level of a grouping column shifts the net's outputs."""

from typing import Any

import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from pyrouq.data.frames import as_frame, is_table
from pyrouq.data.groups import Groups, columns_of, keyed_uniforms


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


def group_effects(groups: Groups, rows: dict[str, dict[str, Tensor]], outputs: int) -> Any:
    """``(row, output)``: Σ over the groups of τ z[level], with z ~ Normal(0, 1), τ ~ HalfNormal(1).

    A new level has no posterior, so its z is drawn from that prior, once for each draw.
    """
    total = 0
    for name, levels in groups.levels.items():
        scale = pyro.sample(f"{name}_scale", dist.HalfNormal(1.0).expand([outputs]).to_event(1))
        with pyro.plate(name, len(levels)):
            raw = pyro.sample(f"{name}_raw", dist.Normal(0.0, 1.0).expand([outputs]).to_event(1))
            effects = pyro.deterministic(f"{name}_effect", scale * raw, event_dim=1)
        effect = effects[rows[name]["code"]]
        if (keys := rows[name].get("key")) is not None:
            fresh = torch.special.ndtri(keyed_uniforms(keys, (outputs,))).to(effect.dtype)
            effect = effect.where(keys.unsqueeze(-1) < 0, scale * fresh)
        total = total + effect
    return total
