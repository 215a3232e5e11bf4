"""A kernel of one's own needs only `between`."""

import pytest
import torch

import pyrouq as uq


@pytest.mark.parametrize("parent", [uq.kernels.Kernel, uq.kernels.Linear, uq.kernels.Matern32])
def test_its_diagonal_is_that_of_its_own_between(parent):
    class Squared(parent):
        def between(self, a, b, **values):
            return (1 + a @ b.T) ** 2

    x = torch.linspace(-3, 3, 600).reshape(300, 2)
    torch.testing.assert_close(Squared().diagonal(x), (1 + x.square().sum(1)) ** 2)
