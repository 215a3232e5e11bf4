"""Component: what each draw says about y, from a Pyro distribution or from other components."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn, TypeVar

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor
from torch import distributions as td

from pyrouq.core.handlers import elementwise, unwrapped
from pyrouq.core.isolation import cached_property
from pyrouq.data.target import Target
from pyrouq.errors import UnsupportedError
from pyrouq.protocols.moments import CIRCULAR, numerical_moments

T = TypeVar("T")


class Component:
    """The distribution of y under each draw: the pieces that a `Prediction` mixes.

    Results are ``(draw, row)``, with an ``output`` axis after those for several targets. Every
    method is optional: one that is left out raises `UnsupportedError` with `reason`.

    Attributes
    ----------
    reason
        Why some of the methods are missing, and what to use instead.
    caveat
        Set where the aleatoric and epistemic parts are a heuristic, not identified by the data.
    discrete
        True for counts: quantiles are whole numbers and the cdf has steps.
    chosen
        True where the likelihood was chosen for the user, who may then ask what it does not suit.
    quantile_range
        The levels between which quantiles are known.
    own_axes
        For a parameter with axes of its own, after any ``output`` or ``class``: their names, each
        with its labels or None.
    y_sd
        ``(row,)`` or ``(row, output)``: a known measurement error that is part of its variance.
    """

    reason: str = "its head does not define one"
    caveat: str | None = None
    discrete: bool = False
    chosen: bool = False
    quantile_range: tuple[float, float] = (0.0, 1.0)
    own_axes: Mapping[str, Mapping[str, Sequence[Any] | None]] = {}
    y_sd: Tensor | None = None

    def distribution(self) -> Any:
        """The Pyro distribution of y, with batch shape ``(draw, row)``."""
        self._missing("distribution")

    def parameters(self) -> dict[str, Tensor]:
        """What to show of each draw, by name."""
        return {"mean": self.mean()}

    def log_prob(self, y: Tensor) -> Tensor:
        """``(draw, row)``: joint over the outputs."""
        self._missing("density")

    def cdf(self, y: Tensor) -> Tensor:
        """P(Y ≤ y), for each output on its own."""
        self._missing("cdf")

    def quantile(self, q: float) -> Tensor:
        """Where that is quicker than inverting `cdf`."""
        self._missing("quantile function")

    def sample(self) -> Tensor:
        return self.distribution().sample()

    def bounds(self, like: Tensor) -> Tensor:
        """``(2, *like.shape)``, for `like` shaped as y: values that it passes under no draw."""
        fn = attempt(self.distribution)
        support = None if fn is None else elementwise(fn.support)
        support = td.constraints.unit_interval if support is td.constraints.simplex else support
        ends = []
        for name, sign in (("lower_bound", -1), ("upper_bound", 1)):
            end = sign * (torch.zeros_like(like) + getattr(support, name, sign * torch.inf))
            ends.append(sign * end.reshape(-1, *like.shape).amax(0))
        return torch.stack(ends)

    def mean(self) -> Tensor:
        self._missing("mean")

    def aleatoric_var(self) -> Tensor:
        self._missing("variance")

    def epistemic_var(self) -> Tensor:
        """The variance that one draw itself puts down to ignorance, as a GP or evidence does."""
        mean = self.mean()
        return mean.new_zeros(()).expand_as(mean)

    def experimental_var(self) -> Tensor:
        """The part of `aleatoric_var` that is known measurement noise."""
        zero = torch.zeros_like(self.mean())
        if self.y_sd is None:
            return zero
        return zero + self.y_sd.square().reshape(len(self.y_sd), *(-1,) * (zero.ndim - 2))

    def experimental_entropy(self) -> Tensor:
        """The part of `aleatoric_entropy` that exact inputs would remove."""
        return torch.zeros_like(self.aleatoric_entropy())

    def total_var(self) -> Tensor:
        """A component may know this without knowing how it splits."""
        return self.aleatoric_var() + self.epistemic_var()

    def probs(self) -> Tensor:
        """``(draw, row, class)``."""
        self._missing("class probabilities")

    def aleatoric_entropy(self) -> Tensor:
        """The entropy of the class that would remain if this draw's parameters were certain."""
        probs = self.probs()
        return -probs.xlogy(probs).sum(-1)

    def _missing(self, what: str) -> NoReturn:
        raise UnsupportedError(f"This prediction has no {what}: {self.reason}.")


def attempt(compute: Callable[[], T]) -> T | None:
    """The result, or None where the component does not define what it needs."""
    try:
        return compute()
    except UnsupportedError:
        return None


class FromDistribution(Component):
    """Density, cdf and moments from a distribution with batch shape ``(draw, row)``.

    Its whole variance is aleatoric, but for `epistemic_var` where that is given.
    """

    def __init__(self, fn: Any, epistemic_var: Tensor | None = None) -> None:
        self.fn, self.own_var = fn, epistemic_var

    @property
    def discrete(self) -> bool:  # type: ignore[override]
        return bool(self.fn.support.is_discrete)

    @property
    def reason(self) -> str:  # type: ignore[override]
        name = type(unwrapped(self.fn)).__name__
        return f"{name} has no finite one here; try quantile() or sample()"

    def distribution(self) -> Any:
        return self.fn

    def parameters(self) -> dict[str, Tensor]:
        if isinstance(unwrapped(self.fn), td.Bernoulli | td.Categorical):
            return {"probs": self.probs()}
        found = super().parameters()
        with suppress(UnsupportedError):  # Heavy tails have a mean and no variance.
            found["aleatoric_sd"] = self.aleatoric_var().sqrt()
        return found

    def log_prob(self, y: Tensor) -> Tensor:
        if isinstance(unwrapped(self.fn), td.Bernoulli):
            y = y.to(unwrapped(self.fn).logits.dtype)
        # Formulas carry on past their support: Exponential(1).log_prob(-3) is 3.
        return self.fn.log_prob(y).where(self.fn.support.check(y), -torch.inf)

    def cdf(self, y: Tensor) -> Tensor:
        try:
            return marginal_cdf(self.fn, y)
        except NotImplementedError:
            self._missing("cdf")

    def mean(self) -> Tensor:
        return self._moment("mean")

    def aleatoric_var(self) -> Tensor:
        variance = self._moment("variance")
        return variance if self.own_var is None else (variance - self.own_var).clamp_min(0)

    def epistemic_var(self) -> Tensor:
        if self.own_var is None:
            return super().epistemic_var()
        return self.own_var.expand_as(self.mean())

    def probs(self) -> Tensor:
        fn = unwrapped(self.fn)
        if isinstance(fn, td.Bernoulli):
            return torch.stack([-fn.logits, fn.logits], -1).sigmoid()
        return fn.probs if isinstance(fn, td.Categorical) else super().probs()

    @cached_property
    def _numerical(self) -> tuple[Tensor | None, Tensor | None]:
        return numerical_moments(self.fn)

    def _moment(self, name: str) -> Tensor:
        try:
            if isinstance(unwrapped(self.fn), CIRCULAR):
                raise NotImplementedError
            value = getattr(self.fn, name)
        except NotImplementedError:
            if (value := self._numerical[name == "variance"]) is None:
                self._missing(name)
        # A sum is many times quicker than a test of each entry, and is finite only if they all are.
        return value if value.sum().isfinite() or value.isfinite().all() else self._missing(name)


def _standard(fn: Any, y: Tensor) -> Tensor:
    return (y - fn.loc) / fn.scale


# Families for which torch has no cdf: scipy.stats's name, and its arguments.
_SCIPY: dict[type, tuple[str, Callable[[Any, Tensor], tuple[Tensor, ...]]]] = {
    td.StudentT: ("t", lambda fn, y: (_standard(fn, y), fn.df)),
    td.Poisson: ("poisson", lambda fn, y: (y, fn.rate)),
    td.NegativeBinomial: ("nbinom", lambda fn, y: (y, fn.total_count, (-fn.logits).sigmoid())),
    td.Binomial: ("binom", lambda fn, y: (y, fn.total_count, fn.probs)),
    td.Geometric: ("geom", lambda fn, y: (y + 1, fn.probs)),
    td.Beta: ("beta", lambda fn, y: (y, fn.concentration1, fn.concentration0)),
    td.InverseGamma: ("invgamma", lambda fn, y: (y / fn.rate, fn.concentration)),
    td.MultivariateNormal: ("norm", lambda fn, y: ((y - fn.mean) / fn.stddev,)),
    td.Dirichlet: (
        "beta",
        lambda fn, y: (y, fn.concentration, fn.concentration.sum(-1, True) - fn.concentration),
    ),
}


def marginal_cdf(fn: Any, y: Tensor) -> Tensor:
    """P(Y ≤ y) for each output on its own, for y inside or outside the support."""
    fn = unwrapped(fn)
    if isinstance(fn, td.MixtureSameFamily):
        axis, weights = -1 - len(fn.event_shape), fn.mixture_distribution.probs
        parts = marginal_cdf(fn.component_distribution, y.unsqueeze(axis))
        return (weights.reshape(weights.shape + (1,) * len(fn.event_shape)) * parts).sum(axis)
    for family, (name, arguments) in _SCIPY.items():
        if isinstance(fn, family):
            from scipy import stats

            values = getattr(stats, name).cdf(*(t.detach().numpy() for t in arguments(fn, y)))
            return torch.from_numpy(np.asarray(values))
    if isinstance(fn, td.Normal):  # Torch's takes six passes, and rounds its lower tail to 0.
        return torch.special.erfc(((fn.loc - y) / fn.scale).mul_(0.5**0.5)).mul_(0.5)
    lower = getattr(fn.support, "lower_bound", -torch.inf)
    upper = getattr(fn.support, "upper_bound", torch.inf)
    return fn.cdf(y).where(y >= lower, 0.0).where(y < upper, 1.0)


def just_below(y: Tensor) -> Tensor:
    """A float under y, and far enough from 0 that a change of units cannot round it to 0."""
    return y.nextafter(y - 1 - y.abs()).minimum(y - 1e-200)


def cdf_below(component: Component, y: Tensor) -> Tensor:
    """P(Y < y), which is less than the cdf for a count, and at a bound that has a probability."""
    return component.cdf(y.ceil() - 1 if component.discrete else just_below(y))


def censored_log_prob(component: Component, y: Tensor, censored: Tensor | None) -> Tensor:
    """``(draw, row)``: the log density, or for a censored row the log probability of its tail."""
    exact = component.log_prob(y)
    if censored is None or not censored.any():
        return exact
    tail = cdf_below(component, y).where(censored < 0, 1 - component.cdf(y))
    # A cdf within 1e-16 of 1 has no digits left, and must not make a possible row impossible.
    return exact.where(censored == 0, tail.clamp_min(0).log().maximum(exact.clamp_max(-37)))


class Composite(Component, ABC):
    """A component made from others. It writes `forward` once, in place of every method."""

    @abstractmethod
    def forward(self, method: str, *y: Tensor) -> Tensor:
        """Call the method of this name on the inner components, and combine their results."""

    def copy_attributes(self, inner: Component) -> None:
        self.reason, self.caveat, self.discrete = inner.reason, inner.caveat, inner.discrete
        self.quantile_range, self.own_axes = inner.quantile_range, inner.own_axes
        self.chosen = inner.chosen

    def log_prob(self, y: Tensor) -> Tensor:
        return self.forward("log_prob", y)

    def cdf(self, y: Tensor) -> Tensor:
        return self.forward("cdf", y)

    def sample(self) -> Tensor:
        return self.forward("sample")

    def mean(self) -> Tensor:
        return self.forward("mean")

    def aleatoric_var(self) -> Tensor:
        return self.forward("aleatoric_var")

    def epistemic_var(self) -> Tensor:
        return self.forward("epistemic_var")

    def total_var(self) -> Tensor:
        return self.forward("total_var")

    def probs(self) -> Tensor:
        return self.forward("probs")

    def aleatoric_entropy(self) -> Tensor:
        return self.forward("aleatoric_entropy")


class Rescaled(Composite):
    """loc + scale × Y: a component on the model's scale, seen in the target's units."""

    def __init__(self, inner: Component, loc: Tensor, scale: Tensor) -> None:
        self.inner, self.loc, self.scale = inner, loc, scale
        self.copy_attributes(inner)

    def forward(self, method: str, *y: Tensor) -> Tensor:
        value = getattr(self.inner, method)(*((v - self.loc) / self.scale for v in y))
        match method:
            case "mean" | "sample":
                return self.loc + self.scale * value
            case "aleatoric_var" | "epistemic_var" | "total_var":
                return self.scale**2 * value
            case "log_prob":
                return value - self.scale.log().sum()
        return value

    def quantile(self, q: float) -> Tensor:
        return self.loc + self.scale * self.inner.quantile(q)

    def bounds(self, like: Tensor) -> Tensor:
        return self.loc + self.scale * self.inner.bounds(like)

    def distribution(self) -> Any:
        base = self.inner.distribution()
        stretch = dist.transforms.AffineTransform(self.loc, self.scale, len(base.event_shape))
        return dist.TransformedDistribution(base, [stretch])

    def parameters(self) -> dict[str, Tensor]:
        """A name that ends in "mean", "quantile" or "sd" is in the target's units."""
        return {name: self._convert(name, v) for name, v in self.inner.parameters().items()}

    def _convert(self, name: str, value: Tensor) -> Tensor:
        after_output = (1,) * (value.ndim - 2 - self.scale.ndim)
        loc, scale = (t.reshape(t.shape + after_output) for t in (self.loc, self.scale))
        if name.endswith(("mean", "quantile")):
            return loc + scale * value
        return scale * value if name.endswith("sd") else value


def in_units(component: Component, target: Target) -> Component:
    """A component on the model's scale, seen in the target's units."""
    if not any(target.loc) and set(target.scale) == {1.0}:
        return component
    return Rescaled(component, *map(Target.column_tensor, (target.loc, target.scale)))
