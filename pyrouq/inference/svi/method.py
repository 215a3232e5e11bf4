"""The settings of SVI, and how they meet a model."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from pyrouq.data.batch import Batch
from pyrouq.density import Density
from pyrouq.errors import InputError, UnsupportedError
from pyrouq.inference import guides
from pyrouq.inference.guides.family import Family
from pyrouq.inference.method import Method, Run
from pyrouq.inference.noise import Pushforward
from pyrouq.inference.svi.choice import GuideChoice, GuideSetting
from pyrouq.inference.svi.stages import ESTIMATORS, Stages
from pyrouq.protocols import BoundModel, Posterior
from pyrouq.runtime.settings import require_counts, require_one_of, require_positive


@dataclass(frozen=True)
class SVI(Method):
    """Stochastic variational inference (Hoffman et al. 2013): the guide nearest the posterior.

    It maximises E log p(y | z) − temperature × KL(q ‖ prior), and trains point sites with it.

    Parameters
    ----------
    guide
        "meanfield", "lowrank", "fullrank", "mixture", "flow", one of `uq.guides`, or a function
        from the model to any Pyro guide, such as `AutoNormal`. By default, the model's own guide
        where it has one, and otherwise "meanfield".
    steps
        By default, until the loss stops falling.
    batch_size, learning_rate, particles
        Rows in a step, Adam's rate, and draws from the guide in a step.
    temperature
        1 is the ELBO, and the default for all but nets with one of our guides. There the ELBO
        often prefers to ignore the data, so it is chosen on held-out rows, and is in ``fit.info``.
    warmup
        The steps over which the weight of the KL term rises from 0.
    estimator
        For a net with a mean-field guide: "local" reparameterisation or "flipout" in place of
        "plain" draws of the weights. By default "local" for a net of linear layers on flat rows.
    draws
        How many to keep from the fitted guide: 1,000, or fewer for very many weights.

    Examples
    --------
    >>> import pyro, pyro.distributions as dist, pyrouq as uq
    >>> def model():
    ...     pyro.sample("level", dist.Normal(3.0, 2.0))
    >>> fit = uq.fit(model, method=uq.SVI(steps=90), seed=0)
    >>> round(fit.posterior["level"].mean().item()), round(fit.posterior["level"].std().item())
    (3, 2)
    """

    guide: GuideSetting = None
    steps: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    particles: int | None = None
    temperature: float | None = None
    warmup: int = 0
    estimator: Literal["plain", "local", "flipout"] | None = None
    draws: int | None = None

    name = "svi"
    resumes = True
    least_streamed_steps = 3000

    def __post_init__(self) -> None:
        if isinstance(self.guide, type) and issubclass(self.guide, Family):
            object.__setattr__(self, "guide", self.guide())
        if not callable(self.guide):
            require_one_of(self, "guide", [None, *guides.NAMED])
        require_counts(self, "steps", "batch_size", "particles", "draws")
        require_counts(self, "warmup", least=0)
        require_positive(self, "learning_rate", "temperature")
        require_one_of(self, "estimator", [None, *ESTIMATORS])
        if self.steps is not None and self.warmup > self.steps // 2:
            raise InputError(f"SVI(warmup={self.warmup}) must be at most half of steps.")

    @property
    def oracle(self) -> str:
        return "meanfield" if self.guide in (None, "meanfield", guides.MeanField()) else "posterior"

    def check(self, model: BoundModel) -> None:
        family = GuideChoice(model, self.guide).family
        if family is not None:
            super().check(model)
            if not model.sites:
                raise UnsupportedError(
                    "The model has no latent site for a guide. Give its parameters priors with "
                    "pyro.sample, or use method='map'."
                )
            family.require_room(Density(model).n_latent)
        layered = family == guides.MeanField() and any(layer.weight for layer in model.layers())
        if self.estimator not in (None, "plain") and not layered:
            raise UnsupportedError(
                f"estimator={self.estimator!r} needs guide='meanfield' and a uq.BNN with linear or "
                "convolutional layers whose weights are latent sites. Use estimator='plain'."
            )

    def run(self, density: Density, run: Run) -> Posterior:
        defaults = density.model.svi_defaults().items()
        settings = replace(self, **{k: v for k, v in defaults if getattr(self, k) is None})
        return Stages(settings, density.model, run).posterior(density)

    def fitted_guide(self, model: BoundModel, posterior: Posterior) -> Callable[[Batch], Any]:
        return GuideChoice(model, self.guide).fitted(posterior)

    def pushforward(self, model: BoundModel, posterior: Posterior) -> Pushforward | None:
        return GuideChoice(model, self.guide).pushforward(posterior)
