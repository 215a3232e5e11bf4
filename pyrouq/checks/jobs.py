"""Run the independent, seeded fits of an experiment."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from pyrouq.runtime.isolation import resolve_seed
from pyrouq.runtime.progress import Progress

Job = TypeVar("Job")
Result = TypeVar("Result")


def run_jobs(
    run: Callable[[Job], Result], jobs: Sequence[Job], label: str, progress: bool
) -> list[Result]:
    """``run(job)`` for each job, in order. A job carries its seed, and shares no state."""
    results = []
    with Progress(progress).bar(label, len(jobs)) as bar:
        for job in jobs:
            results.append(run(job))
            bar.update()
    return results


def seeds_from(seed: int | None, n: int) -> list[int]:
    return (np.random.SeedSequence(resolve_seed(seed)).generate_state(n) >> 1).tolist()
