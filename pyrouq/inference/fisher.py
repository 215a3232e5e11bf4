"""The Fisher information that each row has about its outputs, for any head."""

from collections.abc import Sequence
from typing import Any

import torch
from pyro import poutine
from torch import Tensor
from torch import distributions as td
from torch.nn.functional import pad

from pyrouq.compiler.shifted import terms_at
from pyrouq.core import handlers
from pyrouq.data.batch import Batch
from pyrouq.errors import UnsupportedError
from pyrouq.protocols import BoundModel

_SAMPLES = 256
_SMOOTH_KL = (td.ExponentialFamily, td.Categorical, td.MultivariateNormal)


def fisher(model: BoundModel, outputs: Tensor, batch: Batch) -> Tensor:
    """``(row, k, k)`` in float64: E ∇log p(y | outputs) ∇log p(y | outputs)ᵀ, times the weight."""
    outputs = outputs.detach().double()
    with torch.enable_grad():
        try:
            try:
                first = _from_kl if batch.censored is None else _censored
                information = first(model, outputs, batch)
            except NotImplementedError:
                information = _from_samples(model, outputs, batch)
        except UnsupportedError:
            information = _from_loss(model, outputs, batch)
    return information if batch.weights is None else information * batch.weights[:, None, None]


def _likelihood(model: BoundModel, outputs: Tensor, batch: Batch) -> Any:
    """The distribution that training observes, which may be plainer than the one that predicts."""
    if not model.not_a_likelihood and batch.censored is None:
        with poutine.block(), poutine.trace() as seen:
            model.observe(outputs, batch)
        sites = list(filter(handlers.is_observed, seen.trace.nodes.values()))
        if len(sites) == 1 and not handlers.is_factor(sites[0]):
            return sites[0]["fn"]
    return model.component(outputs, batch).distribution()


def _from_kl(model: BoundModel, outputs: Tensor, batch: Batch) -> Tensor:
    """It is the Hessian of the KL divergence from where the outputs are, and so exact."""
    moved = outputs.clone().requires_grad_()
    here, there = (_likelihood(model, o, batch) for o in (outputs, moved))
    if not isinstance(handlers.unwrapped(here), _SMOOTH_KL):
        raise NotImplementedError
    return _hessians(td.kl_divergence(here, there).sum(), moved)


def _from_samples(
    model: BoundModel, outputs: Tensor, batch: Batch, limits: Sequence[Tensor] = ()
) -> Tensor:
    """With `limits`, the part that comes from values of y between the two."""
    many = outputs.expand(_SAMPLES, *outputs.shape).clone().requires_grad_()
    fn = _likelihood(model, many, batch)
    (scores,) = torch.autograd.grad(fn.log_prob(y := fn.sample()).sum(), many)
    scores = scores.nan_to_num(0.0, 0.0, 0.0)
    if limits:
        scores = scores * ((limits[0] <= y) & (y <= limits[1])).unsqueeze(-1)
    return torch.einsum("sri,srj->rij", scores, scores) / _SAMPLES


def _from_loss(model: BoundModel, outputs: Tensor, batch: Batch) -> Tensor:
    """A head with no density has only the gradient of its loss at the observed y."""
    outputs = outputs.clone().requires_grad_()
    (scores,) = torch.autograd.grad(terms_at(model, outputs, batch).sum(), outputs)
    return torch.diag_embed(scores**2)


def _censored(model: BoundModel, outputs: Tensor, batch: Batch) -> Tensor:
    """Of a row that shows y between its limits, and otherwise only which of them y is past.

    That holds for an exact row too, which might have been censored.
    """
    assert batch.y is not None
    limits = [_limit(model.batch, batch, side) for side in (-1, 1)]
    information = _from_samples(model, outputs, batch, limits)
    for side, limit in zip((-1, 1), limits, strict=True):
        if (finite := limit.isfinite()).any():
            past = batch._replace(y=limit.where(finite, batch.y), censored=side * finite.to(limit))
            log_tail = terms_at(model, moved := outputs.clone().requires_grad_(), past)
            (scores,) = torch.autograd.grad(log_tail.sum(), moved)
            scores = (scores * (log_tail.detach() / 2).exp()[:, None]).where(finite[:, None], 0)
            information = information + scores[:, :, None] * scores[:, None]
    return information


def _limit(training: Batch, rows: Batch, side: int) -> Tensor:
    """Each row's limit on one side, which may be infinite.

    One that y did not reach is drawn from the Kaplan–Meier estimate of the limits past that y.
    """
    assert training.y is not None and training.censored is not None and rows.y is not None
    assert rows.censored is not None
    first = (training.censored == side).int().argsort()  # A limit lies past an exact y on it.
    values, order = (side * training.y)[first].sort(stable=True)
    stopped = (training.censored == side)[first][order]
    beyond = (1 - stopped.double() / torch.arange(len(values), 0, -1)).cumprod(0)
    share = pad(beyond, (1, 0), value=1.0)[torch.searchsorted(values, side * rows.y)]
    at = torch.searchsorted(-beyond, -share * torch.rand_like(share), right=True)
    return rows.y.where(rows.censored == side, side * pad(values, (0, 1), value=torch.inf)[at])


def _hessians(total: Tensor, outputs: Tensor) -> Tensor:
    """``(row, k, k)``, of a sum with one term for each row."""
    (slope,) = torch.autograd.grad(total, outputs, create_graph=True)
    columns = [
        torch.autograd.grad(s.sum(), outputs, retain_graph=True)[0] for s in slope.unbind(-1)
    ]
    return torch.stack(columns, -1)
