"""What every method is, and how an approximation makes its draws."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyrouq.compiler import Compile, Density
from pyrouq.core.progress import Progress
from pyrouq.core.storable import Storable
from pyrouq.data.batch import Batch
from pyrouq.data.limits import require_room_for_draws
from pyrouq.errors import UnsupportedError
from pyrouq.inference.checkpoint import Checkpoint
from pyrouq.protocols import BoundModel, Draw, Outputs, Posterior
from pyrouq.protocols.abilities import hold_scales

_VALUES_KEPT = 20_000_000


class Pushforward(NamedTuple):
    """A posterior as a function from ``(draw, size)`` standard normals to ``(draw, ...)`` sites."""

    size: int
    draw: Callable[[Tensor], dict[str, Tensor]]

    def sample(self, count: int) -> dict[str, Tensor]:
        """This many draws, in antithetic pairs."""
        return self.draw(balanced_normal(count, self.size))


@dataclass(frozen=True)
class Run:
    """The circumstances of one fit. Torch's generator is private to it, and seeded.

    `done` keeps work that several stages of the fit use, such as its pilot chains.
    """

    seed: int = 0
    progress: Progress = Progress()  # noqa: RUF009 - it is frozen
    executor: Any = None
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    compile: Compile = "auto"
    done: dict[str, Any] = field(default_factory=dict, repr=False)

    def seeds(self, n: int, purpose: int = 0) -> list[int]:
        """Independent seeds for jobs, such as chains. The first ones do not depend on `n`."""
        return np.random.SeedSequence([self.seed, purpose]).generate_state(n).tolist()


@dataclass(frozen=True)
class Method(ABC, Storable):
    """Settings for a way to a posterior. A setting left at None is chosen to suit the model.

    To add one, subclass this as a frozen dataclass, write `run`, and give an instance to
    ``uq.fit(method=...)``.

    Attributes
    ----------
    name
        What ``fit.info["method"]`` shows.
    parallel
        Whether it has chains or members for an executor.
    resumes
        Whether its long loops keep their state in the run's checkpoint.
    follows_gradient, accepts_or_rejects
        Whether it moves latent sites along the gradient, and whether an accept step keeps its draws
        valid if that is wrong.
    least_streamed_steps
        The fewest steps by default on streamed or sharded rows, or 0 where it cannot take those.
        It can if it has `steps` and `batch_size`, and its result rests on minibatches alone.
    """

    name: ClassVar[str] = "custom"
    parallel: ClassVar[bool] = False
    resumes: ClassVar[bool] = False
    follows_gradient: ClassVar[bool] = True
    accepts_or_rejects: ClassVar[bool] = False
    least_streamed_steps: ClassVar[int] = 0

    @abstractmethod
    def run(self, density: Density, run: Run) -> Posterior:
        """Fit ``density.model``.

        Parameters
        ----------
        density
            The model's log density over one unconstrained vector: ``dim``, ``start(chains)``,
            ``log_prob(z)`` and ``constrain(z)``.
        run
            The fit's ``seed``, ``progress``, ``executor`` and ``checkpoint``.
        """

    @property
    def oracle(self) -> str:
        """What it gives on a conjugate linear model: "posterior", "meanfield", "mode", ..."""
        return "posterior"

    def prepare(self, model: BoundModel, run: Run) -> BoundModel:
        """The form of the model that this method fits: by default, with its prior's scales held."""
        return hold_scales(model)

    def check(self, model: BoundModel) -> None:
        """Refuse a model that this method cannot fit, before any work is done."""
        for name, site in model.sites.items():
            if site.discrete:
                raise UnsupportedError(
                    f"{type(self).__name__} needs gradients, and the latent site {name!r} is "
                    "discrete. In a Pyro function it would be summed out; or use "
                    "uq.SVI(guide=...) with a guide of your own."
                )

    def outputs(self, model: BoundModel, posterior: Posterior) -> Outputs | None:
        """The function of one draw, where that is not simply ``model.outputs``."""
        return None

    def pushforward(self, model: BoundModel, posterior: Posterior) -> Pushforward | None:
        """The posterior as a function of standard normal noise, where new draws can be made."""
        return None

    def importance_sample(
        self, model: BoundModel, posterior: Posterior, count: int
    ) -> tuple[dict[str, Tensor], Tensor] | None:
        """New draws ``(draw, ...)``, and log p − log q for each, where q has a density."""
        return None

    def fitted_guide(
        self, model: BoundModel, posterior: Posterior
    ) -> Callable[[Batch], Any] | None:
        """The fitted guide for ``model.program``, rebuilt from the posterior's arrays."""
        return None


def draw_count(asked: int | None, values: int) -> int:
    """By default 1,000, or as few as 32 where each draw has very many values."""
    count = asked or min(1000, max(32, _VALUES_KEPT // max(values, 1) // 2 * 2))
    require_room_for_draws(count, max(values, 1))
    return count


def balanced_normal(draws: int, size: int) -> Tensor:
    """``(draw, size)`` in pairs ±ε, so that the mean of anything linear in them has no error.

    Where there are enough pairs, their covariance is made exactly I, so nor has its variance.
    """
    half = torch.randn(-(-draws // 2), size)
    if len(half) >= size:
        basis, triangle = torch.linalg.qr(half)
        half = basis * triangle.diagonal().sign() * len(half) ** 0.5
    # In this order, an even thinning keeps both of a pair.
    return torch.cat([half, -half])[:draws]


def with_draws(posterior: Posterior, draws: Draw) -> Posterior:
    """The posterior with ``(draw, ...)`` as its one chain."""
    return replace(posterior, samples={name: value[None] for name, value in draws.items()})
