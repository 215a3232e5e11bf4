"""The mixture density network."""

from dataclasses import dataclass
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from pyrouq.core.cached import cached_property
from pyrouq.core.handlers import unwrapped
from pyrouq.core.settings import require_counts
from pyrouq.data.batch import Batch
from pyrouq.heads.head import Head
from pyrouq.protocols import Component, FromDistribution


@dataclass(frozen=True, eq=False)
class Mixture(Head, stored_as="heads.Mixture"):
    """y ~ Σₖ πₖ(x) Normal(μₖ(x), σₖ(x)), for a target with several modes (Bishop 1994).

    For K components and d targets it needs K logits, K d means and K d raw sds. All the spread
    between components is aleatoric. ``pred.draws`` has each draw's ``component_weight``,
    ``component_mean`` and ``component_sd``, in no order that draws share.

    Examples
    --------
    >>> Mixture(components=2).bind([-1.0, 0.9, 1.1]).n_outputs
    6
    """

    components: int = 3

    scaling = "affine"
    takes = ("y_sd", "offset")
    has_symmetries = True

    def __post_init__(self) -> None:
        require_counts(self, "components", least=2)

    @property
    def n_outputs(self) -> int:
        return self.components * (1 + 2 * self.n_targets)

    @property
    def locations(self) -> Tensor:
        """All the components move together."""
        means = torch.eye(self.n_targets).repeat(1, self.components)
        return torch.cat([torch.zeros(len(means), self.components), means, 0 * means], 1)

    @cached_property
    def _apart(self) -> Tensor:
        """Where the means start. Components that start together tend to stay together."""
        levels = (torch.arange(self.components, dtype=torch.float64) + 0.5) / self.components
        return torch.special.ndtri(levels).unsqueeze(-1)

    def distribution(self, outputs: Tensor) -> Any:
        return self.component(outputs, Batch()).distribution()

    def component(self, outputs: Tensor, batch: Batch) -> Component:
        k = self.components
        mean, raw_sd = outputs[..., k:].unflatten(-1, (2, k, self.n_targets)).unbind(-3)
        mean, sd = mean + self._apart.to(mean.dtype), self._columns.noise_sd(raw_sd)
        if batch.offset is not None:
            mean = mean + self._for_each_component(batch.offset, mean)
        if batch.y_sd is not None:
            sd = torch.sqrt(sd**2 + self._for_each_component(batch.y_sd, sd) ** 2)
        parts = self._columns.joint(dist.Normal(mean.squeeze(-1), sd.squeeze(-1)))
        return _Modes(dist.MixtureSameFamily(dist.Categorical(logits=outputs[..., :k]), parts))

    def _for_each_component(self, values: Tensor, like: Tensor) -> Tensor:
        return self._columns.on_model_scale(values, like).reshape(len(values), 1, -1)


class _Modes(FromDistribution):
    def __init__(self, fn: Any) -> None:
        super().__init__(fn)
        self.own_axes = {f"component_{k}": {"component": None} for k in ("weight", "mean", "sd")}

    def parameters(self) -> dict[str, Tensor]:
        parts, axis = unwrapped(self.fn.component_distribution), -1 - len(self.fn.event_shape)
        return {
            **super().parameters(),
            "component_weight": self.fn.mixture_distribution.probs,
            "component_mean": parts.loc.movedim(axis, -1),
            "component_sd": parts.scale.movedim(axis, -1),
        }
