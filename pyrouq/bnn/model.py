"""Bayesian neural networks: the settings, and how they meet the data."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import Any

import torch
from torch import nn

from pyrouq.bnn.bound import ACTIVATIONS, BoundBNN
from pyrouq.bnn.mlp import default_hidden
from pyrouq.bnn.network import tensors_of
from pyrouq.bnn.priors.given import check_prior
from pyrouq.errors import InputError
from pyrouq.heads import Head
from pyrouq.heads.choice import check_head, default_head
from pyrouq.packaged import Packaged
from pyrouq.protocols import Model
from pyrouq.runtime.settings import require_one_of


@dataclass(frozen=True, eq=False)
class BNN(Model):
    """A neural network with a prior on its weights and a head on its outputs.

    Parameters
    ----------
    net
        Any module that returns ``(row, output)``. It is copied, never changed, and runs in eval
        mode. A tuple or dict of inputs is unpacked where its ``forward`` takes the parts. With
        none, an MLP is sized from the data.
    head
        One of `uq.heads`. With none: `Heteroscedastic` for numbers, `Categorical` for labels.
    prior
        A Pyro distribution, one of `uq.priors`, a function ``(name, shape) -> distribution``
        that may itself call `pyro.sample`, or a dict from name pattern to any of those.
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

    Examples
    --------
    >>> import pyrouq as uq, torch
    >>> x = torch.linspace(-1, 1, 20)
    >>> list(uq.BNN(hidden=[8]).bind(x, x**2).sites)
    ['0.weight', '0.bias', '2.weight', '2.bias']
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

    def __post_init__(self) -> None:
        check_head(self.head)
        check_prior(self.prior)
        require_one_of(self, "standardize", (True, False))
        require_one_of(self, "pretrained", (True, False))
        self._check_activation()
        if self.net is None:
            self._check_mlp()
        elif not isinstance(self.net, nn.Module):
            raise InputError(
                f"net={self.net!r}: give an instance of torch.nn.Module, or leave it out and give "
                "the widths of an MLP as hidden=."
            )
        elif self.hidden is not None or self.activation != "tanh":
            raise InputError("hidden= and activation= shape the default MLP: drop them, or net.")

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

    def bind(self, x: Any, y: Any, **per_row: Any) -> BoundBNN:
        """A new bound model for these data, with its net sized, copied and checked."""
        own = {} if self.net is None else tensors_of(self.net)
        double = any(t.dtype == torch.float64 and isinstance(t, nn.Parameter) for t in own.values())
        dtype = torch.float64 if double else torch.float32
        if per_row.get("groups") is not None and getattr(self.head, "outputs", None) == "probs":
            raise InputError("groups= shifts logits: drop the net's softmax, and outputs='probs'.")
        head = self.head or default_head(y, integers_are_ambiguous=self.net is not None)
        standardize = self.standardize and not self.pretrained
        fields = Packaged.fields_for(
            self,
            head,
            x,
            y,
            per_row,
            dtype=dtype,
            standardize=standardize,
            tabular=self.net is None,
            any_length=self.net is not None,
        )
        widths: tuple[int, ...] = ()
        if self.net is None:
            rows, features = fields["batch"].x.shape
            hidden = default_hidden(rows, features) if self.hidden is None else self.hidden
            widths = (features, *hidden, fields["head"].n_outputs)
        state = {
            name: t.detach().to("cpu", dtype if t.is_floating_point() else None, copy=True)
            for name, t in own.items()
        }
        return BoundBNN(**fields, widths=widths, state=state).checked()
