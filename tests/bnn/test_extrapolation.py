"""The default net's mean beyond the range of its inputs."""

import numpy as np
import pandas as pd
import pytest
import torch
from pyro import poutine
from pyro.infer import Predictive
from pyro.infer.autoguide import AutoNormal

import pyrouq as uq
from pyrouq.compiler import Density
from pyrouq.inference.laplace.evidence import ScaledPrior

pytestmark = pytest.mark.filterwarnings("ignore::pyrouq.UQWarning")

RNG = np.random.default_rng(0)
X = RNG.uniform(-1, 1, 60)
Y = X + 0.1 * RNG.normal(size=60)
GAUSSIAN = uq.heads.Gaussian()


def moved(bound, x, noise=1.0, **per_row):
    """The predictive distribution with every ε at 0, and at `noise`."""
    batch, draw = bound.encode(x, **per_row), bound.central_draw
    draws = (draw | {"extrapolation": draw["extrapolation"] * 0 + e} for e in (0, noise))
    return [
        bound.predictive(bound.outputs, {k: v[None] for k, v in d.items()}, batch) for d in draws
    ]


def shift(bound, x, **per_row):
    before, after = moved(bound, x, **per_row)
    return (after.mean() - before.mean())[0].numpy()


def test_the_shift_is_the_documented_one():
    x = pd.DataFrame({"a": X, "b": 50 * Y, "c": np.resize(["u", "v", "w"], 60)})
    bound = uq.BNN(head=GAUSSIAN).bind(x, Y)
    new = x.iloc[[0] * 4].assign(a=[0, X.max(), X.max() + X.std(), 1e12], c="w")
    near = 1.5 * 0.5**0.5 / (0.5**2 + 0.5**0.5)  # One of the two numbers is one sd out.
    assert shift(bound, new) / Y.std() == pytest.approx([0, 0, near, 1.5], abs=0.02)
    assert not shift(bound, x).any()


def test_the_training_rows_say_nothing_of_it():
    density = Density(uq.BNN(head=GAUSSIAN).bind(X, Y))
    z = torch.randn(density.dim, requires_grad=True)
    rows = density.model.encode(X, Y)  # As new rows, which bring their features.
    (slope,) = torch.autograd.grad(sum(density.terms(z, rows)), z)
    slope, noise = (density.layout.split(one)["extrapolation"] for one in (slope, z))
    assert torch.allclose(slope, -noise)


def test_a_row_of_weight_zero_does_not_widen_the_range():
    bound = uq.BNN(head=GAUSSIAN).bind(np.r_[X, 9], np.r_[Y, 0], weights=np.r_[X * 0 + 1, 0])
    assert shift(bound, np.array([5.0])) > Y.std()


@pytest.mark.parametrize(
    "head", [uq.heads.Heteroscedastic(), uq.heads.StudentT(df=5), uq.heads.Mixture(3)], ids=repr
)
def test_it_is_never_noise(head):
    before, after = moved(uq.BNN(head=head).bind(X, Y), np.array([-9.0, 9.0]))
    assert torch.allclose(before.aleatoric_var(), after.aleatoric_var(), rtol=1e-4)
    assert ((after.mean() - before.mean()) > Y.std()).all()


@pytest.mark.parametrize(
    ("head", "y"),
    [
        (uq.heads.ZeroInflated(uq.heads.Poisson()), np.arange(60) % 4),
        (uq.heads.Gamma(), np.exp(Y)),
        (uq.heads.Proportions(), 1 / (1 + np.exp(-Y))),
    ],
)
def test_it_moves_the_mean_through_a_link(head, y):
    inside, beyond = shift(uq.BNN(head=head).bind(X, y), np.array([0.0, 9.0]))
    assert inside == 0 and beyond > 0.3 * y.std()


@pytest.mark.parametrize(
    ("head", "y", "per_row"),
    [
        (uq.heads.Poisson(), RNG.poisson(400, 60), {}),
        (uq.heads.Binomial(), RNG.binomial(10_000, 0.02, 60), {"trials": 10_000}),
        (uq.heads.Proportions(), 0.5 + 0.01 * X, {}),
    ],
)
def test_through_a_link_it_is_still_in_sds_of_y(head, y, per_row):
    bound = uq.BNN(head=head).bind(X, y, **per_row)
    assert shift(bound, np.array([99.0]), **per_row) / y.std() == pytest.approx(1.5, rel=0.3)


def test_each_end_of_each_column_has_its_own():
    bound = uq.BNN(head=GAUSSIAN).bind(np.c_[X, X[::-1]], Y)
    features = bound.encode(9.0 * np.r_[np.eye(2), -np.eye(2)]).extras["extrapolation"]
    assert torch.allclose(features @ features.T, 1.5**2 * torch.eye(4), atol=0.02)


def test_a_wild_cell_and_a_constant_column_set_no_range():
    bound = uq.BNN(head=GAUSSIAN).bind(np.c_[np.r_[9999, X[1:]], 0 * X + 101_325], Y)
    beyond, inside = shift(bound, np.array([[5.0, 101_325], [0.0, 101_326]]))
    assert beyond > Y.std() and inside == 0


def test_plain_members_have_draws_of_it():
    method = uq.Ensemble(60, steps=5)
    fit = uq.fit(uq.BNN(hidden=[2], head=GAUSSIAN), X, Y, method=method, seed=0, compile=False)
    assert fit.posterior["extrapolation"].std().item() == pytest.approx(1, abs=0.2)


def test_laplace_does_not_rescale_its_prior():
    density = ScaledPrior(uq.BNN(head=GAUSSIAN).bind(X, Y))
    density.factor.fill_(9.0)
    z = torch.ones(density.dim, requires_grad=True)
    slopes = density.layout.split(torch.autograd.grad(density.terms(z)[0], z)[0])
    assert (slopes["extrapolation"] == -1).all() and (slopes["0.bias"] == -9).all()


def test_it_moves_the_odds_of_classes():
    bound = uq.BNN(head=uq.heads.Categorical()).bind(X, Y > 0)
    before, after = (one.probs()[0, 0] for one in moved(bound, [1e3], torch.tensor([0.0, 1.0])))
    assert float(after[1].logit() - before[1].logit()) == pytest.approx(1.5, abs=1e-3)


def test_a_monotone_column_stays_monotone():
    x = pd.DataFrame({"a": X, "b": X[::-1]})
    bound = uq.BNN(head=GAUSSIAN, monotone={"a": 1}).bind(x, Y)
    found = shift(bound, pd.DataFrame({"a": [-9, 0, 9] * 2, "b": [0] * 3 + [9] * 3}))
    assert found == pytest.approx([0] * 3 + [found[3]] * 3, abs=1e-5) and found[3] > Y.std()


@pytest.mark.parametrize(
    "settings",
    [{"prior": uq.priors.Normal()}, {"hidden": []}, {"stochastic": "last"}, {"standardize": False}],
    ids=str,
)
def test_a_model_of_the_users_has_none(settings):
    assert "extrapolation" not in uq.BNN(head=GAUSSIAN, **settings).bind(X, Y).sites


def test_a_point_fit_is_not_shifted():
    fit = uq.fit(uq.BNN(head=GAUSSIAN), X, Y, method=uq.MAP(steps=20), seed=0)
    assert not fit.posterior["extrapolation"].any()


def test_a_guide_of_the_users_need_not_know_of_it():
    def guide(model):
        return AutoNormal(poutine.block(model, hide=["extrapolation"]))

    method = uq.SVI(guide, steps=5, draws=400)
    fit = uq.fit(uq.BNN(hidden=[2], head=GAUSSIAN), X, Y, method=method, seed=0, compile=False)
    assert fit.posterior["extrapolation"].std().item() == pytest.approx(1, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["mclmc", "laplace", "ensemble", "flow", "svi"])
def test_each_method_covers_a_line_that_goes_on(method, tmp_path):
    fit = uq.fit(uq.BNN(head=GAUSSIAN), X, Y, method=method, seed=0)
    assert 0.7 < fit.posterior["extrapolation"].std() < 1.3  # Its posterior is its prior.
    far = np.array([-2.0, -1.6, 1.6, 2.0])
    lower, upper = fit.predict(far).interval(0.9, of="mean")
    assert (lower < far).all() and (far < upper).all()
    fit.save(tmp_path / "fit.nc", data=False)
    assert np.allclose(uq.load(tmp_path / "fit.nc").predict(far).interval(0.9, of="mean")[0], lower)


def test_stock_pyro_predicts_with_groups():
    x, method = {"x": X, "k": np.arange(60) % 3}, uq.SVI(steps=5, draws=4)
    fit = uq.fit(uq.BNN(hidden=[2], head=GAUSSIAN), x, Y, groups="k", method=method, compile=False)
    assert Predictive(fit.model, guide=fit.guide, num_samples=3)(x)["y"].shape == (3, 60)


@pytest.mark.slow
def test_stock_pyro_predicts_as_widely():
    fit, far = uq.fit(uq.BNN(head=GAUSSIAN), X, Y, method="svi", seed=0), np.array([4.0])
    draws = Predictive(fit.model, guide=fit.guide, num_samples=300)(far)["y"]
    assert float(draws.std()) == pytest.approx(fit.predict(far).sd.item(), rel=0.2)
    assert draws.std() > 1.2 * Y.std()
