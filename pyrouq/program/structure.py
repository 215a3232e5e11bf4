"""What a hand-written model does with its rows, found by running it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pyrouq.compiler.density import require_in_support, row_log_prob
from pyrouq.core import handlers
from pyrouq.core.storable import Storable
from pyrouq.core.torch_internals import Observer, op_name, tensors_in
from pyrouq.data.batch import Batch
from pyrouq.errors import InputError
from pyrouq.protocols.sites import central_value

Trace = Callable[[handlers.Choose, Batch], Any]

_ACTIVATIONS = {"tanh", "hardtanh", "sigmoid", "sin", "softplus", "mish"}
_ACTIVATIONS |= {"relu", "leaky_relu", "gelu", "silu", "elu"}
_PRODUCTS = {"mm", "addmm", "bmm", "mv", "addmv", "convolution"}


@dataclass(frozen=True)
class Structure(Storable, stored_as="handwritten.Structure"):
    """The declarations that a packaged model makes for itself.

    Attributes
    ----------
    target
        The observed site to predict.
    observed, row_terms
        All observed sites and factors, and those of them with one term for each row.
    row_latents
        The latent sites with a value for each row.
    rows_apart
        Whether some rows alone gave the same terms as they do among all rows.
    is_net
        Whether latent weights multiply the output of an activation.
    """

    target: str | None = None
    observed: tuple[str, ...] = ()
    row_terms: tuple[str, ...] = ()
    row_latents: tuple[str, ...] = ()
    rows_apart: bool = False
    is_net: bool = False


def find_structure(trace: Trace, batch: Batch, index: Any, target: str | None) -> Structure:
    """Run the model on all its rows, and again on a shuffled part of them, and compare."""
    whole = trace(handlers.Choose(lambda site: central_value(site, jitter=1.0)), batch)
    observed = {name: site for name, site in whole.nodes.items() if handlers.is_observed(site)}
    latents = {name: site for name, site in whole.nodes.items() if handlers.is_latent(site)}
    for site in observed.values():
        _refuse_broadcast(site)
        if _has_fixed_support(site):  # Otherwise it is for the start of the fit to find one.
            require_in_support(site, index)
    target = _choose_target(observed, target)
    values = {name: site["value"].detach() for name, site in latents.items()}
    is_net = _is_net(trace, batch, values, whole)

    n = batch.n_rows or (
        len(_shape(observed[target])[:1]) and _shape(observed[target])[0] if target else 0
    )
    row_terms = [name for name, site in observed.items() if _shape(site)[:1] == (n,)]
    plates = {
        f.name for name in row_terms for f in observed[name]["cond_indep_stack"] if f.size == n
    }
    row_latents = [
        name
        for name, site in latents.items()
        if any(frame.name in plates for frame in site["cond_indep_stack"])
    ]
    rows_apart = False
    if batch.n_rows > 1:
        rows = torch.randperm(n)[: n - 1 if n < 8 else n // 2 + 1]
        if compared := _compare(trace, whole, batch.take(rows), rows, values):
            row_latents, row_terms, rows_apart = compared
    return Structure(
        target, tuple(observed), tuple(row_terms), tuple(row_latents), rows_apart, is_net
    )


def _shape(site: handlers.Message) -> tuple[int, ...]:
    """The shape of a site's terms, before any `to_event`."""
    fn = handlers.unwrapped(site["fn"])
    value = site["value"].shape[: site["value"].ndim - len(fn.event_shape)]
    return tuple(torch.broadcast_shapes(fn.batch_shape, value))


def _has_fixed_support(site: handlers.Message) -> bool:
    support = handlers.unwrapped(site["fn"]).support
    return support.is_discrete or not tensors_in(list(vars(support).values()))


def _refuse_broadcast(site: handlers.Message) -> None:
    if handlers.is_factor(site):
        return
    given, expected = (
        tuple(site["value"].shape),
        tuple(site["fn"].batch_shape + site["fn"].event_shape),
    )
    shapes = (
        f"The site {site['name']!r} observes values of shape {given} with a distribution of "
        f"shape {expected}"
    )
    try:
        size = math.prod(torch.broadcast_shapes(given, expected))
    except RuntimeError:
        raise InputError(
            f"{shapes}. Give x and y the same rows, and size plates from the data."
        ) from None
    if size > math.prod(given) > 1:
        raise InputError(
            f"{shapes}, so each value would be counted {size // math.prod(given)} times, against "
            "other rows' means. Make the shapes agree, for example with .squeeze(-1)."
        )


def _choose_target(observed: dict[str, handlers.Message], target: str | None) -> str | None:
    data = [name for name, site in observed.items() if not handlers.is_factor(site)]
    if target is not None and target not in data:
        raise InputError(f"target={target!r} is not an observed site. The model observes {data}.")
    return target or (data[0] if len(data) == 1 else None)


def _total(trace: Any) -> Tensor:
    sites = [s for s in trace.nodes.values() if handlers.is_observed(s) or handlers.is_latent(s)]
    return torch.tensor([float(handlers.site_log_prob(site).detach().sum()) for site in sites])


def _is_net(trace: Trace, batch: Batch, values: dict[str, Tensor], first: Any) -> bool:
    """Also refuses a model that is random by itself, which the same run shows."""
    found = {"activation": False, "net": False}

    def see(op: Any, args: Any, kwargs: Any, result: Any) -> None:
        trained = [tensor.requires_grad for tensor in tensors_in(args)]
        if op_name(op).removesuffix("_") in _ACTIVATIONS and any(trained):
            found["activation"] = True
        if op_name(op) in _PRODUCTS and found["activation"] and sum(trained[-2:]) == 2:
            found["net"] = True

    tracked = {k: v.clone().requires_grad_(v.is_floating_point()) for k, v in values.items()}
    with torch.enable_grad(), Observer(see):
        again = trace(handlers.pinned(tracked), batch)
    if not torch.allclose(_total(first), _total(again), equal_nan=True):
        raise InputError(
            "The model gives a different density each time that it runs on the same values, so it "
            "draws random numbers outside pyro.sample. Put dropout layers in eval mode, and leave "
            "minibatches to the method, as in uq.SVI(batch_size=...)."
        )
    return found["net"]


def _compare(
    trace: Trace, whole: Any, part: Batch, rows: Tensor, values: dict[str, Tensor]
) -> tuple[list[str], list[str], bool] | None:
    """Per-row latents, row terms and whether rows stand apart; None if it cannot run on `part`."""
    row_latents = []

    def choose(site: handlers.Message) -> Tensor:
        value, shape = values[site["name"]], site["fn"].batch_shape + site["fn"].event_shape
        if value.shape == shape:
            return value
        if shape != value[rows].shape or len(value) <= int(rows.max()) or len(value) == len(rows):
            raise ValueError("Its size follows something other than the rows.")
        row_latents.append(site["name"])
        return value[rows]

    row_terms, same = [], True
    try:
        for name, site in trace(handlers.Choose(choose), part).nodes.items():
            if not (handlers.is_observed(site) or handlers.is_latent(site)):
                continue
            full = whole.nodes[name]
            if _shape(site)[:1] == (len(rows),) != _shape(full)[:1]:
                row_terms += [name] * handlers.is_observed(site)
                pair = row_log_prob(site), row_log_prob(full)[rows]
            else:
                pair = handlers.site_log_prob(site), handlers.site_log_prob(full)
            tolerance = 1e-9 if pair[0].dtype == torch.float64 else 1e-4
            same &= torch.allclose(*pair, rtol=tolerance, atol=tolerance, equal_nan=True)
    except Exception:  # A size that is written into the model fails in any number of ways.
        return None
    return (row_latents, row_terms, same) if row_terms else None
