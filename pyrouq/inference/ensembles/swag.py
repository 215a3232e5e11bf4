"""Stochastic weight averaging with a Gaussian."""

from collections import deque
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import torch
from torch import Tensor

from pyrouq.compiler import Density, GradientKernel, compile_gradient
from pyrouq.core.settings import require_counts, require_one_of, require_positive
from pyrouq.errors import FitError, UnsupportedError, notice
from pyrouq.inference.chains import Segment
from pyrouq.inference.ensembles.tuning import Tuner, with_noise_shift
from pyrouq.inference.method import Method, Pushforward, Run, draw_count
from pyrouq.inference.nets import given_mode
from pyrouq.inference.optimize import Adam
from pyrouq.protocols import BoundModel, Draw, Outputs, Posterior
from pyrouq.protocols.abilities import is_pretrained

_RATES, _LENGTHS = (0.1, 0.03, 0.01), (400, 1200, 4000)
_PRETRAINED_RATE, _SNAPSHOTS, _TRIAL_DRAWS = 1e-4, 100, 100


@dataclass(frozen=True)
class SWAG(Method, stored_as="inference.SWAG"):
    """A Gaussian fitted to the path of an optimiser at a constant rate (Maddox et al. 2019).

    Its mean is the path's, and its covariance half the path's diagonal plus half that of the last
    `rank` points. The optimiser is Adam. The width follows the learning rate and the batch size,
    and not the posterior, so by default a net's rate and steps are chosen on held-out rows.

    Parameters
    ----------
    rank
        How many points of the path give the low-rank part.
    steps
        The first half is training, and the second half gives the Gaussian. A net with
        ``pretrained=True`` sets out from its own weights, and spends them all on the Gaussian.
    learning_rate, batch_size
        By default 64 rows, or a quarter of them if that is fewer.
    draws
        How many to keep: 1,000, or fewer for very many weights.
    tune_noise
        Give a net as much more noise as held-out rows ask for. The paper does not.

    Examples
    --------
    >>> import pyrouq as uq, torch
    >>> x = torch.linspace(-1, 1, 20)
    >>> uq.fit(uq.BNN(), x, x**2, method=uq.SWAG(steps=60, draws=10), seed=0).predict(x).n_draws
    10
    """

    rank: int = 20
    steps: int | None = None
    learning_rate: float | None = None
    batch_size: int | None = None
    draws: int | None = None
    tune_noise: bool = True

    name = "swag"
    resumes = True
    least_streamed_steps = 4000

    def __post_init__(self) -> None:
        require_counts(self, "rank", least=2)
        require_counts(self, "steps", least=4)
        require_counts(self, "batch_size", "draws")
        require_positive(self, "learning_rate")
        require_one_of(self, "tune_noise", [True, False])

    @property
    def oracle(self) -> str:
        return "path"

    def check(self, model: BoundModel) -> None:
        super().check(model)
        rows = model.batch.n_rows
        if not (model.sites and model.independent_rows and rows > (self.batch_size or 1)):
            raise UnsupportedError(
                "SWAG takes its spread from the noise of minibatches, so it needs latent sites, "
                "independent rows, and a batch_size below their number. Use method='laplace'."
            )

    def run(self, density: Density, run: Run) -> Posterior:
        model, n = density.model, density.model.batch.n_rows
        size = self.batch_size or max(1, min(64, n // 4))
        longer = min(max(1, n // (20 * size)), 8)
        lengths = [self.steps] if self.steps else [steps * longer for steps in _LENGTHS]
        settings = list(product(lengths, [self.learning_rate] if self.learning_rate else _RATES))
        tuner = Tuner.of(density, len(settings), self.tune_noise)
        density = tuner.density
        gradient = compile_gradient(density, lengths[-1], size)
        first = given_mode(density) if is_pretrained(model) else density.start(1)[0]

        def trial(setting: tuple[int, float]) -> tuple[Draw, None]:
            fitted = self._fit_path(gradient, first, run, *setting)
            points = {k: v.expand(_TRIAL_DRAWS, *v.shape) for k, v in fitted.points.items()}
            return self.pushforward(model, fitted).sample(_TRIAL_DRAWS) | points, None

        steps, rate = tuner.choose(settings, trial) if tuner.active else settings[-1]
        if is_pretrained(model):
            steps, rate = lengths[0], self.learning_rate or _PRETRAINED_RATE
        if tuner.active and len(settings) > 1:
            notice(f"SWAG takes {steps:,} steps at a rate of {rate:g}, chosen on held-out rows.")
        else:
            notice(f"SWAG's spread follows its learning rate, {rate:g}: check it on held-out rows.")
        posterior = self._fit_path(gradient, first, run, steps, rate)
        draws = self.pushforward(model, posterior).sample(draw_count(self.draws, density.n_latent))
        tried = sum(length for length, _ in settings) if tuner.active else 0
        info = {"gradient_evaluations": tried + steps, "steps": steps, "learning_rate": rate}
        return tuner.finish(replace(posterior, info=info), draws)

    def outputs(self, model: BoundModel, posterior: Posterior) -> Outputs | None:
        return with_noise_shift(model, posterior, None)

    def pushforward(self, model: BoundModel, posterior: Posterior) -> Pushforward:
        mean, sd, deviations = (posterior.arrays[name] for name in ("mean", "sd", "deviations"))
        density = Density(model).holding(posterior.points)

        def draw(noise: Tensor) -> dict[str, Tensor]:
            own, shared = noise.to(mean).split([len(mean), len(deviations)], -1)
            shift = sd * own + shared @ deviations / (len(deviations) - 1) ** 0.5
            return density.constrain(mean + shift / 2**0.5)

        return Pushforward(len(mean) + len(deviations), draw)

    def _fit_path(
        self, gradient: GradientKernel, z: Tensor, run: Run, steps: int, rate: float
    ) -> Posterior:
        """The Gaussian's arrays, with no draws yet."""
        density = gradient.density
        averaged = steps if is_pretrained(density.model) else steps // 2
        count = min(averaged, max(_SNAPSHOTS, self.rank))
        burn_in = Segment(steps - averaged // count * count, {"rate": rate}, keep=False)
        plan = [burn_in, *[Segment(averaged // count, {"rate": rate})] * count]
        mean, squares, losses = 0 * z.double(), 0 * z.double(), []
        last: deque[Tensor] = deque(maxlen=self.rank)
        optimizer = Adam(gradient, z[None], run.seeds(1), steps=gradient.calls)
        with optimizer, run.progress.bar("SWAG", steps) as bar:
            for (point,), log_prob in optimizer.follow(plan, ["previous", "log_prob"], run, bar):
                last.append(point)
                losses.append(-float(log_prob))
                change = point - mean  # Welford's update: the mean can dwarf the spread.
                mean = mean + change / len(losses)
                squares += change * (point - mean)
        if not (mean.isfinite().all() and squares.any()):
            raise FitError("SWAG's path is not finite, or does not move. Lower its learning_rate.")
        n, mean = density.n_latent, mean.to(z.dtype)
        arrays = {
            "mean": mean[:n],
            "sd": (squares[:n] / (count - 1)).sqrt().to(z.dtype),
            "deviations": (torch.stack(list(last)) - mean)[:, :n],
        }
        points = density.points(mean)
        return Posterior("approximation", {}, points=points, arrays=arrays, losses=np.array(losses))
