"""The No-U-Turn sampler: its settings, and the driver that runs a chain by nutpie.

Every name of nutpie's undocumented interface that pyrouq uses is in this module.
"""

import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
import pyro.infer

from pyrouq.compiler import Density, Gradient, compile_gradient
from pyrouq.core.settings import require_counts, require_one_of, require_positive
from pyrouq.data.limits import require_room_for_draws
from pyrouq.errors import FitError
from pyrouq.inference.mcmc.hmc import pyro_chain
from pyrouq.inference.mcmc.parallel import Chain, run_chains
from pyrouq.inference.mcmc.sampler import Sampler, Samples
from pyrouq.inference.method import Run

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


@dataclass(frozen=True)
class NUTS(Sampler, stored_as="inference.NUTS"):
    """The No-U-Turn sampler (Hoffman and Gelman, 2014): slow on nets, and the exact reference.

    Parameters
    ----------
    chains, draws, warmup
        By default 4 chains of 1,000 draws after 1,000 of warm-up. On a net a draw takes about
        1,000 gradients, so chains start from separate MAP fits, and take 200 after 200.
    target_accept
        Raise it, towards 1, against divergences.
    max_tree_depth
        A draw takes at most 2 to this power of gradients.
    backend
        "nutpie", or "pyro" for Pyro's own kernel. Both use the same checked gradient.

    Examples
    --------
    >>> import pyro, pyro.distributions as dist, pyrouq as uq
    >>> def model():
    ...     pyro.sample("rate", dist.Gamma(3.0, 2.0))
    >>> fit = uq.fit(model, method=uq.NUTS(chains=2), seed=0)
    >>> round(fit.posterior["rate"].mean().item() * 2) / 2
    1.5
    """

    chains: int = 4
    draws: int | None = None
    warmup: int | None = None
    target_accept: float = 0.85
    max_tree_depth: int = 10
    backend: Literal["nutpie", "pyro"] = "nutpie"

    name = "nuts"

    def __post_init__(self) -> None:
        require_counts(self, "chains", "draws", "warmup", "max_tree_depth")
        require_positive(self, "target_accept", below=1)
        require_one_of(self, "backend", ["nutpie", "pyro"])

    def sample(self, density: Density, run: Run) -> Samples:
        kind = density.model.kind
        draws, warmup = self.draws or kind.nuts_draws, self.warmup or kind.nuts_draws
        require_room_for_draws(self.chains * draws, density.dim)
        steps_per_draw = min(2**self.max_tree_depth, kind.nuts_steps)
        gradient = compile_gradient(density, self.chains * (draws + warmup) * steps_per_draw)
        dense = 1 < density.dim <= kind.dense_mass_up_to
        driver = partial(self._driver(dense), draws=draws, warmup=warmup)
        threaded = self.backend == "nutpie"
        return run_chains(driver, gradient, self.chains, run, "NUTS", draws + warmup, threaded)

    def _driver(self, dense: bool) -> Callable[..., Chain]:
        accept, depth = self.target_accept, self.max_tree_depth
        if self.backend == "nutpie":
            return partial(_nutpie_chain, target_accept=accept, max_tree_depth=depth, dense=dense)
        kernel = partial(
            pyro.infer.NUTS, target_accept_prob=accept, max_tree_depth=depth, full_mass=dense
        )
        return partial(pyro_chain, make_kernel=kernel)


def _nutpie_chain(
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
