"""What torch's layers promise of their weights, kept under any draw of them.

Torch keeps these promises as a net trains: by withholding a gradient, by rescaling in place, or by
a power iteration. None of that happens to weights that are drawn, so each is a function here.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.spectral_norm import SpectralNorm

from pyrouq.errors import UnsupportedError

Rule = Callable[[Mapping[str, Tensor]], dict[str, Tensor]]
"""From the tensors that are put into the net, by slot, to those that go in as well or instead."""


def rules_of(net: nn.Module, slots: Mapping[str, str]) -> list[Rule]:
    """The rules of a private copy, whose layers are told to leave that work to them."""
    rules: list[Rule] = []
    tables = {n: m for n, m in net.named_modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)}
    uses = Counter(slots.values())
    padded = Counter((slots.get(_slot(n, "weight")), m.padding_idx) for n, m in tables.items())
    for name, table in tables.items():
        # Either would make the gradient something other than that of the density.
        table.sparse = table.scale_grad_by_freq = False
        if (slot := _slot(name, "weight")) not in slots:
            if table.max_norm is not None or table.padding_idx is not None:
                rules.append(partial(_refuse, name, _slot(name, "")))
            continue
        if padded[slots[slot], table.padding_idx] < uses[slots[slot]]:
            # Tied to a layer that trains the padding row, so torch does not hold it either.
            if isinstance(table, nn.Embedding):
                table.padding_idx = None
        elif table.padding_idx is not None:
            rules.append(partial(_hold_padding, slot, table.weight, table.padding_idx))
        if table.max_norm is not None:
            rules.append(partial(_cap_rows, slot, table.weight, table.max_norm, table.norm_type))
            table.max_norm = None
    for name, module in net.named_modules():
        for hook in vars(module)["_forward_pre_hooks"].values():
            if isinstance(hook, SpectralNorm):
                weight, u, v = (_slot(name, f"{hook.name}_{end}") for end in ("orig", "u", "v"))
                own = {weight: getattr(module, f"{hook.name}_orig")}
                rules.append(partial(_singular_vectors, own, u, v, hook.dim, ()))
        if isinstance(module, parametrize.ParametrizationList):
            steps: list[Any] = list(module)
            for i, step in enumerate(steps):
                if {"_u", "_v"} <= dict(step.named_buffers()).keys():
                    # One original, or several, as under a weight norm.
                    own = {_slot(name, n): p for n, p in module.named_parameters(recurse=False)}
                    u, v = (_slot(name, f"{i}._{end}") for end in "uv")
                    rules.append(partial(_singular_vectors, own, u, v, step.dim, steps[:i]))
    return rules


def _slot(module: str, attribute: str) -> str:
    return f"{module}.{attribute}".lstrip(".")


def _hold_padding(slot: str, own: Tensor, row: int, values: Mapping[str, Tensor]) -> dict[str, Any]:
    if slot not in values:
        return {}
    return {slot: torch.where((torch.arange(len(own)) == row)[:, None], own, values[slot])}


def _cap_rows(
    slot: str, own: Tensor, most: float, p: float, values: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    weight = values.get(slot, own)
    norms = torch.linalg.vector_norm(weight, p, dim=1, keepdim=True)
    return {slot: weight * (most / norms.clamp_min(most))}


def _singular_vectors(
    own: Mapping[str, Tensor], u: str, v: str, dim: int, before: Any, values: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """A spectral norm divides by uᵀ W v, which is the norm only for W's own leading vectors."""
    if not own.keys() & values.keys():
        return {}
    parts = [values.get(slot, value).detach() for slot, value in own.items()]
    for step in before:
        parts = [step(*parts)]
    matrix = parts[0].movedim(dim, 0).flatten(1).nan_to_num()
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    return {u: left[:, 0], v: right[0]}


def _refuse(name: str, prefix: str, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
    if any(slot.startswith(prefix) for slot in values):
        raise UnsupportedError(
            f"The embedding {name!r} has padding_idx or max_norm, and a pruned or parametrized "
            "weight, so a draw cannot keep to them. Freeze it, or remove one of the two."
        )
    return {}
