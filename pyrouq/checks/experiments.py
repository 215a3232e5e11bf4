"""What the checks that refit a model share: their jobs, and the quantities that they judge."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from pyrouq.core.executors import map_jobs
from pyrouq.core.isolation import isolated, resolve_seed
from pyrouq.core.progress import Progress
from pyrouq.errors import DiagnosisWarning, warn
from pyrouq.fitting import Fit, bind, fit_bound
from pyrouq.fitting.draws import Draws
from pyrouq.fitting.export import function_value
from pyrouq.protocols.component import attempt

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


def parameters(draws: Draws, most: int) -> dict[str, np.ndarray]:
    """Elements of the latent sites: about `most` in all, evenly spread within each site."""
    sites = {name: draws.values[name] for name in draws.bound.sites if name in draws.values}
    found = {}
    for name, values in sites.items():
        flat = values.reshape(len(values), -1).double().numpy()
        for i in _evenly_spaced(flat.shape[1], max(1, most // len(sites))):
            place = ", ".join(map(str, np.unravel_index(i, values.shape[1:] or (1,))))
            found[f"{name}[{place}]" if values.ndim > 1 else name] = flat[:, i]
    return found


def predictions(draws: Draws, most: int) -> dict[str, np.ndarray]:
    """The mean, or the last class's probability, at up to `most` of the training rows."""
    bound = draws.bound
    if bound.observed is None:
        return {}
    rows = _evenly_spaced(len(bound.index), most)
    apart = not draws.keeps_rows_together and bound.batch.n_rows
    batch = bound.batch.take(torch.tensor(rows)) if apart else bound.batch
    values = attempt(lambda: draws.per_row(batch, function_value))
    if values is None:
        return {}
    last = values.reshape(len(draws), values.shape[2], -1)[..., -1].numpy()
    return {f"prediction[{row}]": last[:, i if apart else row] for i, row in enumerate(rows)}


def _evenly_spaced(size: int, most: int) -> list[int]:
    return np.unique(np.linspace(0, size - 1, min(size, most)).round().astype(int)).tolist()
