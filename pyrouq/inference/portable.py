"""A compiled gradient in a form that can be sent to a worker."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from pyro import poutine

from pyrouq.density import Density, GradientKernel, compile_gradient
from pyrouq.runtime.isolation import isolated, validation


@dataclass(frozen=True)
class Portable:
    """What `compile_gradient` was given. The worker compiles and checks it again, once."""

    density: Density
    calls: int
    rows: int

    @classmethod
    def of(cls, gradient: GradientKernel) -> "Portable":
        return cls(replace(gradient.density, kernels={}), gradient.calls, gradient.rows)

    @contextmanager
    def running(self, seed: int) -> Iterator[GradientKernel]:
        """The gradient, in the surroundings that a fit gives it."""
        with isolated(seed, self.density.model.dtype), poutine.block(), validation(False):
            own = getattr(self.density, "compiled", None)  # As a density that draws noise has.
            yield (own or partial(compile_gradient, self.density))(self.calls, self.rows)
