"""The evidence lower bound of a Pyro model and guide, as a function of one vector of parameters."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.infer.util import MultiFrameTensor
from pyro.poutine.guide import GuideMessenger
from torch import Tensor

from pyrouq.compiler.density import Density, Layout, row_log_prob, split_log_density
from pyrouq.compiler.gradient import GradientKernel, compile_noisy
from pyrouq.core import handlers
from pyrouq.core.cached import cached_property
from pyrouq.core.isolation import validation
from pyrouq.core.points import Points
from pyrouq.core.vectorize import map_draws
from pyrouq.data.batch import Batch
from pyrouq.errors import InputError, notice

Handler = Callable[[], AbstractContextManager[Any]]


@dataclass(frozen=True, eq=False)
class Guided:
    """A Pyro guide, and the arguments that it takes for a batch of rows."""

    guide: Callable[..., Any]
    arguments: Callable[[Batch], tuple[Any, ...]] = lambda batch: (batch,)

    def trace(self, batch: Batch) -> Any:
        if isinstance(self.guide, GuideMessenger):
            self.guide(*self.arguments(batch))
            return self.guide.get_traces()[1]
        return poutine.trace(self.guide).get_trace(*self.arguments(batch))

    def draw(self, batch: Batch, observed: Batch) -> Any:
        """Sample the latent sites, in view of outer handlers.

        A messenger guide runs the model, and would take a missing y for one more latent site, so it
        runs on `observed` rows and out of view.
        """
        if not isinstance(self.guide, GuideMessenger):
            return self.guide(*self.arguments(batch))
        with poutine.block():
            sites = filter(handlers.is_latent, self.trace(observed).nodes.values())
        with handlers.Choose(lambda site: site["infer"].pop("value")):
            return {
                s["name"]: pyro.sample(s["name"], s["fn"], infer={"value": s["value"]})
                for s in sites
            }


@dataclass(frozen=True, eq=False, kw_only=True)
class Elbo(Density):
    """One draw's estimate of E log p(data | z) − kl_weight × KL(q ‖ prior).

    Its vector holds the guide's parameters and the model's point sites, unconstrained.

    Attributes
    ----------
    around
        A handler around the model's program, such as Flipout.
    kl_weight
        Changed in place, for warm-up and tempering, with no need to compile again.
    """

    guided: Guided
    around: Handler = nullcontext
    kl_weight: Tensor = field(default_factory=lambda: torch.ones((), dtype=torch.float64))
    _baselines: dict[str, Tensor] = field(default_factory=dict, repr=False)

    @cached_property
    def parameters(self) -> Points:
        """One set for guide and model, as each may call the other."""
        with validation(False):
            return Points(lambda: self._traces(self._start_rows))

    @cached_property
    def layout(self) -> Layout:
        return Layout.of(self.parameters.initial())

    def initial(self) -> Tensor:
        return self.layout.join(self.parameters.initial(), self.model.dtype)

    def terms(self, z: Tensor, batch: Batch | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Whatever belongs to no row, zero, and the rows' log-likelihood."""
        batch = self.model.batch if batch is None else batch
        with self.parameters.using(self.layout.split(z)):
            guide, model = self._traces(batch)
            log_q, kl, others, rows = self._parts(guide, model, batch)
            if scored := [name for name in log_q if name in self._not_reparameterised]:
                others = others + self._score_terms(guide, model, log_q, scored, batch)
        return others - self.kl_weight * kl, torch.zeros_like(rows), rows

    def _parts(
        self, guide: Any, model: Any, batch: Batch
    ) -> tuple[dict[str, Tensor], Tensor, Tensor, Tensor]:
        """Each site's log q, log q − log prior, and the observed terms without and with rows."""
        log_q = {n: handlers.site_log_prob(s) for n, s in guide.nodes.items() if _is_term(s)}
        scored = self._not_reparameterised
        kl = sum((v.detach() if n in scored else v).sum().double() for n, v in log_q.items())
        kl = kl - self._log_density(model, handlers.is_latent, None)[0]
        return log_q, kl, *self._log_density(model, handlers.is_observed, batch.weights)

    def importance_sample(
        self, values: Mapping[str, Tensor], draws: int
    ) -> tuple[dict[str, Tensor], Tensor]:
        """As `sample`, and log p(z, data) − log q(z) for each draw."""
        _ = self._not_reparameterised  # Found now, and not under vmap.

        def one(_: Tensor) -> tuple[dict[str, Tensor], Tensor]:
            with self.parameters.using(values):
                guide, model = self._traces(self.model.batch)
                kl, others, rows = self._parts(guide, model, self.model.batch)[1:]
                sites = {name: guide.nodes[name]["value"].clone() for name in self.model.sites}
                return sites, others + rows - kl

        with torch.no_grad():
            return map_draws(one, torch.zeros(draws))

    def sample(self, values: Mapping[str, Tensor], draws: int) -> dict[str, Tensor]:
        """``(draw, ...)`` for each latent site, from the guide with these parameters."""

        def one(_: Tensor) -> dict[str, Tensor]:
            with self.parameters.using(values):
                nodes = self.guided.trace(self._start_rows).nodes
                return {name: nodes[name]["value"].clone() for name in self.model.sites}

        with torch.no_grad():
            return map_draws(one, torch.zeros(draws))

    def compiled(self, calls: int, batch_size: int | None) -> GradientKernel:
        """The estimate and its gradient on minibatches, checked against Pyro on the same noise."""
        compile = self.compile
        if self._not_reparameterised:
            compile = False
            notice(
                f"The guide cannot reparameterise {', '.join(self._not_reparameterised)}, so SVI "
                "uses score-function gradients, which are noisier and are not compiled."
            )
        gradient = compile_noisy(self, self.initial(), calls, batch_size, compile)
        self._baselines.clear()
        return gradient

    def check(self) -> None:
        """Refuse a guide that does not fit the model. Compiled code has no checks."""
        guide, model = self._first_traces
        drawn = {n: s for n, s in guide.nodes.items() if handlers.is_latent(s)}
        for name in self.model.sites.keys() - drawn.keys():
            raise InputError(
                f"The guide does not sample the latent site {name!r}, which would be left at its "
                f"prior. It samples: {', '.join(drawn) or 'nothing'}. Add it, or mend its name."
            )
        for name, site in drawn.items():
            if name in self.model.sites:
                _require_support(site, model.nodes[name])
            elif not site["infer"].get("is_auxiliary"):
                raise InputError(
                    f"The guide samples {name!r}, which is no latent site of the model. Remove it, "
                    "or mark it with infer={'is_auxiliary': True}."
                )
        if not self.dim:
            raise InputError("The guide has no pyro.param, so SVI has nothing to fit. Add one.")

    @cached_property
    def _first_traces(self) -> tuple[Any, Any]:
        with self.parameters.using({}), validation(False), torch.no_grad():
            return self._traces(self._start_rows)

    @cached_property
    def _not_reparameterised(self) -> list[str]:
        nodes = self._first_traces[0].nodes.items()
        return [n for n, s in nodes if handlers.is_latent(s) and not s["fn"].has_rsample]

    def _traces(self, batch: Batch) -> tuple[Any, Any]:
        guide = self.guided.trace(batch)
        for name in self.model.sites.keys() & guide.nodes.keys():
            _require_shape(guide.nodes[name], self.model.sites[name].shape)
        with poutine.trace() as seen, poutine.replay(trace=guide), self.around():
            self.model.program(batch._replace(fresh_noise=True))
        return guide, seen.trace

    def _log_density(
        self, trace: Any, keep: Callable[[handlers.Message], bool], weights: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        kept = SimpleNamespace(nodes={n: s for n, s in trace.nodes.items() if keep(s)})
        return split_log_density(kept, self.model.is_row_term, weights)

    def _score_terms(
        self, guide: Any, model: Any, log_q: dict[str, Tensor], scored: list[str], batch: Batch
    ) -> Tensor:
        """Zero, with the score-function gradient: ∇ log q × (its plate's terms − their mean)."""
        costs = MultiFrameTensor()
        for name, value in log_q.items():
            costs.add((guide.nodes[name]["cond_indep_stack"], -self.kl_weight * value.detach()))
        for site in filter(_is_term, model.nodes.values()):
            cost = handlers.site_log_prob(site).detach()
            if handlers.is_latent(site):
                cost = self.kl_weight * cost
            elif self.model.is_row_term(site) and batch.weights is not None:
                weights = batch.weights.reshape(-1, *(1,) * (cost.ndim - 1))
                cost = (
                    cost * weights if cost.ndim else (row_log_prob(site).detach() * weights).sum()
                )
            costs.add((site["cond_indep_stack"], cost))
        total = torch.zeros((), dtype=torch.float64)
        for name in scored:
            cost = costs.sum_to(guide.nodes[name]["cond_indep_stack"])
            baseline = self._baselines.get(name, cost)
            self._baselines[name] = baseline.lerp(cost, 0.1).where(cost.isfinite(), baseline)
            total = total + ((log_q[name] - log_q[name].detach()) * (cost - baseline)).sum()
        return total


def _is_term(site: handlers.Message) -> bool:
    return handlers.is_latent(site) or handlers.is_observed(site)


def _require_shape(guide: handlers.Message, shape: tuple[int, ...]) -> None:
    name, value = guide["name"], guide["value"]
    if tuple(value.shape) != shape:
        raise InputError(
            f"The guide gives {name!r} the shape {tuple(value.shape)}, and the model gives it "
            f"{shape}. Give the guide's distribution the model's plates and event shape."
        )


def _require_support(guide: handlers.Message, model: handlers.Message) -> None:
    name, value = guide["name"], guide["value"]
    ours, theirs = (handlers.elementwise(site["fn"].support) for site in (guide, model))
    unbounded = ours is torch.distributions.constraints.real and ours is not theirs
    point = isinstance(handlers.unwrapped(guide["fn"]), handlers.dist.Delta)
    changed = isinstance(handlers.unwrapped(guide["fn"]), handlers.dist.TransformedDistribution)
    if (unbounded and not (point or changed)) or not model["fn"].support.check(value).all():
        raise InputError(
            f"The guide can give {name!r} values outside the model's support, {theirs}. Use a "
            "distribution with that support, such as LogNormal for a positive site."
        )
