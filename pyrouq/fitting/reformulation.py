"""Choosing the form in which a method fits a user's program, and coming back from it."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from pyro import poutine
from torch import Tensor

from pyrouq.compiler import Density
from pyrouq.core import handlers
from pyrouq.core.isolation import isolated, validation
from pyrouq.data.frames import listing
from pyrouq.errors import FitError, UnsupportedError, notice
from pyrouq.inference.guides.family import Family
from pyrouq.inference.mcmc.nuts import NUTS
from pyrouq.inference.method import Method, Run
from pyrouq.inference.vi import SVI
from pyrouq.inference.vi.elbo import Guided
from pyrouq.program.enumeration import sum_out
from pyrouq.program.missing import imputed_sites, with_missing
from pyrouq.program.model import BoundProgram
from pyrouq.program.noncentred import non_centred
from pyrouq.program.reformulated import Reformulated, recovered, starting_values
from pyrouq.protocols import BoundModel, Draw, Posterior
from pyrouq.protocols.abilities import UserProgram

_RETRY = 2**20  # The purpose of the second run's seed.


def form_for(bound: BoundModel, method: Method | str) -> tuple[BoundModel, list[str]]:
    """The form to fit, and the sites that it handles, which `form_of` makes it from again."""
    if not isinstance(bound, BoundProgram):
        return bound, []
    imputed = imputed_sites(bound)
    names = [name for name, site in bound.sites.items() if site.discrete or name in imputed]
    own_guide = has_own_guide(method)
    if own_guide and names:
        drawn = _drawn_by(method, bound, names)
        names = [name for name in names if name not in drawn]
    try:
        form = form_of(bound, names)
    except UnsupportedError:
        if not own_guide:
            raise
        return bound, []
    if summed := [n for n, site in bound.sites.items() if site.discrete and n not in form.sites]:
        notice(f"Discrete sites are summed out, and drawn after the fit: {listing(summed, 4)}.")
    return form, names


def form_of(bound: BoundModel, handled: Collection[str]) -> BoundModel:
    if not isinstance(bound, BoundProgram):
        return bound
    form = with_missing(bound, [name for name in imputed_sites(bound) if name in handled])
    discrete = [name for name, site in form.sites.items() if site.discrete and name in handled]
    return sum_out(form, discrete) if discrete else form


def restored(form: BoundModel, posterior: Posterior) -> Posterior:
    """The posterior of a form, with the user's own sites."""
    if not isinstance(form, Reformulated):
        return posterior
    chains, draws = posterior.shape
    flat = {name: value.flatten(0, 1) for name, value in posterior.samples.items()}
    found = recovered(
        form, flat or {"_none": torch.zeros(1)}, posterior.points, posterior.kind == "point"
    )
    samples = {k: v.unflatten(0, (chains, draws)) for k, v in found.items() if k != "_none"}
    return replace(posterior, samples=samples)


def starts_for(form: BoundModel, starts: list[dict[str, Tensor]]) -> tuple[Draw, ...]:
    with validation(False), torch.no_grad():
        return tuple(starting_values(form, start) for start in starts)


def less_divergent(
    method: Method, density: Density, first: Posterior, run: Run, starts: list[dict[str, Tensor]]
) -> tuple[Density, Posterior]:
    """Where NUTS diverged, the better of that run and one in the non-centred form."""
    before = int(np.sum(first.stats.get("diverging", 0)))
    wanted = (
        isinstance(method, NUTS) and method.reparam and before and not first.info["interrupted"]
    )
    form = non_centred(density.model) if wanted and isinstance(density.model, UserProgram) else None
    if form is None:
        return density, first
    other = Density(form, density.compile, first.points, init=starts_for(form, starts))
    with torch.enable_grad(), validation(False):
        try:
            second = method.run(other, replace(run, seed=run.seeds(1, purpose=_RETRY)[0], done={}))
        except (FitError, KeyboardInterrupt):  # The first run's draws must not be lost.
            notice(f"A second run, with {listing(form.names, 4)} non-centred, did not finish.")
            return density, first
        finally:
            run.checkpoint.flush()
    after = int(np.sum(second.stats["diverging"]))
    better = after < before and not second.info["interrupted"]
    notice(
        f"{before} draws diverged, so NUTS ran again with {listing(form.names, 4)} non-centred, "
        f"and {after} did. The {'second' if better else 'first'} run is kept. "
        "NUTS(reparam=False) runs the model only as it is written."
    )
    cost = {"gradient_evaluations": sum(p.info["gradient_evaluations"] for p in (first, second))}
    if not better:
        return density, replace(first, info=first.info | cost)
    info = second.info | cost | {"non_centred": list(form.names)}
    return other, replace(second, info=info)


def has_own_guide(method: Method | str) -> bool:
    return (
        isinstance(method, SVI) and callable(method.guide) and not isinstance(method.guide, Family)
    )


@dataclass(frozen=True)
class Exact(Method, stored_as="fitting.Exact"):
    """For a form with nothing left to fit: its recovered sites are independent, exact draws."""

    name = "exact"

    def run(self, density: Density, run: Run) -> Posterior:
        return Posterior("chains", {"_none": torch.zeros(4, 1000)})


def _drawn_by(method: Any, bound: BoundProgram, names: list[str]) -> set[str]:
    """What a user's guide samples, for a model that does not show these sites."""
    with isolated(0, bound.dtype), validation(False), torch.no_grad():
        try:
            guide = method.guide(poutine.block(bound.guide_model(), hide=names))
            nodes = Guided(guide, bound.guide_arguments).trace(bound.example).nodes
        except Exception:  # The user's code. SVI runs it again, and explains what fails.
            return set(names)
    return {name for name, site in nodes.items() if handlers.is_latent(site)}
