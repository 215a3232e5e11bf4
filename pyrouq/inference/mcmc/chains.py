"""Chains that follow a plan: here or on an executor's workers, and from a checkpoint."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyrouq.compiler.gradient import PicklableGradient
from pyrouq.core.executors import map_jobs
from pyrouq.inference.loop import Lockstep, State
from pyrouq.inference.method import Run

_STEPS_IN_A_JOB = 5_000  # With a checkpoint, which sees a worker's chains only between jobs.

Look = tuple[Tensor, ...]


class Stretch(NamedTuple):
    """Fill these fields of the state with `values`, take `steps`, and if `keep`, take a look."""

    steps: int
    values: Mapping[str, float]
    keep: bool = True


class Chains(Lockstep[State]):
    """Chains in lockstep that can also `follow` a plan."""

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
        work = partial(_one_chain, PicklableGradient.of(self._gradient))
        ends, noises, looks = zip(
            *map_jobs(work, jobs, run.executor, lambda *_: bar.update(steps / n)), strict=True
        )
        for field, *pieces in zip(self.state, *ends, strict=True):
            field.copy_(torch.cat(pieces))
        self._jump(self._taken + steps, torch.cat(noises))
        return [tuple(map(torch.cat, zip(*now, strict=True))) for now in zip(*looks, strict=True)]


class _Job(NamedTuple):
    make: Callable[..., Any]
    state: Any
    noise: Tensor
    seed: int  # For what the model itself draws, such as dropout masks.
    taken: int
    leg: Sequence[Stretch]
    fields: Sequence[str]


def _one_chain(gradient: PicklableGradient, job: _Job) -> tuple[Any, Tensor, list[Look]]:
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
