"""What pyrouq raises, warns about and mentions."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from inspect import currentframe
from pathlib import Path

_PACKAGE = str(Path(__file__).parent)
_listener: ContextVar[Callable[[str], None] | None] = ContextVar("listener", default=None)
_command_line = ContextVar("command_line", default=False)


class InputError(ValueError):
    """Bad input. The message names the argument, column or row, and the cure."""


class UnsupportedError(InputError):
    """A request with no right answer, such as NUTS on a discrete latent."""


class FitError(RuntimeError):
    """A fit that started and could not finish."""


class UQWarning(UserWarning):
    """A doubt about the data or a result."""


class DiagnosisWarning(UQWarning):
    """A fit whose `diagnose()` has problems."""


def warn(message: str, category: type[UQWarning] = UQWarning) -> None:
    """Issue a `UQWarning` that points at the caller's line, not at ours."""
    frame, level = currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def notice(message: str) -> None:
    """Mention a choice made for the user. A fit shows it and keeps it in ``info["notices"]``."""
    if listener := _listener.get():
        listener(message)


@contextmanager
def listening(listener: Callable[[str], None]) -> Iterator[None]:
    """Send each `notice` inside the block to `listener`."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextmanager
def on_command_line() -> Iterator[None]:
    """Inside the block, a message may name flags in place of arguments."""
    token = _command_line.set(True)
    try:
        yield
    finally:
        _command_line.reset(token)


def is_on_command_line() -> bool:
    return _command_line.get()
