"""The driver that runs a chain of NUTS by nutpie.

Every name of nutpie's undocumented interface that pyrouq uses is in this module.
"""

import ctypes
import inspect
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from pyrouq.compiler import Gradient
from pyrouq.compiler.native import BoundLibrary
from pyrouq.errors import FitError
from pyrouq.inference.mcmc.parallel import Chain

_ARVIZ_NAMES = {
    "depth": "tree_depth",
    "diverging": "diverging",
    "energy": "energy",
    "logp": "lp",
    "maxdepth_reached": "reached_max_treedepth",
    "mean_tree_accept": "acceptance_rate",
    "n_steps": "n_steps",
    "step_size": "step_size",
}


def nutpie_chain(
    gradient: Gradient,
    seed: int,
    *,
    draws: int,
    warmup: int,
    target_accept: float,
    max_tree_depth: int,
    dense: bool,
    on_draw: Callable[[int], Any],
    stop: threading.Event,
) -> Chain:
    """One chain from ``gradient.z[0]``, until it is done or `stop` is set."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # It imports ArviZ, which announces 1.0.
        import nutpie

    start, jitter = gradient.z.numpy()[0].astype(np.float64), np.random.default_rng(seed)

    def initial(_: int) -> np.ndarray:  # It refuses a start where the gradient has a zero.
        return start + 1e-4 * jitter.standard_normal(len(start))

    target = _by_pointer(gradient, initial) or _through_python(gradient, initial, stop)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # Later versions rename the low-rank flag.
        sampler = nutpie.sample(
            target.model,
            draws=draws,
            tune=warmup,
            chains=1,
            cores=1,
            seed=seed,
            progress_bar=False,
            blocking=False,
            return_raw_trace=True,
            low_rank_modified_mass_matrix=dense,
            target_accept=target_accept,
            maxdepth=max_tree_depth,
        )
    try:
        raw = _wait(sampler, target.draws, on_draw, stop)
    except RuntimeError as error:
        target.raise_fault()
        raise FitError(f"NUTS could not go on: {_without_backtrace(error)}") from None
    target.raise_fault()
    return _read_trace(raw, len(start))


@dataclass(frozen=True)
class _Target:
    """A model for nutpie, the draws that it has made so far, and what its gradient raised."""

    model: Any
    draws: Callable[[], int]
    raise_fault: Callable[[], None]


def _by_pointer(gradient: Gradient, initial: Callable[[int], np.ndarray]) -> _Target | None:
    """Native code, which nutpie calls with no Python and no GIL, as it does PyMC's.

    None for another backend, or if nutpie's private names for this have changed.
    """
    from nutpie import _lib
    from nutpie.sample import CompiledModel

    kernel, dim = inspect.unwrap(gradient.evaluate), gradient.z.shape[1]
    if not isinstance(kernel, BoundLibrary):
        return None
    buffers = [tensor.data_ptr() for tensor in (gradient.z, gradient.grad, gradient.value)]
    fields = ctypes.addressof(kernel.call), *buffers, gradient.z.dtype == torch.float32, 0
    at = (ctypes.c_longlong * len(fields))(*fields)  # A `Target` of runtime.hpp.
    density, keep = (
        ctypes.cast(function, ctypes.c_void_p).value
        for function in (kernel.functions.log_density, kernel.functions.keep_draw)
    )
    sizes: dict[str, int] = {}  # `new_variables` fills it.
    try:
        sample = _lib.PySampler.from_pymc
        native = _lib.PyMcModel(
            _lib.LogpFunc(density, ctypes.addressof(at), (at, gradient)),
            _lib.ExpandFunc(dim, dim, keep, ctypes.addressof(at), (at, gradient)),
            _lib.PyVariable.new_variables(["z"], ["float64"], [(dim,)], sizes, {}),
            dim,
            sizes,
            {},
            initial,
            None,
        )
    except (AttributeError, TypeError):
        return None

    class Model(CompiledModel):
        n_dim = dim

        def _make_sampler(self, settings: Any, _: Any, cores: int, *more: Any) -> Any:
            return sample(settings, cores, native, *more)

    return _Target(Model(None), lambda: at[-1], kernel.raise_fault)


def _through_python(
    gradient: Gradient, initial: Callable[[int], np.ndarray], stop: threading.Event
) -> _Target:
    from nutpie.compiled_pyfunc import from_pyfunc

    z, value, grad = gradient.z.numpy()[0], gradient.value.numpy(), gradient.grad.numpy()[0]
    errors, draws = list[BaseException](), 0

    def log_density(position: np.ndarray) -> tuple[float, np.ndarray]:
        try:
            if not errors:
                z[:] = position
                gradient.evaluate()
                return value.item(), grad.astype(np.float64)
        except BaseException as error:
            errors.append(error)
            stop.set()
        # nutpie would panic at an exception, and may at a NaN. It gets a normal until it stops.
        return -float(position @ position) / 2, -position

    def keep(position: np.ndarray) -> dict[str, np.ndarray]:
        nonlocal draws
        draws += 1
        return {"z": position.copy()}

    def raise_fault() -> None:
        if errors:
            raise errors[0] from None

    kept = [np.dtype(np.float64)], [z.shape], ["z"]
    model = from_pyfunc(
        len(z), lambda: log_density, lambda *_: keep, *kept, make_initial_point_fn=initial
    )
    return _Target(model, lambda: draws, raise_fault)


def _wait(
    sampler: Any, draws: Callable[[], int], on_draw: Callable[[int], Any], stop: threading.Event
) -> Any:
    shown, raw = 0, None
    while raw is None:
        with suppress(TimeoutError):
            raw = sampler.abort() if stop.is_set() else sampler.wait(timeout=0.05)
        on_draw((done := draws()) - shown)
        shown = done
    return raw


def _without_backtrace(error: RuntimeError) -> str:
    return " ".join(str(error).partition("Stack backtrace")[0].split())


def _read_trace(raw: Any, dim: int) -> Chain:
    draws, stats = raw.get_arrow_trace()
    if not stats or not stats[0].num_rows:
        return Chain(np.zeros((0, dim)), {name: np.zeros(0) for name in _ARVIZ_NAMES.values()}, 0)
    import pyarrow

    def column(table: Any, name: str) -> Any:
        return pyarrow.array(table.column(name))

    kept = ~column(stats[0], "tuning").to_numpy(False)
    named = {new: column(stats[0], old).to_numpy(False) for old, new in _ARVIZ_NAMES.items()}
    z = column(draws[0], "z").flatten().to_numpy(False).reshape(-1, dim)
    return Chain(z[kept], {k: v[kept] for k, v in named.items()}, int(named["n_steps"].sum()))
