"""The user's own code, which a file only points to, and ``model=`` supplies."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from importlib import import_module
from typing import Any, NoReturn

from pyrouq.core.storable import Storable
from pyrouq.errors import InputError
from pyrouq.protocols import BoundModel, Model

Route = tuple[Any, ...]
"""The field names, keys and positions that lead from a model to a part of it."""

_PACKAGES = ("bnn", "program", "gp", "inference", "posthoc")


class MissingCode(InputError):
    """The file needs something of the user's, and did not get it."""


@dataclass(frozen=True)
class Unavailable:
    """Stands for code that prediction does not need, such as the function that made a guide."""

    what: str

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InputError(
            f"This fit was made with your own {self.what}, and code is not saved. Its draws are: "
            "use fit.posterior and fit.predict, or fit again."
        )


def walk(value: Any, route: Route = ()) -> Iterator[tuple[Route, Any]]:
    """A model and each of its settings, at any depth."""
    yield route, value
    children: Any = ()
    if isinstance(value, Storable) and is_dataclass(value):
        children = [(field.name, getattr(value, field.name)) for field in fields(value)]
    elif isinstance(value, Mapping | list | tuple):
        children = value.items() if isinstance(value, Mapping) else enumerate(value)
    for key, child in children:
        yield from walk(child, (*route, key))


@dataclass(frozen=True)
class Supplied:
    """What was passed as ``model=``: the whole model, or its one piece of code, such as a net."""

    model: Any

    def at(self, route: Route, what: str) -> Any:
        model = self.model.source if isinstance(self.model, BoundModel) else self.model
        place = f" ({'.'.join(map(str, route))})" * bool(route)
        if model is None:
            raise MissingCode(
                f"it was fitted with your own {what}{place}, and code is not saved. Pass the same "
                "model again: uq.load(path, model=...), or --model FILE.py on the command line"
            )
        found = dict(walk(model)).get(route) if isinstance(model, Model) else model
        if found is None or isinstance(found, str):
            raise MissingCode(f"it was fitted with your own {what}{place}, which model= lacks")
        return found

    def instance(self, name: str, values: dict[str, Any]) -> Any:
        """An object of one of the user's classes, such as a head, with its fitted fields."""
        for _, part in walk(self.model):
            if isinstance(part, Storable) and type(part).__qualname__ == name:
                like = copy.copy(part)
                vars(like).update({k: v for k, v in values.items() if not _is_gap(v)})
                return like
        defined = [kind for kind in _subclasses(Storable) if kind.__qualname__ == name]
        own = [kind for kind in defined if kind not in Storable.registry.values()]
        if not own:
            raise MissingCode(
                f"it was fitted with your own class {name}, and code is not saved. Define that "
                "class, and pass the same model again: uq.load(path, model=...)"
            )
        return own[-1](**values)


def registered(name: str) -> type | None:
    """The pyrouq class of this name. Its module may not have been imported yet."""
    for package in _PACKAGES:
        if name not in Storable.registry:
            import_module(f"pyrouq.{package}")
    return Storable.registry.get(name)


def _is_gap(value: Any) -> bool:
    return any(isinstance(part, Unavailable) for _, part in walk(value))


def _subclasses(kind: type) -> Iterator[type]:
    subclasses: list[type] = kind.__subclasses__()
    for subclass in subclasses:
        yield subclass
        yield from _subclasses(subclass)
