"""Priors on the weights of a net."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from pyrouq.beliefs import Belief
from pyrouq.bnn.weights import Weight, matching
from pyrouq.core.settings import require_one_of, require_positive
from pyrouq.core.storable import Storable
from pyrouq.errors import InputError

__all__ = [
    "ARD",
    "Belief",
    "FromGP",
    "Hierarchical",
    "Horseshoe",
    "Laplace",
    "Normal",
    "Pretrained",
    "Prior",
    "ScaleMixture",
    "StudentT",
]

_GAIN_SD = 0.5


class Prior(ABC, Storable):
    """The base of all priors on a net: a small Pyro program for each of its parameters.

    Subclass it, and write `sample`. If that builds the parameter from other sites, as a non-centred
    prior does, write `start` and `is_direct` too. A fit with a prior of your own is loaded with
    ``uq.load(path, model=...)``.

    Each method gets the parameter as a `weight`, which has a ``name``, a ``shape``, its ``value``
    in the net, its ``fan_in`` (the inputs that a unit sums), and a ``role``: "weight", "bias",
    "embedding", or "gain" for the multiplier of a normalisation layer.

    Examples
    --------
    >>> import pyrouq as uq
    >>> class Cauchy(uq.priors.Prior):
    ...     def sample(self, weight):
    ...         prior = dist.Cauchy(0.0, 1 / weight.fan_in).expand(weight.shape)
    ...         return pyro.sample(weight.name, prior.to_event())
    >>> list(uq.BNN(prior=Cauchy(), hidden=[]).bind([0.1, 0.5], [0.3, 0.8]).sites)
    ['0.weight', '0.bias']
    """

    @abstractmethod
    def sample(self, weight: Weight) -> Tensor:
        """Sample the sites of one parameter, and return its value, of shape ``weight.shape``.

        Each site must be one event. A site that several parameters sample under one name keeps its
        first value, so they can share a hyperprior.
        """

    def start(self, weight: Weight, value: Tensor) -> dict[str, Tensor]:
        """Where inference starts: values of the sites at which the parameter equals `value`."""
        return {weight.name: value}

    def is_direct(self, weight: Weight) -> bool:
        """Whether the parameter is itself the latent site ``weight.name``."""
        return True


@dataclass(frozen=True)
class FanIn(Prior, stored_as="bnn.FanIn"):
    """A prior on weights whose width is `scale` / √fan-in, so that a unit's variance stays put.

    Biases are Normal(0, `bias_sd`), embeddings have width 1, and the gains of normalisation
    layers are Normal around their values in the net.
    """

    scale: float = 2**0.5
    bias_sd: float = 1.0

    def __post_init__(self) -> None:
        require_positive(self, "scale", "bias_sd")

    def width(self, weight: Weight) -> float:
        return 1.0 if weight.role == "embedding" else self.scale / weight.fan_in**0.5

    def family(self, width: float) -> Any:
        """The distribution of one weight."""
        return dist.Normal(0.0, width)

    def distribution(self, weight: Weight) -> Any:
        if weight.role == "bias":
            return dist.Normal(0.0, self.bias_sd)
        if weight.role == "gain":
            return dist.Normal(weight.value, _GAIN_SD)
        return self.family(self.width(weight))

    def sample(self, weight: Weight) -> Tensor:
        return sample_whole(weight.name, self.distribution(weight), weight.shape)


# Priors with a fixed scale.


@dataclass(frozen=True)
class Normal(FanIn, stored_as="bnn.Normal"):
    """w ~ Normal(0, scale / √fan-in): the default for a net of your own (Neal 1996).

    Parameters
    ----------
    scale
        The sd of a unit's summed input, where its inputs have sd 1.
    bias_sd
        Biases are Normal(0, bias_sd).

    Examples
    --------
    >>> import pyrouq as uq
    >>> model = uq.BNN(prior=uq.priors.Normal(scale=2.0))
    """


@dataclass(frozen=True)
class Laplace(FanIn, stored_as="bnn.Laplace"):
    """w ~ Laplace with sd `scale` / √fan-in, whose mode is the lasso (Williams 1995).

    Examples
    --------
    >>> Laplace(scale=1.0)
    Laplace(scale=1.0, bias_sd=1.0)
    """

    def family(self, width: float) -> Any:
        return dist.Laplace(0.0, width / math.sqrt(2))


@dataclass(frozen=True)
class StudentT(FanIn, stored_as="bnn.StudentT"):
    """w ~ StudentT(df, 0, scale / √fan-in): heavy tails, as trained weights have.

    See Fortuin et al. (2022), "Bayesian neural network priors revisited".

    Examples
    --------
    >>> StudentT(df=3.0).df
    3.0
    """

    _: KW_ONLY
    df: float = 4.0

    def __post_init__(self) -> None:
        require_positive(self, "scale", "bias_sd", "df")

    def family(self, width: float) -> Any:
        return dist.StudentT(self.df, 0.0, width)


@dataclass(frozen=True)
class ScaleMixture(FanIn, stored_as="bnn.ScaleMixture"):
    """w ~ π Normal(0, s) + (1 − π) Normal(0, ratio × s), with s = scale / √fan-in.

    From Blundell et al. (2015), "Weight uncertainty in neural networks".

    Parameters
    ----------
    share
        π, the share of weights that come from the wide part.
    ratio
        The sd of the narrow part over that of the wide one.

    Examples
    --------
    >>> ScaleMixture(share=0.25, ratio=0.05).share
    0.25
    """

    _: KW_ONLY
    share: float = 0.5
    ratio: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "share", "ratio", below=1)

    def family(self, width: float) -> Any:
        return _TwoNormals(self.share, width, self.ratio * width)


class _TwoNormals(dist.TorchDistribution):
    """As `MixtureSameFamily` of two zero-mean Normals, in a few elementwise operations."""

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = dist.constraints.real

    def __init__(self, share: float, wide: float, narrow: float, batch_shape: Any = ()) -> None:
        self.share, self.wide, self.narrow = share, wide, narrow
        super().__init__(torch.Size(batch_shape), validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "_TwoNormals":
        return _TwoNormals(self.share, self.wide, self.narrow, batch_shape)

    @property
    def mean(self) -> Tensor:
        return torch.zeros(self.batch_shape)

    @property
    def variance(self) -> Tensor:
        return self.mean + self.share * self.wide**2 + (1 - self.share) * self.narrow**2

    def sample(self, sample_shape: Any = ()) -> Tensor:
        shape = (*sample_shape, *self.batch_shape)
        return torch.randn(shape) * torch.where(
            torch.rand(shape) < self.share, self.wide, self.narrow
        )

    def log_prob(self, value: Tensor) -> Tensor:
        wide, narrow = (
            math.log(share / sd / math.sqrt(2 * math.pi)) - 0.5 * (value / sd) ** 2
            for share, sd in ((self.share, self.wide), (1 - self.share, self.narrow))
        )
        return torch.logaddexp(wide, narrow)


@dataclass(frozen=True)
class Pretrained(Prior, stored_as="bnn.Pretrained"):
    """w ~ Normal(w₀, sd), centred on the values w₀ that the net has now.

    Use it to adapt a net to *new* data: on the data that gave w₀, it counts them twice. See
    Krishnan et al. (2020), "Specifying weight priors in Bayesian deep neural networks with
    empirical Bayes".

    Parameters
    ----------
    sd
        How far the weights may move.
    relative
        If True, `sd` is a fraction of each parameter tensor's root mean square.

    Examples
    --------
    >>> Pretrained(sd=0.05, relative=False)
    Pretrained(sd=0.05, relative=False)
    """

    sd: float = 0.2
    relative: bool = True

    def __post_init__(self) -> None:
        require_positive(self, "sd")
        require_one_of(self, "relative", (True, False))

    def sample(self, weight: Weight) -> Tensor:
        sd = self.sd * weight.size if self.relative else self.sd
        return sample_whole(weight.name, dist.Normal(weight.value, sd), weight.shape)

    def start(self, weight: Weight, value: Tensor) -> dict[str, Tensor]:
        return {weight.name: weight.value.clone()}


# Priors whose scales are inferred.


@dataclass(frozen=True)
class _NonCentred(FanIn):
    """A weight is ``scale × raw``, with raw ~ Normal(0, 1). Biases and gains are as in `FanIn`.

    The centred form has a funnel that samplers cannot enter, and no mode. For a parameter
    ``0.weight``, the posterior holds ``0.weight`` itself, ``0.weight_scale`` and the latent
    ``0.weight_raw``.
    """

    @abstractmethod
    def hyperpriors(self, weight: Weight) -> dict[str, tuple[Any, tuple[int, ...]]]:
        """The distribution and shape of each positive site, by the suffix of its name."""

    def combine(self, weight: Weight, **values: Tensor) -> Tensor:
        """The weights' sd, as a multiple of the fan-in width, from the sites of `hyperpriors`."""
        return values["scale"]

    def is_direct(self, weight: Weight) -> bool:
        return weight.role in ("bias", "gain")

    def sample(self, weight: Weight) -> Tensor:
        if self.is_direct(weight):
            return super().sample(weight)
        sites = self.hyperpriors(weight).items()
        values = {key: sample_whole(f"{weight.name}_{key}", *site) for key, site in sites}
        scale = self.combine(weight, **values)
        if "scale" not in values:
            pyro.deterministic(f"{weight.name}_scale", scale)
        raw = sample_whole(f"{weight.name}_raw", dist.Normal(0.0, 1.0), weight.shape)
        return pyro.deterministic(weight.name, self._sd(weight, scale) * raw)

    def start(self, weight: Weight, value: Tensor) -> dict[str, Tensor]:
        if self.is_direct(weight):
            return super().start(weight, value)
        ones = {key: value.new_ones(shape) for key, (_, shape) in self.hyperpriors(weight).items()}
        values = {**ones, "raw": value / self._sd(weight, self.combine(weight, **ones))}
        return {f"{weight.name}_{key}": v for key, v in values.items()}

    def _sd(self, weight: Weight, scale: Tensor) -> Tensor:
        if scale.ndim == 1:  # One for each input, which is a weight's second axis.
            scale = scale.reshape(-1, *(1,) * (len(weight.shape) - 2))
        return self.width(weight) * scale


@dataclass(frozen=True)
class Hierarchical(_NonCentred, stored_as="bnn.Hierarchical"):
    """Each layer has its own inferred scale: s ~ HalfNormal(1), w ~ Normal(0, s × width).

    The width is `scale` / √fan-in (Neal 1996).

    Examples
    --------
    >>> import pyrouq as uq
    >>> list(uq.BNN(prior=Hierarchical(), hidden=[]).bind([0.1, 0.5], [0.3, 0.8]).sites)
    ['0.weight_scale', '0.weight_raw', '0.bias']
    """

    def hyperpriors(self, weight: Weight) -> dict[str, tuple[Any, tuple[int, ...]]]:
        return {"scale": (dist.HalfNormal(1.0), ())}


@dataclass(frozen=True)
class ARD(_NonCentred, stored_as="bnn.ARD"):
    """Automatic relevance determination: a scale for each input of each layer (Neal 1996).

    sⱼ ~ Exponential(1), and the weights that leave input j are Normal(0, sⱼ × scale / √fan-in).
    The first layer's ``0.weight_scale`` is near 0 for inputs that do not matter.

    Examples
    --------
    >>> import pyrouq as uq
    >>> bound = uq.BNN(prior=ARD()).bind([[0.1, 2.0], [0.5, 1.0]], [0.3, 0.8])
    >>> bound.sites["0.weight_scale"].shape
    (2,)
    """

    def hyperpriors(self, weight: Weight) -> dict[str, tuple[Any, tuple[int, ...]]]:
        return {"scale": (dist.Exponential(1.0), weight.shape[1:2])}


@dataclass(frozen=True)
class Horseshoe(_NonCentred, stored_as="bnn.Horseshoe"):
    """The regularised horseshoe of Piironen and Vehtari (2017): most inputs off, a few left free.

    With τ ~ HalfCauchy(τ₀), λ ~ HalfCauchy(1) and c² ~ InverseGamma(2, 2), a weight's sd is
    τλ / √(1 + τ²λ²/c²), times `scale` / √(share × fan-in). Each layer has its own τ and c.

    Parameters
    ----------
    share
        A guess at the share of inputs that matter: τ₀ = share / (1 − share).
    per
        "input" gives all the weights that leave an input one λ, which selects inputs and units.
        "weight" gives each weight its own.

    Examples
    --------
    >>> Horseshoe(share=0.1).per
    'input'
    """

    _: KW_ONLY
    share: float = 0.2
    per: str = "input"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "share", below=1)
        require_one_of(self, "per", ("input", "weight"))

    def width(self, weight: Weight) -> float:
        return super().width(weight) / max(self.share, 1 / weight.fan_in) ** 0.5

    def hyperpriors(self, weight: Weight) -> dict[str, tuple[Any, tuple[int, ...]]]:
        local = weight.shape[1:2] if self.per == "input" else weight.shape
        return {
            "tau": (dist.HalfCauchy(1.0), ()),
            "local": (dist.HalfCauchy(1.0), local),
            "slab_precision": (dist.Gamma(2.0, 2.0), ()),
        }

    def combine(self, weight: Weight, **values: Tensor) -> Tensor:
        free = self.share / (1 - self.share) * values["tau"] * values["local"]
        return free * torch.rsqrt(1 + free**2 * values["slab_precision"])


# A prior that is stated on the function.


@dataclass(frozen=True, eq=False)
class FromGP(Storable, stored_as="bnn.FromGP"):
    """A prior on the weights, fitted so that the net's functions are like draws of a GP.

    The match holds over the range of the inputs, for each of the net's outputs. The fit says how
    close it came, and warns where the net cannot follow the kernel. The net must end in a linear
    layer. See Flam-Shepherd et al. (2017) and Tran et al. (2022).

    Parameters
    ----------
    kernel
        One of `uq.kernels`, with lengthscales in the units of x, and its variance on the scale of
        the standardised target. A hyperparameter that is not fixed is held at its prior's median.
    x
        For `uq.random_module` alone: inputs of the net that span their range.

    Examples
    --------
    >>> import pyrouq as uq
    >>> ten_days = uq.kernels.SquaredExponential(lengthscale=10.0, variance=1.0)
    >>> model = uq.BNN(prior=uq.priors.FromGP(ten_days))
    """

    kernel: Any
    x: Any = None

    def __post_init__(self) -> None:
        if isinstance(self.kernel, type) or not hasattr(self.kernel, "gram"):
            raise InputError(
                f"FromGP({self.kernel!r}): give one of uq.kernels, such as "
                "uq.kernels.SquaredExponential(lengthscale=10.0)."
            )


# Priors as users give them: a distribution, a function, or a dict from name pattern to prior.


class Given(Prior, stored_as="bnn.Given"):
    """A distribution, or a function from a parameter's name and shape to one."""

    def __init__(self, prior: Any) -> None:
        self.prior = prior

    def distribution(self, weight: Weight) -> Any:
        if isinstance(self.prior, dist.Distribution):
            return self.prior
        fn = self.prior(weight.name, torch.Size(weight.shape))
        if not isinstance(fn, dist.Distribution):
            raise InputError(
                f"The prior function returned {fn!r} for {weight.name!r}. It must return one of "
                "pyro.distributions, such as Normal(0.0, 1.0)."
            )
        return fn

    def sample(self, weight: Weight) -> Tensor:
        fn = self.distribution(weight)
        return sample_whole(weight.name, fn, weight.shape).to(weight.value.dtype)


def check_prior(prior: Any, nested: bool = False) -> None:
    """Refuse what is none of the forms that a prior may take."""
    if isinstance(prior, Mapping) and not nested:
        for part in prior.values():
            check_prior(part, nested=True)
    elif isinstance(prior, FromGP):
        if nested:
            raise InputError("FromGP is a prior on all the weights together: give it alone.")
    elif isinstance(prior, type):
        raise InputError(f"prior is the class {prior.__name__}: write {prior.__name__}(...).")
    elif not (callable(prior) or isinstance(prior, Prior) or (prior is None and not nested)):
        raise InputError(
            f"prior={prior!r}: give a distribution from pyro.distributions (not torch's), one of "
            "uq.priors, a function (name, shape) -> distribution, or a dict from name pattern to "
            "one of those."
        )


def assign(prior: Any, weights: Mapping[str, Weight]) -> dict[str, Prior]:
    """The prior of each weight that has one. In a dict, the first pattern that matches decides."""
    patterns = prior if isinstance(prior, Mapping) else {} if prior is None else {"*": prior}
    chosen: dict[str, Prior] = {}
    for pattern, part in patterns.items():
        for name in matching(weights, [pattern], "prior"):
            chosen.setdefault(name, part if isinstance(part, Prior) else Given(part))
    return chosen


def sample_whole(name: str, fn: Any, shape: tuple[int, ...]) -> Tensor:
    """One site of this shape, all of it one event."""
    try:
        whole = fn.expand(shape[: len(shape) - fn.event_dim]).to_event()
    except (RuntimeError, ValueError):
        whole = None
    if whole is None or tuple(whole.event_shape) != shape:
        raise InputError(
            f"The prior for {name!r} has shape {tuple(fn.shape())}, which does not broadcast to "
            f"that parameter's {shape}. Give a scalar distribution, or one for each parameter."
        )
    return pyro.sample(name, whole)
