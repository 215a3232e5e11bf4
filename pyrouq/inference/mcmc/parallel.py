"""Run the chains of NUTS or HMC: in threads, on an executor's workers, or one after another."""

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from pyrouq.compiler import GradientKernel
from pyrouq.compiler.gradient import PicklableGradient
from pyrouq.core.executors import map_jobs
from pyrouq.inference.chains import available_cores, threads_for
from pyrouq.inference.mcmc.sampler import Samples, starting_points
from pyrouq.inference.method import Run


@dataclass(frozen=True)
class Chain:
    """Draws after warm-up ``(draw, dim)``, their statistics, and the gradients in all."""

    z: np.ndarray
    stats: dict[str, np.ndarray]
    evaluations: int


def run_chains(
    driver: Callable[..., Chain],
    gradient: GradientKernel,
    chains: int,
    run: Run,
    label: str,
    length: int,
    threaded: bool = False,
    starts: torch.Tensor | None = None,
) -> Samples:
    """``driver(gradient, seed, on_draw=, stop=)`` for each chain. Ctrl-C keeps the draws so far.

    `length` counts a chain's draws with its warm-up. The checkpoint keeps each finished chain.
    """
    evaluations = 0
    if starts is None:
        starts, evaluations = starting_points(gradient.density, chains, run)
    stop, seeds = threading.Event(), run.seeds(chains)
    slots = [run.checkpoint.slot(label, seed) for seed in seeds]
    results = [_restored(slot.saved) if slot.saved else None for slot in slots]
    todo = [i for i, result in enumerate(results) if result is None]
    with run.progress.bar(label, len(todo) * length) as bar:

        def keep(i: int, chain: Chain) -> None:
            results[i] = chain
            if not stop.is_set():
                slots[i].save({"z": chain.z, "evaluations": chain.evaluations, **chain.stats})
                run.checkpoint.flush()

        def run_here(i: int) -> None:
            if not stop.is_set():
                keep(i, driver(bound[i], seeds[i], on_draw=bar.update, stop=stop))

        def received(number: int, chain: Chain) -> None:
            keep(todo[number], chain)
            bar.update(length)

        if run.executor is not None:
            jobs = [(driver, starts[i].clone(), seeds[i]) for i in todo]
            work = partial(_run_on_worker, PicklableGradient.of(gradient))
            try:
                map_jobs(work, jobs, run.executor, received)
            except KeyboardInterrupt:
                stop.set()
        else:
            bound = {i: gradient.bind(starts[i][None].clone()) for i in todo}
            if threaded:
                native = gradient.backend == "native"  # Its chains never wait for the GIL.
                threads = available_cores() if native else threads_for(gradient, chains)
                _in_threads(run_here, todo, threads, stop)
            else:
                list(map(run_here, todo))
    started = [result for result in results if result is not None]
    evaluations += sum(result.evaluations for result in started)
    # Chains must be equally long, so after an interruption keep the largest chains × draws.
    lengths = [len(result.z) for result in started]
    draws = max(lengths, key=lambda n: n * sum(other >= n for other in lengths), default=0)
    kept = [result for result in started if len(result.z) >= draws > 0]
    if not kept:
        return Samples.none()
    z = torch.tensor(np.stack([result.z[:draws] for result in kept]), dtype=starts.dtype)
    stats = {name: np.stack([r.stats[name][:draws] for r in kept]) for name in kept[0].stats}
    return Samples(z, evaluations, stats, interrupted=stop.is_set())


def _run_on_worker(
    gradient: PicklableGradient, job: tuple[Callable[..., Chain], torch.Tensor, int]
) -> Chain:
    driver, start, seed = job
    stop = threading.Event()
    with gradient.running(seed) as kernel:
        chain = driver(kernel.bind(start[None].clone()), seed, on_draw=lambda *_: None, stop=stop)
    if stop.is_set():  # Ctrl-C reached the worker, and half a chain must not pass for a whole one.
        raise KeyboardInterrupt
    return chain


def _restored(saved: Mapping[str, np.ndarray]) -> Chain:
    stats = {name: value for name, value in saved.items() if name not in ("z", "evaluations")}
    return Chain(saved["z"], stats, int(saved["evaluations"]))


def _in_threads(
    fn: Callable[[int], None], jobs: Sequence[int], threads: int, stop: threading.Event
) -> None:
    with ThreadPoolExecutor(threads) as pool:
        pending = [pool.submit(fn, job) for job in jobs]
        try:
            while wait(pending, timeout=0.2).not_done:
                pass
        except KeyboardInterrupt:
            stop.set()
    for job in pending:
        job.result()  # Raises what the chain raised.
