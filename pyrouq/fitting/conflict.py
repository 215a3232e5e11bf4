"""Whether a model's beliefs conflict with its data, by a second fit without them."""

from typing import Any

import torch

from pyrouq.beliefs import BoundBeliefs
from pyrouq.fitting.draws import Draws
from pyrouq.protocols import Component

_MOST_SDS = 3.0
_INFORMED = 0.5  # An sd, on the model's scale. Above it, the data say little at that row.


def conflicts(beliefs: BoundBeliefs, without: Draws) -> tuple[str, ...]:
    """A sentence on the belief that is furthest from what the data alone say, if it is too far."""
    target, draws = without.bound.target, without.resampled(max(1000, len(without)))

    def moments(component: Component) -> Any:
        if target.classes:
            second = component.probs()[..., 1]
            return torch.stack([second, torch.zeros_like(second)], -1)
        return torch.stack([component.mean(), component.epistemic_var()], -1)

    means, own = draws.per_row(beliefs.rows, moments).flatten(0, 1).unbind(-1)
    mean, sd = means.mean(0), (means.var(0, correction=0) + own.mean(0)).sqrt()
    gaps = (beliefs.mean - mean).abs() / (sd**2 + beliefs.sd**2).sqrt()
    gaps = gaps.where(sd < _INFORMED * target.scale[0], 0.0)
    if not (count := int((gaps > _MOST_SDS).sum())):
        return ()
    at = int(gaps.argmax())
    return (
        f"The belief {beliefs.mean[at]:.3g} ± {beliefs.sd[at]:.2g} (row {at} of the beliefs) "
        f"conflicts with the data, which alone put the mean there at {mean[at]:.3g} ± {sd[at]:.2g}"
        + f", and so do {count - 1} more" * (count > 1)
        + ". The fit bends to meet both. Check the belief's units, or widen its sd.",
    )
