"""Bayesian neural networks.

`BNN` holds the settings. `BNN.bind` sizes them for the data, which gives a `BoundBNN`, and
`BoundBNN.pyro_model` is the Pyro program that every method fits. It has no guide of its own: SVI
takes one of the general families in ``inference/guides``.
"""

import copy
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import KW_ONLY, dataclass, field, replace
from itertools import pairwise
from numbers import Integral
from typing import Any, Self

import pyro
import torch
from torch import Tensor, nn

from pyrouq.beliefs import Belief, checked_beliefs
from pyrouq.bnn.checks import (
    TRIAL_ROWS,
    check_outputs,
    output_layer,
    rows_are_coupled,
    run,
    with_features,
)
from pyrouq.bnn.default_prior import FixedPrior, ScaledPrior, default_prior
from pyrouq.bnn.extrapolation import EXTRAPOLATION, Extrapolation
from pyrouq.bnn.gp_prior import matched_prior
from pyrouq.bnn.inputs import Inputs, Ranks
from pyrouq.bnn.layers import LayerHooks, run_layer, with_multipliers, with_stopped_gradient
from pyrouq.bnn.monotone import Monotone, check_monotone
from pyrouq.bnn.network import Network, copy_with, reinitialised, tensors_of
from pyrouq.bnn.priors import FromGP, Normal, Prior, assign, check_prior
from pyrouq.bnn.weights import Selection, Weight
from pyrouq.core.cached import cached_property
from pyrouq.core.handlers import SharedSites
from pyrouq.core.isolation import isolated
from pyrouq.core.settings import require_each, require_one_of
from pyrouq.data.batch import Batch
from pyrouq.data.copies import with_copies_counted_once
from pyrouq.data.encoder import MOST_INDICATORS, Encoder
from pyrouq.data.tensors import parts_of
from pyrouq.errors import InputError, UnsupportedError
from pyrouq.heads import Gaussian, Head
from pyrouq.heads.default import check_head, fixed_head
from pyrouq.protocols import ROW, Component, Model
from pyrouq.protocols.abilities import HasLayers, HasScales
from pyrouq.protocols.kind import NET, STATISTICAL, ModelKind
from pyrouq.protocols.layers import DropoutLayer, Layer, dropout_wrapper, layer_wrapper
from pyrouq.supervised import Supervised, group_effects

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
class BNN(Model, stored_as="bnn.BNN"):
    """A neural network with a prior on its weights and a head on its outputs.

    Parameters
    ----------
    net
        Any module that returns ``(row, output)``. It is copied, never changed, and runs in eval
        mode. A tuple or dict of inputs is unpacked where its ``forward`` takes the parts. With
        none, an MLP is sized from the data.
    head
        One of `uq.heads`. With none, it is chosen from y, and a notice says so. With your own
        `net`, it is `Heteroscedastic` for numbers and `Categorical` for labels.
    prior
        A Pyro distribution, one of `uq.priors`, a function ``(name, shape) -> distribution``
        that may itself call `pyro.sample`, or a dict from name pattern to any of those. With none,
        the MLP has a normal prior whose scales a sampler learns from the data.
    stochastic
        Patterns for the parameters that get a posterior. With none, all that have
        ``requires_grad``. "last" is the last layer. "activations" is a random multiplier on each
        hidden unit (Trinh et al. 2022).
    frozen
        Whether the other parameters keep their values (True) or are trained as point estimates
        (False), or patterns for those that keep them. By default, a pretrained net's are kept.
    hidden, activation
        The widths of the MLP's hidden layers, and a name ("tanh", "relu", "gelu", "silu", "elu",
        "softplus", "sigmoid") or a module class for what follows each.
    standardize
        Whether inputs and targets are standardised. Priors are on that scale.
    pretrained
        The net is already trained: nothing is scaled, and inference starts from its weights.
    monotone
        ``{column: 1}`` where the mean rises with that column, and -1 where it falls: in every draw
        and at any input. For two classes, it is the probability of the second.
    beliefs
        A list of `uq.priors.Belief`: what the mean is at some rows.

    Examples
    --------
    >>> import pyrouq as uq, torch
    >>> x = torch.linspace(-1, 1, 20)
    >>> list(uq.BNN(hidden=[8]).bind(x, x**2).sites)
    ['0.weight', '0.bias', '2.weight', '2.bias', 'extrapolation']
    """

    net: nn.Module | None = None
    _: KW_ONLY
    head: Head | None = None
    prior: Any = None
    stochastic: str | Sequence[str] | None = None
    frozen: bool | str | Sequence[str] | None = None
    hidden: Sequence[int] | None = None
    activation: Any = "tanh"
    standardize: bool = True
    pretrained: bool = False
    monotone: Mapping[Any, int] | None = None
    beliefs: Sequence[Belief] | None = ()

    def __post_init__(self) -> None:
        check_head(self.head)
        check_prior(self.prior)
        require_one_of(self, "standardize", (True, False))
        require_one_of(self, "pretrained", (True, False))
        require_each(self, "stochastic", lambda v: isinstance(v, str), "a pattern of names")
        if not isinstance(self.frozen, bool):
            require_each(self, "frozen", lambda v: isinstance(v, str), "True, False, a pattern")
        self._check_activation()
        object.__setattr__(self, "beliefs", checked_beliefs(self.beliefs))
        if self.monotone is not None:
            self._check_monotone()
        if self.net is None:
            self._check_mlp()
        elif not isinstance(self.net, nn.Module):
            raise InputError(
                f"net={self.net!r}: give an instance of torch.nn.Module, or leave it out and give "
                "the widths of an MLP as hidden=."
            )
        elif self.hidden is not None or self.activation != "tanh":
            raise InputError("hidden= and activation= shape the default MLP: drop them, or net.")

    def _check_monotone(self) -> None:
        check_monotone(self.monotone)
        if self.monotone and (self.net is not None or isinstance(self.prior, FromGP)):
            raise UnsupportedError(
                "monotone= builds a net of its own, so it cannot hold for your net, or with "
                "FromGP. Shape it with hidden=, and with another prior."
            )

    def _check_activation(self) -> None:
        # A name can be saved, and a class cannot.
        for name, kind in ACTIVATIONS.items():
            if self.activation is kind:
                object.__setattr__(self, "activation", name)
        if not callable(self.activation):
            require_one_of(self, "activation", ACTIVATIONS)

    def _check_mlp(self) -> None:
        if self.pretrained:
            raise InputError("pretrained=True needs the trained net: uq.BNN(net, pretrained=True).")
        if self.hidden is None:
            return
        widths: Any = tuple(self.hidden) if hasattr(self.hidden, "__iter__") else (self.hidden,)
        if not all(isinstance(w, Integral) and int(w) > 0 and w is not True for w in widths):
            raise InputError(f"hidden={self.hidden!r}: give whole numbers above 0, as (16, 16).")
        object.__setattr__(self, "hidden", tuple(map(int, widths)))

    def bind(self, x: Any, y: Any, **per_row: Any) -> "BoundBNN":
        """A new bound model for these data, with its net sized, copied and checked."""
        own = {} if self.net is None else tensors_of(self.net)
        double = any(t.dtype == torch.float64 and isinstance(t, nn.Parameter) for t in own.values())
        dtype = torch.float64 if double else torch.float32
        if per_row.get("groups") is not None and getattr(self.head, "outputs", None) == "probs":
            raise InputError("groups= shifts logits: drop the net's softmax, and outputs='probs'.")
        head, standardize = self.head, self.standardize and not self.pretrained
        if head is None and (self.net is not None or not standardize or y is None):
            head = fixed_head(y, own_net=self.net is not None)
        fields = Supervised.fields_for(
            self,
            head,
            x,
            y,
            per_row,
            dtype=dtype,
            standardize=standardize,
            tabular=self.net is None,
            any_length=self.net is not None,
            coded=self.net is None,
            flexible=self.net is None and self.hidden != (),
        )
        if self.net is None:
            return BoundBNN(**fields, **self._mlp_fields(x, **fields)).checked()
        state = {
            name: t.detach().to("cpu", dtype if t.is_floating_point() else None, copy=True)
            for name, t in own.items()
        }
        return BoundBNN(**fields, widths=(), state=state, constrained=True).checked()

    def _mlp_fields(
        self, x: Any, encoder: Encoder, batch: Batch, head: Head, **_: Any
    ) -> dict[str, Any]:
        """Ranks, learnt scales and extrapolation are for a user who says nothing of the weights."""
        hidden, monotone = self.hidden, None
        if self.monotone:
            monotone = Monotone.learn(self.monotone, x, encoder, batch, head, linear=hidden == ())
        if hidden is None and isinstance(self.prior, FromGP):
            hidden = (32 if len(encoder.names) == 1 else 96,)
        elif hidden is None:
            # Where every column is monotone, a net would have nothing to read.
            hidden = () if monotone and not monotone.modulated else _default_hidden(batch.n_rows)
        outputs = head.n_outputs + (monotone.n_modulations if monotone else 0)
        ours = self.prior is None and self.stochastic is None and self.frozen is None
        inputs = Inputs(encoder, Ranks.learn(encoder, batch) if ours and hidden else None)
        extrapolation = None
        if ours and hidden and self.standardize and not head.not_a_likelihood:
            seen = monotone.hidden(batch) if monotone else batch
            extrapolation = Extrapolation.learn(encoder, seen, head, outputs)
        return {
            "extrapolation": extrapolation,
            "widths": (len(inputs.sources), *hidden, outputs),
            "monotone": monotone,
            "ranks": inputs.ranks,
            "mlp_prior": default_prior(inputs, len(hidden) + 1, batch.n_rows, scaled=ours),
        }


@dataclass(frozen=True, eq=False)
class BoundBNN(Supervised, HasLayers, HasScales, stored_as="bnn.BoundBNN"):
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
    constrained
        Whether draws keep to padding rows and norms. False only in files whose draws did not.
    ranks, mlp_prior, extrapolation
        The default MLP's added inputs, and its prior where the user gave none: on the weights, and
        on the mean beyond the inputs' range.
    monotone, gp_prior
        What ``monotone=`` and a `FromGP` prior come to on these data.
    """

    widths: tuple[int, ...]
    state: dict[str, Tensor] = field(default_factory=dict)
    coupled: bool = False
    constrained: bool = False
    ranks: Ranks | None = None
    mlp_prior: FixedPrior = field(default_factory=FixedPrior)
    monotone: Monotone | None = field(default=None, kw_only=True)
    gp_prior: Prior | None = field(default=None, kw_only=True)
    extrapolation: Extrapolation | None = field(default=None, kw_only=True)

    def pyro_model(self, batch: Batch, observe: bool) -> Tensor:
        """The Pyro program. It returns the outputs f, ``(row, output)``.

        w ~ prior
        fᵢ = net(xᵢ; w) + the effects of row i's groups + a shift if xᵢ is beyond the data
        yᵢ ~ head(fᵢ), such as Normal(mean = fᵢ₀, sd from fᵢ₁)
        """
        with SharedSites():
            weights = {name: prior.sample(weight) for name, (weight, prior) in self.priors.items()}
        weights |= {name: self._point_estimate(w) for name, w in self.selection.trained.items()}
        f = self._run_net(weights, self.monotone.hidden(batch) if self.monotone else batch, observe)
        if self.extrapolation:
            f = self.extrapolation.added(f, batch)
        if self.groups:
            f = f + group_effects(self.groups, batch.groups, f.shape[-1])
        f = self.head.extend(f)  # Samples the head's own sites, such as a constant noise sd.
        if self.monotone:
            f = self.monotone.sample(f, batch)
        if observe:
            with pyro.plate(ROW, batch.n_rows):
                self.observe(f, batch)
        return f

    def program(self, batch: Batch) -> None:
        with self.believing():
            if self.noisy_inputs:
                self.noisy_inputs.program(self, batch)
            else:
                self.pyro_model(batch, observe=True)

    def forward(self, batch: Batch) -> Tensor:
        return self.pyro_model(batch, observe=False)

    def observe(self, outputs: Tensor, batch: Batch) -> None:
        super().observe(self.with_curves(outputs, batch), batch)

    def component(self, outputs: Tensor, batch: Batch) -> Component:
        return super().component(self.with_curves(outputs, batch), batch)

    def with_curves(self, outputs: Tensor, batch: Batch) -> Tensor:
        """The head's outputs, from those of `forward`."""
        return self.monotone.apply(outputs, batch) if self.monotone else outputs

    def _run_net(self, weights: Mapping[str, Tensor], batch: Batch, training: bool) -> Tensor:
        """``net(x; weights)``, with whatever the method or the settings put round its layers."""
        layers, dropouts = layer_wrapper.get(), dropout_wrapper.get()
        # A method that wraps the layers needs to see the first one's inputs in full.
        looks_up = bool(self.widths) and not (self._inputs.plain or layers or dropouts)
        if looks_up:
            layers = self._looking_up
        if training and self.head.n_leading is not None:
            last = self.hooks.layers[-1].name
            layers = with_stopped_gradient(layers or run_layer, last, self.head.n_leading)
        if noisy := self.selection.activations:
            multipliers = {layer: weights[weight.name] for layer, weight in noisy.items()}
            layers = with_multipliers(layers or run_layer, multipliers)
        if "features" in batch.extras and not (layers or dropouts):
            return self.network.call_layer(
                self._fitted_last_layer, weights, batch.extras["features"]
            )
        with self.hooks.intercepting(layers, dropouts) if layers or dropouts else nullcontext():
            outputs = self.network(weights, batch.x if looks_up else self._inputs_of(batch))
        return outputs if batch.shared is None else outputs[batch.extras["row"]]

    def _looking_up(self, layer: Layer, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        run = self._inputs.linear if layer is self.hooks.layers[0] else layer.apply
        return run(x, weight, bias)

    def _inputs_of(self, batch: Batch) -> Any:
        """What the net is called with."""
        if self.widths:
            return self._inputs.dense(batch.x)
        return batch.x if batch.shared is None else batch.shared

    def _point_estimate(self, weight: Weight) -> Tensor:
        value = pyro.param(weight.name, weight.value.clone)
        if not self.pretrained:
            # With no weight decay, point weights would fit the noise and leave no uncertainty.
            decay = self._default_prior.distribution(weight).log_prob(value).sum()
            pyro.factor(f"{weight.name}_decay", decay, has_rsample=True)
        return value

    # Starting values, and the checks at binding.

    def start(self) -> dict[str, Tensor]:
        if self.pretrained:
            values = self.state
        else:
            net = self._mlp() if self.widths else reinitialised(self.network.module)
            values = dict(net.named_parameters())
        starts = self.extrapolation.start() if self.extrapolation else {}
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
            check_outputs(
                bound.network, bound._inputs_of(bound._trial), bound._trial.n_rows, self.head
            )
            bound = replace(bound, batch=bound.prepared(self.batch))
        if bound.kind.overfits and not (bound.coupled or bound.pretrained):
            bound = replace(bound, batch=with_copies_counted_once(bound.batch, bound.target))
        if isinstance(self.source.prior, FromGP):
            bound = replace(bound, gp_prior=bound._matched_to(self.source.prior.kernel))
        if not bound.priors and not bound.selection.trained:
            raise InputError("net has no parameter to fit: all are frozen, or it has none.")
        if self.head.n_leading is not None and bound._output_layer is None:
            raise InputError("faithful=True needs a net that ends in one nn.Linear: try beta=0.5.")
        bound = (bound._for_noisy_inputs() if bound.noisy_inputs else bound).with_beliefs()
        _ = bound.sites
        return bound

    def _for_noisy_inputs(self) -> Self:
        if self.coupled or self.monotone or self.head.n_leading is not None:
            raise UnsupportedError(
                "x_sd= in a fit cannot move the inputs of monotone curves, of a faithful head or "
                "of coupled rows. Drop one of the two."
            )
        head, noisy = self.head, self.noisy_inputs
        gaussian = type(head) is Gaussian and not head.multiplicative and head.n_outputs == 1
        linear = len(self.widths) == 2 and self.ranks is None
        return replace(self, noisy_inputs=noisy and replace(noisy, integrated=gaussian and linear))

    def _matched_to(self, kernel: Any) -> Prior:
        x, names = (
            self._inputs_of(self.batch.take(slice(None, None, 1 + len(self.index) // 5000))),
            self.encoder.names,
        )
        if not isinstance(x, Tensor) or x.shape[1:] != (len(names),) or not x.is_floating_point():
            raise UnsupportedError("FromGP needs a net whose input is one (row, column) table.")
        unit = torch.tensor(self.encoder.scale, dtype=torch.float64).expand(len(names))
        gram = kernel.gram(names, unit, x.double())
        return matched_prior(self.network, x, gram, self.selection.stochastic)

    def prepared(self, batch: Batch) -> Batch:
        """A graph is kept whole, and features that no weight changes serve all the draws."""
        if self.extrapolation:
            features = self.extrapolation.features(batch.x)
            return batch.with_extras(**{EXTRAPOLATION: features})
        if self.coupled and not isinstance(batch.x, Tensor):
            rows = torch.arange(len(run(self.network, batch.x)))
            return batch._replace(x=None, shared=batch.x).with_extras(row=rows)
        if not self.widths:
            run(self.network, batch.x if self.coupled else batch.take(slice(TRIAL_ROWS)).x)
        if self._fitted_last_layer is None:
            return batch
        return with_features(batch, self.network, self.hooks, self._fitted_last_layer)

    def for_training(self, batch: Batch) -> Batch:
        """Streamed rows count as inside the range, which is that of a large sample of them."""
        extras = {k: v for k, v in batch.extras.items() if k != EXTRAPOLATION}
        return batch._replace(extras=extras)

    # For methods.

    @property
    def kind(self) -> ModelKind:
        """With no hidden layer, it is a generalised linear model."""
        return STATISTICAL if len(self.widths) == 2 and not self.head.has_symmetries else NET

    @property
    def uninformed(self) -> tuple[str, ...]:
        return (EXTRAPOLATION,) if self.extrapolation and not self.beliefs else ()

    @property
    def is_linear(self) -> bool:
        """Whether the head's outputs are linear in the encoded inputs."""
        return len(self.widths) == 2 and not self.has_curves

    @property
    def has_curves(self) -> bool:
        return self.monotone is not None and any(c.n_steps > 1 for c in self.monotone.curves)

    @property
    def has_kinks(self) -> bool:
        return self.head.has_kinks

    @property
    def pretrained(self) -> bool:
        return self.source.pretrained

    @property
    def independent_rows(self) -> bool:
        return not self.coupled

    @property
    def multiplications(self) -> int:
        return (
            0 if self._fitted_last_layer else sum(layer.multiplications for layer in self.layers())
        )

    @property
    def skipped_weights(self) -> int:
        coded = (c for c in self.encoder.columns if c.name in self.encoder.coded)
        return sum((len(c.levels) - MOST_INDICATORS) * self.widths[1] * 9 // 10 for c in coded)

    def with_free_scales(self) -> Self:
        prior = self.mlp_prior
        if not isinstance(prior, ScaledPrior) or prior.held is None:
            return self
        return replace(self, mlp_prior=replace(prior, held=None))

    def with_held_scales(self, draws: Mapping[str, Tensor] | None) -> Self:
        prior = self.mlp_prior
        if not isinstance(prior, ScaledPrior) or (draws is None and prior.held is not None):
            return self
        weights = [] if draws is None else list(self.selection.weights.values())
        return replace(self, mlp_prior=prior.holding(weights, draws or {}))

    def layers(self) -> tuple[Layer, ...]:
        return self.hooks.layers

    def dropouts(self) -> tuple[DropoutLayer, ...]:
        return self.hooks.dropouts

    def constant_data(self) -> dict[str, tuple[Tensor, bool]]:
        parts = parts_of(
            self.batch.x if self.batch.shared is None else self.batch.shared, "x"
        ).items()
        dense = {k: t for k, t in parts if isinstance(t, Tensor) and t.layout == torch.strided}
        return {k: (t, t.shape[:1] == (self.batch.n_rows,)) for k, t in dense.items()}

    # The net and its parameters.

    def _mlp(self) -> nn.Module:
        """Linear layers of these widths, with an activation between each two."""
        given = self.source.activation
        layers: list[nn.Module] = []
        for pair in pairwise(self.widths):
            layers.append(nn.Linear(*pair))
            is_module = isinstance(given, nn.Module)
            layers.append(copy.deepcopy(given) if is_module else ACTIVATIONS.get(given, given)())
        return nn.Sequential(*layers[:-1])

    @cached_property
    def network(self) -> Network:
        if not self.widths:
            return Network(copy_with(self.source.net, self.state), self.constrained)
        with isolated(0, self.dtype):
            return Network(self._mlp().requires_grad_(False).eval())

    @cached_property
    def _inputs(self) -> Inputs:
        return Inputs(self.encoder, self.ranks)

    @cached_property
    def _trial(self) -> Batch:
        return self.batch if self.coupled else self.batch.take(slice(TRIAL_ROWS))

    @cached_property
    def selection(self) -> Selection:
        return Selection(self.source, self.network, self._inputs_of(self._trial))

    @cached_property
    def hooks(self) -> LayerHooks:
        direct = [name for name, (weight, prior) in self.priors.items() if prior.is_direct(weight)]
        return LayerHooks(
            self.network, self._inputs_of(self._trial), {*direct, *self.selection.trained}
        )

    @cached_property
    def _output_layer(self) -> Layer | None:
        return output_layer(self.network, self.hooks, self._inputs_of(self._trial))

    @cached_property
    def _fitted_last_layer(self) -> Any:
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
        return self.mlp_prior if self.widths else Normal()

    @cached_property
    def priors(self) -> dict[str, tuple[Weight, Prior]]:
        """Each stochastic parameter and multiplier, with its prior."""
        weights = self.selection.stochastic
        every = weights | {w.name: w for w in self.selection.activations.values()}
        defaults = {name: self._default_prior if name in weights else Normal() for name in every}
        chosen = defaults | assign(self.gp_prior or self.source.prior, every)
        return {name: (weight, chosen[name]) for name, weight in every.items()}


def _default_hidden(n_rows: int) -> tuple[int, ...]:
    """The widths of the hidden layers. For the same cost, depth gains more than width does."""
    if n_rows < 250:
        return (16, 16)
    return (16, 16, 16) if n_rows < 10_000 else (32, 32, 32)
