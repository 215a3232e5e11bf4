"""The pilot: a few short MCLMC chains on a small net, at about a tenth of the sampler's cost.

It is too short to be the answer, and long enough for what an optimiser cannot find. Laplace, the
ensemble and the guides take the prior's scales and the noise level from it, since neither has a
useful mode. The diagnosis takes it as the reference for any approximation.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pyrouq.compiler import Density
from pyrouq.core.isolation import isolated, validation
from pyrouq.core.vectorize import map_draws
from pyrouq.errors import FitError, UnsupportedError, listening
from pyrouq.inference.mcmc.mclmc import MCLMC
from pyrouq.inference.method import Run
from pyrouq.inference.nets import training_chunks
from pyrouq.protocols import BoundModel, Posterior
from pyrouq.protocols.abilities import (
    HasProcess,
    free_scales,
    hold_scales,
    is_continuous,
    is_pretrained,
    row_cost,
)

_CHAINS, _DRAWS, _WARMUP, _THIN = 4, 40, 2000, 40
_GRADIENTS = 20_000  # With the search for starts.
# Work is counted in multiplications. A call of a compiled gradient costs this much by itself.
_CALL, _MOST_WORK, _ROUGH_WORK = 50_000, 2_000_000, 700_000
# A tuned fit's steps, with their random numbers and held-out scores, take six times as long as
# their count suggests. So this much buys half of its time.
_AFFORDED, _USUAL_BATCH, _LEAST_LENGTH = 3, 128, 0.5


@dataclass(frozen=True)
class Pilot:
    """Short chains on `model`, in which any scales that the prior learns are free."""

    model: BoundModel
    posterior: Posterior

    @property
    def evaluations(self) -> int:
        return self.posterior.info["gradient_evaluations"]

    def draws(self, every: int = 1) -> dict[str, Tensor]:
        """``(draw, ...)``, evenly from all the chains."""
        return {k: v.flatten(0, 1)[::every] for k, v in self.posterior.samples.items()}

    def outputs(self, every: int = 1) -> Tensor:
        """``(draw, row, k)`` on the training rows."""
        model, points, draws = self.model, self.posterior.points, self.draws(every)
        with torch.no_grad():
            parts = [
                map_draws(lambda draw, rows=rows: model.outputs(points | draw, rows), draws)  # type: ignore[misc]
                for rows in training_chunks(model, 1024)
            ]
        return torch.cat(parts, 1)


def with_pilot(model: BoundModel, run: Run, asked: bool | None, rough: bool = False) -> BoundModel:
    """For `Method.prepare`: the model with its scales held, at the pilot's if it gets one.

    It does if it is small enough, or that was `asked` for. `pilot_of` then gives the pilot. A
    `rough` method gains little from a precise one, so where gradients are costly its chains are cut
    short, to no less than the diagnosis needs.
    """
    if asked and not _can_sample(model):
        raise UnsupportedError(
            "pilot=True needs a likelihood with rows in memory, and no GP or pretrained net. Leave "
            "it out."
        )
    work = _work(model, model.batch.n_rows) if asked or _can_afford(model, run) else math.inf
    length = min(max(_ROUGH_WORK / work, _LEAST_LENGTH), 1.0) if rough else 1.0
    pilot = _run(model, run, length) if asked or work <= _MOST_WORK else None
    return hold_scales(model, pilot.posterior.samples if pilot else None)


def pilot_info(run: Run) -> dict[str, bool]:
    """For a posterior's info."""
    return {"pilot": True} if pilot_of(run) else {}


def learns_scales(model: BoundModel) -> bool:
    return free_scales(model) is not model


def pilot_of(run: Run) -> Pilot | None:
    return run.done.get("pilot")


def reference_for(model: BoundModel, run: Run, evaluations: int) -> Pilot | None:
    """The fit's pilot, or a new one where it takes under half as long as the fit's gradients."""
    if "pilot" in run.done or not _can_afford(model, run):
        return pilot_of(run)
    rows = model.batch.n_rows
    allowed = _AFFORDED * evaluations * _work(model, min(rows, _USUAL_BATCH))
    length = min(allowed / (_GRADIENTS * _work(model, rows)), 1.0)
    return _run(model, run, length) if length >= _LEAST_LENGTH else None


def _can_afford(model: BoundModel, run: Run) -> bool:
    """Uncompiled, even the smallest pilot takes minutes."""
    return run.compile is not False and _can_sample(model)


def _can_sample(model: BoundModel) -> bool:
    """Not a GP, whose gradient costs far more than its size suggests."""
    smooth = model.sites and is_continuous(model)
    apart = model.stream or is_pretrained(model) or isinstance(model, HasProcess)
    return bool(smooth and model.observed is not None and not (apart or model.not_a_likelihood))


def _work(model: BoundModel, rows: int) -> int:
    return _CALL + rows * row_cost(model, Density(model).dim)


def _run(model: BoundModel, run: Run, length: float) -> Pilot | None:
    free, seed = free_scales(model), run.seeds(1, purpose=7)[0] // 2
    sampler = MCLMC(_CHAINS, _DRAWS, round(_WARMUP * length), round(_THIN * length))
    # Its notices are about a fit that the user never sees.
    with isolated(seed, free.dtype), validation(False), torch.enable_grad(), listening(_ignore):
        density = Density(free, run.compile)
        density.validate(density.start(1)[0])
        try:
            posterior = sampler.run(density, Run(seed, run.progress))
        except FitError:  # The method itself may still do, and is then not checked.
            posterior = None
    if posterior and posterior.info["interrupted"]:
        raise KeyboardInterrupt("Stopped in the pilot chains, so there is no fit to keep.")
    run.done["pilot"] = posterior and Pilot(free, posterior)
    return pilot_of(run)


def _ignore(_: str) -> None:
    pass
