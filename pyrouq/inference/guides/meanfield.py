"""The mean-field guide, which a `uq.BNN` gets under SVI, and its low-variance gradient estimators.

Local reparameterisation and Flipout give each row its own noise in the weights.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Self

import pyro
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor

from pyrouq.core.handlers import Message
from pyrouq.inference.guides.family import NORMAL, Family, Sample, Start, standard_normal
from pyrouq.protocols.layers import Layer, wrapping


@dataclass(frozen=True)
class MeanField(Family, stored_as="guides.MeanField"):
    """Independent normals: z = μ + σ ε. On a net, this is Bayes by backprop (Blundell et al. 2015).

    Where sites are correlated, its sds are too small.

    Examples
    --------
    >>> import pyro, pyro.distributions as dist
    >>> def model():
    ...     pyro.sample("rate", dist.Gamma(3.0, 2.0))
    >>> with pyro.get_param_store().scope():
    ...     list(MeanField()(model)())
    ['rate']
    """

    name = "meanfield"

    def push(self, noise: Tensor, start: Start) -> Sample:
        """All the weights z = μ + σ ε, for `noise` ε, and log q(z) = log N(ε; 0, I) − Σ log σ."""
        # The parameters are offsets from the start, so they begin at zero.
        shift = pyro.param("guide.loc", lambda: torch.zeros_like(start.unit))
        stretch = pyro.param("guide.log_scale", lambda: torch.zeros_like(start.unit))
        loc, log_scale = start.centres[0] + start.unit * shift, start.sd.log() + stretch
        scale = log_scale.exp()
        z = loc + scale * noise
        log_q = standard_normal(noise).log_prob(noise) - log_scale.sum()
        return Sample(z, log_q, normal=(loc, scale))

    def centred_at(self, centre: Tensor, start: Start) -> dict[str, Tensor]:
        """The parameters that begin it at another place than `start`'s."""
        return {"guide.loc": (centre - start.centres[0]) / start.unit}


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


class _Layerwise(Messenger):
    """Takes over the layers whose weights the guide drew from independent normals."""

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
        noise = torch.randn(mean.shape, dtype=mean.dtype, device=mean.device)
        return mean + (var + 1e-16).sqrt() * noise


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
