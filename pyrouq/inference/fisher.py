"""The Fisher information that each row has about its outputs, for any head."""

from typing import Any

import torch
from pyro import poutine
from torch import Tensor
from torch import distributions as td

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
                information = _from_kl(model, outputs, batch)
            except NotImplementedError:
                information = _from_samples(model, outputs, batch)
        except UnsupportedError:
            information = _from_loss(model, outputs, batch)
        if batch.censored is not None:  # Such a row says less than an exact one.
            exact = (batch.censored == 0).reshape(len(outputs), -1).all(1)
            information = information.where(exact[:, None, None], _observed(model, outputs, batch))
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


def _from_samples(model: BoundModel, outputs: Tensor, batch: Batch) -> Tensor:
    many = outputs.expand(_SAMPLES, *outputs.shape).clone().requires_grad_()
    fn = _likelihood(model, many, batch)
    (scores,) = torch.autograd.grad(fn.log_prob(fn.sample()).sum(), many)
    scores = scores.nan_to_num(0.0, 0.0, 0.0)
    return torch.einsum("sri,srj->rij", scores, scores) / _SAMPLES


def _from_loss(model: BoundModel, outputs: Tensor, batch: Batch) -> Tensor:
    """A head with no density has only the gradient of its loss at the observed y."""
    outputs = outputs.clone().requires_grad_()
    (scores,) = torch.autograd.grad(terms_at(model, outputs, batch).sum(), outputs)
    return torch.diag_embed(scores**2)


def _observed(model: BoundModel, outputs: Tensor, batch: Batch) -> Tensor:
    """The curvature of each row's own term."""
    moved = outputs.clone().requires_grad_()
    return _hessians(-terms_at(model, moved, batch).sum(), moved)


def _hessians(total: Tensor, outputs: Tensor) -> Tensor:
    """``(row, k, k)``, of a sum with one term for each row."""
    (slope,) = torch.autograd.grad(total, outputs, create_graph=True)
    columns = [
        torch.autograd.grad(s.sum(), outputs, retain_graph=True)[0] for s in slope.unbind(-1)
    ]
    return torch.stack(columns, -1)
