"""A large prediction runs on generated code, and must give what plain torch gives."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch

import pyrouq as uq
from pyrouq.compiler import native
from pyrouq.compiler import outputs as compiled
from pyrouq.core.executors import _packed
from pyrouq.fitting import bind
from pyrouq.fitting.prior_draws import prior_draws

pytestmark = pytest.mark.skipif(native.find_compiler() is None, reason="needs a C++ compiler")

ROWS = 101  # Not a whole number of blocks.
RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(ROWS, 3)), RNG.normal(5, 3, size=ROWS)
TABLE = pd.DataFrame(X, columns=list("abc")).assign(site=RNG.choice(list("pqrs"), ROWS))


@pytest.fixture
def used(monkeypatch):
    """Makes every prediction count as large, and lists whether each chunk was compiled."""
    calls, stacked = [], compiled.CompiledOutputs.stacked

    def watched(self, draws, batch):
        values = stacked(self, draws, batch)
        calls.append(values is not None)
        return values

    monkeypatch.setattr(compiled, "_LEAST_VALUES", 0)
    monkeypatch.setattr(compiled.CompiledOutputs, "stacked", watched)
    return calls


def both(model, x, y, new=None, new_options=None, **options):
    """Eager and compiled predictions from the same draws of the prior."""
    bound = bind(model, x, y, **options)
    draws = prior_draws(bound, 40, seed=0).for_new_rows()
    batch = bound.encode(x if new is None else new, **(new_options or {}))
    index = pd.RangeIndex(batch.n_rows)
    return [replace(draws, compiled=fast).prediction(batch, index) for fast in (False, True)]


def assert_same(eager, fast):
    for name, values in eager.draws.items():
        np.testing.assert_allclose(fast.draws[name], values, rtol=2e-4, atol=2e-4)


def line(x, y=None):
    slope = pyro.sample("slope", dist.Normal(0.0, 1.0).expand([3]).to_event(1))
    sd = pyro.sample("sd", dist.LogNormal(0.0, 1.0))
    with pyro.plate("row", len(x["x"])):
        pyro.sample("y", dist.Normal(x["x"] @ slope + x["known"].sum(), sd), obs=y)


def with_row_effects(x, y=None):
    level = pyro.sample("level", dist.Normal(0.0, 1.0))
    with pyro.plate("row", len(x)):
        pyro.sample("y", dist.Normal(pyro.sample("own", dist.Normal(level, 1.0)), 1.0), obs=y)


def with_a_branch(x, y=None):
    slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
    with pyro.plate("row", len(x)):
        pyro.sample("y", dist.Normal(x[:, 0] * slope if slope > 0 else x[:, 1], 1.0), obs=y)


def test_a_net_predicts_the_same_compiled_in_every_chunk(used, monkeypatch):
    monkeypatch.setattr("pyrouq.fitting.draws.rows_per_chunk", lambda n: 2 * compiled.BLOCK)
    assert_same(*both(uq.BNN(hidden=[4]), X, Y, new=RNG.normal(size=(300, 3))))
    assert len(used) >= 4 and all(used)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "x", "y", "options"),
    [
        (uq.BNN(hidden=[4]), TABLE, TABLE.site.to_numpy()[::-1], {}),
        (uq.BNN(hidden=[4], stochastic="last"), X, X[:, :2], {}),
        (uq.BNN(hidden=[4]), TABLE, Y, {"groups": "site"}),
        (uq.BNN(hidden=[4]), X, Y, {"offset": Y / 2, "new_options": {"offset": Y}}),
        (uq.BNN(hidden=[4]), X, Y, {"new_options": {"x_sd": 0.3}}),
        (line, {"x": X, "known": np.ones(2)}, Y, {"new": {"x": -X, "known": np.zeros(2)}}),
    ],
    ids=["classes", "point sites", "groups", "offset", "x_sd", "hand-written"],
)
def test_other_models_predict_the_same_compiled(used, model, x, y, options):
    assert_same(*both(model, x, y, **options))
    assert used and all(used)


def test_a_model_that_cannot_be_compiled_falls_back(used):
    assert_same(*both(with_a_branch, X, Y))
    assert used and not any(used)


def test_row_effects_are_integrated_without_compiled_code(used):
    assert_same(*both(with_row_effects, X, Y))
    assert used == []


def test_a_new_level_after_the_first_block_is_drawn_as_it_is_eagerly(used):
    new = TABLE.assign(site=[*TABLE.site[:-1], "unseen"])
    assert_same(*both(uq.BNN(hidden=[4]), TABLE, Y, new=new, groups="site"))


def test_with_no_compiler_it_falls_back(used, monkeypatch):
    monkeypatch.setattr(native, "find_compiler", lambda: None)
    assert_same(*both(uq.BNN(hidden=[4]), X, Y))
    assert used and not any(used)


def test_built_code_stays_behind_when_it_is_sent_to_a_worker():
    bound = bind(uq.BNN(hidden=[4]), X, Y)
    draws, outputs = prior_draws(bound, 40, seed=0), compiled.CompiledOutputs(bound)
    with draws.running():
        here = outputs.stacked(draws.values, bound.batch)
    sent = pickle.loads(_packed(outputs))
    with draws.running():
        assert torch.equal(sent.stacked(draws.values, bound.batch), here)


def test_a_small_prediction_builds_nothing(monkeypatch):
    monkeypatch.delattr(compiled, "compile_kernel")
    eager, small = both(uq.BNN(hidden=[4]), X, Y)
    np.testing.assert_array_equal(small.mean, eager.mean)
