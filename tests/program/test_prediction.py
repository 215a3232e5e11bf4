"""What a hand-written model predicts, and what is refused."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import pyrouq as uq
from pyrouq.fitting import bind
from tests.oracles import line_posterior
from tests.program.test_posteriors import SHORT, line, line_data

FEW = uq.NUTS(1, 10, 10, max_tree_depth=2)


def observing(likelihood):
    def model(x, y=None):
        a = pyro.sample("a", dist.Normal(0.0, 1.0))
        with pyro.plate("data", len(x)):
            pyro.sample("y", likelihood(a * x), obs=y)

    return model


def test_the_split_matches_the_closed_form():
    x, y = line_data()
    _, sd = line_posterior(x, y)
    split = uq.fit(line, x, y, seed=0).predict([10.0]).decompose()
    assert split["aleatoric_var"].item() == pytest.approx(0.25)
    assert split["epistemic_var"].item() == pytest.approx(100 * sd**2, rel=0.15)


def log_normal(m):
    return dist.TransformedDistribution(dist.Normal(m, 0.5), [dist.transforms.ExpTransform()])


@pytest.mark.parametrize(
    ("likelihood", "y", "oracle"),
    [
        (lambda m: dist.Poisson(m.exp()), [0, 2, 1], lambda m: stats.poisson(np.exp(m))),
        (lambda m: dist.StudentT(4.0, m, 2.0), [0.1, 2, -1], lambda m: stats.t(4, m, 2)),
        (lambda m: dist.Gamma(3.0, m.exp()), [0.1, 2, 1], lambda m: stats.gamma(3, 0, np.exp(-m))),
        (log_normal, [0.1, 2, 1], lambda m: stats.lognorm(0.5, 0, np.exp(m))),
    ],
)
def test_density_and_cdf_match_scipy(likelihood, y, oracle):
    x, y = np.array([0.5, 1.0, -1.0]), np.array(y)
    fit = uq.fit(observing(likelihood), x, y, method=FEW, seed=0)
    each = oracle(fit.posterior["a"].values.reshape(-1, 1) * x)
    density = each.pmf(y) if y.dtype.kind == "i" else each.pdf(y)
    pred = fit.predict(x)
    np.testing.assert_allclose(pred.log_prob(y), np.log(density.mean(0)), rtol=1e-6)
    np.testing.assert_allclose(pred.cdf(y), each.cdf(y).mean(0), rtol=1e-6)
    np.testing.assert_allclose(pred.cdf(y * 0 - 50), each.cdf(y * 0 - 50).mean(0), rtol=1e-6)
    np.testing.assert_allclose(fit.to_arviz().log_likelihood["y"][0], np.log(density), rtol=1e-6)


@pytest.mark.parametrize("y", [[0, 1, 1], [0.0, 1.0, 1.0], [False, True, True]])
def test_bernoulli_targets_of_any_type(y):
    x = np.array([-1.0, 1.0, 2.0])
    fit = uq.fit(observing(lambda m: dist.Bernoulli(logits=m)), x, np.array(y), method=FEW, seed=0)
    wanted = stats.logistic.cdf(fit.posterior["a"].values.reshape(-1, 1) * x).mean(0)
    np.testing.assert_allclose(fit.predict(x).probs[:, 1], wanted)


def test_dict_inputs_keep_integers_and_what_is_not_per_row():
    def model(x, y=None):
        assert x["kind"].dtype == torch.int64
        effect = pyro.sample("effect", dist.Normal(x["prior_means"], x["prior_sd"]).to_event(1))
        with pyro.plate("data", len(x["kind"])):
            pyro.sample("y", dist.Normal(effect[x["kind"]], 1.0), obs=y)

    shared = {"prior_means": np.array([0.0, 10.0]), "prior_sd": 1.0}
    fit = uq.fit(model, {"kind": [0, 0, 1], **shared}, [3.0, 3.0, 0.0], method="map", seed=0)
    assert fit.bound.independent_rows
    np.testing.assert_allclose(fit.predict({"kind": [1, 0], **shared}).mean, [5, 2], atol=1e-6)


def test_columns_are_matched_by_name_and_the_index_is_kept():
    def model(x, y=None):
        line(x[:, 0], y)

    x, y = line_data()
    table = pd.DataFrame({"a": x, "b": 0 * x}, index=np.arange(50) * 3)
    fit = uq.fit(model, table, y, method="map", seed=0)
    mean = fit.predict(table[["b", "a"]]).mean
    np.testing.assert_allclose(mean, line_posterior(x, y)[0] * x, atol=1e-6)
    assert mean["row"].values.tolist() == table.index.tolist()


def test_data_in_a_closure_do_not_leak_into_the_prediction():
    x, y = map(torch.tensor, line_data())
    assert uq.fit(lambda: line(x, y), method=SHORT, seed=0).predict().sd.min() >= 0.5


def test_new_rows_draw_their_own_effects_whatever_else_is_asked():
    def model(x, y=None):
        with pyro.plate("unit", len(x)):
            effect = pyro.sample("effect", dist.Normal(0.0, 3.0))
            pyro.sample("y", dist.Normal(x + effect, 1.0), obs=y)

    x = np.arange(4.0)
    fit = uq.fit(model, x, x + 5, seed=0)
    whole, part = fit.predict(x), fit.predict(x[2:3])
    np.testing.assert_allclose(whole.sd, np.sqrt(10), rtol=0.05)
    np.testing.assert_allclose(part.mean, whole.mean[2:3])
    np.testing.assert_allclose(fit.predict().mean, x + 4.5, atol=0.1)


def test_samples_give_each_new_row_an_effect_of_its_own(monkeypatch):
    def model(x, y=None):
        level = pyro.sample("level", dist.Normal(0.0, 0.001))
        with pyro.plate("unit", len(x)):
            pyro.sample(
                "y", dist.Normal(pyro.sample("effect", dist.Normal(level, 3.0)), 1.0), obs=y
            )

    monkeypatch.setattr("pyrouq.fitting.draws.rows_per_chunk", lambda n: 8)
    fit, new = uq.fit(model, np.zeros(4), np.ones(4), method="laplace", seed=0), np.zeros(40)
    pred = fit.predict(new)
    exported = fit.to_arviz(new, groups=["predictions"])["predictions"]["y"].values[0]
    for samples in (pred.sample(1000, seed=0).values, exported):
        assert samples.sum(1).var() == pytest.approx(40 * 10, rel=4 * (2 / 1000) ** 0.5)
    np.testing.assert_allclose(pred.decompose()["aleatoric_var"], 10, rtol=1e-3)


def test_series_in_different_orders_are_not_paired_by_position():
    x, y = map(pd.Series, line_data())
    with pytest.raises(uq.InputError, match="different orders"):
        bind(line, x, y[::-1])


def test_a_class_distribution_that_cannot_be_rebuilt_has_probabilities():
    class Coin(dist.Bernoulli):
        def __init__(self, odds):
            super().__init__(logits=odds.log())

        def expand(self, shape):
            return Coin(self.logits.exp().expand(shape))

    def model(x, y=None):
        pyro.sample("unused", dist.Normal(0.0, 1.0))
        with pyro.plate("row", len(x)):
            pyro.sample("y", Coin(x), obs=y)

    fit = uq.fit(model, [1.0, 2.0], [0, 1], method=uq.MAP(steps=2), seed=0)
    np.testing.assert_allclose(fit.predict([3.0]).probs, [[0.25, 0.75]])


def test_a_large_net_keeps_a_deterministic_site_for_every_row():
    def net(x, y=None):
        first, second = (
            pyro.sample(n, dist.Normal(0.0, 1.0).expand([1, 1]).to_event(2)) for n in "ab"
        )
        with pyro.plate("row", len(x)):
            mean = pyro.deterministic("mean", ((x @ first).tanh() @ second)[:, 0])
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    x = np.linspace(-1, 1, 10_001)
    fit = uq.fit(net, x[:, None], x, method=uq.MAP(steps=2), seed=0)
    assert fit.bound.kind.name == "net" and fit.posterior["mean"].shape == (1, 1, 10_001)


def test_rows_that_depend_on_each_other_are_never_taken_apart():
    x, y = line_data()
    assert bind(line, x, y).independent_rows
    assert not bind(lambda x, y: line(x.cumsum(0), y), x, y).independent_rows
    assert not bind(lambda x, y: line(x - x.mean(), y), x, y).independent_rows


def test_several_observed_sites_need_a_target():
    def model(x, y=None):
        a = pyro.sample("a", dist.Normal(0.0, 10.0))
        with pyro.plate("data", len(x)):
            pyro.sample("u", dist.Normal(a * x, 1.0), obs=y and y["u"])
            pyro.sample("v", dist.Normal(-a * x, 2.0), obs=y and y["v"])

    x = np.arange(5.0)
    y = {"u": x, "v": -x}
    with pytest.raises(uq.InputError, match="target="):
        uq.fit(model, x, y, method="map", seed=0).predict(x)
    with pytest.raises(uq.InputError, match="not an observed site"):
        uq.fit(model, x, y, target="w")
    pred = uq.fit(model, x, y, method="map", target="v", seed=0).predict([2.0])
    assert (pred.mean.item(), pred.sd.item()) == pytest.approx((-2, 2), abs=0.01)


def test_a_site_that_appears_only_in_prediction_is_not_drawn_from_its_prior():
    def model(x, y=None):
        slope = pyro.sample("slope" if y is not None else "slop", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(slope * x, 1.0).to_event(1), obs=y)

    fit = uq.fit(model, *line_data(), method="map", seed=0)
    with pytest.raises(uq.InputError, match="'slop'"):
        _ = fit.predict([1.0]).mean


def test_a_transformed_target_is_pointed_out():
    x, y = line_data()
    fit = uq.fit(lambda x, y: line(x, None if y is None else y.log()), x, np.exp(y), method="map")
    with pytest.warns(uq.UQWarning, match="other than y"):
        fit.predict(x)


@pytest.mark.parametrize("point", [False, True])
def test_an_observed_residual_is_pointed_out(point):
    def model(x, y=None):
        b = pyro.param("b", torch.zeros(())) if point else pyro.sample("b", dist.Normal(0.0, 2.0))
        with pyro.plate("row", len(x)):
            pyro.sample("y", dist.Normal(0.0, 1.0), obs=None if y is None else y - b * x)

    fit = uq.fit(model, *line_data(), method="map")
    with pytest.warns(uq.UQWarning, match="other than y"):
        fit.predict([1.0])


def branching_sites():
    if pyro.sample("a", dist.Normal(0.0, 1.0)) > 0:
        pyro.sample("b", dist.Normal(0.0, 1.0))


def discrete_latent():
    pyro.sample("k", dist.Poisson(0.5))


X, Y = line_data()


@pytest.mark.parametrize(
    ("model", "x", "y", "message"),
    [
        (line, X, Y[:, None], r"'y' observes values of shape \(50, 1\).*counted 50 times"),
        (lambda x, y: pyro.sample("y", dist.Normal(x, 1.0), obs=y), X[:, None], Y, "counted 50"),
        (line, X, Y[:40], "x has 50 rows and y has 40"),
        (lambda x, y: line(x["a"] + x["b"], y), {"a": X, "b": X[:7]}, Y, r"x\['b'\] \(7,\)"),
        (line, X, np.where(np.arange(50) == 3, np.nan, Y), "row 3"),
        (line, np.where(np.arange(50) == 4, np.inf, X), Y, "row 4"),
        (line, X[:0], Y[:0], "no rows"),
        (observing(lambda m: dist.Exponential(m.exp())), X[:2], [1.0, -3.0], "-3.0 in row 1"),
        (observing(lambda m: dist.Poisson(m.exp())), X[:2], [1.5, 3.0], "1.5 in row 0"),
        (lambda x: None, X, Y, r"model\(x, y\)"),
        (lambda x, y: line(x), X, Y, "obs=y"),
        (lambda x, y: line(x + torch.randn(50), y), X, Y, "random numbers outside"),
        (branching_sites, None, None, "'b' on some runs"),
        (discrete_latent, None, None, "'k' is discrete"),
        (lambda: None, None, None, "nothing to fit"),
    ],
)
def test_refusals_name_the_cause(model, x, y, message):
    with pytest.raises(uq.InputError, match=message):
        uq.fit(model, x, y, method=uq.NUTS(1, 50, 50), seed=0)
