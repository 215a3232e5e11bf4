"""What every variational family is: one random vector, as a Pyro guide for a model's sites."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor
from torch.distributions import biject_to, constraints

from pyrouq.compiler import Layout
from pyrouq.core import handlers
from pyrouq.core.storable import Storable
from pyrouq.errors import InputError, UnsupportedError
from pyrouq.protocols.sites import central_value

NORMAL = "independent_normal"
"""The key in a site's ``infer`` for its mean and sd, where its entries are independent normals."""


class Sample(NamedTuple):
    """A vector z and log q(z). `normal` has the means and sds, if q is a mean-field Gaussian."""

    z: Tensor
    log_q: Tensor
    normal: tuple[Tensor, Tensor] | None = None


class _AllSitesSeen(Exception):
    pass


class JointGuide:
    """A Pyro guide that takes the model's arguments, and splits ``sample(...)`` among its sites."""

    def __init__(self, model: Callable[..., Any], sample: Callable[..., Sample]) -> None:
        self.model, self.sample = model, sample
        self._layout: Layout | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        def program() -> None:
            self.model(*args, **kwargs)

        if self._layout is None:
            with torch.random.fork_rng(devices=[]):
                self._layout = Layout.of(_central_values(program, 0.0))
        z, log_q, normal = self.sample(*args, **kwargs)
        z = pyro.sample("_latent", dist.Delta(z, log_q, 1), infer={"is_auxiliary": True})
        moments = [self._layout.split(part) for part in normal or ()]
        plates: dict[str, Any] = {}
        values = {}
        for site, value, log_jacobian in _constrained(program, self._layout.split(z)):
            name, fn, infer = site["name"], site["fn"], {}
            if moments and handlers.elementwise(fn.support) is constraints.real:
                infer[NORMAL] = tuple(part[name] for part in moments)
            with ExitStack() as stack:
                for frame in site["cond_indep_stack"]:
                    if frame.vectorized:
                        if frame.name not in plates:
                            plates[frame.name] = pyro.plate(frame.name, frame.size, dim=frame.dim)
                        stack.enter_context(plates[frame.name])
                point = dist.Delta(value, -log_jacobian, fn.event_dim)
                values[name] = pyro.sample(name, point, infer=infer)
        return values


def central_vectors(program: Callable[[], Any], count: int) -> Tensor:
    """``(count, dim)``: the centre of the prior, unconstrained, and then places around it."""
    found = [_central_values(program, jitter=float(i > 0)) for i in range(count)]
    return torch.stack([torch.cat([v.reshape(-1) for v in values.values()]) for values in found])


def _central_values(program: Callable[[], Any], jitter: float) -> dict[str, Tensor]:
    values = {}

    def choose(site: handlers.Message) -> Tensor:
        subsampled = any(f.size != (f.full_size or f.size) for f in site["cond_indep_stack"])
        if site["fn"].support.is_discrete or subsampled:
            raise UnsupportedError(
                f"The latent site {site['name']!r} is discrete or in a subsampled plate, which "
                "these guides do not cover. Write a guide of your own."
            )
        value = central_value(site, jitter)
        values[site["name"]] = biject_to(site["fn"].support).inv(value).detach()
        return value

    with poutine.block(), handlers.Choose(choose):
        program()
    return values


def _constrained(
    program: Callable[[], Any], free: dict[str, Tensor]
) -> list[tuple[handlers.Message, Tensor, Tensor]]:
    """Each site, its value and its log Jacobian.

    A support may depend on earlier sites, so the model runs, though only as far as its last one.
    """
    found = []

    def choose(site: handlers.Message) -> Tensor:
        fn, z = site["fn"], free[site["name"]]
        transform = biject_to(fn.support)
        value = transform(z)
        log_jacobian = transform.log_abs_det_jacobian(z, value)
        batch_shape = value.shape[: value.ndim - fn.event_dim]
        found.append((site, value, log_jacobian.reshape(*batch_shape, -1).sum(-1)))
        if len(found) == len(free):
            raise _AllSitesSeen
        return value

    with suppress(_AllSitesSeen), poutine.block(), handlers.Choose(choose):
        program()
    return found


MAX_PARAMETERS = 50_000_000
"""Of one guide. With its gradient and Adam's moments, that is about 2 GB in float32."""


class Start(NamedTuple):
    """Where a guide begins, in unconstrained space.

    Attributes
    ----------
    centres
        ``(centre, dim)``, the best first.
    unit
        The length by which parameters are measured, so that one learning rate suits all sites.
    sd
        The first spread around a centre.
    """

    centres: Tensor
    unit: Tensor
    sd: Tensor


@dataclass(frozen=True)
class Family(ABC, Storable):
    """A distribution on the vector of all latent sites, unconstrained: a map of normal noise."""

    name: ClassVar[str]
    multimodal: ClassVar[bool] = False

    def __call__(self, model: Callable[..., Any], start: Start | None = None) -> JointGuide:
        """A Pyro guide for `model`. It starts narrow, near the prior's centre unless told where."""
        found = [] if start is None else [start]

        def sample(*args: Any, **kwargs: Any) -> Sample:
            if not found:
                centres = central_vectors(lambda: model(*args, **kwargs), self.n_centres)
                self.require_room(centres.shape[1])
                unit = torch.ones_like(centres[0])
                found.append(Start(centres, unit, 0.1 * unit))
            unit = found[0].unit
            return self.push(torch.randn_like(unit.new_empty(self.n_noise(found[0]))), found[0])

        return JointGuide(model, sample)

    @abstractmethod
    def push(self, noise: Tensor, start: Start) -> Sample:
        """Standard normal noise to z and log q(z). Parameters come from `pyro.param`."""

    @abstractmethod
    def n_parameters(self, dim: int) -> int:
        """How many numbers are learnt."""

    def n_noise(self, start: Start) -> int:
        """How many standard normals a draw takes."""
        return len(start.unit)

    @property
    def n_centres(self) -> int:
        """How many separate starts it can make use of."""
        return 1

    def require_room(self, dim: int) -> None:
        if (count := self.n_parameters(dim)) > MAX_PARAMETERS:
            raise InputError(
                f"A {self.name} guide on {dim:,} latent values has {count:,} parameters, and the "
                f"limit is {MAX_PARAMETERS:,}. Use guide='meanfield' or 'lowrank', or give fewer "
                "weights a posterior, as BNN(stochastic='last') does."
            )


def zeros(name: str, like: Tensor, *shape: int) -> Tensor:
    """A parameter of the guide that starts at zero."""
    return pyro.param(f"guide.{name}", lambda: like.new_zeros(shape or like.shape))


def loc_and_log_scale(centre: Tensor, unit: Tensor, sd: Tensor) -> tuple[Tensor, Tensor]:
    """A location and the log of a scale, which start at `centre` and `sd`."""
    return centre + unit * zeros("loc", centre), sd.log() + zeros("log_scale", centre)


def standard_log_prob(noise: Tensor) -> Tensor:
    """The log density of N(0, I), over the last axis."""
    return -0.5 * (noise**2).sum(-1) - 0.5 * noise.shape[-1] * math.log(2 * math.pi)
