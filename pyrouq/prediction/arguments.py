"""Checks of the small arguments that predictions, checks and plots have in common."""

from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

from pyrouq.errors import InputError


def check_probability(value: Any, name: str = "level") -> float:
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise InputError(f"{name}={value!r}: give a number strictly between 0 and 1.")
    return float(value)


def check_count(value: Any, name: str, least: int = 1) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise InputError(f"{name}={value!r}: give a whole number, at least {least}.")
    return int(value)


def check_choice(value: Any, name: str, choices: Collection[Any], where: str = "") -> Any:
    if not any(value is c or (isinstance(value, str | Real) and value == c) for c in choices):
        raise InputError(f"{name}={value!r}: {where}choose from {', '.join(map(repr, choices))}.")
    return value
