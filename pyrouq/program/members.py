"""Under each draw, a mixture over what new rows draw for themselves."""

from collections.abc import Callable

import torch
from torch import Tensor

from pyrouq.core.cached import cached_property
from pyrouq.core.isolation import isolated
from pyrouq.protocols import Component
from pyrouq.protocols.component import Composite, attempt

_POOL = 256


class Members(Composite):
    """`inner` has the members of each draw, one after another. Their spread is aleatoric.

    `log_weights` are ``(draw, member, row)``, and rows choose their members independently.
    """

    def __init__(self, inner: Component, log_weights: Tensor, n_outputs: int) -> None:
        self.inner, self.log_weights, self.n_outputs = inner, log_weights, n_outputs
        self.copy_attributes(inner)

    @cached_property
    def weights(self) -> Tensor:
        return self.log_weights.exp()

    def members(self, method: str, *y: Tensor) -> Tensor:
        """``(draw, member, ...)``. Leading axes of y, which end with the draws, go after those."""
        n_draws, size = self.log_weights.shape[:2]
        axis = y[0].ndim - 2 - (self.n_outputs > 1) if y else -1
        if axis >= 0 and y[0].shape[axis] > 1:
            y = (y[0].repeat_interleave(size, axis),)
        values = getattr(self.inner, method)(*y).movedim(max(axis, 0), 0)
        return values.expand(n_draws * size, *values.shape[1:]).unflatten(0, (n_draws, size))

    def average(self, values: Tensor) -> Tensor:
        weights = self.weights.reshape(self.weights.shape + (1,) * (values.ndim - 3))
        return (values * weights).sum(1)

    def forward(self, method: str, *y: Tensor) -> Tensor:
        values = self.members(method, *y)
        lead = max(y[0].ndim - 2 - (self.n_outputs > 1), 0) if y else 0
        values = values.movedim(tuple(range(2, 2 + lead)), tuple(range(-lead, 0)))
        if method == "log_prob":
            result = (values + self.log_weights[(..., *[None] * lead)]).logsumexp(1)
        else:
            result = self.average(values)
        return result.movedim(tuple(range(-lead, 0)), tuple(range(lead)))

    @cached_property
    def moments(self) -> tuple[Tensor, Tensor]:
        """The mean, and the variance of the members' means."""
        means = self.members("mean")
        mean = self.average(means)
        return mean, self.average((means - mean.unsqueeze(1)).square())

    def mean(self) -> Tensor:
        return self.moments[0]

    def aleatoric_var(self) -> Tensor:
        return super().aleatoric_var() + self.moments[1]

    total_var, aleatoric_entropy = Component.total_var, Component.aleatoric_entropy

    def parameters(self) -> dict[str, Tensor]:
        if (probs := attempt(self.probs)) is not None:
            return {"probs": probs}
        variance = attempt(self.aleatoric_var)
        return {"mean": self.mean()} | (
            {} if variance is None else {"aleatoric_sd": variance.sqrt()}
        )

    def sample(self) -> Tensor:
        return choose_member(self.members("sample"), self.log_weights)


def choose_member(values: Tensor, log_weights: Tensor) -> Tensor:
    """One of ``(draw, member, row, ...)`` for each draw and row."""
    levels = torch.rand(len(values), 1, values.shape[2], dtype=torch.float64)
    chosen = (log_weights.exp().cumsum(1) < levels).sum(1).clamp_max(values.shape[1] - 1)
    return values[torch.arange(len(values))[:, None], chosen, torch.arange(values.shape[2])]


class Paths(Members):
    """Simulated members, in mirrored pairs. All the rows of a sample follow one of them.

    Parameters
    ----------
    epistemic
        Whether their spread is ignorance, as a function's is, and not noise.
    samples
        Where later rows have read each member's own y, that y.
    """

    def __init__(
        self,
        inner: Component,
        shape: tuple[int, int],
        n_outputs: int,
        epistemic: bool = False,
        samples: Tensor | None = None,
    ) -> None:
        even = torch.full((*shape, 1), 1 / shape[1], dtype=torch.float64)
        super().__init__(inner, even.log(), n_outputs)
        self.epistemic, self.samples = epistemic, samples

    @cached_property
    def moments(self) -> tuple[Tensor, Tensor]:
        """Each draw's mean has Monte Carlo error, which must not pass for epistemic variance."""
        means = self.members("mean")
        mean, spread = means.mean(1), means.var(1, correction=0)
        pairs = means.unflatten(1, (-1, 2)).mean(2)
        if len(mean) == 1 or pairs.shape[1] == 1:
            return mean, spread
        error, between = (pairs.var(1) / pairs.shape[1]).mean(0), mean.var(0, correction=0)
        error = error.minimum(between)
        kept = (1 - error / between).nan_to_num(1.0).sqrt()
        return mean.mean(0).lerp(mean, kept), spread + error

    def aleatoric_var(self) -> Tensor:
        return self.forward("aleatoric_var") + (0 if self.epistemic else self.moments[1])

    def epistemic_var(self) -> Tensor:
        return self.forward("epistemic_var") + (self.moments[1] if self.epistemic else 0)

    def aleatoric_entropy(self) -> Tensor:
        return self.forward("aleatoric_entropy") if self.epistemic else super().aleatoric_entropy()

    def sample(self) -> Tensor:
        n_draws, size = self.log_weights.shape[:2]
        if self.samples is None and size >= _POOL:  # Few draws are asked for many samples each.
            with isolated(0):
                self.samples = self.inner.sample()
        values = self.inner.sample() if self.samples is None else self.samples
        return values[torch.arange(n_draws) * size + torch.randint(size, (n_draws,))]


class WithDensity(Composite):
    """A component whose density at one y for each row is worked out in a better way."""

    def __init__(self, inner: Component, log_prob: Callable[[Tensor], Tensor], ndim: int) -> None:
        self.inner, self.exact, self.ndim = inner, log_prob, ndim
        self.copy_attributes(inner)

    def forward(self, method: str, *y: Tensor) -> Tensor:
        if method == "log_prob" and y[0].ndim == self.ndim:
            return self.exact(y[0])
        return getattr(self.inner, method)(*y)

    def parameters(self) -> dict[str, Tensor]:
        return self.inner.parameters()


class LastRows(Composite):
    """Of a component's `n_rows`, the last `kept`."""

    def __init__(self, inner: Component, n_rows: int, kept: int, n_outputs: int) -> None:
        self.inner, self.kept, self.after = inner, kept, int(n_outputs > 1)
        self.padding = (torch.arange(n_rows) - n_rows + kept).clamp_min(0)
        self.copy_attributes(inner)

    def forward(self, method: str, *y: Tensor) -> Tensor:
        padded = (v.index_select(-1 - self.after, self.padding) for v in y)
        values = getattr(self.inner, method)(*padded)
        axis = 1 if not y else -1 - (self.after and method == "cdf")
        return values.narrow(axis, values.shape[axis] - self.kept, self.kept)
