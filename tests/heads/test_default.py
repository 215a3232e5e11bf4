"""The head that a target gets with none named, and what then still works."""

from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import special, stats

import pyrouq as uq
from pyrouq.data.batch import Batch
from pyrouq.errors import listening, on_command_line
from pyrouq.heads.trial import EXPAND, Trial

rng = np.random.default_rng(0)
N = 300
X, NOISE = rng.normal(size=(N, 2)), rng.normal(size=N)
A, SOME = X[:, 0], rng.random(N) < 0.6
TARGETS = {
    "Heteroscedastic": A + NOISE,
    "StudentT": A + rng.standard_t(2, N),
    "NegativeBinomial": rng.poisson(2 * np.exp(0.5 * A)),
    "ZeroInflated NegativeBinomial": rng.poisson(8 * np.exp(0.3 * A)) * SOME,
    "Gamma": rng.gamma(0.8, 100 * np.exp(0.5 * A)),
    "LogNormal": np.exp(A + 1.2 * NOISE),
    "ZeroInflated LogNormal": np.exp(A + 1.2 * NOISE) * SOME,
    "Proportions": rng.beta(3 * special.expit(A), 3 * special.expit(-A)),
    "Bounded Heteroscedastic": (0.5 + 0.3 * A + 0.2 * NOISE).clip(0, 1),
}
OTHERS = {
    "rounded": (np.round(60 + 5 * A + NOISE), "Heteroscedastic"),
    "ranks": (pd.Series(pd.cut(A + NOISE, 3, labels=["low", "mid", "high"])), "Ordinal"),
    "gaps": (pd.Series(1.0 * SOME).mask(np.arange(N) == 3), "Categorical"),
    "floats": (1.0 * SOME, "Binomial"),
    "whole": (rng.dirichlet([1, 2, 3], N), "Proportions"),
    "unlike": (np.c_[TARGETS["Gamma"], A], "Bounded Heteroscedastic"),
}


def chosen(y, x=X, **per_row):
    said = []
    with listening(said.append):
        bound = uq.BNN(hidden=[3]).bind(x, y, **per_row)
    inner = [type(bound.head.head).__name__] if hasattr(bound.head, "head") else []
    return " ".join([type(bound.head).__name__, *inner]), " ".join(said)


@pytest.mark.parametrize("name", [*TARGETS, *OTHERS])
def test_the_family_that_made_the_data_is_chosen(name):
    y, wanted = OTHERS.get(name) or (TARGETS[name], name)
    found, said = chosen(y)
    assert found == wanted
    assert name == "Heteroscedastic" or (wanted.split()[-1] in said and "head=uq.heads." in said)


def test_the_command_line_is_told_its_own_flags():
    with on_command_line():
        said = chosen(TARGETS["NegativeBinomial"])[1]
    assert "--head poisson or negative-binomial" in said and "uq.heads" not in said


def test_held_out_rows_say_what_an_offset_is_added_to():
    exposure = rng.uniform(0, 3, N)
    assert chosen(rng.poisson(np.exp(exposure)), offset=exposure)[0] == "NegativeBinomial"
    assert "Heteroscedastic" in chosen(np.round(9 + 7 * exposure + NOISE), offset=7 * exposure)[0]


def test_wild_cells_are_named_and_set_no_scale():
    x, y = pd.DataFrame(X, columns=["a", "b"]), A + NOISE
    x.loc[[7, 8], "a"], y[5] = -9999, 99999
    found, said = chosen(y, x)
    assert found == "StudentT" and "'a' is -9999 in row 7" in said and "99999 in row 5" in said
    bound = uq.BNN().bind(x, y)
    assert bound.encoder.scale[0] == pytest.approx(np.delete(A, [7, 8]).std())
    assert bound.target.scale[0] == pytest.approx(np.delete(y, 5).std())
    assert "outlier is" not in chosen(TARGETS["LogNormal"], np.exp(1.5 * X))[1]


def test_a_column_that_is_constant_but_for_rounding_is_not_scaled():
    x = np.c_[(1000 * A + 0.1) - 1000 * A, 1.7e12 + np.arange(N) / 10]
    assert np.allclose(uq.BNN().bind(x, NOISE).encoder.scale, [1, x[:, 1].std()])


@pytest.mark.parametrize("name", ["Heteroscedastic", "NegativeBinomial", "Gamma"])
def test_weights_count_as_repeats_and_a_weight_of_0_as_no_row(name):
    x, y, weights = X.copy(), 1.0 * TARGETS[name], np.arange(N) % 3
    x[0], y[0] = 1e6, -1e30
    head, rows = getattr(uq.heads, name)(), np.repeat(np.arange(N), weights)
    model = uq.BNN(hidden=[3], head=head)
    weighted, repeated = model.bind(x, y, weights=weights), model.bind(x[rows], y[rows])
    draw = weighted.central_draw | weighted.start()
    first, second = (
        bound.predictive(bound.outputs, {k: v[None] for k, v in draw.items()}, bound.encode(X))
        for bound in (weighted, repeated)
    )
    assert np.allclose(first.mean(), second.mean(), rtol=1e-4, atol=1e-6)
    assert chosen(y, x, weights=weights)[0] == name


@pytest.mark.slow
@pytest.mark.parametrize("name", list(TARGETS)[1:])
def test_what_worked_on_a_gaussian_still_works(name):
    y = TARGETS[name]
    fit = uq.fit(uq.BNN(hidden=[3]), X, y, method=uq.MAP(steps=60), seed=0, compile=False)
    pred, x, y = fit.predict(X[:100]), X[:100], y[:100]
    if name != "StudentT":
        assert (pred.log_prob(-1.0) == -np.inf).all() and (pred.quantile(0.001) >= 0).all()
        assert (uq.recalibrate(pred, y)(pred).quantile(0.001) >= 0).all()
    measured = fit.predict(x, y_sd=2.0, offset=0.5)
    assert np.allclose(measured.mean, pred.mean + 0.5)
    assert np.allclose(measured.sd**2, pred.sd**2 + 4)
    assert np.allclose(fit.predict(x, offset=3).quantile(0.9), pred.quantile(0.9) + 3)
    assert np.isfinite(list(uq.score(pred, y).values())).all()
    counts = "NegativeBinomial" in name
    with pytest.warns(uq.UQWarning, match="no isotonic map") if counts else nullcontext():
        assert np.isfinite(uq.recalibrate(pred, y, "isotonic")(pred).log_prob(y)).all()
    lower, upper = uq.conformalize(pred, y)(pred)
    assert ((lower <= y) & (y <= upper)).mean() >= 0.9


def test_a_far_group_that_an_input_marks_is_no_outlier():
    far = np.arange(N) % 7 == 0
    x, y = np.c_[X, far], A + 0.3 * NOISE + 60 * far
    assert chosen(y, x) == ("Heteroscedastic", "")
    robust = uq.BNN(hidden=[], head=uq.heads.StudentT())
    assert robust.bind(x, y).target.scale[0] == pytest.approx(y.std())
    assert robust.bind(X, y).target.scale[0] == pytest.approx(y[~far].std())
    assert robust.bind(x, np.r_[y[:-1], 1e6]).target.scale[0] == pytest.approx(y[:-1].std())
    missing = np.where(far[:, None], -9999, X), np.where(far, -9999, y)
    assert robust.bind(*missing).target.scale[0] == pytest.approx(y[~far].std())


def test_a_limit_of_censoring_is_no_bound_and_hides_no_tail():
    amounts = np.exp(A + 1.2 * NOISE)
    for limit in (0.9, 1.0):
        bound = uq.BNN(hidden=[]).bind(X, amounts.clip(None, limit), censored=amounts > limit)
        assert isinstance(bound.head.head, uq.heads.LogNormal | uq.heads.Gamma)
    tobit = chosen((A + NOISE).clip(0), censored=-1 * (A + NOISE < 0))[0]
    assert tobit == "Censored Heteroscedastic"


def test_two_whole_numbers_are_not_taken_for_counts_that_may_be_any():
    assert "NegativeBinomial" not in chosen(3 + SOME)[0]


def test_values_that_are_positive_by_chance_get_no_bound():
    rng = np.random.default_rng(0)
    x = rng.normal(size=300)
    y = x + 0.3 * rng.normal(size=300)
    fit = uq.fit(uq.BNN(hidden=[]), x, y + 0.1 - y.min(), method="laplace", seed=0)
    assert fit.predict([-5.0]).mean.item() == pytest.approx(-4.9 - y.min(), abs=0.3)


def test_weights_count_as_repeats_in_a_table_with_levels_and_gaps():
    x = pd.DataFrame({"a": pd.Series(A).mask(NOISE > 1), "soil": np.digitize(X[:, 1], [0, 1])})
    x, weights = x.astype({"soil": "category"}), (A > 0) * (1 + (X[:, 1] > 0))
    model, rows = uq.BNN(head=uq.heads.Gaussian()), np.repeat(np.arange(N), weights)
    weighted = model.bind(x, NOISE, weights=weights).encoder
    repeated = model.bind(x.iloc[rows], NOISE[rows]).encoder
    np.testing.assert_allclose([weighted.loc, weighted.scale], [repeated.loc, repeated.scale])


@pytest.mark.parametrize("slope", [0.0, 0.5])
def test_no_family_scores_better_in_the_trial_than_the_truth_does(slope):
    gains = []
    for seed in range(5):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=160)
        y = rng.poisson(np.exp(slope * x))
        bound = uq.BNN(hidden=[]).bind(x, y)
        assert isinstance(bound.head, uq.heads.NegativeBinomial)
        rows = Batch(torch.tensor(x)[:, None], extras={EXPAND: torch.clone})
        scores, _ = Trial(rows, 1.0 * y, (0, np.inf), flexible=False).measurement(heavy=False)
        gains.append(np.mean(scores - stats.poisson.logpmf(y, np.exp(slope * x))))
    assert np.mean(gains) < 0.02
