"""Finding modes: Adam from many starts at once, and L-BFGS to finish."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyrouq.compiler import Density, GradientKernel, compile_gradient
from pyrouq.compiler.shifted import terms_at
from pyrouq.inference.mcmc.chains import Chains, Stretch
from pyrouq.inference.method import Run
from pyrouq.protocols import BoundModel
from pyrouq.protocols.abilities import is_pretrained

_REPORT_EVERY = 50


@dataclass(frozen=True)
class Modes:
    """Where each start ended: `z` ``(start, dim)``, and `losses` ``(time, start)``."""

    z: Tensor
    losses: np.ndarray
    evaluations: int
    converged: bool = True


class AdamState(NamedTuple):
    z: Tensor
    previous: Tensor
    mean: Tensor  # Running moments of the gradient.
    square: Tensor
    count: Tensor  # type: ignore[assignment]
    rate: Tensor
    log_prob: Tensor

    @classmethod
    def at(cls, z: Tensor, rate: float = 0.0) -> "AdamState":
        """At rest on a copy of ``(start, dim)``."""
        each, zeros = z.new_zeros(len(z)), torch.zeros_like(z)
        unseen = each.double() - torch.inf
        return cls(z.clone(), z.clone(), zeros, zeros.clone(), each, each + rate, unseen)


def adam_step(state: AdamState, log_prob: Tensor, grad: Tensor, _: Tensor) -> AdamState:
    """One step uphill (Kingma and Ba, 2015). Where the density is not finite, half a step back."""
    sound = (log_prob + grad.sum()).isfinite()
    grad, count = grad.where(sound, 0.0), state.count + 1
    mean = 0.9 * state.mean.where(sound, 0.0) + 0.1 * grad
    square = 0.99 * state.square + 0.01 * grad**2
    rate = state.rate * (1 - 0.99**count).sqrt() / (1 - 0.9**count)
    z = torch.where(
        sound, state.z + rate * mean / (square.sqrt() + 1e-8), (state.z + state.previous) / 2
    )
    previous = state.z.where(sound, state.previous)
    return AdamState(
        z, previous, mean, square, count, state.rate, log_prob.where(sound, state.log_prob)
    )


def adam(
    gradient: GradientKernel,
    z: Tensor,
    run: Run,
    steps: int,
    rate: float = 0.01,
    jacobian: bool = True,
    settle: bool = True,
) -> Modes:
    """Climb from each row of `z`. To `settle`, the rate falls to zero over the last third."""
    state, plan = AdamState.at(z), []
    for done in range(0, steps, _REPORT_EVERY):
        share = min(1, 3 * (1 - done / steps)) if settle else 1
        plan.append(Stretch(min(_REPORT_EVERY, steps - done), {"rate": rate * share}))
    seeds = run.seeds(len(z), purpose=1)
    chains = Chains(gradient, adam_step, state, seeds, steps=steps, jacobian=jacobian)
    with chains, run.progress.bar("MAP", steps) as bar:
        losses = [
            -value.numpy(force=True) for (value,) in chains.follow(plan, ["log_prob"], run, bar)
        ]
    return Modes(state.previous, np.array(losses).reshape(-1, len(z)), chains.evaluations)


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
    """Climb from each row of `z` until the gradient vanishes. `losses` has the final ones only."""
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
    settle: bool = True,
) -> Modes:
    """A mode from each of several random starts, by the optimiser that suits the model.

    Nets and minibatches get a fixed run of Adam. Other models get a short one, and then L-BFGS.
    """
    model = density.model
    rough = model.kind.optimizer == "adam" or batch_size is not None
    if rough and batch_size is None:
        batch_size = default_batch_size(model.batch.n_rows)
    if steps is None:
        steps = _default_steps(model.batch.n_rows, batch_size) if rough else 1000
    adam_steps = steps if rough else min(steps, 50)
    gradient = compile_gradient(density, starts * (steps if rough else min(steps, 150)), batch_size)
    rate = rate or (0.01 if rough else 0.1)
    first = adam(gradient, density.start(starts), run, adam_steps, rate, jacobian, settle)
    if rough:
        return first
    last = lbfgs(gradient, first.z, steps, jacobian)
    losses = np.concatenate([first.losses, last.losses])
    return Modes(last.z, losses, first.evaluations + last.evaluations, last.converged)


def default_batch_size(n_rows: int) -> int | None:
    """Full batches for small tables, where they cost little and end closer to the mode."""
    return None if n_rows <= 2000 else 240


def _default_steps(n_rows: int, batch_size: int | None) -> int:
    return 1500 if batch_size is None else int(np.clip(100 * n_rows // batch_size, 1500, 20_000))


NOISE = "noise_sd"
"""The site of a noise level that all rows share."""

_ROWS_AT_ONCE = 256


def net_modes(
    density: Density, count: int, run: Run, steps: int | None = None
) -> tuple[Tensor, int]:
    """``(count, dim)``, and the gradients that it took. A pretrained net is not trained again."""
    if is_pretrained(density.model):
        return given_mode(density).repeat(count, 1), 0
    modes = find_modes(density, count, run, steps=steps)
    return modes.z, modes.evaluations


def given_mode(density: Density) -> Tensor:
    """The net's own weights, with the sites that it lacks, such as a noise level, at their mode.

    Those sites shift every row's outputs alike, so the net runs on the data only once.
    """
    model, given = density.model, density.model.start()
    z = density.unconstrain(given)
    missing = entries(density, model.sites.keys() - given.keys())
    if not len(missing):
        return z
    outputs, one = all_outputs(model, density.draw(z)), model.batch
    one = one.take(slice(1)) if model.independent_rows else one
    free = z[missing].clone().requires_grad_()
    optimizer = torch.optim.LBFGS([free], max_iter=50, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        moved = z.index_put((missing,), free)
        shift = model.outputs(density.draw(moved), one)[0] - outputs[0]
        prior, jacobian, _ = density.terms(moved, one)
        value = -(prior + jacobian + log_likelihood(model, outputs + shift)) / len(outputs)
        (free.grad,) = torch.autograd.grad(value, free)
        return value.detach()

    optimizer.step(loss)
    return z.index_put((missing,), free.detach())


def entries(density: Density, names: Collection[str | None]) -> Tensor:
    """The positions in z of the sites whose names are in `names`."""
    sizes = zip(density.layout.shapes, density.layout.sizes, strict=True)
    chosen = [torch.full((size,), name in names) for name, size in sizes]
    return torch.cat(chosen).nonzero()[:, 0]


def chunks(model: BoundModel, rows: int = _ROWS_AT_ONCE) -> list[slice]:
    """Slices of the training rows, or one for all of them where they are coupled."""
    if not model.independent_rows:
        return [slice(None)]
    return [slice(first, first + rows) for first in range(0, model.batch.n_rows, rows)]


def all_outputs(model: BoundModel, draw: dict[str, Tensor]) -> Tensor:
    """``(row, k)`` on the training rows."""
    with torch.no_grad():
        return torch.cat([model.outputs(draw, model.batch.take(rows)) for rows in chunks(model)])


def log_likelihood(model: BoundModel, outputs: Tensor) -> Tensor:
    """Of the training rows, weighted, on the model's scale."""
    batch = model.batch
    terms = terms_at(model, outputs.double(), batch)
    return (terms if batch.weights is None else terms * batch.weights).sum()
