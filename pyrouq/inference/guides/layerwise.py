"""A flow that follows a net's layers: global inducing points (Ober and Aitchison 2021).

Some inducing inputs go up through the net. Where they reach a layer as A, its weights W get the
posterior of a Bayesian linear regression onto learnt outputs U, with learnt precisions Λ:

    W | the layers below  ~  Normal(Σ AᵀΛ U, Σ),    Σ⁻¹ = the prior's precision + AᵀΛ A

So each layer makes up for the draw of those below, and the weights can stay as wide as the prior
wherever the data allow. Independent weights cannot, and are too sure away from the data.
"""

from dataclasses import dataclass, field

import pyro
import torch
from torch import Tensor
from torch.distributions import constraints

from pyrouq.compiler import Density, Layout
from pyrouq.core import handlers
from pyrouq.core.cached import cached_property
from pyrouq.data.batch import Batch
from pyrouq.inference.guides.family import Family, Sample, Start, standard_normal
from pyrouq.protocols import BoundModel, Draw
from pyrouq.protocols.abilities import layers_of
from pyrouq.protocols.layers import Layer, LayerWrapper, wrapping

_POINTS, _MOST_INPUTS = 32, 128
_FIRST_LOG_PRECISION = 4.0
_SPEED = 3.0  # Of the log precisions, which have far to go.


@dataclass(frozen=True, eq=False)
class Layerwise(Family):
    """For one model, which it `suits`. Sites outside the layers are independent normals."""

    model: BoundModel = field(repr=False)

    name = "layerwise"

    @staticmethod
    def suits(model: BoundModel) -> bool:
        """Whether it is a stack of narrow linear layers on a table, with unbounded weights."""
        nodes, layers, x = model.example_trace.nodes, layers_of(model), model.batch.x

        def plain(layer: Layer) -> bool:
            flat = layer.kind == "linear" and len(layer.input_shape) == 1 and not layer.shared
            return (
                flat
                and layer.shape[1] <= _MOST_INPUTS
                and all(name in model.sites for name in (layer.weight, layer.bias))
                and all(_has_sd(nodes[name]["fn"]) for name in (layer.weight, layer.bias))
            )

        table = isinstance(x, Tensor) and x.is_floating_point() and not model.batch.extras
        return table and bool(layers) and all(map(plain, layers))

    def push(self, noise: Tensor, start: Start) -> Sample:
        layout, noises = self._layout, self._layout.split(noise)
        values, log_q = {}, standard_normal(noise).log_prob(noise).double()
        first: dict[str, Tensor] = {}

        def param(name: str) -> Tensor:
            def initial() -> Tensor:
                first.update(first or self.centred_at(start.centres[0], start))
                return first[f"guide.{name}"]

            return pyro.param(f"guide.{name}", initial)

        for name in self._others:
            log_scale = param(f"{name}.log_scale")
            values[name] = param(f"{name}.loc") + log_scale.exp() * noises[name]
            log_q = log_q - log_scale.sum()
        learnt = {
            layer.name: (param(f"{layer.name}.outputs"), param(f"{layer.name}.log_precision"))
            for layer in layers_of(self.model)
        }

        def draw(layer: Layer, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            nonlocal log_q
            assert layer.weight and layer.bias
            outputs, log_precision = learnt[layer.name]
            own = torch.cat([noises[layer.weight], noises[layer.bias][:, None]], 1)
            precision = (_FIRST_LOG_PRECISION + _SPEED * log_precision).exp()
            both, log_det = _regression(x, outputs, precision, self._prior_sds[layer.name], own)
            values[layer.weight], values[layer.bias] = both[:, :-1], both[:, -1]
            log_q = log_q - log_det
            return layer.apply(x, both[:, :-1], both[:, -1])

        self._run(self.model.central_draw, param("inputs"), draw)
        return Sample(layout.join(values, noise.dtype), log_q.to(noise.dtype))

    def centred_at(self, centre: Tensor, start: Start) -> dict[str, Tensor]:
        """Parameters under which it begins near the net with weights `centre`.

        The inducing outputs are that net's own. From any others, the guide collapses to the prior.
        """
        x, last = self.model.batch.x, layers_of(self.model)[-1]
        inputs = x[torch.randperm(max(len(x), _POINTS))[:_POINTS] % len(x)]
        values, sds = self._layout.split(centre), self._layout.split(start.sd)
        found = {"inputs": inputs}
        for name in self._others:
            found |= {f"{name}.loc": values[name].clone(), f"{name}.log_scale": sds[name].log()}

        def record(layer: Layer, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            found[f"{layer.name}.outputs"] = outputs = layer.apply(x, weight, bias)
            # The data say different things about a mean and a noise. Hidden units are all alike.
            groups = layer.shape[0] if layer is last else 1
            found[f"{layer.name}.log_precision"] = x.new_zeros(groups, _POINTS)
            return outputs.clone()

        with torch.no_grad():
            self._run({**self.model.central_draw, **self._weights(values)}, inputs, record)
        return {f"guide.{name}": value for name, value in found.items()}

    def _run(self, draw: Draw, inputs: Tensor, wrapper: LayerWrapper) -> None:
        with wrapping(wrapper):
            self.model.outputs(draw, self._rows._replace(x=inputs))

    def _weights(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: value for name, value in values.items() if name not in self._others}

    @cached_property
    def _rows(self) -> Batch:
        return self.model.example.take(torch.zeros(_POINTS, dtype=torch.long))

    @cached_property
    def _layout(self) -> Layout:
        return Density(self.model).layout

    @cached_property
    def _others(self) -> list[str]:
        taken = {name for layer in layers_of(self.model) for name in (layer.weight, layer.bias)}
        return [name for name in self.model.sites if name not in taken]

    @cached_property
    def _prior_sds(self) -> dict[str, Tensor]:
        """``(out, in + 1)`` for each layer, with the bias last."""
        nodes = self.model.example_trace.nodes
        return {
            x.name: torch.cat(
                [nodes[x.weight]["fn"].stddev, nodes[x.bias]["fn"].stddev[:, None]], 1
            )
            for x in layers_of(self.model)
        }


def _regression(
    x: Tensor, outputs: Tensor, precision: Tensor, prior_sd: Tensor, noise: Tensor
) -> tuple[Tensor, Tensor]:
    """A draw ``(out, in + 1)`` of one layer, and the log determinant of its map from `noise`.

    `precision` is ``(group, point)``: one group for all the units, or one for each.
    """
    groups, (units, size) = len(precision), noise.shape
    sd = prior_sd.double().view(groups, -1, size).mean(1, keepdim=True)
    features = torch.cat([x, torch.ones_like(x[:, :1])], 1).double() * sd
    weighted = (features * precision.double()[..., None]).mT
    root = torch.linalg.cholesky(weighted @ features + torch.eye(size, dtype=torch.float64))
    targets, noise = (
        t.double().reshape(groups, units // groups, -1).mT for t in (outputs.T, noise)
    )
    half = torch.linalg.solve_triangular(root, weighted @ targets, upper=False)
    whitened = torch.linalg.solve_triangular(root.mT, half + noise, upper=True)
    log_det = (sd.log().sum() - root.diagonal(dim1=1, dim2=2).log().sum()) * (units // groups)
    return (whitened.mT * sd).reshape(units, size).to(x.dtype), log_det


def _has_sd(fn: torch.distributions.Distribution) -> bool:
    try:
        finite = bool(fn.stddev.isfinite().all())
    except NotImplementedError:
        return False
    return finite and handlers.elementwise(fn.support) is constraints.real
