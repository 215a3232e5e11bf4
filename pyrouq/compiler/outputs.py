"""A small model's outputs for very many draws and rows, by generated code.

Under `vmap`, each layer writes an array for all draws and rows, and the time goes to memory. The
generated function takes a few rows through the whole model under one draw, while they are in cache.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pyrouq.compiler import Kernel, compile_kernel
from pyrouq.core.cached import cached_property
from pyrouq.core.torch_internals import map_tensors, tensors_in
from pyrouq.data.batch import Batch, row_chunks
from pyrouq.protocols import BoundModel, Draw
from pyrouq.protocols.model import StackedOutputs

BLOCK = 48
"""Rows in one call."""

# Fewer draws × rows do not repay a build. With fewer draws Python's share of a call is too large,
# and with more weights torch's own matrix products are as fast.
_LEAST_VALUES, _LEAST_DRAWS, _MOST_WEIGHTS = 30_000_000, 32, 20_000


def worth_compiling(draws: Draw, rows: int) -> bool:
    """By sizes alone, never by a clock or the cache, so that the same call gives the same bits."""
    n = len(next(iter(draws.values())))
    weights = sum(value[0].numel() for value in draws.values())
    return n >= _LEAST_DRAWS and n * rows >= _LEAST_VALUES and weights <= _MOST_WEIGHTS


@dataclass(frozen=True, eq=False)
class CompiledOutputs(StackedOutputs):
    """`BoundModel.outputs`, compiled on first use for batches like the first, and checked on it."""

    bound: BoundModel

    def __call__(self, draw: Draw, batch: Batch) -> Tensor:
        return self.bound.outputs(draw, batch)

    def stacked(self, draws: Draw, batch: Batch) -> Tensor | None:
        n, values = batch.n_rows, [value.contiguous() for value in draws.values()]
        padded = batch.take(torch.arange(n + -n % BLOCK).clamp_max(n - 1))
        if not self._built:
            self._built.append(self._build(draws, padded.take(slice(BLOCK))))
        if (kernel := self._built[0]) is None:
            return None
        columns, rows = _per_row(padded), [arg.clone() for arg in kernel.args[len(values) :]]
        block = kernel.results[0].new_empty(len(values[0]), *kernel.results[0].shape)
        run = kernel.bind([*values, *rows], [block])
        outputs = block.new_empty(*block.shape[:2], padded.n_rows)
        for chunk in row_chunks(padded.n_rows, BLOCK):
            for buffer, column in zip(rows, columns, strict=True):
                buffer.copy_(column[chunk])
            run()
            outputs[..., chunk] = block
        return outputs[..., :n].mT

    @cached_property
    def _built(self) -> list[Kernel | None]:
        """As a cached value it stays behind when this is sent to a worker."""
        return []

    def _build(self, draws: Draw, rows: Batch) -> Kernel | None:
        """None where the model cannot be lowered, or draws noise, which all rows must share."""

        def fn(*args: Tensor) -> Sequence[Tensor]:
            pending = iter(args)
            draw = {name: next(pending) for name in draws}
            batch = map_tensors(lambda _: next(pending), rows._replace(shared=None))
            return [self(draw, batch._replace(shared=rows.shared)).T]

        # A table's rows lie next to each other in memory, since that is the axis to vectorise.
        data = [t.T.contiguous().T if t.ndim == 2 else t.contiguous() for t in _per_row(rows)]
        first, last = ([*(v[i].contiguous() for v in draws.values()), *data] for i in (0, -1))
        with torch.random.fork_rng(devices=[]):
            before = torch.get_rng_state()
            fn(*first)
            if not torch.equal(before, torch.get_rng_state()):
                return None
        kernel = compile_kernel(fn, first, calls=0, compile=True, also_at=[last], native_only=True)
        return kernel if kernel.compiled else None


def _per_row(batch: Batch) -> list[Tensor]:
    return tensors_in(batch._replace(shared=None))
