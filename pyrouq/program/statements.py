"""A program's `pyro.sample` statements, each restated in the one form that the rest can read."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor
from torch.distributions import biject_to, constraints

from pyrouq.core import handlers
from pyrouq.core.handlers import Message
from pyrouq.errors import UnsupportedError

GIVEN = "_given"
"""The key, in the `infer` of a site made by ``obs_mask=``, of its `Given`."""


@dataclass
class Given:
    """The cells of a site that ``obs_mask=`` says are observed.

    Attributes
    ----------
    mask, values
        Both broadcast against the site's value.
    completed
        What the model gets back: those values, with the latent ones between them.
    """

    mask: Tensor
    values: Tensor
    completed: Tensor | None = None


@contextmanager
def restating() -> Iterator[None]:
    with handlers.masked_observations(_observe_partly), _Restate():
        yield


def _observe_partly(
    name: str, fn: Any, obs: Tensor | None, mask: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """As Pyro's, but the observed site keeps its name, so that it can be predicted and scored."""
    if obs is None:
        return pyro.sample(name, fn, *args, **kwargs)
    cells = obs.shape[: obs.ndim - fn.event_dim]
    mask = _along(torch.as_tensor(mask), cells)
    fn = fn.expand(torch.broadcast_shapes(fn.batch_shape, cells))
    with poutine.mask(mask=mask):
        pyro.sample(name, fn, *args, obs=obs, **kwargs)
    given = Given(mask.reshape(mask.shape + (1,) * fn.event_dim), obs)
    with poutine.mask(mask=~mask):
        latent = pyro.sample(f"{name}_unobserved", fn, *args, infer={GIVEN: given}, **kwargs)
    given.completed = torch.where(given.mask, obs, latent).to(latent.dtype)
    return given.completed


class _Restate(handlers.Messenger):
    def __init__(self) -> None:
        super().__init__()
        self.filled: dict[str, tuple[Tensor, Tensor]] = {}
        self.observed: set[str] = set()

    def _pyro_sample(self, msg: Message) -> None:
        if not (handlers.is_observed(msg) or handlers.is_latent(msg)):
            return
        fn, value = msg["fn"], msg["value"]
        if (
            value is not None
            and handlers.is_flat(fn)
            and isinstance(handlers.unwrapped(fn), dist.Delta)
        ):
            msg["infer"]["_deterministic"] = True  # What `poutine.reparam` leaves of a site.
            self._require_latent(msg["name"])
            return
        if msg["is_observed"]:
            self.observed.add(msg["name"])
        if type(fn) is dist.Multinomial:
            total = torch.tensor(float(fn.total_count)) if value is None else value.sum(-1)
            msg["fn"] = fn = Multinomial(total, fn.logits)
        if isinstance(msg["mask"], Tensor) or isinstance(msg["scale"], Tensor):
            given = () if value is None else value.shape[: value.ndim - fn.event_dim]
            cells = max(tuple(fn.batch_shape), tuple(given), key=len)
            msg["mask"], msg["scale"] = _along(msg["mask"], cells), _along(msg["scale"], cells)
        if isinstance(value, Tensor) and value.is_floating_point() and handlers.is_masked(msg):
            self._fill(msg)

    def _require_latent(self, name: str) -> None:
        """`LocScaleReparam` and `TransformReparam` have just sampled it under these names."""
        if self.observed & {f"{name}_decentered", f"{name}_base"}:
            raise UnsupportedError(
                f"poutine.reparam is applied to {name!r}, which is observed. Pyro then leaves the "
                "Jacobian out of the likelihood, and a scale comes out wrong. Reparameterise "
                "latent sites only."
            )

    def _fill(self, msg: Message) -> None:
        """A mask hides a NaN's term, but not its gradient, nor its use as an index."""
        value, fn = msg["value"], msg["fn"]
        if handlers.is_factor(msg) or (stand_in := any_value(fn)) is None:
            return
        gaps, mask = value.isnan(), handlers.site_mask(msg)
        if mask.ndim <= value.ndim:
            msg["value"] = torch.where(gaps & ~mask, stand_in.to(value.dtype), value)
            if not isinstance(handlers.unwrapped(fn), dist.Categorical):
                self.filled[msg["name"]] = gaps, msg["value"]

    def _pyro_post_sample(self, msg: Message) -> None:
        # The handlers outside have been served, and the model must not take a stand-in for data.
        if msg["name"] in self.filled:
            gaps, filled = self.filled.pop(msg["name"])
            msg["value"] = torch.where(gaps & (msg["value"] == filled), torch.nan, msg["value"])


def any_value(fn: Any) -> Tensor | None:
    """Some value in the support, the same for all cells. None where there is no such value."""
    fn = handlers.unwrapped(fn)
    support = handlers.elementwise(fn.support)
    if any(isinstance(bound, Tensor) for bound in vars(support).values()):
        return torch.zeros(()) if support.is_discrete else None
    if support.is_discrete:
        return torch.full((), float(getattr(support, "lower_bound", 0)))
    try:
        transform = biject_to(fn.support)
    except NotImplementedError:
        return None
    return transform(torch.zeros(transform.inverse_shape(fn.event_shape)))


def _along(value: Any, cells: tuple[int, ...]) -> Any:
    """A mask or a scale for each cell, where one of the two is a column and the other is not."""
    if not (isinstance(value, Tensor) and value.ndim and cells):
        return value
    column = value.shape == (*cells, 1) or (*value.shape, 1) == tuple(cells)
    return value.reshape(cells) if column else value


class Multinomial(dist.TorchDistribution):
    """Torch's, with a total for each row. As there, a density is given the counts' own total."""

    arg_constraints = {  # noqa: RUF012 - torch's convention
        "total_count": constraints.nonnegative_integer,
        "logits": constraints.real_vector,
    }
    support = constraints.independent(constraints.nonnegative_integer, 1)

    def __init__(self, total_count: Tensor, logits: Tensor) -> None:
        shape = torch.broadcast_shapes(total_count.shape, logits.shape[:-1])
        self.total_count = total_count.to(logits.dtype).expand(shape)
        self.logits = logits.log_softmax(-1).expand(*shape, -1)
        super().__init__(shape, logits.shape[-1:], validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "Multinomial":
        return Multinomial(self.total_count.expand(batch_shape), self.logits)

    def log_prob(self, value: Tensor) -> Tensor:
        value = value.to(self.logits.dtype)
        orders = (value.sum(-1) + 1).lgamma() - (value + 1).lgamma().sum(-1)
        return orders + (value * self.logits.where(value > 0, 0.0)).sum(-1)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        left, counts = self.total_count.expand((*sample_shape, *self.batch_shape)), []
        shares = (self.logits - self.logits.flip(-1).logcumsumexp(-1).flip(-1)).exp().nan_to_num()
        for share in shares.detach().clamp_max(1).unbind(-1):
            counts.append(torch.binomial(left.contiguous(), share.expand_as(left).contiguous()))
            left = left - counts[-1]
        return torch.stack(counts, -1)

    @property
    def mean(self) -> Tensor:
        return self.total_count.unsqueeze(-1) * self.logits.exp()

    @property
    def variance(self) -> Tensor:
        return self.mean * -self.logits.expm1()
