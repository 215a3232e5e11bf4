"""How long a net's members train and how much noise they lack, by trials on held-out rows."""

from collections.abc import Sequence

from torch import Tensor

from pyrouq.inference import heldout
from pyrouq.inference.ensemble.members import Members, summed
from pyrouq.inference.optimize import default_batch_size
from pyrouq.inference.widening import best_noise

# With many inputs for its rows, a net passes from too vague to too sure within 50 steps.
_LENGTHS = (15, 30, 60, 150, 400, 1200, 4000)
_TRIAL_MEMBERS = 5


def usual_lengths(n_rows: int, batch_size: int | None) -> list[int]:
    """The numbers of steps to choose among. They grow where a pass takes many minibatches."""
    epoch = n_rows / (batch_size or default_batch_size(n_rows) or n_rows)
    return [int(length * min(max(1, epoch / 4), 8)) for length in _LENGTHS]


def choose(
    maker: Members, count: int, lengths: Sequence[int], direction: Tensor | None
) -> tuple[int, float]:
    """Steps and the noise's shift. Trials lengthen, each at its best noise, until scores fall."""
    model, count = maker.density.model, min(count, _TRIAL_MEMBERS)
    hidden, rows = heldout.hold_out(model)
    maker.prepare(count * sum(lengths))
    outputs, scores = summed(model, maker.stages), {}
    with heldout.reweighed(model, hidden):
        for steps in lengths:
            draws = maker.train(count, steps)
            shift, latest = best_noise(model, draws, rows, direction, outputs)
            scores[steps, shift] = latest
            if heldout.past_the_best(max(scores.values(), key=Tensor.mean), latest):
                break
    return heldout.first_good(scores)
