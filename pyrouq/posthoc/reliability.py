"""How far to rely on a single row's prediction: confidence, percentiles and the Trust Score."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import numpy as np
import torch
import xarray as xr
from scipy import special
from torch import Tensor, nn

from pyrouq.bnn.model import BoundBNN
from pyrouq.core.isolation import isolated, validation
from pyrouq.core.settings import check_choice, check_count, check_probability
from pyrouq.data.encoder import Encoder
from pyrouq.data.frames import numeric_array
from pyrouq.data.rows import training_rows
from pyrouq.data.target import Target
from pyrouq.data.tensors import plain_tensors
from pyrouq.errors import InputError
from pyrouq.fitting import Fit
from pyrouq.posthoc.learned import Learned
from pyrouq.prediction import Prediction
from pyrouq.prediction.prediction import check_prediction

Part = Literal["total", "aleatoric", "epistemic"]


def internal_score(pred: Prediction) -> xr.DataArray:
    """The probability of the predicted class (Hendrycks and Gimpel 2017).

    It is free, and often overconfident: see `uq.checks.reliability` before taking it at its word.

    Examples
    --------
    >>> internal_score(Prediction.from_probs([[0.2, 0.8], [0.6, 0.4]])).values
    array([0.8, 0.6])
    """
    return check_prediction(pred).probs.max("class").rename("internal_score")


def uncertainty(pred: Prediction, part: str) -> xr.DataArray:
    """One part of each row's variance, or for classes of its entropy."""
    check_prediction(pred)
    if check_choice(part, "part", get_args(Part)) == "total":
        return pred.entropy() if pred.classes else pred.sd**2
    return pred.decompose()[f"{part}_{'entropy' if pred.classes else 'var'}"]


def percentile(
    reference: Prediction,
    part: Part = "epistemic",
    family: Literal["empirical", "lognormal", "normal"] = "empirical",
) -> "Percentile":
    """Learn to state a row's uncertainty as a percentile of the training rows'.

    A high one marks a row that the model is unusually unsure of, even where the uncertainty's own
    scale means little, as with dropout (Del Corso et al. 2025, Remark 20).

    Parameters
    ----------
    reference
        The prediction for the training rows.
    family
        Rank among those rows, or a distribution fitted to them, which goes on past their maximum.

    Returns
    -------
    A callable from a `Prediction` to values from 0 to 100, with ``save(path)``.

    Examples
    --------
    >>> rank = percentile(Prediction.from_gaussians([0.0] * 4, [1, 2, 3, 4]), "total")
    >>> rank(Prediction.from_gaussians([0.0], 3.5)).values
    array([75.])
    """
    check_choice(family, "family", ("empirical", "lognormal", "normal"))
    values = np.sort(uncertainty(reference, part).to_numpy().reshape(len(reference), -1), 0)
    if np.isclose(values[0], values[-1], rtol=1e-9, atol=0).any():
        raise InputError(
            f"Every reference row has the same {part} uncertainty, so there is nothing to rank "
            "against. Choose another part, or a method with more than one draw."
        )
    return Percentile(reference.target, part, family, values)


@dataclass(frozen=True, eq=False)
class Percentile(Learned, stored_as="posthoc.Percentile"):
    part: str
    family: str
    reference: np.ndarray = field(repr=False)

    def __call__(self, pred: Prediction) -> xr.DataArray:
        found = uncertainty(self._check(pred), self.part)
        pairs = zip(found.to_numpy().reshape(len(pred), -1).T, self.reference.T, strict=True)
        shares = np.stack([self._cdf(values, known) for values, known in pairs], 1)
        return found.copy(data=100 * shares.reshape(found.shape)).rename("percentile")

    def _cdf(self, values: np.ndarray, known: np.ndarray) -> np.ndarray:
        if self.family == "empirical":
            ranks = known.searchsorted(values, "left") + known.searchsorted(values, "right")
            return ranks / (2 * len(known))
        if self.family == "lognormal":
            least = known[known > 0][0] / 2
            values, known = np.log(values.clip(least)), np.log(known.clip(least))
        return special.ndtr((values - known.mean()) / known.std())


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
        points = _matrix(self.features(pred.rows.aligned(x, "x")))
        distances = np.stack([s.kneighbors(points)[0][:, -1] for s in self.searches.values()], 1)
        predicted = np.array([[label == known for known in self.searches] for label in labels])
        own = np.where(predicted, distances, np.inf).min(1)
        other = np.where(predicted, np.inf, distances).min(1)
        with np.errstate(divide="ignore", invalid="ignore"):
            return pred.rows.labelled(np.where(own == other, 1.0, other / own), "trust_score")


def _matrix(features: Any) -> np.ndarray:
    array = numeric_array(features, "features")
    return array.reshape(len(array), -1).astype(np.float64)


def layer_features(source: Any, layer: str | None = None) -> Callable[[Any], np.ndarray]:
    """A function from inputs to what one layer of a net makes of them.

    Parameters
    ----------
    source
        A torch module, or the fit of a `BNN`. A fit uses one set of weights: an approximation's
        mean, or else its last draw, since hidden units mean different things in different chains.
    layer
        The name of a submodule, whose output is taken. By default, the last linear layer's input.

    Examples
    --------
    >>> net = nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 3))
    >>> layer_features(net)(np.zeros((4, 2))).shape
    (4, 5)
    """
    net, run = _of_module(source) if isinstance(source, nn.Module) else _of_fit(source)
    modules = {name: module for name, module in net.named_modules() if name or layer is None}
    if layer is None:
        watched = [module for module in modules.values() if isinstance(module, nn.Linear)]
    else:
        watched = [modules[check_choice(layer, "layer", modules)]]

    def features(x: Any) -> np.ndarray:
        seen: list[Tensor] = []

        def keep(module: nn.Module, inputs: Any, output: Any) -> None:
            value = inputs if layer is None else output
            seen[:] = [(value[0] if isinstance(value, tuple) else value).clone()]

        hooks = [module.register_forward_hook(keep) for module in watched]
        try:
            with torch.no_grad():
                run(x)
        finally:
            for hook in hooks:
                hook.remove()
        if not seen:
            raise InputError(f"layer={layer!r} did not run: name one of {list(modules)} that does.")
        return seen[0].reshape(len(seen[0]), -1).double().numpy()

    return features


def _of_module(source: nn.Module) -> tuple[nn.Module, Callable[[Any], Any]]:
    net = copy.deepcopy(source).cpu().eval()
    dtype = next((p.dtype for p in net.parameters()), torch.float32)
    return net, lambda x: net(plain_tensors(x, dtype, "x"))


def _of_fit(fit: Any) -> tuple[nn.Module, Callable[[Any], Any]]:
    if not (isinstance(fit, Fit) and isinstance(bound := fit.bound, BoundBNN)):
        raise InputError("source must be a torch module, or the fit of a uq.BNN.")
    average = fit.draws.kind == "approximation"
    draw = dict(fit.draws.points)
    for name, value in fit.draws.samples.items():
        if not name.startswith("_"):
            draw[name] = value.mean((0, 1)) if average else value[0, -1]

    def run(x: Any) -> Tensor:
        with isolated(0, bound.dtype), validation(False):
            return bound.outputs(draw, bound.encode(x))

    return bound.network.module, run
