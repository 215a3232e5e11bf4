"""A Bayesian neural network, sized and scaled for its data."""

import copy
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import pyro
import torch
from torch import Tensor, nn

from pyrouq.bnn.checks import (
    TRIAL_ROWS,
    check_outputs,
    mention_copies,
    output_layer,
    rows_are_coupled,
    run,
)
from pyrouq.bnn.effects import group_effects
from pyrouq.bnn.features import features_of, inputs_of, with_features
from pyrouq.bnn.layers import Anatomy, run_layer, with_multipliers, with_stopped_gradient
from pyrouq.bnn.mlp import default_prior, mlp
from pyrouq.bnn.network import Network, copy_with, reinitialised
from pyrouq.bnn.priors import Normal
from pyrouq.bnn.priors.given import Given, SharedSites, assign
from pyrouq.bnn.priors.prior import Prior
from pyrouq.bnn.selection import Selection
from pyrouq.bnn.weights import Weight
from pyrouq.data.batch import Batch
from pyrouq.data.plain import parts_of
from pyrouq.errors import InputError
from pyrouq.packaged import Packaged
from pyrouq.protocols.layers import DropoutLayer, Layer, dropout_wrapper, layer_wrapper, wrapping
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
    coupled
        Whether a row's outputs depend on other rows, as in a graph.
    """

    widths: tuple[int, ...]
    state: dict[str, Tensor] = field(default_factory=dict)
    coupled: bool = False

    def forward(self, batch: Batch) -> Tensor:
        with SharedSites():
            values = {name: prior.sample(weight) for name, (weight, prior) in self.priors.items()}
        values |= {name: self._point(weight) for name, weight in self.selection.trained.items()}
        outputs = self._run(values, batch)
        if self.groups:
            outputs = outputs + group_effects(self.groups, batch.groups, outputs.shape[-1])
        return self.head.extend(outputs)

    def _run(self, values: Mapping[str, Tensor], batch: Batch) -> Tensor:
        layers, dropouts = layer_wrapper.get(), dropout_wrapper.get()
        if noisy := self.selection.activations:
            multipliers = {layer: values[weight.name] for layer, weight in noisy.items()}
            layers = with_multipliers(layers or run_layer, multipliers)
        if (features := features_of(batch)) is not None and not (layers or dropouts):
            return self.network.call_part(self._only_layer, values, features)
        with self.anatomy.stepping_in(layers, dropouts) if layers or dropouts else nullcontext():
            outputs = self.network(values, inputs_of(batch))
        return outputs if batch.shared is None else outputs[batch.x]

    def _point(self, weight: Weight) -> Tensor:
        value = pyro.param(weight.name, weight.value.clone)
        if not self.pretrained:
            # With no weight decay, point weights would fit the noise and leave no doubt behind.
            decay = self._default_prior.distribution(weight).log_prob(value).sum()
            pyro.factor(f"{weight.name}_decay", decay, has_rsample=True)
        return value

    def program(self, batch: Batch) -> None:
        if self.head.n_leading is None:
            return super().program(batch)
        inner, last = layer_wrapper.get() or run_layer, self.layers()[-1].name
        with wrapping(with_stopped_gradient(inner, last, self.head.n_leading)):
            return super().program(batch)

    def start(self) -> dict[str, Tensor]:
        if self.pretrained:
            values = self.state
        else:
            net = self._mlp() if self.widths else reinitialised(self.network.module)
            values = dict(net.named_parameters())
        starts: dict[str, Tensor] = {}
        for name, (weight, prior) in self.priors.items():
            value = values.get(name, weight.value).detach().to(self.dtype, copy=True)
            starts |= prior.start(weight, value)
        nodes = self.example_trace.nodes
        return {n: v for n, v in starts.items() if nodes[n]["fn"].support.check(v).all()}

    def checked(self) -> Self:
        """The model once its net has been tried on the data. What does not suit is refused."""
        bound = self
        if not self.widths:
            bound = replace(self, coupled=rows_are_coupled(self.network, self.batch))
            check_outputs(bound.network, inputs_of(bound._trial), bound._trial.n_rows, self.head)
            bound = replace(bound, batch=bound.prepared(self.batch))
        elif isinstance(self.batch.x, Tensor):
            mention_copies(self.batch, self.head)
        if not bound.priors and not bound.selection.trained:
            raise InputError("net has no parameter to fit: all are frozen, or it has none.")
        if self.head.n_leading is not None and bound._output_layer is None:
            raise InputError("faithful=True needs a net that ends in one nn.Linear: try beta=0.5.")
        _ = bound.sites
        return bound

    def prepared(self, batch: Batch) -> Batch:
        """A graph is kept whole, and a frozen body is run once and not once for each draw."""
        if self.coupled and not isinstance(batch.x, Tensor):
            return batch._replace(x=torch.arange(len(run(self.network, batch.x))), shared=batch.x)
        if not self.widths:
            run(self.network, batch.x if self.coupled else batch.take(slice(TRIAL_ROWS)).x)
        if self._only_layer is None:
            return batch
        return with_features(batch, self.network, self.anatomy, self._only_layer)

    # Declarations.

    @property
    def identifiable(self) -> bool:
        return len(self.widths) == 2 and not self.head.has_symmetries

    @property
    def pretrained(self) -> bool:
        return self.source.pretrained

    @property
    def independent_rows(self) -> bool:
        return not self.coupled

    @property
    def multiplications(self) -> int:
        return 0 if self._only_layer else sum(layer.multiplications for layer in self.layers())

    def layers(self) -> tuple[Layer, ...]:
        return self.anatomy.layers

    def dropouts(self) -> tuple[DropoutLayer, ...]:
        return self.anatomy.dropouts

    def constant_data(self) -> dict[str, tuple[Tensor, bool]]:
        parts = parts_of(inputs_of(self.batch), "x").items()
        dense = {k: t for k, t in parts if isinstance(t, Tensor) and t.layout == torch.strided}
        return {k: (t, t.shape[:1] == (self.batch.n_rows,)) for k, t in dense.items()}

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
    def _trial(self) -> Batch:
        return self.batch if self.coupled else self.batch.take(slice(TRIAL_ROWS))

    @cached_property
    def selection(self) -> Selection:
        return Selection(self.source, self.network, inputs_of(self._trial))

    @cached_property
    def anatomy(self) -> Anatomy:
        direct = [name for name, (weight, prior) in self.priors.items() if prior.is_direct(weight)]
        return Anatomy(self.network, inputs_of(self._trial), {*direct, *self.selection.trained})

    @cached_property
    def _output_layer(self) -> Layer | None:
        return output_layer(self.network, self.anatomy, inputs_of(self._trial))

    @cached_property
    def _only_layer(self) -> Any:
        """The name of the output layer, where a user's net is frozen but for that."""
        fitted = {*self.priors, *self.selection.trained}
        if self.widths or self.coupled or fitted >= set(self.selection.weights):
            return None
        last = self._output_layer
        return (
            last.name if last and fitted <= {f"{last.name}.weight", f"{last.name}.bias"} else None
        )

    @cached_property
    def _default_prior(self) -> Any:
        return Given(default_prior) if self.widths else Normal()

    @cached_property
    def priors(self) -> dict[str, tuple[Weight, Prior]]:
        """Each stochastic parameter and multiplier, with its prior."""
        weights = self.selection.stochastic
        every = weights | {w.name: w for w in self.selection.activations.values()}
        defaults = {name: self._default_prior if name in weights else Normal() for name in every}
        chosen = defaults | assign(self.source.prior, every)
        return {name: (weight, chosen[name]) for name, weight in every.items()}
