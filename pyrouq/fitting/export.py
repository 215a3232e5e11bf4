"""A fit as ArviZ's groups."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import torch
import xarray as xr
from torch import Tensor

from pyrouq import __version__
from pyrouq.core import handlers
from pyrouq.core.cached import cached_property
from pyrouq.data.rows import PER_ROW, row_index
from pyrouq.errors import InputError, UnsupportedError, warn
from pyrouq.fitting.arviz_compat import container
from pyrouq.fitting.draws import Draws
from pyrouq.fitting.labels import escape
from pyrouq.fitting.observed import has_other_sites, log_likelihoods, observed_values, replicates
from pyrouq.fitting.prior_draws import prior_draws
from pyrouq.fitting.state import FitState
from pyrouq.program.model import BoundProgram
from pyrouq.protocols import Component
from pyrouq.protocols.abilities import UserProgram, before_data

GROUPS = (
    "posterior",
    "sample_stats",
    "log_likelihood",
    "log_prior",
    "prior",
    "prior_predictive",
    "posterior_predictive",
    "predictions",
    "observed_data",
    "constant_data",
)
_PRIOR_DRAWS = 500
_RESAMPLED_DRAWS = 1000
_MOST_FUNCTION_VALUES = 5_000_000
_MOST_VALUES = 250_000_000


def export(fit: FitState, x_new: Any, names: Collection[str] | None) -> Any:
    if fit.has_rows:
        return container(groups(fit, x_new, names))
    if x_new is not None or set(names or ()) - {"posterior", "sample_stats"}:
        fit.require_rows("Any ArviZ group but posterior and sample_stats")
    return container({k: v for k, v in light_groups(fit).items() if names is None or k in names})


def light_groups(fit: FitState) -> dict[str, xr.Dataset]:
    """The groups that cost nothing for each row."""
    exporter = _Exporter(fit, None)
    stats = exporter.sample_stats()
    return {"posterior": fit.latents(exporter.draws)} | ({"sample_stats": stats} if stats else {})


def groups(
    fit: FitState, x_new: Any = None, names: Collection[str] | None = None
) -> dict[str, xr.Dataset]:
    """Those of the named groups that apply to this fit."""
    if unknown := set(names or ()) - set(GROUPS):
        raise InputError(f"groups={sorted(unknown)}: choose among {list(GROUPS)}.")
    exporter, found = _Exporter(fit, x_new), {}
    if names is None and len(exporter.draws) * len(fit.bound.index) > _MOST_VALUES:
        names = set(GROUPS) - {"log_likelihood", "prior_predictive", "posterior_predictive"}
        warn(
            "The groups with a value for every draw and row would each take over 2 GB, and are "
            "left out. To have one anyway, name it, as in to_arviz(groups=['log_likelihood'])."
        )
    attrs = {"inference_library": "pyrouq", "inference_library_version": __version__}
    for name in GROUPS:
        try:
            group = getattr(exporter, name)() if names is None or name in names else None
        except UnsupportedError:  # Such as the likelihood of a head with no density.
            continue
        if group is not None and (group.data_vars or name == "posterior"):
            found[name] = group.assign_attrs(attrs, method=fit.info["method"])
    return found


def function_value(component: Component) -> Tensor:
    """What a net is judged on: each draw's mean, or its class probabilities."""
    try:
        return component.probs()
    except UnsupportedError:
        pass
    try:
        return component.mean()
    except UnsupportedError:
        return next(iter(component.parameters().values()))


@dataclass(frozen=True)
class _Exporter:
    """One method for each group. Each returns None where its group does not apply."""

    fit: FitState
    x_new: Any

    @cached_property
    def draws(self) -> Draws:
        return self.fit.evaluator.resampled(max(_RESAMPLED_DRAWS, len(self.fit.evaluator)))

    @property
    def _target(self) -> str:
        return self.fit.bound.target_site or "y"

    def _rows(
        self, name: str, draws: Draws, fn: Callable[[Component], Tensor]
    ) -> xr.Dataset | None:
        bound = self.fit.bound
        if bound.observed is None:
            return None
        return self.fit.labeller.rows({name: draws.per_row(bound.batch, fn)})

    def posterior(self) -> xr.Dataset:
        fit, draws, bound = self.fit, self.draws, self.fit.bound
        sites = fit.posterior if draws is fit.evaluator else fit.labelled(draws)
        # A user's statistical model is read by its sites, and may add a deterministic one itself.
        by_sites = isinstance(bound, UserProgram) and bound.kind.judged_by == "parameters"
        if bound.observed is None or "f_mean" in sites or by_sites:
            return sites
        # On large tables, the function at evenly spread rows. Those get an axis of their own.
        step = -(-len(draws) * len(bound.index) // _MOST_FUNCTION_VALUES)
        rows = slice(None, None, step if bound.independent_rows else 1)
        try:
            values = draws.per_row(bound.batch.take(rows), function_value)
        except UnsupportedError:
            return sites
        function = fit.labeller.rows(
            {"f_mean": values}, index=None if rows.step == 1 else bound.index[rows]
        )
        if rows.step != 1:
            function = function.rename({fit.labeller.row_dim: "sampled_row"})
        return sites.assign(f_mean=function["f_mean"])

    def sample_stats(self) -> xr.Dataset | None:
        if self.fit.draws.log_weights is not None:
            return None
        return self.fit.labeller.sites(self.fit.draws.stats)

    def log_likelihood(self) -> xr.Dataset | None:
        """Not for points or members: LOO on those would return the training likelihood."""
        kind = self.fit.draws.kind
        if kind not in ("chains", "approximation") or self.fit.bound.not_a_likelihood:
            return None
        bound, draws, labeller = self.fit.bound, self.draws, self.fit.labeller
        if isinstance(bound, BoundProgram) and draws.outputs == bound.outputs:
            group = log_likelihoods(bound, draws, labeller)
        else:
            group = labeller.rows({self._target: draws.log_likelihood()})
        if kind == "approximation":
            note = "The draws are from an approximation, and LOO from them is approximate too."
            return group.assign_attrs(approximate=note)
        return group

    def log_prior(self) -> xr.Dataset | None:
        if self.fit.draws.kind not in ("chains", "approximation"):
            return None
        return self.fit.labeller.sites(self.draws.log_prior())

    @cached_property
    def _prior_draws(self) -> Draws | None:
        """None where a prior is improper."""
        bound = before_data(self.fit.bound)
        try:
            draws = prior_draws(bound, _PRIOR_DRAWS, self.draws.seed, self.draws.points)
        except (UnsupportedError, torch.linalg.LinAlgError):
            return None
        return replace(draws, witness=self.draws.witness) if bound.sites else None

    def prior(self) -> xr.Dataset | None:
        return None if self._prior_draws is None else self.fit.labelled(self._prior_draws)

    def prior_predictive(self) -> xr.Dataset | None:
        if self._prior_draws is None:
            return None
        try:
            return self._replicates(self._prior_draws)
        except RuntimeError:  # A wide prior can overflow a rate, and then no count can be drawn.
            return None

    def posterior_predictive(self) -> xr.Dataset | None:
        return self._replicates(self.draws)

    def _replicates(self, draws: Draws) -> xr.Dataset | None:
        bound = self.fit.bound
        if isinstance(bound, BoundProgram) and has_other_sites(bound):
            try:
                return replicates(bound, draws, self.fit.labeller)
            except NotImplementedError:  # A distribution with a density alone.
                return None
        return self._rows(self._target, draws, _sample)

    def predictions(self) -> xr.Dataset | None:
        if self.x_new is None:
            return None
        self.fit.bound.check_prediction()
        batch, draws = self.fit.bound.encode(self.x_new), self.draws.for_new_rows()
        index = draws.prediction(batch, row_index(self.x_new, batch.n_rows)).index
        values = {self._target: draws.per_row(batch, _sample)}
        values["f_mean"] = draws.per_row(batch, function_value)
        others = draws.at_new_rows(batch)
        if len(others) > 1 and self._target in others:  # Then it is drawn jointly with them.
            target = values[self._target]
            values[self._target] = others[self._target].reshape(target.shape).to(target.dtype)
        group = self.fit.labeller.rows(values, index=index)
        for name in (name for name in others if name != self._target):
            axes = [f"{escape(name)}_dim_{i}" for i in range(1, others[name].ndim - 2)]
            dims = "chain", "draw", self.fit.labeller.row_dim, *axes
            group[escape(name)] = dims, others[name].numpy()
        return group

    def observed_data(self) -> xr.Dataset | None:
        if isinstance(self.fit.bound, BoundProgram):
            return observed_values(self.fit.bound, self.draws, self.fit.labeller)
        observed = self.fit.bound.observed
        if observed is None:
            return None
        return self.fit.labeller.rows({self._target: _counts(observed, self.fit)}, lead=False)

    def constant_data(self) -> xr.Dataset:
        """The inputs as the program saw them: standardised, for a packaged model."""
        bound, labeller = self.fit.bound, self.fit.labeller
        extras = {name: getattr(bound.batch, name) for name in PER_ROW}
        inputs = bound.constant_data() | {k: (v, True) for k, v in extras.items() if v is not None}
        group = labeller.rows({"_": torch.zeros(len(bound.index))}, lead=False).drop_vars("_")
        for path, (value, per_row) in inputs.items():
            key = re.fullmatch(r"x\['(.*)'\]", path)
            name = escape(key[1] if key else re.sub(r"\W+", "_", path).strip("_"))
            name += "_values" * (name in group.dims)
            axes = [f"{name}_dim_{i}" for i in range(value.ndim)]
            per_row = per_row and len(value) == len(bound.index)  # A lag leaves rows unobserved.
            if value.layout == torch.strided:
                group[name] = ([labeller.row_dim, *axes[1:]] if per_row else axes, value.numpy())
        return group


def _sample(component: Component) -> Tensor:
    values = component.sample()
    return values.long() if component.discrete else values


def _counts(observed: Tensor, fit: FitState) -> Tensor:
    """Whole numbers as integers, so that ArviZ plots them as such."""
    site = fit.bound.example_trace.nodes.get(fit.bound.target_site)
    discrete = site is not None and not handlers.is_factor(site) and site["fn"].support.is_discrete
    return observed.long() if discrete else observed
