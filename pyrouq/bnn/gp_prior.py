"""A prior on a net's weights, fitted so that its functions are like a GP's.

Flam-Shepherd et al. (2017) and Tran et al. (2022) fit such a prior by matching samples. Here the
covariance is matched. With the last layer's inputs Φ at many rows, and the GP's covariance K there:

    last layer ~ Normal(0, Φ⁺ K Φ⁺ᵀ), the GP's projection on the net's features
    other weights ~ Normal(centre, sd), with centres that leave little of K outside that projection
"""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from pyrouq.bnn.layers import LayerHooks
from pyrouq.bnn.network import Network
from pyrouq.bnn.priors import Prior, sample_whole
from pyrouq.bnn.weights import Weight
from pyrouq.core.isolation import isolated
from pyrouq.errors import UnsupportedError, notice, warn
from pyrouq.protocols.layers import Layer

MOST_ERROR = 0.1
"""In a correlation. Beyond it, the net is said not to follow the kernel."""

_ROWS, _STEPS, _DRAWS = 200, 150, 32
_MARGIN = 0.1  # Of a column's range, on either side.
_RIDGE = 1e-4  # For each row. It keeps the last layer's weights from cancelling each other.
_HIDDEN_SHARE = 0.01  # Of the variance, which comes from the spread of the other weights.

Gram = Callable[[Tensor], Tensor]
"""From inputs ``(row, input)`` to the GP's covariance ``(row, row)``, in float64."""


@dataclass(frozen=True, eq=False)
class MatchedPrior(Prior, stored_as="bnn.MatchedPrior"):
    """What `FromGP` becomes for one net and one range of inputs. All its sites are Normal(0, 1).

    Attributes
    ----------
    centres, sds
        Of each parameter but the last layer's.
    roots
        For the last layer's weight and bias, ``(rank, input)`` and ``(rank,)``: a root of their
        joint covariance, the same for each output.
    error
        The largest gap between the net's correlation and the kernel's, at rows apart from those
        that it was matched on.
    """

    centres: dict[str, Tensor]
    sds: dict[str, Tensor]
    roots: dict[str, Tensor]
    error: float

    def is_direct(self, weight: Weight) -> bool:
        return False

    def sample(self, weight: Weight) -> Tensor:
        name, dtype = weight.name, weight.value.dtype
        if name in self.roots:
            root = self.roots[name].to(dtype)
            raw = sample_whole(self._last, dist.Normal(0.0, 1.0), (weight.shape[0], len(root)))
            return pyro.deterministic(name, raw.to(dtype) @ root)
        raw = sample_whole(f"{name}_raw", dist.Normal(0.0, 1.0), weight.shape)
        return pyro.deterministic(name, (self.centres[name] + self.sds[name] * raw).to(dtype))

    def start(self, weight: Weight, value: Tensor) -> dict[str, Tensor]:
        if weight.name in self.roots:
            return {
                self._last: 0.1 * torch.randn(len(value), len(self.roots[weight.name])).to(value)
            }
        return {f"{weight.name}_raw": 0.1 * torch.randn_like(value)}

    @property
    def _last(self) -> str:
        return f"{next(iter(self.roots))}_raw"


def matched_prior(network: Network, x: Tensor, gram: Gram, names: Mapping[str, Weight]) -> Prior:
    """Fit the prior of the weights `names`, over the range of the inputs `x`, and say how well."""
    with isolated(0, torch.float64), pyro.poutine.block(), torch.enable_grad():
        features = _Features(network, x.double(), names)
        rows, others = (_over_the_range(x.double()) for _ in range(2))
        covariance = gram(rows)
        centres = _fitted_centres(features, rows, covariance)
        with torch.no_grad():
            root = _last_root(features(centres, rows), covariance)
            sds = _hidden_sds(features, centres, root, rows)
            error = _error(features, centres, sds, root, others, gram(others))
    said = f"FromGP: the net's prior correlations are within {error:.3f} of the kernel's."
    notice(said)
    if error > MOST_ERROR:
        warn(
            f"{said} This net cannot follow that kernel. Give it more hidden units or fewer "
            "columns, take a smoother kernel or a longer lengthscale, or use uq.GP."
        )
    last, width = features.last, features.last.shape[1]
    roots = {last.weight: root[:, :width], last.bias: root[:, -1]}
    kept = {name: part.contiguous() for name, part in roots.items() if name is not None}
    return MatchedPrior(centres, sds, kept, error)


class _Features:
    """The last layer's inputs, and 1 for its bias, as a function of the other weights."""

    def __init__(self, network: Network, x: Tensor, names: Mapping[str, Weight]) -> None:
        self.network = Network(copy.deepcopy(network.module).double())
        self.hooks = LayerHooks(self.network, x[:2], names)
        layers = self.hooks.layers
        if not layers or layers[-1].weight is None or layers[-1].shared:
            raise _no_last_layer()
        self.first, self.last = layers[0], layers[-1]
        self.hidden = {
            n: w for n, w in names.items() if n not in (self.last.weight, self.last.bias)
        }
        self({}, x[:2], check=True)

    def __call__(self, weights: Mapping[str, Tensor], x: Tensor, check: bool = False) -> Tensor:
        seen = []

        def watch(layer: Layer, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            output = layer.apply(input, weight, bias)
            if layer is self.last:
                seen.extend([input, output])
            return output

        with self.hooks.intercepting(watch, None):
            outputs = self.network(weights, x)
        if check and not (seen[0].ndim == 2 and torch.equal(outputs, seen[1])):
            raise _no_last_layer()
        return nn.functional.pad(seen[0], (0, int(self.last.bias is not None)), value=1.0)


def _no_last_layer() -> UnsupportedError:
    return UnsupportedError(
        "FromGP needs a net that ends in one nn.Linear, whose weights get a posterior. Move any "
        "last activation out of the net, and leave out stochastic= and frozen=."
    )


def _over_the_range(x: Tensor) -> Tensor:
    """Training rows, of which half have each numeric column spread evenly over its range."""
    rows = x[torch.randint(len(x), (_ROWS,))]
    low, high = x.amin(0), x.amax(0)
    numeric = ((x > low) & (x < high)).any(0) | (len(x) < 3)
    levels = (torch.rand(_ROWS // 2, x.shape[1]).argsort(0) + 0.5) / (_ROWS // 2)
    even = low + (high - low) * ((1 + 2 * _MARGIN) * levels - _MARGIN)
    return torch.cat([even.where(numeric, rows[: _ROWS // 2]), rows[_ROWS // 2 :]])


def _projection(features: Tensor) -> Tensor:
    """``(feature, row)``: the ridge regression of any function's values on the features."""
    ridge = _RIDGE * len(features) * torch.eye(features.shape[1])
    return torch.linalg.solve(features.T @ features + ridge, features.T)


def _fitted_centres(features: _Features, x: Tensor, covariance: Tensor) -> dict[str, Tensor]:
    """Minimise the share of the GP's variance that the features cannot reach."""

    def unreached(weights: Mapping[str, Tensor]) -> Tensor:
        phi = features(weights, x)
        reached = (phi * (covariance @ _projection(phi).T)).sum()
        return (1 - reached / covariance.trace()).clamp_min(1e-9).log()

    if not features.hidden:
        return {}
    starts = [_spread_out(features, x, steepness) for steepness in (0.5, 1, 2, 4, 8, 16)]
    centres = {n: v.requires_grad_() for n, v in min(starts, key=unreached).items()}
    optimizer = torch.optim.Adam(centres.values(), 0.05)
    for _ in range(_STEPS):
        optimizer.zero_grad()
        unreached(centres).backward()
        optimizer.step()
    return {name: value.detach() for name, value in centres.items()}


def _spread_out(features: _Features, x: Tensor, steepness: float) -> dict[str, Tensor]:
    """Weights for which each unit of the first layer turns at a row of its own."""
    weights = {
        name: weight.value.double().clone()
        if weight.role == "gain"
        else torch.randn(weight.shape) / weight.fan_in**0.5
        for name, weight in features.hidden.items()
    }
    first = features.first
    if first.weight in weights and first.bias in weights and first.shape[1:] == x.shape[1:]:
        directions = nn.functional.normalize(weights[first.weight], dim=1)
        weights[first.weight] = steepness * directions / x.std(0).clamp_min(1e-3 * x.std())
        turns = x[torch.arange(len(directions)) % len(x)]
        weights[first.bias] = -(weights[first.weight] * turns).sum(1)
    return weights


def _last_root(features: Tensor, covariance: Tensor) -> Tensor:
    """``(rank, feature)``, with the directions that move the function most first."""
    values, vectors = torch.linalg.eigh(covariance)
    rank = min(features.shape[1], len(values))
    root = (vectors * values.clamp_min(0).sqrt()).flip(1)
    weights = _projection(features) @ root
    return torch.linalg.svd(features @ weights, full_matrices=False).Vh[:rank] @ weights.T


def _moved(
    features: _Features, centres: Mapping[str, Tensor], sds: Mapping[str, Tensor], x: Tensor
) -> Tensor:
    """``(draw, row, feature)`` under the prior of the hidden weights, in opposite pairs."""
    noises = [{n: torch.randn_like(v) for n, v in centres.items()} for _ in range(_DRAWS // 2)]
    return torch.stack(
        [
            features({n: v + sign * sds[n] * noise[n] for n, v in centres.items()}, x)
            for noise in noises
            for sign in (1, -1)
        ]
    )


def _hidden_sds(
    features: _Features, centres: Mapping[str, Tensor], root: Tensor, x: Tensor
) -> dict[str, Tensor]:
    """In proportion to each parameter's size, and as wide as the match allows."""
    small = {n: 1e-4 * v.square().mean().sqrt().clamp_min(1e-3) for n, v in centres.items()}
    centre = features(centres, x)
    change = (_moved(features, centres, small, x) - centre) @ root.T
    share = change.square().mean() / (centre @ root.T).square().mean()
    factor = (_HIDDEN_SHARE / share).sqrt().clamp_max(1e4)
    return {name: factor * sd for name, sd in small.items()}


def _error(
    features: _Features,
    centres: Mapping[str, Tensor],
    sds: Mapping[str, Tensor],
    root: Tensor,
    x: Tensor,
    covariance: Tensor,
) -> float:
    """In the correlations, with the net's variance counted against the kernel's too."""
    functions = _moved(features, centres, sds, x) @ root.T
    own = (functions @ functions.mT).mean(0)
    sd, its = (c.diagonal().clamp_min(1e-12).sqrt() for c in (covariance, own))
    wanted = covariance / sd / sd[:, None]
    gaps = torch.stack([own / its / its[:, None] - wanted, own / sd / sd[:, None] - wanted])
    return float(gaps.abs().max())
