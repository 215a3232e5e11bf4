"""Choosing the form in which a method fits a user's program, and coming back from it."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor

from pyrouq.compiler import Density
from pyrouq.core import handlers
from pyrouq.core.isolation import isolated, validation
from pyrouq.core.vectorize import map_draws
from pyrouq.data.frames import listing
from pyrouq.errors import UnsupportedError, notice
from pyrouq.inference.guides.family import Family
from pyrouq.inference.method import Method, Run
from pyrouq.inference.vi import SVI
from pyrouq.inference.vi.elbo import Guided
from pyrouq.program.enumeration import SummedOut, sum_out
from pyrouq.program.loops import stem, step_by_step
from pyrouq.program.missing import imputed_sites, with_missing
from pyrouq.program.model import BoundProgram
from pyrouq.program.reformulated import Reformulated, recovered, starting_values
from pyrouq.protocols import BoundModel, Draw, Posterior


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
    if handled and bound.arguments.loops:
        if bound.batch.weights is not None:
            raise UnsupportedError(
                "weights= needs the rows in a plate, for discrete sites to be summed out, and this "
                "model loops over them. Repeat the rows themselves."
            )
        bound = step_by_step(bound)
    form = with_missing(bound, [name for name in imputed_sites(bound) if name in handled])
    discrete = [name for name, site in form.sites.items() if site.discrete and name in handled]
    return sum_out(form, discrete) if discrete else form


def summed_terms(bound: BoundProgram, draws: Draw, name: str) -> Tensor | None:
    """``(draw, row)``: a site's terms given the other rows, with the discrete sites summed out.

    None where that cannot be done, and the terms must be taken given those sites' draws.
    """
    try:
        form = form_of(bound, [k for k, site in bound.sites.items() if site.discrete])
    except UnsupportedError:
        return None
    if not isinstance(form, SummedOut):
        return None

    def one(draw: Draw) -> Tensor:
        cells = form.left_out(draw)
        steps = [terms for site, terms in cells.items() if stem(site) == name]
        return (
            torch.stack(steps)
            if name in bound.arguments.loops and steps
            else cells.get(name, torch.zeros(0))
        )

    terms = map_draws(one, {k: v for k, v in draws.items() if k in form.sites} or draws)
    return terms.double() if terms.shape[1:] == (len(bound.index),) else None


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


def with_shared_sites(form: BoundModel, guide: Callable[[], Any], points: Draw) -> Any:
    """Run a form's guide, and then draw those of its hidden sites that new rows do not draw."""
    user = form
    while isinstance(user, Reformulated):
        user = user.inner
    shared = [n for n, site in user.sites.items() if n not in form.sites and not site.per_row]
    if not shared:
        return guide()
    with poutine.trace() as seen:
        result = guide()
    draw = {name: seen.trace.nodes[name]["value"].detach()[None] for name in form.sites}
    found = recovered(form, draw, points)
    for name in shared:
        pyro.sample(name, dist.Delta(found[name][0], event_dim=found[name].ndim - 1))
    return result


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
