"""The maximum a posteriori estimate."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pyro import poutine
from pyro.infer.autoguide import AutoDelta, init_to_value
from torch import Tensor
from torch.autograd.functional import jacobian

from pyrouq.compiler import Density
from pyrouq.core.isolation import isolated
from pyrouq.core.settings import require_counts, require_positive
from pyrouq.data.batch import Batch
from pyrouq.errors import FitError
from pyrouq.inference.holdout import overfitting
from pyrouq.inference.method import Method, Run
from pyrouq.inference.optimize import find_modes
from pyrouq.protocols import BoundModel, Posterior


@dataclass(frozen=True)
class MAP(Method, stored_as="inference.MAP"):
    """The posterior's mode, in the sites' own (constrained) space, as `AutoDelta` defines it.

    A point has no epistemic uncertainty. Nets are trained by Adam, and other models by L-BFGS.

    Parameters
    ----------
    steps, learning_rate, batch_size
        Of the optimiser. Nets take minibatches by default from 2,000 rows.
    starts
        The best of this many random starts is kept: by default 1 for a net and 3 otherwise.

    Examples
    --------
    >>> import pyro, pyro.distributions as dist, pyrouq as uq
    >>> def model():
    ...     pyro.sample("rate", dist.Gamma(3.0, 2.0))
    >>> round(uq.fit(model, method="map", seed=0).posterior["rate"].item(), 4)
    1.0
    """

    steps: int | None = None
    learning_rate: float | None = None
    batch_size: int | None = None
    starts: int | None = None

    name = "map"
    parallel = resumes = True
    least_streamed_steps = 1500

    def __post_init__(self) -> None:
        require_counts(self, "steps", "batch_size", "starts")
        require_positive(self, "learning_rate")

    def run(self, density: Density, run: Run) -> Posterior:
        starts = self.starts or density.model.kind.map_starts
        modes = find_modes(
            density,
            starts,
            run,
            steps=self.steps,
            rate=self.learning_rate,
            batch_size=self.batch_size,
            jacobian=False,
        )
        best = int(modes.losses[-1].argmin())
        z = modes.z[best]
        if not z.isfinite().all():
            raise FitError("The estimate is not finite. Lower MAP(learning_rate=...).")
        problems = []
        if not modes.converged:
            problems.append(
                "The optimiser had not converged when it stopped. Raise MAP(steps=...)."
            )
        if density.model.kind.judged_by == "parameters" and (site := _site_at_bound(density, z)):
            problems.append(
                f"The density has no mode: it keeps rising as {site!r} nears the edge of its "
                "support, as it does for a centred hierarchical scale. Use method='nuts'."
            )
        return Posterior(
            "point",
            density.constrain(z[None, None]),
            points=density.points(z),
            losses=modes.losses[:, best],
            info={"gradient_evaluations": modes.evaluations, "starts": starts, **modes.settings},
            problems=(*problems, *overfitting(density), *density.model.kind.doubts_at_mode),
        )

    @property
    def oracle(self) -> str:
        return "mode"

    def fitted_guide(
        self, model: BoundModel, posterior: Posterior
    ) -> Callable[[Batch], Any] | None:
        if not model.sites:
            return None
        values = {name: draws[0, 0] for name, draws in posterior.samples.items()}
        guide = AutoDelta(model.program, init_loc_fn=init_to_value(values=values))
        with poutine.block(), isolated(0, model.dtype), model.points.using(posterior.points):
            guide(model.example)
        return guide


def _site_at_bound(density: Density, z: Tensor) -> str | None:
    """A bounded site that ended e⁻¹² or less from its bound, with the density still rising."""
    if not (z < -12).any():
        return None
    slope = density.layout.split(jacobian(lambda at: density.log_prob(at, jacobian=False), z))
    free = density.layout.split(z)
    return next(
        (n for n in density.model.sites if ((free[n] < -12) & (slope[n] < -0.1)).any()), None
    )
