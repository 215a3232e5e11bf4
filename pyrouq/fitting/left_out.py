"""The terms that LOO leaves out: the target's own, with row effects integrated out."""

from typing import NamedTuple

import torch
import xarray as xr
from torch import Tensor

from pyrouq.fitting.draws import Draws
from pyrouq.fitting.labels import Labeller
from pyrouq.fitting.observed import counted_terms
from pyrouq.fitting.reformulation import summed_terms
from pyrouq.program.account import ROW_EFFECT
from pyrouq.program.model import BoundProgram
from pyrouq.program.pointwise import Pointwise, left_out, target_terms


class LeftOut(NamedTuple):
    """What LOO needs of each row.

    Attributes
    ----------
    log_prob
        ``(draw, row)``: the log density of one observation.
    removed
        ``(draw, row)``: what the log posterior loses without it, which a scale makes more or less.
    counts
        How often each row occurs: its weight, or 0 where it is masked.
    """

    log_prob: Tensor
    removed: Tensor
    counts: Tensor


def left_out_terms(draws: Draws, summed: bool = True) -> LeftOut:
    """A weight counts as that many repeats, of which one is left out.

    With `summed`, discrete sites that rows share are summed out too, so the terms say nothing of
    those sites' draws.
    """
    bound, weights = draws.bound, draws.bound.batch.weights
    if isinstance(bound, BoundProgram) and draws.outputs == bound.outputs:
        with draws.running():
            (log_prob, counted), removed = left_out(
                bound, draws.values, bound.batch, own := target_terms(bound)
            )
            plain = weights is None and len(own) == 1 and torch.equal(log_prob, removed)
            if summed and plain and _shares_discrete_sites(bound, own[0]):
                exact = summed_terms(bound, draws.values, own[0])
                log_prob = removed = log_prob if exact is None else exact.where(counted, 0.0)
        return LeftOut(
            log_prob,
            removed,
            counted.double() * (1 if weights is None else weights[-len(counted) :]),
        )
    log_prob = draws.log_likelihood().flatten(0, 1)
    counts = torch.ones(log_prob.shape[1]).double() if weights is None else weights.double()
    return LeftOut(log_prob, log_prob * counts.clamp_max(1), counts)


def _shares_discrete_sites(bound: BoundProgram, name: str) -> bool:
    """Not beside a continuous row effect, whose integral matters more."""
    read = [k for k in bound.account[name].reads if k in bound.sites]
    kinds = {(bound.sites[k].discrete, bound.account[k].role == ROW_EFFECT) for k in read}
    return (True, False) in kinds and (False, True) not in kinds


def left_out_group(draws: Draws, labeller: Labeller) -> tuple[xr.Dataset, str | None]:
    """Those terms as ArviZ's ``log_likelihood``, and why its LOO will differ from ours, if so."""
    bound, (log_prob, removed, counts) = draws.bound, left_out_terms(draws)
    name = target_terms(bound)[0] if isinstance(bound, BoundProgram) else bound.target_site or "y"
    group = counted_terms(bound, draws, labeller, name, Pointwise(log_prob, counts > 0), False)
    kept = counts > 0
    if (counts[kept] == 1).all() and torch.equal(log_prob[:, kept], removed[:, kept]):
        return group, None
    return group, (
        "This fit's rows have weights or a scale, and ArviZ's loo and compare count each row once, "
        "so they will not give what uq.compare does. Use uq.compare."
    )
