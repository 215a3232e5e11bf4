"""Stochastic-gradient samplers (SGHMC, SGLD), for data too large for full batches."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyrouq.compiler import Density, compile_gradient
from pyrouq.core.settings import require_counts, require_positive
from pyrouq.data.limits import require_room_for_draws
from pyrouq.errors import FitError, InputError
from pyrouq.inference.chains import Chains, Segment, Snapshot
from pyrouq.inference.mcmc.sampler import Sampler, Samples, report_stuck, stuck_chains
from pyrouq.inference.method import Run
from pyrouq.inference.optimize import find_modes, net_starts
from pyrouq.protocols.abilities import row_cost

_STEPS_PER_SEGMENT = 25
_RECORDED = ("previous", "step_size", "log_prob", "undone")
_BUDGET = 1e12  # Multiplications in all forward passes: some minutes of one core.


class State(NamedTuple):
    z: Tensor
    previous: Tensor
    velocity: Tensor
    square: Tensor  # The running mean of the squared gradient, whose root is the mass.
    forgetting: Tensor  # How fast that mean moves: 0 while draws are kept.
    step_size: Tensor
    momentum: Tensor
    log_prob: Tensor  # Running sums of the minibatch log density, and of rejections.
    undone: Tensor


def step(state: State, log_prob: Tensor, gradient: Tensor, noise: Tensor) -> State:
    """v ← βv + h ∇log p + √(2 (1 − β) h) ξ, and z ← z + v, with a step h for each coordinate."""
    finite = (log_prob + gradient.sum()).isfinite()
    gradient = gradient.where(finite, 0.0)
    square = state.square + state.forgetting * (gradient**2 - state.square)
    friction = 1 - state.momentum
    # The mass was learnt elsewhere, so clip a gradient that is far beyond those seen.
    size = (square + 1).sqrt()
    gradient = torch.maximum(torch.minimum(gradient, 10 * size), -10 * size)
    h = state.step_size * friction / size
    velocity = state.momentum * state.velocity + h * gradient + (2 * friction * h).sqrt() * noise
    return state._replace(
        z=torch.where(finite, state.z + velocity, state.previous),
        previous=state.z.where(finite, state.previous),
        velocity=velocity.where(finite, 0.0),
        square=square,
        log_prob=state.log_prob + log_prob.where(finite, 0.0),
        undone=state.undone + ~finite,
    )


@dataclass(frozen=True)
class SGHMC(Sampler, stored_as="inference.SGHMC"):
    """Stochastic-gradient Hamiltonian Monte Carlo with a cyclical step size.

    The dynamics are those of Chen, Fox and Guestrin (2014), and the cycles those of Zhang et al.
    (2020). Chains start from their own MAP fits. Each cycle begins with long steps, which explore
    and learn a diagonal mass, and ends with short ones, where the draws are kept. Minibatch noise
    is not corrected for, so the posterior comes out somewhat too wide.

    Where the defaults would take over 10¹² multiplications, as on images, they become 4 chains,
    batches of 64, and as many steps as that budget allows, but at least 2,000.

    Parameters
    ----------
    chains, draws
        By default 8 chains of 60 draws for a net, and 4 of 500 otherwise.
    steps
        For each chain: by default 250 passes over the data, from 20,000 to 100,000 steps.
    cycles
        How often the step size rises and falls.
    batch_size
        The rows behind each gradient, by default 240. A model with coupled rows uses all of them.
    step_size
        The greatest one, in the sense of Adam's learning rate.
    momentum
        The share of the velocity that survives a step. 0 gives stochastic-gradient Langevin
        dynamics, SGLD (Welling and Teh, 2011).

    Examples
    --------
    >>> import pyrouq as uq
    >>> sgld = uq.SGHMC(momentum=0.0, batch_size=512)
    """

    chains: int | None = None
    draws: int | None = None
    steps: int | None = None
    cycles: int = 4
    batch_size: int | None = None
    step_size: float | None = None
    momentum: float = 0.95

    name = "sghmc"
    least_streamed_steps = 20_000

    def __post_init__(self) -> None:
        require_counts(self, "chains", "draws", "steps", "cycles", "batch_size")
        require_positive(self, "step_size")
        if not 0 <= self.momentum < 1:
            raise InputError(f"SGHMC(momentum={self.momentum!r}): it must be from 0 to under 1.")

    def sizes(self, density: Density) -> tuple[int, int, int]:
        """The chains, the steps of each and the rows in a batch, with the defaults filled in."""
        model = density.model
        cost = row_cost(model, density.dim)
        chains, rows = self.chains or model.kind.sghmc_chains, self.batch_size or 240
        steps = int(np.clip(250 * model.batch.n_rows // rows, 20_000, 100_000))
        if chains * steps * rows * cost > _BUDGET:
            chains, rows = self.chains or 4, self.batch_size or 64
            steps = int(np.clip(_BUDGET / (chains * rows * cost), 2_000, steps))
        return chains, self.steps or steps, rows

    def sample(self, density: Density, run: Run) -> Samples:
        kind = density.model.kind
        (n, steps, batch_size), draws = self.sizes(density), self.draws or kind.sghmc_draws
        require_room_for_draws(n * draws, density.dim)
        gradient = compile_gradient(density, n * steps, batch_size)
        if kind.warm_start:
            z, evaluations = net_starts(density, n, run, -(-steps // 10), batch_size)
        else:
            modes = find_modes(density, n, run, steps=-(-steps // 10), batch_size=batch_size)
            z, evaluations = modes.z, modes.evaluations
        each = z.new_zeros(n)
        fields = z.clone(), z.clone(), z * 0, z * 0, each + 0, each + 0, each + self.momentum
        state = State(*fields, each.double() + 0, each + 0)
        peak = self.step_size or kind.sghmc_step_size

        kept: list[Snapshot] = []
        chains = Chains(gradient, step, state, run.seeds(n), steps=steps, noise_size=density.dim)
        plan = [Segment(20, {"forgetting": 0.2}, False)]  # With no step, this measures the mass.
        for count, height, keep in _schedule(steps, draws, self.cycles):
            values = {"step_size": peak * height, "forgetting": 0 if keep else 0.002}
            plan.append(Segment(count, values | {"log_prob": 0, "undone": 0}, keep))
        counts = [segment.steps for segment in plan if segment.keep]
        with chains, run.progress.bar("SGHMC", sum(segment.steps for segment in plan)) as bar:
            try:
                snapshots = chains.follow(plan, _RECORDED, run, bar)
                for (*now, log_prob, rejected), count in zip(snapshots, counts, strict=True):
                    kept.append((*now, log_prob / count, rejected / count))
            except KeyboardInterrupt:
                if not kept:
                    return Samples.none()

        z, step_size, log_prob, rejected = (torch.stack(q, 1) for q in zip(*kept, strict=True))
        stuck = stuck_chains(log_prob, step_size, rejected)
        if stuck.all():
            raise FitError("Every SGHMC chain diverged. Lower SGHMC(step_size=...).")
        return Samples(
            z[~stuck],
            evaluations + chains.evaluations,
            {"lp": log_prob[~stuck].numpy(), "step_size": step_size[~stuck].numpy()},
            {"unadjusted": True, "dropped_chains": int(stuck.sum()), "batch_size": gradient.rows},
            report_stuck([], stuck.nonzero().flatten().tolist(), n, kind),
            interrupted=len(kept) < draws,
        )


def _schedule(steps: int, draws: int, cycles: int) -> list[tuple[int, float, bool]]:
    """Segments of (steps, step size over its peak, whether a draw is kept at the end).

    In each cycle the step size falls along half a cosine for 60% of the time, and then stays low.
    """
    plan, low, cycles = [], 0.1, min(cycles, draws)
    falling = max(1, round(0.6 * steps / cycles / _STEPS_PER_SEGMENT))
    for cycle in range(cycles):
        for i in range(falling):
            height = low + (1 - low) * (1 + math.cos(math.pi * (i + 1) / falling)) / 2
            plan.append((_STEPS_PER_SEGMENT, height, False))
        plan += [(max(1, round(0.4 * steps / draws)), low, True)] * len(range(cycle, draws, cycles))
    return plan
