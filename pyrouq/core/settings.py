"""Checks on what users type.

``require_*`` checks the attributes of a settings object; ``check_*`` returns a checked argument.
"""

import math
from collections.abc import Callable, Collection
from numbers import Integral, Real
from typing import Any

from pyrouq.errors import InputError


def require_counts(owner: Any, *names: str, least: int = 1) -> None:
    """Each named attribute is a whole number of at least `least`, or None if it is optional."""
    for name in names:
        value = getattr(owner, name)
        if not (_left_out(owner, name) or _is_count(value, least)):
            _refuse(owner, name, f"a whole number of at least {least}")


def require_positive(owner: Any, *names: str, below: float = math.inf) -> None:
    """Each named attribute is a number above 0 and under `below`, or None if it is optional."""
    for name in names:
        value = getattr(owner, name)
        number = isinstance(value, Real) and not isinstance(value, bool)
        if not (_left_out(owner, name) or (number and 0 < float(value) < below)):
            _refuse(owner, name, "a number above 0" + f" and below {below}" * (below < math.inf))


def require_one_of(owner: Any, name: str, choices: Collection[Any]) -> None:
    """The named attribute is among `choices`."""
    if getattr(owner, name) not in list(choices):
        _refuse(owner, name, "one of " + ", ".join(map(repr, choices)))


def require_each(owner: Any, name: str, accepts: Callable[[Any], bool], wanted: str) -> None:
    """The named attribute is None, one value that `accepts` takes, or a collection of them."""
    value = getattr(owner, name)
    several = isinstance(value, Collection) and not isinstance(value, str)
    if value is not None and not all(map(accepts, value if several else [value])):
        _refuse(owner, name, f"{wanted}, or a list of them")


def check_count(value: Any, name: str, least: int = 1) -> int:
    if not _is_count(value, least):
        raise InputError(f"{name}={value!r}: give a whole number, at least {least}.")
    return int(value)


def check_probability(value: Any, name: str = "level") -> float:
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise InputError(f"{name}={value!r}: give a number strictly between 0 and 1.")
    return float(value)


def check_choice(value: Any, name: str, choices: Collection[Any], where: str = "") -> Any:
    if not any(value is c or (isinstance(value, str | Real) and value == c) for c in choices):
        raise InputError(f"{name}={value!r}: {where}choose from {', '.join(map(repr, choices))}.")
    return value


def _left_out(owner: Any, name: str) -> bool:
    """Whether a setting is None, and its default or its annotation allows that."""
    declared = getattr(owner, "__dataclass_fields__", {}).get(name)
    optional = declared is None or declared.default is None or "None" in str(declared.type)
    return optional and getattr(owner, name) is None


def _is_count(value: Any, least: int) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


def _refuse(owner: Any, name: str, wanted: str) -> None:
    value = getattr(owner, name)
    raise InputError(f"{type(owner).__name__}({name}={value!r}): {name} must be {wanted}.")
