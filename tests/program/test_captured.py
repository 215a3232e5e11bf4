"""A fit does not change with what its model reads from outside itself."""

import pickle
import sys

import pyro
import pyro.distributions as dist
import pytest

import pyrouq as uq
from tests.program.test_arguments import X, Y, mode

NOISE = 0.5


def observe(x, y, noise):
    slope = pyro.sample("slope", dist.Normal(0.0, 2.0))
    with pyro.plate("row", len(x)):
        pyro.sample("y", dist.Normal(slope * x, noise), obs=y)


def global_noise():
    return NOISE


def reads_a_global(x, y=None):
    observe(x, y, global_noise())


def test_each_fit_of_a_loop_keeps_its_own_value():
    fits = {}
    for noise in (0.5, 5.0):
        fits[noise] = mode(lambda x, y=None: observe(x, y, noise), X, Y)  # noqa: B023
    assert [fit.predict([0.0]).sd.item() for fit in fits.values()] == pytest.approx([*fits])


def test_a_global_that_a_helper_reads_is_kept_and_pickled(monkeypatch):
    fit = mode(reads_a_global, X, Y)
    monkeypatch.setattr(sys.modules[__name__], "NOISE", 5.0)
    assert fit.predict([0.0]).sd.item() == pytest.approx(0.5)
    with pyro.poutine.trace() as seen:
        pickle.loads(pickle.dumps(fit.bound.source))(fit.bound.batch.x)
    assert seen.trace.nodes["y"]["fn"].scale[0] == 0.5


def test_an_object_changed_in_place_is_refused_until_it_is_put_back():
    settings = {"noise": 0.5}
    fit = mode(lambda x, y=None: observe(x, y, settings["noise"]), X, Y)
    pending, settings["noise"] = fit.predict([0.0]), 5.0
    for use in (lambda: pending.sd, fit.to_arviz, lambda: fit.predict([0.0]).sd):
        with pytest.raises(uq.InputError, match=r"changed since it was fitted.*'y'"):
            use()
    settings["noise"] = 0.5
    assert fit.predict([0.0]).sd.item() == pytest.approx(0.5)
