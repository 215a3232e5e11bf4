import numpy as np
import pandas as pd
import pytest

import pyrouq as uq


def test_an_input_is_credited_only_with_what_it_adds():
    rng = np.random.default_rng(0)
    a, b, c, d = rng.normal(size=(4, 2000))
    x = pd.DataFrame({"cause": a, "twin": 0.9 * a + 0.19**0.5 * b, "other": c, "idle": d})
    y = a + 0.5 * c + rng.normal(size=2000)
    check = uq.checks.importance(
        lambda t: uq.Prediction.from_gaussians(t.cause + 0.5 * t.other, 1.0), x, y
    )
    table = check.table
    # A swap raises the log loss by slope² × the variance that the other inputs leave.
    for name, expected in {"cause": 0.19, "other": 0.25}.items():
        row = table.loc[name]
        assert abs(row.importance - expected) < row.upper - row.lower
    assert table.importance["twin"] == table.importance["idle"] == 0
    assert table.related["cause"] == "twin" and table.together["twin"] == pytest.approx(1, abs=0.15)
    assert check.ok and "closely related" in check.message


def test_it_fails_where_the_model_reads_only_noise():
    x, y = np.random.default_rng(0).normal(size=(2, 200))
    assert not uq.checks.importance(lambda t: uq.Prediction.from_gaussians(t / 4, 1.0), x, y)


def test_sobol_counts_no_doubt_as_an_effect():
    rng = np.random.default_rng(0)
    slopes = np.c_[np.ones(200), 0.5 * rng.normal(size=200)]
    check = uq.checks.sobol(
        lambda x: uq.Prediction.from_gaussians(slopes @ x.T, 1.0), rng.normal(size=(500, 2))
    )
    idle = check.table.loc["x1"]
    assert idle.total < 0.01 and idle.total_lower == 0 and idle.total_upper > 0.2


def test_a_cause_keeps_its_credit_beside_a_label_that_predicts_it():
    rng = np.random.default_rng(0)
    sex = rng.integers(2, size=1000)
    x = pd.DataFrame({"sex": sex, "smoker": np.where(rng.random(1000) < 0.75, sex, 1 - sex)})
    y = 3 * x.smoker + rng.normal(size=1000)
    check = uq.checks.importance(lambda t: uq.Prediction.from_gaussians(3.0 * t.smoker, 1.0), x, y)
    assert check.table.importance["smoker"] == pytest.approx(9 * 0.75 * 0.25, rel=0.15)
