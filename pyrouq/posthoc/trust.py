"""The Trust Score: does a row lie nearer to its predicted class than to any other?"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
import xarray as xr

from pyrouq.data.frames import numeric_array
from pyrouq.data.inputs import Encoder
from pyrouq.data.rows import training_rows
from pyrouq.data.target import Target
from pyrouq.errors import InputError
from pyrouq.prediction import Prediction
from pyrouq.prediction.arguments import check_choice, check_count, check_probability
from pyrouq.prediction.prediction import check_prediction


def trust_score(
    x: Any,
    y: Any,
    *,
    features: Callable[[Any], Any] | None = None,
    method: Literal["neighbors", "centroids"] = "neighbors",
    k: int = 2,
    drop: float = 0.0,
    density_k: int = 10,
) -> "TrustScore":
    """Learn the Trust Score of Jiang et al. (2018) from training rows.

    It is the distance to the nearest other class over the distance to the predicted class. Under
    1, the training rows disagree with the classifier. It has no upper bound.

    Parameters
    ----------
    features
        Maps inputs to the space that distances are taken in, such as `layer_features`. By
        default that is the standardised inputs.
    method, k
        The distance to a class is that to its `k`-th nearest row, or to its centroid.
    drop, density_k
        First drop this share of each class: the rows farthest from their `density_k`-th neighbour.

    Returns
    -------
    A callable ``(pred, x)`` that gives one score for each row.

    Examples
    --------
    >>> trust = trust_score([[0.0], [4.0]], ["a", "b"], k=1)
    >>> trust(Prediction.from_probs([[0.9, 0.1]], ["a", "b"]), [[1.0]]).values
    array([3.])
    """
    from sklearn.neighbors import NearestNeighbors

    check_choice(method, "method", ("neighbors", "centroids"))
    k, density_k = check_count(k, "k"), check_count(density_k, "density_k")
    drop = check_probability(drop, "drop") if drop else 0.0
    x, y, _ = training_rows(x, y)
    if features is None:
        encoder = Encoder.learn(x)
        features = lambda rows: encoder(rows, torch.float64)  # noqa: E731
    target, points = Target.of_classes(y), _matrix(features(x))
    codes, searches = target.read(y).numpy(), {}
    for code, label in enumerate(target.classes or ()):
        own = points[codes == code]
        if drop and len(own) > 1:
            near = NearestNeighbors(n_neighbors=min(density_k, len(own) - 1)).fit(own)
            radius = near.kneighbors()[0][:, -1]
            own = own[radius <= np.quantile(radius, 1 - drop)]
        if method == "centroids":
            own = own.mean(0, keepdims=True)
        searches[label] = NearestNeighbors(n_neighbors=min(k, len(own))).fit(own)
    return TrustScore(features, searches)


@dataclass(frozen=True, eq=False)
class TrustScore:
    features: Callable[[Any], Any] = field(repr=False)
    searches: dict[Any, Any] = field(repr=False)

    def __call__(self, pred: Prediction, x: Any) -> xr.DataArray:
        labels = check_prediction(pred).label.to_numpy().tolist()
        if not set(pred.classes or ()) & set(self.searches):
            raise InputError(
                f"pred has the classes {list(pred.classes or ())}, and the training rows had "
                f"{list(self.searches)}. Give both the same labels."
            )
        points = _matrix(self.features(pred.chunks.aligned(x, "x")))
        distances = np.stack([s.kneighbors(points)[0][:, -1] for s in self.searches.values()], 1)
        predicted = np.array([[label == known for known in self.searches] for label in labels])
        own = np.where(predicted, distances, np.inf).min(1)
        other = np.where(predicted, np.inf, distances).min(1)
        with np.errstate(divide="ignore", invalid="ignore"):
            return pred.chunks.labelled(np.where(own == other, 1.0, other / own), "trust_score")


def _matrix(features: Any) -> np.ndarray:
    array = numeric_array(features, "features")
    return array.reshape(len(array), -1).astype(np.float64)
