"""A net's parameters: what a prior knows of each, and which are stochastic, trained or frozen."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Literal

import torch
from torch import Tensor, nn

from pyrouq.bnn.layers import LayerHooks, final_layers
from pyrouq.bnn.network import Network
from pyrouq.core.cached import cached_property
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


class Selection:
    """Reads a `BNN`'s `stochastic` and `frozen` against a net, which it tries on some rows `x`."""

    def __init__(self, settings: Any, network: Network, x: Any) -> None:
        self.settings, self.network, self.x = settings, network, x
        self.layers = LayerHooks(network, x, ()).layers
        self.weights = weights_of(network.module, self.layers[0].name if self.layers else None)

    @cached_property
    def stochastic(self) -> dict[str, Weight]:
        patterns = self.settings.stochastic
        if patterns is None:
            names = [name for name in self._trainable if name not in self._kept]
        else:
            names = self._named([p for p in _listed(patterns) if p != "activations"], "stochastic")
        return {name: self.weights[name] for name in names}

    @cached_property
    def trained(self) -> dict[str, Weight]:
        frozen = self.settings.frozen
        if frozen is True or (frozen is None and self.settings.pretrained):
            return {}
        names = [n for n in self._trainable if n not in self.stochastic and n not in self._kept]
        return {name: self.weights[name] for name in names}

    @cached_property
    def activations(self) -> dict[str, Weight]:
        """A multiplier for each input of each layer but the first, by the layer's name."""
        if "activations" not in _listed(self.settings.stochastic):
            return {}
        if len(self.layers) < 2:
            raise InputError("stochastic='activations' needs two linear or convolutional layers.")
        multipliers = {}
        for layer in self.layers[1:]:
            pixels = len(layer.shape) - 2
            shape = (layer.input_shape[-1 - pixels], *(1,) * pixels)
            ones = torch.ones(shape, dtype=next(iter(self.weights.values())).value.dtype)
            multipliers[layer.name] = Weight((f"{layer.name}.activation",), ones, "gain", 1)
        return multipliers

    @cached_property
    def _trainable(self) -> list[str]:
        """Parameters with `requires_grad`. Where none has it, that says nothing about any."""
        given = {} if self.settings.net is None else dict(self.settings.net.named_parameters())
        return [name for name, p in given.items() if p.requires_grad] or list(self.weights)

    @cached_property
    def _kept(self) -> list[str]:
        frozen = self.settings.frozen
        return [] if isinstance(frozen, bool) else self._named(_listed(frozen), "frozen")

    def _named(self, patterns: Sequence[Any], argument: str) -> list[str]:
        chosen = set(matching(self.weights, [p for p in patterns if p != "last"], argument))
        if "last" in patterns:
            owners = {slot: slot.rpartition(".")[0] for slot in self.network.slots}
            last = final_layers(self.network, self.x) or list(owners.values())[-1:]
            chosen |= {self.network.slots[slot] for slot, owner in owners.items() if owner in last}
        return [name for name in self.weights if name in chosen]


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


def _listed(patterns: Any) -> list[Any]:
    if patterns is None:
        return []
    return list(patterns) if isinstance(patterns, list | tuple | set) else [patterns]
