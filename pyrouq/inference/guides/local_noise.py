"""Handlers that give each row its own noise in a net's weights, for quieter gradients."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Self

import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor

from pyrouq.core.handlers import Message
from pyrouq.inference.guides.family import NORMAL
from pyrouq.protocols.layers import Layer, wrapping


class _Layerwise(Messenger):
    """Steps in at the layers whose weights the guide drew from independent normals."""

    def __enter__(self) -> Self:
        self.normals: dict[str | None, tuple[Tensor, Tensor]] = {}
        self._stack = ExitStack()
        self._stack.enter_context(wrapping(self._layer))
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._stack.close()

    def _pyro_post_sample(self, msg: Message) -> None:
        if NORMAL in msg["infer"]:
            self.normals[msg["name"]] = msg["infer"][NORMAL]

    def _layer(self, layer: Layer, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # Noise that is drawn for each use of a weight would untie its uses.
        if layer.weight not in self.normals or layer.shared or x.ndim < 2:
            return layer.apply(x, weight, bias)
        return self.noisy(layer, x, weight, bias)

    def noisy(self, layer: Layer, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        raise NotImplementedError


class LocalReparameterization(_Layerwise):
    def noisy(self, layer: Layer, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        loc, scale = self.normals[layer.weight]
        bias_var = None
        if layer.bias in self.normals:
            bias, bias_var = self.normals[layer.bias][0], self.normals[layer.bias][1] ** 2
        mean, var = layer.apply(x, loc, bias), layer.apply(x**2, scale**2, bias_var)
        return mean + (var + 1e-16).sqrt() * torch.randn(
            mean.shape, dtype=mean.dtype, device=mean.device
        )


class Flipout(_Layerwise):
    def noisy(self, layer: Layer, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        loc = self.normals[layer.weight][0]
        shift = None
        if layer.bias in self.normals:
            bias, shift = self.normals[layer.bias][0], bias - self.normals[layer.bias][0]
        change = layer.apply(x * _signs(layer, x), weight - loc, shift)
        return layer.apply(x, loc, bias) + change * _signs(layer, change)


def _signs(layer: Layer, like: Tensor) -> Tensor:
    """±1 for each row and each unit or channel."""
    axis = like.ndim - 1 if layer.kind == "linear" else 1
    shape = [size if i in (0, axis) else 1 for i, size in enumerate(like.shape)]
    return 1 - 2 * (torch.rand(shape, device=like.device) < 0.5).to(like.dtype)


def local_reparameterization(model: Callable[..., Any]) -> Callable[..., Any]:
    """`model`, a BNN, drawing each layer's outputs in place of its weights (Kingma et al. 2015).

    For use with a `MeanField` guide. It is unbiased for linear layers on flat rows. A convolution's
    positions get independent noise, which is an approximation.

    Examples
    --------
    >>> import pyro, pyrouq as uq, torch
    >>> x, model = torch.linspace(-1, 1, 20), uq.BNN(hidden=[4])
    >>> with pyro.get_param_store().scope():
    ...     pair = local_reparameterization(model), uq.guides.MeanField()(model)
    ...     pyro.infer.Trace_ELBO().loss(*pair, x, x**2) > 0
    True
    """
    return LocalReparameterization()(model)


def flipout(model: Callable[..., Any]) -> Callable[..., Any]:
    """`model`, a BNN, flipping the signs of the weights' noise for each row (Wen et al. 2018).

    For use with a `MeanField` guide. It is unbiased for linear and convolutional layers.

    Examples
    --------
    >>> import pyro, pyrouq as uq, torch
    >>> x, model = torch.linspace(-1, 1, 20), uq.BNN(hidden=[4])
    >>> with pyro.get_param_store().scope():
    ...     pyro.infer.Trace_ELBO().loss(flipout(model), uq.guides.MeanField()(model), x, x**2) > 0
    True
    """
    return Flipout()(model)
