"""The loop that optimisers and unadjusted samplers share: a gradient, then an update."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from pyrouq.density import GradientKernel, compile_kernel
from pyrouq.inference.method import Run
from pyrouq.inference.portable import Portable
from pyrouq.runtime.jobs import map_jobs

State = TypeVar("State", bound=tuple[Tensor, ...])
Update = Callable[[State, Tensor, Tensor, Tensor], State]

_NOISE_AT_ONCE = 2**15
# With less arithmetic in a step, threads would mostly wait for each other's turn at Python.
_WORTH_A_THREAD = 100_000
_STEPS_IN_A_JOB = 5_000  # With a checkpoint, which sees a worker's chains only between jobs.

Look = tuple[Tensor, ...]


class Stretch(NamedTuple):
    """Fill these fields of the state with `values`, take `steps`, and if `keep`, take a look."""

    steps: int
    values: Mapping[str, float]
    keep: bool = True


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def threads_for(gradient: GradientKernel, chains: int, chains_per_call: int = 1) -> int:
    """How many threads to spread chains over. Eager Pyro has one handler stack, and gets one."""
    work = gradient.rows * gradient.density.dim * chains_per_call
    if gradient.backend == "eager" or work < _WORTH_A_THREAD or gradient.density.model.stream:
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
        self._like = partial(Chains, update=update, together=together, **settings)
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

    def follow(
        self, plan: Sequence[Stretch], fields: Sequence[str], run: Run, bar: Any
    ) -> Iterator[Look]:
        """Go through a plan, and give copies of these fields after each stretch that is kept.

        This is where chains go to the run's executor, and resume from its checkpoint.
        """
        slot, state = run.checkpoint.slot(plan, fields), self.state._asdict()  # type: ignore[attr-defined]
        looks: list[Look] = []
        done = 0
        if saved := slot.restore_state(state):
            done = int(saved["done"])
            self._jump(int(saved["taken"]), torch.tensor(saved["noise"]))
            seen = [torch.tensor(saved[f"seen {name}"]) for name in fields]
            looks += zip(*seen, strict=True)
            bar.update(sum(stretch.steps for stretch in plan[:done]))
            yield from looks[:]
        away = run.executor is not None and len(self.generators) > 1
        reach = 0 if not away else _STEPS_IN_A_JOB if run.checkpoint.path else torch.inf
        for leg in _legs(plan[done:], reach):
            new = self._away(leg, fields, run, bar) if away else self._here(leg, fields, bar.update)
            done += len(leg)
            if run.checkpoint.writes:
                looks += new
                if slot.due or done == len(plan):
                    kept = {f"seen {name}": _stack(looks, i) for i, name in enumerate(fields)}
                    slot.save_state(state, done=done, taken=self._taken, noise=self._noise, **kept)
            yield from new

    def _here(
        self, leg: Sequence[Stretch], fields: Sequence[str], on_steps: Callable[[int], Any]
    ) -> list[Look]:
        looks = []
        for stretch in leg:
            for name, value in stretch.values.items():
                getattr(self.state, name).fill_(value)
            self.advance(stretch.steps)
            on_steps(stretch.steps)
            if stretch.keep:
                looks.append(tuple(getattr(self.state, name).clone() for name in fields))
        return looks

    def _away(
        self, leg: Sequence[Stretch], fields: Sequence[str], run: Run, bar: Any
    ) -> list[Look]:
        """As `_here`, with a job for each chain."""
        n, steps = len(self.generators), sum(stretch.steps for stretch in leg)
        seeds, noise = run.seeds(n, purpose=2 + self._taken), self._noise
        parts = [type(self.state)(*(f[i : i + 1].clone() for f in self.state)) for i in range(n)]
        jobs = [
            _Job(self._like, parts[i], noise[i : i + 1].clone(), seeds[i], self._taken, leg, fields)
            for i in range(n)
        ]
        work = partial(_one_chain, Portable.of(self._gradient))
        ends, noises, looks = zip(
            *map_jobs(work, jobs, run.executor, lambda *_: bar.update(steps / n)), strict=True
        )
        for field, *pieces in zip(self.state, *ends, strict=True):
            field.copy_(torch.cat(pieces))
        self._jump(self._taken + steps, torch.cat(noises))
        return [tuple(map(torch.cat, zip(*now, strict=True))) for now in zip(*looks, strict=True)]

    @property
    def _noise(self) -> Tensor:
        return torch.stack([generator.get_state() for generator in self.generators])

    def _jump(self, taken: int, noise: Tensor) -> None:
        """Bring the noise and the minibatches to where steps taken elsewhere have left them."""
        for generator, state in zip(self.generators, noise, strict=True):
            generator.set_state(state.clone())
        self._taken = taken
        self._runners = self._bind()

    def __enter__(self) -> "Chains[State]":
        return self

    def __exit__(self, *_: Any) -> None:
        self._pool.shutdown()
        del self._bind, self._runners  # They refer to self, and would wait for the collector.


class _Job(NamedTuple):
    make: Callable[..., Chains[Any]]
    state: Any
    noise: Tensor
    seed: int  # For what the model itself draws, such as dropout masks.
    taken: int
    leg: Sequence[Stretch]
    fields: Sequence[str]


def _one_chain(gradient: Portable, job: _Job) -> tuple[Any, Tensor, list[Look]]:
    with (
        gradient.running(job.seed) as kernel,
        job.make(kernel, state=job.state, seeds=[0]) as chain,
    ):
        chain._jump(job.taken, job.noise)
        looks = chain._here(job.leg, job.fields, lambda steps: None)
        return job.state, chain._noise, looks


def _legs(plan: Sequence[Stretch], steps: float) -> Iterator[Sequence[Stretch]]:
    """The plan in parts that each end once they have this many steps."""
    first, total = 0, 0
    for end, stretch in enumerate(plan, 1):
        total += stretch.steps
        if total >= steps or end == len(plan):
            yield plan[first:end]
            first, total = end, 0


def _stack(looks: Sequence[Look], field: int) -> Tensor:
    return torch.stack([look[field] for look in looks]) if looks else torch.zeros(0)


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
