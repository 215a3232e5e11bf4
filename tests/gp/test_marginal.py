"""The closed-form gradient against torch's own multivariate normal."""

import pytest
import torch
from torch.distributions import MultivariateNormal

from pyrouq.core.isolation import validation
from pyrouq.gp.marginal import Marginal

X = torch.linspace(0, 2, 6, dtype=torch.float64)


def log_density(make):
    def of(theta):
        covariance = (-theta[0] * (X[:, None] - X) ** 2).exp() + theta[1] * torch.eye(6)
        return make(theta[2] * X, covariance).log_prob(X.sin())

    return of


@pytest.mark.parametrize(
    "derivative",
    [
        lambda f, theta: f(theta),
        lambda f, theta: torch.vmap(torch.func.grad(f))(torch.stack([theta, 2 * theta])),
        lambda f, theta: torch.func.hessian(f)(theta),
        torch.autograd.functional.jacobian,
        torch.autograd.functional.hessian,
    ],
)
def test_its_derivatives_are_torchs(derivative):
    ours = log_density(lambda mean, k: Marginal.of(mean, k, torch.linalg.cholesky(k)))
    theta = X.new_tensor([0.7, 0.2, 0.5])
    with validation(False):
        wanted = derivative(log_density(MultivariateNormal), theta)
        torch.testing.assert_close(derivative(ours, theta), wanted)
