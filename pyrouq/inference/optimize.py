"""Finding modes: Adam from many starts at once, L-BFGS to finish, and early stopping.

`Adam` is the optimiser of every method: MAP, SVI, Laplace, the ensembles and the samplers' starts.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyrouq.compiler import Density, GradientKernel, compile_gradient
from pyrouq.core.vectorize import draws_at_once, largest_tensor, map_draws
from pyrouq.inference.chains import Chains, Segment
from pyrouq.inference.holdout import Holdout, Trial, can_hold_out, reweightable
from pyrouq.inference.method import Run
from pyrouq.protocols.abilities import is_pretrained

_REPORT_EVERY = 50
_STEPS_PER_CHECK, _PATIENCE = 50, 6  # Of early stopping.
_ROWS_PER_WEIGHT = 5


@dataclass(frozen=True)
class Modes:
    """Where each start ended: `z` ``(start, dim)``, and `losses` ``(time, start)``."""

    z: Tensor
    losses: np.ndarray
    evaluations: int
    converged: bool = True
    settings: dict[str, Any] = field(default_factory=dict)


class AdamState(NamedTuple):
    """Each field is ``(start, ...)``. The totals are over the steps whose density was finite."""

    z: Tensor
    previous: Tensor  # The last z with a finite density, and `log_prob` is that density.
    log_prob: Tensor
    mean: Tensor  # Running moments of the gradient.
    square: Tensor
    count: Tensor  # type: ignore[assignment]
    rate: Tensor
    total_steps: Tensor
    total_log_prob: Tensor
    total_z: Tensor

    @classmethod
    def at(cls, z: Tensor) -> "AdamState":
        """At rest on a copy of ``(start, dim)``, with a rate of zero."""
        mean, square, total_z = (torch.zeros_like(z) for _ in range(3))
        count, rate, steps = (z.new_zeros(len(z)) for _ in range(3))
        total = z.new_zeros(len(z), dtype=torch.float64)
        moments = mean, square, count
        return cls(z.clone(), z.clone(), total - torch.inf, *moments, rate, steps, total, total_z)


def adam_step(state: AdamState, log_prob: Tensor, grad: Tensor, _: Tensor) -> AdamState:
    """One step uphill (Kingma and Ba, 2015). Where the density is not finite, half a step back."""
    finite = (log_prob + grad.sum()).isfinite()
    grad, count = grad.where(finite, 0.0), state.count + 1
    mean = 0.9 * state.mean.where(finite, 0.0) + 0.1 * grad
    square = 0.99 * state.square + 0.01 * grad**2
    rate = state.rate * (1 - 0.99**count).sqrt() / (1 - 0.9**count)
    uphill = state.z + rate * mean / (square.sqrt() + 1e-8)
    return AdamState(
        z=uphill.where(finite, (state.z + state.previous) / 2),
        previous=state.z.where(finite, state.previous),
        log_prob=log_prob.where(finite, state.log_prob),
        mean=mean,
        square=square,
        count=count,
        rate=state.rate,
        total_steps=state.total_steps + finite,
        total_log_prob=state.total_log_prob + log_prob.where(finite, 0.0),
        total_z=state.total_z + state.z * finite,
    )


class Adam(Chains[AdamState]):
    """Ascent from each row of `z`, as in ``advance(steps, rate=0.01)``. `options` are `Chains`'."""

    def __init__(
        self, gradient: GradientKernel, z: Tensor, seeds: Sequence[int], **options: Any
    ) -> None:
        super().__init__(gradient, adam_step, AdamState.at(z), seeds, **options)


def adam(
    gradient: GradientKernel,
    z: Tensor,
    run: Run,
    steps: int,
    rate: float = 0.01,
    jacobian: bool = True,
    anneal: bool = True,
) -> Modes:
    """Maximise from each row of `z`. To `anneal`, the rate falls to zero over the last third."""
    plan = []
    for done in range(0, steps, _REPORT_EVERY):
        share = min(1, 3 * (1 - done / steps)) if anneal else 1
        plan.append(Segment(min(_REPORT_EVERY, steps - done), {"rate": rate * share}))
    optimizer = Adam(gradient, z, run.seeds(len(z), purpose=1), steps=steps, jacobian=jacobian)
    with optimizer, run.progress.bar("MAP", steps) as bar:
        path = optimizer.follow(plan, ["log_prob"], run, bar)
        losses = np.array([-log_prob.numpy(force=True) for (log_prob,) in path])
    return Modes(optimizer.state.previous, losses.reshape(-1, len(z)), optimizer.evaluations)


def minimise(
    objective: Callable[[np.ndarray], tuple[float, np.ndarray]], start: np.ndarray, steps: int
) -> Any:
    """SciPy's L-BFGS, on a loss and gradient that need not be finite everywhere."""
    from scipy.optimize import minimize

    first: list[float] = []

    def guarded(point: np.ndarray) -> tuple[float, np.ndarray]:
        loss, slope = objective(point)
        if np.isfinite(loss) and np.isfinite(slope).all():
            first[:] = first or [loss]
            return loss, slope
        # The line search cannot back away from infinity, but can from a value that is merely worse.
        return sum(first) + 1e3, np.zeros_like(slope)

    options = {"maxiter": steps, "maxfun": 2 * steps + 20, "ftol": 1e-14, "gtol": 1e-8}
    return minimize(guarded, start, jac=True, method="L-BFGS-B", options=options | {"maxcor": 20})


def lbfgs(gradient: GradientKernel, z: Tensor, steps: int = 1000, jacobian: bool = True) -> Modes:
    """Maximise from each row of `z` until the gradient vanishes. `losses` has the final ones."""
    at = gradient.bind(z[:1].clone(), jacobian)

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        at.z[0] = torch.from_numpy(point)
        at.evaluate()
        return -at.value.item(), -at.grad[0].double().numpy(force=True)

    results = [minimise(objective, start, steps) for start in z.double().numpy(force=True)]
    ends = z.new_tensor(np.array([result.x for result in results]))
    losses = np.array([[result.fun for result in results]])
    converged = min(results, key=lambda result: result.fun).status != 1
    return Modes(ends, losses, sum(result.nfev for result in results), converged)


def find_modes(
    density: Density,
    starts: int,
    run: Run,
    *,
    steps: int | None = None,
    rate: float | None = None,
    batch_size: int | None = None,
    jacobian: bool = True,
    anneal: bool = True,
) -> Modes:
    """A mode from each of several random starts, by the optimiser that suits the model.

    Nets and minibatches get a fixed run of Adam. Other models get a short one, and then L-BFGS.
    """
    model = density.model
    adam_only = model.kind.optimizer == "adam" or batch_size is not None
    if adam_only and batch_size is None:
        batch_size = default_batch_size(model.batch.n_rows)
    if steps is None:
        steps = _default_steps(model.batch.n_rows, batch_size) if adam_only else 1000
    adam_steps = steps if adam_only else min(steps, 50)
    gradient = compile_gradient(
        density, starts * (steps if adam_only else min(steps, 150)), batch_size
    )
    rate = rate or (0.01 if adam_only else 0.1)
    first = adam(gradient, density.start(starts), run, adam_steps, rate, jacobian, anneal)
    settings = {"steps": steps, "learning_rate": rate, "batch_size": batch_size}
    if adam_only:
        return replace(first, settings=settings)
    last = lbfgs(gradient, first.z, steps, jacobian)
    losses = np.concatenate([first.losses, last.losses])
    return Modes(last.z, losses, first.evaluations + last.evaluations, last.converged, settings)


def net_starts(
    density: Density, chains: int, run: Run, steps: int = 1500, batch_size: int | None = None
) -> tuple[Tensor, int]:
    """Starts ``(chain, dim)`` for a sampler: MAP fits, stopped early. And the gradients taken.

    Trained to the end, a net with more weights than rows interpolates its data, and its noise falls
    to nothing. That spike has a great density and next to no mass, and a chain that starts in it
    takes steps too small ever to leave: its predictions are then overconfident.
    """
    model = density.model
    if is_pretrained(model):
        return density.start(chains), 0
    can_overfit = model.stream is None and model.batch.n_rows < _ROWS_PER_WEIGHT * density.dim
    if can_overfit and can_hold_out(model):
        return _stopped_early(density, chains, run, steps, batch_size)
    steps = min(steps, _STEPS_PER_CHECK) if can_overfit else steps
    modes = find_modes(density, chains, run, steps=steps, batch_size=batch_size)
    return modes.z, modes.evaluations


def _stopped_early(
    density: Density, starts: int, run: Run, steps: int, batch_size: int | None
) -> tuple[Tensor, int]:
    """Each start, from the time when it best predicted held-out rows."""
    weighted = reweightable(density)
    holdout = Holdout.split(weighted.model)
    rows, stride = holdout.rows, min(steps, _STEPS_PER_CHECK)
    batch_size = batch_size or default_batch_size(density.model.batch.n_rows)
    gradient = compile_gradient(weighted, starts * steps, batch_size)
    first, seeds = density.start(starts), run.seeds(starts, purpose=1)

    def held_out(z: Tensor) -> Tensor:
        return density.terms(z, rows)[2]

    with torch.no_grad():
        at_once = draws_at_once(largest_tensor(lambda: held_out(first[0])))

    def trial(_: int) -> Trial[Tensor]:
        optimizer.advance(stride, rate=0.01)
        z = optimizer.state.previous.clone()
        with torch.no_grad():
            totals = map_draws(held_out, z, at_once)
        return Trial(z, totals.nan_to_num(-torch.inf, neginf=-torch.inf))

    def best_times(trials: Sequence[Trial[Tensor]]) -> list[int]:
        return torch.stack([one.scores for one in trials]).argmax(0).tolist()

    def stalled(trials: Sequence[Trial[Tensor]]) -> bool:
        return len(trials) - max(best_times(trials)) > _PATIENCE

    with holdout.hidden(), Adam(gradient, first, seeds, steps=steps) as optimizer:
        trials = holdout.search(range(0, steps, stride), trial, stalled)
    z = torch.stack([trials[time].result[i] for i, time in enumerate(best_times(trials))])
    return z, optimizer.evaluations


def default_batch_size(n_rows: int) -> int | None:
    """Full batches for small tables, where they cost little and end closer to the mode."""
    return None if n_rows <= 2000 else 240


def _default_steps(n_rows: int, batch_size: int | None) -> int:
    return 1500 if batch_size is None else int(np.clip(100 * n_rows // batch_size, 1500, 20_000))
