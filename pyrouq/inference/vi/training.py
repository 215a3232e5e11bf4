"""Maximising the ELBO: Adam's schedule, and when to stop."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from pyrouq.compiler import GradientKernel
from pyrouq.errors import FitError
from pyrouq.inference.method import Run
from pyrouq.inference.optimize import Adam
from pyrouq.inference.vi.elbo import Elbo

_LEAST_WINDOWS = 4  # In each of the two spans that are compared.


@dataclass(frozen=True)
class Schedule:
    """A constant rate, and then a fall to zero that takes half as long again.

    Attributes
    ----------
    steps
        With None, the first part lasts until the loss stops falling, or `limit` is in sight.
    tolerance
        A fall of fewer nats than this does not count.
    window
        The steps between checks of the loss.
    warmup
        The steps over which the weight of the KL term rises from zero to `temperature`.
    """

    steps: int | None
    limit: int
    rate: float
    tolerance: float
    window: int = 50
    particles: int = 1
    warmup: int = 0
    temperature: float = 1.0


@dataclass(frozen=True)
class Trained:
    """`z` is averaged over the last steps. `skipped` is the share of those that were not finite."""

    z: Tensor
    losses: np.ndarray
    steps: int
    converged: bool
    skipped: float


@dataclass(frozen=True)
class Problem:
    """A compiled ELBO that can be trained more than once. `first` is where its vector starts."""

    elbo: Elbo
    gradient: GradientKernel
    first: Tensor
    run: Run

    def train(self, schedule: Schedule) -> Trained:
        """Maximise the ELBO from `first`, or from where the checkpoint has got to."""
        gradient, z, run, kl_weight = self.gradient, self.first, self.run, self.elbo.kl_weight
        slot = run.checkpoint.slot(schedule)
        at = _Record(**{k: v.tolist() for k, v in slot.saved.items() if k in vars(_Record())})
        options = {"steps": gradient.calls, "particles": schedule.particles, "taken": at.done}
        optimizer = Adam(gradient, z[None], [run.seed], **options)
        sum_z = torch.zeros_like(z, dtype=torch.float64)
        adam = optimizer.state
        state = adam._asdict() | {"sum_z": sum_z, "kl_weight": kl_weight}
        slot.restore_state(state)
        total = schedule.steps or schedule.limit
        window = max(1, min(schedule.window, total // 24))

        def save() -> None:
            slot.save_state(state, **{k: v for k, v in vars(at).items() if v is not None})

        def advance(count: int, rate: float) -> None:
            if slot.due:
                save()
            at.done += count
            kl_weight.fill_(schedule.temperature * min(1, at.done / (schedule.warmup + 1)))
            rate *= min(1, at.done / (2 * window))
            optimizer.advance(count, rate=rate, total_steps=0, total_log_prob=0, total_z=0)
            at.losses.append(float(-adam.total_log_prob / adam.total_steps))
            bar.update(count)
            if len(at.losses) >= 3 and not np.isfinite(at.losses[-3:]).any():
                raise FitError(
                    "The ELBO is not finite. Lower SVI(learning_rate=...), and check that the "
                    "guide gives only values that the model allows."
                )

        with optimizer, run.progress.bar("SVI", schedule.steps) as bar:
            bar.update(at.done)
            while at.turn is None:
                if at.done + window > 2 * total // 3 or (at.converged and schedule.steps is None):
                    at.turn = at.done
                else:
                    advance(window, schedule.rate)
                    losses = at.losses[math.ceil(schedule.warmup / window) :]
                    at.converged = has_levelled(losses, schedule.tolerance, not schedule.steps)
            last = schedule.steps or at.turn + max(at.turn // 2, 12 * window)
            while at.done < last:
                left = (last - at.done) / (last - at.turn)
                advance(count := min(window, last - at.done), schedule.rate * left**2)
                if left <= 0.6 or at.done == last:
                    sum_z += adam.total_z[0]
                    at.kept, at.tried = at.kept + float(adam.total_steps), at.tried + count
        if not at.kept:
            raise FitError(
                "The ELBO was not finite in the last steps. Lower SVI(learning_rate=...)."
            )
        save()
        mean = (sum_z / at.kept).to(z.dtype)
        return Trained(mean, np.array(at.losses), at.done, at.converged, 1 - at.kept / at.tried)

    def points(self, z: Tensor) -> dict[str, Tensor]:
        names = self.elbo.model.points.initial()
        return {name: value for name, value in self.elbo.layout.split(z).items() if name in names}

    def draws(self, z: Tensor, count: int) -> dict[str, Tensor]:
        """``(draw, ...)`` for latent and point sites, with the same noise on every call."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.run.seed)
            latents = self.elbo.sample(self.elbo.layout.split(z), count)
        return latents | {k: v.expand(count, *v.shape) for k, v in self.points(z).items()}


@dataclass
class _Record:
    """Training's progress, as a checkpoint keeps it. At step `turn` the rate began to fall."""

    done: int = 0
    turn: int | None = None
    converged: bool = False
    kept: float = 0.0
    tried: int = 0
    losses: list[float] = field(default_factory=list)


def has_levelled(losses: Sequence[float], tolerance: float, may_go_on: bool) -> bool:
    """Whether the last quarter is no lower than the one before, so that a slow fall shows too.

    While training may go on, a doubt costs only time. A final verdict needs a fall beyond chance.
    """
    size = max(_LEAST_WINDOWS, len(losses) // 4)
    if len(losses) < 2 * size:
        return False
    before, after = np.array(losses[-2 * size :]).reshape(2, size)
    noise = np.median(np.abs(np.diff(after))) * (2 / size) ** 0.5
    return bool(np.median(before) - np.median(after) < tolerance + (1 if may_go_on else 3) * noise)
