"""A function with the variables that it reads from outside itself, as they were when it was fitted.

Python looks up a global or an enclosing variable at each call, so a model defined in a loop over a
prior's scale would later predict with the loop's last value. Here the names are bound once. An
object that is changed in place is not copied: a fit notices that when it next runs the model.
"""

import dis
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

import cloudpickle

from pyrouq.core.handlers import handled

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


class Captured:
    """Calls a copy of `function` that has its own bindings."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.__wrapped__, self.__name__ = function, _name(function)
        self._bindings: list[tuple[Callable[[], Any], Any]] = []
        self._copies: dict[int, Any] = {}
        self._copy = self._captured(function)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._copy(*args, **kwargs)

    def __reduce__(self) -> Any:
        with suppress(KeyError, ValueError):  # A name has been deleted.
            if all(read() is value for read, value in self._bindings):
                return Captured, (self.__wrapped__,)
        return _unpickled, (cloudpickle.dumps(self._copy),)

    def _captured(self, value: Any) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, FunctionType) and not value.__code__.co_filename.startswith(
            _LIBRARIES
        ):
            return self._function(value)
        if isinstance(value, MethodType):
            return MethodType(self._captured(value.__func__), value.__self__)
        if inside := handled(value):
            return inside[0](self._captured(inside[1]))
        if type(value) is partial:
            keywords = {name: self._captured(v) for name, v in value.keywords.items()}
            return partial(self._captured(value.func), *map(self._captured, value.args), **keywords)
        return value

    def _function(self, function: FunctionType) -> FunctionType:
        """A variable that the function assigns to is its own state, and stays shared."""
        code, outside = function.__code__, function.__globals__
        used = list(_instructions(code))
        assigned = {i.argval for i in used if i.opname in ("STORE_GLOBAL", "STORE_DEREF")}
        shares = any(i.opname == "STORE_GLOBAL" for i in used)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        own = {name: cell if name in assigned else CellType() for name, cell in cells.items()}
        names = outside if shares else dict(outside)
        like = FunctionType(code, names, function.__name__, function.__defaults__, (*own.values(),))
        like.__kwdefaults__, self._copies[id(function)] = function.__kwdefaults__, like
        vars(like).update(vars(function))
        if not shares:
            read = {i.argval for i in used if i.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
            for name in read & outside.keys():
                names[name] = self._bound(partial(outside.__getitem__, name))
            for name in [n for n in outside if n not in read and not n.startswith("__")]:
                del names[name]  # It would keep a notebook's every variable alive.
        for name in cells.keys() - assigned:
            with suppress(ValueError):  # It has no value yet.
                own[name].cell_contents = self._bound(
                    partial(getattr, cells[name], "cell_contents")
                )
        return like

    def _bound(self, read: Callable[[], Any]) -> Any:
        self._bindings.append((read, read()))
        return self._captured(read())


def _unpickled(function: bytes) -> Captured:
    return Captured(cloudpickle.loads(function))


def _name(function: Any) -> str:
    if inside := handled(function):
        return _name(inside[1])
    return getattr(function, "__name__", type(function).__name__)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)
