"""Curvature: the exact Hessian, or Gauss-Newton Σ JᵀFJ: whole, diagonal or Kronecker."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from pyrouq.compiler import Density
from pyrouq.core.vectorize import map_draws
from pyrouq.data.batch import Batch
from pyrouq.errors import FitError
from pyrouq.inference.fisher import fisher
from pyrouq.inference.laplace.gaussian import (
    Curvature,
    Dense,
    Diagonal,
    Gaussian,
    Kronecker,
    factor_precision,
)
from pyrouq.inference.laplace.linearized import Linearized
from pyrouq.inference.nets import entries, training_chunks
from pyrouq.protocols import BoundModel
from pyrouq.protocols.abilities import layers_of
from pyrouq.protocols.layers import Layer, wrapping

_STRIPE = 256


def at_mode(density: Density, mode: Tensor) -> tuple[Gaussian, float]:
    """N(mode, H⁻¹), and the log density at the mode. Refuses a place that is no mode."""
    with torch.enable_grad():
        z = mode.clone().requires_grad_()
        value = density.log_prob(z)
        (slope,) = torch.autograd.grad(-value + 0 * (z**2).sum(), z, create_graph=True)
        precision = hessian_of(slope, z)
    try:
        gaussian = Gaussian.of(
            mode, [factor_precision(torch.arange(len(z), device=z.device), precision)]
        )
    except torch.linalg.LinAlgError:
        raise _no_mode("its Hessian is not positive definite") from None
    whitened = gaussian.blocks[0].right @ slope.detach()  # type: ignore[operator]
    if not whitened.square().mean() < 0.25:
        raise _no_mode("the density is still rising")
    return gaussian, float(value.detach())


def hessian_of(slope: Tensor, z: Tensor) -> Tensor:
    """From a gradient that was made with ``create_graph``, in float64."""
    every = torch.arange(len(z), device=z.device)

    def row(which: Tensor) -> Tensor:
        return torch.autograd.grad(slope, z, (every == which).to(z), retain_graph=True)[0]

    matrix = map_draws(row, every).double()
    return (matrix + matrix.T) / 2


def _no_mode(reason: str) -> FitError:
    return FitError(
        f"Laplace needs a proper mode, and where the optimiser stopped, {reason}. A centred "
        "hierarchical scale has no mode, and nor has a site that the data and prior leave free. "
        "Use a non-centred form, raise Laplace(steps=...), or use method='nuts'."
    )


def full(net: Linearized, index: Tensor) -> list[Curvature]:
    size = len(index)
    kept: list[Tensor] = []
    matrix, count = net.mode.new_zeros(size, size, dtype=torch.float64), 0
    for root in _roots(net, index):
        root = root.double()
        for first in range(0, size, _STRIPE):  # The lower triangle is half the work.
            last = first + _STRIPE
            matrix[first:last, :last].addmm_(root[:, first:last].T, root[:, :last])
        count += len(root)
        kept = [*kept, root] if count < size else []
    return [Dense(index, matrix, torch.cat(kept) if kept else None)]


def diagonal(net: Linearized, index: Tensor) -> list[Curvature]:
    values = net.mode.new_zeros(len(index), dtype=torch.float64)
    for root in _roots(net, index) if len(index) else ():
        values += root.square_().sum(0)
    return [Diagonal(index, values)] if len(index) else []


def _roots(net: Linearized, index: Tensor) -> Iterator[Tensor]:
    """Blocks of rows of B, where the curvature in z[index] is BᵀB."""
    model = net.model
    for batch in training_chunks(model, net.rows_at_once(len(index))):
        outputs, slopes = net.jacobian(batch, None if len(index) == len(net.mode) else index)
        moved = slopes.any(-1).any(0)  # A head's own outputs, say, do not depend on the weights.
        if not moved.any():
            continue
        root = _fisher_root(model, outputs, batch, moved).to(slopes)
        slopes = slopes if moved.all() else slopes[:, moved]
        yield (root * slopes if root.shape[1] == 1 else root @ slopes).flatten(0, 1)


def kronecker(net: Linearized, index: Tensor) -> list[Curvature]:
    """One block for each layer (Ritter, Botev and Barber 2018), and a diagonal for other sites.

    A layer's block is (Σ gᵀg) ⊗ mean(aaᵀ), over its inputs a and the slopes g of its outputs. Each
    position of a convolution or a sequence counts as a row.
    """
    layers = {layer.name: layer for layer in _factorable(net)}
    outputs: dict[str, Tensor] = {}
    inputs: dict[str, Tensor] = {}
    counts = dict.fromkeys(layers, 0)
    for batch in training_chunks(net.model, 128):
        for name, a, g in _passes(net, layers, batch):
            inputs[name] = inputs.get(name, 0) + (a.T @ a).double()
            outputs[name] = outputs.get(name, 0) + g
            counts[name] += len(a)
    blocks = [Kronecker(_index(net, layers[n]), outputs[n], inputs[n] / counts[n]) for n in inputs]
    covered = torch.cat([index[:0], *(block.index.flatten() for block in blocks)])
    return [*blocks, *diagonal(net, index[~torch.isin(index, covered)])]


def _factorable(net: Linearized) -> list[Layer]:
    """Layers whose weight is a site of its own, used once, and not bounded."""

    def plain(name: str | None) -> bool:
        to = net.transforms.get(name)  # type: ignore[arg-type]
        return (
            getattr(to, "base_transform", to) == torch.distributions.transforms.identity_transform
        )

    whole = [x for x in layers_of(net.model) if (x.convolution or {}).get("groups", 1) == 1]
    return [layer for layer in whole if plain(layer.weight) and not layer.shared]


def _has_bias(net: Linearized, layer: Layer) -> bool:
    return layer.bias in net.transforms


def _index(net: Linearized, layer: Layer) -> Tensor:
    names = [layer.weight] + [layer.bias] * _has_bias(net, layer)
    return torch.cat([entries(net.density, [n]).view(layer.shape[0], -1) for n in names], 1)


def _passes(
    net: Linearized, layers: dict[str, Layer], batch: Batch
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """For each layer, its inputs ``(position, in)`` and Σ gᵀg, on some rows."""
    seen: dict[str, tuple[Tensor, Tensor]] = {}

    def watch(layer: Layer, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        result = layer.apply(x, weight, bias)
        if layer.name not in layers:
            return result
        seen[layer.name] = x.detach(), result.requires_grad_()
        return result.clone()  # An activation that works in place must not overwrite it.

    with torch.enable_grad(), wrapping(watch):
        outputs = net.outputs(net.mode, batch)
    if not seen:
        return
    totals = dict.fromkeys(seen, torch.zeros((), dtype=torch.float64))
    results = [result for _, result in seen.values()]
    for direction in _fisher_root(net.model, outputs, batch).to(outputs).unbind(1):
        slopes = torch.autograd.grad(outputs, results, direction, True, materialize_grads=True)
        for name, slope in zip(seen, slopes, strict=True):
            g = _by_position(layers[name], slope)
            totals[name] = totals[name] + (g.T @ g).double()
    for name, (x, _) in seen.items():
        layer = layers[name]
        if layer.kind == "conv":  # With the identity for a kernel, it gives its own patches.
            size = math.prod(layer.shape[1:])
            x = layer.apply(x, torch.eye(size).to(x).view(size, *layer.shape[1:]), None)
        a = _by_position(layer, x)
        a = torch.cat([a, torch.ones_like(a[:, :1])], 1) if _has_bias(net, layer) else a
        yield name, a.double(), totals[name]


def _by_position(layer: Layer, values: Tensor) -> Tensor:
    values = values.movedim(1, -1) if layer.kind == "conv" else values
    return values.reshape(-1, values.shape[-1])


def _fisher_root(
    model: BoundModel, outputs: Tensor, batch: Batch, among: Tensor | slice = slice(None)
) -> Tensor:
    """``(row, k, k)`` R with RᵀR the row's information about these outputs."""
    information = fisher(model, outputs, batch)[:, among][:, :, among]
    if not information.isfinite().all():
        raise FitError("The model's outputs are not finite at the mode. Check its scales.")
    values, vectors = torch.linalg.eigh(information)
    return values.clamp_min(0).sqrt()[..., None] * vectors.mT
