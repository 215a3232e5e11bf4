"""Approximations of small nets: the split that they give, and the prior that they fit."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import special, stats

import pyrouq as uq
from pyrouq.compiler import Density
from pyrouq.core.isolation import isolated
from pyrouq.inference.guides.family import Start
from pyrouq.inference.guides.layerwise import Layerwise
from pyrouq.inference.mcmc.sampler import collapsed_chains
from pyrouq.inference.method import Pushforward
from pyrouq.inference.nets import noise_sites
from pyrouq.inference.restarts import mixed, one_of
from pyrouq.inference.vi.tempering import _log_spreads
from tests.inference import conjugate

RNG = np.random.default_rng(0)
X, NEW, FAR = RNG.uniform(-2, 2, 240), np.linspace(-1.9, 1.9, 100), np.array([-6.0, 6.0])
Y = np.sin(2 * X) + 0.1 * RNG.normal(size=240)


def far_sd(fit):
    return np.sqrt(fit.predict(FAR).decompose().epistemic_var.values).mean()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["laplace", "ensemble", "flow"])
def test_the_split_is_right_among_the_data_and_wide_beyond_them(method, tmp_path):
    fit = uq.fit(uq.BNN(), X, Y, method=method, seed=0)
    pred = fit.predict(NEW)
    lower, upper = pred.interval(0.9, of="mean")
    assert np.sqrt(pred.decompose().aleatoric_var.mean()) == pytest.approx(0.1, rel=0.25)
    assert np.mean((lower < np.sin(2 * NEW)) & (np.sin(2 * NEW) < upper)) > 0.7
    assert far_sd(fit) > 0.3  # The sine itself has an sd of 0.7 there.
    fit.save(tmp_path / "fit.nc")
    assert uq.load(tmp_path / "fit.nc").predict(NEW).sd.equals(pred.sd)
    if fit.guide is not None:
        with isolated(0):
            y = pyro.infer.Predictive(fit.model, guide=fit.guide, num_samples=8)(NEW)["y"]
        assert (y.reshape(8, -1).numpy() - np.sin(2 * NEW)).std() < 0.2


@pytest.mark.slow
def test_a_method_that_is_too_sure_beyond_the_data_says_so():
    fit = uq.fit(uq.BNN(), X, Y, method="swag", seed=0)
    assert far_sd(fit) < 0.2
    assert "beyond the data" in fit.predict(FAR).decompose().attrs["caveat"]


@pytest.mark.slow
def test_mean_field_that_is_wrong_at_the_data_s_edges_says_so():
    rng = np.random.default_rng(1)
    x = rng.normal(size=(240, 2))
    chance = special.expit(2 * np.cos(1.4 * x[:, 1]) - 0.8 * x[:, 0])
    fit = uq.fit(uq.BNN(), x, rng.random(240) < chance, method="svi", seed=0)
    outer = np.linalg.norm(x, axis=1) > 2.2
    draws = fit.predict(x[outer]).draws["probs"].values[..., 1]
    lower, upper = np.quantile(draws, [0.05, 0.95], 0)
    assert np.mean((lower < chance[outer]) & (chance[outer] < upper)) < 0.7
    assert "at the data's edges" in " ".join(fit.diagnose().problems)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["laplace", "ensemble"])
def test_a_new_group_has_the_groups_spread_and_the_rows_noise(method):
    effects, level = np.linspace(-0.8, 0.8, 10), np.arange(240) % 10
    fit = uq.fit(
        uq.BNN(), {"x": X, "k": level}, Y + effects[level], groups="k", method=method, seed=0
    )
    parts = fit.predict({"x": [0.5], "k": [99]}).decompose()
    assert parts.aleatoric_var.item() ** 0.5 == pytest.approx(0.1, rel=0.35)
    assert parts.epistemic_var.item() ** 0.5 == pytest.approx(effects.std(ddof=1), rel=0.45)


@pytest.mark.slow
def test_anchored_members_of_a_linear_model_are_posterior_draws():
    method = uq.Ensemble(60, pilot=True)
    fit = uq.fit(conjugate.packaged(), conjugate.X, conjugate.Y, method=method, seed=0)
    sd = fit.posterior["0.weight"].std(("chain", "draw")).values.ravel()
    # An sd from 60 draws has a relative error of 0.09, and the bootstrap of rows adds its own.
    np.testing.assert_allclose(sd, conjugate.SD[:2], rtol=0.4)


@pytest.mark.slow
def test_on_few_rows_members_differ_in_their_noise_and_keep_it_level():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(80, 2))
    y = np.cos(x[:, 0] + x[:, 1]) + 0.3 * rng.normal(size=80)
    fit = uq.fit(uq.BNN(head=uq.heads.Heteroscedastic()), x, y, method="ensemble", seed=0)
    log_sd = np.log(fit.predict(x).draws["aleatoric_sd"])
    assert fit.info["members"] == 40
    assert np.exp(log_sd.mean()) == pytest.approx(0.3, rel=0.2)
    # The truth is level, and 80 rows leave its log an sd of at least 1 / √160.
    assert log_sd.mean("draw").std() < 0.06 < log_sd.mean("row").std()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ensemble", "flow"])
def test_idle_inputs_cost_little_beside_the_true_model(method):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (1240, 10))
    mean = 2 * np.sin(2 * x[:, 0] + x[:, 1]) + 2 * x[:, 2] ** 2 + x[:, 3]
    y = rng.normal(mean, 0.4)
    pred = uq.fit(uq.BNN(), x[:240], y[:240], method=method, seed=0).predict(x[240:])
    excess = stats.norm.logpdf(y, mean, 0.4)[240:] - pred.log_prob(y[240:]).values
    assert excess.mean() < 0.15
    assert np.sqrt(pred.decompose().aleatoric_var.mean()) == pytest.approx(0.4, rel=0.15)


@pytest.mark.parametrize("method", [uq.Laplace(steps=5, draws=4), uq.SVI(steps=5, draws=4)])
def test_a_prior_that_was_given_is_neither_rescaled_nor_tempered(method):
    model = uq.BNN(hidden=[3], prior=dist.Normal(0.0, 3.0))
    info = uq.fit(model, X[:40], Y[:40], method=method, seed=0).info
    assert info.get("prior_precision_factor", info.get("temperature")) == 1
    assert not any("chosen" in text for text in info["notices"])


def test_the_layerwise_flow_s_log_q_is_its_change_of_variables():
    net = torch.nn.Sequential(torch.nn.Linear(1, 3), torch.nn.Tanh(), torch.nn.Linear(3, 1))
    model = uq.BNN(net.double(), head=uq.heads.Gaussian()).bind(X[:40, None], Y[:40])
    with isolated(0, torch.float64):
        z = Density(model).start(1)
        start, noise = Start(z, *torch.ones(2, z.shape[1]) / 10), torch.randn(z.shape[1])
        family = Layerwise(model)
        log_q = family.push(noise, start).log_q
        slopes = torch.autograd.functional.jacobian(lambda e: family.push(e, start).z, noise)
    torch.testing.assert_close(log_q, stats.norm.logpdf(noise).sum() - slopes.slogdet()[1])


@pytest.mark.parametrize(
    ("name", "output", "found"), [("sigma", 1, ["sigma"]), ("noise_sd", 0, [])]
)
def test_the_noise_site_is_known_by_what_it_does(name, output, found):
    class Shared(uq.heads.Head):
        n_outputs = 1

        def own_outputs(self):
            return pyro.sample(name, dist.HalfNormal(1.0).expand([1]).to_event(1)).log()

        def distribution(self, outputs):
            return dist.Normal(outputs[..., 1 - output], outputs[..., output].exp())

    model = uq.BNN(hidden=[2], head=Shared()).bind(X, Y)
    with isolated(0, model.dtype):
        assert noise_sites(model) == found


@pytest.mark.parametrize("model", [uq.BNN(), uq.GP(), uq.StackedGP()], ids=lambda m: type(m))
def test_wholesale_copies_share_one_row_s_weight_unless_weights_are_given(model):
    x, y = np.tile(X[:30], 5), np.tile(Y[:30], 5)
    np.testing.assert_allclose(model.bind(x, y).batch.weights, 0.2)
    assert (model.bind(x, y, weights=1).batch.weights == 1).all()
    assert model.bind(x, y + np.arange(150) / 1000).batch.weights is None


def test_rare_counts_that_repeat_by_chance_keep_their_weight():
    x, y = np.tile(X[:60], 4), np.random.default_rng(1).poisson(0.1, 240)
    assert uq.BNN(head=uq.heads.Poisson()).bind(x, y).batch.weights is None


def test_only_a_chain_that_gains_prior_density_by_losing_the_data_has_collapsed():
    prior, fit = torch.tensor(np.random.default_rng(0).normal(size=(2, 4, 12)))
    prior[1, :4] += 100
    fit[1, :4] -= 70
    fit[2] -= 70  # A poorer mode, which is not for this rule to judge.
    assert collapsed_chains(prior, fit).tolist() == [False, True, False, False]


@pytest.mark.slow
def test_laplace_fits_a_linear_model_with_more_columns_than_rows():
    x = np.random.default_rng(0).normal(size=(530, 60))
    y = 2 * x[:, 0] - x[:, 1] + 0.1 * np.random.default_rng(1).normal(size=530)
    fit = uq.fit(uq.BNN(hidden=()), x[:30], y[:30], method="laplace", seed=0)
    assert uq.score(fit.predict(x[30:]), y[30:], metrics=["coverage_90"])["coverage_90"] > 0.8


def test_restarts_are_drawn_in_their_shares():
    parts = [Pushforward(1, lambda noise, i=i: {"part": i + 0 * noise[:, 0]}) for i in range(3)]
    shares = [0.6, 0.37, 0.03]
    with isolated(0):
        drawn = mixed(parts, shares).draw(torch.randn(20_000, 2))["part"].long()
        picked = torch.tensor([one_of(range(3), shares) for _ in range(4000)])
    for found in (drawn, picked):
        np.testing.assert_allclose(found.bincount() / len(found), shares, rtol=0.1, atol=0.005)


@pytest.mark.slow
def test_a_tempered_guide_keeps_the_untempered_one_for_its_tails(tmp_path):
    y = np.sin(5 * X) + 0.1 * np.random.default_rng(1).normal(size=len(X))
    fit = uq.fit(uq.BNN(), X, y, method="svi", seed=0)
    assert fit.info["temperature"] < 1
    *tempered, untempered = fit.info["shares"]
    assert 0 < untempered <= 0.03 and tempered == pytest.approx([(1 - untempered) / 4] * 4)
    fit.save(tmp_path / "fit.nc")
    sds = [
        one.predict(NEW, sampling="sobol", draws=2048).sd
        for one in (fit, uq.load(tmp_path / "fit.nc"))
    ]
    np.testing.assert_allclose(*sds, rtol=0.05)
    assert sds[0].median() < 0.17


def test_an_uncompiled_fit_runs_no_pilot():
    x, model = {"soil": np.resize(list("abc"), len(X))}, uq.BNN(hidden=[])
    assert "pilot" not in uq.fit(model, x, X, method="laplace", compile=False, seed=0).info


def test_the_spreads_that_set_a_temperature_are_entropies():
    model = uq.BNN(hidden=[], head=uq.heads.Gaussian()).bind(X, Y)
    with isolated(0, model.dtype):
        draws = {k: v.expand(200, *v.shape).clone() for k, v in model.central_draw.items()}
        noise = model.predictive(model.outputs, draws, model.batch).aleatoric_var().mean().sqrt()
        levels = torch.special.ndtri((torch.arange(200) + 0.5) / 200)
        draws["0.bias"] += levels[:, None]
        whole = model.predictive(model.outputs, draws, model.batch).mean().var(0).mean() + noise**2
        found = _log_spreads(model, draws)
    np.testing.assert_allclose(found, stats.norm(0, [noise, whole**0.5]).entropy(), atol=0.05)
