"""A component averaged over noise on its inputs."""

import math

import torch
from torch import Tensor

from pyrouq.protocols import Component


class Averaged(Component):
    """An equal mixture over `copies` of each row, which `inner` has one after another.

    The spread between copies is noise in the measurement, so it counts as aleatoric.
    """

    def __init__(self, inner: Component, copies: int) -> None:
        self.inner, self.copies = inner, copies
        self.take_after(inner)
        self.reason = "it is an average over x_sd; use quantile() or sample()"

    def _apart(self, values: Tensor) -> Tensor:
        """``(draw, row, copy, ...)``."""
        return values.unflatten(1, (-1, self.copies))

    def _repeated(self, y: Tensor) -> Tensor:
        return y.repeat_interleave(self.copies, 0)

    def parameters(self) -> dict[str, Tensor]:
        if "probs" in self.inner.parameters():
            return {"probs": self.probs()}
        return {"mean": self.mean(), "aleatoric_sd": self.aleatoric_var().sqrt()}

    def log_prob(self, y: Tensor) -> Tensor:
        each = self._apart(self.inner.log_prob(self._repeated(y)))
        return each.logsumexp(2) - math.log(self.copies)

    def cdf(self, y: Tensor) -> Tensor:
        return self._apart(self.inner.cdf(self._repeated(y))).mean(2)

    def sample(self) -> Tensor:
        values = self._apart(self.inner.sample())
        draws, rows = values.shape[:2]
        chosen = torch.randint(self.copies, (draws, rows))
        return values[torch.arange(draws)[:, None], torch.arange(rows), chosen]

    def mean(self) -> Tensor:
        return self._apart(self.inner.mean()).mean(2)

    def aleatoric_var(self) -> Tensor:
        between = self._apart(self.inner.mean()).var(2, correction=0)
        return self._apart(self.inner.aleatoric_var()).mean(2) + between

    def epistemic_var(self) -> Tensor:
        return self._apart(self.inner.epistemic_var()).mean(2)

    def probs(self) -> Tensor:
        return self._apart(self.inner.probs()).mean(2)

    def aleatoric_entropy(self) -> Tensor:
        total = torch.special.entr(self.inner.probs()).sum(-1)
        own_epistemic = self._apart(total - self.inner.aleatoric_entropy()).mean(2)
        return super().aleatoric_entropy() - own_epistemic
