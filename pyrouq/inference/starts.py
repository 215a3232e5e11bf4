"""Where a net's chains start: MAP fits, stopped early.

Trained to the end, a net with more weights than rows passes through its data, and its noise falls
to nothing. That spike has a great density and next to no mass, and a chain that starts in it takes
steps too small ever to leave: its predictions are then far too sure.
"""

import torch
from torch import Tensor

from pyrouq.density import Density, compile_gradient
from pyrouq.inference import heldout
from pyrouq.inference.chains import Chains
from pyrouq.inference.method import Run
from pyrouq.inference.optimize import AdamState, adam_step, default_batch_size, find_modes

_STEPS_PER_LOOK = 50
_PATIENCE = 6
_ROWS_PER_WEIGHT = 5


def can_overfit(density: Density) -> bool:
    """Whether a net has so many weights that it could pass through its rows."""
    model = density.model
    return model.stream is None and model.batch.n_rows < _ROWS_PER_WEIGHT * density.dim


def net_starts(
    density: Density, chains: int, run: Run, steps: int = 1500, batch_size: int | None = None
) -> tuple[Tensor, int]:
    """``(chain, dim)``, each where its own fit best predicted held-out rows; and the gradients."""
    model = density.model
    if model.pretrained:
        return density.start(chains), 0
    safe = not can_overfit(density)
    if safe or not heldout.can_hold_out(model):
        steps = steps if safe else min(steps, _STEPS_PER_LOOK)
        modes = find_modes(density, chains, run, steps=steps, batch_size=batch_size)
        return modes.z, modes.evaluations

    partial = heldout.reweighable(density)
    hidden, rows = heldout.hold_out(model)
    batch_size = batch_size or default_batch_size(model.batch.n_rows)
    gradient = compile_gradient(partial, chains * steps, batch_size)
    z = density.start(chains)
    state = AdamState.at(z, 0.01)
    best, best_score, waited = z.clone(), z.new_full((chains,), -torch.inf, dtype=torch.float64), 0
    with (
        heldout.reweighed(partial.model, hidden),
        Chains(gradient, adam_step, state, run.seeds(chains, purpose=1), steps=steps) as fits,
    ):
        while fits.evaluations < chains * steps and waited < _PATIENCE:
            fits.advance(min(steps, _STEPS_PER_LOOK))
            draws = {**density.fixed, **heldout.as_draws(density, state.previous)}
            draws = {
                k: v.expand(chains, *v.shape) if k in density.fixed else v for k, v in draws.items()
            }
            terms = heldout.row_terms(model, draws, rows).double()
            score = (terms if rows.weights is None else terms * rows.weights).sum(1)
            better = score > best_score
            best[better], best_score[better] = state.previous[better], score[better]
            waited = 0 if better.any() else waited + 1
    return best, fits.evaluations
