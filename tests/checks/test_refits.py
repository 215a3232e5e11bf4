"""Refits under several priors, and the plot of functions, against a line's closed form."""

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest

import pyrouq as uq

X = pd.DataFrame({"dose": np.linspace(-1, 1, 10)})
Y = 2 * X["dose"]
SQUARES = X["dose"] @ X["dose"]


def line(sd, **settings):
    head = uq.heads.Gaussian(noise_sd=1.0)
    return uq.BNN(hidden=(), head=head, prior=dist.Normal(0.0, sd), standardize=False, **settings)


def test_effects_and_predictions_move_as_ridge_regression_says():
    sds = {"wide": 10.0, "narrow": 0.3}
    check = uq.checks.compare_priors(
        {name: line(sd) for name, sd in sds.items()},
        X,
        Y,
        contrasts={"dose": (1, 0)},
        parameters=["0.bias"],
        at={"dose": [2.0]},
        method="laplace",
        seed=0,
    )
    for name, sd in sds.items():
        precision = SQUARES + sd**-2
        slope, rows = 2 * SQUARES / precision, check.table.xs(name, level="prior")
        np.testing.assert_allclose(rows["mean"], [slope, 0, 2 * slope], atol=0.01)
        assert rows["upper"].iloc[0] - slope == pytest.approx(1.645 / precision**0.5, rel=0.07)
    assert not check.ok and "2 of 3 quantities" in check.message


def test_nothing_to_compare_is_refused_before_any_fit():
    with pytest.raises(uq.InputError, match="what to compare"):
        uq.checks.compare_priors({"a": line(1.0), "b": line(2.0)}, X, Y)


def test_the_plot_draws_the_priors_slopes_and_the_posteriors():
    fit = uq.fit(line(3.0), X, Y, method="laplace", seed=0)
    lines = uq.plots.functions(fit, column="dose", draws=300, seed=0).lines
    prior, posterior = np.reshape([np.polyfit(*ln.get_data(), 1)[0] for ln in lines[:600]], (2, -1))
    assert prior.std() == pytest.approx(3, rel=0.15)
    assert posterior.std() == pytest.approx((SQUARES + 1 / 9) ** -0.5, rel=0.15)
    np.testing.assert_allclose(lines[600].get_ydata(), Y, atol=1e-6)
