"""Hamiltonian Monte Carlo, and the driver of Pyro's own kernels on our compiled gradient."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyro.infer
import torch
from torch import Tensor

from pyrouq.compiler import Density, Gradient, compile_gradient
from pyrouq.core.settings import require_counts, require_positive
from pyrouq.data.limits import require_room_for_draws
from pyrouq.inference.mcmc.parallel import Chain, run_chains
from pyrouq.inference.mcmc.sampler import Sampler, Samples
from pyrouq.inference.method import Run


@dataclass(frozen=True)
class HMC(Sampler, stored_as="inference.HMC"):
    """Hamiltonian Monte Carlo (Duane et al. 1987; Neal 2011), by Pyro's kernel on our gradient.

    It is here to be compared: `NUTS` chooses the path's length itself, and is faster.

    Parameters
    ----------
    chains, draws, warmup
        By default 4 chains of 1,000 draws after 500 of warm-up, or on a net 200 after 200.
    leapfrog_steps
        The mean number in a draw; each takes from 1 to twice that. By default 5, or 100 on a net.
    step_size
        By default it is adapted in warm-up, to reach `target_accept`. The mass matrix always is.

    Examples
    --------
    >>> import pyro, pyro.distributions as dist, pyrouq as uq
    >>> def model():
    ...     pyro.sample("level", dist.Normal(3.0, 1.0))
    >>> fit = uq.fit(model, method=uq.HMC(chains=1, draws=100, warmup=50), seed=0)
    >>> round(fit.posterior["level"].mean().item())
    3
    """

    chains: int = 4
    draws: int | None = None
    warmup: int | None = None
    leapfrog_steps: int | None = None
    step_size: float | None = None
    target_accept: float = 0.8

    name = "hmc"
    accepts_or_rejects = True

    def __post_init__(self) -> None:
        require_counts(self, "chains", "draws", "warmup", "leapfrog_steps")
        require_positive(self, "step_size")
        require_positive(self, "target_accept", below=1)

    def sample(self, density: Density, run: Run) -> Samples:
        kind = density.model.kind
        draws, warmup = self.draws or kind.hmc_draws, self.warmup or kind.hmc_warmup
        steps = self.leapfrog_steps or kind.hmc_leapfrog_steps
        require_room_for_draws(self.chains * draws, density.dim)
        gradient = compile_gradient(density, self.chains * (draws + warmup) * steps)
        kernel = partial(
            _JitteredHMC,
            steps,
            step_size=self.step_size or 0.1,
            adapt_step_size=self.step_size is None,
            target_accept_prob=self.target_accept,
            full_mass=1 < density.dim <= kind.dense_mass_up_to,
        )
        driver = partial(pyro_chain, make_kernel=kernel, draws=draws, warmup=warmup)
        found = run_chains(driver, gradient, self.chains, run, "HMC", draws + warmup)
        return replace(found, info=found.info | {"warmup": warmup, "leapfrog_steps": steps})


class _JitteredHMC(pyro.infer.HMC):
    """Pyro's kernel with a random number of steps.

    Pyro fixes the path's length, so a small trial step can cost millions of gradients, and a length
    near a whole orbit returns to where it began.
    """

    def __init__(self, leapfrog_steps: int, **options: Any) -> None:
        super().__init__(**options)
        self.leapfrog_steps = leapfrog_steps

    @property
    def num_steps(self) -> int:
        return int(torch.randint(1, 2 * self.leapfrog_steps, ()))


def pyro_chain(
    gradient: Gradient,
    seed: int,
    *,
    make_kernel: Callable[..., Any],
    draws: int,
    warmup: int,
    on_draw: Callable[[], Any],
    stop: threading.Event,
) -> Chain:
    """Sample from ``gradient.z[0]`` with ``make_kernel(potential_fn=...)``, an HMC or a NUTS."""
    evaluations = 0

    class Potential(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, z: Tensor) -> Tensor:
            nonlocal evaluations
            evaluations += 1
            gradient.z[0] = z
            gradient.evaluate()
            ctx.grad = -gradient.grad[0].nan_to_num(0.0, 0.0, 0.0)
            return -gradient.value[0].nan_to_num(-torch.inf, -torch.inf, -torch.inf).to(z.dtype)

        @staticmethod
        def backward(ctx: Any, *upstream: Tensor) -> Tensor:
            return upstream[0] * ctx.grad

    kernel = make_kernel(potential_fn=lambda state: Potential.apply(state["z"]))
    kernel.initial_params = state = {"z": gradient.z[0].clone()}
    kept, rows, divergences = [], [], 0
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        kernel.setup(warmup)
        try:
            for index in range(warmup + draws):
                before = evaluations
                state = kernel.sample(state)
                on_draw()
                if index >= warmup:
                    diverged = len(kernel.diagnostics()["divergences"]) > divergences
                    divergences, steps = divergences + diverged, evaluations - before
                    lp = -float(Potential.apply(state["z"].detach()))
                    rows.append((diverged, steps, kernel.step_size, lp))
                    kept.append(state["z"].detach().numpy().copy())
        except KeyboardInterrupt:
            stop.set()
    table = np.array(
        rows[: len(kept)],
        dtype=[("diverging", bool), ("n_steps", int), ("step_size", float), ("lp", float)],
    )
    stats = {name: table[name].copy() for name in table.dtype.names or ()}
    return Chain(np.reshape(kept, (-1, gradient.z.shape[1])), stats, evaluations)
