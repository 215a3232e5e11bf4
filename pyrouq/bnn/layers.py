"""Finds a net's linear, convolutional and dropout layers, and lets methods wrap their calls."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from pyrouq.bnn.network import Network
from pyrouq.protocols.layers import DropoutLayer, DropoutWrapper, Layer, LayerWrapper

_CONVOLUTIONS = {1: functional.conv1d, 2: functional.conv2d, 3: functional.conv3d}
_WEIGHTED = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
# For each kind of dropout, how many trailing axes share one mask entry.
_DROPOUTS: dict[Any, int] = {nn.Dropout: 0, nn.Dropout1d: 1, nn.Dropout2d: 2, nn.Dropout3d: 3}
_GEOMETRY = ("kernel_size", "stride", "padding", "dilation", "groups", "padding_mode")


def _stock(module: nn.Module, kinds: Collection[type[nn.Module]]) -> type[nn.Module] | None:
    """The kind whose forward the module runs. A subclass with its own may do anything."""
    return next((kind for kind in kinds if type(module).forward is kind.forward), None)


class LayerHooks:
    """The layers that ran on some rows `x`, in the order that they ran, and hooks into them.

    `sites` are the names of the parameters that are themselves latent or point sites.
    """

    def __init__(self, network: Network, x: Any, sites: Collection[str]) -> None:
        self.modules = dict(network.module.named_modules())
        calls = _calls(network, x)
        runs, uses = Counter(name for name, _ in calls), Counter(network.slots.values())
        seen: Counter[str] = Counter()
        layers, dropouts = [], []
        for name, shape in calls:
            module: Any = self.modules[name]
            seen[name] += 1
            if kind := _stock(module, _DROPOUTS):
                kept = len(shape) - _DROPOUTS[kind]
                mask = (*shape[:kept], *(1,) * _DROPOUTS[kind])
                dropouts.append(DropoutLayer(_numbered(name, seen[name]), module.p, mask))
            elif seen[name] == 1:
                own = [network.slots.get(f"{name}.{a}".lstrip(".")) for a in ("weight", "bias")]
                weight, bias = (p if p in sites else None for p in own)
                shared = runs[name] > 1 or any(uses[p] > 1 for p in own if p)
                layers.append(_layer(name, module, weight, bias, shape, shared))
        self.layers, self.dropouts = tuple(layers), tuple(dropouts)

    @contextmanager
    def intercepting(
        self, layers: LayerWrapper | None, dropouts: DropoutWrapper | None
    ) -> Iterator[None]:
        """For one pass through the net, the wrappers run in place of the modules' forward."""
        masks, seen = {d.name: d for d in self.dropouts}, Counter[str]()

        def weighted(layer: Layer, input: Tensor) -> Tensor:
            module: Any = self.modules[layer.name]
            return layers(layer, input, module.weight, module.bias)  # type: ignore[misc]

        def masked(name: str, input: Tensor) -> Tensor:
            seen[name] += 1
            call = masks.get(_numbered(name, seen[name]), masks[name])
            return dropouts(call, input)  # type: ignore[misc]

        forwards: dict[str, Callable[[Tensor], Tensor]] = {}
        if layers:
            forwards |= {layer.name: partial(weighted, layer) for layer in self.layers}
        if dropouts:
            forwards |= {name: partial(masked, name) for name in masks if name in self.modules}
        with ExitStack() as stack:
            for name, forward in forwards.items():
                vars(self.modules[name])["forward"] = forward
                stack.callback(vars(self.modules[name]).pop, "forward")
            yield


def final_layers(network: Network, x: Any) -> list[str]:
    """The layers that feed no other: one, or one for each branch of a net with several heads."""
    inputs, leaves = [], {}

    def cut(layer: Layer, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        inputs.append(input)
        leaves[layer.name] = layer.apply(input, weight, bias).detach().requires_grad_()
        return leaves[layer.name].clone()

    with LayerHooks(network, x, ()).intercepting(cut, None), torch.enable_grad():
        network({}, x)
        fed = [input.sum() for input in inputs if input.requires_grad]
        if not fed:
            return list(leaves)
        slopes = torch.autograd.grad(fed, list(leaves.values()), allow_unused=True)
    return [name for name, slope in zip(leaves, slopes, strict=True) if slope is None]


def run_layer(layer: Layer, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The wrapper that changes nothing."""
    return layer.apply(x, weight, bias)


def with_multipliers(inner: LayerWrapper, multipliers: Mapping[str, Tensor]) -> LayerWrapper:
    """Multiplies the inputs of the layers that `multipliers` names."""

    def wrapper(layer: Layer, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return inner(layer, x * multipliers.get(layer.name, 1), weight, bias)

    return wrapper


def with_stopped_gradient(inner: LayerWrapper, last: str, leading: int) -> LayerWrapper:
    """Only the `leading` outputs of the layer `last` send gradients to the layers before it."""

    def wrapper(layer: Layer, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        outputs = inner(layer, x, weight, bias)
        if layer.name != last:
            return outputs
        rest = inner(layer, x.detach(), weight, bias)[..., leading:]
        return torch.cat([outputs[..., :leading], rest], -1)

    return wrapper


def _numbered(name: str, call: int) -> str:
    return name if call == 1 else f"{name}#{call}"


def _calls(network: Network, x: Any) -> list[tuple[str, tuple[int, ...]]]:
    calls = []

    def note(name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        calls.append((name, tuple((*args, *kwargs.values())[0].shape[1:])))

    with ExitStack() as stack, torch.no_grad():
        for name, module in network.module.named_modules():
            if _stock(module, _WEIGHTED) or (_stock(module, _DROPOUTS) and module.p):
                hook = module.register_forward_pre_hook(partial(note, name), with_kwargs=True)
                stack.callback(hook.remove)
        network({}, x)
    return calls


def _layer(
    name: str, module: Any, weight: str | None, bias: str | None, inputs: Any, shared: bool
) -> Layer:
    shape = tuple(module.weight.shape)
    if isinstance(module, nn.Linear):
        return Layer(name, "linear", weight, bias, shape, inputs, functional.linear, None, shared)
    geometry = {key: getattr(module, key) for key in _GEOMETRY}
    apply = partial(_convolve, **geometry)
    return Layer(name, "conv", weight, bias, shape, inputs, apply, geometry, shared)


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, **geometry: Any) -> Tensor:
    kernel, stride, padding, dilation, groups, mode = (geometry[key] for key in _GEOMETRY)
    if mode != "zeros":
        if isinstance(padding, str):
            totals = [
                d * (k - 1) * (padding == "same") for d, k in zip(dilation, kernel, strict=True)
            ]
        else:
            totals = [2 * p for p in padding]
        sides = [side for total in reversed(totals) for side in (total // 2, total - total // 2)]
        x, padding = functional.pad(x, sides, mode), 0
    return _CONVOLUTIONS[len(kernel)](x, weight, bias, stride, padding, dilation, groups)
