"""Draws of a model's latent sites from their prior, whatever factors are part of it."""

import math
from dataclasses import replace

import torch
from pyro.ops.stats import split_gelman_rubin
from torch import Tensor

from pyrouq.compiler import Density
from pyrouq.core import handlers
from pyrouq.core.vectorize import map_draws
from pyrouq.errors import FitError, UnsupportedError
from pyrouq.fitting.divergences import less_divergent
from pyrouq.fitting.draws import Draws
from pyrouq.fitting.reformulation import Exact, restored
from pyrouq.inference.mcmc.nuts import NUTS
from pyrouq.inference.method import Run
from pyrouq.program.drawing import drawn
from pyrouq.program.enumeration import sum_out
from pyrouq.program.prior import TiltedPrior, tilting
from pyrouq.protocols import BoundModel, Draw

_STREAM = 2**22  # The purpose of the prior's seed.
# Effective proposals for each draw that is kept, so that few draws are copies.
_OVERSAMPLING = 5
_PROPOSALS, _VALUES, _ROUNDS = 2**14, 2**22, 30
_R_HAT = 1.1

_IMPROPER = (
    "A prior is improper or cannot be sampled, so there is no prior predictive. Give that site a "
    "proper prior, however wide."
)


def prior_draws(bound: BoundModel, n: int, seed: int, points: Draw | None = None) -> Draws:
    """`n` draws of every latent site. Point sites have these values, or else their first.

    Sites that a factor or a scale bears on are drawn by importance resampling, or by NUTS where
    that would take too many proposals. The others then follow from their own distributions.
    """
    empty = Draws(bound, bound.outputs, {"_none": torch.zeros(n)}, points or {}, None, 1, seed)
    if not bound.sites:
        return empty
    run = Run(Run(seed).seeds(1, _STREAM)[0])

    def completed(given: Draw) -> dict[str, Tensor]:
        nodes = _ancestral(bound, given, empty.points)
        return {name: nodes[name]["value"] for name in bound.sites}

    try:
        with replace(empty, seed=run.seed).running():
            given = empty.values
            if tilting(bound) and (prior := TiltedPrior.of(bound)).sites:
                completed(prior.central_draw)  # It is refused now if the rest cannot be drawn.
                given = _resampled(prior, n, empty.points) or _sampled(prior, n, empty.points, run)
            return replace(empty, values=map_draws(completed, given))
    except NotImplementedError:
        raise UnsupportedError(_IMPROPER) from None


def _ancestral(model: BoundModel, given: Draw, points: Draw) -> dict[str, handlers.Message]:
    def choose(site: handlers.Message) -> Tensor:
        if site["name"] in given:
            return given[site["name"]]
        if handlers.is_flat(site["fn"]) or site["mask"] is False:
            raise NotImplementedError
        return drawn(site["fn"])

    return model.trace(handlers.Choose(choose), points, model.example).nodes


def _resampled(prior: TiltedPrior, n: int, points: Draw) -> dict[str, Tensor] | None:
    """Each of the `n` is drawn from all the proposals, by weight. None if they fall short."""

    def propose(_: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        nodes = _ancestral(prior, {}, points)
        weight = torch.zeros((), dtype=torch.float64)
        for site in (nodes[name] for name in tilting(prior.inner)):
            extra = site if site["is_observed"] else site | {"scale": site["scale"] - 1}
            weight = weight + handlers.site_log_prob(extra).sum()
        return {name: nodes[name]["value"] for name in prior.sites}, weight

    size = min(_PROPOSALS, 2 + _VALUES // sum(math.prod(s.shape) for s in prior.sites.values()))
    try:
        torch.vmap(propose, randomness="different")(torch.zeros(2))
    except NotImplementedError:
        return None
    except (RuntimeError, ValueError, TypeError, IndexError):  # One at a time, they are dear.
        size = min(size, n)
    kept: dict[str, Tensor] = {}
    total = squares = torch.tensor(-torch.inf, dtype=torch.float64)
    for done in range(1, _ROUNDS + 1):
        values, weights = map_draws(propose, torch.zeros(size))
        weights = weights.where(~weights.isnan(), -torch.inf)
        if not (mass := weights.logsumexp(0)).isfinite():
            return None
        total, squares = total.logaddexp(mass), squares.logaddexp((2 * weights).logsumexp(0))
        picks = torch.multinomial((weights - mass).exp(), n, replacement=True)
        new = torch.rand(n) < (mass - total).exp()
        for name, value in values.items():
            kept.setdefault(name, value[picks])[new] = value[picks[new]]
        effective = float((2 * total - squares).exp())
        if effective >= _OVERSAMPLING * n:
            return kept
        if effective / done * _ROUNDS < _OVERSAMPLING * n / 2:
            break
    return None


def _sampled(prior: TiltedPrior, n: int, points: Draw, run: Run) -> dict[str, Tensor]:
    discrete = [name for name, site in prior.sites.items() if site.discrete]
    form = sum_out(prior, discrete) if discrete else prior
    method = NUTS(draws=max(n, 300), warmup=300, max_tree_depth=8)
    density = Density(form, fixed={**prior.points.initial(), **points})
    try:
        with torch.enable_grad():
            first = method.run(density, run) if form.sites else Exact().run(density, run)
            density, posterior = less_divergent(method, density, first, run, [])
    except FitError:
        raise UnsupportedError(_IMPROPER) from None
    for name in form.sites:
        if split_gelman_rubin(posterior.samples[name].double()).nan_to_num(1.0).max() > _R_HAT:
            raise UnsupportedError(
                f"Chains on the prior of {name!r}, with its factors, do not converge, so there is "
                "no prior predictive. If that prior is improper, give the site a proper one."
            )
    samples = {k: v.flatten(0, 1) for k, v in restored(density.model, posterior).samples.items()}
    picks = torch.linspace(0, math.prod(posterior.shape) - 1, n).round().long()
    return {name: values[picks] for name, values in samples.items()}
