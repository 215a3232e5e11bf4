"""A trace's log density, in two parts: what belongs to rows, and the rest."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints

from pyrouq.errors import InputError
from pyrouq.runtime import handlers


def split_log_density(
    trace: Any, is_row_term: Callable[[handlers.Message], bool], weights: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The log prior, and the weighted log-likelihood of the rows, each in float64."""
    prior = likelihood = torch.zeros((), dtype=torch.float64)
    for site in trace.nodes.values():
        observed = handlers.is_observed(site)
        if observed and is_row_term(site):
            terms = row_log_prob(site)
            likelihood = likelihood + (terms if weights is None else terms * weights).sum().double()
        elif observed or handlers.is_latent(site):
            prior = prior + _log_prob(site).sum().double()
    return prior, likelihood


def row_log_prob(site: handlers.Message) -> Tensor:
    """``(row,)``, also where the rows were made one event with ``to_event``."""
    fn = site["fn"]
    while isinstance(fn, torch.distributions.Independent) and not fn.batch_shape:
        fn = fn.base_dist
    terms = _log_prob({**site, "fn": fn})
    return terms if terms.ndim == 1 else terms.reshape(len(terms), -1).sum(-1)


def require_in_support(site: handlers.Message, rows: Sequence[Any]) -> None:
    """Refuse an observed value that the site's distribution cannot give, and name its row."""
    if _is_masked(site) or handlers.is_factor(site):
        return
    fn, value = handlers.unwrapped(site["fn"]), torch.atleast_1d(site["value"])
    outside = torch.atleast_1d(~fn.support.check(site["value"]))
    if outside.any():
        place = tuple(outside.nonzero()[0].tolist())
        row = rows[place[0]] if len(value) == len(rows) else place[0]
        raise InputError(
            f"The site {site['name']!r} observes {value[place[: value.ndim]].tolist()} in row "
            f"{row}, which a {type(fn).__name__} cannot give. Correct that value, or choose "
            "another distribution."
        )


def _is_masked(site: handlers.Message) -> bool:
    """Masked entries may hold anything."""
    return site["mask"] is not None or isinstance(site["fn"], handlers.dist.MaskedDistribution)


def _log_prob(site: handlers.Message) -> Tensor:
    """As Pyro's, but −inf where its checks would raise: they are off, and formulas carry on."""
    fn = handlers.unwrapped(site["fn"])
    checks = [(getattr(fn, "support", None), site["value"])] if site["is_observed"] else []
    if not isinstance(fn, torch.distributions.Normal):  # Its log of the scale already fails.
        parameters = {name: t for name, t in vars(fn).items() if getattr(t, "requires_grad", False)}
        checks += [(rule, parameters[n]) for n, rule in _rules(fn).items() if n in parameters]
    log_prob = handlers.site_log_prob(site)
    if _is_masked(site):
        return log_prob
    for rule, value in checks:
        if isinstance(rule, _BOUNDS) and value.is_floating_point():
            log_prob = log_prob + torch.where(rule.check(value), 0.0, -torch.inf).sum()
    return log_prob


def _rules(fn: Any) -> dict[str, Any]:
    try:
        return dict(fn.arg_constraints)
    except (AttributeError, NotImplementedError):
        return {}


_BOUNDS = (
    constraints.greater_than,
    constraints.greater_than_eq,
    constraints.less_than,
    constraints.interval,
    constraints.half_open_interval,
)
