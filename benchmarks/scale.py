"""The speed-up from more processes, and the memory of a long stream.

python -m benchmarks.scale dask | torchrun | stream
"""

import argparse
import os
import threading
import time
import warnings
from contextlib import contextmanager
from functools import partial

import numpy as np
import psutil
import pyro
import pyro.distributions as dist
import torch
from torch.utils.data import DataLoader, IterableDataset

import pyrouq as uq
from benchmarks.clusters import dask_cluster, torchrun

FEATURES = 10
TRUTH = np.linspace(-1, 1, FEATURES)


def rows(n, seed=0):
    random = np.random.default_rng(seed)
    x = random.standard_normal((n, FEATURES))
    return x, x @ TRUTH + random.standard_normal(n)


def linear(x, y=None):
    w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([FEATURES]).to_event(1))
    with pyro.plate("row", len(x)):
        pyro.sample("y", dist.Normal(x @ w, 1.0), obs=y)


def timed(work):
    started = time.perf_counter()
    result = work()
    return result, time.perf_counter() - started


def dask():
    """Each job is run once beforehand, so that nothing that is timed compiles or imports."""
    x, y = rows(500)
    new = rows(12_000, seed=1)[0]
    fitted = uq.fit(linear, x, y, method="laplace", seed=0, compile=False)

    def chains(executor):
        options = {"method": uq.NUTS(draws=40, warmup=40), "compile": False, "executor": executor}
        return uq.fit(linear, x, y, seed=0, **options).posterior["w"]

    cases = {
        "NUTS, model not compiled": chains,
        "intervals for 12,000 rows": lambda e: fitted.predict(new, executor=e).interval()[0],
    }
    with dask_cluster(2) as (client, _):
        print("| job | no executor, s | 2 workers, s | speed-up | same result |")
        for name, work in cases.items():
            work(client)
            (here, local), (there, remote) = (timed(partial(work, e)) for e in (None, client))
            same = here.equals(there)
            print(f"| {name} | {local:.1f} | {remote:.1f} | {local / remote:.2f} | {same} |")


def one_rank():
    """The same steps of 8,192 rows: shared between the ranks, and then on rank 0 alone."""
    rank, count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    (x, y), (x_new, y_new) = rows(200_000), rows(2000, seed=1)

    def fit(steps, shards):
        method = uq.SVI(steps=steps, batch_size=8192 // shards, temperature=1.0, draws=100)
        own = slice(rank, None, shards)
        options = {"method": method, "seed": 0, "distributed": shards > 1}
        return uq.fit(uq.BNN(hidden=[32]), x[own], y[own], **options)

    for shards in (count,) if rank else (count, 1):
        fit(400, shards)
        result, seconds = timed(partial(fit, 2000, shards))
        nll = uq.score(result.predict(x_new), y_new)["nll"]
        if rank == 0:
            print(f"{shards} process(es): {seconds:.1f} s, test NLL {nll:.3f}", flush=True)


@contextmanager
def peak_memory():
    """A list that ends with the most resident memory seen, in MB."""
    peak, done = [0.0], threading.Event()

    def watch():
        while not done.wait(0.02):
            peak[0] = max(peak[0], psutil.Process().memory_info().rss / 1e6)

    watcher = threading.Thread(target=watch)
    watcher.start()
    yield peak
    done.set()
    watcher.join()


class Generated(IterableDataset):
    """The same rows on every pass, made as they are asked for."""

    def __init__(self, n, size=10_000):
        self.batches, self.size = n // size, size

    def __iter__(self):
        return (rows(self.size, seed) for seed in range(self.batches))


def stream():
    print("| rows | their size, MB | peak, MB | s | worst mean error, sds | sd / exact sd |")
    for n in (500_000, 5_000_000):
        data = Generated(n)
        with peak_memory() as peak:
            fit = uq.fit(linear, DataLoader(data, batch_size=None), method="svi", seed=0)
        precision, shift = np.eye(FEATURES), np.zeros(FEATURES)
        for x, y in data:
            precision, shift = precision + x.T @ x, shift + x.T @ y
        mean, sd = np.linalg.solve(precision, shift), np.diag(np.linalg.inv(precision)) ** 0.5
        w = fit.posterior["w"][0].to_numpy()
        error, ratio = np.abs((w.mean(0) - mean) / sd).max(), w.std(0) / sd
        print(
            f"| {n:,} | {8e-6 * n * (FEATURES + 1):.0f} | {peak[0]:.0f} | {fit.info['seconds']:.0f}"
            f" | {error:.2f} | {ratio.min():.2f} to {ratio.max():.2f} |"
        )


def ranks():
    torchrun(2, __file__, "one_rank")


if __name__ == "__main__":
    parts = {f.__name__: f for f in (dask, stream, one_rank)} | {"torchrun": ranks}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    warnings.simplefilter("ignore", uq.UQWarning)
    torch.set_num_threads(1)
    parts[parser.parse_args().part]()
