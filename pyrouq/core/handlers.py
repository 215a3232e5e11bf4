"""Pyro effect handlers, and every private Pyro name that pyrouq uses."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.reparam_messenger import ReparamHandler
from pyro.poutine.subsample_messenger import SubsampleMessenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyrouq.errors import InputError

Message = dict[str, Any]

MODULE = "module"
"""The key, in the ``infer`` of a site of `random_module`, of the name of its net."""

_WRAPPERS = (torch.distributions.Independent, dist.MaskedDistribution, dist.ExpandedDistribution)


def is_latent(site: Message) -> bool:
    return site["type"] == "sample" and not site["is_observed"] and not site_is_subsample(site)


def is_deterministic(site: Message) -> bool:
    return site["type"] == "sample" and bool(site["infer"].get("_deterministic"))


def is_observed(site: Message) -> bool:
    """True for data and for `pyro.factor`."""
    return site["type"] == "sample" and site["is_observed"] and not is_deterministic(site)


def is_factor(site: Message) -> bool:
    return isinstance(unwrapped(site["fn"]), dist.Unit)


def is_scaled_or_masked(site: Message) -> bool:
    """Whether a `poutine.scale`, a `poutine.mask` or the distribution's own mask applies."""
    fn = site["fn"]
    while isinstance(fn, _WRAPPERS) and not isinstance(fn, dist.MaskedDistribution):
        fn = fn.base_dist
    masked = site["mask"] is not None or isinstance(fn, dist.MaskedDistribution)
    return masked or bool((torch.as_tensor(site["scale"]) != 1).any())


def unwrapped(fn: Any) -> Any:
    """The distribution under any ``to_event``, ``mask`` and lazy ``expand``."""
    while isinstance(fn, _WRAPPERS):
        fn = fn.base_dist
    return fn


def mask_of(fn: dist.MaskedDistribution) -> Tensor | bool:
    return fn._mask


def hmm_factors(fn: dist.GaussianHMM) -> tuple[Any, Any, Any]:
    """The Gaussians of its first state, of each transition and of each observation."""
    factors = fn._init, fn._trans, fn._obs
    return tuple(f.to_gaussian() if hasattr(f, "to_gaussian") else f for f in factors)


def handled(function: Any) -> tuple[Messenger, Callable[..., Any]] | None:
    """The handler and the function inside, where that is such as ``poutine.scale(model, 2.0)``."""
    if isinstance(function, ReparamHandler):
        return function.msngr, function.fn
    if isinstance(function, pyro.poutine.messenger._bound_partial):
        return function.func.args
    return None


def is_masked(site: Message) -> bool:
    fn = site["fn"]
    while isinstance(fn, torch.distributions.Independent):
        fn = fn.base_dist
    return site["mask"] is not None or isinstance(fn, dist.MaskedDistribution)


def site_mask(site: Message) -> Tensor:
    """All the masks on a site, as one that broadcasts against its value."""
    fn = site["fn"]
    masks = [(True if site["mask"] is None else site["mask"], fn.event_dim)]
    while isinstance(fn, dist.MaskedDistribution | torch.distributions.Independent):
        if isinstance(fn, dist.MaskedDistribution):
            masks.append((mask_of(fn), fn.event_dim))
        fn = fn.base_dist
    total = torch.ones((), dtype=torch.bool)
    for mask, event_dim in masks:
        if mask is not True:
            mask = torch.as_tensor(mask)
            total = total & mask.reshape(mask.shape + (1,) * event_dim)
    return total


def is_flat(fn: Any) -> bool:
    """Whether it is ``.mask(False)``, Pyro's way to write a site with no density."""
    while isinstance(fn, _WRAPPERS) and not isinstance(fn, dist.MaskedDistribution):
        fn = fn.base_dist
    return isinstance(fn, dist.MaskedDistribution) and mask_of(fn) is False


def elementwise(support: Any) -> Any:
    """The support of one entry, under any ``independent`` or mixture around it."""
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    return support


def site_log_prob(site: Message) -> Tensor:
    """A site's log density, with its `poutine.scale` and `poutine.mask`, not yet summed."""
    log_prob = site["fn"].log_prob(site["value"], *site["args"], **site["kwargs"])
    return dist.util.scale_and_mask(log_prob, site["scale"], site["mask"])


class Choose(Messenger):
    """Gives each latent site the value ``choose(site)``, or samples it where that is None."""

    def __init__(self, choose: Callable[[Message], Tensor | None]) -> None:
        super().__init__()
        self.choose = choose

    def _pyro_sample(self, msg: Message) -> None:
        if is_latent(msg) and msg["value"] is None:
            msg["value"] = self.choose(msg)


def pinned(draw: Mapping[str, Tensor], free: Collection[str] = ()) -> Choose:
    """Sets latent sites from `draw`. Only those in `free` may be missing, and are sampled anew."""

    def choose(site: Message) -> Tensor | None:
        name = site["name"]
        if name in draw:
            return draw[name]
        if name in free:
            return None
        raise InputError(
            f"The model samples the site {name!r}, which it did not sample when it was fitted, so "
            "there is no posterior for it. Make it sample the same latent sites on every call."
        )

    return Choose(choose)


@contextmanager
def without_subsampling(sizes: Mapping[str, int] | None = None) -> Iterator[None]:
    """Turn off `subsample_size`, so that every plate gives all its indices, in order.

    Plates named in `sizes` get those sizes, to make room for new groups.
    No handler can do this: a plate checks what it is handed against the size that it asked for.
    """
    original = SubsampleMessenger._subsample

    def whole(name: str, size: Any = None, _: Any = None, *args: Any, **kwargs: Any) -> Any:
        return original(name, (sizes or {}).get(name, size), None, *args, **kwargs)

    SubsampleMessenger._subsample = staticmethod(whole)
    try:
        yield
    finally:
        SubsampleMessenger._subsample = staticmethod(original)


@contextmanager
def masked_observations(observe: Callable[..., Tensor]) -> Iterator[None]:
    """Have ``pyro.sample(name, fn, obs=, obs_mask=)`` call `observe` on those four.

    No handler can do this: Pyro splits the statement in three before any handler sees it.
    """
    original, pyro.primitives._masked_observe = pyro.primitives._masked_observe, observe
    try:
        yield
    finally:
        pyro.primitives._masked_observe = original


Store = tuple[dict[Any, Any], dict[Any, Any], dict[Any, Any]]


@contextmanager
def private_store(contents: Store | None = None) -> Iterator[Store]:
    """Put other contents, or none, in Pyro's parameter store.

    Its own ``scope`` strips an attribute from the parameters that it sets aside, and so breaks an
    optimiser step that is under way outside.
    """
    store, names = pyro.get_param_store(), ("_params", "_param_to_name", "_constraints")
    before, inside = {name: getattr(store, name) for name in names}, contents or ({}, {}, {})
    vars(store).update(zip(names, inside, strict=True))
    try:
        yield inside
    finally:
        vars(store).update(before)


class Unpadded(Messenger):
    """Strips the leading 1s that Pyro's `Predictive` gives a value for each plate of the guide."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        super().__init__()
        self.shapes = shapes

    def _pyro_post_sample(self, msg: Message) -> None:
        value, shape = msg["value"], self.shapes.get(msg["name"])
        if shape is not None and value.ndim > len(shape) and value.numel() == math.prod(shape):
            msg["value"] = value.reshape(shape)


class SharedSites(Messenger):
    """A site that is sampled again keeps its first value, so parameters can share a hyperprior."""

    def __init__(self) -> None:
        super().__init__()
        self.values: dict[str, Tensor] = {}

    def _pyro_sample(self, msg: Message) -> None:
        if msg["name"] in self.values:
            msg.update(value=self.values[msg["name"]], done=True, stop=True)

    def _pyro_post_sample(self, msg: Message) -> None:
        self.values[msg["name"]] = msg["value"]
