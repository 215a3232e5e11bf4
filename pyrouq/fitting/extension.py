"""More draws from a fit's chains."""

import time
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from pyro import poutine

from pyrouq.compiler import Density
from pyrouq.core.isolation import isolated, validation
from pyrouq.core.progress import Progress
from pyrouq.core.settings import check_count
from pyrouq.errors import FitError, UnsupportedError
from pyrouq.fitting.reformulation import restored, starts_for
from pyrouq.fitting.state import FitState
from pyrouq.inference.mcmc.sampler import Sampler
from pyrouq.inference.method import Run
from pyrouq.protocols import Posterior

_EXTENSION = 2**21  # With the chains' length, the purpose of an extension's seed.


def extended(fit: FitState, draws: int, progress: bool) -> tuple[Posterior, dict[str, Any]]:
    """The posterior and the info of a fit whose chains have each taken `draws` more."""
    started, draws, old = time.perf_counter(), check_count(draws, "draws"), fit.draws
    if not isinstance(fit.method, Sampler):
        raise UnsupportedError(
            f"extend runs chains on, and a fit by {fit.info['method']!r} has none. Fit again with "
            "init=fit, or see fit.predict(sampling=...) for more draws from an approximation."
        )
    fit.require_rows("extend")
    if fit.witness:
        fit.witness.require_same()
    chains, length = old.shape
    seed = Run(fit.info["seed"]).seeds(1, purpose=_EXTENSION + length)[0]
    settings: dict[str, Any] = {"chains": chains, "draws": draws}
    settings |= {"dense": True} if "dense" in fit.info else {}
    compile: Any = False if fit.info["backend"] == "eager" else "auto"
    with isolated(seed, fit.bound.dtype), poutine.block():
        last = [
            {**old.points, **{k: v[c, -1] for k, v in old.samples.items()}} for c in range(chains)
        ]
        density = Density(fit.form, compile, old.points, init=starts_for(fit.form, last))
        with torch.enable_grad(), validation(False):
            new = replace(fit.method, **settings).run(density, Run(seed, Progress(progress)))
        new = restored(fit.form, new)
    if new.shape[0] != chains:
        raise FitError(f"Only {new.shape[0]} of the {chains} chains went on. The fit is unchanged.")
    cost = {"gradient_evaluations": new.info["gradient_evaluations"]}
    cost["seconds"] = time.perf_counter() - started
    kept = [
        problem for problem in old.problems if not problem.startswith("Sampling was interrupted")
    ]
    posterior = replace(
        old,
        samples={k: torch.cat([v, new.samples[k]], 1) for k, v in old.samples.items()},
        stats={k: np.concatenate([v, new.stats[k]], 1) for k, v in old.stats.items()},
        problems=tuple(dict.fromkeys([*kept, *new.problems])),
    )
    info = {name: fit.info[name] + more for name, more in cost.items()}
    return posterior, fit.info | info | {"interrupted": new.info["interrupted"]}
