"""What a variational family is, and how it becomes a Pyro guide.

A `Family` draws one unconstrained vector z, with log q(z). `JointGuide` cuts z into the model's
latent sites, and maps each to its support.

A family is a function of given noise, where a torch distribution's ``rsample`` draws its own. So
a fit can make new draws from antithetic or Sobol points.
"""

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

_MAX_PARAMETERS = 50_000_000  # With their gradient and Adam's moments, about 2 GB in float32.


class Start(NamedTuple):
    """Where a guide is initialised, in unconstrained space.

    Attributes
    ----------
    centres
        ``(centre, dim)``: initial locations, the best first.
    unit
        ``(dim,)``: the scale of a location's steps, so that one learning rate suits all sites.
    sd
        ``(dim,)``: the initial sd around a centre.
    """

    centres: Tensor
    unit: Tensor
    sd: Tensor


class Sample(NamedTuple):
    """A vector z and log q(z). `normal` has the means and sds, if q is a mean-field Gaussian."""

    z: Tensor
    log_q: Tensor
    normal: tuple[Tensor, Tensor] | None = None


@dataclass(frozen=True)
class Family(ABC, Storable):
    """A variational family: a distribution q on the vector z of all latent values, unconstrained.

    To add one, subclass this and write `push`. Give an instance to ``uq.SVI(guide=...)``, or call
    it on a Pyro model to get a guide for Pyro's own SVI.

    Attributes
    ----------
    name
        What ``fit.info["guide"]`` shows.
    multimodal
        Whether q can cover several modes. If not, the diagnosis says when several were found.

    Examples
    --------
    Independent logistic distributions, whose tails are heavier than a normal's:

    >>> import pyro, pyro.distributions as dist, pyrouq as uq, torch
    >>> class Logistic(uq.guides.Family):
    ...     def push(self, noise, start):
    ...         loc = pyro.param("guide.loc", lambda: start.centres[0].clone())
    ...         scale = pyro.param("guide.log_scale", lambda: start.sd.log()).exp()
    ...         z = loc + scale * dist.Normal(0.0, 1.0).cdf(noise).logit(1e-6)
    ...         return z, dist.Logistic(loc, scale).log_prob(z).sum()
    >>> def model():
    ...     pyro.sample("level", dist.Normal(3.0, 2.0))
    >>> fit = uq.fit(model, method=uq.SVI(Logistic(), steps=90), seed=0)
    >>> round(fit.posterior["level"].mean().item())
    3
    """

    name: ClassVar[str] = "custom"
    multimodal: ClassVar[bool] = False

    @abstractmethod
    def push(self, noise: Tensor, start: Start) -> tuple[Tensor, Tensor] | Sample:
        """Turn standard normal noise into a draw from q: the reparameterisation trick.

        Take the parameters from `pyro.param`, under names that the model does not use, and draw
        no other random numbers. It is compiled if it reads no tensor's value in Python.

        Parameters
        ----------
        noise
            ``(n_noise,)``.
        start
            Where to initialise q. ``start.centres[0]`` is a location, such as a mode, and
            ``start.sd`` an sd around it. Each is ``(dim,)``.

        Returns
        -------
        z, log_q
            The draw ``(dim,)``, and its log density ``()``.
        """

    def n_noise(self, start: Start) -> int:
        """How many standard normals a draw takes: by default, one for each latent value."""
        return len(start.unit)

    def n_parameters(self, dim: int) -> int:
        """How many numbers are learnt: by default 2 `dim`. Over 50 million are refused."""
        return 2 * dim

    @property
    def n_centres(self) -> int:
        """How many separate starts it can use, as the rows of ``start.centres``."""
        return 1

    def __call__(self, model: Callable[..., Any], start: Start | None = None) -> "JointGuide":
        """A Pyro guide for `model`. With no `start`, it starts narrow, near the prior's centre."""

        def sample(*args: Any, **kwargs: Any) -> Sample:
            nonlocal start
            start = start or self._prior_start(lambda: model(*args, **kwargs))
            noise = torch.randn_like(start.unit.new_empty(self.n_noise(start)))
            return Sample(*self.push(noise, start))

        return JointGuide(model, sample)

    def require_room(self, dim: int) -> None:
        if (count := self.n_parameters(dim)) > _MAX_PARAMETERS:
            raise InputError(
                f"A {self.name} guide on {dim:,} latent values has {count:,} parameters, and the "
                f"limit is {_MAX_PARAMETERS:,}. Use guide='meanfield' or 'lowrank', or give fewer "
                "weights a posterior, as BNN(stochastic='last') does."
            )

    def _prior_start(self, program: Callable[[], Any]) -> Start:
        """The centre of the prior, and then random places around it."""
        found = [_central_values(program, jitter=float(i > 0)) for i in range(self.n_centres)]
        centres = torch.stack([torch.cat([v.reshape(-1) for v in one.values()]) for one in found])
        self.require_room(centres.shape[1])
        unit = torch.ones_like(centres[0])
        return Start(centres, unit, 0.1 * unit)


def zero_param(name: str, like: Tensor, *shape: int) -> Tensor:
    """A parameter of the guide that starts at zero."""
    return pyro.param(f"guide.{name}", lambda: like.new_zeros(shape or like.shape))


def loc_and_log_scale(centre: Tensor, unit: Tensor, sd: Tensor) -> tuple[Tensor, Tensor]:
    """A learnt location and the log of a learnt scale, which start at `centre` and `sd`."""
    return centre + unit * zero_param("loc", centre), sd.log() + zero_param("log_scale", centre)


def standard_normal(like: Tensor) -> dist.Distribution:
    """N(0, I) on vectors like this one."""
    return dist.Normal(torch.zeros_like(like), 1.0, validate_args=False).to_event(1)


class JointGuide:
    """A Pyro guide that takes the model's arguments, and splits ``sample(...)`` among its sites.

    Pyro's `AutoContinuous` does the same, but fixes each site's support at the first run, where
    here it may depend on earlier sites.
    """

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


class _AllSitesSeen(Exception):
    pass


def _constrained(
    program: Callable[[], Any], unconstrained: dict[str, Tensor]
) -> list[tuple[handlers.Message, Tensor, Tensor]]:
    """Each site, its value and its log Jacobian.

    A support may depend on earlier sites, so the model runs, though only as far as its last one.
    """
    found = []

    def choose(site: handlers.Message) -> Tensor:
        fn, z = site["fn"], unconstrained[site["name"]]
        transform = biject_to(fn.support)
        value = transform(z)
        log_jacobian = transform.log_abs_det_jacobian(z, value)
        batch_shape = value.shape[: value.ndim - fn.event_dim]
        found.append((site, value, log_jacobian.reshape(*batch_shape, -1).sum(-1)))
        if len(found) == len(unconstrained):
            raise _AllSitesSeen
        return value

    with suppress(_AllSitesSeen), poutine.block(), handlers.Choose(choose):
        program()
    return found
