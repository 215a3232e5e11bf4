"""The loop that optimisers and unadjusted samplers share: a gradient, then an update."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Generic, Self, TypeVar

import torch
from torch import Tensor

from pyrouq.compiler import GradientKernel, compile_kernel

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
    if gradient.backend == "eager" or work < _WORTH_A_THREAD or gradient.density.model.stream:
        return 1
    return min(chains, available_cores())


class Lockstep(Generic[State]):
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
    together
        For a part of a larger set of chains, how many those are, and the first one's seed.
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
        together: tuple[int, int] | None = None,
    ) -> None:
        self.state, n = state, len(seeds)
        self._gradient, self._taken = gradient, 0
        n_in_all, shuffle = together = together or (n, seeds[0])
        settings: dict[str, Any] = {"steps": steps, "noise_size": noise_size, "jacobian": jacobian}
        self._like = partial(type(self), update=update, together=together, **settings)
        self.generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        z = state[0]

        def step(value: Tensor, grad: Tensor, noise: Tensor, *fields: Tensor) -> Sequence[Tensor]:
            return update(type(state)(*fields), value, grad, noise)

        example = [
            z.new_zeros((), dtype=torch.float64),
            torch.cos(z[0]),
            z.new_ones(max(noise_size, 1)),
        ]
        compile = False if gradient.density.compile is False else "auto"
        fields = [field[0] for field in state]
        kernel = compile_kernel(step, example + fields, calls=steps * n_in_all, compile=compile)  # type: ignore[arg-type]
        if kernel.why_slow:  # So that a silent fallback shows in the fit's info.
            gradient.density.kernels["step", update.__name__] = kernel

        def runner(chains: slice) -> Callable[[int], None]:
            at = gradient.bind(z[chains], jacobian, shuffle, self._taken)
            noise = z.new_zeros(len(at.z), max(noise_size, 1))
            own = [field[chains] for field in state]
            move = kernel.bind([at.value, at.grad, noise, *own], own)
            return _runner(at.evaluate, move, noise, self.generators[chains] if noise_size else [])

        size = -(-n // threads_for(gradient, n, max(1, n // available_cores())))
        self._bind = lambda: [runner(slice(first, first + size)) for first in range(0, n, size)]
        self._runners = self._bind()
        self._pool = ThreadPoolExecutor(len(self._runners))

    @property
    def evaluations(self) -> int:
        return self._taken * len(self.generators)

    def advance(self, steps: int) -> None:
        """Take this many steps with every chain."""
        first, *others = self._runners
        pending = [self._pool.submit(run, steps) for run in others]
        first(steps)
        for job in pending:
            job.result()
        self._taken += steps

    @property
    def _noise(self) -> Tensor:
        return torch.stack([generator.get_state() for generator in self.generators])

    def _jump(self, taken: int, noise: Tensor) -> None:
        """Bring the noise and the minibatches to where steps taken elsewhere have left them."""
        for generator, state in zip(self.generators, noise, strict=True):
            generator.set_state(state.clone())
        self._taken = taken
        self._runners = self._bind()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self._pool.shutdown()
        del self._bind, self._runners  # They refer to self, and would wait for the collector.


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
