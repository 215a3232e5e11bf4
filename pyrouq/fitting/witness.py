"""Noticing that a user's model no longer is what was fitted."""

from dataclasses import dataclass, field

import torch
from pyro import poutine
from torch import Tensor

from pyrouq.core import handlers
from pyrouq.core.isolation import isolated, validation
from pyrouq.errors import InputError
from pyrouq.protocols import BoundModel, Draw


@dataclass(frozen=True, eq=False)
class Witness:
    """What each site came to under one draw when it was first asked, which it must ever after."""

    bound: BoundModel
    draw: Draw
    seen: dict[str, Tensor] = field(default_factory=dict)

    def require_same(self) -> None:
        now = self._look()
        if not self.seen:
            self.seen.update(now)
        tolerance = 1e-9 if self.bound.dtype == torch.float64 else 1e-4
        for name in (*self.seen, *now):
            before, after = self.seen.get(name), now.get(name)
            if (
                before is None
                or after is None
                or before.shape != after.shape
                or not torch.allclose(before, after, tolerance, tolerance, equal_nan=True)
            ):
                raise InputError(
                    f"The model has changed since it was fitted: it now gives the site {name!r} "
                    "another distribution. It reads an object outside itself that has been changed "
                    "in place. Put that back as it was, or fit again with a copy of its own."
                )

    def _look(self) -> dict[str, Tensor]:
        bound = self.bound
        with isolated(0, bound.dtype), poutine.block(), validation(False), torch.no_grad():
            nodes = bound.trace(bound.pinned(self.draw), self.draw, bound.example).nodes
            terms = (
                n for n, s in nodes.items() if handlers.is_latent(s) or handlers.is_observed(s)
            )
            found = {name: handlers.site_log_prob(nodes[name]) for name in terms}
            derived = {n: s["value"] for n, s in nodes.items() if handlers.is_deterministic(s)}
            return {name: value.double().clone() for name, value in (found | derived).items()}
