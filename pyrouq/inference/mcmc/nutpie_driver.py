"""The driver that runs a chain of NUTS by nutpie.

Every name of nutpie's undocumented interface that pyrouq uses is in this module.
"""

import threading
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from pyrouq.compiler import Gradient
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
    on_draw: Callable[[], Any],
    stop: threading.Event,
) -> Chain:
    """The NUTS driver: one chain by nutpie from ``gradient.z[0]``, until done or `stop` is set."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # It imports ArviZ, which announces 1.0.
        import nutpie
        from nutpie.compiled_pyfunc import from_pyfunc

    z, value, grad = gradient.z.numpy()[0], gradient.value.numpy(), gradient.grad.numpy()[0]
    start, evaluate = z.astype(np.float64), gradient.evaluate
    errors: list[BaseException] = []

    def log_density(position: np.ndarray) -> tuple[float, np.ndarray]:
        try:
            z[:] = position
            evaluate()
        except BaseException as error:  # Raised inside nutpie, it would panic and lose the draws.
            errors.append(error)
            stop.set()
            return np.nan, start
        return value.item(), grad.astype(np.float64)

    def keep(position: np.ndarray) -> dict[str, np.ndarray]:
        on_draw()
        return {"z": position.copy()}

    jitter = np.random.default_rng(seed)

    def initial(_: int) -> np.ndarray:  # It refuses a start where the gradient has a zero.
        return start + 1e-4 * jitter.standard_normal(len(z))

    model = from_pyfunc(
        len(z),
        lambda: log_density,
        lambda *_: keep,
        [np.dtype(np.float64)],
        [z.shape],
        ["z"],
        make_initial_point_fn=initial,
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # Later versions rename the low-rank flag.
        sampler = nutpie.sample(
            model,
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
        raw = _wait(sampler, stop)
    except RuntimeError as error:
        raise errors[0] if errors else FitError(f"NUTS could not go on: {error}") from None
    if errors:
        raise errors[0]
    return _read_trace(raw, len(z))


def _wait(sampler: Any, stop: threading.Event) -> Any:
    while not stop.is_set():
        try:
            return sampler.wait(timeout=0.1)
        except TimeoutError:
            continue
    return sampler.abort()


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
