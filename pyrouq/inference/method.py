"""What every method is."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from pyrouq.data.batch import Batch
from pyrouq.density import Density
from pyrouq.errors import UnsupportedError
from pyrouq.inference.checkpoint import Checkpoint
from pyrouq.inference.noise import Pushforward
from pyrouq.protocols import BoundModel, Outputs, Posterior
from pyrouq.runtime.progress import Progress
from pyrouq.runtime.storable import Storable


@dataclass(frozen=True)
class Run:
    """The circumstances of one fit. Torch's generator is private to it, and seeded."""

    seed: int = 0
    progress: Progress = Progress()  # noqa: RUF009 - it is frozen
    executor: Any = None
    checkpoint: Checkpoint = field(default_factory=Checkpoint)

    def seeds(self, n: int, purpose: int = 0) -> list[int]:
        """Independent seeds for jobs, such as chains. The first ones do not depend on `n`."""
        return np.random.SeedSequence([self.seed, purpose]).generate_state(n).tolist()


@dataclass(frozen=True)
class Method(ABC, Storable):
    """Settings for a way to a posterior. A setting left at None is chosen to suit the model.

    Attributes
    ----------
    spreads
        Whether it has chains or members for an executor.
    resumes
        Whether its long loops keep their state in the run's checkpoint.
    least_streamed_steps
        The fewest steps by default on streamed or sharded rows, or 0 where it cannot take those.
        It can if it has `steps` and `batch_size`, and its result rests on minibatches alone.
    """

    name: ClassVar[str]
    spreads: ClassVar[bool] = False
    resumes: ClassVar[bool] = False
    least_streamed_steps: ClassVar[int] = 0

    @abstractmethod
    def run(self, density: Density, run: Run) -> Posterior:
        """Fit ``density.model``."""

    @property
    def oracle(self) -> str:
        """What it gives on a conjugate linear model: "posterior", "meanfield", "mode", ..."""
        return "posterior"

    def check(self, model: BoundModel) -> None:
        """Refuse a model that this method cannot fit, before any work is done."""
        for name, site in model.sites.items():
            if site.discrete:
                raise UnsupportedError(
                    f"{type(self).__name__} needs gradients, and the latent site {name!r} is "
                    "discrete. Sum it out (with MixtureSameFamily, or logsumexp in a pyro.factor), "
                    "or use uq.SVI(guide=...) with a guide of your own."
                )

    def outputs(self, model: BoundModel, posterior: Posterior) -> Outputs | None:
        """The function of one draw, where that is not simply ``model.outputs``."""
        return None

    def pushforward(self, model: BoundModel, posterior: Posterior) -> Pushforward | None:
        """The posterior as a function of standard normal noise, where new draws can be made."""
        return None

    def fitted_guide(
        self, model: BoundModel, posterior: Posterior
    ) -> Callable[[Batch], Any] | None:
        """The fitted guide for ``model.program``, rebuilt from the posterior's arrays."""
        return None
