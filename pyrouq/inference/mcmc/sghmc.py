"""Stochastic-gradient samplers (SGHMC, SGLD), for data too large for full batches."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyrouq.compiler import Density, compile_gradient
from pyrouq.core.settings import require_counts, require_positive
from pyrouq.data.limits import require_room_for_draws
from pyrouq.errors import FitError, InputError
from pyrouq.inference.chains import Chains, Segment, Snapshot
from pyrouq.inference.mcmc.rotation import Rotation
from pyrouq.inference.mcmc.sampler import Sampler, Samples, report_stuck, stuck_chains
from pyrouq.inference.method import Run
from pyrouq.inference.optimize import find_modes, net_starts
from pyrouq.protocols.abilities import row_cost

_STEPS_PER_SEGMENT, _SEGMENTS_PER_TURN = 25, 8
_LOW, _HEAT = 0.1, 0.25  # While draws are kept: the step size over its peak, and the heat.
_RECORDED = ("previous", "step_size", "log_prob", "undone")
_BUDGET = 1e12  # Multiplications in all forward passes: some minutes of one core.


class State(NamedTuple):
    """One chain. Its velocity and its running means are along its own axes."""

    z: Tensor
    previous: Tensor
    velocity: Tensor
    square: Tensor  # The running mean of the squared gradient, whose root is the mass.
    axes: Tensor
    moments: Tensor  # The running means that the next axes come from.
    forgetting: Tensor  # How fast those means move: 0 while draws are kept.
    realigning: Tensor
    step_size: Tensor
    heat: Tensor  # The most that minibatch noise may add to the temperature, which is 1.
    momentum: Tensor
    log_prob: Tensor  # Running sums of the minibatch log density, and of rejections.
    undone: Tensor

    @classmethod
    def at(cls, z: Tensor, rotation: Rotation, momentum: float) -> "State":
        """Chains at rest at the rows of `z`."""
        axes, each = rotation.identity().to(z).repeat(len(z), 1), z.new_zeros(len(z))
        settings = (each.clone() for _ in range(4))
        sums = each.double() + 0, each + 0
        vectors = z.clone(), z.clone(), z * 0, z * 0, axes, axes * 0
        return cls(*vectors, *settings, each + momentum, *sums)  # type: ignore[call-arg]


@dataclass(frozen=True)
class Dynamics:
    """One chain's step, and the upkeep of its axes."""

    rotation: Rotation

    def step(self, state: State, log_prob: Tensor, gradient: Tensor, noise: Tensor) -> State:
        """v ← βv + h ∇log p + √(2 (1 − β) h) ξ, and z ← z + v, with a step h for each axis.

        A gradient with noise of variance s² adds h s² / (2 (1 − β)) to the temperature. That
        grows with the rows and with their precision, so h is also limited by `heat`.
        """
        finite = (log_prob + gradient.sum()).isfinite()
        gradient = self.rotation.into(state.axes, gradient.where(finite, 0.0))
        square = state.square + state.forgetting * (gradient**2 - state.square)
        friction = 1 - state.momentum
        # The mass was learnt elsewhere, so clip a gradient that is far beyond those seen.
        size = (square + 1).sqrt()
        gradient = torch.maximum(torch.minimum(gradient, 10 * size), -10 * size)
        h = torch.minimum(state.step_size, 2 * state.heat / size) * friction / size
        kick = h * gradient + (2 * friction * h).sqrt() * noise
        velocity = state.momentum * state.velocity + kick
        moved = state.z + self.rotation.back(state.axes, velocity)
        moments = self.rotation.moments(gradient)
        return state._replace(
            z=moved.where(finite, state.previous),
            previous=state.z.where(finite, state.previous),
            velocity=velocity.where(finite, 0.0),
            square=square,
            moments=state.moments + state.forgetting * (moments - state.moments),
            log_prob=state.log_prob + log_prob.where(finite, 0.0),
            undone=state.undone + ~finite,
        )

    def realign(self, chains: State) -> None:
        for chain in map(State._make, zip(*chains, strict=True)):
            if chain.realigning:
                turn = self.rotation.realign(chain.axes, chain.moments)
                chain.velocity.copy_(self.rotation.into(turn, chain.velocity))
                chain.square.copy_(self.rotation.into(turn**2, chain.square))


@dataclass(frozen=True)
class SGHMC(Sampler, stored_as="inference.SGHMC"):
    """Stochastic-gradient Hamiltonian Monte Carlo with a cyclical step size.

    The dynamics are those of Chen, Fox and Guestrin (2014), and the cycles those of Zhang et al.
    (2020). Chains start from their own MAP fits. Each cycle begins with long steps, which explore
    and learn a mass, and ends with short ones, where the draws are kept. The mass is diagonal along
    each weight matrix's own principal axes. Minibatch noise is not corrected for, but the last
    steps are short enough for it to add only about a quarter to the posterior's variance.

    Where the defaults would take over 10¹² multiplications, as on images, they become 4 chains,
    batches of 64, and as many steps as that budget allows, but at least 2,000.

    Parameters
    ----------
    chains, draws
        By default 8 chains of 60 draws for a net, and 4 of 500 otherwise.
    steps
        For each chain: by default 250 passes over the data, from 20,000 to 100,000 steps.
    cycles
        How often the step size rises and falls. By default once for a net, which gains more from
        one slow cooling and has its chains for other modes, and 4 times otherwise.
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
    cycles: int | None = None
    batch_size: int | None = None
    step_size: float | None = None
    momentum: float = 0.95

    name = "sghmc"
    least_streamed_steps = 20_000

    def __post_init__(self) -> None:
        require_counts(self, "chains", "draws", "steps", "cycles", "batch_size")
        require_positive(self, "step_size")
        if not (isinstance(self.momentum, Real) and 0 <= self.momentum < 1):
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
        dynamics = Dynamics(Rotation.of(density.layout.shapes))
        state = State.at(z, dynamics.rotation, self.momentum)
        peak, cycles = self.step_size or kind.sghmc_step_size, self.cycles or kind.sghmc_cycles
        stream = density.model.stream
        epoch = (stream.n_rows if stream else density.model.batch.n_rows) / gradient.rows
        # A chain takes epoch / (2 heat) steps to forget where it was, and needs to do so often.
        cold = max(_HEAT, 25 * epoch / steps)
        hot = max(epoch / 4, 10 * cold)

        kept: list[Snapshot] = []
        options: dict[str, Any] = {"noise_size": density.dim, "after_segment": dynamics.realign}
        chains = Chains(gradient, dynamics.step, state, run.seeds(n), steps=steps, **options)
        # With no step, these measure the axes and then the mass.
        plan = [Segment(20, {"forgetting": 0.1, "realigning": first}, False) for first in (1, 0)]
        for i, (count, height, keep) in enumerate(_schedule(steps, draws, cycles)):
            values = {
                "step_size": peak * (_LOW + (1 - _LOW) * height),
                "heat": cold * (hot / cold) ** height,
                "forgetting": 0 if keep else 0.002,
                "realigning": not keep and i % _SEGMENTS_PER_TURN == 0,
            }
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
        settings = {
            "steps": steps,
            "batch_size": gradient.rows,
            "step_size": peak,
            "cycles": cycles,
        }
        return Samples(
            z[~stuck],
            evaluations + chains.evaluations,
            {"lp": log_prob[~stuck].numpy(), "step_size": step_size[~stuck].numpy()},
            {"unadjusted": True, "dropped_chains": int(stuck.sum()), **settings},
            report_stuck([], stuck.nonzero().flatten().tolist(), n, kind),
            interrupted=len(kept) < draws,
        )


def _schedule(steps: int, draws: int, cycles: int) -> list[tuple[int, float, bool]]:
    """Segments of (steps, height from 1 to 0, whether a draw is kept at the end).

    In each cycle the height falls along half a cosine for 60% of the time, and then stays at 0.
    """
    plan, cycles = [], min(cycles, draws)
    falling = max(1, round(0.6 * steps / cycles / _STEPS_PER_SEGMENT))
    for cycle in range(cycles):
        for i in range(falling):
            height = (1 + math.cos(math.pi * (i + 1) / falling)) / 2
            plan.append((_STEPS_PER_SEGMENT, height, False))
        plan += [(max(1, round(0.4 * steps / draws)), 0.0, True)] * len(range(cycle, draws, cycles))
    return plan
