"""A net's inner representation of its inputs."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pyrouq.bnn.bound import BoundBNN
from pyrouq.data.plain import plain_tensors
from pyrouq.errors import InputError
from pyrouq.fitting import Fit
from pyrouq.prediction.arguments import check_choice
from pyrouq.runtime.isolation import isolated, validation


def layer_features(source: Any, layer: str | None = None) -> Callable[[Any], np.ndarray]:
    """A function from inputs to what one layer of a net makes of them.

    Parameters
    ----------
    source
        A torch module, or the fit of a `BNN`. A fit uses one set of weights: an approximation's
        mean, or else its last draw, since hidden units mean different things in different chains.
    layer
        The name of a submodule, whose output is taken. By default, the last linear layer's input.

    Examples
    --------
    >>> net = nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 3))
    >>> layer_features(net)(np.zeros((4, 2))).shape
    (4, 5)
    """
    net, run = _of_module(source) if isinstance(source, nn.Module) else _of_fit(source)
    modules = {name: module for name, module in net.named_modules() if name or layer is None}
    if layer is None:
        watched = [module for module in modules.values() if isinstance(module, nn.Linear)]
    else:
        watched = [modules[check_choice(layer, "layer", modules)]]

    def features(x: Any) -> np.ndarray:
        seen: list[Tensor] = []

        def keep(module: nn.Module, inputs: Any, output: Any) -> None:
            value = inputs if layer is None else output
            seen[:] = [(value[0] if isinstance(value, tuple) else value).clone()]

        hooks = [module.register_forward_hook(keep) for module in watched]
        try:
            with torch.no_grad():
                run(x)
        finally:
            for hook in hooks:
                hook.remove()
        if not seen:
            raise InputError(f"layer={layer!r} did not run: name one of {list(modules)} that does.")
        return seen[0].reshape(len(seen[0]), -1).double().numpy()

    return features


def _of_module(source: nn.Module) -> tuple[nn.Module, Callable[[Any], Any]]:
    net = copy.deepcopy(source).cpu().eval()
    dtype = next((p.dtype for p in net.parameters()), torch.float32)
    return net, lambda x: net(plain_tensors(x, dtype, "x"))


def _of_fit(fit: Any) -> tuple[nn.Module, Callable[[Any], Any]]:
    if not (isinstance(fit, Fit) and isinstance(bound := fit.bound, BoundBNN)):
        raise InputError("source must be a torch module, or the fit of a uq.BNN.")
    average = fit.draws.kind == "approximation"
    draw = dict(fit.draws.points)
    for name, value in fit.draws.draws.items():
        if not name.startswith("_"):
            draw[name] = value.mean((0, 1)) if average else value[0, -1]

    def run(x: Any) -> Tensor:
        with isolated(0, bound.dtype), validation(False):
            return bound.outputs(draw, bound.encode(x))

    return bound.network.module, run
