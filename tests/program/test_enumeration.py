"""Discrete latent sites, summed out and recovered, against sums and recursions in NumPy."""

import itertools

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoNormal
from pyro.ops.indexing import Vindex
from scipy import special, stats

import pyrouq as uq
from pyrouq.compiler import Density
from pyrouq.core.isolation import isolated, validation
from pyrouq.fitting import bind
from pyrouq.fitting.gradients import check_gradients
from pyrouq.fitting.left_out import left_out_terms
from pyrouq.fitting.reformulation import form_for
from pyrouq.program.reformulated import recovered
from tests.oracles import assert_draws_match

RNG = np.random.default_rng(0)
Y = np.r_[RNG.normal(0, 1, 12), RNG.normal(2, 1, 9)]
T = np.arange(len(Y))
MOVES = np.array([[0.8, 0.2], [0.3, 0.7]])


def shift():
    return pyro.sample("shift", dist.Normal(2.0, 1.0))


def mixture(x, y=None):
    a = shift()
    with pyro.plate("row", len(x)):
        z = pyro.sample("z", dist.Bernoulli(0.3))
        pyro.sample("y", dist.Normal(a * z, 1.0), obs=y)


def chain(x, y=None):
    a, z = shift(), 0
    for t in pyro.markov(range(len(x))):
        z = pyro.sample(f"z{t}", dist.Categorical(torch.tensor(MOVES)[z]))
        pyro.sample(f"y{t}", dist.Normal(a * z, 1.0), obs=None if y is None else y[t])


def change_point(x, y=None):
    a, tau = shift(), pyro.sample("tau", dist.Categorical(torch.ones(21)))
    with pyro.plate("row", len(x)):
        pyro.sample("y", dist.Normal(a * (x >= tau), 1.0), obs=y)


def sliced_change_point(x, y=None):
    a, tau = shift(), int(pyro.sample("tau", dist.Categorical(torch.ones(21))))
    mean = torch.cat([torch.zeros(tau), a.expand(21 - tau)])
    pyro.sample("y", dist.Normal(mean, 1.0).to_event(1), obs=y)


def likelihoods(a):
    """``(row, state)``."""
    return stats.norm.pdf(Y[:, None], [0, a])


def of_mixture(cells):
    return np.log(cells @ [0.7, 0.3]).sum()


def of_chain(cells):
    forward = np.array([1.0, 0.0])
    for row in cells:
        forward = forward @ MOVES * row
    return np.log(forward.sum())


def by_change_point(cells):
    return np.array([np.log(cells[T, 1 * (tau <= T)]).sum() - np.log(21) for tau in T])


def of_change_point(cells):
    return special.logsumexp(by_change_point(cells))


CASES = [
    (mixture, of_mixture),
    (chain, of_chain),
    (change_point, of_change_point),
    (sliced_change_point, of_change_point),
]


def summed(model, x=T, y=Y, **options):
    return form_for(bind(model, x, y, **options), "nuts")[0]


def log_density(form, *z):
    with isolated(0, torch.float64), validation(False):
        return Density(form).log_prob(torch.tensor(z, dtype=torch.float64)).item()


def draws_at(form, a, n=4000):
    with isolated(0, torch.float64):
        return recovered(form, {"shift": torch.full((n,), a)}, {})


@pytest.mark.parametrize(("model", "oracle"), CASES)
def test_the_density_is_the_sum_over_all_values(model, oracle):
    wanted = oracle(likelihoods(1.7)) + stats.norm.logpdf(1.7, 2)
    assert log_density(summed(model), 1.7) == pytest.approx(wanted, rel=1e-9)


@pytest.mark.parametrize(("model", "oracle"), CASES[:3])
def test_each_row_given_the_others(model, oracle):
    form, cells = summed(model), likelihoods(1.7)
    with isolated(0, torch.float64), validation(False):
        found = form.left_out({"shift": torch.tensor(1.7)})
    wanted = [oracle(cells) - oracle(np.where((t == T)[:, None], 1, cells)) for t in T]
    np.testing.assert_allclose(np.hstack(list(found.values())), wanted, rtol=1e-8)


def assert_shares(found, wanted, n=4000):
    assert (np.abs(found - wanted) < 4.5 * np.sqrt((wanted * (1 - wanted) + 1 / n) / n)).all()


def test_a_mixtures_labels_are_recovered():
    weights = likelihoods(1.7) * [0.7, 0.3]
    assert_shares(
        draws_at(summed(mixture), 1.7)["z"].mean(0).numpy(), weights[:, 1] / weights.sum(1)
    )


def test_a_chain_is_recovered_jointly():
    draws, cells = draws_at(summed(chain), 1.7), likelihoods(1.7)
    for a, b in itertools.product((0, 1), repeat=2):
        held = cells.copy()
        held[11, 1 - a] = held[12, 1 - b] = 0
        found = ((draws["z11"] == a) & (draws["z12"] == b)).double().mean().item()
        assert_shares(found, np.exp(of_chain(held) - of_chain(cells)))


@pytest.mark.parametrize("model", [change_point, sliced_change_point])
def test_a_change_point_is_recovered(model):
    found = np.bincount(draws_at(summed(model), 1.7)["tau"], minlength=21) / 4000
    assert_shares(found, special.softmax(by_change_point(likelihoods(1.7))))


def test_factors_that_peak_far_apart_do_not_underflow():
    def model():
        z = pyro.sample("z", dist.Bernoulli(0.5))
        pyro.sample("u", dist.Normal(shift() * z, 0.01), obs=torch.tensor(0.0))
        pyro.sample("v", dist.Normal(2 * z, 0.01), obs=torch.tensor(2.0))

    wanted = stats.norm.logpdf([0, 2], 0, 0.01).sum() + stats.norm.logpdf(0)
    assert log_density(summed(model, None, None), 2.0) == pytest.approx(wanted)


@pytest.mark.parametrize("model", [mixture, change_point])
def test_weights_count_as_repeats(model):
    counts = T % 3 + 1
    repeated = summed(model, T.repeat(counts), Y.repeat(counts))
    assert log_density(summed(model, weights=counts), 1.7) == pytest.approx(
        log_density(repeated, 1.7)
    )


def test_a_scale_around_a_row_counts_its_sum_twice():
    def model(x, y):
        a = shift()
        with pyro.plate("row", len(x)), pyro.poutine.scale(scale=2.0):
            pyro.sample("y", dist.Normal(a * pyro.sample("z", dist.Bernoulli(0.3)), 1.0), obs=y)

    wanted = 2 * of_mixture(likelihoods(1.7)) + stats.norm.logpdf(1.7, 2)
    assert log_density(summed(model), 1.7) == pytest.approx(wanted)


@pytest.mark.parametrize(("scale", "weights"), [(1.0, T % 3 + 0.5), (2.0, None)])
def test_loo_sums_over_a_repeated_rows_site(scale, weights):
    def model(x, y=None):
        a = shift()
        with pyro.plate("row", len(x)), pyro.poutine.scale(scale=scale):
            pyro.sample("y", dist.Normal(a * pyro.sample("z", dist.Bernoulli(0.3)), 1.0), obs=y)

    fit = uq.fit(model, T, Y, weights=weights, method="map", seed=0)
    terms = left_out_terms(fit.evaluator)
    wanted = np.log(likelihoods(fit.posterior["shift"].item()) @ [0.7, 0.3])
    np.testing.assert_allclose(terms.log_prob[0], wanted)
    share = scale if weights is None else np.minimum(weights, 1)
    np.testing.assert_allclose(terms.removed[0], share * wanted)


def test_capture_and_recapture():
    """Cormack-Jolly-Seber, for animals that are all marked on the first occasion."""

    def model(seen):
        survival = pyro.sample("survival", dist.Uniform(0.0, 1.0))
        alive = torch.ones(len(seen))
        with pyro.plate("animal", len(seen)):
            for t in pyro.markov(range(3)):
                alive = pyro.sample(f"alive{t}", dist.Bernoulli(survival * alive))
                pyro.sample(f"seen{t}", dist.Bernoulli(0.6 * alive), obs=seen[:, t])

    seen = np.array(list(itertools.product((0.0, 1.0), repeat=3)))
    lives = np.tri(4, 3, -1)
    each = stats.bernoulli.pmf(seen[:, None], 0.6 * lives).prod(-1) @ [1 / 2, 1 / 4, 1 / 8, 1 / 8]
    form = summed(model, seen, None)
    assert form.independent_rows
    assert log_density(form, 0.0) == pytest.approx(np.log(each).sum() + np.log(1 / 4))


@pytest.mark.parametrize("copies", [1, 2])  # Of one animal alone, `float` works.
def test_animals_that_are_masked_until_their_first_capture(copies):
    def model(seen):
        survival = pyro.sample("survival", dist.Uniform(0.0, 1.0))
        alive, marked = torch.ones(len(seen)), torch.zeros(len(seen)).bool()
        with pyro.plate("animal", len(seen)):
            for t in pyro.markov(range(3)):
                with pyro.poutine.mask(mask=marked):
                    chance = marked.float() * survival * alive + (1 - marked.float())
                    alive = pyro.sample(f"alive{t}", dist.Bernoulli(chance))
                    alive = torch.tensor([float(alive)]) if copies == 1 else alive
                    pyro.sample(f"seen{t}", dist.Bernoulli(0.6 * alive), obs=seen[:, t])
                marked = marked | seen[:, t].bool()

    form = summed(model, np.array([[0.0, 1.0, 0.0]] * copies), None)
    assert log_density(form, 0.0) == pytest.approx(copies * np.log(1 - 0.5 * 0.6) + np.log(1 / 4))
    assert not check_gradients(form, uq.SVI())


def test_a_masked_site_is_drawn_from_its_own_distribution():
    def model(x, y):
        a = shift()
        with pyro.plate("row", len(x)), pyro.poutine.mask(mask=x > 0):
            pyro.sample("y", dist.Normal(a * pyro.sample("z", dist.Bernoulli(0.1)), 1.0), obs=y)

    assert_shares(draws_at(summed(model), 1.7)["z"][:, 0].mean().item(), 0.1)


def test_a_mask_may_follow_a_site():
    def model(x, y):
        a = shift()
        with pyro.plate("row", len(x)):
            z = pyro.sample("z", dist.Bernoulli(0.3))
            with pyro.poutine.mask(mask=z == 1):
                pyro.sample("kind", dist.Categorical(torch.ones(3)))
            pyro.sample("y", dist.Normal(a * z, 1.0), obs=y)

    wanted = of_mixture(likelihoods(1.7)) + stats.norm.logpdf(1.7, 2)
    assert log_density(summed(model), 1.7) == pytest.approx(wanted)


def test_a_site_may_switch_a_poisson_off():
    def model(x, y):
        a = shift()
        with pyro.plate("row", len(x)):
            pyro.sample("y", dist.Poisson(pyro.sample("z", dist.Bernoulli(0.3)) * a.exp()), obs=y)

    def oracle(a):
        rows = 0.3 * stats.poisson.pmf(T % 4, np.exp(a)) + 0.7 * (T % 4 == 0)
        return np.log(rows).sum() + stats.norm.logpdf(a, 2)

    fit = uq.fit(model, T, T % 4, method="map", seed=0)
    grid = np.linspace(0, 1.5, 301)
    best = grid[np.argmax([oracle(a) for a in grid])]
    assert fit.posterior["shift"].item() == pytest.approx(best, abs=0.01)
    assert log_density(summed(model, T, T % 4), 0.5) == pytest.approx(oracle(0.5))


def test_a_site_may_be_a_binomials_total():
    def model(x, y):
        a = shift()
        with pyro.plate("row", len(x)):
            total = pyro.sample("total", dist.Categorical(torch.ones(6)))
            pyro.sample("y", dist.Binomial(total, logits=a), obs=y)

    fit = uq.fit(model, T, T % 5, method="map", seed=0)
    assert (fit.posterior["total"].values >= T % 5).all()
    rows = stats.binom.pmf(T[:, None] % 5, range(6), special.expit(1.7)).mean(1)
    wanted = np.log(rows).sum() + stats.norm.logpdf(1.7, 2)
    assert log_density(summed(model, T, T % 5), 1.7) == pytest.approx(wanted)


def test_a_chain_with_missing_steps():
    def model(x, y):
        a, z = shift(), 0
        for t in pyro.markov(range(len(x))):
            z = pyro.sample(f"z{t}", dist.Categorical(torch.tensor(MOVES)[z]))
            pyro.sample(f"y{t}", dist.Normal(a * z, 1.0), obs=y[t], obs_mask=~y[t].isnan())

    y, cells = Y[:5].copy(), likelihoods(1.7)[:5]
    y[2], cells[2] = np.nan, 1
    wanted = of_chain(cells) + stats.norm.logpdf(1.7, 2)
    assert log_density(summed(model, T[:5], y), 1.7) == pytest.approx(wanted)


def test_nested_sites_and_a_continuous_one_that_reads_them():
    def model(y):
        means = torch.tensor([[0.0, 1.0], [2.0, 4.0]])
        regime = pyro.sample("regime", dist.Categorical(torch.tensor([0.4, 0.6])))
        level = pyro.sample("level", dist.Normal(3.0 * regime, 1.0))
        with pyro.plate("row", len(y)):
            z = pyro.sample("z", dist.Categorical(torch.ones(2)))
            pyro.sample("y", dist.Normal(Vindex(means)[regime, z], level.exp()), obs=y)

    rows = [stats.norm.pdf(Y[:, None], m, np.exp(0.5)).mean(1).prod() for m in ([0, 1], [2, 4])]
    wanted = np.log(rows * stats.norm.pdf(0.5, [0, 3]) @ [0.4, 0.6])
    assert log_density(summed(model, Y, None), 0.5) == pytest.approx(wanted)


def test_a_model_that_does_not_broadcast_is_refused_with_the_reason():
    def model(x, y):
        with pyro.plate("row", len(x)):
            z = pyro.sample("z", dist.Bernoulli(0.3))
            pyro.sample("y", dist.Normal(shift() + z.cumsum(-1), 1.0), obs=y)

    with pytest.raises(uq.UnsupportedError, match=r"'z'.*'y' does not broadcast.*10\^6.3 runs"):
        summed(model)


def test_a_model_of_discrete_sites_alone_has_exact_draws():
    def model():
        ill = pyro.sample("ill", dist.Bernoulli(0.1))
        pyro.sample("test", dist.Bernoulli(0.2 + 0.7 * ill), obs=torch.tensor(1.0))

    fit = uq.fit(model, seed=0)
    assert fit.diagnose().ok
    assert_shares(fit.posterior["ill"].mean().item(), 1 / 3)


def grid_moments(oracle):
    grid = np.linspace(-2, 6, 801)
    weights = special.softmax([oracle(likelihoods(a)) + stats.norm.logpdf(a, 2) for a in grid])
    mean = weights @ grid
    return mean, np.sqrt(weights @ (grid - mean) ** 2)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "oracle"), CASES[:3])
def test_nuts_finds_the_marginal_posterior(model, oracle):
    fit = uq.fit(model, T, Y, seed=0)
    assert fit.info["backend"] == "native"
    assert_draws_match(fit.posterior["shift"], *grid_moments(oracle))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["map", "laplace", "svi", uq.SVI(AutoNormal), "mclmc"])
def test_other_methods_sum_too(method):
    fit, (mean, sd) = uq.fit(mixture, T, Y, method=method, seed=0), grid_moments(of_mixture)
    assert fit.posterior["shift"].mean().item() == pytest.approx(mean, abs=sd / 3)
    assert fit.posterior["z"][..., Y.argmax()].mean() > 0.8


def pinned_fit(model):
    """With the shift held at 2, so that the discrete sites' draws are exact."""
    return uq.fit(pyro.poutine.condition(model, {"shift": torch.tensor(2.0)}), T, Y, seed=0)


@pytest.mark.parametrize(("model", "oracle"), CASES[:3])
def test_loo_sums_over_the_discrete_sites(model, oracle):
    cells, terms = likelihoods(2.0), left_out_terms(pinned_fit(model).evaluator.thinned(3))
    wanted = [oracle(cells) - oracle(np.where((t == T)[:, None], 1, cells)) for t in T]
    np.testing.assert_allclose(terms.log_prob, [wanted] * 3, rtol=1e-6)


def test_new_rows_of_a_mixture_sum_over_its_components():
    pred = pinned_fit(mixture).predict([0])
    assert pred.log_prob([0.5]).item() == pytest.approx(
        np.log(stats.norm.pdf(0.5, [0, 2]) @ [0.7, 0.3])
    )
    assert pred.decompose()["aleatoric_var"].item() == pytest.approx(1 + 4 * 0.21)


@pytest.mark.slow
def test_a_chain_is_forecast_from_its_filtered_state():
    cells = likelihoods(2.0)
    last = np.exp(of_chain(np.r_[cells[:-1], cells[-1:] * [0, 1]]) - of_chain(cells))
    ahead = [([1 - last, last] @ np.linalg.matrix_power(MOVES, k))[1] for k in (1, 2, 3)]
    assert_shares(pinned_fit(chain).forecast(steps=3).mean.values / 2, np.array(ahead))


def test_each_observed_site_of_a_loop_can_be_predicted():
    def model(x):
        z = 0
        for t in pyro.markov(range(len(x))):
            z = pyro.sample(f"z_{t}", dist.Categorical(torch.tensor(MOVES)[z]))
            pyro.sample(f"u_{t}", dist.Normal(1.0 * z, 0.01), obs=x[t, 0])
            pyro.sample(f"v_{t}", dist.Normal(5.0 * z, 1.0), obs=x[t, 1])

    states = np.array([0.0, 1, 1, 0, 1])
    fit = uq.fit(model, np.c_[states, np.zeros(5)], seed=0)
    np.testing.assert_allclose(fit.predict(target="v").mean, 5 * states, atol=1e-9)
