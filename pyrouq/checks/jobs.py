"""Run the independent, seeded fits of an experiment."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from pyrouq.errors import DiagnosisWarning, warn
from pyrouq.fitting import Fit, bind, fit_bound
from pyrouq.runtime.isolation import isolated, resolve_seed
from pyrouq.runtime.jobs import map_jobs
from pyrouq.runtime.progress import Progress

Job = TypeVar("Job")
Result = TypeVar("Result")


class Refit(NamedTuple):
    model: Any
    x: Any
    y: Any
    seed: int


def refit(method: Any, job: Refit) -> Fit:
    with isolated(job.seed):
        bound = bind(job.model, job.x, job.y)
    fit = fit_bound(bound, method, seed=job.seed)
    if problems := fit.diagnose().problems:
        warn(f"A refit on {len(bound.index):,} rows is doubtful. {problems[0]}", DiagnosisWarning)
    return fit


def run_jobs(
    run: Callable[[Job], Result], jobs: Sequence[Job], label: str, progress: bool, executor: Any
) -> list[Result]:
    """``run(job)`` for each job, in order. A job carries its seed, and shares no state."""
    with Progress(progress).bar(label, len(jobs)) as bar:
        return map_jobs(run, jobs, executor, lambda *_: bar.update())


def seeds_from(seed: int | None, n: int) -> list[int]:
    return (np.random.SeedSequence(resolve_seed(seed)).generate_state(n) >> 1).tolist()
