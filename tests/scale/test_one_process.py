"""Many fits in one process, one after another or from threads."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pyro
import pytest
import torch

import pyrouq as uq
from tests.scale.cases import METHODS, assert_same_draws, errors, linear_model, small_net, table


def alive():
    """Python objects, tensors and threads."""
    gc.collect()
    objects = gc.get_objects()
    tensors = sum(issubclass(type(thing), torch.Tensor) for thing in objects)
    return len(objects), tensors, threading.active_count()


@pytest.mark.slow
def test_twenty_fits_leave_nothing_behind():
    def five_fits(seed):
        x, y = table(100, seed)
        for name in ("nuts", "mclmc on a net", "sghmc", "map", "svi"):
            model, method = METHODS[name]
            uq.fit(model, x, y, method=method, seed=seed).predict(x).decompose()
        return alive()

    _, (objects, tensors, threads), _, last = map(five_fits, range(4))
    # One fit that stayed alive would hold more than this.
    assert last[0] < objects + 300
    assert last[1] <= tensors
    assert last[2] <= threads


def test_fits_and_predictions_from_two_threads_are_those_made_in_turn():
    x, y = table(100)
    work = [(linear_model(), uq.SVI()), (small_net(), METHODS["map"][1]), METHODS["nuts"]] * 2
    together = threading.Barrier(2)

    def one(job, wait=True):
        if wait:
            together.wait(timeout=300)
        fit = uq.fit(job[0], x, y, method=job[1], seed=3)
        return fit, fit.predict(x).to_dataframe(), fit.predict(x).sample(2, seed=0)

    def state():
        checks = torch.distributions.Distribution._validate_args
        random = torch.get_rng_state().tolist()
        return torch.get_default_dtype(), checks, random, list(pyro.get_param_store().keys())

    before = state()
    with ThreadPoolExecutor(2) as threads:
        results = list(threads.map(one, work))
    assert state() == before
    in_turn = [one(job, wait=False) for job in work[:3]] * 2
    for (fit, frame, sample), wanted in zip(results, in_turn, strict=True):
        assert_same_draws(fit, wanted[0])
        assert frame.equals(wanted[1])
        assert sample.equals(wanted[2])
    assert max(errors(results[0][0].posterior["w"], x, y)) < 0.15
