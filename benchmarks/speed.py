"""Speed and memory, as ratios to peers in the same run. Run it while nothing else runs.

    python -m benchmarks.speed [pyro] [jax] [start] [scaling]

Everything is pinned to one core, but for the default fit in a new process.
"""

import json
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pyro.distributions as dist
import torch
from pyro.infer.autoguide import AutoNormal

import pyrouq as uq
from benchmarks import speed_peers as peers
from benchmarks.speed_peers import timed
from benchmarks.uci_data import load_split
from pyrouq.compiler import Density, compile_gradient
from pyrouq.core.isolation import isolated, validation
from pyrouq.fitting import bind, fit_bound
from pyrouq.inference.optimize import Adam
from pyrouq.inference.vi.elbo import Elbo, Guided

CORES = os.sched_getaffinity(0)


def standardised(name):
    x, y, x_test, _ = (np.asarray(part) for part in load_split(name, 0))
    parts = (x - x.mean(0)) / x.std(0), (y - y.mean()) / y.std(), (x_test - x.mean(0)) / x.std(0)
    return [part.astype(np.float32) for part in parts]


def net(width=16):
    return uq.BNN(hidden=(width, width), prior=dist.Normal(0.0, 1.0))


def per_gradient(model, x, y, short, long):
    """What a longer fit adds, so the whole sampler step counts, and set-up does not."""
    bound = bind(model, x, y)
    _, a, b = (fit_bound(bound, method, seed=0).info for method in (short, short, long))
    assert b["compiled"]
    return (b["seconds"] - a["seconds"]) / (b["gradient_evaluations"] - a["gradient_evaluations"])


def leapfrog(model, x, y):
    return per_gradient(model, x, y, uq.NUTS(1, 1, 20), uq.NUTS(1, 60, 20))


def mclmc_step(x, y, width, steps):
    short, long = (uq.MCLMC(8, draws, steps // 50, steps // 50) for draws in (1, 51))
    return per_gradient(net(width), x, y, short, long)


def svi_step(x, y):
    bound = bind(net(), x, y)
    with isolated(0, bound.dtype), validation(False):
        elbo = Elbo(bound, guided=Guided(AutoNormal(bound.program)))
        gradient = elbo.compiled(calls=10**4, batch_size=128)
        with Adam(gradient, elbo.initial()[None], [0], steps=10**4) as optimizer:
            return timed(lambda: optimizer.advance(10_000, rate=0.01)) / 10_000


def show(what, ours, theirs, peer, unit=1e6):
    name = {1e6: "µs", 1e3: "ms", 1: "s"}[unit]
    ratio = f"{theirs / ours:.1f}× faster, {ours / theirs:.2f}× the time"
    print(
        f"{what}: {ours * unit:.1f} {name}; {peer} {theirs * unit:.1f} {name}; {ratio}", flush=True
    )


def against_pyro():
    x, y, x_test = standardised("concrete")
    tensors = torch.tensor(x), torch.tensor(y)
    stock = peers.pyro_leapfrog(peers.pyro_net(), *tensors)
    show("NUTS leapfrog step", leapfrog(net(), x, y), stock, "Pyro")
    by_hand = peers.pyro_net(hierarchical=True)
    stock = peers.pyro_leapfrog(by_hand, *tensors)
    show("The same, hand-written and hierarchical", leapfrog(by_hand, x, y), stock, "Pyro")
    show("SVI step, batch of 128", svi_step(x, y), peers.pyro_svi_step(*tensors, 128), "Pyro")
    fit = uq.fit(net(), x, y, method=uq.MCLMC(8, 125, 100, 1), seed=0)
    ours = np.median([timed(lambda: fit.predict(x_test).sample(1000)) for _ in range(5)])
    stock = peers.pyro_predictive(torch.tensor(x_test), 1000)
    show("1,000 predictive draws of 103 rows", ours, stock, "Pyro", 1e3)
    with tempfile.TemporaryDirectory() as cache:
        for state in ("cold", "cached"):
            print(f"Compiling, {state}: {in_new_process('compile', cache)['seconds']:.2f} s")


def against_jax():
    for name, width, steps in (("concrete", 16, 3000), ("kin8nm", 64, 100)):
        x, y, _ = standardised(name)
        ours = mclmc_step(x, y, width, steps)
        for rows_last in (False, True):
            best = min(peers.blackjax_step(x, y, width, rows_last, c, steps // 3) for c in (1, 8))
            peer = "BlackJAX, " + ("rows last" if rows_last else "x @ W")
            show(f"MCLMC step for each chain, 2×{width} on {name}", ours, best, peer)
    x, y, _ = standardised("concrete")
    ours = leapfrog(net(), x, y)
    for rows_last in (False, True):
        peer = "NumPyro, " + ("rows last" if rows_last else "x @ W")
        show("NUTS leapfrog step", ours, peers.numpyro_leapfrog(x, y, rows_last), peer)


def start_to_finish():
    x, y, _ = standardised("concrete")
    stock = 10_000 * peers.pyro_leapfrog(peers.pyro_net(), torch.tensor(x), torch.tensor(y))
    with tempfile.TemporaryDirectory() as cache:
        for state in ("cold", "warm"):
            seconds = timed(lambda: run([sys.executable, "-c", DEFAULT_FIT], cache, CORES))
            what = f"Default fit on concrete, new process, {state} cache"
            show(what, seconds, stock, "10,000 Pyro leapfrog steps", 1)


DEFAULT_FIT = """
import pyrouq as uq
from benchmarks.uci_data import load_split
uq.fit(uq.BNN(), *load_split("concrete", 0)[:2], seed=0)
"""


def scaling():
    small, large = (in_new_process("gradient", rows=rows) for rows in (100_000, 1_000_000))
    for key, unit in (("seconds", "s a gradient"), ("megabytes", "MB above the imports")):
        ratio = large[key] / small[key]
        print(
            f"100,000 rows to a million: {small[key]:.4g} to {large[key]:.4g} {unit}, {ratio:.1f}×"
        )
    result = in_new_process("predict", rows=1_000_000)
    print(
        "A million rows × 1,000 draws: {seconds:.0f} s, {megabytes:.0f} MB at the peak".format(
            **result
        )
    )


def run(command, cache, cores):
    environment = os.environ | ({"PYROUQ_CACHE": cache} if cache else {})
    environment.pop("OMP_NUM_THREADS", None)
    pin = lambda: os.sched_setaffinity(0, cores)  # noqa: E731
    return subprocess.check_output(command, env=environment, preexec_fn=pin)


def in_new_process(job, cache=None, rows=0):
    command = [sys.executable, "-m", "benchmarks.speed", "--child", job, str(rows)]
    return json.loads(run(command, cache, os.sched_getaffinity(0)))


def child(job, rows):
    def peak():  # getrusage would start from the parent's peak.
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024

    x, y, _ = standardised("concrete")
    if job == "compile":
        density = Density(bind(net(), x, y))
        return {"seconds": timed(lambda: compile_gradient(density, 10**6))}
    if job == "predict":
        fit = uq.fit(net(), x, y, method=uq.MCLMC(8, 125, 100, 1), seed=0)
        many = np.random.default_rng(0).normal(size=(rows, 8))
        return {"seconds": timed(lambda: fit.predict(many).decompose()), "megabytes": peak()}
    compile_gradient(Density(bind(net(), x, y)), 10**6)
    before, which = peak(), np.arange(rows) % len(x)
    density = Density(bind(net(), x[which], y[which]))
    at = compile_gradient(density, 10**6).bind(density.start(1))
    return {"seconds": min(timed(at.evaluate) for _ in range(20)), "megabytes": peak() - before}


PARTS = {
    "pyro": against_pyro,
    "jax": against_jax,
    "start": start_to_finish,
    "scaling": scaling,
}

if __name__ == "__main__":
    os.sched_setaffinity(0, {max(CORES)})
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps(child(sys.argv[2], int(sys.argv[3]))))
    else:
        for part in sys.argv[1:] or PARTS:
            PARTS[part]()
