"""Metropolis–Hastings with the user's own proposal, on the sites' own scales (Hastings 1970)."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from pyrouq.compiler import Density
from pyrouq.compiler.density import split_log_density
from pyrouq.errors import InputError

Values = dict[str, Tensor]
Proposal = Callable[[Values], Mapping[str, Any]]


def chain(density: Density, proposal: Proposal, z: Tensor) -> Iterator[tuple[Values, float, float]]:
    """After each step from `z`: the sites, their log density, and the acceptance probability.

    That is min(1, p(new) q(old | new) / (p(old) q(new | old))).
    """
    old = {name: value[0] for name, value in density.constrain(z[None]).items()}
    log_p, forward = _log_density(density, old), _proposed(proposal, old)
    while True:
        new = {name: forward[name].sample().to(value.dtype) for name, value in old.items()}
        accept = 0.0
        if math.isfinite(new_log_p := _log_density(density, new)):
            back = _proposed(proposal, new)
            log_ratio = new_log_p - log_p + _log_q(back, old) - _log_q(forward, new)
            accept = 0.0 if math.isnan(log_ratio) else math.exp(min(0.0, log_ratio))
            if torch.rand(()) < accept:
                old, log_p, forward = new, new_log_p, back
        yield old, log_p, accept


def _log_density(density: Density, values: Values) -> float:
    """With no Jacobian, as the proposal is on the same scale; −inf outside a site's support."""
    model = density.model
    try:
        trace = model.trace(model.pinned(values), density.fixed, model.batch)
    except torch.linalg.LinAlgError:
        return -math.inf
    if not all(trace.nodes[name]["fn"].support.check(v).all() for name, v in values.items()):
        return -math.inf
    return float(sum(split_log_density(trace, model.is_row_term, model.batch.weights)))


def _proposed(proposal: Proposal, values: Values) -> Mapping[str, Any]:
    found = proposal({name: value.clone() for name, value in values.items()})
    if not isinstance(found, Mapping) or found.keys() != values.keys():
        raise InputError(
            f"proposal must return a dict with a distribution for each of {list(values)}, and for "
            "nothing else."
        )
    for name, fn in found.items():
        shape = values[name].shape
        fits = isinstance(fn, Distribution) and fn.batch_shape + fn.event_shape == shape
        if not fits or fn.support.is_discrete:
            raise InputError(
                f"proposal gives {fn!r} for {name!r}: give a continuous distribution of shape "
                f"{tuple(shape)}."
            )
    return found


def _log_q(fns: Mapping[str, Any], values: Values) -> float:
    """A density's formula carries on past its support, where a move has no way back."""
    if not all(fns[name].support.check(value).all() for name, value in values.items()):
        return -math.inf
    return sum(float(fns[name].log_prob(value).sum()) for name, value in values.items())
