"""An executor changes where a job runs, and not what it gives."""

import os
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pyro
import pyro.distributions as dist
import pytest
import torch

import pyrouq as uq
from pyrouq.core.executors import map_jobs
from pyrouq.errors import listening, notice, warn
from tests.scale.cases import METHODS, Counting, assert_same_draws, linear_model, small_net, table

X, Y = table(100)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, (_, m) in METHODS.items() if m.parallel])
def test_processes_give_the_local_draws_bit_for_bit(name, pool):
    model, method = METHODS[name]
    remote = uq.fit(model, X, Y, method=method, seed=1, executor=pool)
    assert pool.jobs >= 2
    assert_same_draws(remote, uq.fit(model, X, Y, method=method, seed=1))


def test_a_model_that_cannot_be_compiled_and_has_a_point_site(pool):
    def model(x, y=None):
        slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
        noise = pyro.param("noise", torch.tensor(1.0), constraint=dist.constraints.positive)
        pyro.sample("y", dist.Normal(slope * x[:, 0], noise), obs=y)

    options = {"method": uq.NUTS(chains=2, draws=10, warmup=10), "seed": 0, "compile": False}
    assert_same_draws(uq.fit(model, X, Y, executor=pool, **options), uq.fit(model, X, Y, **options))


@pytest.mark.parametrize("disguise", [lambda threads: threads, Counting])
def test_threads_do_not_wait_for_the_caller_who_waits_for_them(disguise):
    model, method = METHODS["nuts"]
    with ThreadPoolExecutor(2) as threads:
        fit = uq.fit(model, X, Y, method=method, seed=1, executor=disguise(threads))
    assert_same_draws(fit, uq.fit(model, X, Y, method=method, seed=1))


@pytest.mark.parametrize("model", [small_net(), linear_model()], ids=["net", "closure"])
def test_prediction_chunks(model, pool):
    fit = uq.fit(model, X, Y, method=uq.Laplace(steps=40, tune=False), seed=0)
    x, y = table(900, seed=1)
    local, remote = fit.predict(x), fit.predict(x, executor=pool)
    assert remote.mean.equals(local.mean)
    assert pool.jobs >= 2
    assert remote.log_prob(y).equals(local.log_prob(y))
    assert remote.decompose().equals(local.decompose())
    assert remote.sample(2, seed=3).equals(local.sample(2, seed=3))
    assert uq.score(remote, y)["nll"] == uq.score(local, y)["nll"]


def test_folds(pool):
    model, folds = linear_model(), {"method": uq.Laplace(draws=100), "folds": 2}
    remote = uq.checks.cross_validate(model, X, Y, executor=pool, **folds)
    assert remote.mean.equals(uq.checks.cross_validate(model, X, Y, **folds).mean)
    assert pool.jobs == 2


def test_jobs_run_elsewhere_and_report_back(pool):
    def work(job):
        notice(f"job {job}")
        warn("a doubt")
        return job, os.getpid()

    heard = []
    with listening(heard.append), pytest.warns(uq.UQWarning, match="a doubt"):
        numbers, processes = zip(*map_jobs(work, range(3), pool), strict=True)
    assert numbers == (0, 1, 2)
    assert os.getpid() not in processes
    assert sorted(heard) == ["job 0", "job 1", "job 2"]


def test_an_error_in_a_job_reaches_the_caller(pool):
    with pytest.raises(uq.InputError, match="seed=-1"):
        map_jobs(lambda seed: uq.fit(linear_model(), X, Y, seed=seed), [-1], pool)


def test_a_method_with_no_jobs_says_so(pool):
    fit = uq.fit(linear_model(), X, Y, method=uq.SVI(steps=30), seed=0, executor=pool)
    assert pool.jobs == 0
    assert "executor= is not used" in " ".join(fit.info["notices"])


def test_refusals(pool):
    for wrong in (4, ProcessPoolExecutor):
        with pytest.raises(uq.InputError, match="executor="):
            uq.fit(linear_model(), X, Y, executor=wrong)
    lock, inner = threading.Lock(), linear_model()

    def model(x, y=None):
        with lock:
            inner(x, y)

    with pytest.raises(uq.InputError, match=r"cannot be sent to a worker.*lock"):
        uq.fit(model, X, Y, method=METHODS["nuts"][1], executor=pool)


@pytest.mark.parametrize("method", [uq.NUTS, uq.MCLMC, uq.SGHMC])
def test_too_many_draws_are_refused_before_sampling(method):
    with pytest.raises(uq.InputError, match="Keep at most"):
        uq.fit(linear_model(), X, Y, method=method(draws=10**9))
