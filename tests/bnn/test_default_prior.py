"""The default MLP's inputs and its learnt prior."""

import tracemalloc

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import pyrouq as uq
from pyrouq.compiler import Density
from pyrouq.protocols.abilities import free_scales, hold_scales

GAUSSIAN = uq.heads.Gaussian()


def shops(rows, levels, effect_sd, noise_sd):
    rng = np.random.default_rng(0)
    effect, level = effect_sd * rng.normal(size=levels), np.arange(rows) % levels
    x = pd.DataFrame({"a": rng.normal(size=rows), "shop": [f"s{i:03}" for i in level]})
    return x, 2 * x["a"] + effect[level] + noise_sd * rng.normal(size=rows), effect


def mixed_table():
    x, y, _ = shops(200, 40, 1.0, 0.1)
    x["size"] = np.exp(2 * np.random.default_rng(1).normal(size=200))
    x.loc[3, "shop"] = None
    return x, y


def test_looking_levels_up_is_the_product_with_their_features():
    bound = uq.BNN(hidden=[3], head=GAUSSIAN).bind(*mixed_table())
    inputs, x = bound._inputs, bound.batch.x
    weight, bias = torch.randn(3, 44), torch.randn(3)
    assert x.shape == (200, 4) and inputs.sources[-1] == "size"
    wanted = torch.nn.functional.linear(inputs.dense(x), weight, bias)
    assert torch.allclose(inputs.linear(x, weight, bias), wanted, atol=1e-5)


def test_only_a_long_tailed_column_has_a_rank_and_it_follows_the_true_ranks():
    rng = np.random.default_rng(0)
    x = np.c_[rng.normal(size=500), rng.lognormal(0, 2, 500), rng.uniform(size=500)]
    bound = uq.BNN(head=GAUSSIAN).bind(x, x[:, 0])
    assert bound.ranks.places.tolist() == [1]
    found, wanted = bound.ranks(bound.batch.x)[:, 0].numpy(), stats.rankdata(x[:, 1])
    assert np.corrcoef(found, wanted)[0, 1] > 0.98
    assert abs(found.mean()) < 1e-3 and abs(found.std() - 1) < 1e-3


@pytest.mark.parametrize("options", [{"prior": dist.Normal(0.0, 0.5)}, {"stochastic": "last"}])
def test_a_user_who_speaks_of_the_weights_gets_no_scales_and_no_ranks(options):
    bound = uq.BNN(hidden=[3], head=GAUSSIAN, **options).bind(*mixed_table())
    assert free_scales(bound) is bound and bound.ranks is None


@pytest.mark.parametrize("hidden", [[], [3, 3]])
def test_held_scales_are_the_sds_of_the_weights_under_free_ones(hidden):
    free = free_scales(uq.BNN(hidden=hidden, head=GAUSSIAN).bind(*mixed_table()))
    torch.manual_seed(0)
    draw = Density(free).draw(torch.randn(Density(free).dim))
    held = hold_scales(free, {name: value[None, None] for name, value in draw.items()})
    nodes = free.trace(free.pinned(draw), {}, free.example).nodes
    for name in (name for name in held.sites if name.endswith("weight")):
        raw = nodes[f"{name}_raw"]
        sd = (nodes[name]["value"] / raw["value"]) * raw["fn"].stddev
        assert torch.allclose(held.example_trace.nodes[name]["fn"].stddev, sd, rtol=1e-4)


def test_binding_builds_no_table_of_rows_by_levels():
    x, y, _ = shops(20_000, 1000, 1.0, 0.1)
    tracemalloc.start()
    bound = uq.BNN(hidden=[8], head=GAUSSIAN).bind(x, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert bound.batch.x.shape == (20_000, 2) and peak < 20_000 * 1000


@pytest.mark.slow
@pytest.mark.parametrize(("effect_sd", "noise_sd"), [(1.0, 0.1), (0.2, 1.0)])
def test_a_linear_model_pools_500_levels_as_the_true_variances_would(effect_sd, noise_sd):
    x, y, effect = shops(2500, 500, effect_sd, noise_sd)
    method = uq.NUTS(chains=2, draws=200, warmup=300)
    fit = uq.fit(uq.BNN(hidden=[], head=GAUSSIAN), x, y, method=method, seed=0)
    pred = fit.predict(x[:500].assign(a=0.0))
    best = (1 / effect_sd**2 + 5 / noise_sd**2) ** -0.5  # The sd of the best linear predictor.
    assert np.sqrt(np.mean((pred.mean.values - effect) ** 2)) < 1.15 * best
    assert float(pred.decompose()["aleatoric_var"].mean()) ** 0.5 == pytest.approx(noise_sd, 0.07)


@pytest.mark.slow
def test_idle_inputs_are_found_and_their_noise_is_not_called_ignorance():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1400, 12))
    y = 4 * np.sin(x[:, 0]) + 2 * x[:, 1] * x[:, 2] + rng.normal(size=1400)
    fit = uq.fit(uq.BNN(), x[:400], y[:400], method=uq.MCLMC(chains=4), seed=0)
    relevance = fit.posterior["relevance"].median(("chain", "draw")).values
    assert relevance[:3].min() > 5 * relevance[3:].max()
    noise = float(fit.predict(x[400:]).decompose()["aleatoric_var"].mean()) ** 0.5
    assert noise == pytest.approx(1, abs=0.12)  # Three standard errors.
