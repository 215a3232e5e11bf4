"""Microcanonical Langevin Monte Carlo (Robnik, De Luca, Silverstein and Seljak).

The velocity u has unit length. The gradient turns it, and never speeds it up:

    dz = u dt,    du = (I − u uᵀ) ∇log p(z) dt / (d − 1) + noise.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyrouq.compiler import Density, compile_gradient
from pyrouq.core.settings import require_counts, require_positive
from pyrouq.data.limits import require_room_for_draws
from pyrouq.errors import FitError
from pyrouq.inference.chains import Chains, Segment, Snapshot
from pyrouq.inference.mcmc.sampler import Sampler, Samples, report_stuck, stuck_chains
from pyrouq.inference.method import Run
from pyrouq.inference.optimize import find_modes, net_starts
from pyrouq.protocols.abilities import row_cost

_MIN_DIM = 3
"""The dynamics need room to turn in, so a smaller model is padded with N(0, 1) coordinates."""

# A step whose squared energy error is this many times the target is a divergence, and is
# rejected like one that is not finite.
_DIVERGENCE = 1e3
_MAX_ERROR_RATIO = 30.0

_WINDOWS = 5  # Of warm-up.
_WINDOW_DRAWS = 100
# A net's chains mix in proportion to their step size, which is a hundred times longer on noisy data
# than on precise data. Past this one, the default run is shortened, to no less than this share.
_AMPLE_STEP, _LEAST_SHARE = 0.3, 0.4
_RECORDED, _SUMS = ("position", "log_prob", "step_size"), ("error", "rejected")


class State(NamedTuple):
    """One chain, half-way through a leapfrog step: the gradient at `z` completes it."""

    z: Tensor
    proposal: Tensor  # z and its padding.
    velocity: Tensor
    kinetic: Tensor  # The change of kinetic energy in the first half of the step.
    position: Tensor  # The last accepted point, its log density and its gradient.
    log_prob: Tensor
    gradient: Tensor
    scale: Tensor  # The preconditioner: a vector of sds, or a Cholesky factor.
    step_size: Tensor
    length: Tensor  # L, the momentum decoherence length.
    target: Tensor  # The wanted variance of the energy error, per dimension.
    tuning_rate: Tensor
    error: Tensor  # Running sums of the squared energy error per dimension, and of rejections.
    rejected: Tensor


def init(z: Tensor, scale: Tensor, step_size: float, length: float, target: float) -> State:
    """Chains at the rows of `z`, with random velocities."""
    position = torch.cat([z, torch.randn(len(z), scale.shape[-1] - z.shape[1], dtype=z.dtype)], 1)
    velocity = torch.nn.functional.normalize(torch.randn_like(position), dim=1)

    def each(value: float) -> Tensor:
        return z.new_full((len(z),), value)

    return State(
        z.clone(),
        position.clone(),
        velocity,
        each(0),
        position,
        each(torch.nan).double(),
        torch.zeros_like(position),
        scale.expand(len(z), *scale.shape).clone(),
        *map(each, (step_size, length, target, 0, 0, 0)),
    )


def update_velocity(velocity: Tensor, force: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
    """The exact velocity after this time under a constant force, and its change of energy."""
    d = len(velocity)
    strength = (force**2).sum().sqrt().double() + 1e-20
    cosine = ((velocity * force).sum() / strength).clamp(-1 + 1e-6, 1)
    # These few numbers are float64, as the energy is a small difference times the dimension.
    delta = time * strength / (d - 1)
    zeta = torch.exp(-delta)
    along = (1 - zeta) * (1 + zeta + cosine * (1 - zeta))
    norm = 1 + cosine + (1 - cosine) * zeta**2
    turned = force * (along / (strength * norm)) + velocity * (2 * zeta / norm)
    return turned, ((d - 1) * (delta + (norm / 2).log())).to(velocity.dtype)


def step(state: State, log_prob: Tensor, gradient: Tensor, noise: Tensor) -> State:
    """Finish a leapfrog step, tune, refresh the velocity in part, and begin the next step."""
    d, n = len(state.position), len(state.z)
    if d > n:
        padding = state.proposal[n:]
        log_prob, gradient = log_prob - (padding**2).sum() / 2, torch.cat([gradient, -padding])

    def scaled(vector: Tensor, transpose: bool = False) -> Tensor:
        if state.scale.ndim == 1:
            return state.scale * vector
        return (state.scale.T if transpose else state.scale) @ vector

    velocity, kinetic = update_velocity(state.velocity, scaled(gradient, True), state.step_size / 2)
    energy_error = state.kinetic + kinetic - (log_prob - state.log_prob).to(kinetic.dtype)
    first = state.log_prob.isnan()  # There is no earlier point to compare with.
    error = (energy_error**2 / d).where(~first, state.target)
    accepted = (error < _DIVERGENCE * state.target) & (log_prob + kinetic).isfinite()
    position = state.proposal.where(accepted, state.position)
    log_prob = log_prob.where(accepted, state.log_prob)
    gradient = gradient.where(accepted, state.gradient)

    # Robbins–Monro on log ε, towards a mean squared error that equals the target.
    ratio = (error / state.target).where(accepted, _MAX_ERROR_RATIO).clamp_max(_MAX_ERROR_RATIO)
    step_size = state.step_size * torch.exp(state.tuning_rate * (1 - ratio))
    step_size = torch.minimum(step_size, state.length / 2)

    # A rejected step starts again in a wholly new direction.
    noise_sd = ((torch.exp(2 * step_size / state.length) - 1) / d).sqrt()
    velocity = velocity.where(accepted, 0.0) + noise_sd * noise
    velocity = velocity * (velocity**2).sum().rsqrt()

    velocity, kinetic = update_velocity(velocity, scaled(gradient, True), step_size / 2)
    proposal = position + step_size * scaled(velocity)
    return state._replace(
        z=proposal[:n],
        proposal=proposal,
        velocity=velocity,
        kinetic=kinetic,
        position=position,
        log_prob=log_prob,
        gradient=gradient,
        step_size=step_size,
        error=state.error + error.where(accepted, 0.0),
        rejected=state.rejected + ~accepted,
    )


@dataclass(frozen=True)
class MCLMC(Sampler, stored_as="inference.MCLMC"):
    """Microcanonical Langevin chains, each started from its own MAP fit.

    The sampler is that of Robnik et al. (2023), and its use on nets follows Sommer et al. (2025).
    It has no accept step, so its draws carry a bias, which `energy_error` bounds. On a net,
    each chain also stays near its own mode. `NUTS` is the exact reference.

    Parameters
    ----------
    chains
        By default 16 for a net, or 8 or 6 where its gradient is costly, and 4 for other models.
    draws, thin
        The draws that each chain keeps, and the steps from one to the next.
    warmup
        The steps before that, which tune the step size and a preconditioner. On a net, the
        defaults of `warmup` and `thin` are shortened where the tuned step is long.
    energy_error
        The variance of one step's energy error, per dimension, that the step size is tuned to.
        Lower is more exact, and slower to mix.
    length
        The distance over which a chain forgets its direction.

    Examples
    --------
    >>> import pyro, pyro.distributions as dist, pyrouq as uq
    >>> def model():
    ...     pyro.sample("rate", dist.Gamma(3.0, 2.0))
    >>> round(uq.fit(model, method="mclmc", seed=0).posterior["rate"].mean().item() * 2) / 2
    1.5
    """

    chains: int | None = None
    draws: int | None = None
    warmup: int | None = None
    thin: int | None = None
    energy_error: float | None = None
    length: float | None = None

    name = "mclmc"

    def __post_init__(self) -> None:
        require_counts(self, "chains", "draws", "warmup", "thin")
        require_positive(self, "energy_error", "length")

    def sample(self, density: Density, run: Run) -> Samples:
        kind, dim = density.model.kind, max(density.dim, _MIN_DIM)
        net = kind.mclmc_tuning == "explore"
        n, draws, thin = _net_sizes(density, self.chains) if net else (self.chains or 4, 1000, 20)
        draws, thin = self.draws or draws, self.thin or thin
        require_room_for_draws(n * draws, density.dim)
        warmup = self.warmup or max(draws * thin * 2 // 3 if net else draws * thin // 2, 500)
        steps = warmup + draws * thin
        gradient = compile_gradient(density, n * steps)
        if kind.warm_start:
            # Many rows are trained on in minibatches, whose steps cost far less than a chain's.
            most = 1500 * min(max(density.model.batch.n_rows // 2000, 1), 5)
            starts, evaluations = net_starts(density, n, run, min(steps, most))
        else:  # Not all the way: a mode can be a spike that holds no mass, as in a funnel.
            modes = find_modes(density, n, run, steps=15)
            starts, evaluations = modes.z, modes.evaluations
        scale = torch.eye(dim) if dim <= kind.mclmc_dense_up_to else torch.ones(dim)
        length = self.length or (10.0 if net else 1.5 * math.sqrt(dim))
        target = self.energy_error or kind.mclmc_energy_error
        state = init(starts, scale.to(starts.dtype), 0.01, length, target)

        kept: list[Snapshot] = []
        restarted: set[int] = set()
        precondition = _precondition_by_gradients if net else _precondition_by_draws
        chains = Chains(gradient, step, state, run.seeds(n), steps=steps, noise_size=dim)
        with chains, run.progress.bar("MCLMC", steps) as bar:

            def snapshots(count: int, steps: int, fields: tuple[str, ...]) -> Iterator[Snapshot]:
                """These fields after each `steps`, and their mean error and rejection rate."""
                plan = [Segment(steps, {"error": 0, "rejected": 0})] * count
                for *now, error, rejected in chains.follow(plan, (*fields, *_SUMS), run, bar):
                    yield *now, error / steps, rejected / steps

            try:
                for window in range(_WINDOWS):
                    state.tuning_rate.fill_(0.02 / 2.5**window)
                    count = min(_WINDOW_DRAWS, max(10, 10**6 // dim), -(-warmup // _WINDOWS))
                    every = -(-warmup // (_WINDOWS * count))
                    fields = ("gradient", *_RECORDED[1:]) if net else _RECORDED
                    history = _stacked(list(snapshots(count, every, fields)))
                    if window in (1, 2):
                        restarted |= _restart_stuck(state, history)
                    if window == 1 and net:
                        share = np.clip(_AMPLE_STEP / float(history[2].median()), _LEAST_SHARE, 1)
                        warmup = self.warmup or math.ceil(share * warmup)
                        thin = self.thin or math.ceil(share * thin)
                    if window < _WINDOWS - 1:
                        precondition(state, history[0][:, count // 4 :])
                state.tuning_rate.fill_(5e-4 if net else 0)
                kept.extend(snapshots(draws, thin, _RECORDED))
            except KeyboardInterrupt:
                if not kept:
                    return Samples.none()

        position, log_prob, step_size, error, rejected = _stacked(kept)
        stuck = stuck_chains(log_prob, step_size, rejected)
        if stuck.all():
            raise FitError(
                "Every MCLMC chain is stuck: most of its steps end where the density is not "
                "finite. Lower MCLMC(energy_error=...), or use method='nuts'."
            )
        stats = {
            "lp": log_prob,
            "step_size": step_size,
            "energy_error_var": error,
            "undone": rejected,
        }
        problems = report_stuck(sorted(restarted), stuck.nonzero().flatten().tolist(), n, kind)
        if (share := rejected[~stuck].mean().item()) > 0.01:
            problems += (
                f"{share:.0%} of MCLMC's steps diverged and were rejected, which biases the "
                "draws. Lower MCLMC(energy_error=...), or use method='nuts'.",
            )
        info = {
            "unadjusted": True,
            "restarted_chains": len(restarted),
            "dropped_chains": int(stuck.sum()),
            "warmup": warmup,
            "thin": thin,
            "energy_error": target,
            "length": length,
        }
        return Samples(
            position[~stuck, :, : density.dim],
            evaluations + chains.evaluations,
            {name: np.asarray(value[~stuck]) for name, value in stats.items()},
            info,
            problems,
            interrupted=len(kept) < draws,
        )


def _net_sizes(density: Density, chains: int | None) -> tuple[int, int, int]:
    """Chains, draws and thinning: more and longer chains where a gradient is cheap.

    Each chain stays in one mode, so it is their number that gives the prediction its tails.
    """
    model = density.model
    work = max(model.batch.n_rows * row_cost(model, density.dim), 1)
    chains = chains or (16 if work <= 1.3e6 else 8 if work <= 1e7 else 6)
    draws = 125 if chains <= 8 else 64
    steps = np.clip(6250 * math.sqrt(1e6 / work), 3750, 18750)
    return chains, draws, int(steps / draws)


def _stacked(snapshots: list[Snapshot]) -> list[Tensor]:
    """Each quantity as ``(chain, time, ...)``."""
    return [torch.stack(quantity, 1) for quantity in zip(*snapshots, strict=True)]


def _restart_stuck(state: State, history: list[Tensor]) -> set[int]:
    """Move each stuck chain to where a healthy one is. Its own noise soon takes it elsewhere."""
    *_, log_prob, step_size, _, rejected = (
        quantity[:, quantity.shape[1] // 2 :] for quantity in history
    )
    stuck = stuck_chains(log_prob, step_size, rejected)
    healthy = (~stuck).nonzero().flatten().tolist()
    moved = stuck.nonzero().flatten().tolist() if healthy else []
    for i, chain in enumerate(moved):
        for field in (*state, history[0]):
            field[chain] = field[healthy[i % len(healthy)]]
    return set(moved)


def _precondition_by_draws(state: State, positions: Tensor) -> None:
    """Rescale by the covariance of all chains, so that the posterior's is about I."""
    points = positions.flatten(0, 1).double()
    if len(points) < 20:
        return
    sd = points.std(0).clamp_min(1e-12)
    old, new = state.scale[0].double(), sd
    if old.ndim == 2:
        # Shrink the correlations by about their sampling error.
        trust = 1 - min(1, (len(sd) / len(points)) ** 2 + 1e-6)
        correlation = trust * torch.cov((points / sd).T) + (1 - trust) * torch.eye(len(sd))
        new = sd[:, None] * torch.linalg.cholesky(correlation)
    stretch = (
        (new / old).max() if old.ndim == 1 else torch.linalg.matrix_norm(old.inverse() @ new, 2)
    )
    state.scale.copy_(new.expand_as(state.scale))
    state.step_size.copy_((state.step_size / stretch).clamp(1e-3, 0.1))
    state.proposal.copy_(state.position)
    state.z.copy_(state.position[:, : state.z.shape[1]])
    state.log_prob.fill_(torch.nan)


def _precondition_by_gradients(state: State, gradients: Tensor) -> None:
    """Slow each chain of a net along the weights where its own gradient is large.

    The mean squared gradient is the mean curvature, and the stiffest weights limit the step. A
    fourth root goes half of the way: the curvature changes too fast to trust it with more.
    """
    scale = (gradients.square().mean(1) + 1).pow(-0.25)
    state.scale.copy_(scale / scale.square().mean(1, keepdim=True).sqrt())
