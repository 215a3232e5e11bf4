"""The No-U-Turn sampler."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

import numpy as np
import pyro.infer

from pyrouq.compiler import Density, GradientKernel, compile_gradient
from pyrouq.core.settings import require_counts, require_one_of, require_positive
from pyrouq.data.limits import require_room_for_draws
from pyrouq.inference.mcmc.hmc import pyro_chain
from pyrouq.inference.mcmc.minor_modes import out_of_minor_modes
from pyrouq.inference.mcmc.nutpie_driver import nutpie_chain
from pyrouq.inference.mcmc.parallel import Chain, run_chains
from pyrouq.inference.mcmc.sampler import Sampler, Samples, starting_points
from pyrouq.inference.method import Run

# Under so many rows × unknowns, learning correlations takes longer than all the gradients do.
# From so many warm-up draws in all, it pays to look first whether there are any.
_CHEAP_GRADIENT, _LONG_WARMUP = 1000, 2000
_ROUND = 2.5  # The most that an eigenvalue of the correlations may differ from 1, as a factor.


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
    reparam
        If a Pyro function's draws diverge, and it has sites whose scale is latent, sample those
        non-centred too, and keep the run that diverges less. Results have the model's own sites.
    dense
        Whether the mass matrix learns correlations. By default it does for a small model that has
        them, and in a second run where a Pyro function's draws often diverge without.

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
    # A checkpoint knows its method by the repr, and its chains are valid whatever these are.
    reparam: bool = field(default=True, repr=False)
    dense: bool | None = field(default=None, repr=False)

    name = "nuts"
    accepts_or_rejects = True

    def __post_init__(self) -> None:
        require_counts(self, "chains", "draws", "warmup", "max_tree_depth")
        require_positive(self, "target_accept", below=1)
        require_one_of(self, "backend", ["nutpie", "pyro"])
        require_one_of(self, "reparam", [True, False])
        require_one_of(self, "dense", [None, True, False])

    def sample(self, density: Density, run: Run) -> Samples:
        kind = density.model.kind
        draws, warmup = self.draws or kind.nuts_draws, self.warmup or kind.nuts_warmup
        require_room_for_draws(self.chains * draws, density.dim)
        steps_per_draw = min(2**self.max_tree_depth, kind.nuts_steps)
        gradient = compile_gradient(density, self.chains * (draws + warmup) * steps_per_draw)
        dense, threaded = self.is_dense(density), self.backend == "nutpie"
        cheap = gradient.backend == "native" and gradient.rows * density.dim < _CHEAP_GRADIENT
        long = self.chains * warmup >= _LONG_WARMUP
        if dense and self.dense is None and threaded and cheap and long:
            dense = _is_correlated(gradient, run)
        driver = partial(self._driver(dense), draws=draws, warmup=warmup)
        length, later = draws + warmup, replace(run, seed=run.seeds(1, purpose=11)[0])
        found = out_of_minor_modes(
            run_chains(driver, gradient, self.chains, run, "NUTS", length, threaded),
            gradient,
            lambda z: run_chains(driver, gradient, len(z), later, "NUTS", length, threaded, z),
        )
        return replace(found, info=found.info | {"warmup": warmup})

    def is_dense(self, density: Density) -> bool:
        small = density.dim <= density.model.kind.dense_mass_up_to
        return density.dim > 1 and (small if self.dense is None else self.dense)

    def _driver(self, dense: bool) -> Callable[..., Chain]:
        accept, depth = self.target_accept, self.max_tree_depth
        if self.backend == "nutpie":
            return partial(nutpie_chain, target_accept=accept, max_tree_depth=depth, dense=dense)
        kernel = partial(
            pyro.infer.NUTS, target_accept_prob=accept, max_tree_depth=depth, full_mass=dense
        )
        return partial(pyro_chain, make_kernel=kernel)


def _is_correlated(gradient: GradientKernel, run: Run) -> bool:
    """By one short chain of short trajectories. Where that mixes badly, it looks correlated too."""
    start, _ = starting_points(gradient.density, 1, run)
    chain = nutpie_chain(
        gradient.bind(start),
        run.seeds(1, purpose=9)[0],
        draws=300,
        warmup=100,
        target_accept=0.8,
        max_tree_depth=3,
        dense=False,
        on_draw=lambda _: None,
        stop=threading.Event(),
    )
    if not np.ptp(chain.z, axis=0).all():
        return True
    spectrum = np.linalg.eigvalsh(np.corrcoef(chain.z.T))
    return not 1 / _ROUND < spectrum[0] <= spectrum[-1] < _ROUND
