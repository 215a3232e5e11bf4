"""A Dask cluster and a torchrun job on this machine's loopback, started as a user would."""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

ROOT, LOOPBACK = Path(__file__).parents[1], "127.0.0.1"


def _environment():
    path = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    interface = "lo0" if sys.platform == "darwin" else "lo"
    return os.environ | {
        "PYTHONPATH": path,
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": interface,
    }


@contextmanager
def dask_cluster(workers):
    """A client, and its workers' processes. None of them is restarted."""
    from distributed import Client

    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        file = f"{folder}/scheduler.json"
        common = ["--scheduler-file", file, "--host", LOOPBACK, "--no-dashboard"]
        common += ["--dashboard-address", f"{LOOPBACK}:0"]

        def start(*command):
            process = subprocess.Popen(
                [sys.executable, "-m", "dask", *command, *common],
                env=_environment(),
                stderr=subprocess.DEVNULL,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        start("scheduler", "--port", "0")
        worker = "worker", "--no-nanny", "--nthreads", "1", "--local-directory", folder
        processes = [start(*worker) for _ in range(workers)]
        client = stack.enter_context(Client(scheduler_file=file, timeout=120))
        client.wait_for_workers(workers, timeout=120)
        yield client, processes


def torchrun(ranks, script, *arguments):
    """Run a script to its end."""
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        port = probe.getsockname()[1]
    options = [f"--nproc-per-node={ranks}", f"--master-addr={LOOPBACK}", f"--master-port={port}"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, script, *arguments]
    subprocess.run(list(map(str, command)), env=_environment(), check=True, timeout=900)
