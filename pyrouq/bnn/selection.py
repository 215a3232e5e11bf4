"""Which of a net's parameters are stochastic, which are trained, and which stay as they are."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch

from pyrouq.bnn.layers import Anatomy, final_layers
from pyrouq.bnn.network import Network
from pyrouq.bnn.weights import Weight, matching, weights_of
from pyrouq.errors import InputError


class Selection:
    """Reads a `BNN`'s `stochastic` and `frozen` against a net, which it tries on some rows `x`."""

    def __init__(self, settings: Any, network: Network, x: Any) -> None:
        self.settings, self.network, self.x = settings, network, x
        self.layers = Anatomy(network, x, ()).layers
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


def _listed(patterns: Any) -> list[Any]:
    if patterns is None:
        return []
    return list(patterns) if isinstance(patterns, list | tuple | set) else [patterns]
