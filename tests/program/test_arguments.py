"""How a model is called: its own argument list, columns by name, and statements that Pyro takes."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer.reparam import LocScaleReparam, TransformReparam
from scipy import stats
from torch.distributions import AffineTransform

import pyrouq as uq
from pyrouq.fitting import bind
from tests.oracles import line_posterior
from tests.program.test_posteriors import line, line_data

X, Y = line_data()
SLOPE = line_posterior(X, Y)[0]
TABLE = pd.DataFrame({"dose": X, "soil": np.arange(50) % 2, "note": "dry"})


def mode(model, *data, **options):
    return uq.fit(model, *data, method=uq.MAP(starts=1), seed=0, compile=False, **options)


def own_list(name, dose, noise=1.0, growth=None, *, prior_sd=1.0):
    slope = pyro.sample(name, dist.Normal(0.0, prior_sd))
    with pyro.plate("row", len(dose)):
        pyro.sample("growth", dist.Normal(slope * dose, noise), obs=growth)


OWN = {"args": ("b", X, 0.5), "kwargs": {"growth": Y, "prior_sd": 2.0}}


def test_args_and_kwargs_fit_predict_and_load(tmp_path):
    mode(own_list, **OWN).save(tmp_path / "fit.nc")
    fit = uq.load(tmp_path / "fit.nc", model=own_list)
    for growth in ((), (None,), ([99.0],)):
        pred = fit.predict(args=("b", [2.0], 0.25, *growth), kwargs={"prior_sd": 2.0})
        assert (pred.mean.item(), pred.sd.item()) == pytest.approx((2 * SLOPE, 0.25))


def test_a_guide_takes_the_models_own_arguments():
    def guide(name, dose, noise=1.0, growth=None):
        assert (len(growth), noise) == (len(dose), 0.5)
        pyro.sample(name, dist.Delta(pyro.param("at", torch.tensor(0.0))))

    method = uq.SVI(lambda model: guide, steps=300, particles=1, draws=2)
    fit = uq.fit(own_list, **OWN, method=method, seed=0, compile=False)
    assert fit.posterior["b"].mean().item() == pytest.approx(SLOPE, abs=0.02)


def test_the_prior_of_a_model_with_its_own_arguments():
    pred = uq.prior_predictive(own_list, args=("b", [2.0]), draws=2000, seed=0)
    assert pred.sd.item() == pytest.approx(5**0.5, rel=0.06)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"args": X}, r"args=\(data,\)"),
        ({"args": ("b",)}, "missing.*'dose'"),
        ({"x": X, **OWN}, "take the place of x"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(uq.InputError, match=message):
        uq.fit(own_list, **options)


def test_columns_are_read_by_name_in_their_own_dtype():
    def model(x, y=None):
        line(x["dose"] * torch.tensor([1.0, 2.0])[x.soil], y)

    fit, slope = mode(model, TABLE, Y), line_posterior(X * (1 + TABLE.soil), Y)[0]
    new = pd.DataFrame({"soil": [1, 0], "dose": [3, 1]})
    np.testing.assert_allclose(fit.predict(new).mean, [6 * slope, slope], rtol=1e-6)
    with pytest.raises(uq.InputError, match="no column 'soil'"):
        fit.predict(new[["dose"]])


def test_a_table_that_is_read_by_name_is_a_matrix_too():
    def model(x, y=None):
        first = torch.tensor([1.0, 0.0])
        line((x["dose"] + x @ first + torch.mv(2 * x, first) + x[:, 0]) / (x.shape[1] + 3), y)

    fit = mode(model, TABLE[["dose", "soil"]], Y)
    assert fit.posterior["slope"].item() == pytest.approx(SLOPE)


@pytest.mark.parametrize(("name", "message"), [("does", "are 'dose', "), ("note", "groups='note'")])
def test_a_column_that_cannot_be_read_is_named(name, message):
    with pytest.raises(uq.InputError, match=message):
        bind(lambda x, y: line(x[name], y), TABLE, Y)


def test_new_rows_are_cast_and_checked_as_the_fitted_ones():
    fit = mode(lambda x, y=None: line(x @ torch.tensor([1.0, 0.0]), y), np.c_[X, X], Y)
    assert fit.predict([[2, 5]]).mean.item() == pytest.approx(2 * SLOPE)
    with pytest.raises(uq.InputError, match=r"\(1, 3\).*2 columns"):
        fit.predict([[1.0, 2.0, 3.0]])


def test_a_reparameterised_site_stays_in_the_posterior():
    model = poutine.reparam(line, config={"slope": LocScaleReparam(0.0)})
    fit = mode(model, X, Y)
    assert fit.posterior["slope"].item() == pytest.approx(SLOPE)
    assert fit.predict([1.0]).mean.item() == pytest.approx(SLOPE)


@pytest.mark.parametrize("reparam", [LocScaleReparam(0.0), TransformReparam()])
def test_a_reparameterised_observation_is_refused(reparam):
    def model(y):
        sd = pyro.sample("sd", dist.HalfNormal(5.0))
        scaled = dist.TransformedDistribution(dist.Normal(0.0, 1.0), [AffineTransform(0.0, sd)])
        with pyro.plate("row", len(y)):
            fn = scaled if isinstance(reparam, TransformReparam) else dist.Normal(0.0, sd)
            pyro.sample("y", fn, obs=y)

    with pytest.raises(uq.UnsupportedError, match="'y', which is observed"):
        uq.fit(poutine.reparam(model, {"y": reparam}), Y)


def test_multinomial_rows_have_their_own_totals():
    def model(counts):
        shares = pyro.sample("shares", dist.Dirichlet(torch.ones(3)))
        with pyro.plate("row", len(counts)):
            pyro.sample("y", dist.Multinomial(probs=shares), obs=counts)

    counts = np.array([[10, 30, 0], [5, 15, 2], [20, 60, 9]])
    fit, totals = uq.fit(model, counts, method="laplace", seed=0, compile=False), counts.sum(1)
    data, shares = fit.to_arviz(), fit.posterior["shares"].values[0, 0]
    wanted = stats.multinomial.logpmf(counts, totals, shares)
    np.testing.assert_allclose(data["log_likelihood"]["y"][0, 0], wanted, rtol=1e-6)
    replicates = data["posterior_predictive"]["y"].values[0]
    assert (replicates.sum(-1) == totals).all()
    np.testing.assert_allclose(replicates.mean(0), fit.predict().mean, atol=0.7)
