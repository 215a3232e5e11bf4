"""The No-U-Turn sampler."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import pyro.infer
import torch

from pyrouq.density import Density, Gradient, compile_gradient
from pyrouq.inference import nutpie_driver, pyro_driver
from pyrouq.inference.chains import threads_for
from pyrouq.inference.method import Run
from pyrouq.inference.nutpie_driver import Chain
from pyrouq.inference.sampler import Sampler, Samples, starting_points
from pyrouq.runtime.settings import require_counts, require_one_of, require_positive

# Up to this size, the mass matrix learns correlations as well as scales.
_DENSE_UP_TO = 50


@dataclass(frozen=True)
class NUTS(Sampler):
    """The No-U-Turn sampler (Hoffman and Gelman, 2014): slow on nets, and the exact reference.

    Parameters
    ----------
    chains, draws, warmup
        By default 4 chains of 1,000 draws after 1,000 of warm-up. On a net a draw takes about
        1,000 gradients, so chains start from separate MAP fits, and take 200 after 200.
    target_accept
        Raise it, towards 1, against divergences.
    max_tree_depth
        A draw takes at most 2 to this power of gradients.
    backend
        "nutpie", or "pyro" for Pyro's own kernel. Both use the same checked gradient.

    Examples
    --------
    >>> import pyro, pyro.distributions as dist, pyrouq as uq
    >>> def model():
    ...     pyro.sample("rate", dist.Gamma(3.0, 2.0))
    >>> fit = uq.fit(model, method=uq.NUTS(chains=2), seed=0)
    >>> round(fit.posterior["rate"].mean().item() * 2) / 2
    1.5
    """

    chains: int = 4
    draws: int | None = None
    warmup: int | None = None
    target_accept: float = 0.85
    max_tree_depth: int = 10
    backend: Literal["nutpie", "pyro"] = "nutpie"

    name = "nuts"

    def __post_init__(self) -> None:
        require_counts(self, "chains", "draws", "warmup", "max_tree_depth")
        require_positive(self, "target_accept", below=1)
        require_one_of(self, "backend", ["nutpie", "pyro"])

    def sample(self, density: Density, run: Run) -> Samples:
        length = 1000 if density.model.identifiable else 200
        draws, warmup = self.draws or length, self.warmup or length
        steps_per_draw = min(2**self.max_tree_depth, 15 if density.model.identifiable else 1000)
        gradient = compile_gradient(density, self.chains * (draws + warmup) * steps_per_draw)
        starts, evaluations = starting_points(density, self.chains, run)
        driver = self._driver(density.model.identifiable and 1 < density.dim <= _DENSE_UP_TO)
        jobs = [
            partial(driver, gradient.bind(z[None].clone()), seed, draws=draws, warmup=warmup)
            for z, seed in zip(starts, run.seeds(self.chains), strict=True)
        ]
        threads = threads_for(gradient, self.chains) if self.backend == "nutpie" else 0
        samples = run_chains(jobs, threads, run, "NUTS", draws + warmup, starts.dtype)
        return replace(samples, evaluations=samples.evaluations + evaluations)

    def _driver(self, dense: bool) -> Callable[..., Chain]:
        if self.backend == "nutpie":
            settings = {"target_accept": self.target_accept, "max_tree_depth": self.max_tree_depth}
            return partial(nutpie_driver.run_chain, dense=dense, **settings)  # type: ignore[arg-type]
        kernel = partial(
            pyro.infer.NUTS,
            target_accept_prob=self.target_accept,
            max_tree_depth=self.max_tree_depth,
            full_mass=dense,
        )

        def by_pyro(gradient: Gradient, seed: int, **options: Any) -> Chain:
            return pyro_driver.run_chain(gradient, seed, kernel, **options)

        return by_pyro


def run_chains(
    jobs: Sequence[Callable[..., Chain]],
    threads: int,
    run: Run,
    label: str,
    length: int,
    dtype: torch.dtype,
) -> Samples:
    """Run one job a chain, in threads or (with 0) in this one. Ctrl-C keeps the draws so far."""
    stop = threading.Event()
    with run.progress.bar(label, len(jobs) * length) as bar:

        def chain(job: Callable[..., Chain]) -> Chain | None:
            return None if stop.is_set() else job(on_draw=bar.update, stop=stop)

        results = _in_threads(chain, jobs, threads, stop) if threads else list(map(chain, jobs))
    started = [result for result in results if result is not None]
    evaluations = sum(result.evaluations for result in started)
    # Chains must be equally long, so after an interruption keep the fullest rectangle of draws.
    lengths = [len(result.z) for result in started]
    draws = max(lengths, key=lambda n: n * sum(other >= n for other in lengths), default=0)
    kept = [result for result in started if len(result.z) >= draws > 0]
    if not kept:
        return Samples(torch.zeros(0, 0, 0), evaluations, interrupted=True)
    z = torch.tensor(np.stack([result.z[:draws] for result in kept]), dtype=dtype)
    stats = {name: np.stack([r.stats[name][:draws] for r in kept]) for name in kept[0].stats}
    return Samples(z, evaluations, stats, interrupted=stop.is_set())


def _in_threads(
    fn: Callable[[Any], Any], jobs: Sequence[Any], threads: int, stop: threading.Event
) -> list[Any]:
    with ThreadPoolExecutor(threads) as pool:
        pending = [pool.submit(fn, job) for job in jobs]
        try:
            while wait(pending, timeout=0.2).not_done:
                pass
        except KeyboardInterrupt:
            stop.set()
    return [job.result() for job in pending]
