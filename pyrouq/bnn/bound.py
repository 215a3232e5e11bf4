"""A Bayesian neural network, sized and scaled for its data."""

import copy
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pyro
import torch
from torch import Tensor, nn

from pyrouq.bnn.checks import check_outputs, rows_are_independent
from pyrouq.bnn.layers import Anatomy
from pyrouq.bnn.mlp import default_prior, mlp
from pyrouq.bnn.network import Network, copy_with
from pyrouq.bnn.priors import Normal
from pyrouq.bnn.priors.given import Given, SharedSites, assign
from pyrouq.bnn.priors.prior import Prior
from pyrouq.bnn.weights import Weight, matching, weights_of
from pyrouq.data.batch import Batch
from pyrouq.errors import InputError
from pyrouq.packaged import Packaged
from pyrouq.protocols.layers import DropoutLayer, Layer, dropout_wrapper, layer_wrapper
from pyrouq.runtime.isolation import isolated

ACTIVATIONS: dict[str, type[nn.Module]] = {
    "tanh": nn.Tanh,
    "relu": nn.ReLU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "elu": nn.ELU,
    "softplus": nn.Softplus,
    "sigmoid": nn.Sigmoid,
}
_PROBE_ROWS = 8


@dataclass(frozen=True, eq=False)
class BoundBNN(Packaged):
    """A `BNN` bound to its training data.

    Attributes
    ----------
    widths
        Of the default MLP, inputs first. Empty for a user's net.
    state
        The one copy of a user's parameters and buffers, as they were at binding. A fit does not
        change when that net is trained further, and reloads with an untrained one.
    """

    widths: tuple[int, ...]
    state: dict[str, Tensor] = field(default_factory=dict)

    def forward(self, batch: Batch) -> Tensor:
        with SharedSites():
            values = {name: prior.sample(self.weights[name]) for name, prior in self.priors.items()}
        values |= {name: self._point(self.weights[name]) for name in self.trained}
        layers, dropouts = layer_wrapper.get(), dropout_wrapper.get()
        with self.anatomy.stepping_in(layers, dropouts) if layers or dropouts else nullcontext():
            return self.head.extend(self.network(values, batch.x))

    def _point(self, weight: Weight) -> Tensor:
        value = pyro.param(weight.name, weight.value.clone)
        if not self.pretrained:
            # With no weight decay, point weights would fit the noise and leave no doubt behind.
            decay = self._default_prior.distribution(weight).log_prob(value).sum()
            pyro.factor(f"{weight.name}_decay", decay, has_rsample=True)
        return value

    def start(self) -> dict[str, Tensor]:
        values = self._fresh_weights()
        starts: dict[str, Tensor] = {}
        for name, prior in self.priors.items():
            starts |= prior.start(self.weights[name], values[name].detach().to(self.dtype).clone())
        nodes = self.example_trace.nodes
        return {n: v for n, v in starts.items() if nodes[n]["fn"].support.check(v).all()}

    def _fresh_weights(self) -> dict[str, Tensor]:
        if self.pretrained:
            return self.state
        net = self._mlp() if self.widths else copy.deepcopy(self.network.module)
        for module in () if self.widths else net.modules():
            if reset := getattr(module, "reset_parameters", None):
                reset()
            else:
                for own in module.parameters(recurse=False):
                    own += own.std(correction=0) * torch.randn_like(own)
                    own /= 2**0.5 if own.std(correction=0) else 1
        return dict(net.named_parameters())

    def check(self) -> None:
        """Refuse a net, a pattern or a prior that does not suit, before any fit begins."""
        check_outputs(self.network, self.batch, self.head, _PROBE_ROWS)
        if not self.priors and not self.trained:
            raise InputError("net has no parameter to fit: all are frozen, or it has none.")
        _ = self.sites

    # Declarations.

    @property
    def identifiable(self) -> bool:
        return len(self.widths) == 2

    @property
    def pretrained(self) -> bool:
        """Whether `start` is already the mode, so that there is no need to search for one."""
        return self.source.pretrained

    @cached_property
    def independent_rows(self) -> bool:  # type: ignore[override]
        return bool(self.widths) or rows_are_independent(self.network, self.batch, _PROBE_ROWS)

    def layers(self) -> tuple[Layer, ...]:
        """The linear and convolutional layers, in the order that they run."""
        return self.anatomy.layers

    def dropouts(self) -> tuple[DropoutLayer, ...]:
        """The calls of the net's own dropout modules."""
        return self.anatomy.dropouts

    # The net and its parameters.

    def _mlp(self) -> nn.Module:
        activation = self.source.activation
        if isinstance(activation, nn.Module):
            return mlp(self.widths, lambda: copy.deepcopy(activation))
        return mlp(self.widths, ACTIVATIONS.get(activation, activation))

    @cached_property
    def network(self) -> Network:
        if not self.widths:
            return Network(copy_with(self.source.net, self.state))
        with isolated(0, self.dtype):
            return Network(self._mlp().requires_grad_(False).eval())

    @cached_property
    def _probe(self) -> Any:
        return (self.batch.take(slice(_PROBE_ROWS)) if self.independent_rows else self.batch).x

    @cached_property
    def anatomy(self) -> Anatomy:
        direct = [n for n, prior in self.priors.items() if prior.is_direct(self.weights[n])]
        return Anatomy(self.network, self._probe, {*direct, *self.trained})

    @cached_property
    def _layer_names(self) -> list[str]:
        """Linear and convolutional layers as they run, or else the modules with parameters."""
        ran = [layer.name for layer in Anatomy(self.network, self._probe, ()).layers]
        return ran or [slot.rpartition(".")[0] for slot in self.network.slots]

    @cached_property
    def weights(self) -> dict[str, Weight]:
        return weights_of(self.network.module, next(iter(self._layer_names), None))

    @cached_property
    def _trainable(self) -> list[str]:
        """Parameters with `requires_grad`. Where none has it, that says nothing about any."""
        given = {} if self.widths else dict(self.source.net.named_parameters())
        return [name for name, p in given.items() if p.requires_grad] or list(self.weights)

    def _named(self, patterns: Any, argument: str) -> list[str]:
        if patterns != "last":
            listed = patterns if isinstance(patterns, list | tuple | set) else [patterns]
            return matching(self.weights, listed, argument)
        slots = self.network.slots.items()
        return [name for slot, name in slots if slot.rpartition(".")[0] == self._layer_names[-1]]

    @cached_property
    def _kept(self) -> list[str]:
        frozen = self.source.frozen
        return [] if frozen is None or isinstance(frozen, bool) else self._named(frozen, "frozen")

    @cached_property
    def _default_prior(self) -> Any:
        return Given(default_prior) if self.widths else Normal()

    @cached_property
    def priors(self) -> dict[str, Prior]:
        """The prior of each stochastic parameter."""
        if self.source.stochastic is None:
            names = [name for name in self._trainable if name not in self._kept]
        else:
            names = self._named(self.source.stochastic, "stochastic")
        chosen = {name: self.weights[name] for name in names}
        return assign(self.source.prior, chosen, self._default_prior)

    @cached_property
    def trained(self) -> list[str]:
        """The parameters that are point sites."""
        if self.source.frozen is True or (self.source.frozen is None and self.pretrained):
            return []
        return [n for n in self._trainable if n not in self.priors and n not in self._kept]
