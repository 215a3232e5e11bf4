"""What a few trial runs tell about a net."""

from typing import Any

import torch
from torch import Tensor

from pyrouq.bnn.network import Network
from pyrouq.data.batch import Batch
from pyrouq.errors import InputError
from pyrouq.heads import Head
from pyrouq.runtime.isolation import isolated
from pyrouq.runtime.torch_internals import tensors_in


def _run(network: Network, x: Any, seed: int = 0) -> Tensor:
    with isolated(seed), torch.no_grad():
        return network({}, x)


def rows_are_independent(network: Network, batch: Batch, rows: int) -> bool:
    """Whether a row's outputs stay the same when other rows are taken away or put before it."""
    some = torch.arange(min(rows, batch.n_rows))
    others = some.flip(0)[: max(len(some) // 2, 2)]
    try:
        first, second = (_run(network, batch.take(part).x) for part in (some, others))
    except (RuntimeError, IndexError, ValueError):
        return False
    if (len(first), len(second)) != (len(some), len(others)):
        return False
    return torch.allclose(first[others], second, rtol=1e-4, atol=1e-5 * float(first.std()) + 1e-7)


def check_outputs(network: Network, batch: Batch, head: Head, rows: int) -> None:
    """The net runs, gives the same answer twice, and gives what the head needs."""
    if rows_are_independent(network, batch, rows):
        batch = batch.take(slice(rows))
    try:
        outputs = _run(network, batch.x)
    except (RuntimeError, IndexError, TypeError) as error:
        given = ", ".join(f"{tuple(t.shape)} {t.dtype}" for t in tensors_in(batch.x))
        raise InputError(
            f"net fails on x, which reaches it as {given}: {error}. Check its input size; a "
            "table's text columns become one column for each level."
        ) from error
    if len(outputs) != batch.n_rows:
        raise InputError(
            f"net returns {len(outputs)} rows for {batch.n_rows} of y. It must return one for "
            "each, along the first axis."
        )
    if not outputs.isfinite().all():
        raise InputError("net returns NaN or infinity on the first rows of x: check its weights.")
    if not torch.equal(outputs, _run(network, batch.x, seed=1)):
        raise InputError(
            "net is random even in eval mode, so no posterior on its weights fixes its outputs. "
            "Pass training=self.training to functional dropout, or use nn.Dropout."
        )
    # The head may look at how the outputs were made, which one small parameter is enough to show.
    last = dict(list(network.module.named_parameters())[-1:])
    with torch.enable_grad():
        head.check_outputs(
            network({n: p.detach().requires_grad_() for n, p in last.items()}, batch.x)
        )
