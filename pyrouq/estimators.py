"""scikit-learn estimators, for pipelines, cross-validation and searches."""

from dataclasses import fields, is_dataclass, replace
from numbers import Integral
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_array, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, check_is_fitted, validate_data

from pyrouq import fitting
from pyrouq.bnn import BNN
from pyrouq.data.columns import codes_of
from pyrouq.data.pairing import require_one_order
from pyrouq.errors import InputError
from pyrouq.fitting.storage.codec import Reader, Writer
from pyrouq.fitting.storage.supplied import Supplied
from pyrouq.inference.registry import NAMED
from pyrouq.prediction import Prediction
from pyrouq.protocols import Model

__all__ = ["UQClassifier", "UQRegressor"]


class _Estimator(BaseEstimator):
    def __init__(
        self,
        model: Any = None,
        *,
        method: Any = "auto",
        compile: Any = "auto",
        random_state: Any = None,
    ) -> None:
        self.model, self.method = model, method
        self.compile, self.random_state = compile, random_state

    def predict_distribution(self, X: Any) -> Prediction:
        """The whole `Prediction`, with its intervals and its split of the uncertainty."""
        check_is_fitted(self)
        return self.fit_.predict(self._inputs(X, reset=False))

    def set_params(self, **params: Any) -> Self:
        """Also takes the settings of the model and the method, as in ``model__hidden=(8,)``."""
        super().set_params(**{key: value for key, value in params.items() if "__" not in key})
        for key in (key for key in params if "__" in key):
            owner, *route = key.split("__")
            settings = {"model": self._model(), "method": _method_settings(self.method)}.get(owner)
            setattr(self, owner, _with_setting(settings, route, params[key], key))
        return self

    def _model(self) -> Any:
        return BNN() if self.model is None else self.model

    def _fit(self, x: Any, y: Any, sample_weight: Any) -> Self:
        check_consistent_length(x, y)
        seed = self.random_state
        if not isinstance(seed, Integral):
            seed = check_random_state(seed).randint(2**31)
        weights = None if sample_weight is None else np.asarray(sample_weight)
        options = {"method": self.method, "compile": self.compile, "progress": False}
        self.fit_ = fitting.fit(self._model(), x, y, seed=int(seed), weights=weights, **options)
        return self

    def _inputs(self, X: Any, reset: bool) -> Any:
        """A DataFrame goes through as it is, with its categories and its empty cells."""
        if not isinstance(X, pd.DataFrame):
            return validate_data(self, X, reset=reset, dtype=np.float64, allow_nd=True)
        names = () if reset else getattr(self, "feature_names_in_", ())
        if len(names) and set(names) == set(X.columns):
            X = X[list(names)]
        validate_data(self, X, reset=reset, skip_check_array=True)
        return X

    def _targets(self, y: Any, dtype: Any) -> np.ndarray:
        if y is None:
            raise InputError(
                f"{type(self).__name__} requires y to be passed, but the target y is None"
            )
        return check_array(y, ensure_2d=False, dtype=dtype, input_name="y")

    def __getstate__(self) -> dict[str, Any]:
        """A fit caches closures, which cannot be pickled, so it goes as it would to a file."""
        state = dict(super().__getstate__())
        if fit := state.pop("fit_", None):
            writer = Writer(fit.bound.source)
            tree = writer.write(fit)
            code = fit.bound.source if writer.needs_code else None
            state["_stored"] = tree, writer.packer.packed(), code
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if "_stored" in state:
            tree, packed, code = state.pop("_stored")
            state["fit_"] = Reader(packed, {}, Supplied(code)).read(tree)
        super().__setstate__(state)


class UQRegressor(RegressorMixin, _Estimator):
    """Any pyrouq model and method as a scikit-learn regressor.

    Parameters
    ----------
    model
        As for `uq.fit`. By default, ``uq.BNN()``.
    method, compile
        As for `uq.fit`.
    random_state
        A seed, a ``RandomState`` or None, as everywhere in scikit-learn.

    Attributes
    ----------
    fit_
        The `Fit`, to diagnose, export or save.

    Examples
    --------
    >>> import pyrouq as uq
    >>> toy = uq.datasets.changing_noise(50, 0)
    >>> model = uq.estimators.UQRegressor(uq.GP(), method="map", random_state=0).fit(toy.x, toy.y)
    >>> mean, sd = model.predict(toy.x[:3], return_std=True)
    >>> mean.shape, sd.shape
    ((3,), (3,))
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """A weight of 2 counts a row twice in the likelihood."""
        _check_labels(X, y, sample_weight)
        x, y = self._inputs(X, reset=True), self._targets(y, np.float64)
        self._column = y.shape[1:] == (1,)
        return self._fit(x, y[:, 0] if self._column else y, sample_weight)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R² of the predictive mean."""
        _check_labels(X, y, sample_weight)
        return super().score(X, y, sample_weight)

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The predictive mean and, if asked, the total predictive sd, noise included."""
        pred = self.predict_distribution(X)
        columns = (slice(None), None) if self._column else ...
        mean = np.array(pred.mean)[columns]
        return (mean, np.array(pred.sd)[columns]) if return_std else mean

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


class UQClassifier(ClassifierMixin, _Estimator):
    """Any pyrouq model and method as a scikit-learn classifier.

    It has the parameters of `UQRegressor`. A hand-written model gets y as codes into `classes_`.

    Attributes
    ----------
    classes_
        The sorted labels, in the order of `predict_proba`'s columns.
    fit_
        The `Fit`, to diagnose, export or save.

    Examples
    --------
    >>> import pyrouq as uq
    >>> x, y = [[-2.0], [-1.0], [1.0], [2.0]] * 5, ["low", "low", "high", "high"] * 5
    >>> model = uq.estimators.UQClassifier(uq.BNN(hidden=()), method="map", random_state=0)
    >>> model.fit(x, y).predict([[3.0]]).tolist()
    ['high']
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """A weight of 2 counts a row twice in the likelihood."""
        _check_labels(X, y, sample_weight)
        x, y = self._inputs(X, reset=True), column_or_1d(self._targets(y, None), warn=True)
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        packaged = isinstance(self._model(), Model)
        labels = pd.Categorical.from_codes(codes, self.classes_.tolist()) if packaged else codes
        return self._fit(x, labels, sample_weight)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy of the most probable label."""
        _check_labels(X, y, sample_weight)
        return super().score(X, y, sample_weight)

    def predict_proba(self, X: Any) -> np.ndarray:
        """``(row, class)``, averaged over the posterior."""
        probs = np.array(self.predict_distribution(X).probs)
        bound = self.fit_.bound
        if not isinstance(bound.source, Model):
            return probs
        # A head may fix its own order of the classes, and know some that training did not have.
        probs = probs[:, codes_of(pd.Series(self.classes_.tolist()), bound.target.classes or ())]
        return probs / probs.sum(1, keepdims=True)

    def predict(self, X: Any) -> np.ndarray:
        """The most probable label."""
        codes = self.predict_proba(X).argmax(1)
        return self.classes_[codes]


def _check_labels(X: Any, y: Any, sample_weight: Any) -> None:
    """scikit-learn pairs rows by position whatever their labels, so nothing is refused."""
    require_one_order({"X": X, "y": y, "sample_weight": sample_weight}, refuse=False)


def _method_settings(method: Any) -> Any:
    return NAMED.get(method) if isinstance(method, str) else method


def _with_setting(settings: Any, route: list[str], value: Any, key: str) -> Any:
    if not route:
        return value
    names = [field.name for field in fields(settings)] if is_dataclass(settings) else []
    if route[0] not in names:
        raise InputError(
            f"Invalid parameter {key!r}: {route[0]!r} is not among the settings {names}. Pass a "
            "packaged model or a named method to set its settings."
        )
    inner = _with_setting(getattr(settings, route[0]), route[1:], value, key)
    return replace(settings, **{route[0]: inner})
