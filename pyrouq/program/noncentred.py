"""Hierarchical sites in their non-centred form (Papaspiliopoulos, Roberts and Sköld, 2007).

    θ ~ Normal(μ, τ)    becomes    ε ~ Normal(0, 1),  θ = μ + τ ε,

so that a small τ no longer squeezes the values that a sampler moves.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor
from torch import distributions as td

from pyrouq.core import handlers
from pyrouq.core.handlers import Message
from pyrouq.core.isolation import isolated, validation
from pyrouq.program.reformulated import Reformulated
from pyrouq.protocols import BoundModel, Draw


class _Standard(NamedTuple):
    """A distribution as `standard` stretched by `scale`; `to` and `back` map the values."""

    standard: Any
    scale: Tensor
    to: Callable[[Tensor], Tensor]
    back: Callable[[Tensor], Tensor]


def _standard(fn: Any) -> _Standard | None:
    kind: Any = type(fn)
    if isinstance(fn, td.Independent):
        inner = _standard(fn.base_dist)
        events = fn.reinterpreted_batch_ndims
        return inner and inner._replace(standard=inner.standard.to_event(events))
    if kind not in _FAMILIES:
        return None
    zero = torch.zeros(fn.shape())
    if kind is dist.MultivariateNormal:
        loc, root = fn.loc, fn.scale_tril
        return _Standard(
            dist.Normal(zero, 1.0).to_event(1),
            root,
            lambda e: loc + (root * e.unsqueeze(-2)).sum(-1),
            lambda v: torch.linalg.solve_triangular(root, (v - loc)[..., None], upper=False)[
                ..., 0
            ],
        )
    scale = fn.scale
    if kind in (dist.HalfNormal, dist.HalfCauchy):
        return _Standard(kind(zero + 1), scale, lambda e: scale * e, lambda v: v / scale)
    loc = fn.loc
    if kind is dist.LogNormal:
        return _Standard(
            dist.Normal(zero, 1.0),
            scale,
            lambda e: (loc + scale * e).exp(),
            lambda v: (v.log() - loc) / scale,
        )
    standard = kind(fn.df, zero, 1.0) if kind is dist.StudentT else kind(zero, 1.0)
    return _Standard(standard, scale, lambda e: loc + scale * e, lambda v: (v - loc) / scale)


_FAMILIES = (dist.Normal, dist.StudentT, dist.Laplace, dist.Cauchy, dist.Logistic, dist.LogNormal)
_FAMILIES += (dist.MultivariateNormal, dist.HalfNormal, dist.HalfCauchy)  # type: ignore[assignment]


def non_centred(model: BoundModel) -> "NonCentred | None":
    """The model with every site non-centred whose scale is latent. None if there is none."""
    with poutine.block(), isolated(0, model.dtype), validation(False), torch.enable_grad():
        draw = {name: value.clone().requires_grad_() for name, value in model.central_draw.items()}
        held = model.points.initial()
        nodes = model.trace(handlers.pinned(draw), held, model.example).nodes
        forms = {name: _standard(nodes[name]["fn"]) for name in model.sites}
    names = tuple(
        name
        for name, form in forms.items()
        if form and form.scale.requires_grad and not handlers.is_scaled_or_masked(nodes[name])
    )
    return NonCentred.around(model, names=names) if names else None


@dataclass(frozen=True, eq=False)
class NonCentred(Reformulated):
    """A program in which the sites in `names` stand for their standardised values."""

    names: tuple[str, ...]

    def run(self, program: Callable[[], Any], weights: Tensor | None) -> None:
        with _Standardise(self.names):
            program()

    def recover(self, draw: Draw, most_probable: bool) -> dict[str, Tensor]:
        with self.points.using(draw), handlers.pinned(draw), _Standardise(self.names) as seen:
            self.inner.program(self.example)
        return seen.values

    def start_from(self, values: Draw) -> dict[str, Tensor]:
        draw = {**self.inner.central_draw, **values}
        nodes = self.inner.trace(handlers.pinned(draw), draw, self.example).nodes
        forms: dict[str, Any] = {n: _standard(nodes[n]["fn"]) for n in self.names if n in values}
        return {**values, **{name: form.back(values[name]) for name, form in forms.items()}}


class _Standardise(handlers.Messenger):
    """The handlers outside see the standard value, and the model gets its own."""

    def __init__(self, names: tuple[str, ...]) -> None:
        super().__init__()
        self.names = set(names)
        self.forms: dict[str, Any] = {}
        self.values: dict[str, Tensor] = {}

    def _pyro_sample(self, msg: Message) -> None:
        if msg["name"] in self.names:
            self.forms[msg["name"]] = _standard(msg["fn"])
            msg["fn"] = self.forms[msg["name"]].standard

    def _pyro_post_sample(self, msg: Message) -> None:
        if msg["name"] in self.names:
            msg["value"] = self.values[msg["name"]] = self.forms[msg["name"]].to(msg["value"])
