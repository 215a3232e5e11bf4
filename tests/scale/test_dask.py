"""A real scheduler with two worker processes."""

import os
import signal
import time

import numpy as np
import pytest

import pyrouq as uq
from benchmarks.clusters import LOOPBACK, dask_cluster
from pyrouq.core.executors import map_jobs
from tests.scale.cases import METHODS, assert_same_draws, linear_model, table

distributed = pytest.importorskip("distributed")
pytestmark = pytest.mark.slow
X, Y = table(100)


@pytest.fixture(scope="module")
def cluster():
    with dask_cluster(2) as started:
        yield started


@pytest.mark.parametrize("name", ["nuts", "mclmc"])
def test_chains_and_predictions_equal_the_local_ones(name, cluster):
    (model, method), (client, _) = METHODS[name], cluster
    with distributed.get_task_stream(client) as tasks:
        remote = uq.fit(model, X, Y, method=method, seed=1, executor=client)
    assert len(tasks.data) >= method.chains
    local = uq.fit(model, X, Y, method=method, seed=1)
    assert_same_draws(remote, local)
    x, _ = table(4000, seed=1)
    assert remote.predict(x, executor=client).sd.equals(local.predict(x).sd)


def test_sbc_replicates_equal_the_local_ones(cluster):
    options = {"method": uq.Laplace(draws=100, steps=20), "replicates": 10, "draws": 9}
    remote = uq.checks.sbc(linear_model(), X, Y, executor=cluster[0], **options)
    assert remote.table.equals(uq.checks.sbc(linear_model(), X, Y, **options).table)


def test_jobs_reach_both_workers_and_a_large_input_reaches_its_jobs(cluster):
    assert len(set(map_jobs(lambda _: time.sleep(0.2) or os.getpid(), range(4), cluster[0]))) == 2
    large = np.arange(1_100_000)
    assert map_jobs(lambda i: large[i], [3, -1], cluster[0]) == [3, len(large) - 1]


def test_a_worker_killed_in_the_middle_of_a_chain_loses_nothing(cluster, tmp_path):
    (client, workers), inner, caller, calls = cluster, linear_model(), os.getpid(), []

    def model(x, y=None):
        if os.getpid() != caller:
            calls.append(None)
            if len(calls) == 60:
                try:
                    (tmp_path / "killed").touch(exist_ok=False)
                    os.kill(os.getpid(), signal.SIGKILL)
                except FileExistsError:
                    pass
        inner(x, y)

    options = {"method": uq.NUTS(draws=10, warmup=10), "seed": 0, "compile": False}
    remote = uq.fit(model, X, Y, executor=client, **options)
    assert {worker.poll() for worker in workers} == {None, -signal.SIGKILL}
    assert_same_draws(remote, uq.fit(model, X, Y, **options))


def test_a_worker_in_the_callers_process_does_not_deadlock():
    model, method = METHODS["nuts"]
    inside = {"processes": False, "protocol": "tcp://", "host": LOOPBACK}
    inside["dashboard_address"] = f"{LOOPBACK}:0"
    with distributed.Client(n_workers=1, worker_dashboard_address=f"{LOOPBACK}:0", **inside) as c:
        fit = uq.fit(model, X, Y, method=method, seed=1, executor=c)
    assert_same_draws(fit, uq.fit(model, X, Y, method=method, seed=1))
