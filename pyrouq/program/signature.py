"""A function's own argument list, as ``args=`` and ``kwargs=`` give it, seen as x and y."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from pyro import poutine
from torch import Tensor

from pyrouq.core import handlers
from pyrouq.core.isolation import isolated, validation
from pyrouq.core.storable import Storable
from pyrouq.core.torch_internals import tensors_in
from pyrouq.data.tensors import plain_tensors
from pyrouq.errors import InputError
from pyrouq.program.statements import restating
from pyrouq.protocols.sites import central_value

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


@dataclass(frozen=True)
class Signature(Storable, stored_as="program.Signature"):
    """x is a dict of the arguments by name, but for the `outcomes`, which are y.

    Attributes
    ----------
    positional
        The names of the arguments that can be given by position.
    outcomes
        The arguments that are observed, and that are None in a prediction.
    """

    positional: tuple[str, ...]
    outcomes: tuple[str, ...] = ()

    @classmethod
    def learn(
        cls, function: Callable[..., Any], args: Any, kwargs: Any, target: str | None
    ) -> "Signature":
        """An outcome is observed as it is, and the function runs without it.

        Of several such arguments, those are taken that default to None or that the target observes.
        """
        _require_containers(args, kwargs)
        written = signature_of(function)
        try:
            written.bind(*args or (), **kwargs or {})
        except TypeError as error:
            raise InputError(f"The model cannot take these args= and kwargs=: {error}.") from None
        names = [name for name, p in written.parameters.items() if p.kind in _POSITIONAL]
        names += [f"arg{i}" for i in range(len(names), len(args or ()))]
        plain = cls(tuple(names))
        given = plain.named(args, kwargs)
        sites = plain._observers(function, given)
        optional = [
            n for n in sites or () if plain._observers(function, given | {n: None}) is not None
        ]
        defaults = {name: p.default for name, p in written.parameters.items()}
        meant = [n for n in optional if defaults.get(n, ...) is None or target in (sites or {})[n]]
        return replace(plain, outcomes=tuple(meant or optional))

    def named(self, args: Any, kwargs: Any) -> dict[str, Any]:
        _require_containers(args, kwargs)
        if len(args or ()) > len(self.positional):
            raise InputError(
                f"args= has {len(args)} values, and the model takes {self.positional}."
            )
        by_position = dict(zip(self.positional, args or (), strict=False))
        if twice := by_position.keys() & (kwargs or {}).keys():
            raise InputError(f"{min(twice)!r} is in both args= and kwargs=: give it once.")
        return by_position | dict(kwargs or {})

    def split(self, args: Any, kwargs: Any) -> tuple[dict[str, Any], Any]:
        """x and y."""
        x = self.named(args, kwargs)
        y = {name: x.pop(name, None) for name in self.outcomes}
        return x, y if len(y) > 1 else next(iter(y.values()), None)

    def spread(self, x: Mapping[str, Any], y: Any = None) -> tuple[list[Any], dict[str, Any]]:
        """The positional and the keyword arguments."""
        outcomes = y if len(self.outcomes) > 1 and y else dict.fromkeys(self.outcomes, y)
        kwargs, args = {**x, **outcomes}, []
        for name in self.positional:
            if name not in kwargs:
                break
            args.append(kwargs.pop(name))
        return args, kwargs

    def _observers(
        self, function: Callable[..., Any], given: dict[str, Any]
    ) -> dict[str, list[str]] | None:
        """The sites that observe each argument. None if the function fails, as binding reports."""
        for dtype in (torch.float64, torch.float32):
            tensors = plain_tensors(given, dtype, "x", lenient=True)
            args, kwargs = self.spread(tensors)
            with poutine.block(), isolated(0, dtype), validation(False), torch.no_grad():
                try:
                    central, whole = handlers.Choose(central_value), handlers.without_subsampling()
                    with poutine.trace() as seen, central, whole, restating():
                        function(*args, **kwargs)
                except Exception:  # The user's code, on arguments that it may not take.
                    continue
            data = {n: s["value"] for n, s in seen.trace.nodes.items() if handlers.is_observed(s)}
            found = {
                name: [site for site, value in data.items() if _is_part_of(value, tensors_in(v))]
                for name, v in tensors.items()
            }
            return {name: sites for name, sites in found.items() if sites}
        return None


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """That of the function under any of Pyro's handlers, or of a module's `forward`."""
    function = inspect.unwrap(function)
    if inside := handlers.handled(function):
        return signature_of(inside[1])
    return inspect.signature(getattr(function, "forward", function))


def _require_containers(args: Any, kwargs: Any) -> None:
    if not isinstance(args, Sequence | None) or isinstance(args, str):
        raise InputError("args= is a tuple of the model's arguments: for one, write args=(data,).")
    if not isinstance(kwargs, Mapping | None):
        raise InputError("kwargs= is a dict of the model's arguments by name.")


def _is_part_of(value: Tensor, tensors: list[Tensor]) -> bool:
    """Also a copy of one, as a plate's subsample and a mask's stand-ins make."""
    return any(
        t.layout == torch.strided
        and (
            t.untyped_storage().data_ptr() == value.untyped_storage().data_ptr()
            or (t.shape == value.shape and bool(((t == value) | t.isnan()).all()))
        )
        for t in tensors
    )
