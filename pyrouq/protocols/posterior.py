"""Posterior: what a method returns."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from torch import Tensor

from pyrouq.core.storable import Storable


@dataclass(frozen=True, eq=False)
class Posterior(Storable, stored_as="protocols.Posterior"):
    """Named arrays, enough to predict from, and to save and reload.

    Attributes
    ----------
    kind
        "chains" have R-hat and LOO; an "approximation" has LOO, marked; "members" and a "point"
        have neither.
    samples
        ``(chain, draw, ...)`` for each latent site, constrained. A name that starts with "_" is
        the method's own, such as a dropout mask: its `outputs` sees it, and users do not.
    log_weights
        ``(chain, draw)``, where draws are not equally weighted.
    points
        Values of the point sites, unconstrained, common to all draws.
    stats
        ``(chain, draw)`` sampler statistics, under ArviZ's names.
    arrays
        Whatever else the method needs to rebuild its guide or its outputs.
    losses
        An optimiser's loss over time.
    info
        Plain values that join ``fit.info``.
    problems
        The method's own doubts, each a sentence with what to try. They join ``fit.diagnose()``.
    """

    kind: Literal["chains", "approximation", "members", "point"]
    samples: dict[str, Tensor] = field(metadata={"stored_as": "draws"})
    log_weights: Tensor | None = None
    points: dict[str, Tensor] = field(default_factory=dict)
    stats: dict[str, np.ndarray] = field(default_factory=dict)
    arrays: dict[str, Tensor] = field(default_factory=dict)
    losses: np.ndarray | None = None
    info: dict[str, Any] = field(default_factory=dict)
    problems: tuple[str, ...] = ()

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of chains and of draws in each."""
        return next(((v.shape[0], v.shape[1]) for v in self.samples.values()), (1, 1))
