"""The Gaussian of an exact GP's training rows, with its gradient in closed form.

    ∂ log p / ∂K = (α αᵀ − K⁻¹) / 2,    α = K⁻¹ (y − mean)

(Rasmussen and Williams 2006, equation 5.9). That is a sixth of the work of going back through the
Cholesky factor.
"""

import math
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from pyrouq.core.torch_internals import under_functorch


class Marginal(dist.MultivariateNormal):
    """A multivariate normal whose density is differentiated through its covariance."""

    @classmethod
    def of(cls, mean: Tensor, covariance: Tensor, root: Tensor) -> "Marginal":
        fn = cls(mean, scale_tril=root)
        fn.covariance_matrix = covariance
        return fn

    def log_prob(self, value: Tensor) -> Tensor:
        errors = (value - self.loc)[..., None]
        if under_functorch() or errors.shape[:-1] != self.scale_tril.shape[:-1]:
            return super().log_prob(value)
        return _LogDensity.apply(self.covariance_matrix, errors, self.scale_tril.detach())


class _LogDensity(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, covariance: Tensor, errors: Tensor, root: Tensor) -> Tensor:
        ctx.save_for_backward(covariance, errors, root)
        white = torch.linalg.solve_triangular(root, errors, upper=False)[..., 0]
        return -(0.5 * (white**2 + math.log(2 * math.pi)) + root.diagonal(0, -2, -1).log()).sum(-1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        (covariance, errors, root), grad = ctx.saved_tensors, grad[..., None, None]
        if torch.is_grad_enabled():  # A second derivative needs the factor to follow K.
            root = torch.linalg.cholesky(covariance)
        alpha = torch.cholesky_solve(errors, root)
        return grad / 2 * (alpha * alpha.mT - torch.cholesky_inverse(root)), -grad * alpha, None
