"""The settings of an ensemble, and how many members it needs."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pyrouq.data.limits import require_room_for_draws
from pyrouq.density import Density
from pyrouq.density.shifted import terms_at
from pyrouq.errors import InputError, UnsupportedError, notice
from pyrouq.inference import heldout
from pyrouq.inference.ensemble import tuning
from pyrouq.inference.ensemble.adversarial import Adversarial
from pyrouq.inference.ensemble.members import Members, summed
from pyrouq.inference.method import Method, Run
from pyrouq.inference.pretrained import is_net
from pyrouq.inference.widening import noise_direction, shifted, with_shift
from pyrouq.protocols import BoundModel, Outputs, Posterior
from pyrouq.runtime.settings import require_counts, require_one_of, require_positive
from pyrouq.runtime.vectorize import map_draws

_MOST_MEMBERS, _WATCHED_ROWS = 200, 500


@dataclass(frozen=True)
class Ensemble(Method):
    """Separate fits from random starts, mixed equally (Lakshminarayanan et al. 2017).

    Parameters
    ----------
    members
        By default 10, or 50 where each is an identifiable model on a bootstrap sample.
    bootstrap
        Bagging: each member gets its own resample of the rows. By default only where the model has
        one mode, as members would otherwise all be the same.
    adversarial
        Also train on each row moved the worst way, by this share of each input's range (0.01 in
        the paper).
    stages
        Boosting: a member is a sum of this many nets, each fitted to what those before it left.
        The whole sum is one draw.
    tolerance
        Keep adding `members` more until the Monte Carlo error of the predictive density, on the
        training rows, is under this share of it.
    steps, learning_rate, batch_size
        Of the optimiser. A net trains at a constant rate, by default for as long as held-out rows
        gain from it. Other models go to their mode.
    tune_noise
        Give a net's members as much more noise as held-out rows ask for. The paper does not.

    Examples
    --------
    >>> import pyrouq as uq, torch
    >>> x = torch.linspace(-1, 1, 20)
    >>> uq.fit(uq.BNN(), x, x**2, method=uq.Ensemble(3, steps=30), seed=0).predict(x).n_draws
    3
    """

    members: int | None = None
    bootstrap: bool | None = None
    adversarial: float | None = None
    stages: int = 1
    tolerance: float | None = None
    steps: int | None = None
    learning_rate: float | None = None
    batch_size: int | None = None
    tune_noise: bool = True

    name = "ensemble"
    spreads = resumes = True
    least_streamed_steps = 1500

    def __post_init__(self) -> None:
        require_counts(self, "members", "stages", "steps", "batch_size")
        require_one_of(self, "bootstrap", [None, True, False])
        require_one_of(self, "tune_noise", [True, False])
        require_positive(self, "adversarial", "tolerance", below=1)
        require_positive(self, "learning_rate")
        if self.adversarial and self.stages > 1:
            raise InputError("Ensemble takes adversarial= or stages=, and not both.")

    @property
    def oracle(self) -> str:
        return "mode" if self.bootstrap is False else "bootstrap"

    def check(self, model: BoundModel) -> None:
        super().check(model)
        if model.pretrained:
            raise UnsupportedError(
                "An ensemble trains its members from random starts, and the net is pretrained. "
                "Use method='laplace', 'swag' or 'dropout', or drop pretrained=True."
            )
        if model.identifiable and model.stream is not None:
            raise UnsupportedError(
                "The model has one mode, so its members would need bootstrap samples, which "
                "streamed rows cannot give. Use method='svi' or 'sghmc'."
            )
        apart, x = _rows_apart(model), model.batch.x
        held = apart and model.stream is None
        needs = {
            "bootstrap": (self.bootstrap, held, "independent rows, all in memory"),
            "tolerance": (self.tolerance, apart, "independent rows"),
            "stages": (self.stages > 1, held and model.layers(), "a uq.BNN on rows in memory"),
            "adversarial": (
                self.adversarial,
                apart and isinstance(x, Tensor) and x.is_floating_point(),
                "independent rows, and one floating-point array for x",
            ),
        }
        for name, (asked, possible, what) in needs.items():
            if asked and not possible:
                raise UnsupportedError(f"Ensemble({name}=...) needs {what}. Leave it out.")

    def run(self, density: Density, run: Run) -> Posterior:
        model, bootstrap = density.model, bool(self.bootstrap)
        if self.bootstrap is None and model.identifiable and _rows_apart(model):
            bootstrap = True
            notice("The model has one mode, so each member is fitted to a bootstrap sample.")
        testable = is_net(model) and heldout.can_hold_out(model)
        direction = noise_direction(model) if testable and self.tune_noise else None
        tuned = testable and (self.steps is None or direction is not None)
        density = heldout.reweighable(density) if bootstrap or tuned else density
        settings = bootstrap, self.stages, self.learning_rate, self.batch_size
        maker = Members(density, self._objective(density), run, *settings)
        count = self.members or (50 if bootstrap and model.identifiable else 10)
        require_room_for_draws(count, density.dim * self.stages)
        steps, shift = self._tune(maker, count, direction) if tuned else (self.steps, 0.0)
        draws, problems = self._grow(maker, count, steps)
        if not maker.converged:
            problems.append("A member had not converged. Raise Ensemble(steps=...).")
        if _all_alike(draws):
            problems.append(
                "The members are all the same, so they show no epistemic uncertainty. Use more "
                "members, Ensemble(bootstrap=True), or method='nuts'."
            )
        info: dict[str, Any] = {"members": _size(draws), "bootstrap": bootstrap, "steps": steps}
        posterior = Posterior(
            "members",
            {name: value[None] for name, value in draws.items()},
            losses=maker.losses,
            info=info | {"gradient_evaluations": maker.evaluations},
            problems=(*problems, *heldout.untestable(density), *model.doubts_at_mode),
        )
        return with_shift(posterior, direction, shift)

    def outputs(self, model: BoundModel, posterior: Posterior) -> Outputs | None:
        return shifted(model, posterior, summed(model, self.stages))

    def _objective(self, density: Density) -> Density:
        if not self.adversarial:
            return density
        x = density.model.batch.x
        reach = self.adversarial * (x.amax(0) - x.amin(0))
        return Adversarial(density.model, density.compile, kernels=density.kernels, reach=reach)

    def _tune(self, maker: Members, count: int, direction: Tensor | None) -> tuple[int, float]:
        if self.steps:
            return tuning.choose(maker, count, [self.steps], direction)
        lengths = tuning.usual_lengths(maker.density.model.batch.n_rows, self.batch_size)
        steps, shift = tuning.choose(maker, count, lengths, direction)
        notice(f"Each member trains for {steps:,} steps, chosen on held-out rows.")
        return steps, shift

    def _grow(
        self, maker: Members, count: int, steps: int | None
    ) -> tuple[dict[str, Tensor], list[str]]:
        """The members, `count` more at a time until they meet the tolerance, and any problem."""
        draws = maker.train(count, steps)
        while self.tolerance and (error := _error(maker, draws)) > self.tolerance:
            if _size(draws) + count > _MOST_MEMBERS:
                return draws, [
                    f"With {_size(draws)} members the predictive's Monte Carlo error is still "
                    f"{error:.2g}. Raise Ensemble(tolerance=...), or train for fewer steps."
                ]
            more = maker.train(count, steps)
            draws = {name: torch.cat([value, more[name]]) for name, value in draws.items()}
        return draws, []


def _rows_apart(model: BoundModel) -> bool:
    return model.independent_rows and model.batch.n_rows > 0


def _error(maker: Members, draws: dict[str, Tensor]) -> float:
    """The standard error of the members' mean density over that mean, averaged over rows."""
    model, outputs = maker.density.model, summed(maker.density.model, maker.stages)
    rows = model.batch.take(slice(None, None, -(-model.batch.n_rows // _WATCHED_ROWS)))
    if outputs is None:
        terms = heldout.row_terms(model, draws, rows)
    else:
        with torch.no_grad():
            terms = map_draws(lambda draw: terms_at(model, outputs(draw, rows), rows), draws)
    shares = terms.double().softmax(0)
    return float(shares.std(0).mean().nan_to_num(1.0) * len(shares) ** 0.5)


def _size(draws: dict[str, Tensor]) -> int:
    return len(next(iter(draws.values())))


def _all_alike(draws: dict[str, Tensor]) -> bool:
    return all(torch.allclose(v, v[:1].expand_as(v), rtol=1e-3, atol=1e-5) for v in draws.values())
