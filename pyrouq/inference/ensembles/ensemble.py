"""Deep ensembles: separate fits from random starts, with bagging, boosting or adversarial rows."""

from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from pyro import poutine
from torch import Tensor

from pyrouq.compiler import Density, compile_gradient
from pyrouq.compiler.shifted import Shifted, terms_at, with_offsets
from pyrouq.core.cached import cached_property
from pyrouq.core.executors import map_jobs
from pyrouq.core.isolation import isolated, validation
from pyrouq.core.settings import require_counts, require_one_of, require_positive
from pyrouq.core.torch_internals import tensors_in
from pyrouq.core.vectorize import map_draws
from pyrouq.data.batch import Batch
from pyrouq.data.limits import require_room_for_draws
from pyrouq.errors import FitError, InputError, UnsupportedError, notice
from pyrouq.inference import conditional
from pyrouq.inference.conditional import Conditional, separates
from pyrouq.inference.ensembles.tuning import Tuner, with_noise_shift
from pyrouq.inference.holdout import as_draws, past_the_best, reweightable, reweighted, row_terms
from pyrouq.inference.method import Method, Run, with_draws
from pyrouq.inference.nets import all_outputs, has_default_prior
from pyrouq.inference.optimize import default_batch_size, find_modes
from pyrouq.inference.pilot import Pilot, pilot_info, pilot_of, with_pilot
from pyrouq.protocols import BoundModel, Draw, Outputs, Posterior
from pyrouq.protocols.abilities import is_pretrained, layers_of

_STAGE = "_stage{}."
# With many inputs for its rows, a net goes from underfitting to overfitting within 50 steps.
_LENGTHS = (15, 30, 60, 150, 400, 1200, 4000)
_TRIAL_MEMBERS, _ANCHORED_MEMBERS = 5, 20
# Under this likelihood weight members are soon trained, and the time is better spent on more.
_LOW_WEIGHT = 0.5
_MOST_MEMBERS, _SCORED_ROWS = 200, 500


@dataclass(frozen=True)
class Ensemble(Method, stored_as="inference.Ensemble"):
    """Separate fits from random starts, mixed equally (Lakshminarayanan et al. 2017).

    Fits to the same data agree too well, so a small net's members are anchored: each is drawn
    towards its own draw from the prior, on targets with fresh noise (Pearce et al. 2020). The size
    of that noise and the prior's scales come from the short chains of a `pilot`.

    Parameters
    ----------
    members
        By default 10; 20 if they are anchored, or 40 on noisy rows, which need half the steps; and
        50 for a statistical model on bootstrap samples.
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
    pilot
        False gives plain members. By default they are anchored for a small net, unless `bootstrap`,
        `adversarial`, `stages`, `steps` or `tune_noise` is given.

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
    pilot: bool | None = None

    name = "ensemble"
    parallel = resumes = True
    least_streamed_steps = 1500

    def __post_init__(self) -> None:
        require_counts(self, "members", "stages", "steps", "batch_size")
        require_one_of(self, "bootstrap", [None, True, False])
        require_one_of(self, "tune_noise", [True, False])
        require_positive(self, "adversarial", "tolerance", below=1)
        require_positive(self, "learning_rate")
        require_one_of(self, "pilot", [None, True, False])
        if self.pilot and (self.bootstrap or self.adversarial or self.stages > 1):
            raise InputError("Ensemble(pilot=True) takes no bootstrap=, adversarial= or stages=.")
        if self.adversarial and self.stages > 1:
            raise InputError("Ensemble takes adversarial= or stages=, and not both.")

    @property
    def oracle(self) -> str:
        return "mode" if self.bootstrap is False else "bootstrap"

    def check(self, model: BoundModel) -> None:
        super().check(model)
        if is_pretrained(model):
            raise UnsupportedError(
                "An ensemble trains its members from random starts, and the net is pretrained. "
                "Use method='laplace', 'swag' or 'dropout', or drop pretrained=True."
            )
        if model.kind.ensemble_bootstrap and model.stream is not None:
            raise UnsupportedError(
                "The model has one mode, so its members would need bootstrap samples, which "
                "streamed rows cannot give. Use method='svi' or 'sghmc'."
            )
        independent, x = _has_independent_rows(model), model.batch.x
        held = independent and model.stream is None
        alone = model.batch.shared is None and not model.batch.extras
        needs = {
            "bootstrap": (self.bootstrap, held, "independent rows, all in memory"),
            "tolerance": (self.tolerance, independent, "independent rows"),
            "stages": (self.stages > 1, held and layers_of(model), "a uq.BNN on rows in memory"),
            "adversarial": (
                self.adversarial,
                independent and alone and isinstance(x, Tensor) and x.is_floating_point(),
                "independent rows, and one floating-point array for x",
            ),
        }
        for name, (asked, possible, what) in needs.items():
            if asked and not possible:
                raise UnsupportedError(f"Ensemble({name}=...) needs {what}. Leave it out.")

    def prepare(self, model: BoundModel, run: Run) -> BoundModel:
        model = super().prepare(model, run)
        asked = self.bootstrap, self.adversarial, self.steps
        plain = asked != (None, None, None) or self.stages > 1 or not self.tune_noise
        if not (model.kind.overfits and not plain if self.pilot is None else self.pilot):
            return model
        self.check(model)
        return with_pilot(model, run, self.pilot)

    def run(self, density: Density, run: Run) -> Posterior:
        if (pilot := pilot_of(run)) and separates(density.model):
            return self._anchored(density, pilot, run)
        model, bootstrap = density.model, bool(self.bootstrap)
        if (
            self.bootstrap is None
            and model.kind.ensemble_bootstrap
            and _has_independent_rows(model)
        ):
            bootstrap = True
            notice("The model has one mode, so each member is fitted to a bootstrap sample.")
        lengths = (
            [self.steps] if self.steps else _trial_lengths(model.batch.n_rows, self.batch_size)
        )
        density = reweightable(density) if bootstrap else density
        tuner = Tuner.of(density, len(lengths), self.tune_noise)
        settings = bootstrap, self.stages, self.learning_rate, self.batch_size
        trainer = _Trainer(tuner.density, self._objective(tuner.density), run, *settings)
        count = self.members or (model.kind.bootstrap_members if bootstrap else 10)
        require_room_for_draws(count, density.dim * self.stages)
        steps = self._tune(tuner, trainer, count, lengths) if tuner.active else self.steps
        draws, problems = self._grow(trainer, count, steps)
        if not trainer.converged:
            problems.append("A member had not converged. Raise Ensemble(steps=...).")
        if _all_alike(draws):
            problems.append(
                "The members are all the same, so they show no epistemic uncertainty. Use more "
                "members, Ensemble(bootstrap=True), or method='nuts'."
            )
        info: dict[str, Any] = {"members": _size(draws), "bootstrap": bootstrap, "steps": steps}
        info |= {"gradient_evaluations": trainer.evaluations} | pilot_info(run)
        problems += model.kind.doubts_at_mode
        posterior = Posterior(
            "members", {}, losses=trainer.losses, info=info, problems=(*problems,)
        )
        return tuner.finish(posterior, _with_uninformed(model, draws))

    def outputs(self, model: BoundModel, posterior: Posterior) -> Outputs | None:
        return with_noise_shift(model, posterior, _boosted_outputs(model, self.stages))

    def _anchored(self, density: Density, pilot: Pilot, run: Run) -> Posterior:
        count, rate = self.members or _ANCHORED_MEMBERS, self.learning_rate or conditional.RATE
        steps = self.steps or conditional.STEPS
        objective = Conditional.of(density, pilot, members=True)
        trainer = _Trainer(density, objective, run, False, 1, rate, self.batch_size)
        if has_default_prior(density.model):
            objective.perturb()
            trainer.evaluations = objective.modes(1, run, self.batch_size, steps).evaluations
            objective.mention_weight()
        if objective.weight < _LOW_WEIGHT and self.members is None and self.steps is None:
            count, steps = 2 * count, steps // 2
        require_room_for_draws(count, density.dim)
        draws, problems = self._grow(trainer, count, steps)
        info: dict[str, Any] = {"members": _size(draws), "bootstrap": False, "pilot": True}
        info |= {"steps": steps, "likelihood_weight": float(objective.weight)}
        info["gradient_evaluations"] = trainer.evaluations + pilot.evaluations
        posterior = Posterior(
            "members", {}, losses=trainer.losses, info=info, problems=(*problems,)
        )
        return with_draws(posterior, draws)

    def _objective(self, density: Density) -> Density:
        if not self.adversarial:
            return density
        x = density.model.batch.x
        reach = self.adversarial * (x.amax(0) - x.amin(0))
        return Adversarial(density.model, density.compile, kernels=density.kernels, reach=reach)

    def _tune(self, tuner: Tuner, trainer: "_Trainer", count: int, lengths: list[int]) -> int:
        """The number of steps. Trials of a few members lengthen until their scores fall."""
        few, outputs = (
            min(count, _TRIAL_MEMBERS),
            _boosted_outputs(tuner.density.model, self.stages),
        )
        trainer.prepare(few * sum(lengths))
        steps = tuner.choose(
            lengths, lambda n: (trainer.train(few, n), outputs), stop=past_the_best
        )
        if len(lengths) > 1:
            notice(f"Each member trains for {steps:,} steps, chosen on held-out rows.")
        return steps

    def _grow(
        self, trainer: "_Trainer", count: int, steps: int | None
    ) -> tuple[dict[str, Tensor], list[str]]:
        """The members, `count` more at a time until they meet the tolerance, and any problem."""
        draws = trainer.train(count, steps)
        while self.tolerance and (error := _monte_carlo_error(trainer, draws)) > self.tolerance:
            if _size(draws) + count > _MOST_MEMBERS:
                return draws, [
                    f"With {_size(draws)} members the predictive's Monte Carlo error is still "
                    f"{error:.2g}. Raise Ensemble(tolerance=...), or train for fewer steps."
                ]
            more = trainer.train(count, steps)
            draws = {name: torch.cat([value, more[name]]) for name, value in draws.items()}
        return draws, []


@dataclass
class _Trainer:
    """Trains members, together on the same rows or each on rows of its own, and counts the work.

    Attributes
    ----------
    density, objective
        The plain density, and the one that is maximised.
    stages
        How many fits are summed in a member.
    """

    density: Density
    objective: Density
    run: Run
    bootstrap: bool
    stages: int
    rate: float | None
    batch_size: int | None
    evaluations: int = 0
    converged: bool = True
    losses: np.ndarray = field(default_factory=lambda: np.zeros(0))

    def train(self, count: int, steps: int | None) -> dict[str, Tensor]:
        """``(member, ...)`` for each site of each stage."""
        if not (self.bootstrap or self._anchored) and self.stages == 1:
            return as_draws(self.density, self._modes(self.objective, count, steps, count))
        members = self._as_jobs(count, steps)
        self.evaluations += sum(int(member.pop("_evaluations")) for member in members)
        self.converged &= all([bool(member.pop("_converged")) for member in members])  # noqa: C419
        self.losses = [member.pop("_losses") for member in members][-1].numpy()
        device = tensors_in(self.density.model.batch)[0].device  # A checkpoint's are on the CPU.
        return {name: torch.cat([one[name].to(device) for one in members]) for name in members[0]}

    def prepare(self, calls: int, density: Density | None = None) -> None:
        """Compile for all the work to come, where no one part of it would repay that."""
        compile_gradient(density or self.objective, calls, self._rows_in_a_step)

    @property
    def _anchored(self) -> bool:
        return isinstance(self.objective, Conditional)

    @property
    def _rows_in_a_step(self) -> int | None:
        model = self.density.model
        usual = default_batch_size(model.batch.n_rows) if model.kind.optimizer == "adam" else None
        return self.batch_size or usual

    def _as_jobs(self, count: int, steps: int | None) -> list[dict[str, Tensor]]:
        """Each member is a job with its own seed. The checkpoint keeps those that are finished."""
        run, seeds = self.run, torch.randint(2**31, (count,)).tolist()
        slots = [run.checkpoint.slot(seed, steps) for seed in seeds]
        members = [{k: torch.tensor(v) for k, v in slot.saved.items()} for slot in slots]
        left = [i for i, member in enumerate(members) if not member]
        trainer = replace(self, run=Run(run.seed, run.progress))
        if run.executor is not None:
            plain, objective = (replace(d, kernels={}) for d in (self.density, self.objective))
            trainer = replace(trainer, density=plain, objective=objective, run=Run(run.seed))

        def keep(number: int, member: dict[str, Tensor]) -> None:
            members[left[number]] = member
            slots[left[number]].save(member)

        map_jobs(partial(trainer._job, steps, count), [seeds[i] for i in left], run.executor, keep)
        return members

    def _job(self, steps: int | None, count: int, seed: int) -> dict[str, Tensor]:
        self.evaluations, self.converged = 0, True
        with isolated(seed, self.density.model.dtype), poutine.block(), validation(False):
            member = self._one(steps, count)
        done = {"_evaluations": self.evaluations, "_converged": self.converged}
        return member | {k: torch.tensor(v) for k, v in (done | {"_losses": self.losses}).items()}

    def _one(self, steps: int | None, count: int) -> dict[str, Tensor]:
        model, n = self.density.model, self.density.model.batch.n_rows
        times = torch.randint(n, (n,)).bincount(minlength=n) if self.bootstrap else None
        if isinstance(self.objective, Conditional):
            self.objective.perturb()
        with nullcontext() if times is None else reweighted(model, times):
            z = self._modes(self.objective, 1, steps, count)
            member = as_draws(self.density, z)
            for stage in range(1, self.stages):
                later, offsets = self._later_stages
                latest = all_outputs(model, self.density.draw(z[0]))
                offsets.copy_(latest if stage == 1 else offsets + latest)
                z = self._modes(later, 1, steps, count)
                prefix = _STAGE.format(stage)
                member |= {prefix + k: v for k, v in as_draws(self.density, z).items()}
        return member

    @cached_property
    def _later_stages(self) -> tuple[Density, Tensor]:
        density = self.density
        offsets = 0 * all_outputs(density.model, density.draw(density.start(1)[0]))
        model = with_offsets(density.model, offsets)
        return Shifted(model, density.compile, kernels=density.kernels), offsets

    def _modes(self, density: Density, starts: int, steps: int | None, count: int) -> Tensor:
        self.prepare(count * (steps or 150), density)
        modes = find_modes(
            density,
            starts,
            replace(self.run, seed=int(torch.randint(2**31, ()))),
            steps=steps,
            rate=self.rate,
            batch_size=self._rows_in_a_step,
            jacobian=False,
            # Plain nets, annealed, all shrink their noise around the rows that they interpolate,
            # and end alike. At a constant rate they keep apart, with the noise of their own jitter.
            anneal=self._anchored or not density.model.kind.overfits,
        )
        if not (modes.z.isfinite().all() and np.isfinite(modes.losses[-1]).all()):
            raise FitError("A member's loss is not finite. Lower Ensemble(learning_rate=...).")
        self.evaluations += modes.evaluations
        self.losses, self.converged = modes.losses.mean(1), self.converged and modes.converged
        return modes.z


@dataclass(frozen=True, eq=False, kw_only=True)
class Adversarial(Density):
    """Each row counts half as it is, and half moved by ±`reach` the way that hurts it most."""

    reach: Tensor = field(repr=False)

    def terms(self, z: Tensor, batch: Batch | None = None) -> tuple[Tensor, Tensor, Tensor]:
        batch = self.model.batch if batch is None else batch
        with torch.enable_grad():
            x = batch.x.detach().requires_grad_()
            prior, log_jacobian, clean = super().terms(z, batch._replace(x=x))
            (slope,) = torch.autograd.grad(clean, x, retain_graph=True)
        moved = batch.x - self.reach * ((slope > 0).to(x.dtype) - (slope < 0).to(x.dtype))
        return prior, log_jacobian, (clean + super().terms(z, batch._replace(x=moved))[2]) / 2


def _with_uninformed(model: BoundModel, draws: dict[str, Tensor]) -> dict[str, Tensor]:
    """Plain members all end at the mode of a site that no row informs. They take prior draws."""
    nodes, count = model.example_trace.nodes, _size(draws)
    names = model.uninformed if count > 1 else ()
    return draws | {name: nodes[name]["fn"].sample((count,)).to(draws[name]) for name in names}


def _boosted_outputs(model: BoundModel, stages: int) -> Outputs | None:
    """The outputs of a boosted member: the sum of its stages'. None for a member of one stage."""
    if stages == 1:
        return None

    def outputs(draw: Draw, batch: Batch) -> Tensor:
        total = model.outputs(draw, batch)
        for prefix in map(_STAGE.format, range(1, stages)):
            own = {k.removeprefix(prefix): v for k, v in draw.items() if k.startswith(prefix)}
            if not own:
                raise UnsupportedError(
                    "A boosted member is a sum of nets, and this draw holds only the first. Use "
                    "fit.predict."
                )
            total = total + model.outputs(own, batch)
        return total

    return outputs


def _trial_lengths(n_rows: int, batch_size: int | None) -> list[int]:
    """The numbers of steps to choose among. They grow where a pass takes many minibatches."""
    epoch = n_rows / (batch_size or default_batch_size(n_rows) or n_rows)
    return [int(length * min(max(1, epoch / 4), 8)) for length in _LENGTHS]


def _monte_carlo_error(trainer: _Trainer, draws: dict[str, Tensor]) -> float:
    """The standard error of the members' mean density over that mean, averaged over rows."""
    model, outputs = trainer.density.model, _boosted_outputs(trainer.density.model, trainer.stages)
    rows = model.batch.take(slice(None, None, -(-model.batch.n_rows // _SCORED_ROWS)))
    if outputs is None:
        terms = row_terms(model, draws, rows)
    else:
        with torch.no_grad():
            terms = map_draws(lambda draw: terms_at(model, outputs(draw, rows), rows), draws)
    shares = terms.double().softmax(0)
    return float(shares.std(0).mean().nan_to_num(1.0) * len(shares) ** 0.5)


def _has_independent_rows(model: BoundModel) -> bool:
    return model.independent_rows and model.batch.n_rows > 0


def _size(draws: dict[str, Tensor]) -> int:
    return len(next(iter(draws.values())))


def _all_alike(draws: dict[str, Tensor]) -> bool:
    return all(torch.allclose(v, v[:1].expand_as(v), rtol=1e-3, atol=1e-5) for v in draws.values())
