"""The component of any head whose raw outputs are Gaussian."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor

from pyrouq.gp.quadrature import normal_quantiles, sobol
from pyrouq.protocols import Component

_LEAST_PAIRS = 2
_PAIRS_OVER_ALL_DRAWS = 256


def nodes_per_draw(n_draws: int) -> int:
    return 2 * max(_LEAST_PAIRS, _PAIRS_OVER_ALL_DRAWS // n_draws)


class Integrated(Component):
    """A head's component averaged over f ~ Normal(raw, sd), whose spread counts as epistemic.

    Each draw has its own nodes, so the mixture over all draws is far finer than any one's. They
    come in opposite pairs, and are the same for every row.

    Parameters
    ----------
    component
        The head's component, from raw outputs ``(draw, row, k)``.
    raw, sd
        ``(..., row, k)``. `sd` covers the leading outputs: a head's own have none.
    """

    def __init__(self, component: Callable[[Tensor], Component], raw: Tensor, sd: Tensor) -> None:
        self.component, self.raw, self.sd = component, raw, sd
        draws, k = raw.shape[:-2], sd.shape[-1]
        pairs = nodes_per_draw(draws.numel()) // 2
        half = normal_quantiles(sobol(draws.numel() * pairs, k)).reshape(*draws, 1, pairs, k)
        nodes = torch.cat([half, -half], -2).movedim(-2, 0)
        self.shape = (2 * pairs, *draws)
        self.inner = component(self.moved(raw, sd * nodes).flatten(0, -3))
        self.reason, self.caveat = self.inner.reason, self.inner.caveat
        self.discrete, self.quantile_range = self.inner.discrete, self.inner.quantile_range

    @staticmethod
    def moved(raw: Tensor, shift: Tensor) -> Tensor:
        """`raw` with `shift` added to its leading outputs."""
        k = shift.shape[-1]
        if k == raw.shape[-1]:
            return raw + shift
        return torch.cat([raw[..., :k] + shift, raw[..., k:].expand(*shift.shape[:-1], -1)], -1)

    def _by_node(self, values: Tensor) -> Tensor:
        return values.reshape(*self.shape, *values.shape[1:])

    def _average(self, values: Tensor) -> Tensor:
        return self._by_node(values).mean(0)

    def at_random(self, shape: tuple[int, ...] = ()) -> Component:
        """The head's component at new draws of f."""
        noise = torch.randn(*shape, *self.sd.shape, dtype=self.sd.dtype)
        return self.component(self.moved(self.raw, self.sd * noise))

    def distribution(self) -> Any:
        return _Distribution(self)

    def parameters(self) -> dict[str, Tensor]:
        return {name: self._average(value) for name, value in self.inner.parameters().items()}

    def log_prob(self, y: Tensor) -> Tensor:
        values = self._by_node(self.inner.log_prob(y))
        return values.logsumexp(0) - math.log(len(values))

    def cdf(self, y: Tensor) -> Tensor:
        return self._average(self.inner.cdf(y))

    def sample(self) -> Tensor:
        return self.at_random().sample()

    def mean(self) -> Tensor:
        return self._average(self.inner.mean())

    def aleatoric_var(self) -> Tensor:
        return self._average(self.inner.aleatoric_var())

    def epistemic_var(self) -> Tensor:
        between = self._by_node(self.inner.mean()).var(0, correction=0)
        return between + self._average(self.inner.epistemic_var())

    def probs(self) -> Tensor:
        return self._average(self.inner.probs())

    def aleatoric_entropy(self) -> Tensor:
        return self._average(self.inner.aleatoric_entropy())


class _Distribution(TorchDistribution):
    """`Integrated` as a Pyro distribution."""

    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(self, integrated: Integrated) -> None:
        self.integrated, self.like = integrated, integrated.component(integrated.raw).distribution()
        super().__init__(self.like.batch_shape, self.like.event_shape, validate_args=False)

    @property
    def support(self) -> Any:
        return self.like.support

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        return self.integrated.at_random(tuple(sample_shape)).distribution().sample()

    def log_prob(self, value: Tensor) -> Tensor:
        return self.integrated.log_prob(value)
