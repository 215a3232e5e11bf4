"""The Fisher information of each row about the model's outputs, for any head."""

import torch
from torch import Tensor
from torch import distributions as td

from pyrouq.data.batch import Batch
from pyrouq.density.shifted import terms_at
from pyrouq.errors import FitError, UnsupportedError
from pyrouq.protocols import BoundModel
from pyrouq.runtime import handlers

_SAMPLES = 256
_SMOOTH_KL = (td.ExponentialFamily, td.Categorical, td.MultivariateNormal)


def fisher_root(
    model: BoundModel, outputs: Tensor, batch: Batch, among: Tensor | slice = slice(None)
) -> Tensor:
    """``(row, k, k)`` R with RᵀR the row's information about these outputs."""
    information = fisher(model, outputs, batch)[:, among][:, :, among]
    if not information.isfinite().all():
        raise FitError("The model's outputs are not finite at the mode. Check its scales.")
    values, vectors = torch.linalg.eigh(information)
    return values.clamp_min(0).sqrt()[..., None] * vectors.mT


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
    return information if batch.weights is None else information * batch.weights[:, None, None]


def _from_kl(model: BoundModel, outputs: Tensor, batch: Batch) -> Tensor:
    """It is the Hessian of the KL divergence from where the outputs are, and so exact."""
    moved = outputs.clone().requires_grad_()
    here, there = (model.component(o, batch).distribution() for o in (outputs, moved))
    if not isinstance(handlers.unwrapped(here), _SMOOTH_KL):
        raise NotImplementedError
    (slope,) = torch.autograd.grad(td.kl_divergence(here, there).sum(), moved, create_graph=True)
    columns = [torch.autograd.grad(s.sum(), moved, retain_graph=True)[0] for s in slope.unbind(-1)]
    return torch.stack(columns, -1)


def _from_samples(model: BoundModel, outputs: Tensor, batch: Batch) -> Tensor:
    many = outputs.expand(_SAMPLES, *outputs.shape).clone().requires_grad_()
    component = model.component(many, batch)
    (scores,) = torch.autograd.grad(component.log_prob(component.sample().detach()).sum(), many)
    scores = scores.nan_to_num(0.0, 0.0, 0.0)
    return torch.einsum("sri,srj->rij", scores, scores) / _SAMPLES


def _from_loss(model: BoundModel, outputs: Tensor, batch: Batch) -> Tensor:
    """A head with no density has only the gradient of its loss at the observed y."""
    outputs = outputs.clone().requires_grad_()
    (scores,) = torch.autograd.grad(terms_at(model, outputs, batch).sum(), outputs)
    return torch.diag_embed(scores**2)
