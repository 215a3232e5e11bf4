"""Running NUTS again where a user's program diverged: non-centred, and then with a dense metric.

A diagonal metric cannot follow a ridge, such as the one along which a random walk's steps trade
off against each other. nutpie's is the worse for that: it scales each axis by the gradient's spread
too, which the ridge's walls inflate, and settles on steps that are too long for its narrow end.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyrouq.compiler import Density
from pyrouq.core.isolation import validation
from pyrouq.data.frames import listing
from pyrouq.errors import FitError, notice
from pyrouq.fitting.reformulation import starts_for
from pyrouq.inference.mcmc.nuts import NUTS
from pyrouq.inference.method import Method, Run
from pyrouq.program.noncentred import non_centred
from pyrouq.protocols import Posterior
from pyrouq.protocols.abilities import UserProgram

_RETRY = 2**20  # The purpose of the later runs' seeds.
# Learning correlations is dear: it waits for this share of divergences, in up to so many unknowns.
_OFTEN, _MOST_DENSE = 0.005, 500


def less_divergent(
    method: Method, density: Density, first: Posterior, run: Run, starts: list[dict[str, Tensor]]
) -> tuple[Density, Posterior]:
    """The run that diverged least, and its density."""
    model, best = density.model, first
    if not (isinstance(method, NUTS) and isinstance(model, UserProgram)):
        return density, best
    seeds = run.seeds(2, purpose=_RETRY)

    def again(how: str, off: str, method: NUTS, other: Density, seed: int, **mark: Any) -> Any:
        try:
            with torch.enable_grad(), validation(False):
                second = method.run(other, replace(run, seed=seed, done={}))
        except (FitError, KeyboardInterrupt):  # The draws so far must not be lost.
            notice(f"A second run of NUTS, {how}, did not finish.")
            return density, best
        finally:
            run.checkpoint.flush()
        better = _count(second) < _count(best) and not second.info["interrupted"]
        notice(
            f"{_count(best)} draws diverged, so NUTS ran again {how}, and {_count(second)} did. "
            f"The {'later' if better else 'earlier'} run is kept. NUTS({off}=False) turns this off."
        )
        cost = {"gradient_evaluations": sum(p.info["gradient_evaluations"] for p in (best, second))}
        if not better:
            return density, replace(best, info=best.info | cost)
        return other, replace(second, info=best.info | second.info | cost | mark)

    if first.info["interrupted"] or not _count(first):
        return density, best
    if method.reparam and (form := non_centred(model)):
        other = Density(form, density.compile, first.points, init=starts_for(form, starts))
        how = f"with {listing(form.names, 4)} non-centred"
        density, best = again(how, "reparam", method, other, seeds[0], non_centred=[*form.names])
    often = _count(best) > _OFTEN * best.stats["diverging"].size
    unset = method.dense is None and not method.is_dense(density)
    if often and unset and 1 < density.dim <= _MOST_DENSE and model.kind.dense_mass_up_to:
        other = replace(density, fixed=first.points) if first.points else density
        how, dense = "with a mass matrix that learns correlations", replace(method, dense=True)
        density, best = again(how, "dense", dense, other, seeds[1], dense=True)
    return density, best


def _count(posterior: Posterior) -> int:
    return int(np.sum(posterior.stats["diverging"]))
