"""Stochastic weight averaging with a Gaussian."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import torch
from torch import Tensor

from pyrouq.compiler import Density, GradientKernel, compile_gradient
from pyrouq.core.settings import require_counts, require_one_of, require_positive
from pyrouq.errors import FitError, UnsupportedError, notice
from pyrouq.inference.holdout import (
    best_noise,
    can_hold_out,
    first_good,
    hold_out,
    noise_direction,
    reweighable,
    reweighed,
    shifted,
    untestable,
    with_shift,
)
from pyrouq.inference.mcmc.chains import Chains, Stretch
from pyrouq.inference.method import Method, Pushforward, Run, balanced_normal, draw_count
from pyrouq.inference.optimize import AdamState, adam_step, given_mode
from pyrouq.protocols import BoundModel, Outputs, Posterior
from pyrouq.protocols.abilities import is_pretrained

_RATES, _LENGTHS = (0.1, 0.03, 0.01), (400, 1200, 4000)
_PRETRAINED_RATE, _LOOKS, _TRIAL_DRAWS = 1e-4, 100, 100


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
        stretch = min(max(1, n // (20 * size)), 8)
        lengths = [self.steps] if self.steps else [steps * stretch for steps in _LENGTHS]
        rates = [self.learning_rate] if self.learning_rate else _RATES
        rate = self.learning_rate or (_PRETRAINED_RATE if is_pretrained(model) else _RATES[-1])
        steps = lengths[0 if is_pretrained(model) else -1]
        choices, testable = (
            list(product(lengths, rates)),
            model.kind.overfits and can_hold_out(model),
        )
        direction, shift = noise_direction(model) if testable and self.tune_noise else None, 0.0
        tuned = testable and (len(choices) > 1 or direction is not None)
        density = reweighable(density) if tuned else density
        gradient, evaluations = compile_gradient(density, lengths[-1], size), 0
        first = given_mode(density) if is_pretrained(model) else density.start(1)[0]
        if tuned:
            steps, rate, shift = self._choose(gradient, first, run, choices, direction)
            evaluations = len(rates) * sum(lengths)
        if tuned and len(choices) > 1:
            notice(f"SWAG takes {steps:,} steps at a rate of {rate:g}, chosen on held-out rows.")
        else:
            notice(f"SWAG's spread follows its learning rate, {rate:g}: check it on held-out rows.")
        posterior = self._follow(gradient, first, run, steps, rate)
        draws = self._draws(model, posterior, draw_count(self.draws, density.n_latent))
        info = {"gradient_evaluations": evaluations + steps, "steps": steps, "learning_rate": rate}
        draws, problems = {k: v[None] for k, v in draws.items()}, untestable(density)
        posterior = replace(posterior, samples=draws, info=info, problems=problems)
        return with_shift(posterior, direction, shift)

    def outputs(self, model: BoundModel, posterior: Posterior) -> Outputs | None:
        return shifted(model, posterior, None)

    def pushforward(self, model: BoundModel, posterior: Posterior) -> Pushforward:
        mean, sd, deviations = (posterior.arrays[name] for name in ("mean", "sd", "deviations"))
        density = Density(model).holding(posterior.points)

        def draw(noise: Tensor) -> dict[str, Tensor]:
            own, shared = noise.to(mean).split([len(mean), len(deviations)], -1)
            shift = sd * own + shared @ deviations / (len(deviations) - 1) ** 0.5
            return density.constrain(mean + shift / 2**0.5)

        return Pushforward(len(mean) + len(deviations), draw)

    def _choose(
        self,
        gradient: GradientKernel,
        z: Tensor,
        run: Run,
        choices: Sequence[tuple[int, float]],
        direction: Tensor | None,
    ) -> tuple[int, float, float]:
        """Steps, rate and the noise's shift, by trials on held-out rows."""
        model, scores = gradient.density.model, {}
        hidden, rows = hold_out(model)
        with reweighed(model, hidden):
            for steps, rate in choices:
                trial = self._follow(gradient, z, run, steps, rate)
                draws = self._draws(model, trial, _TRIAL_DRAWS)
                draws |= {k: v.expand(_TRIAL_DRAWS, *v.shape) for k, v in trial.points.items()}
                shift, own = best_noise(model, draws, rows, direction)
                scores[steps, rate, shift] = own
        return first_good(scores)

    def _draws(self, model: BoundModel, posterior: Posterior, count: int) -> dict[str, Tensor]:
        push = self.pushforward(model, posterior)
        return push.draw(balanced_normal(count, push.size))

    def _follow(
        self, gradient: GradientKernel, z: Tensor, run: Run, steps: int, rate: float
    ) -> Posterior:
        """The Gaussian's arrays, with no draws yet."""
        density, state = gradient.density, AdamState.at(z[None])
        watched = steps if is_pretrained(density.model) else steps // 2
        looks = min(watched, max(_LOOKS, self.rank))
        plan = [Stretch(watched // looks, {"rate": rate})] * looks
        plan.insert(0, Stretch(steps - watched // looks * looks, {"rate": rate}, keep=False))
        mean, squares, losses = 0 * z.double(), 0 * z.double(), []
        last: deque[Tensor] = deque(maxlen=self.rank)
        chains = Chains(gradient, adam_step, state, run.seeds(1), steps=gradient.calls)
        with chains, run.progress.bar("SWAG", steps) as bar:
            for seen, look in enumerate(chains.follow(plan, ["previous", "log_prob"], run, bar), 1):
                change = look[0][0] - mean  # Welford's update: the mean can dwarf the spread.
                mean = mean + change / seen
                squares += change * (look[0][0] - mean)
                last.append(look[0][0])
                losses.append(-float(look[1]))
        if not (mean.isfinite().all() and squares.any()):
            raise FitError("SWAG's path is not finite, or stands still. Lower its learning_rate.")
        n, mean = density.n_latent, mean.to(z.dtype)
        arrays = {
            "mean": mean[:n],
            "sd": (squares[:n] / (looks - 1)).sqrt().to(z.dtype),
            "deviations": (torch.stack(list(last)) - mean)[:, :n],
        }
        return Posterior(
            "approximation", {}, None, density.points(mean), {}, arrays, np.array(losses)
        )
