"""What a prior needs to know of each parameter, and how parameters are picked by name."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Literal

from torch import Tensor, nn

from pyrouq.errors import InputError

Role = Literal["weight", "bias", "gain", "embedding"]

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_NORMS = (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, nn.InstanceNorm1d, nn.InstanceNorm2d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


@dataclass(frozen=True, eq=False)
class Weight:
    """One distinct parameter of a net.

    Attributes
    ----------
    names
        Every name that it has: more than one where weights are tied.
    value
        As it was in the net.
    role
        A "gain" multiplies, as a normalisation layer's weight does, so it belongs near its value.
    fan_in
        How many inputs each unit sums.
    reads_inputs
        True for the weight of the first layer.
    """

    names: tuple[str, ...]
    value: Tensor
    role: Role
    fan_in: int
    reads_inputs: bool = False

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.value.shape)

    @cached_property
    def size(self) -> Tensor:
        """The root mean square of `value`, or 1 / √fan-in where that is all zeros."""
        size = self.value.square().mean().sqrt()
        return size.where(size > 0, self.fan_in**-0.5)

    def matches(self, pattern: str) -> bool:
        """By shell-style pattern, on its own name or on that of a module that holds it."""
        return any(fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*") for n in self.names)


def weights_of(net: nn.Module, first_layer: str | None = None) -> dict[str, Weight]:
    """The net's distinct parameters, by their first names."""
    names: dict[int, list[str]] = {}
    for name, parameter in net.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), []).append(name)
    weights = {}
    for name, parameter in net.named_parameters():
        owner, _, attribute = name.rpartition(".")
        module = net.get_submodule(owner)
        role = _role(module, attribute, parameter)
        inputs = len(parameter) if parameter.ndim == 1 else math.prod(parameter.shape[1:])
        if isinstance(module, _TRANSPOSED) and role == "weight":
            inputs = parameter.numel() // parameter.shape[1]
        first = owner == first_layer and role == "weight"
        weights[name] = Weight(tuple(names[id(parameter)]), parameter.detach(), role, inputs, first)
    return weights


def _role(module: nn.Module, attribute: str, value: Tensor) -> Role:
    if "bias" in attribute:
        return "bias"
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return "embedding"
    if isinstance(module, (*_NORMS, *BATCH_NORMS, nn.PReLU)) or value.ndim < 2:
        return "gain"
    return "weight"


def matching(weights: Mapping[str, Weight], patterns: Iterable[str], argument: str) -> list[str]:
    """The names of the weights that any pattern matches. A pattern that matches none is refused."""
    chosen = set()
    for pattern in patterns:
        found = {n for n, w in weights.items() if isinstance(pattern, str) and w.matches(pattern)}
        if not found:
            shown = ", ".join(list(weights)[:12]) + ", ..." * (len(weights) > 12)
            raise InputError(
                f"{argument} has the pattern {pattern!r}, which matches none of: {shown}. Give a "
                "parameter's name, a module's name, or a pattern such as '*.bias'."
            )
        chosen |= found
    return [name for name in weights if name in chosen]
