"""A density's value and gradient for several chains, compiled.

Where rows are independent, the compiled function takes one block of them, and blocks are summed.
So one build serves any number of rows, and minibatches too.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from pyro import poutine
from torch import Tensor

from pyrouq.compiler.compile import Compile, Kernel, all_close, compile_kernel, report_fallback
from pyrouq.compiler.density import Density
from pyrouq.core.isolation import isolated, validation
from pyrouq.core.torch_internals import map_tensors, tensors_in
from pyrouq.data.batch import Batch
from pyrouq.data.stream import shuffled

# Generated code takes this many rows at a time, through the model and back, so that they stay in
# cache. It is a whole number of vectors, and no power of two, whose strides collide in the cache.
_BLOCK = 240
_VECTOR = 16
_SMALL_BLOCK = 48
_CHECKED_ROWS = 2_000


@dataclass(frozen=True)
class Gradient:
    """Computes `value` ``(chain,)`` and `grad` ``(chain, dim)`` at `z`, all in place."""

    z: Tensor
    value: Tensor
    grad: Tensor
    evaluate: Callable[[], None]


@dataclass(frozen=True)
class GradientKernel:
    """A density's gradient, compiled for blocks of rows.

    Attributes
    ----------
    block, rows
        The rows in one block, and in one evaluation: all of them, or a minibatch.
    calls
        How many evaluations it was built for.
    """

    density: Density
    kernel: Kernel
    block: int
    rows: int
    calls: int

    @property
    def backend(self) -> str:
        return self.kernel.backend.name

    def bind(self, z: Tensor, jacobian: bool = True, seed: int = 0, taken: int = 0) -> Gradient:
        """Buffers for the chains in `z` ``(chain, dim)``, which the caller updates in place.

        With minibatches, each evaluation takes the next rows of a shuffle made from `seed`, of
        which `taken` minibatches are used up. Under several ranks, it gives the mean of theirs.
        """
        batch = self.density.model.batch
        return self.on_rows(z, batch if self.rows == batch.n_rows else None, jacobian, seed, taken)

    def on_rows(
        self, z: Tensor, rows: Batch | None, jacobian: bool, seed: int = 0, taken: int = 0
    ) -> Gradient:
        """As `bind`, on these rows, or on minibatches where they are None."""
        value, grad = torch.zeros(len(z), dtype=torch.float64), torch.zeros_like(z)
        model = self.density.model
        if not self.block:
            return Gradient(
                z, value, grad, self.kernel.bind([z, _prior_weights(1, jacobian)], [value, grad])
            )
        blocks = _blocks(
            model.batch.take(slice(self.rows)) if rows is None else rows, self.block, z.dtype
        )
        args = [z, _prior_weights(len(blocks[0]), jacobian), *(tensor[None] for tensor in blocks)]
        run = self.kernel.bind(args, [value, grad])
        if rows is not None:
            return Gradient(z, value, grad, run)
        minibatches = self._minibatches(z.dtype, seed, taken)

        def load_and_run() -> None:
            for buffer, tensor in zip(blocks, next(minibatches), strict=True):
                buffer.copy_(tensor)
            run()
            if model.stream:
                model.stream.ranks.average(value, grad)

        return Gradient(z, value, grad, load_and_run)

    def is_finite(self, z: Tensor) -> bool:
        """Whether the density and its gradient are, at one point."""
        at = self.bind(z[None].clone())
        at.evaluate()
        return bool(at.value.isfinite() and at.grad.isfinite().all())

    def _minibatches(self, dtype: torch.dtype, seed: int, taken: int) -> Iterator[Sequence[Tensor]]:
        """Endless shuffled minibatches in blocks, weighted to stand for all the rows."""
        batch, stream = self.density.model.batch, self.density.model.stream
        source = stream.minibatches if stream else partial(shuffled, batch)
        scale = (stream.stands_for if stream else batch.n_rows) / self.rows
        for some, rows in source(self.rows, seed, taken):
            yield from zip(*_blocked_minibatches(some, rows, self.block, dtype, scale), strict=True)


def compile_gradient(density: Density, calls: int, batch_size: int | None = None) -> GradientKernel:
    """Compile for about this many gradients, unless it has been done. Checked against Pyro.

    `batch_size` is ignored where the rows are coupled.
    """
    rows, separable = _rows_in_a_gradient(density, batch_size)
    known = density.gradients.get(rows)
    if known is None or not (
        known.kernel.compiled or known.kernel.why_slow or calls <= known.calls
    ):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            known = density.gradients[rows] = _build(density, calls, rows, separable)
        density.kernels["gradient", rows] = known.kernel
        report_fallback(known.kernel, density.compile)
    return known


def compile_noisy(
    density: Density, z: Tensor, calls: int, batch_size: int | None, compile: Compile
) -> GradientKernel:
    """For an objective that draws random numbers, such as an ELBO or a dropout loss.

    It is checked against Pyro near `z`, on the same noise. A minibatch is one block, with one draw.
    """
    rows, separable = _rows_in_a_gradient(density, batch_size)
    block = rows if separable else 0
    fn, data = _value_and_grad(density, block)
    nearby = z + 0.02 * torch.cos(torch.arange(len(z)).to(z))
    args, more = ([point, _prior_weights(1, True), *data] for point in (z, nearby))
    kernel = compile_kernel(fn, args, calls=calls, compile=compile, also_at=[more])
    report_fallback(kernel, density.compile)
    density.kernels[type(density).__name__, rows] = kernel
    return GradientKernel(density, kernel, block, rows, calls)


@dataclass(frozen=True)
class PicklableGradient:
    """A gradient to send to a worker: the arguments from which it compiles its own, once."""

    density: Density
    calls: int
    rows: int

    @classmethod
    def of(cls, gradient: GradientKernel) -> "PicklableGradient":
        return cls(replace(gradient.density, kernels={}), gradient.calls, gradient.rows)

    @contextmanager
    def running(self, seed: int) -> Iterator[GradientKernel]:
        """The compiled gradient, with Pyro's global state set as in a fit."""
        with isolated(seed, self.density.model.dtype), poutine.block(), validation(False):
            own = getattr(self.density, "compiled", None)  # As a density that draws noise has.
            yield (own or partial(compile_gradient, self.density))(self.calls, self.rows)


def _rows_in_a_gradient(density: Density, batch_size: int | None) -> tuple[int, bool]:
    """How many rows, and whether their log-likelihood is a sum that can be split."""
    n = density.model.batch.n_rows
    separable = density.model.independent_rows and n > 0
    return min(batch_size or n, n) if separable else n, separable


def _build(density: Density, calls: int, rows: int, separable: bool) -> GradientKernel:
    points = density.start(1).repeat(3, 1)
    points[1:] += 0.3 * torch.randn_like(points[1:])  # Off the start, where a net is nearly linear.

    def attempt(block: int, native_only: bool = False) -> GradientKernel:
        fn, data = _value_and_grad(density, block)
        first, *others = ([z, _prior_weights(1, True), *data] for z in points)
        options: dict[str, Any] = {"also_at": others, "native_only": native_only}
        kernel = compile_kernel(fn, first, calls=calls, compile=density.compile, **options)
        return GradientKernel(density, kernel, block, rows, calls)

    if separable:
        n_blocks = -(-rows // _BLOCK)
        step = _SMALL_BLOCK if n_blocks > 1 else _VECTOR
        # A model that takes a size from its data may not run on a block of it at all.
        with suppress(IndexError, RuntimeError, ValueError):
            blocked = attempt(step * -(-rows // (step * n_blocks)), native_only=True)
            if blocked.backend == "native" and _matches_pyro(blocked, points[1]):
                return blocked
    return attempt(rows if rows < density.model.batch.n_rows else 0)


def _matches_pyro(blocked: GradientKernel, z: Tensor) -> bool:
    """Whether the sum over blocks is what Pyro gives on those rows at once."""
    rows = blocked.density.model.batch.take(slice(_CHECKED_ROWS))
    found = blocked.on_rows(z[None], rows, jacobian=True)
    found.evaluate()
    with torch.enable_grad(), validation(False):
        z = z.clone().requires_grad_()
        value = torch.stack(blocked.density.terms(z, rows)).sum()
        wanted = [value.detach(), torch.autograd.grad(value, z)[0]]
    return all_close([found.value[0], found.grad[0]], wanted, {z.dtype})


def _value_and_grad(density: Density, block: int) -> tuple[Callable[..., Any], list[Tensor]]:
    """The function to compile, and its example data. A `block` of 0 stands for the whole batch."""
    batch, dtype = density.model.batch, density.model.dtype
    template = _weighted(batch.take(slice(block)), dtype) if block else batch

    def fn(z: Tensor, prior_weights: Tensor, *data: Tensor) -> Sequence[Tensor]:
        rows, pending = batch, iter(data)
        if block:
            rows = map_tensors(lambda _: next(pending), template._replace(shared=None))
        with torch.enable_grad(), validation(False):
            z = z.detach().requires_grad_()
            prior, jacobian, likelihood = density.terms(z, rows._replace(shared=batch.shared))
            value = prior_weights[0] * prior + prior_weights[1] * jacobian + likelihood
            return value, torch.autograd.grad(value, z)[0]

    return fn, [tensor[0] for tensor in _blocks(template, block, dtype)] if block else []


def _prior_weights(n_blocks: int, jacobian: bool) -> Tensor:
    """Each block carries an equal part of the prior and of the Jacobian."""
    return torch.tensor([1, jacobian], dtype=torch.float64) / n_blocks


def _weighted(batch: Batch, dtype: torch.dtype) -> Batch:
    weights = torch.ones(batch.n_rows) if batch.weights is None else batch.weights
    return batch._replace(weights=weights.to(dtype))


def _blocks(batch: Batch, block: int, dtype: torch.dtype) -> list[Tensor]:
    """The batch's tensors as ``(block, row, ...)``, padded with rows of zero weight."""
    return [
        tensor[0]
        for tensor in _blocked_minibatches(batch, torch.arange(batch.n_rows)[None], block, dtype)
    ]


def _blocked_minibatches(
    batch: Batch, rows: Tensor, block: int, dtype: torch.dtype, scale: float = 1.0
) -> list[Tensor]:
    """``(minibatch, block, row, ...)`` for the row numbers ``(minibatch, row)`` in `rows`."""
    padding = -rows.shape[1] % block
    real = torch.arange(rows.shape[1] + padding) < rows.shape[1]
    padded = torch.cat([rows, rows[:, :1].expand(-1, padding)], 1)
    taken = batch.take(padded)._replace(shared=None)
    weights = torch.ones(padded.shape) if taken.weights is None else taken.weights
    tensors = tensors_in(taken._replace(weights=weights.to(dtype) * real * scale))
    blocks = [tensor.unflatten(1, (-1, block)) for tensor in tensors]
    # A table's rows lie next to each other in memory, since that is the axis to vectorise.
    return [b.mT.contiguous().mT if b.ndim == 4 else b for b in blocks]
