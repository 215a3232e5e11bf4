"""Trial runs of a user's net: whether it suits the data, and what its frozen body computes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pyrouq.bnn.layers import LayerHooks
from pyrouq.bnn.network import Network
from pyrouq.core.isolation import isolated
from pyrouq.core.torch_internals import tensors_in
from pyrouq.data.batch import Batch
from pyrouq.errors import InputError
from pyrouq.heads import Head
from pyrouq.protocols.layers import Layer

TRIAL_ROWS = 8
_ROWS_AT_ONCE = 256


def run(
    network: Network, x: Any, weights: Mapping[str, Tensor] | None = None, seed: int = 0
) -> Tensor:
    """The net's outputs, or an `InputError` that shows what it was given."""
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(seed)
            return network(weights or {}, x)
    except (RuntimeError, IndexError, TypeError, KeyError) as error:
        given = ", ".join(f"{tuple(t.shape)} {t.dtype}" for t in tensors_in(x))
        raise InputError(
            f"net fails on x, which reaches it as {given}: {error}. Check its input size; a "
            "table's text columns become one column for each level."
        ) from error


def rows_are_coupled(network: Network, batch: Batch) -> bool:
    """Whether a row's outputs change when other rows are taken away or put before it."""
    if any(t.shape[:1] != (batch.n_rows,) or t.is_sparse for t in tensors_in(batch.x)):
        return True
    # A layer that starts at zero would hide what flows through it.
    with isolated(0):
        named = network.module.named_parameters()
        weights = {name: 0.1 * torch.randn_like(p) for name, p in named if not p.any()}
    some = torch.arange(min(TRIAL_ROWS, batch.n_rows))
    others = some.flip(0)[: max(len(some) // 2, 2)]
    try:
        first, second = (run(network, batch.take(part).x, weights) for part in (some, others))
    except ValueError:
        return True
    if (len(first), len(second)) != (len(some), len(others)):
        return True
    return not torch.allclose(first[others], second, 1e-4, 1e-5 * float(first.abs().max()))


def check_outputs(network: Network, x: Any, n_rows: int, head: Head) -> None:
    """The net runs, gives the same answer twice, and gives what the head needs."""
    outputs = run(network, x)
    if len(outputs) != n_rows:
        raise InputError(
            f"net returns {len(outputs)} rows for {n_rows} of y. It must return one for each, "
            "along the first axis."
        )
    if not outputs.isfinite().all():
        raise InputError("net returns NaN or infinity on the first rows of x: check its weights.")
    if not torch.equal(outputs, run(network, x, seed=1)):
        raise InputError(
            "net is random even in eval mode, so no posterior on its weights fixes its outputs. "
            "Pass training=self.training to functional dropout, or use nn.Dropout."
        )
    # The head may look at how the outputs were made, which one parameter is enough to show.
    last = list(network.module.named_parameters())[-1:]
    with torch.enable_grad():
        head.check_outputs(network({name: p.detach().requires_grad_() for name, p in last}, x))


def output_layer(network: Network, hooks: LayerHooks, x: Any) -> Layer | None:
    """The linear layer whose output is the net's, with nothing done to it after."""
    last = hooks.layers[-1] if hooks.layers else None
    if last is None or last.kind != "linear" or last.shared or len(last.input_shape) != 1:
        return None
    made = []

    def note(layer: Layer, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        output = layer.apply(input, weight, bias)
        # Values of both signs and all sizes, which no activation or clamp would leave alone.
        made.append(1e3 * torch.randn_like(output) if layer.name == last.name else output)
        return made[-1].clone()

    with hooks.intercepting(note, None):
        outputs = run(network, x)
    return last if torch.equal(outputs, made[-1]) else None


def with_features(batch: Batch, network: Network, hooks: LayerHooks, name: str) -> Batch:
    """The batch, with the inputs of the layer of this name as its extra "features"."""
    features: list[Tensor] = []

    def keep(layer: Layer, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if layer.name == name:
            features.append(x)
        return layer.apply(x, weight, bias)

    for rows in batch.chunks(_ROWS_AT_ONCE):
        with hooks.intercepting(keep, None):
            run(network, rows.x)
    return batch.with_extras(features=torch.cat(features))
