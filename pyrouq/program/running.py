"""Running a program under a draw that may lack what belongs to new rows.

Besides a site's own name, a draw may hold that name after one of the prefixes below.
"""

from collections.abc import Collection
from contextlib import AbstractContextManager, suppress
from typing import Any, Protocol

import torch
from pyro import poutine
from torch import Tensor
from torch.distributions import MultivariateNormal, biject_to
from torch.overrides import TorchFunctionMode

from pyrouq.core import handlers
from pyrouq.core.points import Points
from pyrouq.data.batch import Batch
from pyrouq.data.groups import keyed_uniforms
from pyrouq.data.tensors import map_parts, parts_of
from pyrouq.errors import InputError, UnsupportedError
from pyrouq.program.account import GROUP_EFFECT, INPUT, OUTCOME, PER_ROW, Account
from pyrouq.protocols import Draw

FITTED = "_fitted "  # Its values at the training rows, which the rows of this run begin with.
UNCONSTRAINED = "_unconstrained "
LEVELS = "_levels "  # A group effect, with the new levels already drawn.
MEAN, ROOT = "_mean of ", "_root of "  # The Gaussian of a site's new entries, given the fitted.
DATA = "_data "  # Before the name of a part of the data, such as y: what to read in its place.

NEW_LEVELS = "_new_levels"
"""The entry of x that has, for each of ``groups=``, the keys of the levels that were not fitted."""


class Program(Protocol):
    """What this package's algorithms need of a bound program."""

    @property
    def account(self) -> Account: ...
    @property
    def batch(self) -> Batch: ...
    @property
    def points(self) -> Points: ...
    @property
    def example_trace(self) -> Any: ...
    @property
    def central_draw(self) -> Draw: ...
    def program(self, batch: Batch) -> None: ...
    def trial(self) -> AbstractContextManager[None]: ...


class _Done(Exception):
    """Leaves the model, whose remainder is not needed."""


class Pinned(handlers.Choose):
    """Sets sites from a draw, and draws those that belong to new rows.

    With the same random numbers, `sign` −1 gives the mirror image of what 1 gives.
    """

    def __init__(self, account: Account, draw: Draw, sign: int = 1) -> None:
        self.account, self.draw, self.sign = account, draw, sign
        self.roles = account.sites or {}
        self.sites: dict[str, handlers.Message] = {}
        self.drawn: dict[str, Tensor] = {}
        self.until: set[str] = set()
        self.before: str | None = None
        # Outcomes that are drawn even where the data hold a value, which is then a placeholder.
        self.redrawn: Collection[str] = ()

    def _pyro_sample(self, msg: handlers.Message) -> None:
        name, draw = msg["name"], self.draw
        if name == self.before:
            self.sites[name] = msg
            raise _Done
        unset = handlers.is_latent(msg) and msg["value"] is None
        if not (unset or handlers.is_observed(msg)):
            return
        if LEVELS + name in draw:
            msg["value"], msg["infer"] = draw[LEVELS + name], msg["infer"] | {LEVELS: True}
        elif name in draw:
            msg["value"] = self._with_new_levels(msg, draw[name])
        elif UNCONSTRAINED + name in draw:
            support = handlers.unwrapped(msg["fn"]).support
            msg["value"] = biject_to(support)(draw[UNCONSTRAINED + name])
        elif unset or name in self.redrawn:
            msg["value"] = self.drawn[name] = self._afresh(msg)

    def _pyro_post_sample(self, msg: handlers.Message) -> None:
        self.sites[msg["name"]] = msg
        if self.until and self.until <= self.sites.keys():
            raise _Done

    def _with_new_levels(self, site: handlers.Message, value: Tensor) -> Tensor:
        role, shape = self.roles.get(site["name"]), site["fn"].shape()
        if role is None or value.shape == shape or site["is_observed"]:
            return value
        if role.role == GROUP_EFFECT and role.axis is not None:
            declared = {frame.name for frame in site["cond_indep_stack"]} & {*self.account.groups}
            if declared or shape[role.axis] <= value.shape[role.axis]:
                return value
            fn = handlers.unwrapped(site["fn"])
            if role.axis >= len(shape) - fn.event_dim:
                return self._given(site, value)
            new = draw_levels(site["fn"], torch.arange(shape[role.axis]), role.axis)
            return _extended(value, new, role.axis)
        if role.role in PER_ROW or value.ndim == len(shape):
            raise UnsupportedError(
                f"The site {site['name']!r} was fitted with shape {tuple(value.shape)}, and has "
                f"{tuple(shape)} on these rows. If it is no {role.role}, say what it is, as in "
                "infer={'role': 'row effect'}; uq.describe shows each site's role."
            )
        return value

    def _afresh(self, site: handlers.Message) -> Tensor:
        name, role = site["name"], self.roles.get(site["name"])
        if not (self.account.has_loop if role is None else self._belongs_to_rows(name)):
            raise InputError(
                f"The model samples the site {name!r}, which it did not sample when it was fitted, "
                "so there is no posterior for it. Make it sample the same latent sites on every "
                "call."
            )
        fitted, fn = self.draw.get(FITTED + name), handlers.unwrapped(site["fn"])
        if role is None or fitted is None:
            return self._sample(site)
        if role.axis is None or fitted.shape[role.axis] >= site["fn"].shape()[role.axis]:
            return fitted
        if MEAN + name in self.draw:
            mean, root = self.draw[MEAN + name], self.draw[ROOT + name]
            new = mean + (root @ (self.sign * torch.randn(mean.numel()))).reshape(mean.shape)
            return torch.cat([fitted, new], role.axis)
        if role.joint and isinstance(fn, MultivariateNormal):
            return self._given(site, fitted)
        return _extended(fitted, self._sample(site), role.axis)

    def _given(self, site: handlers.Message, fitted: Tensor) -> Tensor:
        """One joint draw that begins with the fitted entries."""
        fn = handlers.unwrapped(site["fn"])
        if not isinstance(fn, MultivariateNormal):
            raise UnsupportedError(
                f"The levels of {site['name']!r} are tied together by a {type(fn).__name__}, so a "
                "new one cannot be drawn given the fitted ones. Fit again with that level in the "
                "site, though no row has it."
            )
        # A Cholesky factor's first rows are those of the fitted entries alone.
        n, root = fitted.shape[-1], fn.scale_tril
        gap = (fitted - fn.loc[..., :n]).unsqueeze(-1)
        old = torch.linalg.solve_triangular(root[..., :n, :n], gap, upper=False)
        noise = _extended(old, self.sign * torch.randn(*site["fn"].shape(), 1), -2)
        return _extended(fitted, fn.loc + (root @ noise).squeeze(-1), -1)

    def _belongs_to_rows(self, name: str) -> bool:
        return self.roles[name].role in PER_ROW or name in self.account.observed

    def _sample(self, site: handlers.Message) -> Tensor:
        return sample_site(site, self.sign)


def sample_site(site: handlers.Message, sign: int = 1) -> Tensor:
    """A draw from the site's distribution, in a way that `vmap` allows."""
    fn = site["fn"]
    if site["value"] is not None and site["value"].ndim >= fn.event_dim:
        batch_shape = site["value"].shape[: site["value"].ndim - fn.event_dim]
        fn = fn.expand(torch.broadcast_shapes(batch_shape, fn.batch_shape))
    with _OutOfPlace(sign):
        return fn.rsample() if fn.has_rsample else fn.sample()


def draw_levels(fn: Any, keys: Tensor, axis: int) -> Tensor:
    """One draw for each key, along `axis`. By the inverse cdf, it depends on no other key."""
    rest = list(fn.shape())
    del rest[axis]
    try:
        return handlers.unwrapped(fn).icdf(keyed_uniforms(keys, tuple(rest)).movedim(0, axis))
    except NotImplementedError:
        first_with_key = (keys.unsqueeze(-1) == keys).int().argmax(-1)
        return fn.sample().index_select(axis, first_with_key)


class _OutOfPlace(TorchFunctionMode):
    """Distributions fill an empty tensor with noise, which `vmap` cannot do for many draws."""

    def __init__(self, sign: int) -> None:
        super().__init__()
        self.sign = sign

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.normal_ and len(args) == 1 and not kwargs:
            return self.sign * torch.randn(args[0].shape, dtype=args[0].dtype)
        if func is Tensor.exponential_ and len(args) == 1 and not kwargs:
            return -torch.rand(args[0].shape, dtype=args[0].dtype).clamp_min(1e-30).log()
        if func is Tensor.uniform_ and not kwargs:
            low, high = args[1:] or (0.0, 1.0)
            unit = 0.5 + self.sign * (torch.rand(args[0].shape, dtype=args[0].dtype) - 0.5)
            return low + (high - low) * unit
        if func is Tensor.new and len(args) == 2 and isinstance(args[1], torch.Size):
            return torch.empty(args[1], dtype=args[0].dtype)
        return func(*args, **(kwargs or {}))


def _extended(first: Tensor, whole: Tensor, axis: int) -> Tensor:
    """`whole`, with `first` in place of its first entries."""
    n = first.shape[axis]
    return torch.cat([first.to(whole.dtype), whole.narrow(axis, n, whole.shape[axis] - n)], axis)


def run(
    model: Program,
    draw: Draw,
    batch: Batch,
    *,
    until: Collection[str] = (),
    before: str | None = None,
    redrawn: Collection[str] = (),
    sign: int = 1,
) -> Pinned:
    """Run it `until` all of some sites are met, or to just `before` one, or else to its end."""
    pinned = Pinned(model.account, draw, sign)
    pinned.until, pinned.before, pinned.redrawn = set(until), before, redrawn
    with poutine.block(), model.points.using(draw), suppress(_Done), pinned:
        model.program(with_data(batch, draw))
    return pinned


def data_of(batch: Batch) -> dict[str, Tensor]:
    """The data that have an entry for each row, by name."""
    y = batch.extras.get("y") if batch.y is None else batch.y
    parts = parts_of(batch.x, "x") | parts_of(y, "y")
    return {name: part for name, part in parts.items() if part is not None}


def with_data(batch: Batch, draw: Draw) -> Batch:
    """The batch with those parts replaced that the draw holds under `DATA`."""
    if not any(key.startswith(DATA) for key in draw):
        return batch

    def swapped(value: Any, what: str) -> Any:
        return map_parts(lambda part, name: draw.get(DATA + name, part), value, what)

    if "y" in batch.extras:
        batch = batch.with_extras(y=swapped(batch.extras["y"], "y"))
    y = None if batch.y is None else swapped(batch.y, "y")
    return batch._replace(x=swapped(batch.x, "x"), y=y)


def repeated(draws: Draw, times: int) -> dict[str, Tensor]:
    """Each draw so many times over, one after another."""
    return {k: v if times == 1 else v.repeat_interleave(times, 0) for k, v in draws.items()}


def count(draws: Draw) -> int:
    return len(next(iter(draws.values())))


def first_of(draws: Draw) -> dict[str, Tensor]:
    return {name: value[0] for name, value in draws.items()}


def unobserved(account: Account, batch: Batch, training: Batch) -> list[str]:
    """The outcomes and inputs whose data these rows lack."""
    given = data_of(batch)
    lacking, no_y = data_of(training).keys() - given, not any(part[0] == "y" for part in given)
    return [
        name
        for name in account.having(OUTCOME, INPUT)
        if any(part in lacking or (no_y and part[0] == "y") for part in account[name].observes)
    ]
