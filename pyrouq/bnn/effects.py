"""Group effects: each level of a grouping column shifts the net's outputs."""

from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from pyrouq.data.groups import Groups, keyed_uniforms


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
