"""The loop that optimisers and unadjusted samplers share: a gradient, then an update."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from pyrouq.density import GradientKernel, compile_kernel

State = TypeVar("State", bound=tuple[Tensor, ...])
Update = Callable[[State, Tensor, Tensor, Tensor], State]

_NOISE_AT_ONCE = 2**15
# With less arithmetic in a step, threads would mostly wait for each other's turn at Python.
_WORTH_A_THREAD = 100_000


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def threads_for(gradient: GradientKernel, chains: int, chains_per_call: int = 1) -> int:
    """How many threads to spread chains over. Eager Pyro has one handler stack, and gets one."""
    work = gradient.rows * gradient.density.dim * chains_per_call
    if gradient.backend == "eager" or work < _WORTH_A_THREAD:
        return 1
    return min(chains, available_cores())


class Chains(Generic[State]):
    """Independent chains that advance by ``state = update(state, log_prob, gradient, noise)``.

    Parameters
    ----------
    update
        A pure function of one chain, which is compiled. `noise` is standard normal.
    state
        A named tuple of ``(chain, ...)`` tensors, which are updated in place and may be edited
        between calls of `advance`. The gradient is taken at its first field.
    seeds
        One for each chain, so that the result does not depend on the number of threads.
    steps
        About how many steps will be taken.
    noise_size
        How many random numbers a step takes.
    """

    def __init__(
        self,
        gradient: GradientKernel,
        update: Update[State],
        state: State,
        seeds: Sequence[int],
        *,
        steps: int,
        noise_size: int = 0,
        jacobian: bool = True,
    ) -> None:
        self.state, n = state, len(seeds)
        self.generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        self.evaluations = 0
        z = state[0]

        def step(value: Tensor, grad: Tensor, noise: Tensor, *fields: Tensor) -> Sequence[Tensor]:
            return update(type(state)(*fields), value, grad, noise)  # type: ignore[arg-type]

        example = [
            z.new_zeros((), dtype=torch.float64),
            torch.cos(z[0]),
            z.new_ones(max(noise_size, 1)),
        ]
        compile = False if gradient.density.compile is False else "auto"
        fields = [field[0] for field in state]
        kernel = compile_kernel(step, example + fields, calls=steps * n, compile=compile)  # type: ignore[arg-type]

        def runner(chains: slice) -> Callable[[int], None]:
            at = gradient.bind(z[chains], jacobian, seeds[0])
            noise = z.new_zeros(len(at.z), max(noise_size, 1))
            own = [field[chains] for field in state]
            move = kernel.bind([at.value, at.grad, noise, *own], own)
            return _runner(at.evaluate, move, noise, self.generators[chains] if noise_size else [])

        size = -(-n // threads_for(gradient, n, max(1, n // available_cores())))
        self._runners = [runner(slice(first, first + size)) for first in range(0, n, size)]
        self._pool = ThreadPoolExecutor(len(self._runners))

    def advance(self, steps: int) -> None:
        """Take this many steps with every chain."""
        first, *others = self._runners
        pending = [self._pool.submit(run, steps) for run in others]
        first(steps)
        for job in pending:
            job.result()
        self.evaluations += steps * len(self.generators)

    def __enter__(self) -> "Chains[State]":
        return self

    def __exit__(self, *_: Any) -> None:
        self._pool.shutdown()


def _runner(
    evaluate: Callable[[], None],
    move: Callable[[], None],
    noise: Tensor,
    generators: Sequence[torch.Generator],
) -> Callable[[int], None]:
    at_once = max(1, _NOISE_AT_ONCE // noise.shape[1])
    stock = noise.new_zeros(len(noise), at_once, noise.shape[1])
    source, target = stock.numpy().swapaxes(0, 1), noise.numpy()

    def run(steps: int) -> None:
        for done in range(0, steps, at_once):
            count = min(at_once, steps - done)
            for numbers, generator in zip(stock, generators, strict=False):
                numbers[:count].normal_(generator=generator)
            for numbers_now in source[:count]:
                target[...] = numbers_now
                evaluate()
                move()

    return run
