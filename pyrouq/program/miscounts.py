"""Slips of broadcasting that count each row's term many times, and that Pyro would fit."""

import math
from typing import Any

import torch
from pyro import poutine
from torch import Tensor

from pyrouq.core import handlers
from pyrouq.core.isolation import isolated, validation
from pyrouq.core.torch_internals import Observer, op_name, tensors_in
from pyrouq.data.batch import Batch
from pyrouq.errors import InputError
from pyrouq.protocols import BoundModel
from pyrouq.protocols.sites import central_value

_SUMS = {"sum", "nansum", "dot"}
_LINEAR = {"neg", "add", "sub", "rsub", "mul", "div", "expand", "view", "clone", "_to_copy"}
_ARITHMETIC = {"add", "sub", "mul", "div", "where", "xlogy", "binary_cross_entropy_with_logits"}


def require_counted_once(model: BoundModel) -> None:
    """Refuse a mask, a scale or a factor that multiplies the rows."""
    sites, _ = _watched(model, model.batch, watch=False)
    for site in sites:
        _require_mask_and_scale_fit(site)
    if not any(map(handlers.is_factor, sites)):
        return
    sites, seen = _watched(model, model.batch)
    for site in filter(handlers.is_factor, sites):
        name, terms = site["name"], handlers.unwrapped(site["fn"]).log_factor
        for frame in site["cond_indep_stack"]:
            if frame.vectorized and frame.size > 1:
                _require_one_term_each(site, terms, frame, seen)
        if seen.has(terms, seen.squared) and _squares_other_rows(model, name):
            raise InputError(
                f"The factor {name!r} pairs every row with every other, because a column of shape "
                f"({seen.n}, 1) meets a vector of shape ({seen.n},). Make the shapes agree, for "
                "example with .squeeze(-1)."
            )


def _require_mask_and_scale_fit(site: handlers.Message) -> None:
    fn, value = site["fn"], site["value"]
    given = tuple(value.shape[: value.ndim - fn.event_dim])
    cells = max(given, tuple(fn.batch_shape), key=math.prod)
    for what in ("mask", "scale"):
        shape = tuple(getattr(site[what], "shape", ()))
        times = math.prod(torch.broadcast_shapes(shape, cells)) // max(math.prod(cells), 1)
        # One value that is observed under each of several masks is counted as it is meant to be.
        if times > 1 and (math.prod(cells) > 1 or fn.event_dim):
            raise InputError(
                f"The {what} of {site['name']!r} has shape {shape}, and its terms have shape "
                f"{cells}, so each would be counted up to {times} times. Give it the terms' shape, "
                "and apply it before any to_event."
            )


def _require_one_term_each(
    site: handlers.Message, terms: Tensor, frame: Any, seen: "_Watch"
) -> None:
    start = f"The factor {site['name']!r} is in the plate {frame.name!r}, which would count"
    plated = {other.dim for other in site["cond_indep_stack"]}
    if terms.stride(frame.dim) == 0 and frame.size in seen.summed.get(seen.key(terms), ()):
        raise InputError(
            f"{start} it {frame.size} times, although it is already a sum over the rows. Leave out "
            "the sum, or move the factor out of the plate."
        )
    spare = [terms.shape[dim] for dim in range(-terms.ndim, 0) if dim not in plated]
    if terms.stride(frame.dim) == 0 and frame.size in spare:
        raise InputError(
            f"{start} each of its terms {frame.size} times: they are a column, and the plate wants "
            "a vector. Make the shapes agree, for example with .squeeze(-1)."
        )


class _Watch:
    """Follows, by their storage, sums along an axis, and what a column times a vector reaches."""

    def __init__(self, data: list[Tensor], n: int) -> None:
        self.n, self.kept = n, list(data)
        self.data = {(self.key(t), t.shape) for t in data if t.layout == torch.strided}
        self.summed: dict[int, set[int]] = {}
        self.squared: set[int] = set()

    @staticmethod
    def key(tensor: Tensor) -> int:
        return tensor.untyped_storage().data_ptr()

    def has(self, tensor: Tensor, keys: set[int]) -> bool:
        return self.key(tensor) in keys

    def see(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        given, name = [t for t in tensors_in(args) if t.layout == torch.strided], op_name(op)
        if not (given and isinstance(result, Tensor) and result.layout == torch.strided):
            return
        sizes: set[int] = set()
        if name in _SUMS:
            sizes = {*given[0].shape} - {*result.shape}
        elif name in _LINEAR:  # Divided by its number of terms, a sum is a mean.
            sizes = sizes.union(*(self.summed.get(self.key(t), ()) for t in given))
            sizes -= {args[1]} if name == "div" and not isinstance(args[1], Tensor) else set()
        squared = any(self.has(t, self.squared) for t in given) or self._squares(name, given)
        if sizes:
            self.summed[self.key(result)] = sizes
        if squared:
            self.squared.add(self.key(result))
        self.kept += [result] * bool(sizes or squared)

    def _squares(self, name: str, given: list[Tensor]) -> bool:
        """An input as it was given, and not one that the model has reshaped on purpose."""
        n, own = self.n, {key for key, _ in self.data}
        shapes = {_unexpanded(t): t for t in given}
        if n < 2 or name not in _ARITHMETIC or not {(n, 1), (n,)} <= shapes.keys():
            return False
        pair = [(self.key(shapes[shape]), shape) for shape in ((n, 1), (n,))]
        reshaped = any(part[0] in own and part not in self.data for part in pair)
        return not reshaped and any(part in self.data for part in pair)


def _unexpanded(tensor: Tensor) -> tuple[int, ...]:
    shape = [
        n if step or n == 1 else 1 for n, step in zip(tensor.shape, tensor.stride(), strict=True)
    ]
    return tuple(shape[1:] if shape[:1] == [1] else shape)


def _watched(model: BoundModel, batch: Batch, watch: bool = True) -> tuple[list[Any], _Watch]:
    seen = _Watch(tensors_in(batch), batch.n_rows)
    with poutine.block(), isolated(0, model.dtype), validation(False), torch.no_grad():
        if watch:
            with Observer(seen.see):
                trace = model.trace(handlers.Choose(central_value), {}, batch)
        else:
            trace = model.example_trace
    nodes = trace.nodes.values()
    return [s for s in nodes if handlers.is_observed(s) or handlers.is_latent(s)], seen


def _squares_other_rows(model: BoundModel, name: str) -> bool:
    """A vector may be as long as the rows by chance, and then it is not with one row fewer."""
    try:
        sites, seen = _watched(model, model.batch.take(slice(-1)))
    except (IndexError, RuntimeError, ValueError):
        return True
    factors = [handlers.unwrapped(s["fn"]).log_factor for s in sites if s["name"] == name]
    return any(seen.has(terms, seen.squared) for terms in factors)
