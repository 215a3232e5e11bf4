"""The prior of the default MLP: w ~ Normal(0, width × scale), with scales that samplers learn.

A learnt scale has no useful mode, and the methods that work layer by layer need each weight to be
a site of its own. So only samplers get the scales as latent sites. For the others they are held,
at 1 or at a sampler's estimates, and the prior is a plain normal.
"""

import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from pyrouq.bnn.inputs import Inputs
from pyrouq.bnn.priors import Prior, sample_whole
from pyrouq.bnn.weights import Weight

FIRST = "0.weight"
_ROW_PRECISION = 4.0  # A guess, on the standardised scale. It shapes the sites, and not the prior.


@dataclass(frozen=True, eq=False)
class FixedPrior(Prior, stored_as="bnn.FixedPrior"):
    """N(0, 1), narrowed where a unit sums so many inputs that it would always be saturated.

    The first layer narrows faster, as among many columns most say little.

    Attributes
    ----------
    n_columns
        The first layer's fan-in: a category is one input, since a row has only one of its levels.
        With None, each feature counts.
    """

    n_columns: int | None = None

    def width(self, weight: Weight) -> float:
        if weight.role != "weight":
            return 1.0
        if weight.name != FIRST:
            return min(math.sqrt(16 / weight.fan_in), 1.0)
        n = self.n_columns or weight.fan_in
        return min(max(8 / n, math.sqrt(2 / n)), 1.0)

    def distribution(self, weight: Weight) -> Any:
        return dist.Normal(0.0, self.width(weight))

    def sample(self, weight: Weight) -> Tensor:
        return sample_whole(weight.name, self.distribution(weight), weight.shape)


@dataclass(frozen=True, eq=False, kw_only=True)
class ScaledPrior(FixedPrior):
    """A `FixedPrior` whose widths are multiplied by scales.

    Attributes
    ----------
    held
        The scales of each weight, which are 1 where it has none. None where they are latent.
    """

    held: dict[str, Tensor] | None = field(default_factory=dict)

    @abstractmethod
    def hyperpriors(self, weight: Weight) -> dict[str, tuple[Any, tuple[int, ...]]]:
        """The distribution and shape of each positive site of a weight, by name."""

    @abstractmethod
    def scale(self, weight: Weight, *sites: Tensor) -> Tensor:
        """From one draw of those sites, what broadcasts to the weight's shape."""

    def raw_sd(self, sd: Tensor) -> Any:
        """The sd of the latent site that a weight of this sd is a multiple of."""
        return 1.0

    def report(self, weight: Weight, *sites: Tensor) -> None:
        """Add whatever is worth reading of those sites to the posterior."""

    def holding(self, weights: list[Weight], draws: Mapping[str, Tensor]) -> Self:
        """With the scales held at their geometric means over ``(chain, draw, ...)``.

        The data fix the product of the layers' scales, which plain means would overstate.
        """
        held = {}
        for weight in weights:
            if sites := [draws[name].flatten(0, 1) for name in self.hyperpriors(weight)]:
                scales = torch.vmap(lambda *one, w=weight: self.scale(w, *one))(*sites)
                held[weight.name] = scales.log().mean(0).exp()
        return replace(self, held=held)

    def is_direct(self, weight: Weight) -> bool:
        return self.held is not None or not self.hyperpriors(weight)

    def distribution(self, weight: Weight) -> Any:
        return dist.Normal(0.0, self.width(weight) * (self.held or {}).get(weight.name, 1.0))

    def sample(self, weight: Weight) -> Tensor:
        if self.is_direct(weight):
            return super().sample(weight)
        sites = [sample_whole(name, *site) for name, site in self.hyperpriors(weight).items()]
        self.report(weight, *sites)
        sd = self.width(weight) * self.scale(weight, *sites)
        raw_sd = self.raw_sd(sd)
        raw = sample_whole(f"{weight.name}_raw", dist.Normal(0.0, raw_sd), weight.shape)
        return pyro.deterministic(weight.name, sd / raw_sd * raw)

    def start(self, weight: Weight, value: Tensor) -> dict[str, Tensor]:
        if self.is_direct(weight):
            return super().start(weight, value)
        ones = {
            name: value.new_ones(shape) for name, (_, shape) in self.hyperpriors(weight).items()
        }
        sd = self.width(weight) * self.scale(weight, *ones.values())
        return ones | {f"{weight.name}_raw": value * self.raw_sd(sd) / sd}


@dataclass(frozen=True, eq=False, kw_only=True)
class NetPrior(ScaledPrior, stored_as="bnn.NetPrior"):
    """Scales for what matters and for how smooth it is (Neal 1996).

    first layer:    LogNormal(0, 1) for the layer × Exponential(1) for each column
    hidden layers:  Uniform(0, 2) for each
    last layer:     Exponential(1) for each output, so that the noise can be constant

    Attributes
    ----------
    groups
        ``(input,)``: which scale each input of the first layer has. A category's levels share
        one, which pools them.
    ranked
        The column of each rank. Their scales follow those of the columns.
    last
        The name of the last layer's weight.
    """

    n_columns: int
    groups: Tensor
    ranked: Tensor
    last: str

    def hyperpriors(self, weight: Weight) -> dict[str, tuple[Any, tuple[int, ...]]]:
        name = weight.name
        if weight.role != "weight":
            return {}
        if name == self.last:
            return {f"{name}_scale": (dist.Exponential(1.0), weight.shape[:1])}
        if name != FIRST:
            # Unbounded, it turns the units into steps on a coarse target, and the chains stall.
            return {f"{name}_scale": (dist.Uniform(0.0, 2.0), ())}
        return {
            f"{name}_scale": (dist.LogNormal(0.0, 1.0), ()),
            f"{name}_local": (dist.Exponential(1.0), (self.n_columns + len(self.ranked),)),
        }

    def scale(self, weight: Weight, *sites: Tensor) -> Tensor:
        if weight.name == FIRST:
            return sites[0] * sites[1][self.groups]
        return sites[0][:, None] if weight.name == self.last else sites[0]

    def report(self, weight: Weight, *sites: Tensor) -> None:
        if weight.name == FIRST:
            squares = (sites[0] * sites[1]).square()
            both = squares[: self.n_columns].index_add(0, self.ranked, squares[self.n_columns :])
            pyro.deterministic("relevance", both.sqrt())


@dataclass(frozen=True, eq=False, kw_only=True)
class LinearPrior(ScaledPrior, stored_as="bnn.LinearPrior"):
    """With no hidden layer: a HalfNormal(1) scale on each category's levels, for each output.

    Attributes
    ----------
    groups
        ``(feature,)``: which scale each has, from 1. Numbers have 0, and no scale.
    rows
        ``(feature,)``: about how many training rows have each level.
    """

    groups: Tensor
    n_groups: int
    rows: Tensor

    def hyperpriors(self, weight: Weight) -> dict[str, tuple[Any, tuple[int, ...]]]:
        if weight.name != FIRST:
            return {}
        return {f"{FIRST}_scale": (dist.HalfNormal(1.0), (weight.shape[0], self.n_groups))}

    def scale(self, weight: Weight, *sites: Tensor) -> Tensor:
        return torch.cat([torch.ones_like(sites[0][:, :1]), sites[0]], 1)[:, self.groups]

    def raw_sd(self, sd: Tensor) -> Tensor:
        """Centred for a level with many rows, and non-centred for one with few.

        Either form alone has a funnel for the other kind (Papaspiliopoulos et al. 2007).
        """
        return (1 + _ROW_PRECISION * self.rows * sd**2).sqrt()


def default_prior(inputs: Inputs, n_layers: int, n_rows: int, scaled: bool) -> FixedPrior:
    """For an MLP of this many linear layers. Any scales are held at 1."""
    encoder = inputs.encoder
    number = {name: i for i, name in enumerate(dict.fromkeys(encoder.sources))}
    if scaled and n_layers > 1:
        columns = torch.tensor([number[name] for name in inputs.sources])
        own, ranked = columns[: len(encoder.names)], columns[len(encoder.names) :]
        groups = torch.cat([own, len(number) + torch.arange(len(ranked))])
        last = f"{2 * (n_layers - 1)}.weight"
        return NetPrior(n_columns=len(number), groups=groups, ranked=ranked, last=last)
    pooled = [column for column in encoder.columns if len(column.levels) > 2]
    if not (scaled and pooled):
        return FixedPrior(len(number))
    groups = torch.zeros(len(encoder.names), dtype=torch.long)
    rows = torch.zeros(len(encoder.names), dtype=torch.float32)
    for group, column in enumerate(pooled, 1):
        first = encoder.span(column).start
        levels = slice(first, first + len(column.levels))
        groups[levels], rows[levels] = group, n_rows * torch.tensor(column.fill)
    return LinearPrior(len(number), groups=groups, n_groups=len(pooled), rows=rows)
