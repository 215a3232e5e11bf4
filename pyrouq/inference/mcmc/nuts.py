"""The No-U-Turn sampler."""

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import pyro.infer
import torch

from pyrouq.compiler import Density, Gradient, GradientKernel, compile_gradient
from pyrouq.compiler.gradient import PicklableGradient
from pyrouq.core.executors import map_jobs
from pyrouq.core.settings import require_counts, require_one_of, require_positive
from pyrouq.data.limits import require_room_for_draws
from pyrouq.inference.chains import threads_for
from pyrouq.inference.mcmc import nutpie_driver, pyro_driver
from pyrouq.inference.mcmc.nutpie_driver import Chain
from pyrouq.inference.mcmc.sampler import Sampler, Samples, starting_points
from pyrouq.inference.method import Run


@dataclass(frozen=True)
class NUTS(Sampler, stored_as="inference.NUTS"):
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
        kind = density.model.kind
        draws, warmup = self.draws or kind.nuts_draws, self.warmup or kind.nuts_draws
        require_room_for_draws(self.chains * draws, density.dim)
        steps_per_draw = min(2**self.max_tree_depth, kind.nuts_steps)
        gradient = compile_gradient(density, self.chains * (draws + warmup) * steps_per_draw)
        starts, evaluations = starting_points(density, self.chains, run)
        driver = self._driver(1 < density.dim <= kind.dense_mass_up_to)
        driver, threaded = partial(driver, draws=draws, warmup=warmup), self.backend == "nutpie"
        samples = run_chains(driver, gradient, starts, run, "NUTS", draws + warmup, threaded)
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
    driver: Callable[..., Chain],
    gradient: GradientKernel,
    starts: torch.Tensor,
    run: Run,
    label: str,
    length: int,
    threaded: bool = False,
) -> Samples:
    """``driver(gradient, seed, on_draw=, stop=)`` from each start. Ctrl-C keeps the draws so far.

    Chains run on the executor, or in threads, or in turn. The checkpoint keeps each finished one.
    """
    stop, seeds = threading.Event(), run.seeds(len(starts))
    slots = [run.checkpoint.slot(label, seed) for seed in seeds]
    results = [_chain_in(slot.saved) if slot.saved else None for slot in slots]
    left = [i for i, result in enumerate(results) if result is None]
    with run.progress.bar(label, len(left) * length) as bar:

        def keep(i: int, chain: Chain) -> None:
            results[i] = chain
            if not stop.is_set():
                slots[i].save({"z": chain.z, "evaluations": chain.evaluations, **chain.stats})
                run.checkpoint.flush()

        def here(i: int) -> None:
            if not stop.is_set():
                keep(i, driver(bound[i], seeds[i], on_draw=bar.update, stop=stop))

        def arrived(number: int, chain: Chain) -> None:
            keep(left[number], chain)
            bar.update(length)

        if run.executor is not None:
            jobs = [(driver, starts[i].clone(), seeds[i]) for i in left]
            try:
                map_jobs(
                    partial(_one_chain, PicklableGradient.of(gradient)), jobs, run.executor, arrived
                )
            except KeyboardInterrupt:
                stop.set()
        else:
            bound = {i: gradient.bind(starts[i][None].clone()) for i in left}
            if threaded:
                _in_threads(here, left, threads_for(gradient, len(starts)), stop)
            else:
                list(map(here, left))
    started = [result for result in results if result is not None]
    evaluations = sum(result.evaluations for result in started)
    # Chains must be equally long, so after an interruption keep the fullest rectangle of draws.
    lengths = [len(result.z) for result in started]
    draws = max(lengths, key=lambda n: n * sum(other >= n for other in lengths), default=0)
    kept = [result for result in started if len(result.z) >= draws > 0]
    if not kept:
        return Samples(torch.zeros(0, 0, 0), evaluations, interrupted=True)
    z = torch.tensor(np.stack([result.z[:draws] for result in kept]), dtype=starts.dtype)
    stats = {name: np.stack([r.stats[name][:draws] for r in kept]) for name in kept[0].stats}
    return Samples(z, evaluations, stats, interrupted=stop.is_set())


def _one_chain(
    gradient: PicklableGradient, job: tuple[Callable[..., Chain], torch.Tensor, int]
) -> Chain:
    driver, start, seed = job
    stop = threading.Event()
    with gradient.running(seed) as kernel:
        chain = driver(kernel.bind(start[None].clone()), seed, on_draw=lambda: None, stop=stop)
    if stop.is_set():  # Ctrl-C reached the worker, and half a chain must not pass for a whole one.
        raise KeyboardInterrupt
    return chain


def _chain_in(saved: Mapping[str, np.ndarray]) -> Chain:
    stats = {name: value for name, value in saved.items() if name not in ("z", "evaluations")}
    return Chain(saved["z"], stats, int(saved["evaluations"]))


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
