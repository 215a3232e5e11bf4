"""The scikit-learn wrappers, by scikit-learn's own checks and in its tools."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import pyrouq as uq
from pyrouq.estimators import UQClassifier, UQRegressor

pytestmark = pytest.mark.filterwarnings("ignore::pyrouq.errors.DiagnosisWarning")

QUICK = {
    "method": uq.MAP(steps=30, learning_rate=0.2, starts=1),
    "compile": False,
    "random_state": 0,
}
LINEAR = uq.BNN(hidden=(), head=uq.heads.Gaussian())
EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": (
        "It asks two fits to agree to seven digits on a table with more columns than rows, which "
        "the optimiser does not reach."
    ),
}
_rng = np.random.default_rng(0)
X = _rng.normal(size=(60, 2))
Y = X @ [2.0, -1.0] + 0.3 * _rng.normal(size=60)


@pytest.mark.slow
@parametrize_with_checks(
    [UQRegressor(LINEAR, **QUICK), UQClassifier(uq.BNN(hidden=()), **QUICK)],
    expected_failed_checks=lambda _: EXPECTED_FAILURES,
)
def test_check_estimator(estimator, check):
    check(estimator)


def test_pipeline_and_cross_validation():
    pipeline = make_pipeline(StandardScaler(), UQRegressor(LINEAR, **QUICK))
    assert cross_val_score(pipeline, X, Y, cv=2).min() > 0.9
    mean, sd = pipeline.fit(X, Y).predict(X, return_std=True)
    assert sd.mean() == pytest.approx((mean - Y).std(), rel=0.5)


def test_a_search_over_the_models_and_the_methods_settings():
    priors = [uq.priors.Normal(1e-3), uq.priors.Normal(1.0)]
    grid = {"model__prior": priors, "method__steps": [25]}
    search = GridSearchCV(UQRegressor(LINEAR, **QUICK), grid, cv=2).fit(X, Y)
    assert search.best_index_ == 1
    assert search.best_estimator_.fit_.method.steps == 25
    with pytest.raises(ValueError, match="model__depth"):
        UQRegressor().set_params(model__depth=2)


def test_weights_decide_which_rows_count():
    x, y, weights = np.r_[X, X], np.r_[Y, -Y], np.repeat([1.0, 0.0], 60)
    assert UQRegressor(LINEAR, **QUICK).fit(x, y, sample_weight=weights).score(X, Y) > 0.9


def test_a_raw_table_labels_in_any_order_and_pickle():
    table = pd.DataFrame({"v": [np.nan, *Y[1:]], "g": list("ab") * 30})
    labels = np.where(Y > 0, "up", "down")
    model = uq.BNN(hidden=(), head=uq.heads.Categorical(classes=["up", "down"]))
    fitted = UQClassifier(model, **QUICK).fit(table, labels)
    probs = fitted.predict_proba(table[["g", "v"]])
    assert fitted.classes_.tolist() == ["down", "up"]
    assert ((probs[:, 1] > 0.5) == (Y > 0)).mean() > 0.9
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fitted)).predict_proba(table), probs)
