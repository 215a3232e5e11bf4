"""SVI with our guides and with the user's."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoNormal, AutoNormalMessenger
from scipy import stats
from torch.distributions import constraints

import pyrouq as uq
from pyrouq.compiler import native
from pyrouq.core.isolation import isolated
from pyrouq.inference.guides.family import Start
from pyrouq.inference.guides.flow import rational_quadratic_spline
from pyrouq.inference.vi.training import has_levelled
from tests.inference.conjugate import DESIGN, MEAN, MEANFIELD_SD, Y, posterior, written


def by_hand(x, y=None):
    loc = pyro.param("loc", torch.zeros(3))
    scale = pyro.param("scale", torch.ones(3) / 10, constraint=constraints.positive)
    pyro.sample("w", dist.Normal(loc, scale).to_event(1))


def assert_meanfield(w, mean=MEAN, sd=MEANFIELD_SD):
    assert np.abs((w.mean(0) - mean) / sd).max() < 0.3
    np.testing.assert_allclose(w.std(0), sd, rtol=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("guide", [AutoNormal, AutoNormalMessenger, lambda model: by_hand, None])
def test_any_guide_is_compiled_and_kept_apart_from_the_store(guide):
    before = set(pyro.get_param_store().keys())
    fit = uq.fit(written, DESIGN, Y, method=uq.SVI(guide, steps=4000), seed=0)
    assert_meanfield(fit.posterior.w.values[0])
    assert fit.info["compiled"] and fit.info["temperature"] == 1
    (problem,) = fit.diagnose().problems  # It converged, but the weights are correlated.
    assert "far from the posterior" in problem
    assert "R-hat" not in " ".join(fit.diagnose().table)
    with isolated(0):
        draws = pyro.infer.Predictive(fit.model, guide=fit.guide, num_samples=30)(DESIGN)["y"]
    assert np.abs(draws.mean(0).numpy().ravel() - DESIGN @ MEAN).max() < 0.5
    assert set(pyro.get_param_store().keys()) == before


def test_a_level_elbo_is_seldom_doubted_and_a_falling_one_nearly_always():
    flat = np.random.default_rng(0).normal(size=(400, 200))
    assert np.mean([has_levelled(losses, 0.0, False) for losses in flat]) > 0.96
    falling = flat - np.arange(200) / 40
    assert np.mean([has_levelled(losses, 0.0, False) for losses in falling]) < 0.04


def test_minibatches_weights_and_tempering():
    weights = np.linspace(0, 3, len(Y))
    method = uq.SVI(batch_size=16, temperature=0.5, warmup=200, steps=4000)
    fit = uq.fit(written, DESIGN, Y, method=method, weights=weights, seed=0)
    mean, precision = posterior(2 * weights)
    assert_meanfield(fit.posterior.w.values[0], mean, np.diag(precision) ** -0.5)
    assert fit.info["temperature"] == 0.5


def test_a_point_site_maximises_the_marginal_likelihood():
    y = torch.tensor(np.random.default_rng(0).normal(size=40) * 3)

    def model():
        scale = pyro.param("scale", torch.tensor(1.0), constraint=constraints.positive)
        with pyro.plate("unit", 40):
            pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0.0, scale)), 1.0), obs=y)

    fit = uq.fit(model, method="svi", seed=0)
    assert fit.points["scale"] == pytest.approx(float((y**2).mean() - 1) ** 0.5, rel=0.03)


def test_a_discrete_latent_with_the_users_guide():
    def model():
        switch = pyro.sample("switch", dist.Bernoulli(0.3))
        pyro.sample("y", dist.Normal(switch, 1.0), obs=torch.tensor(2.0))

    def guide():
        pyro.sample("switch", dist.Bernoulli(logits=pyro.param("logit", torch.tensor(0.0))))

    fit = uq.fit(model, method=uq.SVI(lambda model: guide, steps=300, particles=1), seed=0)
    exact = np.log(0.3 / 0.7) + 1.5
    assert float(fit.draws.arrays["logit"]) == pytest.approx(exact, abs=0.1)
    assert "handled" not in fit.info


@pytest.mark.parametrize(
    ("guide", "message"),
    [
        (lambda model: lambda x, y: pyro.sample("W", dist.Normal(0.0, 1.0)), "does not sample"),
        (lambda model: lambda x, y: pyro.sample("w", dist.Normal(0.0, 1.0)), "shape"),
        (by_hand, "lambda model"),
    ],
)
def test_a_wrong_guide_is_refused(guide, message):
    with pytest.raises(uq.InputError, match=message):
        uq.fit(written, DESIGN, Y, method=uq.SVI(guide))


FAMILIES = [uq.guides.MeanField(), uq.guides.FullRank(), uq.guides.Flow("affine"), uq.guides.Flow()]


@pytest.mark.parametrize("dim", [1, 3])
@pytest.mark.parametrize("family", FAMILIES)
def test_log_q_is_the_change_of_variables(family, dim):
    with isolated(0, torch.float64):
        start, noise = Start(torch.zeros(1, dim), *torch.ones(2, dim) / 10), torch.randn(dim)
        narrow = family.push(noise, start).z
        torch.testing.assert_close(narrow, noise / 10)
        for _, value in pyro.get_param_store().named_parameters():
            value.data += torch.randn_like(value)
        slopes = torch.autograd.functional.jacobian(lambda e: family.push(e, start).z, noise)
        wanted = stats.norm.logpdf(noise).sum() - slopes.slogdet()[1]
        torch.testing.assert_close(family.push(noise, start).log_q, wanted)


def test_the_spline_is_the_identity_outside_its_bins():
    x = torch.tensor([-7.0, 4.5])
    y, log_slope = rational_quadratic_spline(x, torch.linspace(-2, 2, 46).view(-1, 2))
    torch.testing.assert_close((y, log_slope), (x, torch.zeros(2)))


@pytest.mark.parametrize("family", [*FAMILIES[:2], uq.guides.LowRank(1), uq.guides.Mixture(2)])
def test_guides_work_in_stock_pyro_with_a_support_that_depends_on_a_latent(family):
    def model():
        a = pyro.sample("a", dist.Gamma(9.0, 9.0))
        with pyro.plate("unit", 2):
            pyro.sample("b", dist.Uniform(0.0, a))

    with isolated(0):
        guide = family(model)
        svi = pyro.infer.SVI(model, guide, pyro.optim.Adam({"lr": 0.1}), pyro.infer.Trace_ELBO())
        losses = [svi.step() for _ in range(80)]
        draws = [guide() for _ in range(20)]
    assert all((draw["b"] < draw["a"]).all() for draw in draws)
    assert abs(np.mean(losses[40:])) < 0.6 < np.mean(losses[:5])  # The loss is the KL itself.


@pytest.mark.slow
@pytest.mark.parametrize("name", uq.guides.NAMED)
def test_each_family_compiles_to_native_code(name):
    if native.find_compiler() is None:
        pytest.skip("there is no C++ compiler")
    fit = uq.fit(written, DESIGN, Y, method=uq.SVI(name, steps=600), compile=True, seed=0)
    assert fit.info["backend"] == "native"


def test_a_guide_too_large_for_memory_is_refused_before_it_is_made():
    with pytest.raises(uq.InputError, match="meanfield"):
        uq.fit(uq.BNN(hidden=(100, 100)), DESIGN, Y, method=uq.SVI("fullrank"))


def banana():
    a = pyro.sample("a", dist.Normal(0.0, 1.0))
    pyro.sample("b", dist.Normal(a**2, 0.4))


def bimodal():
    sides = dist.Normal(torch.tensor([[-2.0, -2.0], [2.0, 2.0]]), 0.7).to_event(1)
    wide = dist.Normal(0.0, 3.0).expand([2]).to_event(1)
    z = pyro.sample("z", wide)
    pyro.factor("modes", sides.log_prob(z).logsumexp(0) - np.log(2) - wide.log_prob(z))


@pytest.mark.slow
@pytest.mark.parametrize("model", [banana, bimodal])
def test_a_flow_and_a_mixture_are_clearly_closer_than_mean_field(model):
    """With no data, minus the ELBO is the KL divergence."""
    fits = [uq.fit(model, method=uq.SVI(g, steps=4000), seed=0) for g in (None, "flow", "mixture")]
    plain, *richer = kls = [-fit.info["elbo"] for fit in fits]
    print(model.__name__, kls)
    assert all(-0.05 < kl < plain - 0.25 for kl in richer)
    assert any("modes" in text for text in fits[0].diagnose().problems) == (model is bimodal)


@pytest.mark.parametrize("kind", ["linear", "conv"])
def test_flipout_and_local_reparameterization_quieten_the_gradient(kind):
    with isolated(0):
        first = torch.nn.Linear(6, 6) if kind == "linear" else torch.nn.Conv1d(6, 6, 1)
        net = torch.nn.Sequential(first, torch.nn.Tanh(), torch.nn.Flatten(), torch.nn.Linear(6, 1))
        x = torch.randn(64, 6) if kind == "linear" else torch.randn(64, 6, 1)
        model = uq.BNN(net, head=uq.heads.Gaussian(noise_sd=0.1)).bind(x, x.flatten(1)[:, 0])
        guide, found = uq.guides.MeanField()(model.program), []
        for wrap in (
            lambda program: program,
            uq.guides.flipout,
            uq.guides.local_reparameterization,
        ):
            elbo, program = pyro.infer.Trace_ELBO(), wrap(model.program)
            losses = [elbo.differentiable_loss(program, guide, model.batch) for _ in range(60)]
            loc = pyro.param("guide.loc")
            found.append(torch.stack([torch.autograd.grad(loss, loc)[0] for loss in losses]))
    plain, *others = found
    for other in others:
        print(kind, other.var(0).sum() / plain.var(0).sum())
        assert other.var(0).sum() < plain.var(0).sum() / 3
        error = ((plain.var(0) + other.var(0)) / 60).sqrt()
        assert ((other.mean(0) - plain.mean(0)).abs() < 4.5 * error).all()


@pytest.mark.slow
def test_a_wide_net_does_not_collapse_and_the_plain_elbo_is_caught_when_it_does():
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, 400)
    y = np.sin(2 * x) + 0.1 * rng.normal(size=400)
    model = uq.BNN(hidden=(50, 50), head=uq.heads.Gaussian())
    fit = uq.fit(model, x[:100], y[:100], method=uq.SVI(steps=5000, draws=100), seed=0)
    assert uq.score(fit.predict(x[100:]), y[100:], metrics=["rmse"])["rmse"] < 0.14
    assert fit.info["temperature"] < 1 and "KL term" in " ".join(fit.info["notices"])
    method = uq.SVI(temperature=1, draws=100, pilot=False)
    plain = uq.fit(model, x[:100], y[:100], method=method, seed=0)
    assert any("behind a MAP fit" in text for text in plain.diagnose().problems)


@pytest.mark.parametrize("name", ["meanfield", "fullrank", "mixture", "flow"])
def test_a_guide_makes_its_tensors_on_the_device_of_its_start(name):
    family, unit = uq.guides.NAMED[name], torch.ones(4, device="meta")
    start = uq.guides.family.Start(unit.expand(2, -1), unit, unit)
    with pyro.get_param_store().scope():
        assert family.push(unit.new_zeros(family.n_noise(start)), start).log_q.is_meta


@pytest.mark.slow
def test_copies_of_held_out_rows_do_not_choose_the_temperature():
    rng = np.random.default_rng(0)
    x, copies = rng.normal(size=(540, 4)), np.tile(np.arange(40), 5)
    y = np.sin(x[:, 0]) + 0.5 * rng.normal(size=540)
    fit = uq.fit(uq.BNN(), x[copies], y[copies], method=uq.SVI(draws=200), seed=0)
    # A net that has learnt its rows by heart scores in the thousands.
    assert uq.score(fit.predict(x[40:]), y[40:], metrics=["nll"])["nll"] < 5
