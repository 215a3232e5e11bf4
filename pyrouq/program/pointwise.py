"""Each observed site's own log-likelihood, row by row: as it stands, and for leaving a row out."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pyrouq.core import handlers
from pyrouq.core.vectorize import map_draws
from pyrouq.data.batch import Batch, row_chunks
from pyrouq.errors import InputError, UnsupportedError
from pyrouq.program.account import INPUT, LIKELIHOOD_TERM, OUTCOME, ROW_EFFECT, Account
from pyrouq.program.kalman import filtered, is_hmm
from pyrouq.program.quadrature import Integral, Sites, can_integrate
from pyrouq.program.running import Program, count, first_of, run
from pyrouq.program.statements import GIVEN
from pyrouq.program.terms import Cells, by_row, shape_of
from pyrouq.protocols import Draw

_CELLS_AT_ONCE = 2**16


class Pointwise(NamedTuple):
    """`log_prob` is ``(draw, row)``, or has a site's own cells, and `counted` is not masked."""

    log_prob: Tensor
    counted: Tensor


def variables(account: Account) -> dict[str, list[str]]:
    """Each observed site, with the likelihood terms that join it. Any other term stands alone."""
    found = {name: [name] for name in account.having(OUTCOME, INPUT)}
    for name in account.having(LIKELIHOOD_TERM):
        owner = owner_of(account, name)
        joins = owner and account[name].has_row_terms and account[owner].has_row_terms
        found.setdefault(owner if owner and joins else name, []).append(name)
    return found


def outcomes_read(account: Account, term: str) -> list[str]:
    """The outcomes whose values a term reads, from their sites or from the data."""
    site = account[term]
    outcomes = account.having(OUTCOME)
    return [k for k in outcomes if k in site.reads or {*site.uses} & {*account[k].observes}]


def owner_of(account: Account, term: str) -> str | None:
    """The observed site whose data a likelihood term reads, or else the target.

    None for a term that measures a row effect, as an input does. It lacks a part of the target's
    distribution, and so cannot be about that.
    """
    read, site = outcomes_read(account, term), account[term]
    of_effect = site.has_row_terms and {*site.reads} & {*account.having(ROW_EFFECT)}
    lacks = account.target and {*account[account.target].reads} - {*site.reads}
    if of_effect and lacks and not read:
        return None
    return read[0] if len(read) == 1 else account.target


def target_terms(model: Program) -> list[str]:
    """What leaving a row out leaves out: the target's terms, or with no target, all outcomes'."""
    account, found = model.account, variables(model.account)
    names = [account.target] if account.target else [k for k in found if account[k].role != INPUT]
    own = [term for name in names for term in found[name]]
    own += [
        k
        for k in found
        if account[k].role == LIKELIHOOD_TERM
        and k not in own
        and owner_of(account, k) == account.target
    ]
    whole = [k for k in own if not (account[k].has_row_terms or is_hmm(model, k))]
    if whole or not own:
        cure = "" if account.target or len(own) < 2 else " Name the site to judge by with target=."
        raise UnsupportedError(
            f"The likelihood is not one term for each row: see {whole or 'its sites'}.{cure}"
        )
    return own


def pointwise(model: Program, draws: Draw, batch: Batch, own: Sequence[str]) -> Pointwise:
    """Of a site and those that join it: given every latent site, unscaled and unweighted."""
    account, name = model.account, own[0]
    first = run(model, first_of(draws), batch, until=own).sites
    if is_hmm(model, name):
        y = first[name]["value"].double()
        steps = filtered(model, draws, batch, name, y, len(y), len(y))
        return Pointwise(steps.log_prob(y.squeeze(-1)), torch.ones(len(y), dtype=torch.bool))
    by_rows = account[name].has_row_terms
    n = shape_of(first[name])[account[name].axis or 0] if by_rows else 0

    def one(draw: Draw) -> Tensor:
        sites = run(model, draw, batch, until=own).sites
        return _sum(account, sites, own, n) if by_rows else Cells.of(sites[name]).log_prob

    log_prob, counted = map_draws(one, draws).double(), Cells.of(first[name]).counted
    if by_rows:
        # A row that is masked out of the site may count through a term, as a censored one does.
        counted = (by_row(counted, account[name].axis or 0) > 0) | (log_prob != 0).any(0)
    return Pointwise(log_prob, counted)


def _sum(
    account: Account, sites: Sites, names: Sequence[str], n: int, fitted: bool = False
) -> Tensor:
    total = torch.zeros(n, dtype=torch.float64)
    for name in (name for name in names if name in sites):
        # Nothing reads the cells that obs_mask= leaves spare, and unmasked they integrate to 1.
        cells = Cells.of(sites[name], masked=GIVEN not in sites[name]["infer"])
        total = total + by_row(
            cells.fitted if fitted else cells.log_prob, account[name].axis or 0, n
        )
    return total


def row_effects(model: Program, names: Sequence[str]) -> tuple[list[str], list[str]]:
    """The row effects that these sites read, and the other sites that say something about them.

    Both are empty where those effects cannot be integrated out row by row.
    """
    account, sites = model.account, set(names)
    effects = {*account.having(ROW_EFFECT)}
    with_density = [*account.row_latents, *account.observed]
    while True:
        found = {k for name in sites for k in (name, *account[name].reads)}
        found &= effects
        readers = {k for k in with_density if found & {*account[k].reads}}
        if found | readers <= sites:
            break
        sites |= found | readers
    if not (all(account[name].has_row_terms for name in sites) and can_integrate(model, found)):
        return [], []
    ordered = [name for name in account.sites or {} if name in sites and name not in names]
    return [name for name in ordered if name in found], [k for k in ordered if k not in found]


def left_out(
    model: Program, draws: Draw, batch: Batch, own: Sequence[str]
) -> tuple[Pointwise, Tensor]:
    """The site's terms with row effects integrated out, and what a row adds to the log posterior.

    The two differ under a scale, or a weight below 1. Of a row with a greater weight, one repeat is
    left out. The row's other sites stay in, so the terms are conditional on them.
    """
    account, name = model.account, own[0]
    effects, others = row_effects(model, own)
    plain = pointwise(model, {k: v[:1] for k, v in draws.items()} if effects else draws, batch, own)
    if not account[name].has_row_terms:
        return plain, plain.log_prob
    n_rows, n = batch.n_rows or len(plain.counted), len(plain.counted)
    weights = torch.ones(n_rows) if batch.weights is None else batch.weights
    share = weights.clamp_max(1)
    first = run(model, first_of(draws), batch, until=[*own, *effects]).sites
    scaled = any(bool((Cells.of(first[k]).scale != 1).any()) for k in own if k in first)
    if not effects:

        def fitted(draw: Draw) -> Tensor:
            return _sum(account, run(model, draw, batch, until=own).sites, own, n, fitted=True)

        return plain, share[-n:] * (map_draws(fitted, draws) if scaled else plain.log_prob)
    shared = {k: v for k, v in draws.items() if k not in effects}
    shared = shared or {"_none": torch.zeros(count(draws))}
    data = [k for k in others if k in account.observed]
    latent = [k for k in (*effects, *others) if k not in data]
    # Each repeat of a row has discrete sites of its own, so a weight, or a scale around those
    # sites, multiplies the log of the row's whole sum.
    discrete = [k for k in effects if first[k]["fn"].support.is_discrete]
    scale = torch.as_tensor(first[discrete[0]]["scale"] if discrete else 1.0).flatten()
    inside, outside = bool((scale == 1).all()), torch.ones(n_rows)
    if discrete and not (inside and (weights == 1).all()):
        if len(discrete) < len(effects):
            raise UnsupportedError(
                f"LOO cannot leave out one repeat of a row that has both {discrete[0]!r} and a "
                "continuous site of its own. Repeat the rows themselves, or use held-out rows."
            )
        outside, weights, share = share * scale, torch.ones(n_rows), torch.ones(n_rows)

    def integral(kept: Tensor, added: float) -> Tensor:
        def log_density(sites: Sites) -> Tensor:
            total = _sum(account, sites, latent, n_rows, fitted=inside)
            total = total + weights * _sum(account, sites, data, n_rows, fitted=inside)
            if kept.any():
                total = total + kept * _sum(account, sites, own, n_rows, fitted=inside)
            return total + _sum(account, sites, own, n_rows) if added else total

        parts = []
        for chunk in row_chunks(count(shared), max(1, _CELLS_AT_ONCE // n_rows)):
            some, reads = {k: v[chunk] for k, v in shared.items()}, [*own, *effects, *others]
            nodes = Integral(model, some, batch, effects, reads, log_density, n_rows, 0).nodes()
            parts.append(nodes.log_integral)
        return torch.cat(parts)[:, -n:]

    without = integral(weights - share, 0)
    log_prob = (integral(weights - share, 1) - without).where(plain.counted, 0.0)
    same = not scaled and bool((share == 1).all())
    removed = log_prob if same else integral(weights, 0) - without
    return plain._replace(log_prob=log_prob), outside[-n:] * removed


def censoring(site: handlers.Message, axis: int) -> Tensor | None:
    """``(row,)`` of 0, 1 and −1, as the site declares it."""
    declared = site["infer"].get("censored")
    if declared is None:
        return None
    shape = site["fn"].shape() if site["value"] is None else shape_of(site)
    codes = torch.as_tensor(declared).double()
    fits = codes.ndim == 0 or codes.numel() == len(codes) == shape[axis]
    if not (fits and torch.isin(codes, codes.new_tensor([-1, 0, 1])).all()):
        raise InputError(
            f"The site {site['name']!r} declares censored= wrongly. Give one value for each row: "
            "0 if it is exact, 1 or True where the truth is above it, and -1 where it is below."
        )
    return codes.long().reshape(-1).expand(shape[axis])
