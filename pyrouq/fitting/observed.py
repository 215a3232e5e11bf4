"""Every observed site of a hand-written model, for the export: its values, terms and replicates."""

from typing import Any

import torch
import xarray as xr
from torch import Tensor

from pyrouq.core import handlers
from pyrouq.core.vectorize import map_draws
from pyrouq.fitting.draws import Draws
from pyrouq.fitting.labels import Labeller, escape
from pyrouq.program.account import INPUT, OUTCOME
from pyrouq.program.kalman import is_hmm
from pyrouq.program.model import BoundProgram
from pyrouq.program.pointwise import Pointwise, pointwise, variables
from pyrouq.program.running import first_of, run, sample_site
from pyrouq.program.terms import Cells, shape_of
from pyrouq.protocols import Draw


def observed_values(bound: BoundProgram, draws: Draws, labeller: Labeller) -> xr.Dataset:
    """With NaN where a mask hides a placeholder."""
    account, values = bound.account, {}
    with draws.running():
        sites = run(bound, first_of(draws.values), bound.batch).sites
        for name in account.having(OUTCOME, INPUT):
            site = sites[name]
            value, counted = site["value"].expand(shape_of(site)), Cells.of(site).counted
            value = value.long() if site["fn"].support.is_discrete else value
            if len(variables(account)[name]) == 1 and not counted.all():
                counted = counted.reshape(counted.shape + (1,) * (value.ndim - counted.ndim))
                value = value.double().where(counted, torch.nan)
            values[name] = value[None, None]
    group = _labelled(bound, labeller, values)
    return group.isel(chain=0, draw=0, drop=True, missing_dims="ignore")


def replicates(bound: BoundProgram, draws: Draws, labeller: Labeller) -> xr.Dataset:
    """Each observed site drawn again. An outcome reads the replicates of earlier outcomes."""
    outcomes, inputs = bound.account.having(OUTCOME), bound.account.having(INPUT)

    def one(draw: Draw) -> dict[str, Tensor]:
        sites = run(bound, draw, bound.batch, until=outcomes + inputs, redrawn=outcomes).sites
        values = {k: sites[k]["value"] for k in outcomes} | {
            k: sample_site(sites[k]) for k in inputs
        }
        return {k: v.long() if sites[k]["fn"].support.is_discrete else v for k, v in values.items()}

    with draws.running():
        found = map_draws(one, draws.values)
    return _labelled(bound, labeller, {name: draws.by_chain(v) for name, v in found.items()})


def _labelled(bound: BoundProgram, labeller: Labeller, values: dict[str, Tensor]) -> xr.Dataset:
    """The target is ``(row[, output])``, as in its predictions. Other sites keep their shapes."""
    name = bound.target_site
    if name not in values or bound.observed is None:
        return labeller.sites(values)
    target = values[name].movedim(2 + (bound.account[name].axis or 0), 2)
    own = labeller.rows({name: target.reshape(*target.shape[:3], -1).squeeze(-1)})
    others = labeller.sites({k: v for k, v in values.items() if k != name})
    return xr.merge([own, others], join="override", compat="override")


def log_likelihoods(bound: BoundProgram, draws: Draws, labeller: Labeller) -> xr.Dataset:
    """A variable for each observed site: unscaled, and without what is masked."""
    found = variables(bound.account)
    with draws.running():
        terms = {k: pointwise(bound, draws.values, bound.batch, own) for k, own in found.items()}
    each = [counted_terms(bound, draws, labeller, k, v, len(terms) > 1) for k, v in terms.items()]
    return xr.merge(each, join="override", compat="override")


def counted_terms(
    bound: Any, draws: Draws, labeller: Labeller, name: str, terms: Pointwise, among_others: bool
) -> xr.Dataset:
    """One site's terms, labelled. Among other sites, an axis that a mask cuts gets a new name."""
    values, counted = draws.by_chain(terms.log_prob), terms.counted
    of_rows = not isinstance(bound, BoundProgram) or bound.account[name].has_row_terms
    if (of_rows or is_hmm(bound, name)) and len(counted) == len(bound.index):
        group = labeller.rows({name: values})
    elif counted.ndim > 1 and not counted.all():
        axes = ("chain", "draw", f"{escape(name)}_cell")
        return xr.Dataset({escape(name): (axes, values[:, :, counted].numpy())})
    else:
        group = labeller.sites({name: values})
    if counted.ndim != 1 or counted.all():
        return group
    axis = group[escape(name)].dims[2]
    group = group.isel({axis: counted.numpy()})
    return group.rename({axis: f"{escape(name)}_{axis}"}) if among_others else group


def has_other_sites(bound: Any) -> bool:
    """Whether the target's own prediction leaves some observed site out."""
    if not isinstance(bound, BoundProgram):
        return False
    nodes = bound.example_trace.nodes
    data = [k for k in bound.account.having(OUTCOME, INPUT) if not handlers.is_factor(nodes[k])]
    return len(data) > (bound.observed is not None)
