"""One chain by a kernel of Pyro's own, on our checked gradient."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyrouq.compiler import Gradient
from pyrouq.inference.mcmc.nutpie_driver import Chain


def run_chain(
    gradient: Gradient,
    seed: int,
    make_kernel: Callable[..., Any],
    *,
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
            ctx.slope = -gradient.grad[0].nan_to_num(0.0, 0.0, 0.0)
            return -gradient.value[0].nan_to_num(-torch.inf, -torch.inf, -torch.inf).to(z.dtype)

        @staticmethod
        def backward(ctx: Any, *upstream: Tensor) -> Tensor:
            return upstream[0] * ctx.slope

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
