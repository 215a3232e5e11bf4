"""A mean that is monotone in some columns, by construction.

The net does not see those columns. It gives the head's outputs, and shapes a curve in each:

    f(x) = net₀(the other columns) ± rise × Σₖ shareₖ stepₖ(the column)

The steps are fixed, smooth and increasing, rise = softplus(·), and the shares are a softmax, so the
slope may be large or small anywhere (Ramsay 1998, Estimating smooth monotone functions). The other
columns move the rise, and tilt and bend the shares.

The arguments of the softplus and the softmax are among the model's outputs, and the curve is drawn
after them. So it stays monotone under a method that linearises or perturbs the outputs.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.nn.functional import softplus

from pyrouq.beliefs import mean_of, require_one_mean
from pyrouq.core.cached import cached_property
from pyrouq.core.isolation import isolated, validation
from pyrouq.core.storable import Storable
from pyrouq.data.batch import Batch
from pyrouq.data.encoder import Encoder
from pyrouq.data.frames import as_frame, column_names, listing
from pyrouq.errors import InputError, UnsupportedError
from pyrouq.heads import Head

_STEPS = 12
_WIDTH = 0.4  # Of a step, in spacings. Equal steps then add up to a line within 1% in slope.
_MODULATIONS = 3  # The net's outputs for each curve: rise, tilt and bend.
# The log shares are a GP over the steps, with this sd, lengthscale and white sd.
_SHAPE_SD, _SHAPE_LENGTH, _SHAPE_NUGGET = 2.0, 0.2, 0.2


@dataclass(frozen=True, eq=False)
class Curve(Storable, stored_as="bnn.Curve"):
    """The steps along one column, whose position is ``x[:, first:last] @ reads``.

    Attributes
    ----------
    edges
        ``(step + 1,)``: each step climbs between two of them. With two, it is a straight line.
    """

    name: str
    direction: int
    first: int
    reads: Tensor
    edges: Tensor

    @property
    def place(self) -> slice:
        return slice(self.first, self.first + len(self.reads))

    @property
    def n_steps(self) -> int:
        return len(self.edges) - 1

    def steps(self, x: Tensor) -> Tensor:
        """``(row, step)``, each from about −½ to ½. The outer ones go on as lines."""
        edges = self.edges.to(x.dtype)
        position = (x[:, self.place] * self.reads.to(x.dtype)).sum(-1, keepdim=True)
        u = (position - (edges[1:] + edges[:-1]) / 2) / (edges[1:] - edges[:-1])
        if self.n_steps == 1:
            return u
        below = _WIDTH * softplus(-(u[:, :1] + 0.5) / _WIDTH)
        above = _WIDTH * softplus((u[:, -1:] - 0.5) / _WIDTH)
        tails = torch.cat([-below, torch.zeros_like(u[:, 1:-1]), above], -1)
        return (u / _WIDTH).sigmoid() - 0.5 + tails

    def sample(self, modulation: Tensor) -> Tensor:
        """``(row, 1 + step)``: the raw rise and the log shares."""
        rise = 2 * _normal(f"{self.name}_rise", 1) + 1 + modulation[:, :1] / 2
        if self.n_steps == 1:
            return torch.cat([rise, torch.zeros_like(rise)], -1)
        straight, root, tilt, bend = (t.to(modulation.dtype) for t in self._shape)
        shape = straight + root @ _normal(f"{self.name}_shape", self.n_steps)
        return torch.cat([rise, shape + modulation[:, 1:2] * tilt + modulation[:, 2:] * bend], -1)

    @cached_property
    def _shape(self) -> tuple[Tensor, ...]:
        """A line's log shares, a root of their covariance, and the net's two ways to move them."""
        at = torch.linspace(0, 1, self.n_steps, dtype=torch.float64)
        covariance = _SHAPE_SD**2 * torch.exp(-0.5 * ((at[:, None] - at) / _SHAPE_LENGTH) ** 2)
        root = torch.linalg.cholesky(covariance + _SHAPE_NUGGET**2 * torch.eye(self.n_steps))
        return self.edges.diff().log(), root, at - 0.5, (2 * at - 1) ** 2 / 2


@dataclass(frozen=True, eq=False)
class Monotone(Storable, stored_as="bnn.Monotone"):
    """The curves of a `BNN`, which add to the first of its head's `n_outputs` outputs.

    Attributes
    ----------
    sign
        1 where the head's mean rises with that output, and −1 where it falls.
    free
        The head's other outputs that leave its mean alone, such as a noise level. Each gets a
        curve of any shape in each column.
    modulated
        Whether the net shapes the curves, so that the columns interact with the others.
    """

    curves: tuple[Curve, ...]
    n_outputs: int
    sign: int
    free: tuple[int, ...]
    modulated: bool

    @classmethod
    def learn(
        cls,
        directions: Mapping[Any, int],
        x: Any,
        encoder: Encoder,
        batch: Batch,
        head: Head,
        linear: bool,
    ) -> "Monotone":
        """With `linear`, as for a net with no hidden layer, each curve is a line."""
        require_one_mean(head.target, "monotone=")
        curves = tuple(_curve(*item, x, encoder, batch, linear) for item in directions.items())
        if len({curve.name for curve in curves}) < len(curves):
            raise InputError(f"monotone={directions!r} names a column twice: keep one.")
        others = sum(len(curve.reads) for curve in curves) < batch.x.shape[1]
        return cls(curves, head.n_outputs, *_roles_of_outputs(head, batch), others and not linear)

    @property
    def n_modulations(self) -> int:
        """How many outputs the net gives after the head's."""
        return _MODULATIONS * len(self.curves) * self.modulated

    def hidden(self, batch: Batch) -> Batch:
        """The rows as the net sees them: with 0 in the monotone columns."""
        places = {i for curve in self.curves for i in range(curve.place.start, curve.place.stop)}
        seen = batch.x.new_tensor([i not in places for i in range(batch.x.shape[1])])
        return batch._replace(x=batch.x * seen)

    def sample(self, outputs: Tensor, batch: Batch) -> Tensor:
        """From the net's outputs and the head's own, the head's and then the curves'."""
        first, last = self.n_outputs, self.n_outputs + self.n_modulations
        raw = list(outputs[:, :first].unbind(-1))
        still = outputs.new_zeros(len(outputs), _MODULATIONS * len(self.curves))
        modulations = (outputs[:, first:last] if self.modulated else still).split(_MODULATIONS, -1)
        parts = [curve.sample(part) for curve, part in zip(self.curves, modulations, strict=True)]
        for curve in self.curves:
            for i in self.free:
                walk = _normal(f"{curve.name}_output_{i}", curve.n_steps) / curve.n_steps**0.5
                raw[i] = raw[i] + (curve.steps(batch.x) * walk).sum(-1)
        if self._pairs:
            joint = _normal("monotone_interactions", 2 * len(self._pairs)) * 2 - 2
            parts.append(joint.expand(len(outputs), -1))
        return torch.cat([torch.stack(raw, -1), outputs[:, last:], *parts], -1)

    def apply(self, outputs: Tensor, batch: Batch) -> Tensor:
        """The head's outputs, with the curves added, from those of `sample`."""
        sizes = [1 + curve.n_steps for curve in self.curves] + [2 * len(self._pairs)]
        raw, *parts, joint = outputs.split([outputs.shape[-1] - sum(sizes), *sizes], -1)
        x, total, climbed = batch.x.to(outputs.dtype), raw[..., 0], []
        for curve, part in zip(self.curves, parts, strict=True):
            shares = part[..., 1:].softmax(-1)
            climbed.append(curve.direction * (shares * curve.steps(x)).sum(-1))
            total = total + self.sign * softplus(part[..., 0]) * climbed[-1]
        for i, pair in enumerate(self._pairs):
            # "Both are high" and "either is high" each rise with the two columns.
            a, b = ((4 * climbed[j]).sigmoid() for j in pair)
            both, either = softplus(joint[..., 2 * i]), softplus(joint[..., 2 * i + 1])
            total = total + self.sign * (both * (a * b - 0.25) + either * (a + b - a * b - 0.75))
        return torch.cat([total[..., None], raw[..., 1:]], -1)

    @property
    def _pairs(self) -> list[tuple[int, int]]:
        curved = [i for i, curve in enumerate(self.curves) if curve.n_steps > 1]
        return list(combinations(curved, 2))


def check_monotone(directions: Any) -> None:
    """Refuse what is not a dict from column to 1 or −1."""
    if not isinstance(directions, Mapping) or not all(
        np.ndim(way) == 0 and way in (1, -1) and way is not True for way in directions.values()
    ):
        raise InputError(
            f"monotone={directions!r}: give {{column: 1}} where the mean rises with that column, "
            "and -1 where it falls."
        )


def _normal(name: str, size: int) -> Tensor:
    return pyro.sample(name, dist.Normal(0.0, 1.0).expand([size]).to_event(1))


def _curve(key: Any, direction: int, x: Any, encoder: Encoder, batch: Batch, linear: bool) -> Curve:
    names = list(encoder.given or encoder.names)
    by_position = isinstance(key, int) and str(key) not in names and 0 <= key < len(names)
    name = names[key] if by_position else str(key)
    if name not in encoder.sources:
        raise InputError(
            f"monotone names {key!r}, which is not among the model's columns: "
            f"{listing(list(dict.fromkeys(encoder.sources)))}."
        )
    first, reads = _reading(name, x, encoder)
    rows = batch.counted().x
    values = (rows[:, first : first + len(reads)].double() @ reads).unique()
    if len(values) < 2:
        raise InputError(f"monotone names {name!r}, which is constant: there is no slope to learn.")
    # Halfway between even spacing and quantiles, so that both a crowd and a tail get steps.
    levels = np.linspace(0, 1, 2 if linear or len(values) == 2 else _STEPS + 1)
    even = values[0].item() + levels * (values[-1] - values[0]).item()
    edges = torch.tensor((even + np.quantile(values.numpy(), levels)) / 2)
    return Curve(name, int(direction), first, reads, edges)


def _reading(name: str, x: Any, encoder: Encoder) -> tuple[int, Tensor]:
    """Where a column starts in the encoded table, and what turns its features into a position."""
    one = torch.ones(1, dtype=torch.float64)
    if encoder.form != "table":
        return encoder.names.index(name), one
    column, place = next(c for c in encoder.columns if c.name == name), encoder.places()[name]
    if column.kind != "category":
        return place.start, one
    frame = as_frame(x, "x")
    dtype = frame.dtypes.iloc[column_names(frame, "x").index(name)]
    if not (pd.api.types.is_bool_dtype(dtype) or getattr(dtype, "ordered", False)):
        raise InputError(
            f"monotone names {name!r}, whose levels have no order. Give them one with "
            "pd.Categorical(values, categories=[lowest, ..., highest], ordered=True)."
        )
    width = place.stop - place.start - column.indicator
    return place.start, one if width == 1 else torch.arange(width, dtype=torch.float64)


def _roles_of_outputs(head: Head, batch: Batch) -> tuple[int, tuple[int, ...]]:
    """Which way the head's mean goes with its first output, and which others leave it alone."""
    rows, name = batch.take(torch.zeros(200, dtype=torch.long)), type(head).__name__
    refusal = UnsupportedError(
        f"monotone= needs a likelihood whose mean moves one way with its first output, and the "
        f"{name} head is none. Use Gaussian, Heteroscedastic, StudentT, or a head for counts, "
        "amounts or two classes."
    )
    if head.has_symmetries or head.not_a_likelihood:
        raise refusal
    with isolated(0, torch.float64), pyro.poutine.block(), validation(False):
        raw = head.extend(2 * torch.randn(rows.n_rows, head.n_outputs))
        try:
            means = [
                mean_of(head.component(raw + nudge, rows).distribution())
                for nudge in (0, *torch.eye(head.n_outputs, raw.shape[1]))
            ]
        except (UnsupportedError, NotImplementedError):
            raise refusal from None
    first, *others = (mean - means[0] for mean in means[1:])
    still = 1e-9 * (1 + means[0].abs())
    rises, falls = bool((first > still).any()), bool((first < -still).any())
    if rises == falls:
        raise refusal
    free = tuple(i for i, change in enumerate(others, 1) if (change.abs() <= still).all())
    return (1 if rises else -1), free
