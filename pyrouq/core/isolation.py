"""Run Pyro code without reading or changing the process's global state."""

import functools
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import pyro
import torch

from pyrouq.core.handlers import private_store
from pyrouq.core.torch_internals import distribution_checks
from pyrouq.errors import InputError

# Pyro's handler stack and parameter store, and torch's generator and default dtype, belong to the
# process, so one thread at a time holds this lock.
_LOCK = threading.RLock()
_thread = threading.local()


def _lock() -> AbstractContextManager[Any]:
    return nullcontext() if getattr(_thread, "borrowed", False) else _LOCK


@contextmanager
def borrowed_lock() -> Iterator[None]:
    """Skip the lock, in a thread that works for the fit that holds it while that fit waits."""
    before, _thread.borrowed = getattr(_thread, "borrowed", False), True
    try:
        yield
    finally:
        _thread.borrowed = before


if TYPE_CHECKING:
    cached_property = functools.cached_property
else:

    class cached_property(functools.cached_property):
        """For a value that runs Pyro code, and may be asked for from any thread.

        It is computed under our lock, which is taken before any of Python's own.
        """

        def __get__(self, instance, owner=None):
            with _lock():
                return super().__get__(instance, owner)


def resolve_seed(seed: int | None) -> int:
    """Check a seed. With none, take one from torch's generator, so `torch.manual_seed` works."""
    if seed is None:
        with _lock():
            return int(torch.randint(2**31, ()))
    if not isinstance(seed, Integral) or isinstance(seed, bool) or not 0 <= seed < 2**63:
        raise InputError(f"seed={seed!r}: give a whole number from 0 to 2**63 - 1, or None.")
    return int(seed)


def derived_seed(seed: int, *purpose: int) -> int:
    """The seed of a stream that is independent of `seed`'s own, and of any other purpose's."""
    return int(np.random.SeedSequence(seed, spawn_key=purpose).generate_state(1)[0])


@contextmanager
def isolated(seed: int | None = None, dtype: torch.dtype | None = None) -> Iterator[None]:
    """An empty parameter store and, where given, a private random stream and default dtype.

    Inference mode is left too: a tensor made under it can never be used in a gradient.
    """
    with _lock(), ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
        stack.enter_context(private_store())
        if dtype is not None:
            stack.enter_context(default_dtype(dtype))
        if seed is not None:
            stack.enter_context(torch.random.fork_rng(devices=[]))
            torch.default_generator.manual_seed(seed)
        yield


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """Make `dtype` that of ``torch.zeros(3)`` and ``Normal(0.0, 1.0)`` inside the block."""
    with _lock():
        before = torch.get_default_dtype()
        torch.set_default_dtype(dtype)
        try:
            yield
        finally:
            torch.set_default_dtype(before)


@contextmanager
def validation(enabled: bool) -> Iterator[None]:
    """Switch the checks of distributions on or off. Pyro's own switch does not restore torch's."""
    with _lock(), distribution_checks(enabled), pyro.validation_enabled(enabled):
        yield
