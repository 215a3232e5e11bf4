"""The one loop of optimisers and unadjusted samplers: a gradient, then an update.

`Chains.advance` takes steps. `Chains.follow` goes through a schedule of them, here or on an
executor's workers, and resumes from a checkpoint.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Generic, NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from pyrouq.compiler import GradientKernel, compile_kernel
from pyrouq.compiler.gradient import PicklableGradient
from pyrouq.core.executors import map_jobs
from pyrouq.inference.method import Run

State = TypeVar("State", bound=tuple[Tensor, ...])
Update = Callable[[State, Tensor, Tensor, Tensor], State]
Snapshot = tuple[Tensor, ...]

_NOISE_AT_ONCE = 2**15
# With less arithmetic in a step, threads would mostly wait for each other's turn at Python.
_WORTH_A_THREAD = 100_000
_STEPS_IN_A_JOB = 5_000  # With a checkpoint, which sees a worker's chains only between jobs.


class Segment(NamedTuple):
    """Fill these fields of the state with `values`, take `steps`, and if `keep`, a snapshot."""

    steps: int
    values: Mapping[str, float]
    keep: bool = True

    def __repr__(self) -> str:
        # A checkpoint finds a plan's slot by a hash of this text, so it is part of the file format.
        return f"Stretch(steps={self.steps!r}, values={self.values!r}, keep={self.keep!r})"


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
    particles
        For one chain on a random objective, how many estimates of it are averaged in a step.
    after_segment
        Edits the state in place at the end of each segment of a plan. It is not compiled.
    taken
        The steps already taken, whose minibatches are skipped.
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
        particles: int = 1,
        after_segment: Callable[[State], None] | None = None,
        taken: int = 0,
        together: tuple[int, int] | None = None,
    ) -> None:
        self.state, n = state, len(seeds)
        self._gradient, self._taken = gradient, taken
        n_in_all, shuffle = together = together or (n, seeds[0])
        settings: dict[str, Any] = {"steps": steps, "noise_size": noise_size, "jacobian": jacobian}
        self._after_segment = settings["after_segment"] = after_segment
        self._like = partial(Chains, update=update, together=together, **settings)
        self.generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        z, lead = state[0], (particles,) if particles > 1 else ()

        def step(value: Tensor, grad: Tensor, noise: Tensor, *fields: Tensor) -> Sequence[Tensor]:
            if lead:
                value, grad = value.mean(), grad.mean(0)
            return update(type(state)(*fields), value, grad, noise)

        example = [
            z.new_zeros(lead, dtype=torch.float64),
            torch.cos(z[0]).repeat(*lead, 1),
            z.new_ones(max(noise_size, 1)),
        ]
        compile = False if gradient.density.compile is False else "auto"
        fields = [field[0] for field in state]
        kernel = compile_kernel(step, example + fields, calls=steps * n_in_all, compile=compile)  # type: ignore[arg-type]
        if kernel.why_slow:  # So that a silent fallback shows in the fit's info.
            gradient.density.kernels["step", update.__name__] = kernel

        def runner(chains: slice) -> Callable[[int], None]:
            own = [field[chains] for field in state]
            points = own[0].expand(particles, -1) if lead else own[0]
            at = gradient.bind(points, jacobian, shuffle, self._taken)
            noise = z.new_zeros(len(own[0]), max(noise_size, 1))
            move = kernel.bind([at.value, at.grad, noise, *own], own)
            if noise_size:
                return _noisy_runner(at.evaluate, move, noise, self.generators[chains])
            return partial(_run, at.evaluate, move)

        size = -(-n // threads_for(gradient, n, max(1, n // available_cores())))
        self._bind = lambda: [runner(slice(first, first + size)) for first in range(0, n, size)]
        self._runners = self._bind()
        self._pool = ThreadPoolExecutor(len(self._runners))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self._pool.shutdown()
        del self._bind, self._runners  # They refer to self, and would wait for the collector.

    @property
    def evaluations(self) -> int:
        return self._taken * len(self.generators)

    def advance(self, steps: int, **values: float) -> None:
        """Fill these fields of the state with `values`, and take `steps` with every chain."""
        for name, value in values.items():
            getattr(self.state, name).fill_(value)
        first, *others = self._runners
        pending = [self._pool.submit(run, steps) for run in others]
        first(steps)
        for job in pending:
            job.result()
        self._taken += steps

    def follow(
        self, plan: Sequence[Segment], fields: Sequence[str], run: Run, bar: Any
    ) -> Iterator[Snapshot]:
        """Go through a plan, and give copies of these fields after each segment that is kept.

        This is where chains go to the run's executor, and resume from its checkpoint.
        """
        slot, state = run.checkpoint.slot(plan, fields), self.state._asdict()  # type: ignore[attr-defined]
        snapshots: list[Snapshot] = []
        done = 0
        if saved := slot.restore_state(state):
            done = int(saved["done"])
            self._skip_to(int(saved["taken"]), torch.tensor(saved["noise"]))
            snapshots += zip(*(torch.tensor(saved[f"seen {name}"]) for name in fields), strict=True)
            bar.update(sum(segment.steps for segment in plan[:done]))
            yield from snapshots[:]
        remote = run.executor is not None and len(self.generators) > 1
        least = 0 if not remote else _STEPS_IN_A_JOB if run.checkpoint.path else torch.inf
        for part in _parts(plan[done:], least):
            if remote:
                new = self._on_workers(part, fields, run, bar)
            else:
                new = self._in_process(part, fields, bar.update)
            done += len(part)
            if run.checkpoint.writes:
                snapshots += new
                if slot.due or done == len(plan):
                    kept = {f"seen {name}": _stack(snapshots, i) for i, name in enumerate(fields)}
                    slot.save_state(state, done=done, taken=self._taken, noise=self._rng, **kept)
            yield from new

    def _in_process(
        self, plan: Sequence[Segment], fields: Sequence[str], on_steps: Callable[[int], Any]
    ) -> list[Snapshot]:
        snapshots = []
        for segment in plan:
            self.advance(segment.steps, **segment.values)
            on_steps(segment.steps)
            if self._after_segment:
                self._after_segment(self.state)
            if segment.keep:
                snapshots.append(tuple(getattr(self.state, name).clone() for name in fields))
        return snapshots

    def _on_workers(
        self, plan: Sequence[Segment], fields: Sequence[str], run: Run, bar: Any
    ) -> list[Snapshot]:
        """As `_in_process`, with a job for each chain."""
        n, steps = len(self.generators), sum(segment.steps for segment in plan)
        seeds, rng = run.seeds(n, purpose=2 + self._taken), self._rng
        states = [type(self.state)(*(f[i : i + 1].clone() for f in self.state)) for i in range(n)]
        jobs = [
            _Job(self._like, states[i], rng[i : i + 1].clone(), seeds[i], self._taken, plan, fields)
            for i in range(n)
        ]
        work = partial(_one_chain, PicklableGradient.of(self._gradient))
        ends, rngs, seen = zip(
            *map_jobs(work, jobs, run.executor, lambda *_: bar.update(steps / n)), strict=True
        )
        for field, *pieces in zip(self.state, *ends, strict=True):
            field.copy_(torch.cat(pieces))
        self._skip_to(self._taken + steps, torch.cat(rngs))
        return [tuple(map(torch.cat, zip(*now, strict=True))) for now in zip(*seen, strict=True)]

    @property
    def _rng(self) -> Tensor:
        return torch.stack([generator.get_state() for generator in self.generators])

    def _skip_to(self, taken: int, rng: Tensor) -> None:
        """Bring the noise and the minibatches to where steps taken elsewhere have left them."""
        for generator, state in zip(self.generators, rng, strict=True):
            generator.set_state(state.clone())
        self._taken = taken
        self._runners = self._bind()


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def threads_for(gradient: GradientKernel, chains: int, chains_per_call: int = 1) -> int:
    """How many threads to spread chains over. Eager Pyro has one handler stack, and gets one."""
    work = gradient.rows * gradient.density.dim * chains_per_call
    if gradient.backend == "eager" or work < _WORTH_A_THREAD or gradient.density.model.stream:
        return 1
    return min(chains, available_cores())


def _run(evaluate: Callable[[], None], move: Callable[[], None], steps: int) -> None:
    for _ in range(steps):
        evaluate()
        move()


def _noisy_runner(
    evaluate: Callable[[], None],
    move: Callable[[], None],
    noise: Tensor,
    generators: Sequence[torch.Generator],
) -> Callable[[int], None]:
    """As `_run`, with `noise` filled afresh before each step."""
    at_once = max(1, _NOISE_AT_ONCE // noise.shape[1])
    stock = noise.new_zeros(len(noise), at_once, noise.shape[1])
    source, target = stock.numpy().swapaxes(0, 1), noise.numpy()

    def run(steps: int) -> None:
        for done in range(0, steps, at_once):
            count = min(at_once, steps - done)
            for numbers, generator in zip(stock, generators, strict=True):
                numbers[:count].normal_(generator=generator)
            for numbers_now in source[:count]:
                target[...] = numbers_now
                evaluate()
                move()

    return run


class _Job(NamedTuple):
    make: Callable[..., Any]
    state: Any
    rng: Tensor
    seed: int  # For what the model itself draws, such as dropout masks.
    taken: int
    plan: Sequence[Segment]
    fields: Sequence[str]


def _one_chain(gradient: PicklableGradient, job: _Job) -> tuple[Any, Tensor, list[Snapshot]]:
    with (
        gradient.running(job.seed) as kernel,
        job.make(kernel, state=job.state, seeds=[0]) as chain,
    ):
        chain._skip_to(job.taken, job.rng)
        snapshots = chain._in_process(job.plan, job.fields, lambda steps: None)
        return job.state, chain._rng, snapshots


def _parts(plan: Sequence[Segment], steps: float) -> Iterator[Sequence[Segment]]:
    """The plan in parts that each end once they have this many steps."""
    first, total = 0, 0
    for end, segment in enumerate(plan, 1):
        total += segment.steps
        if total >= steps or end == len(plan):
            yield plan[first:end]
            first, total = end, 0


def _stack(snapshots: Sequence[Snapshot], field: int) -> Tensor:
    return torch.stack([one[field] for one in snapshots]) if snapshots else torch.zeros(0)
