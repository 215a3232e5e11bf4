"""One step of microcanonical Langevin dynamics (Robnik, De Luca, Silverstein and Seljak, 2023).

The velocity u has unit length. The gradient turns it, and never speeds it up:

    dz = u dt,    du = (I − u uᵀ) ∇log p(z) dt / (d − 1) + noise.
"""

from typing import NamedTuple

import torch
from torch import Tensor

LEAST_DIM = 3
"""The dynamics need room to turn in, so a smaller model gets spare N(0, 1) coordinates."""

# A step whose squared energy error is this many times the target has left the integrator's
# range of stability, and is undone like one that is not finite.
_BLOW_UP = 1e3
_LARGEST_EXCESS = 30.0


class State(NamedTuple):
    """One chain, half-way through a leapfrog step: the gradient at `z` completes it."""

    z: Tensor
    proposal: Tensor  # z and the spare coordinates.
    velocity: Tensor
    kinetic: Tensor  # The change of kinetic energy in the first half of the step.
    position: Tensor  # The last accepted point, its log density and its gradient.
    log_prob: Tensor
    gradient: Tensor
    scale: Tensor  # The preconditioner: a vector of sds, or a Cholesky factor.
    step_size: Tensor
    length: Tensor  # L, the distance over which the velocity is forgotten.
    target: Tensor  # The wanted variance of the energy error, per dimension.
    tuning_rate: Tensor
    error: Tensor  # Running sums of the squared energy error per dimension, and of undone steps.
    rejected: Tensor


def initial(z: Tensor, scale: Tensor, step_size: float, length: float, target: float) -> State:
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


def turn(velocity: Tensor, force: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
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
        spare = state.proposal[n:]
        log_prob, gradient = log_prob - (spare**2).sum() / 2, torch.cat([gradient, -spare])

    def scaled(vector: Tensor, transpose: bool = False) -> Tensor:
        if state.scale.ndim == 1:
            return state.scale * vector
        return (state.scale.T if transpose else state.scale) @ vector

    velocity, kinetic = turn(state.velocity, scaled(gradient, True), state.step_size / 2)
    energy_error = state.kinetic + kinetic - (log_prob - state.log_prob).to(kinetic.dtype)
    first = state.log_prob.isnan()  # There is no earlier point to compare with.
    error = (energy_error**2 / d).where(~first, state.target)
    accepted = (error < _BLOW_UP * state.target) & (log_prob + kinetic).isfinite()
    position = state.proposal.where(accepted, state.position)
    log_prob = log_prob.where(accepted, state.log_prob)
    gradient = gradient.where(accepted, state.gradient)

    # Robbins–Monro on log ε, towards a mean squared error that equals the target.
    excess = (error / state.target).where(accepted, _LARGEST_EXCESS).clamp_max(_LARGEST_EXCESS)
    step_size = state.step_size * torch.exp(state.tuning_rate * (1 - excess))
    step_size = torch.minimum(step_size, state.length / 2)

    # An undone step starts again in a wholly new direction.
    kick = ((torch.exp(2 * step_size / state.length) - 1) / d).sqrt()
    velocity = velocity.where(accepted, 0.0) + kick * noise
    velocity = velocity * (velocity**2).sum().rsqrt()

    velocity, kinetic = turn(velocity, scaled(gradient, True), step_size / 2)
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
