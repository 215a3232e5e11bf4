"""Bayesian neural networks."""

import copy
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

import pyro
import torch
from torch import Tensor, nn

from pyrouq import heads
from pyrouq.bnn.mlp import default_hidden, default_prior, mlp
from pyrouq.data.batch import Batch
from pyrouq.data.target import holds_labels
from pyrouq.packaged import Packaged
from pyrouq.protocols import Model
from pyrouq.runtime.isolation import isolated


@dataclass(frozen=True, eq=False)
class BNN(Model):
    """A neural network with a prior on its weights and a head on its outputs."""

    net: nn.Module | None = None
    _: KW_ONLY
    head: heads.Head | None = None
    prior: Any = None
    hidden: Sequence[int] | None = None
    standardize: bool = True

    def bind(self, x: Any, y: Any, **per_row: Any) -> "BoundBNN":
        head = self.head or (heads.Categorical() if holds_labels(y) else heads.Heteroscedastic())
        fields = Packaged.fields_for(
            self, head, x, y, per_row, dtype=torch.float32, standardize=self.standardize
        )
        rows, features = fields["batch"].x.shape
        hidden = default_hidden(rows, features) if self.hidden is None else self.hidden
        return BoundBNN(**fields, widths=(features, *hidden, fields["head"].n_outputs))


@dataclass(frozen=True, eq=False)
class BoundBNN(Packaged):
    """A `BNN` with its net sized for the data."""

    widths: tuple[int, ...]

    @cached_property
    def net(self) -> nn.Module:
        with isolated(0, self.dtype):
            return copy.deepcopy(self.source.net) or mlp(self.widths, nn.Tanh)

    @property
    def identifiable(self) -> bool:
        return False

    def forward(self, batch: Batch) -> Tensor:
        weights = {}
        for name, parameter in self.net.named_parameters():
            prior = self.source.prior or default_prior(name, tuple(parameter.shape))
            weights[name] = pyro.sample(name, prior.expand(parameter.shape).to_event())
        return self.head.extend(torch.func.functional_call(self.net, weights, batch.x))

    def start(self) -> dict[str, Tensor]:
        return {k: v.detach() for k, v in mlp(self.widths, nn.Tanh).named_parameters()}
