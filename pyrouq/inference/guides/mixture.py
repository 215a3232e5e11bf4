"""A mixture of Gaussians, for posteriors with several modes."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pyrouq.inference.guides.family import Family, Start, loc_and_log_scale, standard_log_prob
from pyrouq.inference.guides.joint import Sample
from pyrouq.runtime.settings import require_counts


@dataclass(frozen=True)
class Mixture(Family):
    """Equally weighted diagonal Gaussians: nonparametric VI (Gershman, Hoffman and Blei 2012).

    Components start from separate modes, where several are found. The entropy is estimated from
    draws, and not bounded as in the paper. A mode's share can only be a multiple of 1/`components`.

    Examples
    --------
    >>> Mixture(components=3).n_parameters(10)
    60
    """

    components: int = 6

    name = "mixture"
    multimodal = True

    def __post_init__(self) -> None:
        require_counts(self, "components")

    def push(self, noise: Tensor, start: Start) -> Sample:
        count = self.components
        centres = torch.stack([start.centres[i % len(start.centres)] for i in range(count)])
        locs, log_scales = loc_and_log_scale(centres, start.unit, start.sd)
        return equal_mixture(noise, locs, log_scales)

    def n_noise(self, start: Start) -> int:
        return len(start.unit) + 1

    def n_parameters(self, dim: int) -> int:
        return 2 * dim * self.components

    @property
    def n_centres(self) -> int:
        return self.components


def equal_mixture(noise: Tensor, locs: Tensor, log_scales: Tensor) -> Sample:
    """A draw from diagonal Gaussians ``(component, dim)``. The last of `noise` picks among them."""
    count = len(locs)
    level = count * (1 + torch.erf(noise[-1] / math.sqrt(2))) / 2
    index = torch.arange(count, device=locs.device)
    chosen = (level >= index) & ((level < index + 1) | (index == count - 1))
    z = (chosen[:, None] * (locs + log_scales.exp() * noise[:-1])).sum(0)
    each = standard_log_prob((z - locs) / log_scales.exp()) - log_scales.sum(-1)
    return Sample(z, each.logsumexp(0) - math.log(count))
